/* Fills a Config from defaults, a file, flags and the environment. All of them go through store(). */
#include "tpd/config.h"

#include <ctype.h>
#include <math.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/devices.h"
#include "config/keys.h"
#include "config/origins.h"

enum {
    MAX_CREDENTIAL_BYTES = 1 << 20
};

static const char *environment_value(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *home_directory(void) {
    const char *home = environment_value("HOME");
    const struct passwd *user = home ? NULL : getpwuid(getuid());
    return user ? user->pw_dir : home;
}

/* ---- One value */

static void *field_of(Config *config, const ConfigKey *key) {
    return (char *)config + key->offset;
}

static bool refuse(const ConfigKey *key, const char *expected, const json_t *value, Error *error) {
    AUTO_BUFFER given = {0};
    buffer_append_json(&given, value);
    return fail(error, ERROR_INVALID, "\"%s\" must be %s, not %.128s", key->name, expected, given.data);
}

static bool is_printable(const char *text, size_t length) {
    for (size_t i = 0; i < length; i++)
        if (iscntrl((unsigned char)text[i]))
            return false;
    return true;
}

static bool check_string(const ConfigKey *key, const json_t *value, Error *error) {
    if (json_string_length(value) == 0)
        return refuse(key, "a string that is not empty", value, error);
    const char *text = json_string_value(value);
    size_t length = json_string_length(value);
    if (!is_printable(text, length))
        return refuse(key, "free of control characters", value, error);
    if (text[0] == ' ' || text[length - 1] == ' ')
        log_warning("\"%s\": the spaces at the ends of \"%s\" are part of it", key->name, text);
    return true;
}

static bool store_string(char **field, const ConfigKey *key, const json_t *value, Error *error) {
    if (!check_string(key, value, error))
        return false;
    const char *text = json_string_value(value);
    const char *home = key->type == KEY_PATH && strncmp(text, "~/", 2) == 0 ? home_directory() : NULL;
    free(*field);
    *field = home ? string_format("%s%s", home, text + 1) : string_copy(text);
    return true;
}

static bool store_json(json_t **field, const json_t *value) {
    json_decref(*field);
    *field = json_deep_copy(value);
    return true;
}

static bool store_names(json_t **field, const ConfigKey *key, const json_t *value, Error *error) {
    json_auto_t *names = json_is_array(value) ? json_incref((json_t *)value) : json_pack("[O]", value);
    if (json_array_size(names) == 0)
        return refuse(key, "a name, or a list of at least one", value, error);
    for (size_t i = 0; i < json_array_size(names); i++)
        if (!check_string(key, json_array_get(names, i), error))
            return false;
    return store_json(field, names);
}

static bool store_boolean(bool *field, const ConfigKey *key, const json_t *value, Error *error) {
    if (!json_is_boolean(value))
        return refuse(key, "true or false", value, error);
    *field = json_is_true(value);
    return true;
}

static bool store_switch(Switch *field, const ConfigKey *key, const json_t *value, Error *error) {
    json_auto_t *automatic = json_string("auto");
    if (json_is_boolean(value))
        *field = json_is_true(value) ? SWITCH_ON : SWITCH_OFF;
    else if (json_equal(value, automatic))
        *field = SWITCH_AUTO;
    else
        return refuse(key, "\"auto\", true or false", value, error);
    return true;
}

static bool store_choice(int *field, const ConfigKey *key, const json_t *value, Error *error) {
    AUTO_BUFFER wanted = {0};
    for (int i = 0; key->words[i]; i++) {
        json_auto_t *word = json_string(key->words[i]);
        if (json_equal(value, word)) {
            *field = i;
            return true;
        }
        buffer_printf(&wanted, "%s\"%s\"", i == 0 ? "" : key->words[i + 1] ? ", " : " or ", key->words[i]);
    }
    return refuse(key, wanted.data, value, error);
}

static bool store_number(void *field, const ConfigKey *key, const json_t *value, Error *error) {
    bool whole = key->type == KEY_INTEGER;
    double number = json_number_value(value);
    double fallback = strtod(key->fallback, NULL);
    bool in_range = number == fallback || (number >= key->minimum && number <= key->maximum);
    if (!json_is_number(value) || !in_range || (whole && number != floor(number))) {
        AUTO_FREE char *range =
            string_format("%s%s from %.10g to %.10g", fallback < key->minimum ? "0 (automatic) or " : "",
                          whole ? "a whole number" : "a number", key->minimum, key->maximum);
        return refuse(key, range, value, error);
    }
    if (whole)
        *(int *)field = (int)number;
    else
        *(double *)field = number;
    return true;
}

static bool store(Config *config, const ConfigKey *key, const json_t *value, Error *error) {
    void *field = field_of(config, key);
    switch (key->type) {
    case KEY_STRING:
    case KEY_PATH:
        return store_string(field, key, value, error);
    case KEY_BOOLEAN:
        return store_boolean(field, key, value, error);
    case KEY_SWITCH:
        return store_switch(field, key, value, error);
    case KEY_CHOICE:
        return store_choice(field, key, value, error);
    case KEY_INTEGER:
    case KEY_NUMBER:
        return store_number(field, key, value, error);
    case KEY_NAMES:
        return store_names(field, key, value, error);
    case KEY_OBJECT:
        return json_is_object(value) ? store_json(field, value) : refuse(key, "an object", value, error);
    case KEY_DEVICES:
        return devices_parse(value, field, error) || fail_in(error, "\"%s\"", key->name);
    case KEY_ORIGINS:
        return origins_parse(value, field, error) || fail_in(error, "\"%s\"", key->name);
    }
    abort();
}

/* Flags spell numbers, booleans, lists of names and objects as JSON does, and strings without quotes. */
static bool store_text(Config *config, const ConfigKey *key, const char *text, Error *error) {
    bool is_literal = key->type == KEY_BOOLEAN || key->type == KEY_SWITCH || key->type == KEY_INTEGER ||
                      key->type == KEY_NUMBER || key->type == KEY_OBJECT ||
                      (key->type == KEY_NAMES && *text == '[');
    json_auto_t *value = is_literal ? json_loads(text, JSON_DECODE_ANY, NULL) : NULL;
    if (!value)
        value = json_string_nocheck(text);
    return store(config, key, value, error);
}

/* ---- Defaults, the file and flags */

void config_init(Config *config) {
    *config = (Config){0};
    Error error;
    for (const ConfigKey *key = config_keys; key < config_keys + config_key_count; key++)
        if (key->fallback && !store_text(config, key, key->fallback, &error))
            abort(); /* the table contradicts itself */
}

static bool read_key(Config *config, const char *name, const json_t *value, Error *error) {
    const ConfigKey *key = config_key_find(name, error);
    return key && (json_is_null(value) || store(config, key, value, error));
}

static bool read_section(Config *config, const char *section, json_t *object, Error *error) {
    if (!json_is_object(object) && !json_is_null(object))
        return fail(error, ERROR_INVALID, "\"%s\" must be an object of further keys", section);
    const char *member;
    json_t *value;
    json_object_foreach (object, member, value) {
        AUTO_FREE char *name = string_format("%s.%s", section, member);
        if (!read_key(config, name, value, error))
            return false;
    }
    return true;
}

bool config_read_file(Config *config, const char *path, Error *error) {
    json_auto_t *root = json_parse_file(path, error);
    if (!root)
        return false;
    if (!json_is_object(root))
        return fail(error, ERROR_INVALID, "%s must hold one object, such as {\"model\": \"ORG/NAME\"}", path);
    const char *name;
    json_t *value;
    json_object_foreach (root, name, value) {
        if (!(config_is_section(name) ? read_section(config, name, value, error)
                                      : read_key(config, name, value, error)))
            return fail_in(error, "%s", path);
    }
    return true;
}

/* A value that is not JSON is a string. */
static void set_default(Config *config, const char *path, const char *text) {
    if (!config->defaults)
        config->defaults = json_object();
    json_t *object = config->defaults;
    for (const char *dot; (dot = strchr(path, '.')); path = dot + 1) {
        if (!json_is_object(json_object_getn(object, path, dot - path)))
            json_object_setn_new_nocheck(object, path, dot - path, json_object());
        object = json_object_getn(object, path, dot - path);
    }
    json_object_set_new_nocheck(object, path,
                                json_loads(text, JSON_DECODE_ANY, NULL) ?: json_text(text, strlen(text)));
}

bool config_set(Config *config, const char *key, const char *text, Error *error) {
    if (strncmp(key, "defaults.", strlen("defaults.")) == 0) {
        set_default(config, key + strlen("defaults."), text);
        return true;
    }
    if (config_is_section(key))
        return fail(error, ERROR_USAGE, "\"%s\" holds further keys; set one as %s.KEY", key, key);
    const ConfigKey *found = config_key_find(key, error);
    if (found && store_text(config, found, text, error))
        return true;
    error->kind = ERROR_USAGE;
    return false;
}

/* ---- Defaults from the environment */

static bool default_state_dir(char **folder, Error *error) {
    const char *from_systemd = environment_value("STATE_DIRECTORY");
    const char *state_home = environment_value("XDG_STATE_HOME");
    const char *home = home_directory();
    if (from_systemd)
        *folder = string_format("%.*s", (int)strcspn(from_systemd, ":"), from_systemd);
    else if (state_home)
        *folder = string_format("%s/tpd", state_home);
    else if (home)
        *folder = string_format("%s/.local/state/tpd", home);
    else
        return fail(error, ERROR_INVALID, "this user has no home directory; set \"state_dir\"");
    return true;
}

bool config_is_credential(const char *path) {
    const char *folder = environment_value("CREDENTIALS_DIRECTORY");
    return folder && strncmp(path, folder, strlen(folder)) == 0 && path[strlen(folder)] == '/';
}

bool config_credential_is_blank(const Buffer *text) {
    return strspn(buffer_string(text), " \t\r\n") == text->length;
}

/* A credential that exists and cannot be read is an error: ignoring it would serve without authentication. */
static bool default_to_credential(char **file, const char *name, Error *error) {
    const char *folder = environment_value("CREDENTIALS_DIRECTORY");
    if (*file || !folder)
        return true;
    AUTO_FREE char *path = string_format("%s/%s", folder, name);
    AUTO_BUFFER contents = {0};
    if (file_exists(path) && !file_read(path, MAX_CREDENTIAL_BYTES, &contents, error))
        return false;
    if (!config_credential_is_blank(&contents))
        *file = string_copy(path);
    return true;
}

static bool finish_cluster(Config *config, Error *error) {
    int hosts = config->cluster.hosts;
    if (hosts == 1 && (config->cluster.leader || config->cluster.secret_file || config->cluster.host > 0))
        return fail(error, ERROR_INVALID,
                    "\"cluster\" is for several hosts; set \"cluster.hosts\" to how many");
    if (hosts == 1)
        return true;
    if (config->cluster.host >= hosts)
        return fail(error, ERROR_INVALID, "\"cluster.host\" is %d, but %d hosts are numbered from 0 to %d",
                    config->cluster.host, hosts, hosts - 1);
    if (!config->cluster.leader)
        return fail(error, ERROR_INVALID,
                    "set \"cluster.leader\" to HOST:PORT, where the others reach host 0");
    if (hosts * config->devices.count > MAX_RANKS)
        return fail(error, ERROR_INVALID, "%d hosts of %d devices make %d ranks; at most %d work", hosts,
                    config->devices.count, hosts * config->devices.count, MAX_RANKS);
    if (config->peer_all_reduce == SWITCH_ON)
        return fail(error, ERROR_INVALID, "\"peer_all_reduce\" works only within one host; switch it off");
    return default_to_credential(&config->cluster.secret_file, "cluster-secret", error);
}

bool config_finish(Config *config, Error *error) {
    if (!config->model)
        return fail(error, ERROR_INVALID,
                    "no model is set; pass --model, or set \"model\" in the configuration");
    if (!config->served_name)
        config->served_name = json_pack("[o]", json_string_nocheck(config->model));
    return (config->state_dir || default_state_dir(&config->state_dir, error)) &&
           default_to_credential(&config->api_key_file, "api-keys", error) &&
           default_to_credential(&config->admin_key_file, "admin-key", error) &&
           finish_cluster(config, error);
}

void config_free(Config *config) {
    for (const ConfigKey *key = config_keys; key < config_keys + config_key_count; key++)
        if (key->type == KEY_STRING || key->type == KEY_PATH || key->type == KEY_ORIGINS)
            free_pointer(field_of(config, key));
        else if (key->type == KEY_NAMES || key->type == KEY_OBJECT)
            json_decref(*(json_t **)field_of(config, key));
    *config = (Config){0};
}
