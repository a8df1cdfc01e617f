/* Pieces of the norm and of RoPE, which have kernels of their own and are also fused into thin products. */
#pragma once

#include "common.cuh"

__device__ inline bool is_first_thread() {
    return blockIdx.x == 0 && threadIdx.x == 0;
}

/* Tells the watchdog that the rank has entered or left a collective. Two overlapping kernels' reports could
 * reach the host in the wrong order, so this comes after wait_for_previous(). */
__device__ inline void cross(Counters counters, CollectiveMark mark) {
    unsigned long long added = mark & MARK_ENTER, count = atomicAdd(counters.count, added) + added;
    if (mark & MARK_ENTER)
        *(volatile unsigned long long *)counters.entered = count;
    if (mark & MARK_LEAVE)
        *(volatile unsigned long long *)counters.left = count;
}

__device__ inline Pack<float> residual_before(const AddNorm &add_norm, size_t index) {
    return add_norm.mode == RESIDUAL_ADD ? static_cast<const Pack<float> *>(add_norm.before.data)[index]
                                         : Pack<float>{};
}

template <typename T> __device__ Pack<float> &add(Pack<float> &values, Pack<T> added) {
    for (int i = 0; i < PACK; i++)
        values.at[i] += float(added.at[i]);
    return values;
}

__device__ inline float square_sum(const Pack<float> &values) {
    float sum = 0;
    for (float value : values.at)
        sum += value * value;
    return sum;
}

template <typename T>
__device__ Pack<T> normalize(const Pack<float> &values, float scale, const Pack<float> &weights) {
    Pack<T> normed;
    for (int i = 0; i < PACK; i++)
        normed.at[i] = T(values.at[i] * scale * weights.at[i]);
    return normed;
}

/* The cosine and the sine. Whole turns are taken off with twice f32's precision, since angles grow with the
 * context and the fast functions are precise only near 0. */
__device__ inline float2 turn_of(float angle) {
    constexpr float HIGH = (float)(2 * M_PI), LOW = (float)(2 * M_PI - HIGH);
    float turns = rintf(angle * (1 / HIGH));
    angle = fmaf(turns, -LOW, fmaf(turns, -HIGH, angle));
    return {__cosf(angle), __sinf(angle)};
}

/* `turn` is a cosine and a sine. */
__device__ inline float2 rotate(float2 pair, float2 turn) {
    return {pair.x * turn.x - pair.y * turn.y, pair.y * turn.x + pair.x * turn.y};
}

/* Where one head of a row of qkv belongs: a query stays in its place, and a key or a value goes to the cache.
 */
template <typename T>
__device__ T *head_target(const Attention &attention, T *qkv, int row, int head, int kv_index) {
    if (head < attention.heads)
        return qkv + ((size_t)row * (attention.heads + 2 * attention.kv_heads) + head) * attention.head_size;
    int kv_head = (head - attention.heads) % attention.kv_heads,
        is_value = head - attention.heads >= attention.kv_heads;
    size_t plane = ((size_t)(kv_index / PAGE_TOKENS) * attention.kv_heads + kv_head) * 2 + is_value;
    return static_cast<T *>(attention.cache) +
           (plane * PAGE_TOKENS + kv_index % PAGE_TOKENS) * attention.head_size;
}
