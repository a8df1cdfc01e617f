/* FP8 (e4m3) for what a step computes, and the KV cache's two kinds of element.
 *
 * A cache of FP8 has no scales, and saturates at 448. Kernels widen its elements to T, which loses
 * nothing but leaves them too small by a power of two. Attention's sums are then too, and often subnormal,
 * until its scales make up for that. */
#pragma once

#include <cuda_fp8.h>

#include "device/cuda/kernels/common/common.cuh"
#include "fp8.h"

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

/* The place of an element's lowest bit in T, and those of all its bits in a pair of T. */
template <typename T> constexpr int FP8_LOWEST = IS_HALF<T> ? 7 : 4;
template <typename T> constexpr uint32_t FP8_PLACES = (0x8000u | 0x7Fu << FP8_LOWEST<T>)*0x10001u;

/* A word's `index`-th pair, shifted into T's places. */
template <typename T, typename C> __device__ uint32_t widen_pair(uint32_t word, int index) {
    if constexpr (sizeof(C) == 1) {
        uint32_t extended; /* each byte by its sign */
        asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(index == 0 ? 0xA280 : 0xB391));
        word = extended << FP8_LOWEST<T> & FP8_PLACES<T>;
    }
    return word;
}
