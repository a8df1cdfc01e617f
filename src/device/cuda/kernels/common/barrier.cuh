/* mbarrier: how warps that fill a pipeline in shared memory and warps that empty it wait for one another. */
#pragma once

#include "common.cuh"

/* A phase ends once all arrivals have come, and all bytes that they announced. Then the next one begins. */
struct alignas(8) Barrier {
    uint64_t state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                     : "memory");
    }

    __device__ void arrive() {
        asm volatile(
            "{ .reg .b64 unused; mbarrier.arrive.shared.b64 unused, [%0]; }" ::"r"(shared_address(this))
            : "memory");
    }

    /* One arrival for the whole warp. */
    __device__ void arrive_as_warp() {
        __syncwarp();
        if (threadIdx.x % WARP == 0)
            arrive();
    }

    /* Arrives once this thread's copy_async()s so far have landed. */
    __device__ void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    /* Phases count from 0, and only the last one and the current one can be told apart. Phase -1 is over. */
    __device__ void await(int phase) {
#if __CUDA_ARCH__ >= 900
#define BARRIER_TEST "try_wait"
#else
#define BARRIER_TEST "test_wait"
#endif
        asm volatile("{ .reg .pred over;\n"
                     "again: mbarrier." BARRIER_TEST ".parity.shared.b64 over, [%0], %1;\n"
                     "@!over bra again; }" ::"r"(shared_address(this)),
                     "r"(phase & 1)
                     : "memory");
    }
};

/* By one thread. Lanes that each took one would go in turn, each after a fence of its own. */
template <int COUNT> __device__ void init_barriers(Barrier (&barriers)[COUNT], int arrivals) {
#pragma unroll
    for (Barrier &barrier : barriers)
        barrier.init(arrivals);
}

/* A place in a pipeline whose slots each have their barriers. */
struct Cursor {
    int slot = 0, phase = 0;

    __device__ void advance(int slots) {
        if (++slot == slots) {
            slot = 0;
            phase ^= 1;
        }
    }
};
