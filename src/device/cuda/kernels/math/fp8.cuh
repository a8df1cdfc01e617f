/* FP8 (e4m3) for what a step computes, and the KV cache's two kinds of element.
 *
 * A cache of FP8 has no scales, and saturates at 448. Kernels widen its elements to T, which is exact, and
 * then work as with a cache of T. */
#pragma once

#include <cuda_fp8.h>

#include "device/cuda/kernels/common/common.cuh"

struct Fp8 {
    uint8_t bits;

    Fp8() = default;

    __device__ explicit Fp8(float value) : bits(__nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3)) {
    }
};

__device__ inline uint32_t fp8_pair(float first, float second) {
    return __nv_cvt_float2_to_fp8x2(float2{first, second}, __NV_SATFINITE, __NV_E4M3);
}

/* In 16 bytes of a cache of C. */
template <typename C> constexpr int CACHE_PACK = 16 / sizeof(C);
/* In a word of it. */
template <typename C> constexpr int CACHE_PAIRS = 2 / sizeof(C);

/* Of each 16 columns in FP8, the first eight lie in the even bytes and the others in the odd ones. So a word
 * from ldmatrix, transposed or not, holds two of the pairs that the tensor cores want. */
template <typename C> __device__ int place_in_cache(int column) {
    return sizeof(C) == 1 ? column / 16 * 16 + column % 8 * 2 + column / 8 % 2 : column;
}

/* A word's `index`-th pair, as T. Shifted into T's places, an element is its value over a power of two. */
template <typename T, typename C> __device__ uint32_t widen_pair(uint32_t word, int index) {
    if constexpr (sizeof(C) == 1) {
        constexpr int SHIFT = IS_HALF<T> ? 1 : 4;
        constexpr uint32_t FACTORS = IS_HALF<T> ? 0x5C005C00 : 0x7B807B80; /* 2^8, and 2^120 */
        uint32_t high = index == 0 ? word << 8 : word;
        uint32_t placed = (high & 0x80008000) | (high >> SHIFT & 0x7F007F00 >> SHIFT);
        word = bits_of(__hmul2(two_of<T>(placed), two_of<T>(FACTORS)));
    }
    return word;
}
