#include <math.h>

#include "checkpoint/settings.h"

bool setting_integer(const json_t *object, const char *key, int least, int most, int *value, Error *error) {
    const json_t *member = json_member(object, key);
    if (!member)
        return true;
    double number = json_number_value(member);
    if (!json_is_number(member) || number != floor(number) || number < least || number > most)
        return fail(error, ERROR_INVALID, "%s must be an integer from %d to %d", key, least, most);
    *value = (int)number;
    return true;
}

bool setting_real(const json_t *object, const char *key, double least, double most, float *value,
                  Error *error) {
    const json_t *member = json_member(object, key);
    if (!member)
        return true;
    double number = json_number_value(member);
    if (!json_is_number(member) || number < least || number > most)
        return fail(error, ERROR_INVALID, "%s must be a number from %g to %g", key, least, most);
    *value = (float)number;
    return true;
}

bool setting_flag(const json_t *object, const char *key, bool *value, Error *error) {
    const json_t *member = json_member(object, key);
    if (!member)
        return true;
    if (!json_is_boolean(member))
        return fail(error, ERROR_INVALID, "%s must be true or false", key);
    *value = json_is_true(member);
    return true;
}
