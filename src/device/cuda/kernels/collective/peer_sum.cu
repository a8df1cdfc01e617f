/* The sum over the ranks through peer memory, fused with the residual and its norm. A block takes a row at a
 * time.
 *
 * In one shot, each rank sends its row to all, and all add the same terms in the same order. In two, each
 * adds a slice of the columns and sends that to all: one more wait, for 2 / ranks of the traffic. The bits
 * are equal. */
#include "channel.cuh"
#include "device/cuda/kernels/math/add_norm.cuh"

namespace {

template <typename T, int OWN, bool POST, bool TWO_SHOTS>
__global__ void __launch_bounds__(NORM_THREADS)
    sum_and_norm(const __grid_constant__ AddNorm add_norm, CollectiveCounters counters,
                 const __grid_constant__ Peers peers) {
    __shared__ float squares[NORM_THREADS / WARP];
    /* The next GEMM fetches its weights meanwhile, unless its blocks could crowd out the rank that is
     * awaited. */
    if (!peers.shares_card)
        let_next_start();
    RowNorm<T, OWN, POST> norm(add_norm);
    wait_for_previous();
    Channel channel(peers, blockIdx.x);
    const int slice = blocks_for(norm.packs, peers.count);
    auto sum_terms = [&](int pack) {
        return sum_of_ranks(channel.from<Pack<T>>(0) + pack, peers.slot_packs, peers.count);
    };
    auto send_to_all = [&](int pack, Pack<T> value) {
        for (int peer = 0; peer < peers.count; peer++)
            channel.to<Pack<T>>(peer)[pack] = value;
    };

    unsigned long long number = 0; /* of the collective, in the one thread that reports it */
    for (int row = blockIdx.x; row < add_norm.normed.rows; row += gridDim.x) {
        for (int pack = threadIdx.x; pack < norm.packs; pack += NORM_THREADS) {
            if (TWO_SHOTS)
                channel.to<Pack<T>>(pack / slice)[pack] = norm.partial(row, pack);
            else
                send_to_all(pack, norm.partial(row, pack));
        }
        channel.end_turn([&] {
            if (row == 0)
                number = mark_collective(counters, MARK_ENTER);
        });
        if (TWO_SHOTS) {
            int end = min((peers.rank + 1) * slice, norm.packs);
            for (int pack = peers.rank * slice + threadIdx.x; pack < end; pack += NORM_THREADS)
                send_to_all(pack, sum_terms(pack));
            channel.end_turn();
        }
        /* Before the norm, since a write to the host delays the kernel's end. */
        if (number > 0 && row + (int)gridDim.x >= add_norm.normed.rows)
            report_count(counters.left, number);
        norm.run(
            row, true, squares,
            [&](int pack) {
                return TWO_SHOTS ? load_past_l1(channel.from<Pack<T>>(pack / slice) + pack) : sum_terms(pack);
            },
            [](int, Pack<T>) {});
    }
}

} // namespace

cudaError_t prepare_peer_sum(Tensor row) {
    return with_any_row(row, [&](auto element, auto own, auto post) {
        using T = decltype(element);
        return load_now(sum_and_norm<T, decltype(own)::value, decltype(post)::value, false>)
                   ?: load_now(sum_and_norm<T, decltype(own)::value, decltype(post)::value, true>);
    });
}

cudaError_t launch_peer_sum(Launch launch, AddNorm add_norm, CollectiveCounters counters, Peers peers) {
    int rows = add_norm.normed.rows;
    bool two_shots = peers.count > 2 && rows * peers.count > ONE_SHOT_MOST_TERMS;
    return with_row(add_norm.normed, has_post_steps(&add_norm), [&](auto element, auto own, auto post) {
        using T = decltype(element);
        constexpr int OWN = decltype(own)::value;
        return enqueue(launch, {dim3(min(rows, peers.channels)), NORM_THREADS},
                       two_shots ? sum_and_norm<T, OWN, decltype(post)::value, true>
                                 : sum_and_norm<T, OWN, decltype(post)::value, false>,
                       add_norm, counters, peers);
    });
}
