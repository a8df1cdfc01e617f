/* Gated DeltaNet in three kernels: the convolution, the delta rule, and the gated norm.
 *
 * A state is [value_heads][value_size][key_size], and then the last inputs, [taps - 1][channels], oldest
 * first. */
#pragma once

#include "device/cuda/kernels/launch.h"

enum {
    GPU_MAX_RECURRENT_SIZE = 128, /* of a key or a value, which are multiples of 8 */
    GPU_MAX_TAPS = 4,
};

/* Of one token and value head. */
typedef struct __align__(8) DeltaRates {
    float decay;
    float strength; /* of the update */
}
DeltaRates;

typedef struct Delta {
    Recurrence layer;
    int channels; /* recurrence_channels() */
    Tensor out;
    Tensor in;
    Tensor rates;
    /* Scratch. */
    void *mixed;             /* [rows][channels], of the activation type; results replace the values */
    DeltaRates *token_rates; /* [rows][value_heads] */
} Delta;

LAUNCHER cudaError_t launch_convolve(Launch launch, Delta delta);
/* One kernel, for the step's sequences of one row and for its prompts. */
LAUNCHER cudaError_t prepare_delta_rule(DataType type);
LAUNCHER cudaError_t launch_delta_decode(Launch launch, Delta delta, int max_sequences);
LAUNCHER cudaError_t launch_delta_prefill(Launch launch, Delta delta);
LAUNCHER cudaError_t launch_gate_norm(Launch launch, Delta delta);
