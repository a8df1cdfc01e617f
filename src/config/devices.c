/* Device names, read and written. */
#include "config/devices.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_INDEX_DIGITS = 3
};

DeviceLabel device_label(DeviceName name) {
    DeviceLabel label = {"cpu"};
    if (name.kind == DEVICE_CUDA)
        snprintf(label.text, sizeof label.text, "cuda:%d", name.index);
    return label;
}

static bool is_index(const char *text) {
    size_t digits = strspn(text, "0123456789");
    return digits > 0 && digits <= MAX_INDEX_DIGITS && text[digits] == '\0';
}

static bool parse_name(const char *text, DeviceName *name, Error *error) {
    static const char prefix[] = "cuda:";
    size_t prefix_length = strlen(prefix);
    if (strcmp(text, "cpu") == 0)
        *name = (DeviceName){DEVICE_CPU, 0};
    else if (strcmp(text, "cuda") == 0)
        *name = (DeviceName){DEVICE_CUDA, 0};
    else if (strncmp(text, prefix, prefix_length) == 0 && is_index(text + prefix_length))
        *name = (DeviceName){DEVICE_CUDA, (int)strtol(text + prefix_length, NULL, 10)};
    else
        return fail(error, ERROR_INVALID, "\"%.64s\" is not a device; write \"cpu\", or \"cuda:N\" for GPU N",
                    text);
    return true;
}

static bool add_device(DeviceList *devices, const char *text, Error *error) {
    if (devices->count == MAX_RANKS)
        return fail(error, ERROR_INVALID, "at most %d devices can be listed", MAX_RANKS);
    DeviceName *name = &devices->names[devices->count++];
    if (!parse_name(text, name, error))
        return false;
    if (name->kind != devices->names[0].kind)
        return fail(error, ERROR_INVALID, "CPU and CUDA ranks cannot be mixed; list only one kind");
    return true;
}

static bool parse_text(const char *text, DeviceList *devices, Error *error) {
    AUTO_FREE char *copy = string_copy(text);
    char *rest = NULL;
    for (char *name = strtok_r(copy, ", ", &rest); name; name = strtok_r(NULL, ", ", &rest))
        if (!add_device(devices, name, error))
            return false;
    return true;
}

static bool parse_array(const json_t *array, DeviceList *devices, Error *error) {
    for (size_t i = 0; i < json_array_size(array); i++) {
        const char *name = json_string_value(json_array_get(array, i));
        if (!name)
            return fail(error, ERROR_INVALID, "entry %zu must be a string, such as \"cuda:0\"", i + 1);
        if (!add_device(devices, name, error))
            return false;
    }
    return true;
}

bool devices_parse(const json_t *value, DeviceList *devices, Error *error) {
    DeviceList parsed = {0};
    const char *text = json_string_value(value);
    if (!text || strcmp(text, "auto") != 0) {
        if (!(text ? parse_text(text, &parsed, error) : parse_array(value, &parsed, error)))
            return false;
        if (parsed.count == 0)
            return fail(error, ERROR_INVALID, "write \"auto\", or list one device for each rank");
    }
    *devices = parsed;
    return true;
}
