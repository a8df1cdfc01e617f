/* What comes before and after the experts' products: choosing them, and summing their results. Rows beyond
 * the step choose none. */
#include "pieces.cuh"

namespace {

constexpr int ROUTE_WARPS = 4;
constexpr int OWN = MAX_EXPERTS / WARP; /* scores in a lane */
constexpr int COMBINE_THREADS = 128;

/* An integer that orders as the score does, and is never 0. Even NaNs choose experts that exist. */
__device__ unsigned rank_of(float score) {
    unsigned bits = __float_as_uint(score == 0 ? 0.0f : score);
    return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

/* Takes the best of the warp's remaining experts out of `ranks`. */
__device__ int take_best(unsigned (&ranks)[OWN]) {
    unsigned lane = threadIdx.x % WARP, best = 0, expert = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        if (ranks[i] > best) {
            best = ranks[i];
            expert = i * WARP + lane;
        }
    }
    expert = __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? expert : UINT32_MAX);
#pragma unroll
    for (int i = 0; i < OWN; i++)
        ranks[i] = i * WARP + lane == expert ? 0 : ranks[i];
    return expert;
}

/* A warp takes a row, and lane i ends with its i-th choice. */
__global__ void route(Tensor all_scores, const __grid_constant__ Experts experts, Routes routes,
                      const Step *step) {
    let_next_start();
    int row = blockIdx.x * ROUTE_WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    bool has_work = row < min(step->token_count, all_scores.rows);
    wait_for_previous();
    if (!has_work)
        return;
    const float *scores = static_cast<const float *>(all_scores.data) + (size_t)row * all_scores.columns;
    float own[OWN];
    unsigned ranks[OWN];
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        bool exists = i * WARP + lane < experts.count;
        own[i] = exists ? scores[i * WARP + lane] : -INFINITY;
        ranks[i] = exists ? rank_of(own[i]) : 0;
    }
    int expert = 0;
    for (int i = 0; i < experts.chosen; i++)
        if (int best = take_best(ranks); i == lane)
            expert = best;

    float score = scores[expert], top = __shfl_sync(ALL_LANES, score, 0), all = 0;
    float weight = lane < experts.chosen ? __expf(score - top) : 0;
    for (float other : own)
        all += __expf(other - top);
    weight /= warp_sum(experts.renormalizes ? weight : all);
    if (lane >= experts.chosen)
        return;
    int choice = row * experts.chosen + lane;
    routes.choices[choice] = {expert, weight};
    routes.lists[expert * routes.list_capacity + atomicAdd(&routes.counts[expert], 1)] = choice;
}

/* The grid is (rows, packs of a row / COMBINE_THREADS). */
template <typename T>
__global__ void combine(Pack<T> *out, const Pack<T> *results, int packs, Tensor scores,
                        const __grid_constant__ Experts experts, Routes routes, const Step *step) {
    let_next_start();
    int row = blockIdx.x, index = blockIdx.y * COMBINE_THREADS + threadIdx.x;
    bool has_work = row < step->token_count && index < packs;
    wait_for_previous();
    for (int expert = index; row == 0 && expert < experts.count; expert += gridDim.y * COMBINE_THREADS)
        routes.counts[expert] = 0;
    if (!has_work)
        return;

    Pack<float> sums = {};
    auto add_weighted = [&](Pack<T> values, float weight) {
        for (int i = 0; i < PACK; i++)
            sums.at[i] += float(values.at[i]) * weight;
    };
#pragma unroll 8
    for (int choice = row * experts.chosen; choice < (row + 1) * experts.chosen; choice++)
        add_weighted(results[(size_t)choice * packs + index], routes.choices[choice].weight);
    Pack<T> &target = out[(size_t)row * packs + index];
    if (experts.has_shared)
        add_weighted(target, sigmoid(static_cast<const float *>(
                                 scores.data)[(size_t)row * scores.columns + experts.count]));
    Pack<T> rounded;
    for (int i = 0; i < PACK; i++)
        rounded.at[i] = T(sums.at[i]);
    target = rounded;
}

} // namespace

cudaError_t launch_route(Launch launch, Tensor scores, Experts experts, Routes routes) {
    return enqueue(launch, {dim3(blocks_for(scores.rows, ROUTE_WARPS)), ROUTE_WARPS * WARP}, route, scores,
                   experts, routes, launch.step);
}

cudaError_t launch_combine(Launch launch, Tensor out, Tensor results, Tensor scores, Experts experts,
                           Routes routes) {
    int packs = out.columns / PACK;
    return with_type(out.type, [&](auto element) {
        using T = decltype(element);
        return enqueue(launch, {dim3(out.rows, blocks_for(packs, COMBINE_THREADS)), COMBINE_THREADS},
                       combine<T>, (Pack<T> *)out.data, (const Pack<T> *)results.data, packs, scores, experts,
                       routes, launch.step);
    });
}
