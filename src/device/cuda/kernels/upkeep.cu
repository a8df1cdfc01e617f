/* Kernels outside the forward pass: the checksum of kept weights, and the device-fault drill. */
#include "common/common.cuh"
#include "kernels.h"

namespace {

/* The mix is one-to-one, so a change to any one word always changes the sum. */
__global__ void checksum(const ulonglong2 *words, size_t count, unsigned long long *sum) {
    unsigned long long own = 0;
    for (size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x; i < count;
         i += (size_t)gridDim.x * blockDim.x) {
        ulonglong2 pair = words[i];
        own += sampling_mix(sampling_mix(pair.x + i * 0x9E3779B97F4A7C15u) + pair.y);
    }
    if (own = warp_sum(own); threadIdx.x % WARP == 0)
        atomicAdd(sum, own);
}

__global__ void write_word(int *address) {
    *address = 0;
}

} // namespace

cudaError_t prepare_upkeep(void) {
    return load_now(checksum) ?: load_now(write_word);
}

bool kernels_have_sm90(void) {
    cudaFuncAttributes attributes = {};
    return cudaFuncGetAttributes(&attributes, checksum) == cudaSuccess && attributes.ptxVersion >= 90;
}

cudaError_t launch_checksum(Launch launch, const void *memory, size_t bytes, unsigned long long *sum) {
    launch.pdl = false;
    return enqueue(launch, {dim3(2048), 256}, checksum, (const ulonglong2 *)memory,
                   bytes / sizeof(ulonglong2), sum);
}

cudaError_t launch_illegal_write(Launch launch) {
    launch.pdl = false;
    return enqueue(launch, {dim3(1), 1}, write_word, (int *)nullptr);
}
