/* Unicode's normal forms, from utf8proc's tables. Its one-call interface is avoided because it orders
 * combining marks in quadratic time, and a prompt may hold millions in a row. */
#include <stdlib.h>
#include <utf8proc.h>

#include "text/tokenizer/tokenizer.h"

enum {
    MAX_DECOMPOSITION = 18, /* of U+FDFA */
    COMBINING_CLASSES = 256,
    /* Not a trailing consonant, but utf8proc 2.8 composes it as one, and so loses it. */
    HANGUL_O_YAE = 0x11A7,
};

typedef struct Characters {
    int32_t *items;
    size_t count;
    size_t capacity;
} Characters;

static int combining_class(int32_t character) {
    return utf8proc_get_property(character)->combining_class;
}

/* A counting sort: stable, as the standard requires. */
static void sort_marks(int32_t *marks, size_t count) {
    size_t starts[COMBINING_CLASSES + 1] = {0};
    for (size_t i = 0; i < count; i++)
        starts[combining_class(marks[i]) + 1]++;
    for (size_t i = 1; i < COMBINING_CLASSES; i++)
        starts[i] += starts[i - 1];
    AUTO_FREE int32_t *unsorted = duplicate(marks, count, sizeof *marks);
    for (size_t i = 0; i < count; i++)
        marks[starts[combining_class(unsorted[i])]++] = unsorted[i];
}

static void order_marks(Characters *characters) {
    for (size_t start = 0; start < characters->count;) {
        size_t end = start;
        while (end < characters->count && combining_class(characters->items[end]) != 0)
            end++;
        if (end - start > 1)
            sort_marks(characters->items + start, end - start);
        start = end + 1;
    }
}

/* Nothing before such a character combines with it or with anything after it. */
static bool starts_segment(int32_t character) {
    return character < 0x80 || character == HANGUL_O_YAE;
}

/* Decomposes from `*at` up to the next character that starts a segment. */
static void decompose_segment(Span text, size_t *at, utf8proc_option_t options, Characters *characters) {
    characters->count = 0;
    for (size_t next = *at; next < text.length; *at = next) {
        int32_t character = utf8_next(text, &next);
        if (characters->count > 0 && starts_segment(character))
            return;
        characters->items = array_reserve(characters->items, &characters->capacity,
                                          characters->count + MAX_DECOMPOSITION, sizeof(int32_t));
        characters->count += utf8proc_decompose_char(character, characters->items + characters->count,
                                                     MAX_DECOMPOSITION, options, NULL);
    }
}

/* The length of the ASCII that starts `text`, less a last letter that an accent may follow. */
static size_t unchanged_length(Span text) {
    size_t length = 0;
    while (length < text.length && (uint8_t)text.data[length] < 0x80)
        length++;
    return length > 0 ? length - 1 : 0;
}

void normal_form_append(Span text, bool compose, bool compatible, Buffer *output) {
    utf8proc_option_t options = UTF8PROC_STABLE | (compose ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                                (compatible ? UTF8PROC_COMPAT : 0);
    Characters characters = {0};
    for (size_t at = 0; at < text.length;) {
        size_t unchanged = unchanged_length(span_slice(text, at, text.length));
        buffer_append(output, text.data + at, unchanged);
        at += unchanged;

        decompose_segment(text, &at, options, &characters);
        order_marks(&characters);
        utf8proc_ssize_t count =
            utf8proc_normalize_utf32(characters.items, (utf8proc_ssize_t)characters.count, options);
        for (utf8proc_ssize_t i = 0; i < count; i++) {
            utf8proc_uint8_t bytes[4];
            buffer_append(output, bytes, utf8proc_encode_char(characters.items[i], bytes));
        }
    }
    free(characters.items);
}
