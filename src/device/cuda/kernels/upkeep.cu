/* Kernels that compute no result: checksums of kept weights, pages and hidden rows, and the device-fault
 * drill. */
#include <algorithm>

#include "common/common.cuh"
#include "kernels.h"

namespace {

constexpr int STAMP_THREADS = 256;
constexpr int STAMP_LOADS = 4; /* that a thread has in flight */
constexpr int STAMP_TILE = STAMP_THREADS * STAMP_LOADS;
constexpr int MAX_STAMP_PARTS = 512;

static_assert(STAMPS_IN_LAUNCH * MAX_STAMP_PARTS * sizeof(unsigned long long) <= SPLIT_SCRATCH_BYTES);

/* A checksum is the sum of these, so any blocks may take any words in any order. The mix is one-to-one, so a
 * change to any one word always changes the sum. */
__device__ unsigned long long hash_pair(ulonglong2 pair, size_t place) {
    return sampling_mix(sampling_mix(pair.x + place * 0x9E3779B97F4A7C15u) + pair.y);
}

__device__ void add_checksum(const ulonglong2 *words, size_t count, unsigned long long *sum) {
    unsigned long long own = 0;
    for (size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x; i < count;
         i += (size_t)gridDim.x * blockDim.x)
        own += hash_pair(words[i], i);
    if (own = warp_sum(own); threadIdx.x % WARP == 0)
        atomicAdd(sum, own);
}

__global__ void checksum(const ulonglong2 *words, size_t count, unsigned long long *sum) {
    add_checksum(words, count, sum);
}

__global__ void hash_rows(const ulonglong2 *words, int row_words, const Step *step, unsigned long long *sum) {
    let_next_start();
    wait_for_previous();
    add_checksum(words, (size_t)step->token_count * row_words, sum);
}

/* Thread 0 gets the result. */
__device__ unsigned long long sum_over_block(unsigned long long own) {
    __shared__ unsigned long long sums[STAMP_THREADS / WARP];
    if (own = warp_sum(own); threadIdx.x % WARP == 0)
        sums[threadIdx.x / WARP] = own;
    __syncthreads();
    return warp_sum(threadIdx.x < STAMP_THREADS / WARP ? sums[threadIdx.x] : 0ull);
}

__host__ __device__ int tiles_in_plane(const UnitExtent &extent) {
    return blocks_for((int)(extent.bytes / sizeof(ulonglong2)), STAMP_TILE);
}

/* The grid is (parts, extents). The parts deal out an extent's tiles, and the last to finish adds them up. */
__global__ void __launch_bounds__(STAMP_THREADS)
    stamp(const __grid_constant__ StampBatch batch, SplitScratch scratch) {
    const UnitExtent &extent = batch.extents[blockIdx.y];
    int words = (int)(extent.bytes / sizeof(ulonglong2)), tiles = tiles_in_plane(extent);
    unsigned long long own = 0;
    for (int tile = blockIdx.x; tile < tiles * batch.how.planes; tile += gridDim.x) {
        size_t plane = tile / tiles;
        auto *source = reinterpret_cast<const ulonglong2 *>(extent.data + plane * batch.how.plane_bytes);
        int first = tile % tiles * STAMP_TILE + threadIdx.x;
        ulonglong2 pairs[STAMP_LOADS];
#pragma unroll
        for (int i = 0; i < STAMP_LOADS; i++)
            pairs[i] = source[min(first + i * STAMP_THREADS, words - 1)];
#pragma unroll
        for (int i = 0; i < STAMP_LOADS; i++)
            if (first + i * STAMP_THREADS < words)
                own += hash_pair(pairs[i], plane * words + first + i * STAMP_THREADS);
    }

    auto *parts = reinterpret_cast<volatile unsigned long long *>(scratch.partials) + blockIdx.y * gridDim.x;
    if (own = sum_over_block(own); threadIdx.x == 0)
        parts[blockIdx.x] = own;
    if (!arrives_last(STAMP_THREADS, scratch.arrivals + blockIdx.y, 1, gridDim.x))
        return;
    own = 0;
    for (unsigned part = threadIdx.x; part < gridDim.x; part += STAMP_THREADS)
        own += parts[part];
    uint64_t result = sampling_mix(sum_over_block(own) + extent.seed);
    if (threadIdx.x == 0 && batch.how.matches)
        batch.how.matches[blockIdx.y] = *extent.stamp == result;
    else if (threadIdx.x == 0)
        *extent.stamp = result;
}

__global__ void write_word(int *address) {
    *address = 0;
}

} // namespace

cudaError_t prepare_upkeep(void) {
    return load_now(checksum) ?: load_now(stamp) ?: load_now(write_word);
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

/* A lone page is spread over the whole GPU, since a step waits for it. Many pages fill the GPU with a few
 * blocks each, but a state among them must still not be left to those few. */
cudaError_t launch_stamp(Launch launch, const StampBatch *batch) {
    constexpr int BLOCKS_IN_MULTIPROCESSOR = 4, MOST_TILES = 32;
    int tiles = 0;
    for (int i = 0; i < batch->count; i++)
        tiles = std::max(tiles, tiles_in_plane(batch->extents[i]) * batch->how.planes);
    int filling = blocks_for(BLOCKS_IN_MULTIPROCESSOR * launch.hardware.multiprocessors, batch->count);
    int parts = std::min({std::max(filling, blocks_for(tiles, MOST_TILES)), tiles, MAX_STAMP_PARTS});
    launch.pdl = false;
    return enqueue(launch, {dim3(parts, batch->count), STAMP_THREADS}, stamp, *batch, launch.scratch);
}

cudaError_t launch_hash_rows(Launch launch, Tensor rows, unsigned long long *sum) {
    int row_words = rows.columns * sizeof(float) / sizeof(ulonglong2);
    return enqueue(launch, {dim3(min(blocks_for(rows.rows * row_words, 256), 1024)), 256}, hash_rows,
                   (const ulonglong2 *)rows.data, row_words, launch.step, sum);
}

cudaError_t launch_illegal_write(Launch launch) {
    launch.pdl = false;
    return enqueue(launch, {dim3(1), 1}, write_word, (int *)nullptr);
}
