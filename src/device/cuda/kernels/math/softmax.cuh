/* Attention's running softmax, and the folding of its segments. A warp has 16 queries, as rows of mma.cuh's
 * c: a lane's query 0 is lane / 4, and its query 1 is 8 later.
 *
 * Keys that a query does not see, and whole segments of them, leave its numbers exactly as they were. */
#pragma once

#include "activation.cuh"
#include "device/cuda/kernels/common/mma.cuh"

/* The positions that a query sees. */
struct Span {
    int begin;
    int end;
};

/* Stands in for minus infinity as a running maximum, so that subtracting it never gives a NaN. */
constexpr float NO_SCORE = -1e30f;

/* Of one query, over some keys. */
struct __align__(8) Weights {
    float largest = NO_SCORE; /* score, scaled, in units of log 2 */
    float total = 0;          /* relative to that, as the weighted values are */
};

/* Over the keys so far of one segment. A block's scores are in tiles of 8 keys, and its weights are summed by
 * quarters, so that four warps can share it. */
template <int D> struct Softmax {
    static constexpr int TILES = key_block(D) / 8, QUARTER = TILES / 4;
    const float scale;  /* of the scores, to units of log 2 */
    Weights weights[2]; /* each lane totals its own */
    float shrink[2] = {1, 1};

    /* Turns a whole block's scores into weights, by the steps below. */
    __device__ __forceinline__ void weigh(float (&scores)[TILES][4], int first_position,
                                          const Span (&spans)[2]) {
        mask(scores, first_position, spans);
#pragma unroll
        for (int query = 0; query < 2; query++) {
            raise(query, top_of(query, scores));
            float sums[4];
#pragma unroll
            for (int quarter = 0; quarter < 4; quarter++)
                sums[quarter] = exponentiate(query, scores + quarter * QUARTER);
            add(query, sums);
        }
    }

    template <int N> __device__ static void mask(float (&scores)[N][4], int first, const Span (&spans)[2]) {
        if (first >= max(spans[0].begin, spans[1].begin) && first + 8 * N <= min(spans[0].end, spans[1].end))
            return;
        first += threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < 4 * N; i++) {
            const Span &span = spans[i % 4 / 2];
            if ((unsigned)(first - span.begin + i / 4 * 8 + i % 2) >= (unsigned)(span.end - span.begin))
                scores[i / 4][i % 4] = -INFINITY;
        }
    }

    template <int N> __device__ __forceinline__ static float top_of(int query, const float (&scores)[N][4]) {
        float tops[2] = {-INFINITY, -INFINITY};
#pragma unroll
        for (int i = 0; i < 2 * N; i++)
            tops[i % 2] = fmaxf(tops[i % 2], scores[i / 2][2 * query + i % 2]);
        float top = fmaxf(tops[0], tops[1]);
        top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
        return fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
    }

    /* `top` is the whole block's. */
    __device__ __forceinline__ void raise(int query, float top) {
        float before = weights[query].largest;
        weights[query].largest = fmaxf(top * scale, before);
        shrink[query] = before == NO_SCORE ? 0 : power_of_two(before - weights[query].largest);
    }

    /* Returns the lane's sum over the quarter. */
    __device__ __forceinline__ float exponentiate(int query, float (*quarter)[4]) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 2 * QUARTER; i++) {
            float &score = quarter[i / 2][2 * query + i % 2];
            score = power_of_two(fmaf(score, scale, -weights[query].largest));
            sum = i == 0 ? score : sum + score;
        }
        return sum;
    }

    __device__ __forceinline__ void add(int query, const float (&sums)[4]) {
        weights[query].total =
            fmaf(weights[query].total, shrink[query], (sums[0] + sums[1]) + (sums[2] + sums[3]));
    }

    /* Comes between weigh() and adding that block's values. */
    template <int N> __device__ void rescale(float (&outputs)[N][4]) const {
#pragma unroll
        for (int i = 0; i < 4 * N; i++)
            outputs[i / 4][i % 4] *= shrink[i % 4 / 2];
    }

    /* Ends the segment. The next rescale makes zeroes of its outputs. */
    __device__ void finish(Weights (&whole)[2]) {
#pragma unroll
        for (int query = 0; query < 2; query++) {
            whole[query] = weights[query];
            whole[query].total += __shfl_xor_sync(ALL_LANES, whole[query].total, 1);
            whole[query].total += __shfl_xor_sync(ALL_LANES, whole[query].total, 2);
            weights[query] = {};
        }
    }
};

/* The weights of 16 keys as operand `a`, for the product with their values. */
template <typename T, int TILES>
__device__ uint4 weights_operand(const float (&weights)[TILES][4], int step) {
    const float *near = weights[2 * step], *far = weights[2 * step + 1];
    return {make_pair<T>(near[0], near[1]), make_pair<T>(near[2], near[3]), make_pair<T>(far[0], far[1]),
            make_pair<T>(far[2], far[3])};
}

/* Folds a query's next segment into those before it. */
struct Fold {
    float earlier = 0, next = 0;

    Fold() = default;

    __device__ Fold(Weights &folded, Weights segment) {
        float top = fmaxf(folded.largest, segment.largest);
        earlier = power_of_two(folded.largest - top);
        next = power_of_two(segment.largest - top);
        folded = {top, (*this)(folded.total, segment.total)};
    }

    __device__ float operator()(float folded, float segment) const {
        return fmaf(segment, next, folded * earlier);
    }
};

/* For both of a lane's queries, and so for a tile of its outputs. */
struct TileFold {
    const Fold upper, lower;

    __device__ TileFold(Weights (&folded)[2], const Weights (&segment)[2])
        : upper(folded[0], segment[0]), lower(folded[1], segment[1]) {
    }

    __device__ float4 operator()(float4 folded, float4 segment) const {
        return {upper(folded.x, segment.x), upper(folded.y, segment.y), lower(folded.z, segment.z),
                lower(folded.w, segment.w)};
    }
};

/* A warp's queries over the segments so far. */
template <int N> struct Folded {
    Weights weights[2];
    float outputs[N][4] = {};

    /* tile_of(n) gives the segment's outputs. */
    template <typename TileOf> __device__ __forceinline__ void add(const Weights (&next)[2], TileOf tile_of) {
        const TileFold fold(weights, next);
#pragma unroll
        for (int n = 0; n < N; n++)
            set_four(outputs[n], fold(as_four(outputs[n]), tile_of(n)));
    }
};

/* A score without a value. It joins once, after the last segment. */
__device__ inline void add_sink(Weights &folded, float sink) {
    folded.total += power_of_two(fmaf(sink, (float)M_LOG2E, -folded.largest));
}

/* Two neighbouring elements of the result, once all segments are folded. `gates` are theirs, or NULL. */
template <typename T>
__device__ uint32_t attended_pair(float first, float second, Weights folded, float value_scale,
                                  const T *gates) {
    float scale = __frcp_rn(folded.total) * value_scale;
    float2 pair = {first * scale, second * scale};
    if (gates) {
        float2 gate = split_pair<T>(__ldca(reinterpret_cast<const uint32_t *>(gates)));
        pair = {pair.x * sigmoid(gate.x), pair.y * sigmoid(gate.y)};
    }
    return make_pair<T>(pair.x, pair.y);
}
