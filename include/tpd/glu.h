/* How a gated linear unit (GLU) makes one number of a gate and an up. Part of `base`; kernels include it too.
 */
#pragma once

typedef enum GluKind {
    GLU_SILU,    /* silu(gate) * up */
    GLU_GELU,    /* gelu(gate) * up, with the GELU that is approximated by tanh */
    GLU_CLAMPED, /* gate * sigmoid(slope * gate) * (up + 1), with gate cut off at limit and up at +-limit */
} GluKind;

typedef struct Glu {
    GluKind kind;
    float slope;
    float limit;
} Glu;

/* That GELU is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)). */
#define GELU_LINEAR 1.5957691216f /* 2 * sqrt(2 / pi) */
#define GELU_CUBIC (0.044715f * GELU_LINEAR)
