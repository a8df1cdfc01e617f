/* Prefill attention on Hopper, for heads of 128, 256 and 512.
 *
 * A feeder warp has TMA bring the pages; a cache of FP8 is widened by the whole feeding warpgroup. Each of
 * two warpgroups has 64 queries and up to 256 columns of their results, so with heads of 512 both have the
 * same queries. A warpgroup takes the softmax of one block of keys while wgmma adds the values of the block
 * before. That leaves no registers for the folded segments. They wait in shared memory, or for heads above
 * 128, which leave no room there, in local memory. */
#include "device/cuda/kernels/attention/parts.cuh"
#include "device/cuda/kernels/common/sm90/wgmma.cuh"

namespace {

template <int D> constexpr int SLOTS = D > 256 ? 1 : 2;
template <int D> constexpr bool FOLDS_IN_SHARED = D == 128;
static_assert(CONSUMERS == PREFILL_THREADS);

/* Queries, keys and values lie as [8 rows][64 columns] of atoms. */
template <int D> constexpr int ROWS_APART = D / 64 * ATOM_BYTES;

template <int D> struct Shared {
    char queries[prefill_queries(D, true) / 8 * ROWS_APART<D>];
    char blocks[2][SLOTS<D>][key_block(D) / 8 * ROWS_APART<D>]; /* of keys, and of values */
    float4 folded[FOLDS_IN_SHARED<D> ? D / 8 : 1][CONSUMERS];
    Barrier filled[2][SLOTS<D>], emptied[2][SLOTS<D>];
};

/* -1 for a page that no query sees. It arrives as zeroes. */
__device__ int page_at(const int32_t *pages, Span seen, int position) {
    return position + PAGE_TOKENS > seen.begin && position < seen.end ? pages[position / PAGE_TOKENS] : -1;
}

/* Lane i fetches a block's i-th page. */
template <int D>
__device__ void feed(const CUtensorMap &map, const int32_t *pages, Span seen, Span walk, Shared<D> &shared) {
    constexpr int KEYS = key_block(D), PAGES = KEYS / PAGE_TOKENS;
    int lane = threadIdx.x % WARP;
    auto page_for = [&](int first) { return page_at(pages, seen, first + lane % PAGES * PAGE_TOKENS); };
    int first = walk.begin, next_page = page_for(first);
    wait_for_previous();
    for (Cursor at; first < walk.end; first += KEYS, at.advance(SLOTS<D>)) {
        int page = next_page;
        next_page = page_for(first + KEYS);
#pragma unroll
        for (int kind = 0; kind < 2; kind++) {
            shared.emptied[kind][at.slot].await(at.phase - 1);
            if (lane == 0)
                arrive_expecting(shared.filled[kind][at.slot], sizeof shared.blocks[0][0]);
            __syncwarp();
            if (lane < PAGES)
                tma_load_5d(shared_address(shared.blocks[kind][at.slot]) + lane * 2 * ROWS_APART<D>, map,
                            {(2 * (int)blockIdx.x + kind) * 2, page}, shared.filled[kind][at.slot]);
        }
    }
}

/* A block's keys or its values. The consumers want them in this order: keys 0, keys 1, values 0, keys 2... */
struct Delivery {
    int kind, block;

    __device__ explicit Delivery(int turn)
        : kind(turn > 0 && turn % 2 == 0), block(kind ? turn / 2 - 1 : (turn + 1) / 2) {
    }
};

/* A thread has some packs of one key or value. Each lands where the first of its two widened packs belongs.
 * Where there are two slots, one delivery is widened while the next is on its way. */
template <typename T, int D>
__device__ void feed_fp8(const Attention &attention, const int32_t *pages, Span seen, Span walk,
                         Shared<D> &shared) {
    constexpr int KEYS = key_block(D), PAGE_THREADS = WARPGROUP * PAGE_TOKENS / KEYS;
    constexpr int ROW_PACKS = D / CACHE_PACK<Fp8>, OWN = PAGE_TOKENS * ROW_PACKS / PAGE_THREADS;
    constexpr int KEYS_APART = PAGE_THREADS / ROW_PACKS, LAG = SLOTS<D> - 1;
    const int own = threadIdx.x % WARPGROUP, page_key = own / PAGE_THREADS * PAGE_TOKENS;
    const int pack = own % ROW_PACKS, first_key = page_key + own / ROW_PACKS % KEYS_APART;
    const int blocks = blocks_for(walk.end - walk.begin, KEYS);
    auto place_of = [&](int i) {
        int key = first_key + KEYS_APART * i;
        return key / 8 * ROWS_APART<D> + pack / 4 * ATOM_BYTES + swizzled(key, pack % 4 * 2);
    };
    auto page_for = [&](Delivery next) {
        return page_at(pages, seen, walk.begin + next.block * KEYS + page_key);
    };
    auto fetch = [&](Delivery next, int page) {
        const Fp8 *source = cache_entry<Fp8>(attention, max(page, 0) * PAGE_TOKENS,
                                             HeadKind(HEAD_KEY + next.kind), blockIdx.x);
        shared.emptied[next.kind][next.block % SLOTS<D>].await(next.block / SLOTS<D> - 1);
#pragma unroll
        for (int i = 0; i < OWN; i++)
            copy_async(shared_address(shared.blocks[next.kind][next.block % SLOTS<D>]) + place_of(i),
                       source + (i * PAGE_THREADS + own % PAGE_THREADS) * CACHE_PACK<Fp8>, page >= 0);
    };
    auto widen = [&](Delivery landed) {
        char *block = shared.blocks[landed.kind][landed.block % SLOTS<D>];
#pragma unroll 2
        for (int i = 0; i < OWN; i++) {
            const uint4 bytes = reinterpret_cast<uint4 &>(block[place_of(i)]);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                auto pair = [&](uint32_t word) { return widen_pair<T, Fp8>(word, half); };
                reinterpret_cast<uint4 &>(block[place_of(i) ^ half * 16]) = {pair(bytes.x), pair(bytes.y),
                                                                             pair(bytes.z), pair(bytes.w)};
            }
        }
        publish_to_wgmma();
        shared.filled[landed.kind][landed.block % SLOTS<D>].arrive_as_warp();
    };
    int page = page_for(Delivery(0));
    wait_for_previous();
#pragma unroll 1
    for (int turn = 0; turn <= 2 * blocks + 1; turn++) {
        if (Delivery(turn).block < blocks)
            fetch(Delivery(turn), page);
        commit_copies();
        page = page_for(Delivery(turn + 1));
        await_copies<LAG>();
        if (turn >= LAG && Delivery(turn - LAG).block < blocks)
            widen(Delivery(turn - LAG));
    }
}

template <typename T, int D> class Consumer {
  public:
    __device__ Consumer(const Queries<T> &own, Shared<D> &memory) : queries(own), shared(memory) {
    }

    __device__ __forceinline__ void run(const Part &part, SplitScratch scratch) {
        const PrefillPartials<N> partials(part, scratch);
        float4 local[FOLDS_IN_SHARED<D> ? 1 : N];
        /* An index that the compiler cannot know keeps them out of registers. */
        float4 *earlier = FOLDS_IN_SHARED<D> ? &shared.folded[0][threadIdx.x] : local + held(0);
        const int own = first_query + threadIdx.x % WARP / 4;
        const Span spans[2] = {queries.span_of(own), queries.span_of(own + 8)};
        load_queries();

        Softmax<D> softmax = {queries.attend.score_scale};
        float scores[KEYS / 8][4] = {}, outputs[N][4] = {};
        uint4 weights[KEYS / 16];
        Weights ended[2];
        int first = part.walk.begin, segment_end = segment_at(first).end;
        Cursor at;
        start_scores(scores, at);
        await_wgmmas<0>();
        pin(scores);
        shared.emptied[0][at.slot].arrive_as_warp();
        softmax.weigh(scores, first, spans);
        round_weights(weights, scores);
#pragma unroll 1
        for (first += KEYS; first < part.walk.end; first += KEYS) {
            Cursor before = at;
            at.advance(SLOTS<D>);
            start_scores(scores, at);
            start_values(outputs, weights, before);
            bool begins = first == segment_end;
            if (begins)
                softmax.finish(ended);
            await_wgmmas<1>();
            pin(scores);
            shared.emptied[0][at.slot].arrive_as_warp();
            softmax.weigh(scores, first, spans);
            await_wgmmas<0>();
            pin(outputs);
            shared.emptied[1][before.slot].arrive_as_warp();
            if (begins) {
                if (part.is_first())
                    fold<false>(earlier, ended, outputs);
                else
                    partials.store(part.partial_of(first - 1), ended, outputs);
                segment_end = segment_at(first).end;
            }
            softmax.rescale(outputs);
            round_weights(weights, scores);
        }
        start_values(outputs, weights, at);
        softmax.finish(ended);
        await_wgmmas<0>();
        pin(outputs);
        fold<true>(earlier, ended, outputs); /* in a later part, into nothing, which is exact */
        if (part.is_whole())
            return queries.store(first_query, first_column, folded, outputs);
        partials.store(part.is_first() ? 0 : part.partial_of(part.walk.end - 1), folded, outputs);
        if (Folded<N> all; partials.merge(all))
            queries.store(first_query, first_column, all.weights, all.outputs);
    }

  private:
    static constexpr int KEYS = key_block(D), COLUMNS = prefill_columns(D, true), N = COLUMNS / 8;
    const Queries<T> &queries;
    Shared<D> &shared;
    const int first_query = (D > COLUMNS ? warp_index() % 4 : warp_index()) * 16;
    const int first_column = D > COLUMNS ? warp_index() / 4 * COLUMNS : 0;
    /* In registers, where they allow. Reading them for each block costs power, which is the limit. */
    static constexpr bool HOLDS_QUERIES = D == 128;
    uint4 held_queries[HOLDS_QUERIES ? D / 16 : 1];
    Weights folded[2];
    bool has_folded = false;

    __device__ void load_queries() {
        constexpr int PACKS = D / PACK, THREADS_EACH = CONSUMERS / prefill_queries(D, true);
        int query = threadIdx.x / THREADS_EACH;
        const uint4 *source = reinterpret_cast<const uint4 *>(queries.source(query));
        uint32_t target = shared_address(shared.queries) + query / 8 * ROWS_APART<D>;
        wait_for_previous();
#pragma unroll
        for (int i = 0; i < PACKS / THREADS_EACH; i++) {
            int pack = i * THREADS_EACH + threadIdx.x % THREADS_EACH;
            copy_async(target + pack / 8 * ATOM_BYTES + swizzled(query, pack % 8), source + pack, true);
        }
        commit_copies();
        await_copies<0>();
        publish_to_wgmma();
        meet(CONSUMERS);
#pragma unroll
        for (int step = 0, lane = threadIdx.x % WARP; HOLDS_QUERIES && step < D / 16; step++)
            held_queries[step] =
                load_matrices(shared_address(shared.queries) + (first_query + lane % 16) / 8 * ROWS_APART<D> +
                              step / 4 * ATOM_BYTES + swizzled(lane, step % 4 * 2 + lane / 16));
    }

    /* With large heads, the compiler would keep every step's descriptor from block to block, and spill. */
    __device__ static uint64_t describe_anew(const char *rows) {
        return describe(D > 128 ? held(shared_address(rows)) : shared_address(rows), ROWS_APART<D>);
    }

    __device__ __forceinline__ void start_scores(float (&scores)[KEYS / 8][4], Cursor at) {
        uint64_t own = describe_anew(shared.queries + first_query / 64 * 8 * ROWS_APART<D>);
        uint64_t keys = describe_anew(shared.blocks[0][at.slot]);
        shared.filled[0][at.slot].await(at.phase);
        begin_wgmmas();
#pragma unroll
        for (int step = 0; step < D / 16; step++) {
            int offset = step / 4 * ATOM_BYTES + step % 4 * 16 * sizeof(T);
            if constexpr (HOLDS_QUERIES)
                wgmma<T>(scores, held_queries[step], moved(keys, offset), step > 0);
            else
                wgmma<T>(scores, moved(own, offset), moved(keys, offset), step > 0);
        }
        commit_wgmmas();
    }

    __device__ __forceinline__ void start_values(float (&outputs)[N][4], const uint4 (&weights)[KEYS / 16],
                                                 Cursor at) {
        uint64_t values = describe(shared_address(shared.blocks[1][at.slot]) + first_column / 64 * ATOM_BYTES,
                                   ROWS_APART<D>);
        shared.filled[1][at.slot].await(at.phase);
        pin(outputs);
        begin_wgmmas();
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++)
            wgmma<T, true>(outputs, weights[step], moved(values, step * 2 * ROWS_APART<D>), true);
        commit_wgmmas();
    }

    __device__ __forceinline__ static void round_weights(uint4 (&weights)[KEYS / 16],
                                                         const float (&scores)[KEYS / 8][4]) {
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++) {
            pin(weights[step] = weights_operand<T>(scores, step));
        }
    }

    /* The last segment leaves the result in `outputs`. */
    template <bool IS_LAST>
    __device__ __forceinline__ void fold(float4 *earlier, const Weights (&ended)[2], float (&outputs)[N][4]) {
        constexpr int APART = FOLDS_IN_SHARED<D> ? CONSUMERS : 1, AT_ONCE = 8;
        const TileFold with(folded, ended);
#pragma unroll
        for (int first = 0; first < N; first += AT_ONCE) {
            float4 sums[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                sums[i] = has_folded ? earlier[(first + i) * APART] : float4{};
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                sums[i] = with(sums[i], as_four(outputs[first + i]));
                if (IS_LAST)
                    set_four(outputs[first + i], sums[i]);
                else
                    earlier[(first + i) * APART] = sums[i];
            }
        }
        has_folded = true;
    }
};

template <typename T, typename C, int D>
__global__ void __launch_bounds__(SPECIALISED_THREADS, 1)
    attend_prefill(const __grid_constant__ CUtensorMap cache, const __grid_constant__ Attend attend,
                   const Step *step, SplitScratch scratch) {
    constexpr bool WIDENS = std::is_same_v<C, Fp8>;
    let_next_start();
    const Queries<T> queries = {attend, step};
    if (queries.count == 0)
        return leave_without_work();
    auto &shared = shared_as<Shared<D>>();
    if (threadIdx.x == 0) {
        for (int kind = 0; kind < 2; kind++) {
            init_barriers(shared.filled[kind], WIDENS ? WARPGROUP / WARP : 1);
            init_barriers(shared.emptied[kind], CONSUMERS / WARP);
        }
        publish_barriers();
    }
    __syncthreads();
    const Part part(queries.work, queries.span(), key_block(D));
    if (int warp = warp_index(); warp < CONSUMERS / WARP) {
        take_registers();
        Consumer<T, D>(queries, shared).run(part, scratch);
    } else {
        give_up_registers();
        const int32_t *pages = step->pages + queries.first_page;
        if constexpr (WIDENS)
            feed_fp8<T>(attend.attention, pages, queries.span(), part.walk, shared);
        else if (warp == CONSUMERS / WARP)
            feed(cache, pages, queries.span(), part.walk, shared);
    }
}

/* Calls `body` with the kernel and the size of its shared memory. */
template <typename Body>
cudaError_t with_kernel(DataType type, bool has_fp8_cache, int head_size, Body body) {
    return with_cache(type, has_fp8_cache, head_size, [&](auto element, auto cached, auto size) {
        if constexpr (constexpr int D = decltype(size)::value; D >= 128)
            return body(attend_prefill<decltype(element), decltype(cached), D>, sizeof(Shared<D>));
        else
            return cudaErrorNotSupported;
    });
}

} // namespace

cudaError_t prepare_attend_prefill_wgmma(DataType type, bool has_fp8_cache, int head_size) {
    return with_kernel(type, has_fp8_cache, head_size,
                       [](auto kernel, size_t bytes) { return prepare_specialised(kernel, bytes); });
}

cudaError_t launch_attend_prefill_wgmma(Launch launch, Attend attend) {
    const Attention &attention = attend.attention;
    size_t row_bytes = elements_size(attend.out.type, attention.head_size);
    CUtensorMap cache = {}; /* a box is one head's keys or values in one page, as atoms */
    if (!attention.has_fp8_cache &&
        !map_tensor(launch.hardware, &cache, attention.cache,
                    {{128, 1, 128},
                     {8, row_bytes, 8},
                     {row_bytes / 128, 128, (int)row_bytes / 128},
                     {(size_t)attention.kv_heads * 2 * PAGE_TOKENS / 8, 8 * row_bytes, PAGE_TOKENS / 8},
                     {INT32_MAX / PAGE_TOKENS, attention.page_stride, 1}},
                    true))
        return cudaErrorInvalidValue;
    return with_kernel(
        attend.out.type, attention.has_fp8_cache, attention.head_size, [&](auto kernel, size_t bytes) {
            return enqueue(launch, {dim3(attention.kv_heads, attend.work_count), SPECIALISED_THREADS, bytes},
                           kernel, cache, attend, launch.step, launch.scratch);
        });
}
