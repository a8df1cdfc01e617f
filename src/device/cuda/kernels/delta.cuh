/* What the kernels of Gated DeltaNet share.
 *
 * A state is [value_heads][value_size][key_size], and then the last inputs, [taps - 1][channels], oldest
 * first. */
#pragma once

#include "common.cuh"

/* Sizes that the kernels would otherwise work out in every thread. */
struct DeltaSizes {
    int channels;
    int first_value; /* among the channels */
    size_t state_floats;
    size_t first_input; /* in a state */
};

inline DeltaSizes sizes_of(const Recurrence &layer) {
    return {recurrence_channels(&layer), 2 * layer.key_heads * layer.key_size,
            recurrence_state_floats(&layer), (size_t)layer.value_heads * layer.value_size * layer.key_size};
}

/* One value head of one sequence, as the delta rule sees it. */
template <typename T> struct DeltaHead {
    const Delta &delta;
    const DeltaSizes &sizes;
    const StepSequence sequence;
    const int head;
    const Recurrence &layer = delta.layer;
    const int key_head = head / (layer.value_heads / layer.key_heads);

    __device__ T *row(int token) const {
        return static_cast<T *>(delta.mixed) + (size_t)(sequence.first_row + token) * sizes.channels;
    }

    __device__ const T *query(int token) const {
        return row(token) + key_head * layer.key_size;
    }

    __device__ const T *key(int token) const {
        return row(token) + (layer.key_heads + key_head) * layer.key_size;
    }

    /* The token's result takes its place. */
    __device__ T *value(int token) const {
        return row(token) + sizes.first_value + head * layer.value_size;
    }

    __device__ DeltaRates rates(int token) const {
        return delta.token_rates[(sequence.first_row + token) * layer.value_heads + head];
    }

    /* NULL where there is no such state or element. */
    __device__ float *element(int state, int of_value, int of_key) const {
        if (state == NO_STATE || of_value >= layer.value_size || of_key >= layer.key_size)
            return nullptr;
        return layer.states + state * sizes.state_floats +
               (head * layer.value_size + of_value) * layer.key_size + of_key;
    }
};
