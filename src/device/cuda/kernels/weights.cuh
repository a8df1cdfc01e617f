/* Weights of any type on their way to the tensor cores. BITS is the size of an element: 16 for the activation
 * type T, 8 for FP8, 4 for INT4. A Widener rounds each scale to T, and then each weight.
 */
#pragma once

#include <type_traits>

#include "product.cuh"

/* PACK neighbouring elements, as they are stored. */
template <int BITS> struct alignas(BITS) Stored { uint32_t words[BITS / 4]; };

/* One of the packs in 16 bytes. */
template <int BITS> __device__ Stored<BITS> pack_in(uint4 bytes, int pack) {
    const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
    Stored<BITS> part;
#pragma unroll
    for (int i = 0; i < BITS / 4; i++)
        part.words[i] = words[pack * BITS / 4 + i];
    return part;
}

template <typename T> constexpr bool IS_HALF = std::is_same_v<T, __half>;
template <typename T> using TwoOf = std::conditional_t<IS_HALF<T>, __half2, __nv_bfloat162>;

/* Each digit of the selector picks one of the 8 bytes; with 8 added, it picks 8 copies of that byte's sign.
 */
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
    return picked;
}

/* (bits & mask) | added. The compiler would make two instructions of it. */
__device__ inline uint32_t mask_and_add(uint32_t bits, uint32_t mask, uint32_t added) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(mask), "r"(added));
    return result;
}

/* Turns the elements of one group into T, two at a time and without a conversion instruction.
 *
 * An FP8's bits, moved to their places in T, are its value over a power of two, which the scale makes up for.
 * Its two NaNs become 480 and -480.
 * An INT4 in the lowest bits of the number at which T's spacing is 1 is added to that number. */
template <typename T, int BITS> struct Widener {
    static constexpr uint32_t SPACED_BY_ONE = IS_HALF<T> ? 0x64006400 : 0x43004300; /* 1,024 or 128 */
    uint32_t scales, zero_points;

    Widener() = default;

    __device__ explicit Widener(float scale) {
        uint32_t bits = __float_as_uint(scale);
        scale =
            BITS == 4 ? __uint_as_float(bits & ~ZERO_POINT_MASK) : scale * (IS_HALF<T> ? 0x1p8f : 0x1p120f);
        scales = make_pair<T>(scale, scale);
        zero_points = (bits & ZERO_POINT_MASK) * 0x10001 + SPACED_BY_ONE;
    }

    __device__ uint4 operator()(Stored<BITS> stored) const {
        if constexpr (BITS == 16)
            return {stored.words[0], stored.words[1], stored.words[2], stored.words[3]};
        else
            return {scaled(unscaled(stored, selector(0))), scaled(unscaled(stored, selector(1))),
                    scaled(unscaled(stored, selector(2))), scaled(unscaled(stored, selector(3)))};
    }

    /* For one of the four pairs. */
    __device__ static uint32_t selector(int index) {
        return BITS == 8 ? 0x9180 + 0x2222 * index : 0x4400 + 0x1111 * index;
    }

    __device__ uint32_t unscaled(Stored<BITS> stored, uint32_t selector) const {
        uint32_t word = stored.words[0];
        if constexpr (BITS == 8) {
            uint32_t extended = pick_bytes(word, stored.words[1], selector);
            return IS_HALF<T> ? extended << 7 & 0xBF80BF80 : extended << 4 & 0x87F087F0;
        } else {
            uint32_t spread = pick_bytes(word, word >> 4, selector);
            return bits_of(__hsub2(two(mask_and_add(spread, 0x000F000F, SPACED_BY_ONE)), two(zero_points)));
        }
    }

    __device__ uint32_t scaled(uint32_t pair) const {
        return bits_of(__hmul2(two(pair), two(scales)));
    }

  private:
    __device__ static TwoOf<T> two(uint32_t bits) {
        return reinterpret_cast<TwoOf<T> &>(bits);
    }

    __device__ static uint32_t bits_of(TwoOf<T> pair) {
        return reinterpret_cast<uint32_t &>(pair);
    }
};

/* Finds the elements and the scales of a matrix. With experts, rows count on through all of them. */
template <int BITS> struct Matrix {
    const Tensor &tensor;
    /* Dividing by way of this is exact up to QUANTISED_MAX_COLUMNS. */
    const uint32_t reciprocal = BITS == 16 ? 0 : UINT32_MAX / tensor.group + 1;

    __device__ unsigned group_of(int column) const {
        return __umulhi(column, reciprocal);
    }

    __device__ const Stored<BITS> *elements(int row) const {
        return static_cast<const Stored<BITS> *>(tensor.data) + (size_t)row * (tensor.columns / PACK);
    }

    __device__ const float *scales(int row) const {
        return tensor.scales + (size_t)row * group_of(tensor.columns);
    }
};

/* Calls `body` with a value of T and a constant for BITS. */
template <typename Body> cudaError_t with_weights(DataType activations, DataType weights, Body body) {
    return with_type(activations, [&](auto element) {
        return weights == TYPE_INT4  ? body(element, std::integral_constant<int, 4>())
               : weights == TYPE_FP8 ? body(element, std::integral_constant<int, 8>())
                                     : body(element, std::integral_constant<int, 16>());
    });
}
