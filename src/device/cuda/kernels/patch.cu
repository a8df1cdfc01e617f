/* Applies patches, a warp for each. */
#include "patch.h"

#include "common/common.cuh"

namespace {

constexpr int WARPS = 4;

__global__ void patch(uint32_t *memory, const uint32_t *patches, int count) {
    static_assert(sizeof(Patch) == WARP * sizeof(uint32_t));
    int index = blockIdx.x * WARPS + warp_index();
    if (index >= count)
        return;
    uint32_t word = __ldcv(patches + index * WARP + threadIdx.x % WARP);
    uint32_t first = __shfl_sync(ALL_LANES, word, 0), words = __shfl_sync(ALL_LANES, word, 1);
    if (uint32_t own = threadIdx.x % WARP - offsetof(Patch, words) / sizeof word; own < words)
        memory[first + own] = word;
}

} // namespace

cudaError_t prepare_patch(void) {
    return load_now(patch);
}

cudaError_t launch_patch(Launch launch, void *memory, const Patch *patches, int count) {
    launch.pdl = false;
    return enqueue(launch, {dim3(blocks_for(count, WARPS)), WARPS * WARP}, patch, (uint32_t *)memory,
                   (const uint32_t *)patches, count);
}
