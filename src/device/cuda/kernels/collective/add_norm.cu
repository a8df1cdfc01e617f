/* The end of each half of a layer: the sum over the ranks joins the residual, which is then normalised. One
 * block takes a row. This is also where a rank counts its collectives for the watchdog. */
#include "device/cuda/kernels/math/add_norm.cuh"

namespace {

constexpr int SUM_THREADS = 256;

/* These two do not let the next kernel start early: that one may be a collective. */
__global__ void mark_only(CollectiveCounters counters, CollectiveMark mark) {
    wait_for_previous();
    mark_collective(counters, mark);
}

template <typename T> __global__ void sum_terms(Pack<T> *sum, const Pack<T> *terms, int packs, int ranks) {
    wait_for_previous();
    if (int pack = blockIdx.x * SUM_THREADS + threadIdx.x; pack < packs)
        sum[pack] = sum_of_ranks(terms + pack, packs, ranks);
}

/* One more block reports the mark, so that no row waits for that. */
template <typename T, int OWN>
__global__ void __launch_bounds__(NORM_THREADS, OWN == 1   ? 3
                                                : OWN == 2 ? 2
                                                           : 1)
    add_and_norm(const __grid_constant__ AddNorm add_norm, CollectiveCounters counters, CollectiveMark mark) {
    __shared__ float squares[NORM_THREADS / WARP];
    let_next_start();
    RowNorm<T, OWN> norm(add_norm);
    wait_for_previous();
    if ((int)blockIdx.x < add_norm.normed.rows)
        norm.run(
            blockIdx.x, true, squares, [&](int pack) { return norm.partial(blockIdx.x, pack); },
            [](int, Pack<T>) {});
    else if (threadIdx.x == 0)
        mark_collective(counters, mark);
}

/* ---- The one-shot all-reduce. Each rank writes its row into every mailbox, its own too, and then says so.
 * Each then adds the same rows in the same order. Two sets of rows take turns: nobody can be two sums ahead,
 * since finishing one takes everyone's row. */

__device__ void announce(unsigned *flag, unsigned value) {
    asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

__device__ void await(const unsigned *flag, unsigned value, const volatile unsigned *give_up) {
    for (unsigned spins = 1;; spins++) {
        unsigned seen;
        asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
        if ((int)(seen - value) >= 0 || (spins % 256 == 0 && *give_up))
            return;
    }
}

template <typename T, int OWN>
__global__ void __launch_bounds__(NORM_THREADS)
    sum_and_norm(const __grid_constant__ AddNorm add_norm, CollectiveCounters counters,
                 const __grid_constant__ Peers peers) {
    __shared__ float squares[NORM_THREADS / WARP];
    bool is_first = blockIdx.x == 0 && threadIdx.x == 0;
    if (is_first) /* may come early: the sum before this one let no kernel start until it had left */
        mark_collective(counters, MARK_ENTER);
    RowNorm<T, OWN> norm(add_norm);
    wait_for_previous();
    Mailbox *own = peers.mailboxes[peers.rank];
    unsigned turn = own->sent[blockIdx.x] + 1;
    auto row_in = [&](Mailbox *mailbox, int sender) {
        int row = (turn % 2 * PEER_MAX_ROWS + blockIdx.x) * peers.count + sender;
        return reinterpret_cast<Pack<T> *>(mailbox + 1) + row * norm.packs;
    };

    for (int index = threadIdx.x; index < norm.packs; index += NORM_THREADS) {
        Pack<T> mine = norm.partial(blockIdx.x, index);
        for (int peer = 0; peer < peers.count; peer++)
            row_in(peers.mailboxes[peer], peers.rank)[index] = mine;
    }
    __syncthreads();
    if ((int)threadIdx.x < peers.count) {
        announce(&peers.mailboxes[threadIdx.x]->received[blockIdx.x][peers.rank], turn);
        await(&own->received[blockIdx.x][threadIdx.x], turn, peers.give_up);
    }
    __syncthreads();

    /* Only now: kernels waiting behind this one could crowd out a rank that shares the GPU. */
    if (threadIdx.x == 0)
        own->sent[blockIdx.x] = turn;
    if (is_first)
        mark_collective(counters, MARK_LEAVE);
    __syncthreads();
    let_next_start();
    norm.run(
        blockIdx.x, true, squares,
        [&](int pack) { return sum_of_ranks(row_in(own, 0) + pack, norm.packs, peers.count); },
        [](int, Pack<T>) {});
}

/* Calls `body` with a value of T and a constant for OWN. */
template <typename Body> cudaError_t with_row(Tensor normed, Body body) {
    return with_type(normed.type, [&](auto element) {
        int own = blocks_for(normed.columns, NORM_THREADS * PACK);
        return own == 1   ? body(element, Constant<1>())
               : own == 2 ? body(element, Constant<2>())
                          : body(element, Constant<GPU_MAX_HIDDEN / NORM_THREADS / PACK>());
    });
}

} // namespace

cudaError_t prepare_mark(void) {
    return load_now(mark_only);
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

cudaError_t launch_add_norm(Launch launch, AddNorm add_norm, CollectiveCounters counters,
                            CollectiveMark mark) {
    return with_row(add_norm.normed, [&](auto element, auto own) {
        return enqueue(launch, {dim3(add_norm.normed.rows + 1), NORM_THREADS},
                       add_and_norm<decltype(element), decltype(own)::value>, add_norm, counters, mark);
    });
}

cudaError_t launch_peer_add_norm(Launch launch, AddNorm add_norm, CollectiveCounters counters, Peers peers) {
    return with_row(add_norm.normed, [&](auto element, auto own) {
        return enqueue(launch, {dim3(add_norm.normed.rows), NORM_THREADS},
                       sum_and_norm<decltype(element), decltype(own)::value>, add_norm, counters, peers);
    });
}
