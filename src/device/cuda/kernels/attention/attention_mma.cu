/* Attention on mma.sync: decode on every GPU, and prefill where there is no wgmma kernel. */
#include "warps.cuh"

namespace {

template <typename T, int D> using PrefillWarps = Warps<T, D, prefill_queries(D)>;
template <typename T, int D> using DecodeWarps = Warps<T, D, DECODE_QUERIES>;

template <typename T, int D>
__global__ void __launch_bounds__(PrefillWarps<T, D>::THREADS)
    attend_prefill(const __grid_constant__ Attend attend, const Step *step) {
    using Own = PrefillWarps<T, D>;
    let_next_start();
    const Queries<T> queries = {attend};
    if (queries.count == 0)
        return leave_without_work();
    Span seen = queries.span();
    Own warps(queries, step, {seen.begin / Own::KEYS * Own::KEYS, seen.end}, seen);
    wait_for_previous();
    warps.start_fetching();
    warps.load_queries();
    Folded<Own::N> folded;
    warps.run(-1, [&](Segment, const auto &weights, const auto &outputs) { folded.add(weights, outputs); });
    queries.store(warps.first_query, warps.first_column, folded.weights, folded.outputs);
}

/* ---- Decode. The first part of a context folds its segments as it goes, and the others leave each of theirs
 * in the scratch. The block that finishes last folds the rest. */

/* A context is cut into parts of about one size, between segments. Some may be empty. */
struct Parts {
    int begin, end, count;

    __device__ Segment first_of(int part) const {
        int whole = blocks_for(end - begin, SHORTEST_SEGMENT);
        Segment segment =
            segment_at(part < count ? begin + whole * part / count * SHORTEST_SEGMENT : end - 1);
        return part < count ? segment : Segment{segment.index + 1, end, end};
    }
};

/* One KV head's: [segments][queries]. */
template <int D> struct Partials {
    static constexpr int FLOATS = partial_floats(D);
    float *first;
    int first_segment, queries;

    __device__ float *of(int segment, int query) const {
        return first + ((segment - first_segment) * queries + query) * FLOATS;
    }

    template <int N>
    __device__ void store(int segment, int column, const Weights (&weights)[2],
                          const float (&outputs)[N][4]) const {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int own = 0; own < 2; own++) {
            if (lane / 4 + 8 * own >= queries)
                break;
            float *partial = of(segment, lane / 4 + 8 * own);
            if (column == 0 && lane % 4 == 0)
                reinterpret_cast<Weights &>(partial[D]) = weights[own];
#pragma unroll
            for (int n = 0; n < N; n++)
                reinterpret_cast<float2 &>(partial[column + 8 * n + lane % 4 * 2]) = {
                    outputs[n][2 * own], outputs[n][2 * own + 1]};
        }
    }

    /* Calls take(query, column, weights, sums) for every four columns of the result. As many segments as fit
     * come into shared memory at once, since a trip to L2 takes longer than all the arithmetic. What has been
     * folded so far stays there as the first. */
    template <int THREADS, typename Take>
    __device__ void fold(int begin, int end, float *shared, int shared_floats, Take take) const {
        const int each = queries * FLOATS, room = shared_floats / each;
        for (int kept = 0; begin < end; kept = 1) {
            int count = min(end - begin, room - kept);
            const float *source = of(begin, 0);
#pragma unroll 2
            for (int at = threadIdx.x * 4; at < count * each; at += THREADS * 4)
                copy_async(shared_address(shared + kept * each + at), source + at, true);
            commit_copies();
            begin += count;
            await_copies<0>();
            __syncthreads();
#pragma unroll 1
            for (int round = 0; round < queries * D; round += THREADS * 4) {
                int at = round + threadIdx.x * 4, query = min(at / D, queries - 1), column = at % D;
                float *own = shared + query * FLOATS;
                Weights folded;
                float4 sums = {};
#pragma unroll 2
                for (const float *next = own; next < own + (kept + count) * each; next += each) {
                    Fold with(folded, reinterpret_cast<const Weights &>(next[D]));
                    float4 outputs = reinterpret_cast<const float4 &>(next[column]);
                    sums = {with(sums.x, outputs.x), with(sums.y, outputs.y), with(sums.z, outputs.z),
                            with(sums.w, outputs.w)};
                }
                if (begin == end) {
                    take(at / D, column, folded, sums);
                    continue;
                }
                __syncthreads();
                if (at < queries * D)
                    reinterpret_cast<float4 &>(own[column]) = sums;
                if (at < queries * D && column + 4 == D)
                    reinterpret_cast<Weights &>(own[D]) = folded;
                __syncthreads();
            }
        }
    }
};

/* RoPE for a sequence's one row. The block that sees the row's key and value stores them too. Only they are
 * new in this step, so the rest of the context is on its way before the PDL wait. */
template <typename T, int D>
__device__ void turn_row(const Queries<T> &queries, const Step *step, bool stores, DecodeWarps<T, D> &warps) {
    constexpr int WARPS = DecodeWarps<T, D>::THREADS / WARP, OWN = DECODE_QUERIES / WARPS;
    const Attention &attention = queries.attend.attention;
    int warp = warp_index(), kv_index = step->tokens[queries.first_row].kv_index[attention.group];
    HeadKind kind = warp == 0 ? HEAD_KEY : HEAD_VALUE;
    const Rope<T, D> rope(attention, HEAD_QUERY, queries.first_position);
    const Rope<T, D> kv_rope(attention, kind, queries.first_position);
    const T *first = queries.source(0);
    warps.start_fetching();
    wait_for_previous();

    typename Rope<T, D>::Head heads[OWN] = {};
    auto fresh = kv_rope.load(head_in<T>(queries.attend.qkv, attention, queries.first_row, kind, blockIdx.x));
#pragma unroll
    for (int i = 0; i < OWN; i++)
        if (warp + i * WARPS < queries.count)
            heads[i] = rope.load(first + (warp + i * WARPS) * D);
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        if (warp + i * WARPS >= queries.count)
            break;
        rope.turn(heads[i]);
        heads[i].store(warps.shared.queries[warp + i * WARPS]);
    }
    if (stores && warp < 2) {
        kv_rope.turn(fresh);
        fresh.store(warps.shared.fresh[warp]);
        fresh.store(cache_entry<T>(attention, kv_index, kind, blockIdx.x));
    }
}

template <typename T, int D>
__global__ void __launch_bounds__(DecodeWarps<T, D>::THREADS, 3)
    attend_decode(const __grid_constant__ Attend attend, const Step *step, SplitScratch scratch) {
    using Own = DecodeWarps<T, D>;
    static_assert(2 * DECODE_QUERIES * partial_floats(D) * sizeof(float) <= sizeof(typename Own::Shared));
    let_next_start();
    const Queries<T> queries = {attend};
    const int part = queries.work->part, part_count = queries.work->part_count;
    const size_t first_partial = queries.work->first_partial;
    if (queries.count == 0)
        return leave_without_work();
    const Span seen = queries.span();
    const Parts parts = {seen.begin / Own::KEYS * Own::KEYS, seen.end, part_count};
    const Segment first = parts.first_of(part), next = parts.first_of(part + 1);
    if (first.index == next.index)
        return leave_without_work();

    Own warps(queries, step, {max(first.begin, parts.begin), next.begin},
              {seen.begin, seen.end - attend.stores});
    if (attend.stores) {
        turn_row(queries, step, next.begin == seen.end, warps);
    } else {
        wait_for_previous();
        warps.start_fetching();
        warps.load_queries();
    }
    const int begin = parts.first_of(0).index, end = parts.first_of(part_count).index;
    const Partials<D> partials = {
        scratch.partials +
            (first_partial * gridDim.x + blockIdx.x * (end - begin) * queries.count) * partial_floats(D),
        begin, queries.count};
    const bool is_whole = first.index == begin && next.index == end;
    Folded<Own::N> folded;
    warps.run(attend.stores ? seen.end - 1 : -1,
              [&](Segment segment, const auto &weights, const auto &outputs) {
                  if (part == 0 || is_whole)
                      folded.add(weights, outputs);
                  else
                      partials.store(segment.index, warps.first_column, weights, outputs);
              });
    if (is_whole)
        return queries.store(0, warps.first_column, folded.weights, folded.outputs);
    if (part == 0)
        partials.store(next.index - 1, warps.first_column, folded.weights, folded.outputs);
    unsigned *arrivals = scratch.arrivals + (blockIdx.y - part) * gridDim.x + blockIdx.x;
    if (!arrives_last(Own::THREADS, arrivals, next.index - first.index, end - begin))
        return;

    int from = max(parts.first_of(1).index - 1, begin);
    partials.template fold<Own::THREADS>(from, end, reinterpret_cast<float *>(&warps.shared),
                                         sizeof warps.shared / sizeof(float),
                                         [&](int query, int column, Weights weights, float4 sums) {
                                             queries.template store<2>(query, column, 2, weights, [&](int i) {
                                                 return i ? float2{sums.z, sums.w} : float2{sums.x, sums.y};
                                             });
                                         });
}

} // namespace

cudaError_t prepare_attention_mma(DataType type, int head_size) {
    return with_heads(type, head_size, [](auto element, auto size) {
        using T = decltype(element);
        constexpr int D = decltype(size)::value;
        return allow_shared(attend_prefill<T, D>, sizeof(typename PrefillWarps<T, D>::Shared))
                   ?: allow_shared(attend_decode<T, D>, sizeof(typename DecodeWarps<T, D>::Shared));
    });
}

cudaError_t launch_attend_decode(Launch launch, Attend attend) {
    return with_heads(attend.out.type, attend.attention.head_size, [&](auto element, auto size) {
        using Own = DecodeWarps<decltype(element), decltype(size)::value>;
        Shape shape = {dim3(attend.attention.kv_heads, attend.work_count), Own::THREADS,
                       sizeof(typename Own::Shared)};
        return enqueue(launch, shape, attend_decode<decltype(element), decltype(size)::value>, attend,
                       launch.step, launch.scratch);
    });
}

cudaError_t launch_attend_prefill_mma(Launch launch, Attend attend) {
    return with_heads(attend.out.type, attend.attention.head_size, [&](auto element, auto size) {
        using Own = PrefillWarps<decltype(element), decltype(size)::value>;
        Shape shape = {dim3(attend.attention.kv_heads, attend.work_count), Own::THREADS,
                       sizeof(typename Own::Shared)};
        return enqueue(launch, shape, attend_prefill<decltype(element), decltype(size)::value>, attend,
                       launch.step);
    });
}
