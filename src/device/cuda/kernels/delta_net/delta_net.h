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

/* One of a state's last inputs: [channels]. */
NUMERICS_FUNCTION float *kept_inputs(const Delta *delta, int state, int place) {
    const Recurrence *layer = &delta->layer;
    return layer->states + state * (layer->state_stride / sizeof(float)) +
           layer->value_heads * layer->value_size * layer->key_size + place * delta->channels;
}

/* The parts of Recurrence.records, each with STEP_MAX_ROUND_ROWS rows. */
typedef struct DeltaRecords {
    void *inputs; /* [channels], before the convolution */
    void *mixed;  /* these two as in Delta */
    DeltaRates *token_rates;
} DeltaRecords;

NUMERICS_FUNCTION DeltaRecords delta_records(float *records, int channels) {
    size_t half = (size_t)STEP_MAX_ROUND_ROWS * channels / 2; /* floats, for elements of 16 bits */
    DeltaRecords parts = {records, records + half, (DeltaRates *)(records + 2 * half)};
    return parts;
}

LAUNCHER cudaError_t launch_convolve(Launch launch, Delta delta);
/* One kernel, for the step's sequences of one row and for its prompts. */
LAUNCHER cudaError_t prepare_delta_rule(DataType type);
LAUNCHER cudaError_t launch_delta_decode(Launch launch, Delta delta, int max_sequences);
LAUNCHER cudaError_t launch_delta_prefill(Launch launch, Delta delta);
LAUNCHER cudaError_t launch_gate_norm(Launch launch, Delta delta);
/* The delta rule once more, over the records of the rows that stand. */
LAUNCHER cudaError_t launch_delta_commit(Launch launch, Recurrence layer, int channels, DataType type);
