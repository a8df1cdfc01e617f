/* Typed members of a request's JSON. An absent or null member leaves `*value` as it was. Any thread. */
#pragma once

#include "api/problem.h"

enum {
    MAX_JSON_DEPTH = 64,
    MAX_JSON_VALUES = 1 << 20
};

/* The body as a JSON object, or NULL. */
json_t *fields_parse(const Buffer *body, Problem *problem);

bool field_boolean(const json_t *object, const char *key, bool *value, Problem *problem);
bool field_integer(const json_t *object, const char *key, int low, int high, int *value, Problem *problem);
bool field_number(const json_t *object, const char *key, double low, double high, float *value,
                  Problem *problem);
bool field_object(const json_t *object, const char *key, json_t **value, Problem *problem);
/* One of `choices`, by its index. */
bool field_choice(const json_t *object, const char *key, const char *const *choices, size_t count, int *value,
                  Problem *problem);
/* `list` is the value of `key`. */
bool field_tokens(const json_t *list, const char *key, int vocabulary, TokenList *tokens, Problem *problem);
