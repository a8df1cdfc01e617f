/* A context that several blocks share. The first part folds its segments as it goes, and leaves that as
 * partial 0. The others leave a partial for each of their segments. The block that finishes last folds them
 * all. */
#pragma once

#include "queries.cuh"

/* This block's. It copies what it needs, since a load after the PDL wait would queue behind the next kernel's
 * weights. */
struct Part {
    const int number, count, second_segment;
    const size_t first_float;
    Span walk; /* begins a block of keys; it may be empty where the host knew only a bound of the length */
    int partial_count;

    __device__ Part(const AttentionWork *work, Span seen, int block_keys)
        : number(work->part), count(work->part_count), second_segment(work->second_segment),
          first_float(work->first_float + (size_t)blockIdx.x * work->head_floats),
          walk{max(work->first_key, seen.begin / block_keys * block_keys), min(work->end_key, seen.end)},
          partial_count(max(partial_of(seen.end - 1) + 1, 1)) {
    }

    __device__ bool is_first() const {
        return number == 0;
    }

    __device__ bool is_whole() const {
        return count == 1;
    }

    /* Of the segment at a position in a later part. */
    __device__ int partial_of(int position) const {
        return segment_at(position).index - second_segment + 1;
    }

    /* This KV head's. */
    __device__ float *partials(SplitScratch scratch) const {
        return scratch.partials + first_float;
    }

    __device__ bool is_last_to_finish(int threads, SplitScratch scratch) const {
        unsigned *arrivals = scratch.arrivals + (blockIdx.y - number) * gridDim.x + blockIdx.x;
        return arrives_last(threads, arrivals, 1, count);
    }
};

/* The prefill kernels' partials: each thread stores and loads its own registers. */
template <int N> class PrefillPartials {
  public:
    static constexpr int FLOATS = prefill_partial_floats(8 * N);
    static_assert((N + 1) * PREFILL_THREADS * 4 == FLOATS);

    __device__ PrefillPartials(const Part &own, SplitScratch split) : part(own), scratch(split) {
    }

    __device__ __forceinline__ void store(int index, const Weights (&weights)[2],
                                          const float (&outputs)[N][4]) const {
        float4 *own = at(index);
#pragma unroll
        for (int n = 0; n < N; n++)
            own[n * PREFILL_THREADS] = as_four(outputs[n]);
        own[N * PREFILL_THREADS] = {weights[0].largest, weights[0].total, weights[1].largest,
                                    weights[1].total};
    }

    /* Once this block's are stored. True in the block that has the result. */
    __device__ __forceinline__ bool merge(Folded<N> &folded) const {
        if (!part.is_last_to_finish(PREFILL_THREADS, scratch))
            return false;
        folded = {};
#pragma unroll 1
        for (int index = 0; index < part.partial_count; index++) {
            const float4 *own = at(index), both = __ldcg(own + N * PREFILL_THREADS);
            folded.add({{both.x, both.y}, {both.z, both.w}},
                       [&](int n) { return __ldcg(own + n * PREFILL_THREADS); });
        }
        return true;
    }

  private:
    const Part &part;
    const SplitScratch scratch;

    __device__ float4 *at(int index) const {
        return reinterpret_cast<float4 *>(part.partials(scratch) + index * FLOATS) + threadIdx.x;
    }
};
