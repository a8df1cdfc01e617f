/* The end of each half of a layer: the sum over the ranks joins the residual, which is then normalised. One
 * block takes a row. This is also where a rank counts its collectives for the watchdog. */
#include "device/cuda/kernels/math/quantise.cuh"

namespace {

constexpr int SUM_THREADS = 256;

/* These two do not let the next kernel start early: that one may be a collective. */
__global__ void mark_only(CollectiveCounters counters, CollectiveMark mark) {
    wait_for_previous();
    mark_collective(counters, mark);
}

template <typename T> __global__ void sum_terms(Pack<T> *sum, const Pack<T> *terms, int packs, int ranks) {
    wait_for_previous();
    int pack = blockIdx.x * SUM_THREADS + threadIdx.x;
    if (pack >= packs)
        return;
    Pack<float> total = {};
#pragma unroll 4
    for (int rank = 0; rank < ranks; rank++) {
        uint4 bits = __ldcg(reinterpret_cast<const uint4 *>(terms) + (size_t)rank * packs + pack);
        add(total, reinterpret_cast<Pack<T> &>(bits));
    }
    sum[pack] = rounded<T>(total);
}

/* One more block reports the mark, so that no row waits for that. */
template <typename T, int OWN, bool POST>
__global__ void __launch_bounds__(NORM_THREADS, OWN + POST > 2 ? 1 : 4 - OWN - POST)
    add_and_norm(const __grid_constant__ AddNorm add_norm, Fp8Rows fp8, CollectiveCounters counters,
                 CollectiveMark mark) {
    __shared__ WarpSquares squares;
    let_next_start();
    const RowNorm<T, OWN, POST> norm(add_norm);
    wait_for_previous();
    if ((int)blockIdx.x < add_norm.normed.rows) {
        const auto normed = norm.run(blockIdx.x, true, squares);
        if (fp8.elements)
            quantise_into<T>(fp8, add_norm.normed.columns,
                             [&](auto visit) { norm.each(normed.packs, visit); });
    } else if (threadIdx.x == 0) {
        mark_collective(counters, mark);
    }
}

} // namespace

cudaError_t prepare_add_norm(Tensor row) {
    auto load = [](auto element, auto own, auto post) {
        using T = decltype(element);
        return load_now(sum_terms<T>)
                   ?: load_now(add_and_norm<T, decltype(own)::value, decltype(post)::value>);
    };
    return load_now(mark_only) ?: with_row(row, false, load) ?: with_row(row, true, load);
}

cudaError_t launch_mark(Launch launch, CollectiveCounters counters, CollectiveMark mark) {
    return enqueue(launch, {dim3(1), 1}, mark_only, counters, mark);
}

cudaError_t launch_sum_terms(Launch launch, Tensor sum, Tensor terms) {
    int packs = sum.columns / PACK;
    return with_type(sum.type, [&](auto element) {
        using T = decltype(element);
        return enqueue(launch, {dim3(blocks_for(packs, SUM_THREADS)), SUM_THREADS}, sum_terms<T>,
                       (Pack<T> *)sum.data, (const Pack<T> *)terms.data, packs, terms.rows);
    });
}

cudaError_t launch_add_norm(Launch launch, AddNorm add_norm, Fp8Rows fp8, CollectiveCounters counters,
                            CollectiveMark mark) {
    return with_row(add_norm.normed, has_post_steps(&add_norm), [&](auto element, auto own, auto post) {
        return enqueue(launch, {dim3(add_norm.normed.rows + 1), NORM_THREADS},
                       add_and_norm<decltype(element), decltype(own)::value, decltype(post)::value>, add_norm,
                       fp8, counters, mark);
    });
}
