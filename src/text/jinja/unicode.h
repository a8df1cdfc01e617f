/* Text as a sequence of characters, which is how Python counts, strips and changes case. */
#pragma once

#include "text/jinja/run.h"

typedef enum Sides {
    SIDE_LEFT = 1,
    SIDE_RIGHT = 2,
    SIDE_BOTH = SIDE_LEFT | SIDE_RIGHT,
} Sides;

typedef enum Casing {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITALIZED,  /* only the first character is a capital */
    CASE_PYTHON_TITLE, /* a word begins after anything that has no case */
    CASE_JINJA_TITLE,  /* a word begins after a space, a hyphen or an opening bracket */
} Casing;

/* Returns the character at byte `*at`, and moves past it. */
int32_t jinja_next_character(Text text, size_t *at);
void jinja_emit_character(Run *run, int32_t character);
size_t jinja_count_characters(Run *run, Text text);
/* The byte at which character `index` starts, or the length when there are too few. */
size_t jinja_character_offset(Run *run, Text text, size_t index);

bool jinja_is_space(int32_t character);
bool jinja_is_line_break(int32_t character);
bool jinja_is_printable(int32_t character);
bool jinja_is_letter(int32_t character);
bool jinja_is_digit(int32_t character);
bool jinja_is_letter_or_digit(int32_t character);

/* Removes the characters of `set`, or white space when that is NULL. */
Text jinja_strip(Run *run, Text text, Sides sides, const Text *set);
/* The byte at which `part` first or last occurs, or -1. */
ptrdiff_t jinja_find(Run *run, Text text, Text part);
ptrdiff_t jinja_find_last(Run *run, Text text, Text part);
Text jinja_change_case(Run *run, Text text, Casing casing);
/* Whether there are cased characters, and all are CASE_LOWER or CASE_UPPER. */
bool jinja_has_case(Run *run, Text text, Casing casing);
