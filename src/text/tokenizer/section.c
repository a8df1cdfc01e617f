/* What the sections of tokenizer.json have in common: typed steps, sequences of them, and their options. */
#include "text/tokenizer/tokenizer.h"

bool section_read(const json_t *section, const char *list_key, const StepReader *readers, void *part,
                  Error *error) {
    if (!section)
        return true;
    const char *type = json_member_string(section, "type");
    if (!type)
        return fail(error, ERROR_INVALID, "a step has no \"type\"");

    if (strcmp(type, "Sequence") == 0) {
        const json_t *steps = json_member(section, list_key);
        if (!json_is_array(steps))
            return fail(error, ERROR_INVALID, "a Sequence has no list of \"%s\"", list_key);
        for (size_t i = 0; i < json_array_size(steps); i++)
            if (!section_read(json_array_get(steps, i), list_key, readers, part, error))
                return false;
        return true;
    }

    AUTO_BUFFER supported = {0};
    for (const StepReader *reader = readers; reader->type; reader++) {
        if (strcmp(type, reader->type) == 0)
            return !reader->read || reader->read(part, section, error) || fail_in(error, "%s", type);
        buffer_printf(&supported, "%s, ", reader->type);
    }
    return fail(error, ERROR_INVALID, "\"%s\" is not supported; tpd reads %sand Sequence", type,
                buffer_string(&supported));
}

int section_choice(const json_t *step, const char *key, const char *const *names, size_t count, int fallback,
                   Error *error) {
    if (!json_member(step, key))
        return fallback;
    const char *name = span_of_json(json_member(step, key)).data;
    for (size_t i = 0; i < count; i++)
        if (strcmp(name, names[i]) == 0)
            return (int)i;
    error_set(error, ERROR_INVALID, "%s \"%s\" is not supported", key, name);
    return -1;
}

bool section_flag(const json_t *step, const char *key, bool fallback) {
    const json_t *flag = json_member(step, key);
    return flag ? json_is_true(flag) : fallback;
}
