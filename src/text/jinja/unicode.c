/* Counting, classifying, searching and recasing characters. */
#include "text/jinja/unicode.h"

#include <utf8proc.h>

enum {
    SHARP_S = 0xDF,
    DOTTED_CAPITAL_I = 0x130,
    CAPITAL_SIGMA = 0x3A3,
    FINAL_SIGMA = 0x3C2,
};

static bool is_continuation(char byte) {
    return (byte & 0xC0) == 0x80;
}

int32_t jinja_next_character(Text text, size_t *at) {
    const uint8_t *bytes = (const uint8_t *)text.data + *at;
    int32_t character = bytes[0];
    ptrdiff_t length =
        character < 0x80 ? 1 : utf8proc_iterate(bytes, (ptrdiff_t)(text.length - *at), &character);
    *at += MAX(length, 1);
    return length > 0 ? character : 0xFFFD;
}

void jinja_emit_character(Run *run, int32_t character) {
    uint8_t bytes[4];
    size_t length = utf8proc_encode_char(utf8proc_codepoint_valid(character) ? character : 0xFFFD, bytes);
    jinja_emit(run, (Text){(const char *)bytes, length});
}

size_t jinja_count_characters(Run *run, Text text) {
    jinja_spend_bytes(run, text.length);
    size_t count = 0;
    for (size_t at = 0; at < text.length; at++)
        count += !is_continuation(text.data[at]);
    return count;
}

size_t jinja_character_offset(Run *run, Text text, size_t index) {
    size_t at = 0;
    for (; index > 0 && at < text.length; index--)
        jinja_next_character(text, &at);
    jinja_spend_bytes(run, at);
    return at;
}

static bool category_between(int32_t character, utf8proc_category_t first, utf8proc_category_t last) {
    utf8proc_category_t category = utf8proc_category(character);
    return category >= first && category <= last;
}

bool jinja_is_line_break(int32_t character) {
    return (character >= '\n' && character <= '\r') || (character >= 0x1C && character <= 0x1E) ||
           character == 0x85 || character == 0x2028 || character == 0x2029;
}

bool jinja_is_space(int32_t character) {
    return character == '\t' || character == 0x1F || jinja_is_line_break(character) ||
           utf8proc_category(character) == UTF8PROC_CATEGORY_ZS;
}

bool jinja_is_printable(int32_t character) {
    return character == ' ' || category_between(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

bool jinja_is_letter(int32_t character) {
    return category_between(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool jinja_is_digit(int32_t character) {
    return utf8proc_category(character) == UTF8PROC_CATEGORY_ND;
}

bool jinja_is_letter_or_digit(int32_t character) {
    return jinja_is_letter(character) ||
           category_between(character, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

static bool is_cased(int32_t character) {
    return category_between(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

/* Whether the character at `*at` is one to strip. Moves past it. */
static bool is_stripped(Run *run, Text text, size_t *at, const Text *set) {
    size_t start = *at;
    int32_t character = jinja_next_character(text, at);
    jinja_spend(run, 1);
    return set ? jinja_find(run, *set, text_range(text, start, *at)) >= 0 : jinja_is_space(character);
}

Text jinja_strip(Run *run, Text text, Sides sides, const Text *set) {
    while ((sides & SIDE_LEFT) && text.length > 0) {
        size_t at = 0;
        if (!is_stripped(run, text, &at, set))
            break;
        text = text_from(text, at);
    }
    while ((sides & SIDE_RIGHT) && text.length > 0) {
        size_t last = text.length - 1;
        while (last > 0 && is_continuation(text.data[last]))
            last--;
        size_t at = last;
        if (!is_stripped(run, text, &at, set))
            break;
        text.length = last;
    }
    return text;
}

ptrdiff_t jinja_find(Run *run, Text text, Text part) {
    const char *found = memmem(text.data, text.length, part.data, part.length);
    jinja_spend_bytes(run, found ? (size_t)(found - text.data) + part.length : text.length);
    return found ? found - text.data : -1;
}

ptrdiff_t jinja_find_last(Run *run, Text text, Text part) {
    for (ptrdiff_t at = (ptrdiff_t)text.length - (ptrdiff_t)part.length; at >= 0; at--) {
        jinja_spend_bytes(run, part.length);
        if (text_starts_with(text_from(text, at), part))
            return at;
    }
    return -1;
}

static bool wants_capital(Casing casing, bool is_first, int32_t previous) {
    switch (casing) {
    case CASE_LOWER:
        return false;
    case CASE_UPPER:
        return true;
    case CASE_CAPITALIZED:
        return is_first;
    case CASE_PYTHON_TITLE:
        return !is_cased(previous);
    case CASE_JINJA_TITLE:
        return jinja_is_space(previous) || (previous > 0 && previous < 0x80 && strchr("-({[<", previous));
    }
    return false;
}

static bool starts_cased(Text text) {
    size_t at = 0;
    return text.length > 0 && is_cased(jinja_next_character(text, &at));
}

/* Of the mappings that are not one to one, this knows those of German, Greek and Turkish. */
Text jinja_change_case(Run *run, Text text, Casing casing) {
    size_t mark = jinja_mark(run);
    int32_t previous = ' ';
    for (size_t at = 0; at < text.length;) {
        bool capital = wants_capital(casing, at == 0, previous);
        int32_t character = jinja_next_character(text, &at);
        if (capital && character == SHARP_S)
            jinja_emit_string(run, casing == CASE_UPPER || casing == CASE_JINJA_TITLE ? "SS" : "Ss");
        else if (capital)
            jinja_emit_character(run, utf8proc_toupper(character));
        else if (character == DOTTED_CAPITAL_I)
            jinja_emit_string(run, "i\u0307");
        else if (character == CAPITAL_SIGMA && is_cased(previous) && !starts_cased(text_from(text, at)))
            jinja_emit_character(run, FINAL_SIGMA);
        else
            jinja_emit_character(run, utf8proc_tolower(character));
        previous = character;
    }
    return jinja_take(run, mark);
}

bool jinja_has_case(Run *run, Text text, Casing casing) {
    utf8proc_category_t wanted = casing == CASE_UPPER ? UTF8PROC_CATEGORY_LU : UTF8PROC_CATEGORY_LL;
    bool any = false;
    jinja_spend(run, text.length);
    for (size_t at = 0; at < text.length;) {
        int32_t character = jinja_next_character(text, &at);
        if (is_cased(character) && utf8proc_category(character) != wanted)
            return false;
        any |= is_cased(character);
    }
    return any;
}
