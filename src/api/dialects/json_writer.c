/* JSON's strings and numbers. */
#include "api/dialects/json_writer.h"

#include <string.h>

/* The code point at `at` if it must be escaped, or -1. Besides what JSON demands, these are U+0085, U+2028
 * and U+2029, at which some clients would split an event's line. The text is valid UTF-8. */
static int needs_escape(const uint8_t *at, size_t *length) {
    *length = 1;
    if (at[0] < ' ' || at[0] == '"' || at[0] == '\\')
        return at[0];
    if (at[0] == 0xC2 && at[1] == 0x85) {
        *length = 2;
        return 0x85;
    }
    if (at[0] == 0xE2 && at[1] == 0x80 && (at[2] == 0xA8 || at[2] == 0xA9)) {
        *length = 3;
        return 0x2028 + (at[2] - 0xA8);
    }
    return -1;
}

static void append_escape(Buffer *json, int code_point) {
    static const char *const short_forms[] = {
        ['\t'] = "\\t", ['\n'] = "\\n", ['\r'] = "\\r", ['"'] = "\\\"", ['\\'] = "\\\\"};
    if (code_point < (int)COUNT_OF(short_forms) && short_forms[code_point])
        buffer_append_string(json, short_forms[code_point]);
    else
        buffer_printf(json, "\\u%04x", code_point);
}

void json_write_text(Buffer *json, const char *bytes, size_t length) {
    AUTO_BUFFER text = {0};
    buffer_append_utf8(&text, bytes, length);
    buffer_append_byte(json, '"');
    size_t copied = 0;
    for (size_t at = 0, width; at < text.length; at += width) {
        int code_point = needs_escape((const uint8_t *)text.data + at, &width);
        if (code_point >= 0) {
            buffer_append(json, text.data + copied, at - copied);
            append_escape(json, code_point);
            copied = at + width;
        }
    }
    buffer_append(json, text.data + copied, text.length - copied);
    buffer_append_byte(json, '"');
}

void json_write_string(Buffer *json, const char *text) {
    json_write_text(json, text, strlen(text));
}

void json_write_value(Buffer *json, const json_t *value) {
    AUTO_FREE char *text = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
    buffer_append_string(json, text);
}

void json_write_open_event(Buffer *stream, const char *type) {
    buffer_printf(stream, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

void json_write_separate(Buffer *json) {
    char last = json->data[json->length - 1];
    if (last != '[' && last != '{')
        buffer_append_byte(json, ',');
}

void json_write_integer(Buffer *json, uint32_t value) {
    char digits[10];
    size_t first = sizeof digits;
    do {
        digits[--first] = (char)('0' + value % 10);
        value /= 10;
    } while (value > 0);
    buffer_append(json, digits + first, sizeof digits - first);
}

/* JSON has no infinity; OpenAI writes -9999 for a token that is out of the question. Nine digits hold any
 * float exactly. */
void json_write_logprob(Buffer *json, float logprob) {
    buffer_printf(json, "%.9g", logprob > -9999 ? (double)logprob : -9999.0);
}
