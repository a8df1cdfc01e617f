/* Reading a request's members, as base's json_read_*() do, into a Problem that names the parameter. */
#include "api/fields.h"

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

static bool blame(const char *key, const Error *error, Problem *problem) {
    return reject(problem, PROBLEM_INVALID, key, "%s", error->message);
}

bool field_boolean(const json_t *object, const char *key, bool *value, Problem *problem) {
    Error error;
    return json_read_boolean(object, key, value, &error) || blame(key, &error, problem);
}

bool field_integer(const json_t *object, const char *key, int low, int high, int *value, Problem *problem) {
    Error error;
    return json_read_integer(object, key, low, high, value, &error) || blame(key, &error, problem);
}

bool field_number(const json_t *object, const char *key, double low, double high, float *value,
                  Problem *problem) {
    Error error;
    return json_read_number(object, key, low, high, value, &error) || blame(key, &error, problem);
}

bool field_object(const json_t *object, const char *key, json_t **value, Problem *problem) {
    Error error;
    return json_read_object(object, key, value, &error) || blame(key, &error, problem);
}

bool field_choice(const json_t *object, const char *key, const char *const *choices, size_t count, int *value,
                  Problem *problem) {
    Error error;
    return json_read_choice(object, key, choices, count, value, &error) || blame(key, &error, problem);
}

bool field_tokens(const json_t *list, const char *key, int vocabulary, TokenList *tokens, Problem *problem) {
    if (!json_is_array(list))
        return reject(problem, PROBLEM_INVALID, key, "%s must be a list of token ids", key);
    for (size_t i = 0, count = json_array_size(list); i < count; i++) {
        const json_t *id = json_array_get(list, i);
        if (!json_is_integer_within(id, 0, vocabulary - 1))
            return reject(problem, PROBLEM_INVALID, key,
                          "%s[%zu] is not a token id: the vocabulary runs from 0 to %d", key, i,
                          vocabulary - 1);
        token_list_append(tokens, (int32_t)json_number_value(id));
    }
    return true;
}
