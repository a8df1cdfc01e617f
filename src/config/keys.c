/* Every configuration key, with its type, default and range, and the search for a misspelt one. */
#include "config/keys.h"

#include <ctype.h>
#include <string.h>

enum {
    MAX_POSITIONS = 1 << 24,
    MAX_COMPARED = 64, /* characters of an unknown name that the search looks at */
    HOUR = 3600,
};

#define FIELD(path) .name = #path, .offset = offsetof(Config, path)
#define WORDS(...) .words = ((const char *const[]){__VA_ARGS__, NULL})

const ConfigKey config_keys[] = {
    {FIELD(model), KEY_PATH, NULL, 0, 0},
    {FIELD(served_name), KEY_NAMES, NULL, 0, 0},
    {FIELD(chat_template), KEY_PATH, NULL, 0, 0},
    {FIELD(defaults), KEY_OBJECT, NULL, 0, 0},
    {FIELD(listen), KEY_STRING, "127.0.0.1:8000", 0, 0},
    {FIELD(devices), KEY_DEVICES, "auto", 0, 0},
    {FIELD(require_gpu), KEY_BOOLEAN, "false", 0, 0},
    {FIELD(max_context), KEY_INTEGER, "0", 2, MAX_POSITIONS},
    {FIELD(max_sequences), KEY_INTEGER, "256", 1, STEP_MAX_SEQUENCES},
    {FIELD(max_queue), KEY_INTEGER, "1024", 0, 65536},
    {FIELD(request_memory_mib), KEY_INTEGER, "896", 1, 1 << 20},
    {FIELD(max_step_tokens), KEY_INTEGER, "0", 16, STEP_MAX_TOKENS},
    {FIELD(kv_cache_tokens), KEY_INTEGER, "0", PAGE_TOKENS, 1 << 30},
    {FIELD(kv_cache_type), KEY_CHOICE, "auto", WORDS("auto", "fp8")},
    {FIELD(quantised_activations), KEY_SWITCH, "auto", 0, 0},
    {FIELD(prefix_cache), KEY_BOOLEAN, "true", 0, 0},
    {FIELD(images), KEY_SWITCH, "auto", 0, 0},
    {FIELD(max_image_tokens), KEY_INTEGER, "4096", 1, 16384},
    {FIELD(peer_all_reduce), KEY_SWITCH, "auto", 0, 0},
    {FIELD(gpu_memory_fraction), KEY_NUMBER, "0.9", 0.01, 1},
    {FIELD(cpu_threads), KEY_INTEGER, "0", 1, 1024},
    {FIELD(cors_origins), KEY_ORIGINS, NULL, 0, 0},
    {FIELD(api_key_file), KEY_PATH, NULL, 0, 0},
    {FIELD(require_api_key), KEY_BOOLEAN, "false", 0, 0},
    {FIELD(admin_key_file), KEY_PATH, NULL, 0, 0},
    {FIELD(request_log), KEY_BOOLEAN, "true", 0, 0},
    {FIELD(state_dir), KEY_PATH, NULL, 0, 0},
    {FIELD(drain_timeout_s), KEY_NUMBER, "15", 0, HOUR},
    {FIELD(device_wait_s), KEY_NUMBER, "60", 0, HOUR},
    {FIELD(speculation.method), KEY_CHOICE, "auto", WORDS("auto", "off", "lookup", "mtp", "draft")},
    {FIELD(speculation.model), KEY_PATH, NULL},
    {FIELD(speculation.max_tokens), KEY_INTEGER, "0", 1, MAX_DRAFTS},
    {FIELD(nccl.library), KEY_PATH, "libnccl.so.2", 0, 0},
    {FIELD(watchdog.stall_timeout_s), KEY_NUMBER, "3", 0.05, HOUR},
    {FIELD(watchdog.abort_timeout_s), KEY_NUMBER, "1", 0.05, HOUR},
    {FIELD(watchdog.start_timeout_s), KEY_NUMBER, "120", 0.05, HOUR},
    {FIELD(watchdog.probe_interval_s), KEY_NUMBER, "2", 0.05, HOUR},
    {FIELD(restart.keep_requests), KEY_BOOLEAN, "true", 0, 0},
    {FIELD(restart.keep_weights), KEY_BOOLEAN, "true", 0, 0},
    {FIELD(restart.keep_cache), KEY_BOOLEAN, "true", 0, 0},
    {FIELD(cluster.hosts), KEY_INTEGER, "1", 1, MAX_RANKS},
    {FIELD(cluster.host), KEY_INTEGER, "0", 0, MAX_RANKS - 1},
    {FIELD(cluster.leader), KEY_STRING, NULL, 0, 0},
    {FIELD(cluster.secret_file), KEY_PATH, NULL, 0, 0},
};

const size_t config_key_count = COUNT_OF(config_keys);

/* Levenshtein's distance, ignoring the case of `given`. */
static size_t edit_distance(const char *given, const char *known, size_t known_length) {
    size_t length = strnlen(given, MAX_COMPARED);
    size_t row[MAX_COMPARED + 1];
    for (size_t i = 0; i <= length; i++)
        row[i] = i;
    for (size_t k = 0; k < known_length; k++) {
        size_t diagonal = row[0]++;
        for (size_t i = 1; i <= length; i++) {
            size_t replaced = diagonal + (tolower((unsigned char)given[i - 1]) != known[k]);
            diagonal = row[i];
            row[i] = MIN(replaced, MIN(row[i], row[i - 1]) + 1);
        }
    }
    return row[length];
}

static const char *last_part(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

/* Last parts are compared too, which finds a key that was put in the wrong section, or in none. */
static size_t distance_to_key(const char *given, const char *key) {
    size_t whole = edit_distance(given, key, strlen(key));
    size_t part = edit_distance(last_part(given), last_part(key), strlen(last_part(key))) + 1;
    return MIN(whole, part);
}

static void report_unknown(const char *name, Error *error) {
    const char *nearest = "";
    size_t nearest_length = 0, least = SIZE_MAX;
    for (size_t i = 0; i < config_key_count; i++) {
        const char *key = config_keys[i].name;
        size_t section_length = strcspn(key, ".");
        size_t to_key = distance_to_key(name, key);
        size_t to_section = edit_distance(name, key, section_length);
        if (MIN(to_key, to_section) < least) {
            least = MIN(to_key, to_section);
            nearest = key;
            nearest_length = to_section < to_key ? section_length : strlen(key);
        }
    }
    error_set(error, ERROR_INVALID, "unknown key \"%.128s\"; the nearest known one is \"%.*s\"", name,
              (int)nearest_length, nearest);
}

const ConfigKey *config_key_find(const char *name, Error *error) {
    for (size_t i = 0; i < config_key_count; i++)
        if (strcmp(config_keys[i].name, name) == 0)
            return &config_keys[i];
    report_unknown(name, error);
    return NULL;
}

bool config_is_section(const char *name) {
    size_t length = strlen(name);
    for (size_t i = 0; i < config_key_count; i++)
        if (strncmp(config_keys[i].name, name, length) == 0 && config_keys[i].name[length] == '.')
            return true;
    return false;
}
