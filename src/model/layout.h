/* The inside of a Model: where one rank's weights and activations are, and where the weights come from. */
#pragma once

#include "model/share.h"

enum {
    TENSOR_ALIGNMENT = 256
};

typedef enum Weight {
    /* Each layer has its own. */
    WEIGHT_ATTENTION_NORM,
    WEIGHT_QKV,
    WEIGHT_QKV_BIAS,
    WEIGHT_QUERY_NORM,
    WEIGHT_KEY_NORM,
    WEIGHT_OUTPUT,
    WEIGHT_OUTPUT_BIAS,
    WEIGHT_FEED_FORWARD_NORM,
    WEIGHT_GATE_UP,
    WEIGHT_DOWN,
    /* The model has one, which is kept with layer 0's. */
    WEIGHT_EMBEDDING,
    WEIGHT_FINAL_NORM,
    WEIGHT_HEAD,
    WEIGHT_FREQUENCIES,
    WEIGHT_COUNT,
} Weight;

typedef enum Activation {
    ACTIVATION_RESIDUAL,       /* f32: as a layer finds it */
    ACTIVATION_INNER_RESIDUAL, /* f32: after its attention */
    ACTIVATION_NORMED,
    ACTIVATION_QKV,
    ACTIVATION_ATTENDED,
    ACTIVATION_GATED,
    ACTIVATION_PARTIAL, /* this rank's term of the next sum */
    ACTIVATION_SELECTED,
    ACTIVATION_LOGITS, /* f32 */
    ACTIVATION_COUNT,
} Activation;

/* A matrix within a block of device memory. One that the model lacks has no rows. */
typedef struct Placement {
    size_t offset;
    DataType type;
    int rows;
    int columns;
} Placement;

/* The part of one stored tensor that this rank loads. It becomes [rows.padded][columns.padded]. */
typedef struct Slice {
    const StoredTensor *tensor;
    Share rows;
    Share columns;
    size_t offset; /* in the weights' block */
    DataType type;
} Slice;

struct Model {
    const Architecture *architecture;
    Device *device;
    DeviceLimits limits;
    int rank;
    Share shares[AXIS_COUNT];

    Placement (*weights)[WEIGHT_COUNT]; /* [layers] */
    Placement activations[ACTIVATION_COUNT];
    Slice *slices;
    size_t slice_count;
    ModelMemory memory;

    /* From model_place(). */
    char *weight_block;
    char *activation_block;
    char *cache_block;
    size_t layer_cache_bytes;
};
