/* A Hugging Face model folder: where it is, what its config.json describes, and its safetensors.
 * An open Checkpoint never changes, so every rank reads from the same one. */
#pragma once

#include "tpd/base.h"
#include "tpd/step.h"

/* The folder that `model` names: itself, or a snapshot in the Hugging Face cache. The caller frees it. */
char *checkpoint_locate(const char *model, Error *error);
/* The cache's folder for ORG/NAME, whether or not it exists yet. The caller frees it. */
char *checkpoint_cache_folder(const char *name, Error *error);

enum {
    MAX_LAYERS = 512,
    MAX_HEAD_SIZE = 512,
};

/* Every family is the same decoder; these are all the ways in which they differ. */
typedef struct Architecture {
    const char *family;   /* config.json's model_type */
    DataType stored_type; /* of the weight matrices */
    int layers;
    int hidden;
    int feed_forward;
    int heads;
    int kv_heads;
    int head_size;
    int vocabulary;
    int max_positions;
    float epsilon;                        /* of every RMSNorm */
    bool qkv_bias;                        /* on the query, key and value projections */
    bool output_bias;                     /* on attention's output projection */
    bool normalizes_heads;                /* RMSNorm on each query and key head */
    bool tied;                            /* one matrix is both the embedding and the head */
    int windows[MAX_LAYERS];              /* the positions that a token sees in each layer; 0 is all */
    float frequencies[MAX_HEAD_SIZE / 2]; /* RoPE's, in radians for each position, with scaling applied */
} Architecture;

enum {
    MAX_END_TOKENS = 16
};

/* From generation_config.json and config.json. */
typedef struct GenerationDefaults {
    Sampling sampling;
    float repetition_penalty;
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

/* ---- Tensors */

#define EMBEDDING_TENSOR "model.embed_tokens.weight"
#define HEAD_TENSOR "lm_head.weight"

typedef struct StoredTensor StoredTensor;

/* Fails unless the tensor is there, holds floats, and is [rows][columns]; a vector is one row. A tied model's
 * matrix is found as EMBEDDING_TENSOR, whichever of the two names it is stored under. */
const StoredTensor *checkpoint_tensor(const Checkpoint *checkpoint, const char *name, int rows, int columns,
                                      Error *error);

/* Consecutive rows, or consecutive columns. */
typedef struct IndexRange {
    int first;
    int count;
} IndexRange;

/* Reads a rectangle of the tensor, and no other byte of its file, in its stored type. The destination's
 * rows are `stride` elements apart. */
bool checkpoint_read(const StoredTensor *tensor, IndexRange rows, IndexRange columns, void *destination,
                     size_t stride, Error *error);
DataType checkpoint_tensor_type(const StoredTensor *tensor);
