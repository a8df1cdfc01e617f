/* Routing rows to experts, and combining the experts' results. Rows beyond the step choose none. */
#include "device/cuda/kernels/math/add_norm.cuh"
#include "moe.h"

namespace {

constexpr int ROUTE_THREADS = GPU_MAX_EXPERTS, ROUTE_WARPS = ROUTE_THREADS / WARP;
constexpr int COMBINE_THREADS = 128;

/* An integer that orders as the score does, and is never 0. Even NaNs choose experts that exist. */
__device__ unsigned rank_of(float score) {
    unsigned bits = __float_as_uint(score == 0 ? 0.0f : score);
    return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

/* Takes the best of the warp's remaining experts out of `ranks`. */
template <int OWN> __device__ int take_best(unsigned (&ranks)[OWN]) {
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

/* By a warp, whose lanes have OWN scores each. Lane i gets the row's i-th choice, without its place. */
template <int OWN> __device__ Choice choose(const float *scores, const Experts &experts) {
    int lane = threadIdx.x % WARP;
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
    bool is_held = (unsigned)(expert - experts.first) < (unsigned)(experts.count - experts.elsewhere);
    return {is_held ? expert - experts.first : ELSEWHERE, ELSEWHERE,
            experts.scales ? weight * experts.scales[expert] : weight};
}

/* Thread e gives expert e's count. Writes the groups, and returns the expert's first place. */
__device__ int lay_out_groups(int count, const Routes &routes) {
    __shared__ long long warp_totals[ROUTE_WARPS];
    int groups = blocks_for(count, routes.group_rows), lane = threadIdx.x % WARP;
    long long own = (long long)groups << 32 | count, through = warp_running_sum(own);
    if (lane == WARP - 1)
        warp_totals[threadIdx.x / WARP] = through;
    __syncthreads();
    long long before = through - own, all = 0;
#pragma unroll
    for (unsigned warp = 0; warp < ROUTE_WARPS; warp++) {
        before += warp < threadIdx.x / WARP ? warp_totals[warp] : 0;
        all += warp_totals[warp];
    }
    int first_place = (int)before, first_group = (int)(before >> 32);
    for (int i = 0; i < groups; i++)
        routes.groups[first_group + i] = {(int)threadIdx.x, first_place + i * routes.group_rows,
                                          min(count - i * routes.group_rows, routes.group_rows)};
    for (int i = (int)(all >> 32) + threadIdx.x; i < routes.group_count; i += ROUTE_THREADS)
        routes.groups[i] = {};
    return first_place;
}

/* A warp takes a row. A choice's place among its expert's is whichever it gets, since no result depends on
 * that. The last block to finish puts the experts' places one after another. */
template <int OWN>
__global__ void __launch_bounds__(ROUTE_THREADS)
    route(Tensor scores, const __grid_constant__ Experts experts, const __grid_constant__ Routes routes,
          const Step *step, SplitScratch scratch) {
    __shared__ int counts[GPU_MAX_EXPERTS], first_places[GPU_MAX_EXPERTS];
    let_next_start();
    int rows = min(step->token_count, scores.rows), row = blockIdx.x * ROUTE_WARPS + warp_index();
    int lane = threadIdx.x % WARP;
    bool is_alone = gridDim.x == 1, has_choice = row < rows && lane < experts.chosen;
    counts[threadIdx.x] = 0;
    __syncthreads();
    wait_for_previous();

    Choice choice = {};
    if (row < rows)
        choice = choose<OWN>(static_cast<const float *>(scores.data) + (size_t)row * scores.columns, experts);
    bool has_place = has_choice && choice.expert != ELSEWHERE;
    if (has_place && is_alone)
        choice.place = atomicAdd(&counts[choice.expert], 1);
    else if (has_place)
        choice.place = atomicAdd(&routes.counts[choice.expert], 1);
    if (has_choice && !(has_place && is_alone))
        routes.choices[row * experts.chosen + lane] = choice;
    if (is_alone)
        __syncthreads();
    else if (!arrives_last(ROUTE_THREADS, scratch.arrivals, 1, gridDim.x))
        return;
    else if ((int)threadIdx.x < experts.count)
        counts[threadIdx.x] = atomicExch(&routes.counts[threadIdx.x], 0);
    first_places[threadIdx.x] = lay_out_groups(counts[threadIdx.x], routes);
    __syncthreads();

    if (has_place && is_alone) {
        choice.place += first_places[choice.expert];
        routes.choices[row * experts.chosen + lane] = choice;
        routes.sources[choice.place] = row;
    }
    constexpr int LOADS = 8;
    for (int first = threadIdx.x; !is_alone && first < rows * experts.chosen;
         first += LOADS * ROUTE_THREADS) {
        int places[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const Choice &other = routes.choices[min(first + i * ROUTE_THREADS, rows * experts.chosen - 1)];
            int place = __ldcg(&other.place), expert = __ldcg(&other.expert);
            places[i] = expert == ELSEWHERE ? ELSEWHERE : place + first_places[expert];
        }
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            if (int index = first + i * ROUTE_THREADS;
                index < rows * experts.chosen && places[i] != ELSEWHERE) {
                routes.choices[index].place = places[i];
                routes.sources[places[i]] = index / experts.chosen;
            }
        }
    }
}

/* The grid is (rows, packs of a row / COMBINE_THREADS). */
template <typename T>
__global__ void combine(Pack<T> *out, const Pack<T> *results, int packs, Tensor scores,
                        const __grid_constant__ Experts experts, Routes routes, const Step *step) {
    let_next_start();
    int row = blockIdx.x, index = blockIdx.y * COMBINE_THREADS + threadIdx.x;
    bool has_work = row < step->token_count && index < packs;
    if (!has_work)
        return wait_for_previous();
    /* The experts' GEMMs let this start only once the routes were made. */
    constexpr int LOADS = 8;
    const Choice *choices = routes.choices + row * experts.chosen;
    Choice some[LOADS];
    auto load = [&](int first) {
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const Choice &choice = choices[min(first + i, experts.chosen - 1)];
            some[i] = {0, __ldcg(&choice.place), __ldcg(&choice.weight)};
        }
    };
    load(0);
    wait_for_previous();

    Pack<float> sums = {};
    auto add_weighted = [&](Pack<T> values, float weight) {
        for (int i = 0; i < PACK; i++)
            sums.at[i] = fmaf(float(values.at[i]), weight, sums.at[i]);
    };
    for (int first = 0; first < experts.chosen; first += LOADS) {
        if (first > 0)
            load(first);
        Pack<T> terms[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            terms[i] = results[(size_t)max(some[i].place, 0) * packs + index];
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (first + i < experts.chosen && some[i].place != ELSEWHERE)
                add_weighted(terms[i], some[i].weight);
    }
    Pack<T> &target = out[(size_t)row * packs + index];
    if (experts.has_shared)
        add_weighted(target, sigmoid(static_cast<const float *>(
                                 scores.data)[(size_t)row * scores.columns + experts.count]));
    target = rounded<T>(sums);
}

} // namespace

cudaError_t launch_route(Launch launch, Tensor scores, Experts experts, Routes routes) {
    return enqueue(launch, {dim3(blocks_for(scores.rows, ROUTE_WARPS)), ROUTE_THREADS},
                   experts.count <= 4 * WARP ? route<4> : route<GPU_MAX_EXPERTS / WARP>, scores, experts,
                   routes, launch.step, launch.scratch);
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
