/* Stretches of text, and the little UTF-8 arithmetic that the module shares. */
#pragma once

#include <string.h>

#include "tpd/base.h"

/* Borrowed bytes. They may hold NULs, and need not end in one. */
typedef struct Span {
    const char *data;
    size_t length;
} Span;

static inline Span span_of_string(const char *text) {
    return (Span){text, strlen(text)};
}

static inline Span span_of_buffer(const Buffer *buffer) {
    return (Span){buffer_string(buffer), buffer->length};
}

/* Empty for anything but a string. */
static inline Span span_of_json(const json_t *value) {
    return json_is_string(value) ? (Span){json_string_value(value), json_string_length(value)}
                                 : (Span){"", 0};
}

static inline Span span_slice(Span text, size_t start, size_t end) {
    return (Span){text.data + start, end - start};
}

static inline bool span_starts_with(Span text, Span prefix) {
    return text.length >= prefix.length && memcmp(text.data, prefix.data, prefix.length) == 0;
}

static inline void buffer_append_span(Buffer *buffer, Span text) {
    buffer_append(buffer, text.data, text.length);
}

static inline bool utf8_is_continuation(char byte) {
    return ((uint8_t)byte & 0xC0) == 0x80;
}

/* The length of the character that `lead` begins. */
static inline size_t utf8_length(char lead) {
    uint8_t byte = (uint8_t)lead;
    return byte < 0xC0 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

/* The character at `*at` in valid UTF-8. Moves `*at` past it. */
static inline int32_t utf8_next(Span text, size_t *at) {
    size_t length = utf8_length(text.data[*at]);
    int32_t character = (uint8_t)text.data[(*at)++] & (length == 1 ? 0x7F : 0x7F >> length);
    while (--length > 0)
        character = character << 6 | (text.data[(*at)++] & 0x3F);
    return character;
}

/* The character that ends at `*at` in valid UTF-8. Moves `*at` before it. */
static inline int32_t utf8_previous(Span text, size_t *at) {
    do
        (*at)--;
    while (utf8_is_continuation(text.data[*at]));
    size_t start = *at;
    return utf8_next(text, &start);
}

/* How many bytes at the end of any text begin a character without finishing it: 0 to 3. */
static inline size_t utf8_unfinished_length(Span text) {
    for (size_t length = 1; length <= MIN(text.length, 3); length++) {
        char byte = text.data[text.length - length];
        if (!utf8_is_continuation(byte))
            return utf8_length(byte) > length ? length : 0;
    }
    return 0;
}
