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

/* A block's first so many threads take a row together. */
constexpr int NORM_THREADS = 512, NORM_WARPS = NORM_THREADS / WARP;

template <typename Number> __device__ void add_squares(float &total, const Pack<Number> &values) {
    for (Number value : values.at)
        total = fmaf(float(value), float(value), total);
}

/* Where the warps of a row tell one another their sums of squares, in shared memory. */
struct alignas(16) WarpSquares {
    float of[NORM_WARPS];

    __device__ const WarpSquares &gather(float own) {
        if (threadIdx.x % WARP == 0)
            of[threadIdx.x / WARP] = own;
        meet(NORM_THREADS);
        return *this;
    }

    /* Between two gatherings. */
    __device__ void release() {
        meet(NORM_THREADS);
    }
};

/* What RMSNorm multiplies a row by, given each thread's sum of squares. */
template <typename Squares>
__device__ float row_scale(float total, Squares &squares, int columns, float epsilon) {
    const WarpSquares &all = squares.gather(warp_sum(total));
    total = 0;
#pragma unroll
    for (int i = 0; i < NORM_WARPS; i += 4)
        total += (all.of[i] + all.of[i + 1]) + (all.of[i + 2] + all.of[i + 3]);
    return inverse_rms(total, columns, epsilon);
}

/* A thread has every NORM_THREADS-th pack, at most OWN of them. Make it before the PDL wait. POST is
 * has_post_steps(), whose registers other models should not pay for. */
template <typename T, int OWN, bool POST = false> struct RowNorm {
    struct Normed {
        Pack<T> packs[OWN];
    };

    const AddNorm &add_norm;
    const int thread;
    const int packs = add_norm.normed.columns / PACK;
    Pack<float> weights[OWN];

    __device__ explicit RowNorm(const AddNorm &operands, int number = threadIdx.x)
        : add_norm(operands), thread(number) {
#pragma unroll
        for (int i = 0; i < OWN; i++)
            weights[i] = reinterpret_cast<const Pack<float> *>(add_norm.norm.weight)[min(own(i), packs - 1)];
    }

    __device__ int own(int i) const {
        return thread + i * NORM_THREADS;
    }

    /* Calls visit(pack, element) for those of the thread's packs that the row has. */
    template <typename Element, typename Visit>
    __device__ __forceinline__ void each(Element (&elements)[OWN], Visit visit) const {
#pragma unroll
        for (int i = 0; i < OWN; i++)
            if (own(i) < packs)
                visit(own(i), elements[i]);
    }

    __device__ Pack<T> partial(int row, int pack) const {
        return static_cast<const Pack<T> *>(add_norm.partial.data)[(size_t)row * packs + pack];
    }

    __device__ void load_partial(int row, Pack<T> (&sum)[OWN]) const {
        each(sum, [&](int pack, Pack<T> &values) { values = partial(row, pack); });
    }

    /* sum = RMSNorm(sum), plus the row `beside` if there is one. */
    template <typename Squares>
    __device__ void normalize_sum(Pack<T> (&sum)[OWN], const Norm &norm, const Pack<T> *beside,
                                  Squares &squares) const {
        float total = 0;
        each(sum, [&](int, const Pack<T> &values) { add_squares(total, values); });
        float scale = row_scale(total, squares, add_norm.normed.columns, norm.epsilon);
        each(sum, [&](int pack, Pack<T> &result) {
            Pack<float> values = reinterpret_cast<const Pack<float> *>(norm.weight)[pack];
            for (int j = 0; j < PACK; j++)
                values.at[j] *= float(result.at[j]) * scale;
            if (beside)
                add(values, beside[pack]);
            result = rounded<T>(values);
        });
        squares.release();
    }

    /* get_sum(packs) gives the ranks' sum. With `writes`, `after` and `normed` get the results. Each row
     * needs `squares` of its own. */
    template <typename Squares, typename GetSum>
    __device__ __forceinline__ Normed run(int row, bool writes, Squares &squares, GetSum get_sum) const {
        size_t first = (size_t)row * packs;
        Pack<float> values[OWN] = {};
        Pack<T> added[OWN] = {};
        float residual_scale = POST && add_norm.scale ? *add_norm.scale : 1;
        if (add_norm.mode == RESIDUAL_ADD)
            each(values, [&](int pack, Pack<float> &residual) {
                residual = static_cast<const Pack<float> *>(add_norm.before.data)[first + pack];
            });
        get_sum(added);
        if (POST && add_norm.branch_norm.weight)
            normalize_sum(added, add_norm.branch_norm,
                          static_cast<const Pack<T> *>(add_norm.beside.data) + first, squares);
        if (POST && add_norm.post_norm.weight)
            normalize_sum(added, add_norm.post_norm, nullptr, squares);
        float total = 0;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            if (own(i) >= packs)
                break;
            add(values[i], added[i]);
            if (POST)
                for (float &value : values[i].at)
                    value *= residual_scale;
            add_squares(total, values[i]);
        }

        float scale = row_scale(total, squares, add_norm.normed.columns, add_norm.norm.epsilon);
        Normed normed = {};
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            if (own(i) >= packs)
                break;
            auto element = [&](int j) { return values[i].at[j] * scale * weights[i].at[j]; };
            auto pair = [&](int j) { return make_pair<T>(element(2 * j), element(2 * j + 1)); };
            reinterpret_cast<uint4 &>(normed.packs[i]) = {pair(0), pair(1), pair(2), pair(3)};
            if (writes) {
                static_cast<Pack<float> *>(add_norm.after.data)[first + own(i)] = values[i];
                static_cast<Pack<T> *>(add_norm.normed.data)[first + own(i)] = normed.packs[i];
            }
        }
        return normed;
    }

    /* The same where `partial` has been summed. */
    __device__ __forceinline__ Normed run(int row, bool writes, WarpSquares &squares) const {
        return run(row, writes, squares, [&](Pack<T>(&sum)[OWN]) { load_partial(row, sum); });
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
