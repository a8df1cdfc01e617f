/* The heart of both attention kernels: one warp takes 16 queries through a run of keys on the tensor cores,
 * keeping a running softmax. D is the head size. common.cuh shows which lane holds which element. */
#pragma once

#include "common.cuh"

/* Rows in shared memory are padded, so that the eight rows of a matrix load fall in different banks. */
template <int D> constexpr int PADDED = D + PACK;

/* Keys and values of KEYS neighbouring positions, in shared memory. */
template <typename T, int D, int KEYS> struct alignas(16) KeyRun {
    T keys[KEYS][PADDED<D>];
    T values[KEYS][PADDED<D>];
};

/* The positions that one query may see. Empty for a query that does not exist. */
struct Span {
    int begin;
    int end;
};

__device__ inline Span visible_from(int position, int window) {
    return {window > 0 ? max(position + 1 - window, 0) : 0, position + 1};
}

/* One head's keys, which its values follow. */
template <typename T, int D> __device__ const T *page_of(const Attention &attention, int page, int kv_head) {
    return static_cast<const T *>(attention.cache) +
           ((size_t)page * attention.kv_heads + kv_head) * 2 * PAGE_TOKENS * D;
}

/* Starts copying a page into rows `first_key` onwards, as thread `worker` of WORKERS. Positions from `filled`
 * on become zeroes: they may hold a NaN that another sequence left, and a weight of 0 would not cancel it. */
template <int WORKERS, typename T, int D, int KEYS>
__device__ void fetch_page(KeyRun<T, D, KEYS> &run, int first_key, const Attention &attention, int page,
                           int kv_head, int filled, int worker) {
    constexpr int ROW_PACKS = D / PACK;
    const T *keys = page_of<T, D>(attention, page, kv_head);
#pragma unroll
    for (int pack = worker; pack < PAGE_TOKENS * ROW_PACKS; pack += WORKERS) {
        int key = pack / ROW_PACKS, column = pack % ROW_PACKS * PACK;
        copy_async(&run.keys[first_key + key][column], keys + pack * PACK, key < filled);
        copy_async(&run.values[first_key + key][column], keys + PAGE_TOKENS * D + pack * PACK, key < filled);
    }
}

/* A warp asks L2 for a page, which it may do while the page is still being written. */
template <typename T, int D>
__device__ void prefetch_page(const Attention &attention, int page, int kv_head) {
    const T *keys = page_of<T, D>(attention, page, kv_head);
    for (int at = threadIdx.x % WARP * 32; at < 2 * PAGE_TOKENS * D; at += WARP * 32)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(keys + at));
}

/* Stands in for minus infinity as a running maximum, so that subtracting it never gives a NaN. */
constexpr float NO_SCORE = -1e30f;

/* A lane's share of two queries: index 0 is query lane / 4, and index 1 is the one 8 later. */
template <typename T, int D> struct Queries {
    uint4 vectors[D / 16];
    Span spans[2];
    float largest[2] = {NO_SCORE, NO_SCORE}; /* score so far, scaled, in units of log 2 */
    float totals[2] = {};                    /* of this lane's weights, relative to `largest` */
    float outputs[D / 8][4] = {};            /* weighted sums of values, likewise */

    __device__ void load(const T *first, const T *second) {
        auto pair_at = [](const T *query, int column) {
            return *reinterpret_cast<const uint32_t *>(query + column + threadIdx.x % 4 * 2);
        };
#pragma unroll
        for (int i = 0; i < D / 16; i++)
            vectors[i] = {pair_at(first, 16 * i), pair_at(second, 16 * i), pair_at(first, 16 * i + 8),
                          pair_at(second, 16 * i + 8)};
    }

    template <int KEYS> __device__ void attend(const KeyRun<T, D, KEYS> &run, int first_position) {
        float scores[KEYS / 8][4] = {};
        score(scores, run);
        int last_begin = max(spans[0].begin, spans[1].begin), first_end = min(spans[0].end, spans[1].end);
        if (first_position < last_begin || first_position + KEYS > first_end)
            mask(scores, first_position);
        weigh(scores);
        add_values(scores, run);
    }

    /* Once all keys are in: gives each lane its queries' whole totals. */
    __device__ void finish() {
#pragma unroll
        for (int query = 0; query < 2; query++) {
            totals[query] += __shfl_xor_sync(ALL_LANES, totals[query], 1);
            totals[query] += __shfl_xor_sync(ALL_LANES, totals[query], 2);
        }
    }

  private:
    template <int KEYS> __device__ void score(float (&scores)[KEYS / 8][4], const KeyRun<T, D, KEYS> &run) {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < D / 16; i++) {
#pragma unroll
            for (int key = 0; key < KEYS; key += 16) {
                uint4 keys =
                    load_matrices(&run.keys[key + lane % 8 + lane / 16 * 8][16 * i + lane / 8 % 2 * 8]);
                multiply_add<T>(scores[key / 8], vectors[i], keys.x, keys.y);
                multiply_add<T>(scores[key / 8 + 1], vectors[i], keys.z, keys.w);
            }
        }
    }

    template <int TILES> __device__ void mask(float (&scores)[TILES][4], int first_position) {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int position = first_position + tile * 8 + threadIdx.x % 4 * 2 + i % 2;
                if (position < spans[i / 2].begin || position >= spans[i / 2].end)
                    scores[tile][i] = -INFINITY;
            }
        }
    }

    /* Turns scores into weights, and rescales what was summed under a smaller maximum. */
    template <int TILES> __device__ void weigh(float (&scores)[TILES][4]) {
        const float scale = (float)M_LOG2E * rsqrtf((float)D);
#pragma unroll
        for (int query = 0; query < 2; query++) {
            float top = -INFINITY;
#pragma unroll
            for (int tile = 0; tile < TILES; tile++)
                top = fmaxf(top, fmaxf(scores[tile][2 * query], scores[tile][2 * query + 1]));
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
            top = fmaxf(top * scale, largest[query]);

            float shrink = exp2f(largest[query] - top);
            largest[query] = top;
            totals[query] *= shrink;
#pragma unroll
            for (int i = 2 * query; i < 2 * query + 2; i++) {
#pragma unroll
                for (int tile = 0; tile < D / 8; tile++)
                    outputs[tile][i] *= shrink;
#pragma unroll
                for (int tile = 0; tile < TILES; tile++)
                    totals[query] += scores[tile][i] = exp2f(scores[tile][i] * scale - top);
            }
        }
    }

    template <int KEYS>
    __device__ void add_values(float (&weights)[KEYS / 8][4], const KeyRun<T, D, KEYS> &run) {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int key = 0; key < KEYS; key += 16) {
            const float *near = weights[key / 8], *far = weights[key / 8 + 1];
            uint4 packed = {make_pair<T>(near[0], near[1]), make_pair<T>(near[2], near[3]),
                            make_pair<T>(far[0], far[1]), make_pair<T>(far[2], far[3])};
#pragma unroll
            for (int column = 0; column < D; column += 16) {
                uint4 values = load_matrices_transposed(&run.values[key + lane % 16][column + lane / 16 * 8]);
                multiply_add<T>(outputs[column / 8], packed, values.x, values.y);
                multiply_add<T>(outputs[column / 8 + 1], packed, values.z, values.w);
            }
        }
    }
};
