/* What differs between two configurations. */
#include <stdlib.h>
#include <string.h>

#include "config/keys.h"

static bool same_strings(const char *a, const char *b) {
    return a && b ? strcmp(a, b) == 0 : a == b;
}

static bool same_devices(const DeviceList *a, const DeviceList *b) {
    return a->count == b->count && memcmp(a->names, b->names, a->count * sizeof *a->names) == 0;
}

static bool same_values(KeyType type, const void *a, const void *b) {
    switch (type) {
    case KEY_STRING:
    case KEY_PATH:
    case KEY_ORIGINS:
        return same_strings(*(char *const *)a, *(char *const *)b);
    case KEY_BOOLEAN:
        return *(const bool *)a == *(const bool *)b;
    case KEY_SWITCH:
        return *(const Switch *)a == *(const Switch *)b;
    case KEY_CHOICE:
    case KEY_INTEGER:
        return *(const int *)a == *(const int *)b;
    case KEY_NUMBER:
        return *(const double *)a == *(const double *)b;
    case KEY_NAMES:
    case KEY_OBJECT:
        return *(json_t *const *)a == *(json_t *const *)b ||
               json_equal(*(json_t *const *)a, *(json_t *const *)b);
    case KEY_DEVICES:
        return same_devices(a, b);
    }
    abort();
}

static bool is_listed(const char *name, const char *const *names) {
    while (*names && strcmp(*names, name) != 0)
        names++;
    return *names != NULL;
}

const char *config_difference(const Config *a, const Config *b, const char *const *ignored) {
    for (const ConfigKey *key = config_keys; key < config_keys + config_key_count; key++)
        if (!is_listed(key->name, ignored) &&
            !same_values(key->type, (const char *)a + key->offset, (const char *)b + key->offset))
            return key->name;
    return NULL;
}
