/* Finds a model's folder: a path, or a snapshot in the Hugging Face cache. */
#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tpd/checkpoint.h"

/* In the order in which huggingface_hub tries them. */
static const struct {
    const char *variable;
    const char *suffix;
} cache_roots[] = {
    {"HF_HUB_CACHE", ""},
    {"HUGGINGFACE_HUB_CACHE", ""},
    {"HF_HOME", "/hub"},
    {"XDG_CACHE_HOME", "/huggingface/hub"},
    {"HOME", "/.cache/huggingface/hub"},
};

static char *cache_root(Error *error) {
    for (size_t i = 0; i < COUNT_OF(cache_roots); i++) {
        const char *value = getenv(cache_roots[i].variable);
        if (value && *value)
            return string_format("%s%s", value, cache_roots[i].suffix);
    }
    struct passwd entry, *user = NULL;
    char strings[4096];
    if (getpwuid_r(getuid(), &entry, strings, sizeof strings, &user) == 0 && user)
        return string_format("%s/.cache/huggingface/hub", user->pw_dir);
    error_set(error, ERROR_INVALID, "there is no home folder for the Hugging Face cache; set HF_HOME");
    return NULL;
}

/* The length of the ORG or NAME at the start of `text`. */
static size_t word_length(const char *text) {
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || (text[length] && strchr("_-.", text[length])))
        length++;
    return text[0] == '.' || text[0] == '-' ? 0 : length;
}

static bool is_hub_name(const char *name) {
    size_t organisation = word_length(name);
    if (organisation == 0 || name[organisation] != '/')
        return false;
    const char *rest = name + organisation + 1;
    return *rest && word_length(rest) == strlen(rest);
}

static char *repository_in(const char *root, const char *name) {
    int slash = (int)strcspn(name, "/");
    return string_format("%s/models--%.*s--%s", root, slash, name, name + slash + 1);
}

char *checkpoint_cache_folder(const char *name, Error *error) {
    if (!is_hub_name(name)) {
        error_set(error, ERROR_INVALID, "\"%s\" is not a model name of the form ORG/NAME", name);
        return NULL;
    }
    AUTO_FREE char *root = cache_root(error);
    return root ? repository_in(root, name) : NULL;
}

static bool is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

/* The snapshot that refs/main names. A download of one commit leaves no such file, so a lone snapshot serves
 * too. NULL if there is neither. */
static char *find_snapshot(const char *repository) {
    AUTO_FREE char *snapshots = string_format("%s/snapshots", repository);
    AUTO_FREE char *reference = string_format("%s/refs/main", repository);
    AUTO_BUFFER commit = {0};
    Error ignored;
    if (!file_read(reference, 256, &commit, &ignored)) {
        buffer_truncate(&commit, 0);
        struct dirent **entries = NULL;
        int count = scandir(snapshots, &entries, is_visible, NULL);
        if (count == 1)
            buffer_append_string(&commit, entries[0]->d_name);
        for (int i = 0; i < count; i++)
            free(entries[i]);
        free(entries);
    }
    int length = (int)word_length(buffer_string(&commit));
    AUTO_FREE char *snapshot = string_format("%s/%.*s", snapshots, length, buffer_string(&commit));
    return length > 0 && is_folder(snapshot) ? string_copy(snapshot) : NULL;
}

static char *locate_in_cache(const char *name, Error *error) {
    AUTO_FREE char *repository = checkpoint_cache_folder(name, error);
    AUTO_FREE char *of_system = repository_in(SYSTEM_CACHE "/hub", name);
    char *snapshot = repository ? find_snapshot(repository) : NULL;
    snapshot = snapshot ? snapshot : find_snapshot(of_system);
    if (snapshot || !repository)
        return snapshot;
    if (access(repository, R_OK | X_OK) < 0 && errno == EACCES)
        error_set(error, ERROR_INVALID, "cannot read %s: %m", repository);
    else
        error_set(error, ERROR_INVALID, "model %s is no folder and is not cached at %s; run \"tpd pull %s\"",
                  name, repository, name);
    return NULL;
}

char *checkpoint_locate(const char *model, Error *error) {
    if (is_folder(model)) {
        /* People point at the cache's folder for a model as often as at the snapshot inside it. */
        AUTO_FREE char *config = string_format("%s/config.json", model);
        char *snapshot = file_exists(config) ? NULL : find_snapshot(model);
        return snapshot ? snapshot : string_copy(model);
    }
    if (file_exists(model))
        error_set(error, ERROR_INVALID, "model %s is a file; give the folder that holds config.json", model);
    else if (is_hub_name(model))
        return locate_in_cache(model, error);
    else
        error_set(error, ERROR_INVALID, "cannot open the model folder %s: %m", model);
    return NULL;
}
