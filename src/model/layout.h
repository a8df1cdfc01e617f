/* The inside of a Model: where one rank's weights and activations are, and where the weights come from. */
#pragma once

#include "model/cache_groups.h"
#include "model/slice.h"

enum {
    TENSOR_ALIGNMENT = 256,
};

typedef enum Weight {
    /* Each layer has its own. */
    WEIGHT_ATTENTION_NORM,
    WEIGHT_QKV,
    WEIGHT_QKV_BIAS,
    WEIGHT_QUERY_NORM,
    WEIGHT_KEY_NORM,
    WEIGHT_OUTPUT, /* of attention or of recurrence */
    WEIGHT_OUTPUT_BIAS,
    WEIGHT_SINKS,
    WEIGHT_ATTENTION_POST_NORM,
    WEIGHT_FEED_FORWARD_NORM,
    WEIGHT_FEED_FORWARD_POST_NORM,
    WEIGHT_LAYER_SCALE,
    WEIGHT_GATE_UP, /* of the feed-forward layer or of the shared expert */
    WEIGHT_DOWN,
    WEIGHT_ROUTER,
    WEIGHT_ROUTER_BIAS,
    WEIGHT_EXPERTS_GATE_UP,
    WEIGHT_EXPERTS_DOWN,
    WEIGHT_EXPERTS_GATE_UP_BIAS,
    WEIGHT_EXPERTS_DOWN_BIAS,
    WEIGHT_EXPERT_SCALES,
    WEIGHT_MLP_BRANCH_NORM, /* these four where experts stand beside an MLP */
    WEIGHT_ROUTER_NORM,
    WEIGHT_EXPERTS_NORM,
    WEIGHT_EXPERTS_BRANCH_NORM,
    WEIGHT_CHANNELS,
    WEIGHT_RATES,
    WEIGHT_CONVOLUTION,
    WEIGHT_DECAY_LOGS,
    WEIGHT_DECAY_BIASES,
    WEIGHT_VALUE_NORM,
    WEIGHT_MIXER_TAPS, /* these four in DFlash2's layers */
    WEIGHT_MIXER_TAP_PROJECTION,
    WEIGHT_FEED_FORWARD_TAPS,
    WEIGHT_FEED_FORWARD_TAP_PROJECTION,
    /* A drafter has one, and a final norm, which are kept with its first layer's. */
    WEIGHT_JOIN,
    WEIGHT_EMBEDDING_NORM,
    WEIGHT_HIDDEN_NORM,
    WEIGHT_SELECTOR,
    WEIGHT_PREDECESSORS,
    WEIGHT_SUCCESSORS,
    WEIGHT_WIDEN, /* an assistant's result to the model's width. A drafter may have a head too. */
    /* The model has one, which is kept with layer 0's. */
    WEIGHT_EMBEDDING,
    WEIGHT_FINAL_NORM,
    WEIGHT_HEAD,
    WEIGHT_COUNT,
} Weight;

typedef enum Activation {
    ACTIVATION_RESIDUAL,       /* f32: as a layer finds it */
    ACTIVATION_INNER_RESIDUAL, /* f32: after its attention */
    ACTIVATION_NORMED,
    ACTIVATION_QKV,
    ACTIVATION_ATTENDED,
    ACTIVATION_CHANNELS,
    ACTIVATION_RATES, /* f32 */
    ACTIVATION_RECURRED,
    ACTIVATION_SCORES, /* f32 */
    ACTIVATION_GATED,
    ACTIVATION_REORDERED, /* the input of a matrix in activation order, as wide as that is */
    ACTIVATION_PARTIAL,   /* this rank's term of the next sum */
    ACTIVATION_BRANCH,    /* an MLP's result, while the experts beside it run */
    ACTIVATION_SELECTED,
    ACTIVATION_LOGITS,   /* f32 */
    ACTIVATION_RECORDS,  /* f32: a row for each recurrent layer */
    ACTIVATION_JOINED,   /* a drafter's input */
    ACTIVATION_TAPS,     /* f32 */
    ACTIVATION_SELECTOR, /* f32 */
    ACTIVATION_COUNT,
} Activation;

/* A matrix within a buffer of device memory. One that the model lacks has no rows. */
typedef struct Placement {
    size_t offset;
    DataType type;
    int rows;
    int columns;
    int group; /* if it is quantised, as in a Tensor */
    size_t scales_offset;
    size_t row_scales_offset;
    ColumnOrder *order; /* NULL if its columns lie as they are stored */
    size_t order_offset;
} Placement;

/* Appends a matrix to the buffer that has `*buffer_bytes` so far. */
Placement place(size_t *buffer_bytes, DataType type, int rows, int columns);

struct Model {
    const Architecture *architecture;
    Device *device;
    DeviceLimits limits;
    int rank;
    int rank_count;

    Placement (*weights)[WEIGHT_COUNT]; /* [layers] */
    Placement ropes[MODEL_MAX_ROPE_TABLES];
    Placement activations[ACTIVATION_COUNT];
    Slice *slices; /* in the order of their offsets; what lies between them is zeroes */
    size_t slice_count;
    size_t slice_capacity;
    CacheMap cache_map;
    ModelMemory memory;

    /* From model_place(). */
    ModelBuffers buffers;
    bool uses_features;
    const void *features;
};

static inline Share model_share(const Model *model, int layer, Axis axis) {
    return share_of(model->architecture, layer, axis, model->rank, model->rank_count);
}

static inline ExpertShare model_experts(const Model *model, int layer) {
    return experts_of_rank(model->architecture->layers[layer].experts, model->rank, model->rank_count);
}

static inline int recurrent_layers_before(const Architecture *architecture, int layer) {
    int count = 0;
    for (int i = 0; i < layer; i++)
        count += architecture->layers[i].mixer == MIXER_DELTA_NET;
    return count;
}

/* Once the model is placed. */
Tensor model_weight(const Model *model, int layer, Weight which);

/* Fills in `weights`, `ropes`, `slices` and `memory.weights`. */
bool place_weights(Model *model, const Checkpoint *checkpoint, Error *error);
