/* `tool_config FILE [KEY TEXT]...` reads a configuration as the daemon does and prints every key as JSON. */
#include <stdio.h>
#include <stdlib.h>

#include "config/keys.h"

static json_t *describe_devices(const DeviceList *devices) {
    if (devices->count == 0)
        return json_string("auto");
    json_t *names = json_array();
    for (int rank = 0; rank < devices->count; rank++) {
        DeviceLabel label = device_label(devices->names[rank]);
        json_array_append_new(names, json_string(label.text));
    }
    return names;
}

static json_t *describe(const Config *config, const ConfigKey *key) {
    const void *field = (const char *)config + key->offset;
    switch (key->type) {
    case KEY_STRING:
    case KEY_PATH:
    case KEY_ORIGINS:
        return json_pack("s?", *(char *const *)field);
    case KEY_NAMES:
    case KEY_OBJECT: {
        json_t *value = *(json_t *const *)field;
        return json_pack("O?", json_array_size(value) == 1 ? json_array_get(value, 0) : value);
    }
    case KEY_BOOLEAN:
        return json_boolean(*(const bool *)field);
    case KEY_CHOICE:
        return json_string(key->words[*(const int *)field]);
    case KEY_SWITCH:
        return *(const Switch *)field == SWITCH_AUTO ? json_string("auto")
                                                     : json_boolean(*(const Switch *)field == SWITCH_ON);
    case KEY_INTEGER:
        return json_integer(*(const int *)field);
    case KEY_NUMBER:
        return json_real(*(const double *)field);
    case KEY_DEVICES:
        return describe_devices(field);
    }
    abort();
}

static bool configure(Config *config, int argc, char **argv, Error *error) {
    if (argc % 2 != 0)
        return fail(error, ERROR_USAGE, "usage: tool_config FILE [KEY TEXT]...");
    if (!config_read_file(config, argv[1], error))
        return false;
    for (int i = 2; i < argc; i += 2)
        if (!config_set(config, argv[i], argv[i + 1], error))
            return false;
    return config_finish(config, error);
}

int main(int argc, char **argv) {
    CLEANUP(config_free) Config config;
    config_init(&config);
    Error error;
    if (!configure(&config, argc, argv, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return error_exit_code(&error);
    }
    json_auto_t *values = json_object();
    for (const ConfigKey *key = config_keys; key < config_keys + config_key_count; key++)
        json_object_set_new(values, key->name, describe(&config, key));
    AUTO_BUFFER text = {0};
    buffer_append_json(&text, values);
    puts(text.data);
    return EXIT_SUCCESS;
}
