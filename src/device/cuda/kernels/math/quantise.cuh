/* A row of activations on its way to the FP8 tensor cores, by a block's first NORM_THREADS. */
#pragma once

#include "add_norm.cuh"
#include "fp8.cuh"

/* each(visit) calls visit(pack, values) for the thread's packs, and is called twice. take(pack, bytes) gets
 * the result. Returns the row's scale. Each row needs `maxima` of its own in shared memory. */
template <typename T, typename Each, typename Take>
__device__ float quantise_row(uint32_t (&maxima)[NORM_THREADS / WARP], Each each, Take take) {
    uint32_t largest = 0;
    each([&](int, const Pack<T> &values) {
        for (T value : values.at)
            largest = max(largest, __float_as_uint(value) & INT32_MAX);
    });
    if (largest = __reduce_max_sync(ALL_LANES, largest); threadIdx.x % WARP == 0)
        maxima[threadIdx.x / WARP] = largest;
    meet(NORM_THREADS);
    const float scale =
        fp8_row_scale(__reduce_max_sync(ALL_LANES, maxima[threadIdx.x % (NORM_THREADS / WARP)]));
    const float inverse = __frcp_rn(scale);
    each([&](int pack, const Pack<T> &values) {
        auto pair = [&](int i) {
            return fp8_pair(float(values.at[2 * i]) * inverse, float(values.at[2 * i + 1]) * inverse);
        };
        take(pack, uint2{pair(0) | pair(1) << 16, pair(2) | pair(3) << 16});
    });
    return scale;
}

/* The same for a row in memory. */
template <typename T, typename Take>
__device__ float quantise_row(uint32_t (&maxima)[NORM_THREADS / WARP], const Tensor &in, int row, Take take) {
    const int packs = in.columns / PACK;
    const Pack<T> *first = static_cast<const Pack<T> *>(in.data) + (size_t)row * packs;
    auto each = [&](auto visit) {
#pragma unroll 4
        for (int pack = threadIdx.x; pack < packs; pack += NORM_THREADS)
            visit(pack, Pack<T>(first[pack]));
    };
    return quantise_row<T>(maxima, each, take);
}
