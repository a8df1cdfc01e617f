/* The inner loops of the CPU backend, in one version for each instruction set. They run on one thread.
 *
 * Within a set, an output element depends only on the values that enter it, never on where it lies in the
 * call or on how many others are computed with it. The sets differ from each other by rounding. */
#pragma once

#include "tpd/device.h"
#include "tpd/quantised.h"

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

typedef struct Kernels {
    const char *name;
    bool (*is_supported)(void);
    void (*multiply)(const Product *product);
    /* The weights that `count` quantised elements of one group stand for; a multiple of GROUP_MULTIPLE.
     * Those of a group of 4-bit floats are its first. */
    void (*expand)(float *out, const uint8_t *elements, DataType type, GroupScale scale, int count);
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
