/* The heart of the attention kernels on mma.sync: a block's warps take its queries through blocks of keys.
 *
 * Each warp has 16 queries and a share of the result's columns. Keys and values come by cp.async in tiles of
 * half a block. In the decode kernel, whose four warps have the same queries, each also scores a quarter of
 * the keys, and they exchange the weights. */
#pragma once

#include "device/cuda/kernels/common/mma.cuh"
#include "parts.cuh"

template <typename T, typename C, int D, int QUERIES> class Warps {
  public:
    static constexpr bool DECODES = QUERIES == DECODE_QUERIES;
    static constexpr int COLUMN_WARPS = DECODES ? 4 : D / prefill_columns(D, false);
    static constexpr int THREADS = QUERIES / 16 * COLUMN_WARPS * WARP;
    static constexpr int N = D / COLUMN_WARPS / 8;
    static constexpr int KEYS = key_block(D), TILE_KEYS = KEYS / 2;
    static constexpr int PAIRS = CACHE_PAIRS<C>;
    /* Some GPUs give a block only 99 KiB. */
    static constexpr int SLOTS = !DECODES ? 3 : D > 256 ? 2 * PAIRS : 2 + 2 * PAIRS;
    static constexpr int ROW_PACKS = D / CACHE_PACK<C>;

    /* For each lane, what the four warps tell one another of its two queries. */
    struct Exchange {
        uint4 weights[KEYS / 16][WARP];
        alignas(16) float tops[2][WARP][4], sums[2][WARP][4];
    };

    struct alignas(16) Shared {
        uint4 tiles[SLOTS][TILE_KEYS * ROW_PACKS]; /* see place() */
        T queries[QUERIES][D + PACK];              /* padded against bank conflicts */
        C fresh[2][D];                             /* a key and a value that are not in the cache yet */
        Exchange exchange;
    };

    Shared &shared = shared_as<Shared>();
    const int first_query = warp_index() / COLUMN_WARPS * 16;
    const int first_column = warp_index() % COLUMN_WARPS * 8 * N;

    /* The block walks `walked`, which begins a block of keys. The cache is read for the positions `cached`.
     */
    __device__ Warps(const Queries<T> &own, Span walked, Span in_cache)
        : queries(own), pages(own.step->pages + own.first_page), walk(walked),
          cached(in_cache), spans{own.span_of(first_query + lane() / 4),
                                  own.span_of(first_query + lane() / 4 + 8)},
          next_page(page_for(0)) {
    }

    /* Absent queries are zeroes, which saves power: with many streams that is the limit. */
    __device__ void start_fetching() {
        if (queries.count < QUERIES && threadIdx.x < D / PACK)
            reinterpret_cast<uint4 *>(shared.queries[queries.count])[threadIdx.x] = {};
#pragma unroll 1
        for (int i = 0; i < SLOTS; i++)
            fetch();
    }

    __device__ void load_queries() {
        for (int i = threadIdx.x; i < queries.count * D / PACK; i += THREADS)
            reinterpret_cast<uint4 *>(shared.queries[i / (D / PACK)])[i % (D / PACK)] =
                reinterpret_cast<const uint4 *>(queries.source(i / (D / PACK)))[i % (D / PACK)];
    }

    /* Calls take(a position in it, weights, outputs) at the end of each segment. `fresh` is that row's
     * position, or -1. */
    template <typename Take> __device__ __forceinline__ void run(int fresh, Take take) {
        Softmax<D> softmax = {queries.attend.score_scale};
        float outputs[N][4] = {};
#pragma unroll 1
        for (int first = walk.begin; first < walk.end; first += KEYS) {
            if constexpr (DECODES)
                take_block_together(softmax, outputs, first, fresh - first);
            else
                take_block(softmax, outputs, first);
            if (first + KEYS >= min(segment_at(first).end, walk.end)) {
                Weights weights[2];
                softmax.finish(weights);
                take(first, weights, outputs);
            }
        }
    }

  private:
    static constexpr int PAGE_THREADS = THREADS / (TILE_KEYS / PAGE_TOKENS);
    const Queries<T> &queries;
    const int32_t *const pages;
    const Span walk, cached;
    const Span spans[2];
    int next_page; /* it is read a turn before its copy starts */
    unsigned fetched = 0, slot = 0;

    __device__ static int lane() {
        return threadIdx.x % WARP;
    }

    /* The byte at which a tile has its `pack`-th pack. The swizzle puts the eight rows of an ldmatrix in
     * different banks. Padding would too, but cp.async then fetches a tenth slower. */
    __device__ static uint32_t place(unsigned pack) {
        return (pack ^ pack / ROW_PACKS % 8 / (ROW_PACKS % 8 == 0 ? 1 : 2)) * sizeof(uint4);
    }

    /* tile + place(own + constant). Where those two share no bit, a few registers serve all constants. */
    __device__ static uint32_t address(uint32_t tile, unsigned own, unsigned constant) {
        if constexpr (ROW_PACKS & (ROW_PACKS - 1))
            return tile + place(own + constant);
        else
            return ((tile + place(own)) ^ place(constant) % 128) + place(constant) / 128 * 128;
    }

    /* Of the page that this thread helps to copy. Each block has two tiles of keys, then two of values. */
    __device__ int position_for(unsigned tile) const {
        return walk.begin + tile / 4 * KEYS + tile % 2 * TILE_KEYS + threadIdx.x / PAGE_THREADS * PAGE_TOKENS;
    }

    __device__ int page_for(unsigned tile) const {
        return __ldg(pages +
                     (unsigned)max(min(position_for(tile), cached.end - 1), cached.begin) / PAGE_TOKENS);
    }

    /* Other positions become zeroes: they may hold a NaN, and a weight of 0 would not cancel it. */
    __device__ void fetch() {
        if (walk.begin + (int)(fetched / 4 * KEYS) < walk.end) {
            const C *page = cache_entry<C>(queries.attend.attention, next_page * PAGE_TOKENS,
                                           fetched % 4 < 2 ? HEAD_KEY : HEAD_VALUE, blockIdx.x);
            int first = position_for(fetched) - cached.begin;
            uint32_t target = shared_address(
                &shared.tiles[fetched % SLOTS][threadIdx.x / PAGE_THREADS * PAGE_TOKENS * ROW_PACKS]);
            next_page = page_for(fetched + 1);
            const unsigned own = threadIdx.x % PAGE_THREADS;
#pragma unroll
            for (unsigned pack = 0; pack < PAGE_TOKENS * ROW_PACKS; pack += PAGE_THREADS) {
                /* In two parts, of which the first is a constant and the second seldom changes. */
                unsigned key = pack / ROW_PACKS + (pack % ROW_PACKS + own) / ROW_PACKS;
                copy_async(address(target, own, pack), reinterpret_cast<const uint4 *>(page) + own + pack,
                           first + key < (unsigned)(cached.end - cached.begin), cache_policy(DECODES));
            }
        }
        fetched++;
        commit_copies();
    }

    /* Returns the address of the next tile. With COUNT of two, the one after it has come too. */
    template <int COUNT> __device__ uint32_t await_tiles() {
        await_copies<SLOTS - COUNT>();
        __syncthreads();
        return shared_address(shared.tiles[slot]);
    }

    template <int COUNT> __device__ void release_tiles() {
        __syncthreads();
#pragma unroll 1
        for (int i = 0; i < COUNT; i++)
            fetch();
        slot = (slot + COUNT) % SLOTS;
    }

    /* `key` is the fresh row's in the block that has come, if that is one. */
    __device__ void insert_fresh(unsigned key, HeadKind kind) {
        if (key >= KEYS)
            return;
        if (threadIdx.x < ROW_PACKS)
            shared.tiles[slot + key / TILE_KEYS]
                        [place(key % TILE_KEYS * ROW_PACKS + threadIdx.x) / sizeof(uint4)] =
                reinterpret_cast<const uint4 *>(shared.fresh[kind - HEAD_KEY])[threadIdx.x];
        __syncthreads();
    }

    template <int TILES> __device__ __forceinline__ void score(float (*scores)[4], uint32_t keys) {
        uint32_t own =
            shared_address(&shared.queries[min(first_query + lane() % 16, queries.count)][lane() / 16 * 8]);
#pragma unroll
        for (int column = 0; column < D; column += 32 * PAIRS) {
            uint4 steps[2 * PAIRS];
#pragma unroll
            for (int step = 0; step < 2 * PAIRS; step++)
                steps[step] = load_matrices(own + (column + 16 * step) * sizeof(T));
#pragma unroll
            for (int i = 0; i < TILES; i++) {
                uint4 key = load_matrices(address(keys, lane() % 8 * ROW_PACKS + lane() / 8,
                                                  8 * i * ROW_PACKS + column / CACHE_PACK<C>));
                const uint32_t words[4] = {key.x, key.y, key.z, key.w};
                auto pair = [&](int index) { return widen_pair<T, C>(words[index / PAIRS], index % PAIRS); };
#pragma unroll
                for (int step = 0; step < 2 * PAIRS; step++)
                    multiply_add<T>(scores[i], steps[step], pair(2 * step), pair(2 * step + 1));
            }
        }
    }

    /* weights_of(i) gives those of the i-th 16 of COUNT keys. */
    template <int COUNT, typename WeightsOf>
    __device__ __forceinline__ void add_values(float (&outputs)[N][4], uint32_t values,
                                               WeightsOf weights_of) {
        const int own = lane() * ROW_PACKS + first_column / CACHE_PACK<C>;
#pragma unroll
        for (int key = 0; key < COUNT; key += 32) {
            uint4 near = weights_of(key / 16), far = weights_of(key / 16 + 1);
#pragma unroll
            for (int n = 0; n < N; n += PAIRS) {
                uint4 value = load_matrices_transposed(address(values, own, key * ROW_PACKS + n / PAIRS));
#pragma unroll
                for (int i = 0; i < PAIRS; i++) {
                    auto pair = [&](uint32_t word) { return widen_pair<T, C>(word, i); };
                    multiply_add<T>(outputs[n + i], near, pair(value.x), pair(value.y));
                    multiply_add<T>(outputs[n + i], far, pair(value.z), pair(value.w));
                }
            }
        }
    }

    __device__ __forceinline__ void take_block(Softmax<D> &softmax, float (&outputs)[N][4], int first) {
        float scores[KEYS / 8][4] = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            score<TILE_KEYS / 8>(scores + half * TILE_KEYS / 8, await_tiles<1>());
            release_tiles<1>();
        }
        softmax.weigh(scores, first, spans);
        softmax.rescale(outputs);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            add_values<TILE_KEYS>(outputs, await_tiles<1>(), [&](int i) {
                return weights_operand<T>(scores, half * TILE_KEYS / 16 + i);
            });
            release_tiles<1>();
        }
    }

    /* Of a lane's two. Most blocks have no second ones, and skip their softmax. */
    template <typename Visit> __device__ __forceinline__ void each_query(Visit visit) const {
        visit(0);
        if (queries.count > 8)
            visit(1);
    }

    __device__ __forceinline__ void take_block_together(Softmax<D> &softmax, float (&outputs)[N][4],
                                                        int first, int fresh) {
        constexpr int QUARTER = Softmax<D>::QUARTER;
        Exchange &exchange = shared.exchange;
        int warp = threadIdx.x / WARP % COLUMN_WARPS;
        float scores[QUARTER][4] = {};
        uint32_t keys = await_tiles<2>();
        insert_fresh(fresh, HEAD_KEY);
        score<QUARTER>(scores, keys + warp * QUARTER * 8 * D * sizeof(C));
        softmax.mask(scores, first + warp * QUARTER * 8, spans);
        each_query([&](int query) { exchange.tops[query][lane()][warp] = softmax.top_of(query, scores); });
        release_tiles<2>();

        each_query([&](int query) {
            float4 tops = reinterpret_cast<float4 &>(exchange.tops[query][lane()]);
            bool is_absent = first_query + lane() / 4 + 8 * query >= queries.count;
            softmax.raise(query, is_absent ? -NO_SCORE : fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w)));
            exchange.sums[query][lane()][warp] = softmax.exponentiate(query, scores);
        });
#pragma unroll
        for (int i = 0; i < QUARTER / 2; i++)
            exchange.weights[warp * QUARTER / 2 + i][lane()] = weights_operand<T>(scores, i);
        softmax.rescale(outputs);
        uint32_t values = await_tiles<2>();
        insert_fresh(fresh, HEAD_VALUE);
        add_values<KEYS>(outputs, values, [&](int i) { return exchange.weights[i][lane()]; });
        each_query([&](int query) { softmax.add(query, exchange.sums[query][lane()]); });
        release_tiles<2>();
    }
};
