/* Reading a request's members, with a message that names the one that is wrong. */
#include "api/fields.h"

#include <math.h>
#include <string.h>

json_t *fields_parse(const Buffer *body, Problem *problem) {
    const JsonLimits limits = {.max_depth = MAX_JSON_DEPTH, .max_nodes = MAX_JSON_VALUES};
    Error error;
    json_t *document = json_parse(buffer_string(body), body->length, limits, &error);
    if (json_is_object(document))
        return document;
    problem_set(problem, PROBLEM_INVALID, "", "the request's body must be a JSON object%s%s",
                document ? "" : ": ", document ? "" : error.message);
    json_decref(document);
    return NULL;
}

bool field_boolean(const json_t *object, const char *key, bool *value, Problem *problem) {
    const json_t *member = json_member(object, key);
    if (!member)
        return true;
    if (!json_is_boolean(member))
        return reject(problem, PROBLEM_INVALID, key, "%s must be true or false", key);
    *value = json_is_true(member);
    return true;
}

static bool is_number_within(const json_t *value, double low, double high) {
    return json_is_number(value) && json_number_value(value) >= low && json_number_value(value) <= high;
}

/* 16.0 counts: some languages have no other way to write it. */
static bool is_integer_within(const json_t *value, int low, int high) {
    return is_number_within(value, low, high) && floor(json_number_value(value)) == json_number_value(value);
}

bool field_integer(const json_t *object, const char *key, int low, int high, int *value, Problem *problem) {
    const json_t *member = json_member(object, key);
    if (!member)
        return true;
    if (!is_integer_within(member, low, high))
        return reject(problem, PROBLEM_INVALID, key, "%s must be an integer from %d to %d", key, low, high);
    *value = (int)json_number_value(member);
    return true;
}

bool field_number(const json_t *object, const char *key, double low, double high, float *value,
                  Problem *problem) {
    const json_t *member = json_member(object, key);
    if (!member)
        return true;
    if (!is_number_within(member, low, high))
        return reject(problem, PROBLEM_INVALID, key, "%s must be a number from %g to %g", key, low, high);
    *value = (float)json_number_value(member);
    return true;
}

bool field_object(const json_t *object, const char *key, json_t **value, Problem *problem) {
    json_t *member = json_member(object, key);
    if (!member)
        return true;
    if (!json_is_object(member))
        return reject(problem, PROBLEM_INVALID, key, "%s must be an object", key);
    *value = member;
    return true;
}

bool field_choice(const json_t *object, const char *key, const char *const *choices, size_t count, int *value,
                  Problem *problem) {
    if (!json_member(object, key))
        return true;
    const char *given = json_member_string(object, key);
    AUTO_BUFFER listed = {0};
    for (size_t i = 0; i < count; i++) {
        if (given && strcmp(given, choices[i]) == 0) {
            *value = (int)i;
            return true;
        }
        buffer_printf(&listed, "%s%s", i > 0 ? ", " : "", choices[i]);
    }
    return reject(problem, PROBLEM_INVALID, key, "%s must be one of: %s", key, buffer_string(&listed));
}

bool field_tokens(const json_t *list, const char *key, int vocabulary, TokenList *tokens, Problem *problem) {
    if (!json_is_array(list))
        return reject(problem, PROBLEM_INVALID, key, "%s must be a list of token ids", key);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *id = json_array_get(list, i);
        if (!is_integer_within(id, 0, vocabulary - 1))
            return reject(problem, PROBLEM_INVALID, key,
                          "%s[%zu] is not a token id: the vocabulary runs from 0 to %d", key, i,
                          vocabulary - 1);
        token_list_append(tokens, (int32_t)json_number_value(id));
    }
    return true;
}
