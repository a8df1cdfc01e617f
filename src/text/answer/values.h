/* XML calls write 42 and "42" alike, so a parameter's schema has to say which is meant. */
#pragma once

#include "text/utf8.h"

typedef enum ValueType {
    VALUE_STRING = 1 << 0,
    VALUE_NULL = 1 << 1,
    VALUE_BOOLEAN = 1 << 2,
    VALUE_INTEGER = 1 << 3,
    VALUE_FRACTION = 1 << 4,
    VALUE_ARRAY = 1 << 5,
    VALUE_OBJECT = 1 << 6,
    VALUE_ANY = (1 << 7) - 1,
} ValueType;

typedef enum Spelling {
    SPELLING_TEXT,   /* any text: a string, unless it reads as another of the types */
    SPELLING_CHOICE, /* one of the strings of an `enum`, without quotes */
    SPELLING_JSON,   /* strings have quotes too, which lets a grammar hold them to their schema */
} Spelling;

typedef struct ValueForm {
    Spelling spelling;
    unsigned types; /* of ValueType */
} ValueForm;

/* `root` is the function's schema, and `schema` the parameter's or NULL. Under a constraint, the form is one
 * in which whatever the grammar allows reads as a valid value. */
ValueForm value_form(const json_t *root, const json_t *schema, bool is_constrained);
/* A text that has reached this length is a string, however it goes on. */
bool value_must_be_string(ValueForm form, size_t length);
/* False when the text is to be taken as a string. */
bool value_to_json(ValueForm form, Span text, Buffer *json);

/* Follows a $ref that has nothing but annotations beside it. */
const json_t *value_resolve(const json_t *root, const json_t *schema);
const json_t *value_properties(const json_t *root);
/* The first keyword that is neither an annotation nor in `known`, which ends in NULL; or NULL. */
const char *value_other_keyword(const json_t *schema, const char *const *known);
