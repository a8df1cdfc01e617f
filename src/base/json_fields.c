/* Typed members of a JSON object, with a message that names the one that is wrong. */
#include <math.h>
#include <string.h>

#include "tpd/base.h"

static bool is_number_within(const json_t *value, double low, double high) {
    return json_is_number(value) && json_number_value(value) >= low && json_number_value(value) <= high;
}

bool json_is_integer_within(const json_t *value, int low, int high) {
    if (json_is_integer(value))
        return json_integer_value(value) >= low && json_integer_value(value) <= high;
    return is_number_within(value, low, high) && floor(json_number_value(value)) == json_number_value(value);
}

bool json_read_boolean(const json_t *object, const char *key, bool *value, Error *error) {
    const json_t *member = json_member(object, key);
    if (!member)
        return true;
    if (!json_is_boolean(member))
        return fail(error, ERROR_INVALID, "%s must be true or false", key);
    *value = json_is_true(member);
    return true;
}

bool json_read_integer(const json_t *object, const char *key, int low, int high, int *value, Error *error) {
    const json_t *member = json_member(object, key);
    if (!member)
        return true;
    if (!json_is_integer_within(member, low, high))
        return fail(error, ERROR_INVALID, "%s must be an integer from %d to %d", key, low, high);
    *value = (int)json_number_value(member);
    return true;
}

bool json_read_number(const json_t *object, const char *key, double low, double high, float *value,
                      Error *error) {
    const json_t *member = json_member(object, key);
    if (!member)
        return true;
    if (!is_number_within(member, low, high))
        return fail(error, ERROR_INVALID, "%s must be a number from %g to %g", key, low, high);
    *value = (float)json_number_value(member);
    return true;
}

bool json_read_object(const json_t *object, const char *key, json_t **value, Error *error) {
    json_t *member = json_member(object, key);
    if (!member)
        return true;
    if (!json_is_object(member))
        return fail(error, ERROR_INVALID, "%s must be an object", key);
    *value = member;
    return true;
}

bool json_read_choice(const json_t *object, const char *key, const char *const *choices, size_t count,
                      int *value, Error *error) {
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
    return fail(error, ERROR_INVALID, "%s must be one of: %s", key, buffer_string(&listed));
}
