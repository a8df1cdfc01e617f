/* XML calls write 42 and "42" alike, so a parameter's schema has to say which is meant. */
#pragma once

#include "text/utf8.h"

typedef enum Spelling {
    SPELLING_TEXT,   /* any text: a string, unless it reads as another of the types */
    SPELLING_CHOICE, /* one of the strings of an `enum`, without quotes */
    SPELLING_JSON,   /* strings have quotes too, which lets a grammar hold them to their schema */
} Spelling;

typedef struct ValueForm {
    Spelling spelling;
    int types; /* of SchemaType */
} ValueForm;

/* `root` is the function's schema, or NULL. The parameter is looked for in all of its branches. */
ValueForm value_free_form(const json_t *root, Span key);
/* The function has such a parameter, or names none at all. */
bool value_may_be_named(const json_t *root, Span key);
/* A form in which whatever the grammar allows for the parameter's `schema` reads as a valid value. */
ValueForm value_constrained_form(const json_t *root, const json_t *schema);
/* A text that has reached this length is a string, however it goes on. */
bool value_must_be_string(ValueForm form, size_t length);
/* False when the text is to be taken as a string. `json` stays empty for a parameter to be left out. */
bool value_to_json(ValueForm form, Span text, Buffer *json);

/* Follows a $ref that has nothing but annotations beside it. */
const json_t *value_resolve(const json_t *root, const json_t *schema);
const json_t *value_property(const json_t *root, Span key);
/* Every keyword that constrains is in `known`, which ends in NULL. */
bool value_has_only(const json_t *schema, const char *const *known, Error *error);
