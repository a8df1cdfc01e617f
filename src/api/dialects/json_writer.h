/* JSON written straight into a buffer. Answers are not built as trees: one with log-probabilities can have
 * millions of values. Any thread. */
#pragma once

#include "tpd/base.h"

#define JSON_HEADERS "Content-Type: application/json\r\n"
/* A comment, which readers of server-sent events skip. */
#define KEEP_ALIVE_COMMENT ": keep-alive\n\n"

/* A quoted string that is one line by anyone's rule. Bytes that are not UTF-8 become U+FFFD. */
void json_write_text(Buffer *json, const char *bytes, size_t length);
void json_write_string(Buffer *json, const char *text);
/* Any value, on one line likewise. */
void json_write_value(Buffer *json, const json_t *value);
/* Begins a server-sent event whose name is also its object's type, and leaves the object open. */
void json_write_open_event(Buffer *stream, const char *type);
/* A comma, unless this is the first item of its array or object. */
void json_write_separate(Buffer *json);
void json_write_integer(Buffer *json, uint32_t value);
void json_write_logprob(Buffer *json, float logprob);
