/* The sum over the ranks, the residual and its RMSNorm. */
#pragma once

#include "activation.cuh"
#include "device/cuda/kernels/collective/collective.h"

__device__ inline void report_count(unsigned long long *to_host, unsigned long long count) {
    *(volatile unsigned long long *)to_host = count;
}

/* Tells the watchdog that the rank has entered or left a collective, and gives that one's number. Two
 * overlapping kernels' reports could reach the host in the wrong order, so this comes after
 * wait_for_previous(). */
__device__ inline unsigned long long mark_collective(CollectiveCounters counters, CollectiveMark mark) {
    unsigned long long added = mark & MARK_ENTER, count = atomicAdd(counters.count, added) + added;
    if (mark & MARK_SILENT)
        return count;
    if (mark & MARK_ENTER)
        report_count(counters.entered, count);
    if (mark & MARK_LEAVE)
        report_count(counters.left, count);
    return count;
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

template <typename Number> __device__ void add_squares(float &total, const Pack<Number> &values) {
    for (Number value : values.at)
        total = fmaf(float(value), float(value), total);
}

/* What RMSNorm multiplies a row by, given each thread's sum of squares. `squares` is shared memory. */
__device__ inline float row_scale(float total, float (&squares)[NORM_THREADS / WARP], int columns,
                                  float epsilon) {
    if (total = warp_sum(total); threadIdx.x % WARP == 0)
        squares[threadIdx.x / WARP] = total;
    meet(NORM_THREADS);
    total = 0;
#pragma unroll
    for (int i = 0; i < NORM_THREADS / WARP; i += 4)
        total += (squares[i] + squares[i + 1]) + (squares[i + 2] + squares[i + 3]);
    return inverse_rms(total, columns, epsilon);
}

/* A thread has every NORM_THREADS-th pack, at most OWN of them. Make it before the PDL wait. POST is
 * has_post_steps(), whose registers other models should not pay for. */
template <typename T, int OWN, bool POST = false> struct RowNorm {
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

    /* sum = RMSNorm(sum), plus the row `beside` if there is one. */
    __device__ void normalize_sum(Pack<T> (&sum)[OWN], const Norm &norm, const Pack<T> *beside,
                                  float (&squares)[NORM_THREADS / WARP]) const {
        float total = 0;
#pragma unroll
        for (int i = 0; i < OWN; i++)
            add_squares(total, sum[i]);
        float scale = row_scale(total, squares, add_norm.normed.columns, norm.epsilon);
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            if (own(i) >= packs)
                break;
            Pack<float> values = reinterpret_cast<const Pack<float> *>(norm.weight)[own(i)];
            for (int j = 0; j < PACK; j++)
                values.at[j] *= float(sum[i].at[j]) * scale;
            if (beside)
                add(values, beside[own(i)]);
            sum[i] = rounded<T>(values);
        }
        meet(NORM_THREADS); /* `squares` is free again */
    }

    /* sum(pack) gives the ranks' sum, and take(pack, normed) gets the result. With `writes`, so do `after`
     * and `normed`. Each row needs `squares` of its own in shared memory. */
    template <typename Sum, typename Take>
    __device__ void run(int row, bool writes, float (&squares)[NORM_THREADS / WARP], Sum sum,
                        Take take) const {
        size_t first = (size_t)row * packs;
        Pack<float> values[OWN] = {};
        Pack<T> added[OWN] = {};
        float residual_scale = POST && add_norm.scale ? *add_norm.scale : 1;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            if (own(i) < packs)
                added[i] = sum(own(i));
            if (own(i) < packs && add_norm.mode == RESIDUAL_ADD)
                values[i] = static_cast<const Pack<float> *>(add_norm.before.data)[first + own(i)];
        }
        if (POST && add_norm.branch_norm.weight)
            normalize_sum(added, add_norm.branch_norm,
                          static_cast<const Pack<T> *>(add_norm.beside.data) + first, squares);
        if (POST && add_norm.post_norm.weight)
            normalize_sum(added, add_norm.post_norm, nullptr, squares);
        float total = 0;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            add(values[i], added[i]);
            if (POST)
                for (float &value : values[i].at)
                    value *= residual_scale;
            add_squares(total, values[i]);
        }

        float scale = row_scale(total, squares, add_norm.normed.columns, add_norm.norm.epsilon);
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

/* Calls `body` with a value of T, and constants for OWN and POST. */
template <typename Body> cudaError_t with_row(Tensor normed, bool has_post, Body body) {
    return with_type(normed.type, [&](auto element) {
        auto with_own = [&](auto own) {
            return has_post ? body(element, own, std::true_type()) : body(element, own, std::false_type());
        };
        int own = blocks_for(normed.columns, NORM_THREADS * PACK);
        return own == 1   ? with_own(Constant<1>())
               : own == 2 ? with_own(Constant<2>())
                          : with_own(Constant<GPU_MAX_HIDDEN / NORM_THREADS / PACK>());
    });
}

/* The same for every AddNorm with such rows. */
template <typename Body> cudaError_t with_any_row(Tensor normed, Body body) {
    return with_row(normed, false, body) ?: with_row(normed, true, body);
}
