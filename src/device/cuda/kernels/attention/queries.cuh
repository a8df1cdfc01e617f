/* A block's queries, as every attention kernel finds them. The grid is (KV heads, work). */
#pragma once

#include "attention.h"
#include "device/cuda/kernels/math/rope.cuh"
#include "device/cuda/kernels/math/softmax.cuh"

/* Queries count from the block's first. One beyond the last stands for the last, and stores nothing. */
template <typename T> struct Queries {
    const Attend &attend;
    const Step *const step;
    const AttentionWork *const work = attend.work + blockIdx.y;
    const int count = work->query_count, first = work->first_query;
    const int first_row = work->sequence.first_row;
    const int first_position = work->sequence.length - work->sequence.row_count;
    const int first_page = work->sequence.first_page[attend.attention.group];
    const int group = attend.attention.heads / attend.attention.kv_heads;
    const Divisor twice_group = Divisor::of(2 * group); /* it cannot be 1 */

    /* Among the sequence's rows. */
    __device__ int row_of(int query) const {
        return twice_group.divide(2 * (first + min(query, count - 1)));
    }

    __device__ int head_of(int query) const {
        return first + min(query, count - 1) + (blockIdx.x - row_of(query)) * group;
    }

    __device__ Span span_of(int query) const {
        int position = first_position + row_of(query);
        int ahead = attend.attention.window > 0 ? step->tokens[first_row + row_of(query)].image.ahead : 0;
        int end = attend.attention.sees_block ? work->sequence.length : position + 1 + ahead;
        return {first_seen(position, attend.attention.window), end};
    }

    /* What any of them sees. */
    __device__ Span span() const {
        return {span_of(0).begin, span_of(count - 1).end};
    }

    __device__ const T *source(int query, HeadKind kind = HEAD_QUERY) const {
        return head_in<T>(attend.qkv, attend.attention, first_row + row_of(query), kind, head_of(query));
    }

    /* Stores N pairs, `apart` columns from one to the next. pair_of(i) gives their folded outputs. */
    template <int N, typename PairOf>
    __device__ __forceinline__ void store(int query, int column, int apart, Weights folded,
                                          PairOf pair_of) const {
        if (query >= count)
            return;
        const T *gates = attend.attention.gated ? source(query, HEAD_GATE) + column : nullptr;
        T *out = static_cast<T *>(attend.out.data) +
                 (size_t)(first_row + row_of(query)) * attend.out.columns +
                 head_of(query) * attend.attention.head_size + column;
        if (const float *sinks = attend.attention.sinks)
            add_sink(folded, sinks[head_of(query)]);
        uint32_t pairs[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            pairs[i] = attended_pair(pair_of(i).x, pair_of(i).y, folded, attend.value_scale,
                                     gates ? gates + i * apart : nullptr);
#pragma unroll
        for (int i = 0; i < N; i++)
            *reinterpret_cast<uint32_t *>(out + i * apart) = pairs[i];
    }

    /* Stores a warp's 16 queries from `first_query` on, and its 8 * N columns from `column` on. */
    template <int N>
    __device__ __forceinline__ void store(int first_query, int column, const Weights (&folded)[2],
                                          const float (&outputs)[N][4]) const {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int own = 0; own < 2; own++)
            store<N>(first_query + lane / 4 + 8 * own, column + lane % 4 * 2, 8, folded[own], [&](int i) {
                return float2{outputs[i][2 * own], outputs[i][2 * own + 1]};
            });
    }
};

/* Someone must wait, or the next kernel could take this one's end for the previous one's. */
__device__ inline void leave_without_work() {
    if (blockIdx.y == 0)
        wait_for_previous();
}

/* Calls `body` with values of T and of the cache's element C, and a constant for D. */
template <typename Body> cudaError_t with_cache(DataType type, bool has_fp8_cache, int head_size, Body body) {
    return with_heads(type, head_size, [&](auto element, auto size) {
        if constexpr (decltype(size)::value % 64 == 0)
            if (has_fp8_cache)
                return body(element, Fp8(), size);
        return has_fp8_cache ? cudaErrorNotSupported : body(element, element, size);
    });
}
