/* The inner loops of the CPU backend, in one version for each instruction set. They run on one thread.
 *
 * Within a set, an output element depends only on the values that enter it, never on where it lies in the
 * call or on how many others are computed with it. The sets differ from each other by rounding. */
#pragma once

#include "tpd/device.h"

/* out[row][i] = the dot product of in[row] and weight[i]. */
typedef struct Product {
    float *out; /* [rows][out_stride], of which the first `outputs` are written */
    size_t out_stride;
    const float *in;    /* [rows][depth] */
    const void *weight; /* [outputs][depth] */
    DataType weight_type;
    int rows;
    int outputs;
    int depth;
} Product;

typedef struct Kernels {
    const char *name;
    bool (*is_supported)(void);
    void (*multiply)(const Product *product);
    /* out[i] = silu(gates[i]) * ups[i]. */
    void (*gate)(float *out, const float *gates, const float *ups, int count);
    /* Of at least one element. A NaN among them may be passed over. */
    float (*find_largest)(const float *in, int count);
    /* out[i] = exp((in[i] - largest) * scale), where no element exceeds `largest`. Returns their sum. */
    float (*exponentiate)(float *out, const float *in, int count, float largest, float scale);
    /* sum[0 to size) += weights[i] * rows[i][0 to size), for each i below `count` in turn. */
    void (*accumulate)(float *sum, const float *weights, const float *rows, int count, int size);
} Kernels;

extern const Kernels kernels_portable;
#if defined(__x86_64__)
extern const Kernels kernels_avx2;
#endif
