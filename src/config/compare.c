/* What differs between two configurations. */
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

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
    for (; *names; names++) {
        size_t length = strlen(*names);
        if (strncmp(*names, name, length) == 0 && (name[length] == '\0' || name[length - 1] == '.'))
            return true;
    }
    return false;
}

const char *config_difference(const Config *a, const Config *b, const char *const *ignored) {
    for (const ConfigKey *key = config_keys; key < config_keys + config_key_count; key++)
        if (!is_listed(key->name, ignored) &&
            !same_values(key->type, (const char *)a + key->offset, (const char *)b + key->offset))
            return key->name;
    return NULL;
}

static void append_value(Buffer *bytes, KeyType type, const void *value) {
    switch (type) {
    case KEY_STRING:
    case KEY_PATH:
    case KEY_ORIGINS:
        buffer_append_string(bytes, *(char *const *)value ?: "");
        break;
    case KEY_BOOLEAN:
        buffer_append(bytes, value, sizeof(bool));
        break;
    case KEY_SWITCH:
    case KEY_CHOICE:
    case KEY_INTEGER:
        buffer_append(bytes, value, sizeof(int));
        break;
    case KEY_NUMBER:
        buffer_append(bytes, value, sizeof(double));
        break;
    case KEY_NAMES:
    case KEY_OBJECT:
        buffer_append_json(bytes, *(json_t *const *)value ?: json_null());
        break;
    case KEY_DEVICES: {
        const DeviceList *list = value;
        buffer_append(bytes, list->names, list->count * sizeof *list->names);
        break;
    }
    }
}

uint64_t config_digest(const Config *config, const char *const *ignored) {
    AUTO_BUFFER bytes = {0};
    for (const ConfigKey *key = config_keys; key < config_keys + config_key_count; key++) {
        if (is_listed(key->name, ignored))
            continue;
        buffer_printf(&bytes, "\n%s=", key->name);
        append_value(&bytes, key->type, (const char *)config + key->offset);
    }
    return XXH3_64bits(bytes.data, bytes.length);
}
