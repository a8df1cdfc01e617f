/* A browser sends SCHEME://HOST[:PORT] and nothing more, so any other spelling would silently never match. */
#include "config/origins.h"

#include <stdlib.h>
#include <string.h>

#define LETTERS_AND_DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

static bool is_origin(const char *text) {
    size_t scheme = strspn(text, LETTERS_AND_DIGITS "+-.");
    if (scheme == 0 || strncmp(text + scheme, "://", 3) != 0)
        return false;
    const char *host = text + scheme + 3;
    return *host && !host[strspn(host, LETTERS_AND_DIGITS "-._:[]")];
}

static bool add_origins(const json_t *value, Buffer *joined, Error *error) {
    if (!json_is_string(value))
        return fail(error, ERROR_INVALID, "must be a list of strings, such as [\"https://example.org\"]");
    AUTO_FREE char *text = string_copy(json_string_value(value));
    for (char *rest, *origin = strtok_r(text, ", ", &rest); origin; origin = strtok_r(NULL, ", ", &rest)) {
        if (strcmp(origin, "*") != 0 && !is_origin(origin))
            return fail(
                error, ERROR_INVALID,
                "\"%.128s\" is no origin; write SCHEME://HOST[:PORT] with no slash after it, or \"*\"",
                origin);
        buffer_printf(joined, "%s%s", joined->length > 0 ? "," : "", origin);
    }
    return true;
}

bool origins_parse(const json_t *value, char **joined, Error *error) {
    AUTO_BUFFER text = {0};
    if (!json_is_array(value) && !add_origins(value, &text, error))
        return false;
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!add_origins(json_array_get(value, i), &text, error))
            return false;
    free(*joined);
    *joined = text.length > 0 ? string_copy(text.data) : NULL;
    return true;
}
