/* The only file that knows http-parser. A head and its body have separate parsers, so that a body can be
 * parsed again from an HttpHead alone, and so that no Upgrade header has any effect. */
#include "http/parser.h"

#include <http_parser.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static Parsed malformed(const char *reason, Error *error) {
    error_set(error, ERROR_INVALID, "the request is not valid HTTP/1.1: %s", reason);
    return PARSED_BAD;
}

/* Both parsers pause themselves where their part ends. */
static int pause_parser(http_parser *parser) {
    http_parser_pause(parser, 1);
    return 0;
}

static Parsed outcome(const http_parser *parser, Error *error) {
    enum http_errno code = HTTP_PARSER_ERRNO(parser);
    if (code == HPE_OK)
        return PARSED_PART;
    return code == HPE_PAUSED ? PARSED_WHOLE : malformed(http_errno_description(code), error);
}

/* ---- Heads. One is parsed in a single call, so each callback gets a whole name or value. */

typedef struct Span {
    const char *start;
    size_t length;
} Span;

typedef struct HeadFields {
    Span target;
    Span name; /* of the header being read */
    Span credential;
    Span origin;
    Span id;
    bool expects_continue;
    bool has_coding;
    bool has_other_coding;
} HeadFields;

static bool span_is(Span span, const char *word) {
    return span.length == strlen(word) && strncasecmp(span.start, word, span.length) == 0;
}

static Span trim(const char *start, size_t length) {
    for (; length > 0 && (*start == ' ' || *start == '\t'); length--)
        start++;
    while (length > 0 && (start[length - 1] == ' ' || start[length - 1] == '\t'))
        length--;
    return (Span){start, length};
}

static int on_target(http_parser *parser, const char *start, size_t length) {
    HeadFields *fields = parser->data;
    fields->target = (Span){start, length};
    return 0;
}

static int on_name(http_parser *parser, const char *start, size_t length) {
    HeadFields *fields = parser->data;
    fields->name = (Span){start, length};
    fields->has_coding |= span_is(fields->name, "Transfer-Encoding");
    return 0;
}

static int on_value(http_parser *parser, const char *start, size_t length) {
    static const char scheme[] = "Bearer ";
    const size_t skip = sizeof scheme - 1;
    HeadFields *fields = parser->data;
    Span value = trim(start, length);
    bool is_bearer = value.length > skip && span_is((Span){value.start, skip}, scheme);

    if (span_is(fields->name, "Authorization") && is_bearer)
        fields->credential = trim(value.start + skip, value.length - skip);
    else if (span_is(fields->name, "X-Api-Key") && fields->credential.length == 0)
        fields->credential = value;
    else if (span_is(fields->name, "Origin"))
        fields->origin = value;
    else if (span_is(fields->name, "X-Request-Id"))
        fields->id = value;
    else if (span_is(fields->name, "Expect"))
        fields->expects_continue = span_is(value, "100-continue");
    else if (span_is(fields->name, "Transfer-Encoding") && !span_is(value, "chunked"))
        fields->has_other_coding = true;
    return 0;
}

/* A path too long for the head is cut, and then matches no route. */
static bool copy_path(Span target, HttpHead *head) {
    struct http_parser_url url;
    http_parser_url_init(&url);
    if (http_parser_parse_url(target.start, target.length, 0, &url) != 0)
        return false;
    snprintf(head->path, sizeof head->path, "%.*s", url.field_data[UF_PATH].len,
             target.start + url.field_data[UF_PATH].off);
    return true;
}

/* An answer may repeat the value, so one that is too long or not plain ASCII counts as none. */
static void copy_plain(Span value, char lowest, char *copy, size_t size) {
    bool is_plain = value.length > 0 && value.length < size;
    for (size_t i = 0; is_plain && i < value.length; i++)
        is_plain = value.start[i] >= lowest && value.start[i] <= '~';
    snprintf(copy, size, "%.*s", (int)value.length, is_plain ? value.start : "");
}

Parsed http_parse_head(const char *bytes, size_t length, HttpHead *head, Buffer *credential, size_t *used,
                       Error *error) {
    static const http_parser_settings settings = {.on_url = on_target,
                                                  .on_header_field = on_name,
                                                  .on_header_value = on_value,
                                                  .on_headers_complete = pause_parser};
    HeadFields fields = {0};
    http_parser parser = {.data = &fields};
    http_parser_init(&parser, HTTP_REQUEST);
    /* The pause comes before the head's last line feed. */
    *used = http_parser_execute(&parser, &settings, bytes, length) + 1;
    Parsed parsed = outcome(&parser, error);
    if (parsed != PARSED_WHOLE)
        return parsed;

    if (*used > length || bytes[*used - 1] != '\n')
        return malformed("the head does not end in an empty line", error);
    if (parser.http_major != 1)
        return malformed("unsupported protocol version", error);
    if (fields.has_other_coding || (fields.has_coding && !(parser.flags & F_CHUNKED)))
        return malformed("the only supported Transfer-Encoding is chunked", error);
    if (!copy_path(fields.target, head))
        return malformed("invalid URL", error);
    copy_plain(fields.origin, '!', head->origin, sizeof head->origin);
    copy_plain(fields.id, ' ', head->id, sizeof head->id);
    snprintf(head->method, sizeof head->method, "%s", http_method_str(parser.method));
    head->content_length = parser.flags & F_CONTENTLENGTH ? parser.content_length : 0;
    head->chunked = parser.flags & F_CHUNKED;
    head->is_http_1_0 = parser.http_minor == 0;
    head->expects_continue = fields.expects_continue && !head->is_http_1_0;
    head->keep_alive = http_should_keep_alive(&parser) && !head->is_http_1_0;
    buffer_append(credential, fields.credential.start, fields.credential.length);
    return PARSED_WHOLE;
}

/* ---- Bodies */

struct BodyParser {
    http_parser parser;
};

static int on_content(http_parser *parser, const char *start, size_t length) {
    buffer_append(parser->data, start, length);
    return 0;
}

static const http_parser_settings body_settings = {.on_body = on_content,
                                                   .on_message_complete = pause_parser};

BodyParser *http_body_parser_new(const HttpHead *head) {
    AUTO_FREE char *framing = head->chunked
                                  ? string_copy("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")
                                  : string_format("POST / HTTP/1.1\r\nContent-Length: %ju\r\n\r\n",
                                                  (uintmax_t)head->content_length);
    BodyParser *parser = allocate(1, sizeof *parser);
    http_parser_init(&parser->parser, HTTP_REQUEST);
    http_parser_execute(&parser->parser, &body_settings, framing, strlen(framing));
    return parser;
}

void http_body_parser_free(BodyParser *parser) {
    free(parser);
}

Parsed http_parse_body(BodyParser *parser, const char *bytes, size_t length, Buffer *body, size_t *used,
                       Error *error) {
    parser->parser.data = body;
    /* To http-parser, no bytes would mean the end of the stream. */
    *used = length > 0 ? http_parser_execute(&parser->parser, &body_settings, bytes, length) : 0;
    return outcome(&parser->parser, error);
}

const char *http_reason_phrase(int status) {
    return http_status_str(status);
}
