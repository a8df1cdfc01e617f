/* The hashes by which a later process, or another host, knows a checkpoint to be the same. */
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "checkpoint/folder.h"
#include "checkpoint/quantisation.h"

static const char *const described_files[] = {
    "config.json",         "generation_config.json", "tokenizer.json",          "tokenizer_config.json",
    "chat_template.jinja", "chat_template.json",     "special_tokens_map.json",
};
/* These shape a kept cache too. Stored journals fix the list above. */
static const char *const further_files[] = {"preprocessor_config.json", "processor_config.json",
                                            MODELOPT_FILE};

static uint64_t hash_identity(uint64_t hash, const struct stat *status, bool with_ctime) {
    const uint64_t facts[] = {
        status->st_dev,          status->st_ino,         status->st_size,         status->st_mtim.tv_sec,
        status->st_mtim.tv_nsec, status->st_ctim.tv_sec, status->st_ctim.tv_nsec,
    };
    return XXH3_64bits_withSeed(facts, sizeof facts - (with_ctime ? 0 : 2 * sizeof *facts), hash);
}

static uint64_t hash_named(const Checkpoint *checkpoint, const char *name, uint64_t hash, bool with_ctime) {
    AUTO_FREE char *path = path_of(checkpoint, name);
    struct stat status;
    return stat(path, &status) == 0 ? hash_identity(hash, &status, with_ctime) : hash;
}

static uint64_t hash_identities(const Checkpoint *checkpoint, uint64_t hash, bool with_ctime) {
    struct stat status;
    for (size_t i = 0; i < COUNT_OF(described_files); i++)
        hash = hash_named(checkpoint, described_files[i], hash, with_ctime);
    for (size_t i = 0; i < checkpoint->file_count; i++)
        if (fstat(checkpoint->files[i]->descriptor, &status) == 0)
            hash = hash_identity(hash, &status, with_ctime);
    return hash;
}

/* Reads from about one tensor in `stride`, chosen by its name. */
static bool digest_tensors(const Checkpoint *checkpoint, size_t stride, Progress *progress, uint64_t *digest,
                           Error *error) {
    *digest = 0;
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        for (size_t j = 0; j < checkpoint->files[i]->tensor_count; j++) {
            const StoredTensor *tensor = &checkpoint->files[i]->tensors[j];
            uint64_t hash = XXH3_64bits_withSeed(tensor->name, strlen(tensor->name), tensor->bytes);
            hash = XXH3_64bits_withSeed(tensor->type_name, strlen(tensor->type_name), hash);
            char sample[4096];
            int64_t bytes = hash % stride == 0 ? MIN(tensor->bytes, (int64_t)sizeof sample) : 0;
            if (!safetensors_read(tensor->file, sample, bytes, tensor->offset + (tensor->bytes - bytes) / 2,
                                  error))
                return false;
            *digest += XXH3_64bits_withSeed(sample, bytes, hash); /* a sum has no order */
            progress_tick(progress);
        }
    }
    return true;
}

/* The request journal stores the result, so a change to this rule ends the requests of an upgrade. */
static bool hash_content(Checkpoint *checkpoint, Error *error) {
    enum {
        SAMPLED_TENSORS = 1024,
        MAX_FILE_BYTES = 1 << 28
    };
    size_t stride = 1 + json_object_size(checkpoint->places) / (SAMPLED_TENSORS + 1);
    if (!digest_tensors(checkpoint, stride, &(Progress){0}, &checkpoint->content, error))
        return false;
    for (size_t i = 0; i < COUNT_OF(described_files); i++) {
        AUTO_FREE char *path = path_of(checkpoint, described_files[i]);
        AUTO_BUFFER text = {0};
        struct stat status;
        /* A pipe can be read only once. A file that is needed and fails is reported by its own reader. */
        if (stat(path, &status) == 0 && S_ISREG(status.st_mode) &&
            file_read(path, MAX_FILE_BYTES, &text, &(Error){0}))
            checkpoint->content = XXH3_64bits_withSeed(text.data, text.length, checkpoint->content);
    }
    return true;
}

bool checkpoint_identify(Checkpoint *checkpoint, Error *error) {
    if (!hash_content(checkpoint, error))
        return false;
    checkpoint->fingerprint = hash_identities(checkpoint, checkpoint->content, false);
    for (size_t i = 0; i < COUNT_OF(further_files); i++)
        checkpoint->fingerprint = hash_named(checkpoint, further_files[i], checkpoint->fingerprint, false);
    return true;
}

uint64_t checkpoint_content(const Checkpoint *checkpoint) {
    return checkpoint->content;
}

uint64_t checkpoint_fingerprint_v1(const Checkpoint *checkpoint) {
    return hash_identities(checkpoint, 0, true);
}

uint64_t checkpoint_fingerprint(const Checkpoint *checkpoint) {
    const uint64_t parts[] = {checkpoint->fingerprint, checkpoint_of_drafter(checkpoint)->fingerprint};
    DrafterKind kind = checkpoint->architecture.drafter.kind;
    return kind == DRAFTER_NONE ? parts[0] : XXH3_64bits_withSeed(parts, sizeof parts, kind);
}

bool checkpoint_digest(const Checkpoint *checkpoint, Progress *progress, uint64_t *digest, Error *error) {
    return digest_tensors(checkpoint, 1, progress, digest, error);
}
