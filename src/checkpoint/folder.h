/* The inside of a Checkpoint. */
#pragma once

#include "checkpoint/implied_tensors.h"
#include "checkpoint/safetensors.h"

struct Checkpoint {
    char *folder;
    Architecture architecture;
    GenerationDefaults generation;
    TensorFile **files;
    size_t file_count;
    json_t *places;          /* each tensor's name, and the index of the first file that has it */
    json_t *aliases;         /* each bare name, and the list of the stored names that have it */
    bool is_nested;          /* in a model that also sees, whose other tensors are never asked for */
    ImpliedTensors *implied; /* in place of files, for planning */
    uint64_t content;
    uint64_t fingerprint;
    bool declares_mtp;
    Checkpoint *drafter;     /* where that has a folder of its own */
    Checkpoint *without_mtp; /* a shallow copy, from before the head was added */
};

static inline char *path_of(const Checkpoint *checkpoint, const char *name) {
    return string_format("%s/%s", checkpoint->folder, name);
}

/* Fills in `content` and `fingerprint`, once the files are open. */
bool checkpoint_identify(Checkpoint *checkpoint, Error *error);
