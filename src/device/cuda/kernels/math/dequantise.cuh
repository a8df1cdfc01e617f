/* Packed weights on their way to the tensor cores. BITS is the size of an element: 16 for the activation type
 * T, 8 for FP8, 4 for INT4. A scale is rounded to T, and then each weight is.
 *
 * ldmatrix gives each of four lanes a word of a row's 16 bytes. Packing puts into that word the pairs of
 * columns that mma.cuh shows for the lane: one pair of 16 bits, two of FP8, or four of INT4. */
#pragma once

#include "device/cuda/kernels/common/mma.cuh"
#include "device/cuda/kernels/gemm/gemm.h"

constexpr int CORE_BYTES = BAND_ROWS * 16;
constexpr int BAND_SCALE_BYTES = BAND_ROWS * sizeof(uint32_t); /* for one group */
constexpr int SLAB_COLUMNS = 64;                               /* which kernels take at a time */
constexpr int SLAB_STEPS = SLAB_COLUMNS / 16;

__host__ __device__ constexpr int band_bytes(int bits, int columns) {
    return columns * bits * BAND_ROWS / 8;
}

/* Turns the elements of a word into T, a pair at a time. Each instruction counts, and none is a conversion:
 * packing has put the bits where a mask, or a shift and a mask, leaves them in their places in T. They are
 * then the element over a power of two, which the scale makes up for. */
template <typename T, int BITS> struct Dequantiser;

template <typename T> using TwoOf = std::conditional_t<IS_HALF<T>, __half2, __nv_bfloat162>;

template <typename T> __device__ TwoOf<T> two_of(uint32_t bits) {
    return reinterpret_cast<TwoOf<T> &>(bits);
}

template <typename Two> __device__ uint32_t bits_of(Two pair) {
    return reinterpret_cast<uint32_t &>(pair);
}

/* The first pair lies in its places, and the second in two pieces in the bits left over. FP8's two NaNs
 * become 480 and -480. A packed scale is in the low half of its word. */
template <typename T> struct Dequantiser<T, 8> {
    static constexpr int LOWEST = IS_HALF<T> ? 7 : 4; /* the place of an element's lowest bit */
    static constexpr uint32_t PLACES = (0x8000u | 0x7Fu << LOWEST) * 0x10001u;
    static constexpr uint32_t FIRST_PIECE = IS_HALF<T> ? 0x3F803F80 : 0x80F080F0;

    __device__ static uint32_t pack(uint32_t word, int index, uint32_t first, uint32_t second) {
        uint32_t bytes = first | second << 16, placed = (bytes & 0x00800080) << 8 | (bytes & 0x007F007F)
                                                                                        << LOWEST;
        uint32_t rest = placed & ~FIRST_PIECE;
        return word | (index == 0 ? placed
                                  : (placed & FIRST_PIECE) >> LOWEST | (IS_HALF<T> ? rest >> 1 : rest << 4));
    }

    __device__ static uint32_t pack_scale(float stored) {
        return make_pair<T>(stored * (IS_HALF<T> ? 0x1p8f : 0x1p120f), 0);
    }

    __device__ static uint32_t pair(uint32_t word, int index, uint32_t packed_scale) {
        if (index ==
            1) /* the bits of a where c has a one, and else of b; the compiler would take two instructions */
            asm("lop3.b32 %0, %1, %2, %3, 0xE4;"
                : "=r"(word)
                : "r"(word << LOWEST), "r"(IS_HALF<T> ? word << 1 : word >> 4), "n"(FIRST_PIECE));
        T scale = two_of<T>(packed_scale).x;
        return bits_of(__hmul2(two_of<T>(word & PLACES), TwoOf<T>(scale, scale)));
    }
};

/* Pair i is in bits 4i to 4i + 3 of each half. Masked within a byte, it is a number of T's smallest steps.
 * One exact FMA makes that (element - zero point) / LEFT_OVER. A packed scale has the scale times LEFT_OVER
 * in its low half, and what that FMA adds in its high half. */
template <typename T> struct Dequantiser<T, 4> {
    static constexpr float LEFT_OVER = IS_HALF<T> ? 0x1p9f : 0x1p6f;
    /* T's largest power of two, and a sixteenth of it. */
    static constexpr uint32_t EVEN = IS_HALF<T> ? 0x78007800 : 0x7F007F00,
                              ODD = IS_HALF<T> ? 0x68006800 : 0x7D007D00;

    __device__ static uint32_t pack(uint32_t word, int index, uint32_t first, uint32_t second) {
        return word | (first | second << 16) << 4 * index;
    }

    __device__ static uint32_t pack_scale(float stored) {
        uint32_t bits = __float_as_uint(stored);
        return make_pair<T>(__uint_as_float(bits & ~ZERO_POINT_MASK) * LEFT_OVER,
                            -(float)(bits & ZERO_POINT_MASK) / LEFT_OVER);
    }

    __device__ static uint32_t pair(uint32_t word, int index, uint32_t packed_scale) {
        TwoOf<T> scale = two_of<T>(packed_scale),
                 steps = two_of<T>(word >> index / 2 * 8 & 0x000F000F << index % 2 * 4);
        TwoOf<T> unscaled = __hfma2(steps, two_of<T>(index % 2 ? ODD : EVEN), TwoOf<T>(scale.y, scale.y));
        return bits_of(__hmul2(unscaled, TwoOf<T>(scale.x, scale.x)));
    }
};

/* What a lane has of one slab of a tile. */
template <typename T, int BITS> struct Slab {
    static constexpr int PIECES = SLAB_COLUMNS / GROUP_MULTIPLE;
    uint4 words[BITS / 4];      /* two cores each, as ldmatrix gives them: upper, lower, upper, lower */
    uint32_t scales[PIECES][2]; /* packed, of the upper and the lower row */

    /* Its `index`-th 16 columns, as operand `a` of the tensor cores. */
    __device__ uint4 step(int index) const {
        return {pair(0, 2 * index), pair(1, 2 * index), pair(0, 2 * index + 1), pair(1, 2 * index + 1)};
    }

  private:
    __device__ uint32_t pair(int half, int index) const {
        constexpr int PAIRS = 16 / BITS;
        const uint4 &four = words[index / PAIRS / 2];
        uint32_t word = index / PAIRS % 2 ? (half ? four.w : four.z) : (half ? four.y : four.x);
        if constexpr (BITS < 16)
            word = Dequantiser<T, BITS>::pair(word, index % PAIRS, scales[index * 8 / GROUP_MULTIPLE][half]);
        return word;
    }
};

/* Calls `body` with a value of T and a constant for BITS. */
template <typename Body> cudaError_t with_weights(DataType activations, DataType weights, Body body) {
    return with_type(activations, [&](auto element) {
        switch (weights) {
        case TYPE_INT4:
            return body(element, Constant<4>());
        case TYPE_FP8:
            return body(element, Constant<8>());
        case TYPE_INT8:
        case TYPE_NVFP4:
        case TYPE_MXFP4:
        case TYPE_F16:
        case TYPE_BF16:
        case TYPE_F32:
            break;
        }
        return weights == activations ? body(element, Constant<16>()) : cudaErrorInvalidValue;
    });
}

/* The same for each type of weights in turn. */
template <typename Body> cudaError_t with_all_weights(DataType activations, Body body) {
    return with_weights(activations, activations, body)
               ?: with_weights(activations, TYPE_FP8, body) ?: with_weights(activations, TYPE_INT4, body);
}
