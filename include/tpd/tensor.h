/* The operands of a device's operations. Part of `device`, apart from device.h so that kernels can include
 * it. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "tpd/glu.h"
#include "tpd/step.h"

#ifdef __CUDACC__
#define HOST_AND_DEVICE static inline __host__ __device__
#else
#define HOST_AND_DEVICE static inline
#endif

enum {
    GROUP_MULTIPLE = 32,
    ZERO_POINT_MASK = 31,
    INT8_ZERO_POINT_MASK = 255,
    FP4_GROUP_BLOCKS = 4,
    FP8_GROUP_MULTIPLE = 128,
};

/* A row-major matrix in device memory.
 *
 * In a quantised one, each `group` consecutive elements of a row share a 32-bit word of `scales`. Elements of
 * 4 bits lie two in a byte, the earlier in the low bits.
 *   TYPE_FP8    is e4m3 without infinities. The word is an f32, by which the element is multiplied.
 *   TYPE_INT4,  are unsigned; a weight is (element - zero point) times the scale. The zero point is in the
 *   TYPE_INT8   zero_point_mask() bits of the word, which count as zeroes in the scale, an f32. A scale that
 *               was stored in 16 bits loses nothing by that.
 *   TYPE_NVFP4, are e2m1. A group is four blocks, and each byte of the word, from the lowest, is the scale of
 *   TYPE_MXFP4  one; a row's last group may be short. NVFP4's are e4m3, and a weight is also multiplied by
 *               its row's scale. MXFP4's stand for 2^(byte - 127). */
typedef struct Tensor {
    void *data;
    DataType type;
    int rows;
    int columns;             /* quantised: a multiple of GROUP_MULTIPLE */
    int group;               /* quantised: likewise. It is fp4_group(), or else divides `columns`. */
    const float *scales;     /* quantised: [rows][tensor_groups()] */
    const float *row_scales; /* TYPE_NVFP4: [rows], since stacked matrices each bring their own */
    /* TYPE_FP8: a product first rounds each row of its input to FP8, over fp8_row_scale(). The group is a
     * multiple of FP8_GROUP_MULTIPLE, or a whole row. */
    bool takes_fp8;
} Tensor;

static inline Tensor tensor_of(void *data, DataType type, int rows, int columns) {
    Tensor tensor = {data, type, rows, columns, 0, NULL, NULL, false};
    return tensor;
}

static inline int tensor_groups(Tensor tensor) {
    return (tensor.columns + tensor.group - 1) / tensor.group;
}

/* Some consecutive rows of a tensor of any type. */
static inline Tensor rows_of(Tensor tensor, int first, int count) {
    tensor.data = (char *)tensor.data + elements_size(tensor.type, (size_t)first * tensor.columns);
    if (type_is_quantised(tensor.type))
        tensor.scales += (size_t)first * tensor_groups(tensor);
    if (tensor.type == TYPE_NVFP4)
        tensor.row_scales += first;
    tensor.rows = count;
    return tensor;
}

/* The power of two that brings a row's largest magnitude, given as an f32's bits, to between 128 and 256. It
 * is infinite for a row that is not finite. */
HOST_AND_DEVICE float fp8_row_scale(uint32_t largest) {
    float power;
    largest &= 0x7F800000;
    memcpy(&power, &largest, sizeof power);
    return fmaxf(power, 0x1p-100f) * 0x1p-7f;
}

static inline uint32_t zero_point_mask(DataType type) {
    return type == TYPE_INT4 ? ZERO_POINT_MASK : type == TYPE_INT8 ? INT8_ZERO_POINT_MASK : 0;
}

static inline bool type_is_fp4(DataType type) {
    return type == TYPE_NVFP4 || type == TYPE_MXFP4;
}

static inline int fp4_group(DataType type) {
    return FP4_GROUP_BLOCKS * fp4_block(type);
}

/* One rank's share of one attention layer. Pointers are to device memory. */
typedef struct Attention {
    int heads;
    int kv_heads;
    int head_size;
    int window;               /* a token sees this many positions, its own included; 0 is all */
    int rotary;               /* RoPE turns the first so many elements of a head; even */
    const float *frequencies; /* [rotary / 2]: element i turns with element i + rotary / 2 */
    float amplitude;          /* multiplies the turned elements of queries and keys; 1 but for YaRN */
    bool gated;               /* each element of the result is multiplied by the sigmoid of its gate */
    bool normalizes;          /* RMSNorm on each query and key head, before RoPE */
    const float *query_norm;  /* [head_size] */
    const float *key_norm;    /* [head_size] */
    float epsilon;
    int group;          /* the cache group whose page tables it reads */
    void *cache;        /* this layer's part of page 0: [kv_heads][key, value][PAGE_TOKENS][head_size], as
                           activations */
    size_t page_stride; /* bytes from there to its part of page 1; a multiple of 256 */
    bool has_fp8_cache; /* it holds e4m3 instead, without scales and in the backend's order */

    /* What few families have. Each may be 0. */
    float score_scale;      /* multiplies the product of a query and a key; 0 is 1 / sqrt(head_size) */
    bool normalizes_values; /* RMSNorm without weights on each value head */
    bool values_are_keys;   /* qkv has no values: they are the keys, before those are normalised and turned */
    const float *sinks; /* [heads]: one more score, not scaled, that counts only in the softmax's divisor */
    float query_growth; /* queries are multiplied by 1 + this * log(1 + floor(position / growth_period)) */
    int growth_period;
    int axis_pairs[2]; /* see rope_position() */
    bool sees_block;   /* a row also sees its sequence's later rows */
    bool only_stores;  /* nothing attends, and there is no result */
    bool only_reads;   /* qkv has only queries, and nothing is stored */
} Attention;

/* What RoPE's pair i turns by. Of every three pairs, the second follows an image's rows and the third its
 * columns, until there are as many as `axis_pairs` says. */
HOST_AND_DEVICE int rope_position(const StepToken *token, const Attention *attention, int i) {
    int axis = i % 3, position = token->position + token->image.rope_shift;
    if (axis == 1 && i / 3 < attention->axis_pairs[0])
        return position + token->image.down;
    if (axis == 2 && i / 3 < attention->axis_pairs[1])
        return position + token->image.across;
    return position;
}

/* The heads that qkv has, for RoPE and the KV write. */
static inline Attention attention_to_store(const Attention *attention) {
    Attention given = *attention;
    given.kv_heads = attention->only_reads ? 0 : attention->kv_heads;
    return given;
}

static inline float attention_score_scale(const Attention *attention) {
    return attention->score_scale > 0 ? attention->score_scale : 1 / sqrtf((float)attention->head_size);
}

typedef struct Norm {
    const float *weight;
    float epsilon;
} Norm;

/* One rank's share of one Gated DeltaNet layer. Value head h reads key head h / (value_heads / key_heads).
 * The channels are the queries and the keys, each [key_heads][key_size], and the values. */
typedef struct Recurrence {
    int key_heads;
    int value_heads;
    int key_size;
    int value_size;
    int taps;
    const float *convolution;  /* [channels][taps]; the last tap is the token's own */
    const float *decay_logs;   /* [value_heads]: transformers' A_log */
    const float *decay_biases; /* [value_heads]: transformers' dt_bias */
    Norm norm;                 /* over [value_size] */
    float *states; /* this layer's part of state 0: [recurrence_state_floats()], in the backend's order */
    size_t state_stride; /* bytes from there to its part of state 1; a multiple of 16 */
    float *records;      /* [recurrence_record_floats()], in the backend's order; see StepRound */
} Recurrence;

static inline int recurrence_channels(const Recurrence *layer) {
    return 2 * layer->key_heads * layer->key_size + layer->value_heads * layer->value_size;
}

/* A matrix for each value head, and the inputs that the convolution has still to see. */
static inline size_t recurrence_state_floats(const Recurrence *layer) {
    return (size_t)layer->value_heads * layer->key_size * layer->value_size +
           (size_t)(layer->taps - 1) * recurrence_channels(layer);
}

/* What each row of the rounds with drafts brings to the state. */
static inline size_t recurrence_record_floats(const Recurrence *layer) {
    return (size_t)STEP_MAX_ROUND_ROWS * (recurrence_channels(layer) + 2 * layer->value_heads);
}

/* One rank's share of one layer's experts: the same slice of the width of each that it holds. In the
 * weights and their biases, `count` is the number that it holds. */
typedef struct Experts {
    int count;
    int chosen;        /* for each token: the highest scores, the lower index first among equals */
    bool renormalizes; /* the softmax is over the chosen scores instead of over all */
    bool has_shared;   /* another expert, which the caller runs, sees every token */
    Tensor gate_up;    /* [count][the gate's rows, then as many up rows][hidden]; `rows` counts them all */
    Tensor down;       /* [count][hidden][width], likewise */
    Glu glu;
    /* Each may be NULL. */
    const float *gate_up_bias; /* [gate_up.rows] */
    const float *down_bias;    /* [down.rows] */
    const float *scales;       /* [count]: each multiplies its expert's weight, after the softmax */
    /* It holds all but `elsewhere`, from `first` on. The choices of the others add nothing here. */
    int first;
    int elsewhere;
} Experts;

typedef enum ResidualMode {
    RESIDUAL_START, /* there is no residual yet */
    RESIDUAL_ADD,
} ResidualMode;

/* Where half a layer's result joins the residual: after = before + the ranks' sum of `partial`, and then
 * normed = RMSNorm(after). All are [rows][hidden]. The two f32 residuals are apart, so that many blocks of
 * one kernel can read the old one while another writes the new. */
typedef struct AddNorm {
    Tensor partial; /* is spoilt */
    Tensor before;
    Tensor after;
    Tensor normed;
    Norm norm;
    ResidualMode mode;

    /* What may happen on the way, in this order. A step whose pointer is NULL is left out. */
    Norm branch_norm; /* sum = RMSNorm(sum) + beside */
    Tensor beside;
    Norm post_norm;     /* sum = RMSNorm(sum) */
    const float *scale; /* [1]: multiplies `after` */
} AddNorm;

/* A causal convolution within each `block` rows. The weight of the row `tap` before is a fixed one for each
 * column, plus one that the row itself has for each `group` columns. */
typedef struct BlockConvolution {
    int block;
    int taps;
    int group;
    const float *fixed; /* [taps][columns] */
    Tensor varying;     /* f32; from column `first_varying` on, a row has [taps][columns / group] */
    int first_varying;
} BlockConvolution;

/* Chooses a block's drafts one after another, each among its sample's alternatives. To each one's logit it
 * adds the sum over `rank` of predecessors[the token before] * contexts[the sample] * successors[itself]. */
typedef struct Selector {
    int rank;                  /* 0 is no selector */
    Tensor contexts;           /* f32 */
    const float *predecessors; /* [vocabulary][rank] */
    const float *successors;
} Selector;
