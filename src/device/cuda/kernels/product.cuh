/* What the kernels for products share. All compute weight rows in pairs: 8 apart, or a gate row
 * with its up row, or the two rows that RoPE turns together. One thread then has all that the ending needs.
 */
#pragma once

#include "pieces.cuh"

/* How far apart a pair's weight rows are. */
inline int pair_distance(const Thin &thin) {
    if (thin.ending == ENDING_PLAINLY)
        return 8;
    return thin.ending == ENDING_WITH_GATE ? thin.out.columns : thin.attention.head_size / 2;
}

/* With a plain ending, the last 8 may lack their second row. */
__host__ __device__ inline int pair_count(const Thin &thin) {
    return blocks_for(thin.weight.rows, 16) * 8;
}

__device__ inline int upper_row(int pair, int distance) {
    return pair + pair / distance * distance;
}

/* Each weight is used once, and must not push anything else out of the cache. */
__device__ inline uint64_t streaming_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

/* Weights stay in pairs until they are used: held one by one, they would take twice the registers. */
__device__ inline uint4 stream_in(const uint4 *address, bool wanted, uint64_t policy) {
    uint4 value = {};
    if (wanted)
        asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                     : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                     : "l"(address), "l"(policy));
    return value;
}

/* What ENDING_WITH_ROPE needs to know of the step, for one pair of a head in one row. */
struct Rotation {
    float2 turn;
    int kv_index; /* -1 for a row beyond the step */
};

__device__ inline Rotation rotation_of(const Attention &attention, const Step *step, int row, int index) {
    StepToken token = step->tokens[row];
    return {turn_of((float)token.position * attention.frequencies[index]),
            row < step->token_count ? token.kv_index[0] : -1};
}

template <typename T> __device__ void store(Tensor out, int row, int column, float value) {
    size_t index = (size_t)row * out.columns + column;
    if (column < out.columns && out.type == TYPE_F32)
        static_cast<float *>(out.data)[index] = value;
    else if (column < out.columns)
        static_cast<T *>(out.data)[index] = T(value);
}

/* `sums` are one row's, for weight rows `upper` and `upper + distance`. */
template <typename T>
__device__ void end_pair(const Thin &thin, int row, int upper, int distance, float2 sums,
                         const Rotation &rotation) {
    const Attention &attention = thin.attention;
    if (thin.bias)
        sums = {sums.x + thin.bias[upper], sums.y + thin.bias[min(upper + distance, thin.weight.rows - 1)]};
    if (thin.ending == ENDING_PLAINLY) {
        store<T>(thin.out, row, upper, sums.x);
        store<T>(thin.out, row, upper + distance, sums.y);
    } else if (thin.ending == ENDING_WITH_GATE) {
        store<T>(thin.out, row, upper, silu(sums.x) * sums.y);
    } else if (rotation.kv_index >= 0) {
        int head = upper / attention.head_size, index = upper % attention.head_size;
        if (head < attention.heads + attention.kv_heads)
            sums = rotate(sums, rotation.turn);
        T *target = head_target(attention, (T *)thin.out.data, row, head, rotation.kv_index);
        target[index] = T(sums.x);
        target[index + distance] = T(sums.y);
    }
}

cudaError_t launch_single(Launch launch, const Thin &thin);
