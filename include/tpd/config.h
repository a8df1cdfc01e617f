/* The daemon's configuration. It is filled in before any thread starts and only read afterwards.
 * docs/configuration.md describes each key. */
#pragma once

#include "tpd/base.h"
#include "tpd/step.h"

typedef enum DeviceKind {
    DEVICE_CPU,
    DEVICE_CUDA,
} DeviceKind;

typedef struct DeviceName {
    DeviceKind kind;
    int index; /* CUDA's ordinal */
} DeviceName;

/* One device for each rank, all of one kind. */
typedef struct DeviceList {
    int count; /* 0 is "auto" */
    DeviceName names[MAX_RANKS];
} DeviceList;

/* A key that takes "auto", true or false. */
typedef enum Switch {
    SWITCH_AUTO,
    SWITCH_ON,
    SWITCH_OFF,
} Switch;

typedef enum CacheType {
    CACHE_TYPE_AUTO, /* that of the activations */
    CACHE_TYPE_FP8,
} CacheType;

typedef enum SpeculationMethod {
    SPECULATION_AUTO,
    SPECULATION_OFF,
    SPECULATION_LOOKUP,
    SPECULATION_MTP,
    SPECULATION_DRAFT,
} SpeculationMethod;

/* A string is NULL when its key is unset and has no default. */
typedef struct Config {
    char *model;
    json_t *served_name; /* a list: the model's name, then others that it answers to */
    char *chat_template;
    json_t *defaults; /* an object, or NULL; the served model checks its members */
    char *listen;
    DeviceList devices; /* this host's */
    bool require_gpu;   /* "auto" fails instead of taking the CPU */
    int max_context;    /* 0: the model's own, or as much of it as fits */
    int max_sequences;
    int max_queue;
    int request_memory_mib;
    int max_step_tokens; /* 0: the backend's choice */
    int kv_cache_tokens; /* 0: what memory allows */
    CacheType kv_cache_type;
    Switch quantised_activations;
    bool prefix_cache;
    Switch images;
    int max_image_tokens;
    Switch peer_all_reduce;
    double gpu_memory_fraction;
    int cpu_threads;    /* for all ranks together; 0: the cores that the process may use */
    char *cors_origins; /* between commas */
    char *api_key_file;
    bool require_api_key;
    char *admin_key_file;
    bool request_log;
    char *state_dir;
    double drain_timeout_s;
    double device_wait_s; /* under systemd, for a missing or still occupied GPU */
    struct {
        SpeculationMethod method;
        char *model;
        int max_tokens; /* 0: the method's */
    } speculation;
    struct {
        char *library;
    } nccl;
    struct {
        double stall_timeout_s;
        double abort_timeout_s;
        double start_timeout_s; /* the stall timeout until READY */
        double probe_interval_s;
    } watchdog;
    struct {
        bool keep_requests;
        bool keep_weights;
        bool keep_cache;
    } restart;
    struct {
        int hosts; /* 1: this host is alone, and the other keys are unset */
        int host;  /* 0 is the leader */
        char *leader;
        char *secret_file;
    } cluster;
} Config;

void config_init(Config *config); /* the defaults */
bool config_read_file(Config *config, const char *path, Error *error);
/* Sets one key, such as "watchdog.stall_timeout_s", from the text of a command-line flag. */
bool config_set(Config *config, const char *key, const char *text, Error *error);
/* Requires `model`, and fills in the defaults that depend on other keys or on the environment. */
bool config_finish(Config *config, Error *error);
void config_free(Config *config);
/* The name of the first key whose value differs, or NULL. `ignored` is a list that ends in NULL, of names, or
 * of sections with their dot. */
const char *config_difference(const Config *a, const Config *b, const char *const *ignored);
/* A hash of the names and values of all other keys. */
uint64_t config_digest(const Config *config, const char *const *ignored);

/* Whether the file is one of systemd's credentials. */
bool config_is_credential(const char *path);
/* The unit passes a blank credential where the operator has given none. */
bool config_credential_is_blank(const Buffer *text);

/* "cpu" or "cuda:1". */
typedef struct DeviceLabel {
    char text[16];
} DeviceLabel;

DeviceLabel device_label(DeviceName name);
