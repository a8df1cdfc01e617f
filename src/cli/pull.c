/* `tpd pull`: decides which of a model's files tpd needs, and brings them into the Hugging Face cache. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/hub_cache.h"
#include "cli/transfer.h"
#include "tpd/checkpoint.h"

#define SINGLE_FILE "model.safetensors"
#define INDEX_FILE "model.safetensors.index.json"

/* These come before the weights, so a snapshot that has its weights has these too. */
static const char *const small_files[] = {
    "hf_quant_config.json", /* which the check of config.json reads too */
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
};

static bool has_file(const char *snapshot, const char *name) {
    AUTO_FREE char *path = string_format("%s/%s", snapshot, name);
    return file_exists(path);
}

/* The files that the snapshot's index names, as the keys of an object. */
static json_t *read_shard_names(const char *snapshot, Error *error) {
    AUTO_FREE char *path = string_format("%s/" INDEX_FILE, snapshot);
    json_auto_t *index = json_parse_file(path, error);
    if (!index)
        return NULL;
    json_auto_t *shards = json_object();
    const char *tensor;
    json_t *file;
    json_object_foreach (json_member(index, "weight_map"), tensor, file) {
        if (json_is_string(file))
            json_object_set_new(shards, json_string_value(file), json_null());
    }
    if (json_object_size(shards) > 0)
        return json_incref(shards);
    error_set(error, ERROR_INVALID, "%s names no weights", path);
    return NULL;
}

/* A drafter uses its model's. */
static bool lacks_tokenizer(const char *snapshot) {
    return !has_file(snapshot, "tokenizer.json") && !checkpoint_is_drafter(snapshot);
}

static bool is_complete(const char *snapshot) {
    if (!has_file(snapshot, "config.json") || lacks_tokenizer(snapshot))
        return false;
    if (has_file(snapshot, SINGLE_FILE))
        return true;
    Error ignored;
    json_auto_t *shards = read_shard_names(snapshot, &ignored);
    const char *name;
    json_t *unused;
    json_object_foreach (shards, name, unused) {
        if (!has_file(snapshot, name))
            return false;
    }
    return shards != NULL;
}

static bool is_listed(const json_t *description, const char *name) {
    const json_t *files = json_member(description, "siblings");
    for (size_t i = 0; i < json_array_size(files); i++) {
        const char *listed = json_member_string(json_array_get(files, i), "rfilename");
        if (listed && strcmp(listed, name) == 0)
            return true;
    }
    return false;
}

static bool check_listing(const json_t *description, Error *error) {
    if (!is_listed(description, SINGLE_FILE) && !is_listed(description, INDEX_FILE))
        return fail(error, ERROR_INVALID,
                    "it has neither " SINGLE_FILE " nor " INDEX_FILE
                    "; tpd reads no other format of weights");
    return is_listed(description, "config.json") ||
           fail(error, ERROR_INVALID, "it has no config.json, which tpd needs");
}

static bool fetch_shards(const char *folder, const Hub *hub, const char *commit, Error *error) {
    if (!hub_cache_fetch(folder, hub, commit, INDEX_FILE, error))
        return false;
    AUTO_FREE char *snapshot = hub_cache_snapshot(folder, commit);
    json_auto_t *shards = read_shard_names(snapshot, error);
    const char *name;
    json_t *unused;
    json_object_foreach (shards, name, unused) {
        if (!hub_cache_fetch(folder, hub, commit, name, error))
            return false;
    }
    return shards != NULL;
}

static bool check_config(const char *folder, const char *commit, Error *error) {
    AUTO_FREE char *snapshot = hub_cache_snapshot(folder, commit);
    Error reason;
    return checkpoint_check_config(snapshot, &reason) ||
           fail(error, ERROR_INVALID, "tpd cannot run it (--force downloads it anyway): %s", reason.message);
}

static bool fetch_files(const char *folder, const Hub *hub, const json_t *description, bool is_forced,
                        Error *error) {
    const char *commit = json_member_string(description, "sha");
    for (size_t i = 0; i < COUNT_OF(small_files); i++) {
        const char *name = small_files[i];
        if (is_listed(description, name) && !hub_cache_fetch(folder, hub, commit, name, error))
            return false;
        if (strcmp(name, "config.json") == 0 && !is_forced && !check_config(folder, commit, error))
            return false;
    }
    AUTO_FREE char *snapshot = hub_cache_snapshot(folder, commit);
    if (lacks_tokenizer(snapshot))
        return fail(error, ERROR_INVALID, "it has no tokenizer.json, which tpd needs");
    return is_listed(description, SINGLE_FILE) ? hub_cache_fetch(folder, hub, commit, SINGLE_FILE, error)
                                               : fetch_shards(folder, hub, commit, error);
}

static bool is_offline(void) {
    const char *value = transfer_setting("HF_HUB_OFFLINE");
    return value && (strchr("1tTyY", value[0]) || strcasecmp(value, "on") == 0);
}

/* Leaves `revision` standing for a complete snapshot. The reference moves last, so a daemon that starts
 * meanwhile still finds the old one. */
static bool pull(const char *folder, const Hub *hub, const char *revision, bool is_forced, Error *error) {
    AUTO_FREE char *cached = hub_cache_snapshot(folder, revision);
    bool has_copy = cached && is_complete(cached);
    if (is_offline())
        return has_copy ||
               fail(error, ERROR_UNAVAILABLE, "it is not in the cache, and HF_HUB_OFFLINE is set");

    Hub first_contact = *hub;
    if (has_copy)
        first_contact.attempts = 1; /* with a copy at hand, nobody wants to wait for the network */
    json_auto_t *description = hub_describe_revision(&first_contact, revision, error);
    if (!description && has_copy && error->kind == ERROR_UNAVAILABLE) {
        log_warning("using the cached copy of %s: %s", hub->model, error->message);
        return true;
    }
    if (!description)
        return false;
    const char *commit = json_member_string(description, "sha");
    if (hub_is_hash(revision, SHA1_DIGITS) && strcmp(revision, commit) != 0)
        return fail(error, ERROR_INVALID, "the hub offers commit %s instead", commit);
    return check_listing(description, error) && fetch_files(folder, hub, description, is_forced, error) &&
           hub_cache_write_reference(folder, revision, commit, error);
}

/* The service runs as a user of its own, so everything must be readable by all. */
static bool use_system_cache(Error *error) {
    umask(022);
    unsetenv("HF_HUB_CACHE");
    unsetenv("HUGGINGFACE_HUB_CACHE");
    setenv("HF_HOME", SYSTEM_CACHE, 1);
    if (directory_create(SYSTEM_CACHE, error) && access(SYSTEM_CACHE, W_OK) == 0)
        return true;
    return fail(error, ERROR_UNAVAILABLE, "cannot write to " SYSTEM_CACHE "; run --system as root");
}

bool command_pull(int argc, char **argv, Error *error) {
    const char *model = NULL, *revision = "main";
    bool for_system = false, is_forced = false;
    const Flag flags[] = {
        {FLAG_OPERAND, "ORG/NAME", "", "The model's name on the hub", .text = &model},
        {FLAG_TEXT, "--revision", "REVISION", "A branch, tag or commit (main)", .text = &revision},
        {FLAG_SWITCH, "--system", "", "Fill the service's cache, " SYSTEM_CACHE, .on = &for_system},
        {FLAG_SWITCH, "--force", "", "Download it even if tpd cannot run it", .on = &is_forced},
    };
    if (!flags_parse(
            argc, argv,
            "Downloads a model into the Hugging Face cache, and prints its folder.\n"
            "HF_HOME moves the cache, HF_TOKEN opens gated models, and HF_ENDPOINT names another hub.",
            flags, COUNT_OF(flags), error))
        return false;
    if (!hub_cache_is_safe_name(revision))
        return fail(error, ERROR_USAGE, "\"%s\" is not the name of a branch, tag or commit", revision);

    /* The token is read first: it is the user's, wherever the files go. */
    CLEANUP(hub_close) Hub hub = {0};
    if (!hub_open(&hub, model, error) || (for_system && !use_system_cache(error)))
        return false;
    AUTO_FREE char *folder = checkpoint_cache_folder(model, error);
    if (!folder) {
        error->kind = ERROR_USAGE;
        return false;
    }
    if (!pull(folder, &hub, revision, is_forced, error))
        return fail_in(error, "cannot pull %s at revision %s", model, revision);
    AUTO_FREE char *snapshot = hub_cache_snapshot(folder, revision);
    if (!snapshot || puts(snapshot) < 0 || fflush(stdout) != 0)
        return fail(error, ERROR_UNAVAILABLE, "cannot print the snapshot's folder: %m");
    return true;
}
