/* Prints the first GPU's name and how fast it reads its own memory, in bytes a second: the limit of decoding.
 * It reports the best of several launch shapes, so that a weak test does not flatter tpd. */
#include <algorithm>
#include <cstdio>

constexpr size_t BYTES = size_t(4) << 30; /* many times any L2 cache */
constexpr int LOADS = 4;                  /* in flight for each thread */

__global__ void fill(uint4 *memory) {
    size_t index = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    unsigned noise = (unsigned)index * 2654435761u;
    memory[index] = {noise, ~noise * 40503u, noise * 69069u, noise ^ noise >> 13};
}

__global__ void read_all(const uint4 *memory, unsigned *sink) {
    unsigned folded = 0;
    size_t stride = (size_t)gridDim.x * blockDim.x * LOADS;
    for (size_t at = (size_t)blockIdx.x * blockDim.x * LOADS + threadIdx.x; at < BYTES / 16; at += stride) {
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            uint4 value = __ldcs(memory + at + i * blockDim.x);
            folded ^= value.x ^ value.y ^ value.z ^ value.w;
        }
    }
    if (folded == 0x12345678) /* keeps the loads alive */
        *sink = folded;
}

int main() {
    cudaDeviceProp properties = {};
    uint4 *memory = nullptr;
    cudaEvent_t start, stop;
    cudaGetDeviceProperties(&properties, 0);
    cudaMalloc(&memory, BYTES);
    cudaEventCreate(&start);
    cudaEventCreate(&stop);
    fill<<<BYTES / 16 / 256, 256>>>(memory);

    float best_ms = 1e9f;
    const int processors = properties.multiProcessorCount;
    for (int blocks : {processors * 4, processors * 8, processors * 32, int(BYTES / 16 / LOADS / 256)}) {
        for (int repeat = 0; repeat < 10; repeat++) {
            float ms = 1e9f;
            cudaEventRecord(start);
            read_all<<<blocks, 256>>>(memory, &memory->x);
            cudaEventRecord(stop);
            cudaEventSynchronize(stop);
            cudaEventElapsedTime(&ms, start, stop);
            best_ms = std::min(best_ms, ms);
        }
    }
    if (cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
        fprintf(stderr, "read-bandwidth: %s\n", cudaGetErrorString(status));
        return 1;
    }
    printf("%s\n%.0f\n", properties.name, BYTES / (best_ms * 1e-3));
}
