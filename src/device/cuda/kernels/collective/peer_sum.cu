/* The sum over the ranks through peer memory, fused with the residual and its norm.
 *
 * In one shot, each rank sends its row to all, and all add the same terms in the same order. In two, each
 * adds a slice of the columns and sends that to all: one more wait, for 2 / ranks of the traffic. The bits
 * are equal.
 *
 * A block takes a row at a time. But one multiprocessor needs microseconds to move eight ranks' terms, so on
 * Hopper each of a few rows gets a cluster, whose blocks have that block's threads between them. */
#include "device/cuda/kernels/common/tma.cuh"
#include "device/cuda/kernels/math/add_norm.cuh"
#include "sum_slots.cuh"

namespace {

constexpr int CLUSTER_BLOCKS = 8, CLUSTER_THREADS = NORM_THREADS / CLUSTER_BLOCKS;

enum Way {
    ONE_SHOT_BY_CLUSTERS,
    ONE_SHOT,
    TWO_SHOTS
};

template <Way WAY> constexpr int ROW_BLOCKS = WAY == ONE_SHOT_BY_CLUSTERS ? CLUSTER_BLOCKS : 1;

/* Each warp writes its sum into all blocks, over a mark that no sum can be. A barrier would wait for every
 * store to a peer. */
struct ClusterSquares {
    static constexpr float NOT_YET = -1;
    static constexpr int MOST_NORMS = 3;
    WarpSquares *next; /* each norm has its own */

    __device__ explicit ClusterSquares(WarpSquares &first) : next(&first) {
        if (threadIdx.x < MOST_NORMS * NORM_WARPS)
            next[threadIdx.x / NORM_WARPS].of[threadIdx.x % NORM_WARPS] = NOT_YET;
        meet_cluster();
    }

    __device__ const WarpSquares &gather(float own) {
        int warp = (blockIdx.x % CLUSTER_BLOCKS * CLUSTER_THREADS + threadIdx.x) / WARP;
        if (int block = threadIdx.x % WARP; block < CLUSTER_BLOCKS)
            store_in_block(shared_address(&next->of[warp]), block, own);
        while (*(volatile float *)&next->of[threadIdx.x % NORM_WARPS] == NOT_YET)
            continue;
        __syncwarp();
        return *next++;
    }

    __device__ void release() {
    }
};

/* The sums of the ranks' terms at COUNT places. place_of(i) is -1 where there is none. */
template <int COUNT, int RANKS_AT_ONCE, typename T, typename PlaceOf>
__device__ __forceinline__ void add_terms(Pack<T> *sums, const SumSlots &slots, int ranks, PlaceOf place_of) {
    Pack<float> totals[COUNT] = {};
#pragma unroll 1
    for (int first = 0; first < ranks; first += RANKS_AT_ONCE) {
        Pack<T> terms[RANKS_AT_ONCE * COUNT];
        slots.receive(terms, [&](int i) {
            int rank = first + i / COUNT, place = place_of(i % COUNT);
            return int2{rank < ranks && place >= 0 ? rank : -1, place};
        });
#pragma unroll
        for (int i = 0; i < RANKS_AT_ONCE * COUNT; i++)
            if (first + i / COUNT < ranks)
                add(totals[i % COUNT], terms[i]);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        sums[i] = rounded<T>(totals[i]);
}

template <typename T, int OWN, bool POST, Way WAY>
__global__ void __launch_bounds__(NORM_THREADS / ROW_BLOCKS<WAY>)
    sum_and_norm(const __grid_constant__ AddNorm add_norm, CollectiveCounters counters,
                 const __grid_constant__ Peers peers) {
    /* The next GEMM fetches its weights meanwhile, unless its blocks could crowd out the rank that is
     * awaited. */
    if (!peers.shares_card)
        let_next_start();
    constexpr int BLOCKS = ROW_BLOCKS<WAY>;
    const int thread = blockIdx.x % BLOCKS * blockDim.x + threadIdx.x, channels = gridDim.x / BLOCKS;
    std::conditional_t<BLOCKS == 1, WarpSquares &, ClusterSquares> squares(shared_as<WarpSquares>());
    const RowNorm<T, OWN, POST> norm(add_norm, thread);
    const int slice = blocks_for(norm.packs, peers.count);
    wait_for_previous();

    int row = blockIdx.x / BLOCKS;
    SumSlots slots(peers, row);
    const bool reports = row == 0 && thread == NORM_THREADS - 1;
    unsigned long long number = 0; /* of the collective */
    auto send_to_all = [&](int place, const Pack<T> &values) {
        for (int peer = 0; peer < peers.count; peer++)
            slots.send(peer, place, values);
    };
    auto report_entry = [&] {
        if (reports && row == 0)
            number = mark_collective(counters, MARK_ENTER);
    };
    auto one_shot = [&](Pack<T>(&sums)[OWN]) {
        constexpr int AT_ONCE = OWN == 2 ? 2 : 1;
        norm.load_partial(row, sums);
        norm.each(sums, send_to_all);
        report_entry();
#pragma unroll
        for (int first = 0; first < OWN; first += AT_ONCE)
            add_terms<AT_ONCE, BLOCKS == 1 ? 2 : 8>(sums + first, slots, peers.count, [&](int i) {
                return norm.own(first + i) < norm.packs ? norm.own(first + i) : -1;
            });
    };
    /* A slot has a slice of terms, and then a slice of sums. The last pack fills up short slices. */
    auto two_shots = [&](Pack<T>(&sums)[OWN]) {
        for (int pack = thread; pack < slice * peers.count; pack += NORM_THREADS)
            slots.send(pack / slice, pack % slice, norm.partial(row, min(pack, norm.packs - 1)));
        report_entry();
        for (int place = thread; place < slice; place += NORM_THREADS) {
            add_terms<1, 8>(sums, slots, peers.count, [&](int) { return place; });
            if (peers.rank * slice + place < norm.packs)
                send_to_all(slice + place, sums[0]);
        }
        slots.receive(sums, [&](int i) {
            int pack = norm.own(i);
            return int2{pack < norm.packs ? pack / slice : -1, slice + pack % slice};
        });
    };
    for (;; row += channels, slots.next_turn()) {
        if constexpr (WAY == TWO_SHOTS)
            norm.run(row, true, squares, two_shots);
        else
            norm.run(row, true, squares, one_shot);
        if (BLOCKS > 1 || row + channels >= add_norm.normed.rows)
            break;
    }
    if (thread == 0)
        slots.finish();
    if (reports)
        report_count(counters.left, number);
}

/* Calls `body` with the kernel. */
template <typename Body> cudaError_t with_kernel(Tensor row, bool has_post, Way way, Body body) {
    return with_row(row, has_post, [&](auto element, auto own, auto post) {
        using T = decltype(element);
        constexpr int OWN = decltype(own)::value;
        constexpr bool POST = decltype(post)::value;
        return body(way == TWO_SHOTS  ? sum_and_norm<T, OWN, POST, TWO_SHOTS>
                    : way == ONE_SHOT ? sum_and_norm<T, OWN, POST, ONE_SHOT>
                                      : sum_and_norm<T, OWN, POST, ONE_SHOT_BY_CLUSTERS>);
    });
}

} // namespace

cudaError_t prepare_peer_sum(Tensor row) {
    cudaError_t status = cudaSuccess;
    for (Way way : {ONE_SHOT_BY_CLUSTERS, ONE_SHOT, TWO_SHOTS})
        for (bool has_post : {false, true})
            status = status ?: with_kernel(row, has_post, way, [](auto kernel) { return load_now(kernel); });
    return status;
}

cudaError_t launch_peer_sum(Launch launch, AddNorm add_norm, CollectiveCounters counters, Peers peers) {
    int rows = add_norm.normed.rows, channels = min(rows, peers.channels);
    /* Every block of a cluster waits, and so counts against the room that is left for an awaited rank. */
    bool has_clusters = launch.hardware.is_hopper && rows * CLUSTER_BLOCKS <= peers.channels;
    Way way = peers.count > 2 && rows * peers.count > ONE_SHOT_MOST_TERMS ? TWO_SHOTS
              : has_clusters                                              ? ONE_SHOT_BY_CLUSTERS
                                                                          : ONE_SHOT;
    int blocks = way == ONE_SHOT_BY_CLUSTERS ? CLUSTER_BLOCKS : 1;
    Shape shape = {dim3(channels * blocks), NORM_THREADS / blocks,
                   ClusterSquares::MOST_NORMS * sizeof(WarpSquares), blocks};
    return with_kernel(add_norm.normed, has_post_steps(&add_norm), way, [&](auto kernel) {
        return enqueue(launch, shape, kernel, add_norm, counters, peers);
    });
}
