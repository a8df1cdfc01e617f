/* Attention on mma.sync: decode on every GPU, and prefill where there is no wgmma kernel. */
#include <algorithm>

#include "warps.cuh"

namespace {

template <typename T, typename C, int D> using PrefillWarps = Warps<T, C, D, prefill_queries(D, false)>;
template <typename T, typename C, int D> using DecodeWarps = Warps<T, C, D, DECODE_QUERIES>;

/* Takes the block's queries through its part. Returns their result where that is the whole context. */
template <typename Own, typename Store>
__device__ __forceinline__ Folded<Own::N> walk_part(Own &warps, const Part &part, int fresh, Store store) {
    Folded<Own::N> folded;
    warps.run(fresh, [&](int position, const auto &weights, const auto &outputs) {
        if (part.is_first())
            folded.add(weights, [&](int n) { return as_four(outputs[n]); });
        else
            store(part.partial_of(position), weights, outputs);
    });
    if (part.is_first() && !part.is_whole())
        store(0, folded.weights, folded.outputs);
    return folded;
}

template <typename T, typename C, int D>
__global__ void __launch_bounds__(PREFILL_THREADS)
    attend_prefill(const __grid_constant__ Attend attend, const Step *step, SplitScratch scratch) {
    using Own = PrefillWarps<T, C, D>;
    static_assert(Own::THREADS == PREFILL_THREADS);
    let_next_start();
    const Queries<T> queries = {attend, step};
    if (queries.count == 0)
        return leave_without_work();
    const Part part(queries.work, queries.span(), Own::KEYS);
    const PrefillPartials<Own::N> partials(part, scratch);
    Own warps(queries, part.walk, queries.span());
    wait_for_previous();
    warps.start_fetching();
    warps.load_queries();
    auto folded = walk_part(warps, part, -1, [&](int index, const auto &weights, const auto &outputs) {
        partials.store(index, weights, outputs);
    });
    if (part.is_whole() || partials.merge(folded))
        queries.store(warps.first_query, warps.first_column, folded.weights, folded.outputs);
}

/* ---- Decode */

/* One KV head's: [partials][queries]. */
template <int D> struct DecodePartials {
    static constexpr int FLOATS = partial_floats(D);
    float *first;
    int queries;

    __device__ float *of(int index, int query) const {
        return first + (index * queries + query) * FLOATS;
    }

    template <int N>
    __device__ void store(int index, int column, const Weights (&weights)[2],
                          const float (&outputs)[N][4]) const {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int own = 0; own < 2; own++) {
            if (lane / 4 + 8 * own >= queries)
                break;
            float *partial = of(index, lane / 4 + 8 * own);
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
    __device__ void fold(int end, float *shared, int shared_floats, Take take) const {
        const int each = queries * FLOATS, room = shared_floats / each;
        for (int begin = 0, kept = 0; begin < end; kept = 1) {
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
template <typename T, typename C, int D>
__device__ void turn_row(const Queries<T> &queries, bool stores, DecodeWarps<T, C, D> &warps) {
    constexpr int WARPS = DecodeWarps<T, C, D>::THREADS / WARP, OWN = DECODE_QUERIES / WARPS;
    const Attention &attention = queries.attend.attention;
    const StepToken *token = &queries.step->tokens[queries.first_row];
    int warp = warp_index(), kv_index = token->kv_index[attention.group];
    HeadKind kind = warp == 0 ? HEAD_KEY : HEAD_VALUE;
    const typename Rope<T, D>::Norm norm(attention, HEAD_QUERY), kv_norm(attention, kind);
    const Rope<T, D> rope(attention, token);
    const T *first = queries.source(0);
    const T *own = head_in<T>(queries.attend.qkv, attention, queries.first_row, kind, blockIdx.x);
    wait_for_previous();

    typename Rope<T, D>::Head heads[OWN] = {}, fresh = rope.load(attention, own);
#pragma unroll
    for (int i = 0; i < OWN; i++)
        if (warp + i * WARPS < queries.count)
            heads[i] = rope.load(attention, first + (warp + i * WARPS) * D);
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        if (warp + i * WARPS >= queries.count)
            break;
        rope.turn(heads[i], HEAD_QUERY, norm).store(warps.shared.queries[warp + i * WARPS]);
    }
    if (stores && warp < 2) {
        const auto turned = rope.turn(fresh, kind, kv_norm);
        turned.store(warps.shared.fresh[warp]);
        turned.store(cache_entry<C>(attention, kv_index, kind, blockIdx.x));
    }
}

template <typename T, typename C, int D>
__global__ void __launch_bounds__(DecodeWarps<T, C, D>::THREADS, D > 256 ? 2 : 3)
    attend_decode(const __grid_constant__ Attend attend, const Step *step, SplitScratch scratch) {
    using Own = DecodeWarps<T, C, D>;
    static_assert(2 * DECODE_QUERIES * partial_floats(D) * sizeof(float) <= sizeof(typename Own::Shared));
    let_next_start();
    const Queries<T> queries = {attend, step};
    if (queries.count == 0)
        return leave_without_work();
    const Span seen = queries.span();
    const Part part(queries.work, seen, Own::KEYS);
    const DecodePartials<D> partials = {part.partials(scratch), queries.count};

    Own warps(queries, part.walk, {seen.begin, seen.end - attend.stores});
    if (!attend.stores)
        wait_for_previous();
    warps.start_fetching();
    if (attend.stores)
        turn_row(queries, part.walk.begin < seen.end && part.walk.end == seen.end, warps);
    else
        warps.load_queries();
    auto folded = walk_part(warps, part, attend.stores ? seen.end - 1 : -1,
                            [&](int index, const auto &weights, const auto &outputs) {
                                partials.store(index, warps.first_column, weights, outputs);
                            });
    if (part.is_whole())
        return queries.store(0, warps.first_column, folded.weights, folded.outputs);
    if (!part.is_last_to_finish(Own::THREADS, scratch))
        return;
    auto store = [&](int query, int column, Weights weights, float4 sums) {
        queries.template store<2>(query, column, 2, weights, [&](int i) {
            return i ? float2{sums.z, sums.w} : float2{sums.x, sums.y};
        });
    };
    partials.template fold<Own::THREADS>(part.partial_count, reinterpret_cast<float *>(&warps.shared),
                                         sizeof warps.shared / sizeof(float), store);
}

/* Two blocks of so many bytes keep memory busy. Where a multiprocessor could take a third, some would, and
 * end late. */
template <typename T, typename C, int D> constexpr size_t decode_shared_bytes() {
    using Shared = typename DecodeWarps<T, C, D>::Shared;
    return sizeof(Shared::tiles) < 64 << 10 ? sizeof(Shared) : std::max<size_t>(sizeof(Shared), 77 << 10);
}

/* Calls `body` with the kernel, its threads and the size of its shared memory. */
template <typename Body>
cudaError_t with_kernel(bool decodes, DataType type, bool has_fp8_cache, int head_size, Body body) {
    return with_cache(type, has_fp8_cache, head_size, [&](auto element, auto cached, auto size) {
        using T = decltype(element);
        using C = decltype(cached);
        constexpr int D = decltype(size)::value;
        using Own = DecodeWarps<T, C, D>;
        if (decodes)
            return body(attend_decode<T, C, D>, Own::THREADS, decode_shared_bytes<T, C, D>());
        if constexpr (D <= MMA_PREFILL_MAX_HEAD_SIZE)
            return body(attend_prefill<T, C, D>, PREFILL_THREADS,
                        sizeof(typename PrefillWarps<T, C, D>::Shared));
        return cudaErrorNotSupported;
    });
}

cudaError_t launch_attend(bool decodes, Launch launch, const Attend &attend) {
    const Attention &attention = attend.attention;
    return with_kernel(decodes, attend.out.type, attention.has_fp8_cache, attention.head_size,
                       [&](auto kernel, int threads, size_t bytes) {
                           return enqueue(launch,
                                          {dim3(attention.kv_heads, attend.work_count), threads, bytes},
                                          kernel, attend, launch.step, launch.scratch);
                       });
}

cudaError_t prepare_attend(bool decodes, DataType type, bool has_fp8_cache, int head_size) {
    return with_kernel(decodes, type, has_fp8_cache, head_size,
                       [](auto kernel, int, size_t bytes) { return allow_shared(kernel, bytes); });
}

} // namespace

cudaError_t prepare_attend_decode(DataType type, bool has_fp8_cache, int head_size) {
    return prepare_attend(true, type, has_fp8_cache, head_size);
}

cudaError_t launch_attend_decode(Launch launch, Attend attend) {
    return launch_attend(true, launch, attend);
}

cudaError_t prepare_attend_prefill_mma(DataType type, bool has_fp8_cache, int head_size) {
    return prepare_attend(false, type, has_fp8_cache, head_size);
}

cudaError_t launch_attend_prefill_mma(Launch launch, Attend attend) {
    return launch_attend(false, launch, attend);
}
