/* Key files, and comparison in constant time. */
#include "api/keys.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "tpd/api.h"

typedef struct Span {
    const char *start, *end;
} Span;

/* A byte that is not UTF-8 is taken as Latin-1. Returns its length. */
static size_t next_character(const char *at, const char *end, int32_t *character) {
    utf8proc_ssize_t length = utf8proc_iterate((const uint8_t *)at, end - at, character);
    if (length > 0)
        return length;
    *character = (uint8_t)*at < 0xA0 ? 0xFFFD : (uint8_t)*at;
    return 1;
}

static bool ends_line(int32_t character) {
    return (character >= '\n' && character <= '\r') || character == 0x85 || character == 0x2028 ||
           character == 0x2029;
}

/* Whatever an editor does not show: spaces of every width, byte-order marks, control characters. */
static bool is_blank(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_CF ||
           category == UTF8PROC_CATEGORY_CC;
}

static Span take_line(Span *rest) {
    Span line = {rest->start, rest->start};
    for (int32_t character = 0; rest->start < rest->end && !ends_line(character);) {
        rest->start += next_character(rest->start, rest->end, &character);
        if (!ends_line(character))
            line.end = rest->start;
        else if (character == '\r' && *rest->start == '\n')
            rest->start++;
    }
    return line;
}

typedef struct Line {
    Span key;                    /* empty if it has none */
    Span comment;                /* after the #; its start is NULL if it has none */
    bool has_blank, has_control; /* inside the key */
} Line;

static Line read_line(Span text) {
    Line line = {0};
    bool after_blank = true, after_control = false;
    for (const char *at = text.start, *next; at < text.end; at = next) {
        int32_t character;
        next = at + next_character(at, text.end, &character);
        if (character == '#' && after_blank) {
            line.comment = (Span){next, text.end};
            break;
        }
        if (!is_blank(character)) {
            line.has_blank |= after_blank && line.key.start;
            line.has_control |= after_control;
            line.key = (Span){line.key.start ? line.key.start : at, next};
        }
        after_blank = is_blank(character);
        after_control |= line.key.start && character != '\t' && (character < ' ' || character == 0x7F);
    }
    return line;
}

/* As a header's value is trimmed. */
static Span trim(Span text) {
    while (text.start < text.end && strchr(" \t", *text.start))
        text.start++;
    while (text.start < text.end && strchr(" \t", text.end[-1]))
        text.end--;
    return text;
}

/* The comment's words with one space between them, cut between two characters if they are too long. */
static void name_key(Key *key, Span comment, int number) {
    AUTO_BUFFER name = {0};
    bool is_spaced = false;
    for (const char *at = comment.start; at < comment.end;) {
        int32_t character;
        uint8_t bytes[4];
        at += next_character(at, comment.end, &character);
        if (is_blank(character)) {
            is_spaced = name.length > 0;
            continue;
        }
        size_t length = utf8proc_encode_char(character, bytes);
        if (name.length + is_spaced + length > MAX_KEY_NAME_BYTES)
            break;
        buffer_append(&name, " ", is_spaced);
        buffer_append(&name, bytes, length);
        is_spaced = false;
    }
    if (name.length == 0)
        buffer_printf(&name, "line-%d", number);
    snprintf(key->name, sizeof key->name, "%s", name.data);
}

static bool accept_also(Keys *keys, Span key, Span comment, int number) {
    if (key.end - key.start > MAX_KEY_BYTES)
        return false;
    keys->accepted = array_reserve(keys->accepted, &keys->capacity, keys->accepted_count + 1, sizeof(Key));
    Key *added = &keys->accepted[keys->accepted_count++];
    *added = (Key){0};
    memcpy(added->padded, key.start, key.end - key.start);
    name_key(added, comment, number);
    return true;
}

static bool add_line(Keys *keys, Span text, const char *name, int number, Error *error) {
    Line line = read_line(text);
    if (!line.key.start)
        return true;
    if (line.has_control)
        return fail(error, ERROR_INVALID, "%s, line %d: the key has a control character; type it again", name,
                    number);
    if (!accept_also(keys, line.key, line.comment, number))
        return fail(error, ERROR_INVALID, "%s, line %d: the key is longer than %d bytes", name, number,
                    MAX_KEY_BYTES);
    keys->count++;
    if (line.has_blank)
        log_warning("%s, line %d: the blanks inside are part of the key; a name comes after a #", name,
                    number);
    Span whole = trim(text);
    if (whole.start != line.key.start || whole.end != line.key.end)
        accept_also(keys, whole, line.comment, number);
    return true;
}

bool keys_parse(Keys *keys, const Buffer *text, const char *name, Error *error) {
    Span rest = {buffer_string(text), buffer_string(text) + text->length};
    if (strlen(rest.start) != text->length)
        return fail(error, ERROR_INVALID, "%s has a NUL byte, as UTF-16 text does; save it as UTF-8", name);
    if (strncmp(rest.start, "\xEF\xBB\xBF", 3) == 0)
        rest.start += 3;
    for (int number = 1; rest.start < rest.end; number++)
        if (!add_line(keys, take_line(&rest), name, number, error))
            return false;
    return keys->count > 0 || fail(error, ERROR_INVALID, "%s has no key; write one on each line", name);
}

bool keys_read(Keys *keys, const char *path, Error *error) {
    AUTO_BUFFER text = {0};
    return !path ||
           (file_read(path, MAX_KEY_FILE_BYTES, &text, error) && keys_parse(keys, &text, path, error));
}

void keys_free(Keys *keys) {
    free(keys->accepted);
    *keys = (Keys){0};
}

char *api_first_key(const char *path, Error *error) {
    CLEANUP(keys_free) Keys keys = {0};
    return keys_read(&keys, path, error) && keys.count > 0 ? string_copy(keys.accepted->padded) : NULL;
}

const char *keys_accept(const Keys *keys, const char *credential) {
    /* One that is too long fills the last byte, which is zero in every key. */
    char padded[MAX_KEY_BYTES + 1] = {0};
    memcpy(padded, credential, strnlen(credential, sizeof padded));
    size_t match = 0; /* counted from 1 */
    for (size_t key = 0; key < keys->accepted_count; key++) {
        volatile unsigned difference = 0;
        for (size_t i = 0; i < sizeof padded; i++)
            difference |= (uint8_t)(keys->accepted[key].padded[i] ^ padded[i]);
        match ^= (match ^ (key + 1)) & -(size_t)(difference == 0);
    }
    return match > 0 ? keys->accepted[match - 1].name : NULL;
}
