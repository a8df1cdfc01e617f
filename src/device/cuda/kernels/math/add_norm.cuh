/* The sum over the ranks, the residual and its RMSNorm. */
#pragma once

#include "activation.cuh"
#include "device/cuda/kernels/collective/collective.h"

/* Tells the watchdog that the rank has entered or left a collective. Two overlapping kernels' reports could
 * reach the host in the wrong order, so this comes after wait_for_previous(). */
__device__ inline void mark_collective(CollectiveCounters counters, CollectiveMark mark) {
    unsigned long long added = mark & MARK_ENTER, count = atomicAdd(counters.count, added) + added;
    if (mark & MARK_SILENT)
        return;
    if (mark & MARK_ENTER)
        *(volatile unsigned long long *)counters.entered = count;
    if (mark & MARK_LEAVE)
        *(volatile unsigned long long *)counters.left = count;
}

template <typename T> __device__ void add(Pack<float> &values, Pack<T> added) {
#pragma unroll
    for (int i = 0; i < PACK; i++)
        values.at[i] += float(added.at[i]);
}

template <typename T> __device__ Pack<T> rounded(const Pack<float> &values) {
    Pack<T> result;
#pragma unroll
    for (int i = 0; i < PACK; i++)
        result.at[i] = T(values.at[i]);
    return result;
}

/* For what other GPUs may have written. */
template <typename T> __device__ Pack<T> load_past_l1(const Pack<T> *pack) {
    uint4 bits = __ldcg(reinterpret_cast<const uint4 *>(pack));
    return reinterpret_cast<Pack<T> &>(bits);
}

/* Each rank's term is `apart` packs after the one before. */
template <typename T> __device__ Pack<T> sum_of_ranks(const Pack<T> *first, size_t apart, int ranks) {
    Pack<float> sum = {};
#pragma unroll 4
    for (int rank = 0; rank < ranks; rank++)
        add(sum, load_past_l1(first + rank * apart));
    return rounded<T>(sum);
}

/* A block's first so many threads take a row together. */
constexpr int NORM_THREADS = 512;

/* A thread has every NORM_THREADS-th pack, at most OWN of them. Make it before the PDL wait. */
template <typename T, int OWN> struct RowNorm {
    const AddNorm &add_norm;
    const int packs = add_norm.normed.columns / PACK;
    Pack<float> weights[OWN];

    __device__ explicit RowNorm(const AddNorm &operands) : add_norm(operands) {
#pragma unroll
        for (int i = 0; i < OWN; i++)
            weights[i] = reinterpret_cast<const Pack<float> *>(add_norm.norm.weight)[min(own(i), packs - 1)];
    }

    __device__ static int own(int i) {
        return threadIdx.x + i * NORM_THREADS;
    }

    __device__ Pack<T> partial(int row, int pack) const {
        return static_cast<const Pack<T> *>(add_norm.partial.data)[(size_t)row * packs + pack];
    }

    /* sum(pack) gives the ranks' sum, and take(pack, normed) gets the result. With `writes`, so do `after`
     * and `normed`. Each row needs `squares` of its own in shared memory. */
    template <typename Sum, typename Take>
    __device__ void run(int row, bool writes, float (&squares)[NORM_THREADS / WARP], Sum sum,
                        Take take) const {
        size_t first = (size_t)row * packs;
        Pack<float> values[OWN] = {};
        Pack<T> added[OWN] = {};
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            if (own(i) < packs)
                added[i] = sum(own(i));
            if (own(i) < packs && add_norm.mode == RESIDUAL_ADD)
                values[i] = static_cast<const Pack<float> *>(add_norm.before.data)[first + own(i)];
        }
        float total = 0;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            add(values[i], added[i]);
            for (float value : values[i].at)
                total = fmaf(value, value, total);
        }
        if (total = warp_sum(total); threadIdx.x % WARP == 0)
            squares[threadIdx.x / WARP] = total;
        meet(NORM_THREADS);
        total = 0;
#pragma unroll
        for (int i = 0; i < NORM_THREADS / WARP; i += 4)
            total += (squares[i] + squares[i + 1]) + (squares[i + 2] + squares[i + 3]);

        float scale = inverse_rms(total, add_norm.normed.columns, add_norm.norm.epsilon);
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            if (own(i) >= packs)
                break;
            Pack<T> normed;
            for (int j = 0; j < PACK; j++)
                normed.at[j] = T(values[i].at[j] * scale * weights[i].at[j]);
            take(own(i), normed);
            if (writes) {
                static_cast<Pack<float> *>(add_norm.after.data)[first + own(i)] = values[i];
                static_cast<Pack<T> *>(add_norm.normed.data)[first + own(i)] = normed;
            }
        }
    }
};

/* Calls `body` with a value of T and a constant for OWN. */
template <typename Body> cudaError_t with_row(Tensor normed, Body body) {
    return with_type(normed.type, [&](auto element) {
        int own = blocks_for(normed.columns, NORM_THREADS * PACK);
        return own == 1   ? body(element, Constant<1>())
               : own == 2 ? body(element, Constant<2>())
                          : body(element, Constant<GPU_MAX_HIDDEN / NORM_THREADS / PACK>());
    });
}
