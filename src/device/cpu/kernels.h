/* The inner loops of the CPU backend, in one version for each instruction set. They run on one thread.
 *
 * Within a set, an output element depends only on the values that enter it, never on where it lies in the
 * call or on how many others are computed with it. The sets differ from each other by rounding. */
#pragma once

#include <string.h>

#include "tpd/device.h"

/* out[row][i] = the dot product of in[row] and weight[i]. */
typedef struct Product {
    float *out; /* [rows][out_stride], of which the first `outputs` are written */
    size_t out_stride;
    const float *in; /* [rows][in_stride], of which the first `depth` are read */
    size_t in_stride;
    const void *weight;   /* [outputs][depth] */
    DataType weight_type; /* not a quantised one */
    int rows;
    int outputs;
    int depth;
} Product;

/* A TYPE_INT4 group's scale, taken apart. */
typedef struct GroupScale {
    float scale;
    int zero_point;
} GroupScale;

static inline GroupScale group_scale_of(float packed) {
    uint32_t bits;
    memcpy(&bits, &packed, sizeof bits);
    GroupScale group = {.zero_point = (int)(bits & ZERO_POINT_MASK)};
    bits -= group.zero_point;
    memcpy(&group.scale, &bits, sizeof bits);
    return group;
}

typedef struct Kernels {
    const char *name;
    bool (*is_supported)(void);
    void (*multiply)(const Product *product);
    /* The weights that `count` quantised elements of one group stand for; a multiple of GROUP_MULTIPLE. */
    void (*expand)(float *out, const uint8_t *elements, DataType type, float scale, int count);
    /* out[i] = silu(gates[i]) * ups[i]. */
    void (*gate)(float *out, const float *gates, const float *ups, int count);
    /* Of at least one element. A NaN among them may be passed over. */
    float (*find_largest)(const float *in, int count);
    /* out[i] = exp((in[i] - largest) * scale), where no element exceeds `largest`. Returns their sum. */
    float (*exponentiate)(float *out, const float *in, int count, float largest, float scale);
    /* sum[0 to size) += weights[i] * rows[i][0 to size), for each i below `count` in turn. */
    void (*accumulate)(float *sum, const float *weights, const float *rows, int count, int size);
    /* matrix[i][j] = decay * matrix[i][j] + left[i] * right[j], for a matrix of [count][size]. */
    void (*decay_and_add)(float *matrix, float decay, const float *left, const float *right, int count,
                          int size);
} Kernels;

extern const Kernels kernels_portable;
#if defined(__x86_64__)
extern const Kernels kernels_avx2;
#endif
