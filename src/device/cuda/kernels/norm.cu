/* The end of each half of a layer: the sum over the ranks joins the residual, which is then normalised. One
 * block takes a row. This is also where a rank counts its collectives for the watchdog. */
#include "pieces.cuh"

namespace {

constexpr int THREADS = 512;

/* It does not let the next kernel start early: that one may be a collective. */
__global__ void cross_only(Counters counters, CollectiveMark mark) {
    wait_for_previous();
    cross(counters, mark);
}

/* A thread's first pack stays in registers, which is all of them up to a hidden size of 4,096. */
template <typename T> struct RowNorm {
    const AddNorm &add_norm;
    const int packs = add_norm.normed.columns / PACK;
    const size_t row = (size_t)blockIdx.x * packs;
    const Pack<float> *weights = reinterpret_cast<const Pack<float> *>(add_norm.norm.weight);
    Pack<float> weight = weights[min((int)threadIdx.x, packs - 1)];

    __device__ Pack<T> partial(int index) const {
        return static_cast<const Pack<T> *>(add_norm.partial.data)[row + index];
    }

    /* add_sum(index, values) adds the ranks' sum to one pack. */
    template <typename AddSum> __device__ void run(AddSum add_sum) {
        Pack<float> *after = static_cast<Pack<float> *>(add_norm.after.data) + row, kept = {};
        float squares = 0;
        for (int index = threadIdx.x; index < packs; index += THREADS) {
            Pack<float> values = residual_before(add_norm, row + index);
            add_sum(index, values);
            squares += square_sum(values);
            after[index] = values;
            if (index < THREADS)
                kept = values;
        }

        float scale = rsqrtf(block_sum(squares) / (float)add_norm.normed.columns + add_norm.norm.epsilon);
        for (int index = threadIdx.x; index < packs; index += THREADS) {
            if (index >= THREADS) {
                kept = after[index];
                weight = weights[index];
            }
            static_cast<Pack<T> *>(add_norm.normed.data)[row + index] = normalize<T>(kept, scale, weight);
        }
    }
};

/* One more block reports the mark, so that no row waits for that. */
template <typename T>
__global__ void __launch_bounds__(THREADS)
    add_and_norm(const __grid_constant__ AddNorm add_norm, Counters counters, CollectiveMark mark) {
    let_next_start();
    RowNorm<T> norm = {add_norm};
    wait_for_previous();
    if ((int)blockIdx.x < add_norm.normed.rows)
        norm.run([&](int index, Pack<float> &values) { add(values, norm.partial(index)); });
    else if (threadIdx.x == 0)
        cross(counters, mark);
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

template <typename T>
__global__ void __launch_bounds__(THREADS)
    sum_and_norm(const __grid_constant__ AddNorm add_norm, Counters counters,
                 const __grid_constant__ Peers peers) {
    if (is_first_thread()) /* may come early: the sum before this one let no kernel start until it had left */
        cross(counters, MARK_ENTER);
    RowNorm<T> norm = {add_norm};
    wait_for_previous();
    Mailbox *own = peers.mailboxes[peers.rank];
    unsigned turn = own->sent[blockIdx.x] + 1;
    auto row_in = [&](Mailbox *mailbox, int sender) {
        int row = (turn % 2 * PEER_MAX_ROWS + blockIdx.x) * peers.count + sender;
        return reinterpret_cast<Pack<T> *>(mailbox + 1) + row * norm.packs;
    };

    for (int index = threadIdx.x; index < norm.packs; index += THREADS) {
        Pack<T> mine = norm.partial(index);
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
    if (is_first_thread())
        cross(counters, MARK_LEAVE);
    __syncthreads();
    let_next_start();
    norm.run([&](int index, Pack<float> &values) {
        for (int peer = 0; peer < peers.count; peer++) {
            uint4 received = __ldcg(reinterpret_cast<const uint4 *>(row_in(own, peer) + index));
            add(values, reinterpret_cast<Pack<T> &>(received));
        }
    });
}

} // namespace

cudaError_t launch_cross(Launch launch, Counters counters, CollectiveMark mark) {
    return enqueue(launch, {dim3(1), 1}, cross_only, counters, mark);
}

cudaError_t prepare_cross(void) {
    return load_now(cross_only);
}

cudaError_t launch_norm(Launch launch, AddNorm add_norm, Counters counters, CollectiveMark mark) {
    return with_type(add_norm.normed.type, [&](auto element) {
        return enqueue(launch, {dim3(add_norm.normed.rows + 1), THREADS}, add_and_norm<decltype(element)>,
                       add_norm, counters, mark);
    });
}

cudaError_t launch_peer_norm(Launch launch, AddNorm add_norm, Counters counters, Peers peers) {
    return with_type(add_norm.normed.type, [&](auto element) {
        return enqueue(launch, {dim3(add_norm.normed.rows), THREADS}, sum_and_norm<decltype(element)>,
                       add_norm, counters, peers);
    });
}
