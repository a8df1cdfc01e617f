/* A vision tower, as data. Part of `image`. Every family's is the same encoder:
 *
 *   patches -> projection + positions -> blocks of attention and an MLP -> merger -> a feature for each token
 *
 * It encodes one tile at a time, in stages that may be spread over several steps: the projection, each block,
 * and the merger. Patches are ordered token by token, so those that make one token are consecutive rows. */
#pragma once

#include "tpd/image.h"
#include "tpd/tower_kinds.h"

typedef enum Merger {
    MERGER_LINEAR, /* norm each patch, join a token's patches, project */
    MERGER_MLP,    /* the same, with a GELU layer before the projection */
    MERGER_POOL,   /* average a token's patches, standardise, RMSNorm without weights, project */
} Merger;

/* What has weights, and perhaps biases. */
typedef enum TowerPart {
    /* Each block has its own. */
    PART_ATTENTION_NORM,
    PART_QKV,
    PART_QUERY_NORM,
    PART_KEY_NORM,
    PART_OUTPUT,
    PART_OUTPUT_NORM,
    PART_MLP_NORM,
    PART_UP, /* a gated MLP's gate, then its up */
    PART_DOWN,
    PART_DOWN_NORM,
    /* The tower has one. */
    PART_PATCHES,
    PART_POSITIONS,
    PART_MERGER_NORM, /* MERGER_POOL: the scales, and what is subtracted before them */
    PART_MERGER_INNER,
    PART_MERGER_OUTPUT,
    PART_COUNT,
} TowerPart;

enum {
    MAX_PART_TENSORS = 3
};

typedef struct PartNames {
    const char *weights[MAX_PART_TENSORS]; /* several are stacked; none if the tower lacks the part */
    const char *biases[MAX_PART_TENSORS];
} PartNames;

/* The text of a prompt for one image. */
typedef struct ImageWords {
    const char *token;  /* the special token of which a tile has many, and a template writes one */
    const char *before; /* around a tile's tokens, or with a grid, around all tiles */
    const char *after;
    bool is_templated; /* the template writes those two as well */
    bool labels_tiles; /* as SmolVLM does */
} ImageWords;

typedef struct TowerSpec {
    ImageRules rules;
    ImageWords words;
    PatchFormat patches;
    int blocks;
    int hidden;
    int heads;
    int head_size;
    int feed_forward;
    int features; /* the language model's width */
    NormKind norm;
    float epsilon;
    TowerPositions positions;
    int position_side;
    TowerRope rope;
    float rope_base;
    float score_scale;
    bool is_gated;
    Merger merger;
    bool standardises;
    const char *block_prefix; /* before a block's number */
    const PartNames *names;   /* [PART_COUNT] */
} TowerSpec;

static inline int tower_stage_count(const TowerSpec *tower) {
    return tower->blocks + 2;
}

static inline int tower_patches(const TowerSpec *tower, int tokens) {
    return tokens * tower->patches.merge * tower->patches.merge;
}

/* The multiplications of one block, which no other stage much exceeds. */
static inline double tower_stage_work(const TowerSpec *tower, int tokens) {
    double patches = tower_patches(tower, tokens), attended = (double)tower->heads * tower->head_size;
    double weights = tower->hidden * (4 * attended + (2.0 + tower->is_gated) * tower->feed_forward);
    return patches * (weights + 2 * patches * attended);
}

/* Of the largest tile. */
static inline size_t tower_pixel_bytes(const TowerSpec *tower) {
    return (size_t)tower->rules.max_tokens * tower->rules.token_side * tower->rules.token_side *
           IMAGE_CHANNELS;
}
