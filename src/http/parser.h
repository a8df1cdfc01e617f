/* Request heads and bodies, from bytes. No I/O. */
#pragma once

#include "tpd/http.h"

typedef enum Parsed {
    PARSED_PART,
    PARSED_WHOLE,
    PARSED_BAD,
} Parsed;

static inline bool head_has_body(const HttpHead *head) {
    return head->chunked || head->content_length > 0;
}

/* Parses a head from its first byte. For a whole one, `*used` is its length. */
Parsed http_parse_head(const char *bytes, size_t length, HttpHead *head, Buffer *credential, size_t *used,
                       Error *error);

typedef struct BodyParser BodyParser;

BodyParser *http_body_parser_new(const HttpHead *head);
void http_body_parser_free(BodyParser *parser);
/* Appends the content of the next bytes to `body`. `*used` stops short of a pipelined request. */
Parsed http_parse_body(BodyParser *parser, const char *bytes, size_t length, Buffer *body, size_t *used,
                       Error *error);

const char *http_reason_phrase(int status);
