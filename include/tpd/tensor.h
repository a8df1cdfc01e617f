/* The operands of a device's operations. Part of `device`, apart from device.h so that kernels can include
 * it. */
#pragma once

#include <stdbool.h>

#include "tpd/step.h"

/* A dense row-major matrix in device memory. */
typedef struct Tensor {
    void *data;
    DataType type;
    int rows;
    int columns;
} Tensor;

/* One rank's share of one attention layer. Pointers are to device memory. */
typedef struct Attention {
    int heads;
    int kv_heads;
    int head_size;
    int window;               /* a token sees this many positions, its own included; 0 is all */
    const float *frequencies; /* [head_size / 2]: element i turns with element i + head_size / 2 */
    bool normalizes;          /* RMSNorm on each query and key head, before RoPE */
    const float *query_norm;  /* [head_size] */
    const float *key_norm;    /* [head_size] */
    float epsilon;
    void *cache; /* [page][kv_heads][key, value][PAGE_TOKENS][head_size], of the activation type */
} Attention;

typedef struct Norm {
    const float *weight; /* [hidden] */
    float epsilon;
} Norm;

typedef enum ResidualMode {
    RESIDUAL_START, /* there is no residual yet */
    RESIDUAL_ADD,
} ResidualMode;

/* Where half a layer's result joins the residual: after = before + the ranks' sum of `partial`, and then
 * normed = RMSNorm(after). All are [rows][hidden]. The two f32 residuals are apart, so that many blocks of
 * one kernel can read the old one while another writes the new. */
typedef struct Junction {
    Tensor partial; /* is spoilt */
    Tensor before;
    Tensor after;
    Tensor normed;
    Norm norm;
    ResidualMode mode;
} Junction;
