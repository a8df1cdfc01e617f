/* A Hugging Face model folder: where it is, what its config.json describes, and its safetensors.
 * An open Checkpoint never changes, so every rank reads from the same one. */
#pragma once

#include "tpd/base.h"
#include "tpd/step.h"

/* The folder that `model` names: itself, or a snapshot in the Hugging Face cache. The caller frees it. */
char *checkpoint_locate(const char *model, Error *error);
/* The cache's folder for ORG/NAME, whether or not it exists yet. The caller frees it. */
char *checkpoint_cache_folder(const char *name, Error *error);

typedef struct Architecture {
    const char *family;
    DataType stored_type; /* of the weight matrices */
    int layers;
    int hidden;
    int feed_forward;
    int heads;
    int kv_heads;
    int head_size;
    int vocabulary;
    int max_positions;
} Architecture;

enum {
    MAX_END_TOKENS = 16
};

/* From generation_config.json and config.json. */
typedef struct GenerationDefaults {
    Sampling sampling;
    int32_t end_tokens[MAX_END_TOKENS];
    int end_token_count;
} GenerationDefaults;

typedef struct Checkpoint Checkpoint;

/* Reads the descriptions and the tensor headers, but no weights. */
Checkpoint *checkpoint_open(const char *folder, Error *error);
void checkpoint_close(Checkpoint *checkpoint);

const char *checkpoint_folder(const Checkpoint *checkpoint);
const Architecture *checkpoint_architecture(const Checkpoint *checkpoint);
const GenerationDefaults *checkpoint_generation_defaults(const Checkpoint *checkpoint);
/* Changes when config.json, the tokenizer's files or any weight file's identity, size or times change. */
uint64_t checkpoint_fingerprint(const Checkpoint *checkpoint);
