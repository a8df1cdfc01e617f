/* Blobs, links and references. Each appears by a rename, so a reader never sees half of one. */
#include "cli/hub_cache.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

bool hub_cache_is_safe_name(const char *name) {
    bool starts_part = true;
    for (; *name; name++) {
        bool is_plain = isalnum((unsigned char)*name) || strchr("_-+=@,", *name);
        if (!is_plain && (starts_part || !strchr("./", *name)))
            return false;
        starts_part = *name == '/';
    }
    return !starts_part;
}

static bool create_parent(const char *path, Error *error) {
    AUTO_FREE char *parent = string_format("%.*s", (int)(strrchr(path, '/') - path), path);
    return directory_create(parent, error);
}

static bool move_into_place(const char *from, const char *to, Error *error) {
    return rename(from, to) == 0 || fail(error, ERROR_UNAVAILABLE, "cannot create %s: %m", to);
}

/* Returns a descriptor, or -1. */
static int open_for_appending(const char *path, Error *error) {
    if (!create_parent(path, error))
        return -1;
    int descriptor = open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (descriptor < 0)
        error_set(error, ERROR_UNAVAILABLE, "cannot write %s: %m", path);
    return descriptor;
}

/* ---- Blobs */

static void digest_free(EVP_MD_CTX **digest) {
    EVP_MD_CTX_free(*digest);
}

static bool compute_hash(int descriptor, bool as_git_blob, Buffer *hash, Error *error) {
    enum {
        BLOCK_BYTES = 1 << 20
    };
    CLEANUP(digest_free) EVP_MD_CTX *digest = EVP_MD_CTX_new();
    if (!digest || !EVP_DigestInit_ex(digest, as_git_blob ? EVP_sha1() : EVP_sha256(), NULL))
        return fail(error, ERROR_UNAVAILABLE, "libcrypto does not offer %s",
                    as_git_blob ? "SHA-1" : "SHA-256");
    int64_t size = lseek(descriptor, 0, SEEK_END);
    AUTO_FREE char *prefix = string_format("blob %" PRId64, size);
    if (as_git_blob)
        EVP_DigestUpdate(digest, prefix, strlen(prefix) + 1);

    AUTO_FREE char *block = allocate(BLOCK_BYTES, 1);
    for (int64_t at = 0; at < size;) {
        ssize_t length = pread(descriptor, block, BLOCK_BYTES, at);
        if (length <= 0)
            return fail(error, ERROR_UNAVAILABLE, "cannot read the download back: %m");
        EVP_DigestUpdate(digest, block, length);
        at += length;
    }
    unsigned char bytes[EVP_MAX_MD_SIZE];
    unsigned count = 0;
    EVP_DigestFinal_ex(digest, bytes, &count);
    for (unsigned i = 0; i < count; i++)
        buffer_printf(hash, "%02x", bytes[i]);
    return true;
}

static bool check_room(int descriptor, int64_t needed, Error *error) {
    struct statvfs disk;
    if (fstatvfs(descriptor, &disk) < 0 || disk.f_blocks == 0)
        return true; /* some file systems do not say */
    double available = (double)disk.f_bavail * (double)disk.f_frsize;
    return (double)needed <= available ||
           fail(error, ERROR_UNAVAILABLE,
                "it needs %.2f GB more, and the cache's disk has %.2f GB free; HF_HOME moves the cache",
                (double)needed / 1e9, available / 1e9);
}

static bool download_verified(const Hub *hub, const HubFile *file, int descriptor, Error *error) {
    int64_t present = lseek(descriptor, 0, SEEK_END);
    if (!check_room(descriptor, file->size - present, error))
        return false;
    /* What an earlier run left may be damaged, so a wrong hash earns one fresh start. Without a size, there
     * is no telling whether anything is left to ask for. */
    bool starts_afresh = file->size == UNKNOWN_SIZE;
    for (int round = 0; round < 2; round++, starts_afresh = true) {
        AUTO_BUFFER hash = {0};
        if (starts_afresh && ftruncate(descriptor, 0) < 0)
            return fail(error, ERROR_UNAVAILABLE, "cannot write to the cache: %m");
        if (!hub_download(hub, file, descriptor, error) ||
            !compute_hash(descriptor, strlen(file->hash) == SHA1_DIGITS, &hash, error))
            return false;
        if (strcmp(buffer_string(&hash), file->hash) == 0)
            return fsync(descriptor) == 0 || fail(error, ERROR_UNAVAILABLE, "cannot write to the cache: %m");
        error_set(error, ERROR_UNAVAILABLE, "its checksum is %s, but the hub promised %s",
                  buffer_string(&hash), file->hash);
    }
    if (ftruncate(descriptor, 0) < 0)
        log_warning("cannot discard the damaged download: %m");
    return false;
}

static bool has_blob(const char *path, const HubFile *file) {
    struct stat status;
    return stat(path, &status) == 0 && (file->size == UNKNOWN_SIZE || status.st_size == file->size);
}

/* Returns a descriptor that holds the blob's lock, or -1. A file system without locks goes unprotected. */
static int lock_blob(const char *folder, const HubFile *file, Error *error) {
    const char *base = strrchr(folder, '/');
    AUTO_FREE char *path =
        string_format("%.*s/.locks%s/%s.lock", (int)(base - folder), folder, base, file->hash);
    int lock = open_for_appending(path, error);
    if (lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK) {
        log_info("%s: waiting for another process that is downloading it", file->name);
        flock(lock, LOCK_EX);
    }
    return lock;
}

static bool fetch_blob(const char *folder, const Hub *hub, const HubFile *file, Error *error) {
    AUTO_FREE char *path = string_format("%s/blobs/%s", folder, file->hash);
    AUTO_CLOSE int lock = lock_blob(folder, file, error);
    if (lock < 0)
        return false;
    if (has_blob(path, file))
        return true;
    AUTO_FREE char *partial = string_format("%s.incomplete", path);
    AUTO_CLOSE int descriptor = open_for_appending(partial, error);
    return descriptor >= 0 && download_verified(hub, file, descriptor, error) &&
           move_into_place(partial, path, error);
}

/* ---- Snapshots and references */

static char *temporary_name(const char *path) {
    char *name = string_format("%s.%d.tmp", path, (int)getpid());
    unlink(name);
    return name;
}

static bool link_blob(const char *path, const HubFile *file, Error *error) {
    AUTO_BUFFER target = {0};
    for (const char *slash = strchr(file->name, '/'); slash; slash = strchr(slash + 1, '/'))
        buffer_append_string(&target, "../");
    buffer_printf(&target, "../../blobs/%s", file->hash);
    AUTO_FREE char *temporary = temporary_name(path);
    if (!create_parent(path, error))
        return false;
    if (symlink(target.data, temporary) < 0)
        return fail(error, ERROR_UNAVAILABLE, "cannot create the link %s: %m", path);
    return move_into_place(temporary, path, error);
}

bool hub_cache_fetch(const char *folder, const Hub *hub, const char *commit, const char *name, Error *error) {
    if (!hub_cache_is_safe_name(name))
        return fail(error, ERROR_INVALID, "\"%.200s\" is not a safe name for a file", name);
    AUTO_FREE char *path = string_format("%s/snapshots/%s/%s", folder, commit, name);
    HubFile file = {.commit = commit, .name = name};
    bool succeeded =
        hub_describe_file(hub, &file, error) &&
        (has_blob(path, &file) || (fetch_blob(folder, hub, &file, error) && link_blob(path, &file, error)));
    return succeeded || fail_in(error, "%s", name);
}

static void read_reference(const char *folder, const char *revision, Buffer *commit) {
    AUTO_FREE char *path = string_format("%s/refs/%s", folder, revision);
    Error ignored;
    if (hub_is_hash(revision, SHA1_DIGITS))
        buffer_append_string(commit, revision);
    else if (file_read(path, 256, commit, &ignored))
        buffer_truncate(commit, SHA1_DIGITS);
}

bool hub_cache_write_reference(const char *folder, const char *revision, const char *commit, Error *error) {
    AUTO_BUFFER old = {0};
    read_reference(folder, revision, &old);
    if (strcmp(buffer_string(&old), commit) == 0)
        return true;
    AUTO_FREE char *path = string_format("%s/refs/%s", folder, revision);
    AUTO_FREE char *temporary = temporary_name(path);
    AUTO_CLOSE int descriptor = open_for_appending(temporary, error);
    if (descriptor < 0)
        return false;
    if (write(descriptor, commit, SHA1_DIGITS) != SHA1_DIGITS || fsync(descriptor) < 0)
        return fail(error, ERROR_UNAVAILABLE, "cannot write %s: %m", path);
    return move_into_place(temporary, path, error);
}

char *hub_cache_snapshot(const char *folder, const char *revision) {
    AUTO_BUFFER commit = {0};
    read_reference(folder, revision, &commit);
    return hub_is_hash(buffer_string(&commit), SHA1_DIGITS)
               ? string_format("%s/snapshots/%s", folder, commit.data)
               : NULL;
}
