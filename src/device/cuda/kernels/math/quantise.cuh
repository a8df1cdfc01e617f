/* A row of activations on its way to the FP8 tensor cores, by a block's first NORM_THREADS. */
#pragma once

#include <initializer_list>

#include "add_norm.cuh"
#include "fp8.cuh"

/* each(visit) calls visit(pack, values) for the thread's packs, and is called twice. take(pack, bytes) gets
 * the result. Returns the row's scale. Each row needs `maxima` of its own in shared memory. */
template <typename T, typename Each, typename Take>
__device__ float quantise_row(uint32_t (&maxima)[NORM_WARPS], Each each, Take take) {
    uint32_t largest = 0; /* as bits, among which a NaN's are the largest */
    each([&](int, const Pack<T> &values) {
        const uint4 pairs = reinterpret_cast<const uint4 &>(values);
        for (uint32_t pair : {pairs.x, pairs.y, pairs.z, pairs.w})
            largest = __vmaxu2(largest, pair & 0x7FFF7FFF);
    });
    largest = __float_as_uint(split_pair<T>(max(largest >> 16, largest & 0xFFFF)).x);
    if (largest = __reduce_max_sync(ALL_LANES, largest); threadIdx.x % WARP == 0)
        maxima[threadIdx.x / WARP] = largest;
    meet(NORM_THREADS);
    const float scale = fp8_row_scale(__reduce_max_sync(ALL_LANES, maxima[threadIdx.x % NORM_WARPS]));
    const float inverse = __frcp_rn(scale);
    each([&](int pack, const Pack<T> &values) {
        auto pair = [&](int i) {
            return fp8_pair(float(values.at[2 * i]) * inverse, float(values.at[2 * i + 1]) * inverse);
        };
        take(pack, uint2{pair(0) | pair(1) << 16, pair(2) | pair(3) << 16});
    });
    return scale;
}

/* An `each` for a row in memory. Usual rows come in one trip, and stay in registers. */
template <typename T> class StoredRow {
  public:
    __device__ StoredRow(const Tensor &in, int row)
        : packs(in.columns / PACK), first(static_cast<const uint4 *>(in.data) + (size_t)row * packs) {
#pragma unroll
        for (int i = 0; i < KEPT; i++)
            kept[i] = own(i) < packs ? first[own(i)] : uint4{};
    }

    template <typename Visit> __device__ __forceinline__ void operator()(Visit visit) const {
#pragma unroll
        for (int i = 0; i < KEPT; i++)
            if (own(i) < packs)
                visit(own(i), reinterpret_cast<const Pack<T> &>(kept[i]));
#pragma unroll 1
        for (int i = KEPT; own(i) < packs; i++) {
            const uint4 bits = first[own(i)];
            visit(own(i), reinterpret_cast<const Pack<T> &>(bits));
        }
    }

  private:
    static constexpr int KEPT = 5;
    const int packs;
    const uint4 *const first;
    uint4 kept[KEPT];

    __device__ static int own(int i) {
        return threadIdx.x + i * NORM_THREADS;
    }
};

/* Into the block's row of `fp8`. */
template <typename T, typename Each> __device__ void quantise_into(Fp8Rows fp8, int columns, Each each) {
    __shared__ uint32_t maxima[NORM_WARPS];
    uint2 *out = reinterpret_cast<uint2 *>(fp8.elements + (size_t)blockIdx.x * fp8_pitch(columns));
    float scale = quantise_row<T>(maxima, each, [&](int pack, uint2 bytes) { out[pack] = bytes; });
    if (int pack = columns / PACK + threadIdx.x; pack < fp8_pitch(columns) / PACK)
        out[pack] = {};
    if (threadIdx.x == 0)
        fp8.scales[blockIdx.x] = scale;
}
