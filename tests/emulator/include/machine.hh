/* The emulated GPU, as a kernel's thread sees it.
 *
 * A multiprocessor is a thread of the host that runs one block at a time, and a block's threads are its
 * fibers. One runs until it must wait for another. Kernels of one GPU never overlap, so nothing here tests
 * PDL, the memory model or speed. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdint.h>

namespace emulator {

constexpr int LANES = 32, MOST_THREADS = 1024, MOST_SHARED_BYTES = 227 << 10;

__attribute__((tls_model("initial-exec"))) extern __thread uint3 threadIdx, blockIdx, blockDim, gridDim;

/* A kernel with its arguments. */
struct Call {
    const void *kernel;
    virtual void run() const = 0;
    virtual ~Call() = default;
};

struct Grid {
    dim3 blocks, threads;
    size_t shared_bytes;
    unsigned cluster;
};

int multiprocessor_count();
void run_grid(const Grid &grid, const Call &call);
cudaError_t launch(const cudaLaunchConfig_t &config, Call *call);
[[noreturn]] void crash(const char *why);

/* ---- For the running thread */

inline int lane() {
    return threadIdx.x % LANES;
}

/* Of the block's dynamic shared memory, which begins as NaNs. An address may name a block of the cluster. */
char *shared_at(uint32_t address, size_t bytes);
uint32_t shared_address_of(const void *pointer);
uint32_t shared_address_in(uint32_t address, unsigned block_of_cluster);

void wait_while(const volatile uint32_t *word, uint32_t value);
void pause(); /* in a loop that waits for another block or GPU */
/* Returns how many of the threads said so. With 0 threads, all that have not ended meet. */
int meet_block(int barrier, int threads, bool says);
void meet_cluster();

/* The last lane to come calls `work` with each lane's `own`, or NULL for one that has ended. */
using WarpWork = void(void *const *lanes);
void meet_warp(void *own, WarpWork *work);

} // namespace emulator
