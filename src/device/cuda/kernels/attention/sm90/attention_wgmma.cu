/* Prefill attention on Hopper, for heads of 128 and 256.
 *
 * A feeder warp has TMA bring the pages. Each of two warpgroups has 64 queries and 128 columns of their
 * results, so with heads of 256 both have the same queries. A warpgroup takes the softmax of one block of
 * keys while wgmma adds the values of the block before. That leaves no registers for the folded segments,
 * which wait in shared memory. */
#include "device/cuda/kernels/attention/queries.cuh"
#include "device/cuda/kernels/common/sm90/wgmma.cuh"

namespace {

constexpr int COLUMNS = 128, N = COLUMNS / 8;
constexpr int SLOTS = 2;

/* Queries, keys and values lie as [8 rows][64 columns] of atoms. */
template <int D> constexpr int ROWS_APART = D / 64 * ATOM_BYTES;

template <int D> struct Shared {
    char queries[prefill_queries(D) / 8 * ROWS_APART<D>];
    char blocks[2][SLOTS][key_block(D) / 8 * ROWS_APART<D>]; /* of keys, and of values */
    float4 folded[N][CONSUMERS];
    Barrier filled[2][SLOTS], emptied[2][SLOTS];
};

/* Lane i fetches a block's i-th page. Pages that no query sees arrive as zeroes. */
template <int D>
__device__ void feed(const CUtensorMap &map, const int32_t *pages, Span seen, Shared<D> &shared) {
    constexpr int KEYS = key_block(D), PAGES = KEYS / PAGE_TOKENS;
    int lane = threadIdx.x % WARP;
    auto page_for = [&](int first) {
        int position = first + lane % PAGES * PAGE_TOKENS;
        return position + PAGE_TOKENS > seen.begin && position < seen.end ? pages[position / PAGE_TOKENS]
                                                                          : -1;
    };
    int first = seen.begin / KEYS * KEYS, next_page = page_for(first);
    wait_for_previous();
    for (Cursor at; first < seen.end; first += KEYS, at.advance(SLOTS)) {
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

template <typename T, int D> class Consumer {
  public:
    __device__ Consumer(const Queries<T> &own, Shared<D> &memory) : queries(own), shared(memory) {
    }

    __device__ __forceinline__ void run() {
        const Span seen = queries.span();
        const int own = first_query + threadIdx.x % WARP / 4;
        const Span spans[2] = {queries.span_of(own), queries.span_of(own + 8)};
        load_queries();

        Softmax<D> softmax;
        float scores[KEYS / 8][4] = {}, outputs[N][4] = {};
        uint4 weights[KEYS / 16];
        Weights ended[2];
        int first = seen.begin / KEYS * KEYS, segment_end = segment_at(first).end;
        Cursor at;
        start_scores(scores, at);
        await_wgmmas<0>();
        pin(scores);
        shared.emptied[0][at.slot].arrive_as_warp();
        softmax.weigh(scores, first, spans);
        round_weights(weights, scores);
#pragma unroll 1
        for (first += KEYS; first < seen.end; first += KEYS) {
            Cursor before = at;
            at.advance(SLOTS);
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
                fold<false>(ended, outputs);
                segment_end = segment_at(first).end;
            }
            softmax.rescale(outputs);
            round_weights(weights, scores);
        }
        start_values(outputs, weights, at);
        softmax.finish(ended);
        await_wgmmas<0>();
        pin(outputs);
        fold<true>(ended, outputs);
        queries.store(first_query, first_column, folded, outputs);
    }

  private:
    static constexpr int KEYS = key_block(D);
    const Queries<T> &queries;
    Shared<D> &shared;
    const int first_query = (D > COLUMNS ? warp_index() % 4 : warp_index()) * 16;
    const int first_column = D > COLUMNS ? warp_index() / 4 * COLUMNS : 0;
    Weights folded[2];

    __device__ void load_queries() {
        constexpr int PACKS = D / PACK, THREADS_EACH = CONSUMERS / prefill_queries(D);
        int query = threadIdx.x / THREADS_EACH;
        const uint4 *source = reinterpret_cast<const uint4 *>(queries.source(query));
        uint32_t target = shared_address(shared.queries) + query / 8 * ROWS_APART<D>;
#pragma unroll
        for (int n = 0; n < N; n++)
            shared.folded[n][threadIdx.x] = {};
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
    }

    __device__ __forceinline__ void start_scores(float (&scores)[KEYS / 8][4], Cursor at) {
        uint64_t own =
            describe(shared_address(shared.queries) + first_query / 64 * 8 * ROWS_APART<D>, ROWS_APART<D>);
        uint64_t keys = describe(shared_address(shared.blocks[0][at.slot]), ROWS_APART<D>);
        shared.filled[0][at.slot].await(at.phase);
        begin_wgmmas();
#pragma unroll
        for (int step = 0; step < D / 16; step++) {
            int offset = (step / 4 * ATOM_BYTES + step % 4 * 16 * sizeof(T)) / 16;
            wgmma<T>(scores, own + offset, keys + offset, step > 0);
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
            wgmma<T, true>(outputs, weights[step], values + step * 2 * ROWS_APART<D> / 16, true);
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
    __device__ __forceinline__ void fold(const Weights (&ended)[2], float (&outputs)[N][4]) {
        const Fold upper(folded[0], ended[0]), lower(folded[1], ended[1]);
#pragma unroll
        for (int n = 0; n < N; n++) {
            float4 sums = shared.folded[n][threadIdx.x];
            sums = {upper(sums.x, outputs[n][0]), upper(sums.y, outputs[n][1]), lower(sums.z, outputs[n][2]),
                    lower(sums.w, outputs[n][3])};
            (IS_LAST ? reinterpret_cast<float4 &>(outputs[n]) : shared.folded[n][threadIdx.x]) = sums;
        }
    }
};

template <typename T, int D>
__global__ void __launch_bounds__(SPECIALISED_THREADS, 1)
    attend_prefill(const __grid_constant__ CUtensorMap cache, const __grid_constant__ Attend attend,
                   const Step *step) {
    let_next_start();
    const Queries<T> queries = {attend};
    if (queries.count == 0)
        return leave_without_work();
    auto &shared = shared_as<Shared<D>>();
    if (threadIdx.x < 2 * SLOTS) {
        shared.filled[threadIdx.x / SLOTS][threadIdx.x % SLOTS].init(1);
        shared.emptied[threadIdx.x / SLOTS][threadIdx.x % SLOTS].init(CONSUMERS / WARP);
        publish_barriers();
    }
    __syncthreads();
    if (int warp = warp_index(); warp < CONSUMERS / WARP) {
        take_registers();
        Consumer<T, D>(queries, shared).run();
    } else {
        give_up_registers();
        if (warp == CONSUMERS / WARP)
            feed(cache, step->pages + queries.first_page, queries.span(), shared);
    }
}

/* Calls `body` with the kernel and the size of its shared memory. */
template <typename Body> cudaError_t with_kernel(DataType type, int head_size, Body body) {
    return with_heads(type, head_size, [&](auto element, auto size) {
        if constexpr (constexpr int D = decltype(size)::value; D % COLUMNS == 0)
            return body(attend_prefill<decltype(element), D>, sizeof(Shared<D>));
        else
            return cudaErrorNotSupported;
    });
}

} // namespace

cudaError_t prepare_attention_wgmma(DataType type, int head_size) {
    return with_kernel(type, head_size,
                       [](auto kernel, size_t bytes) { return prepare_specialised(kernel, bytes); });
}

cudaError_t launch_attend_prefill_wgmma(Launch launch, Attend attend) {
    const Attention &attention = attend.attention;
    size_t row_bytes = elements_size(attend.out.type, attention.head_size);
    CUtensorMap cache; /* a box is one head's keys or values in one page, as atoms */
    if (!map_tensor(launch.hardware, &cache, attention.cache,
                    {{128, 1, 128},
                     {8, row_bytes, 8},
                     {row_bytes / 128, 128, (int)row_bytes / 128},
                     {(size_t)attention.kv_heads * 2 * PAGE_TOKENS / 8, 8 * row_bytes, PAGE_TOKENS / 8},
                     {INT32_MAX / PAGE_TOKENS, attention.page_stride, 1}},
                    true))
        return cudaErrorInvalidValue;
    return with_kernel(attend.out.type, attention.head_size, [&](auto kernel, size_t bytes) {
        return enqueue(launch, {dim3(attention.kv_heads, attend.work_count), SPECIALISED_THREADS, bytes},
                       kernel, cache, attend, launch.step);
    });
}
