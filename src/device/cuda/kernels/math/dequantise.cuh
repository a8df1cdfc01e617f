/* Packed weights on their way to the tensor cores. T is the activations' type, and W the weights'. The scale
 * of FP8 or of integers is rounded to T, and then each weight is. 4-bit floats lose nothing.
 *
 * ldmatrix gives each of four lanes a word of a row's 16 bytes. Packing puts into that word the pairs of
 * columns that mma.cuh shows for the lane: one pair of 16 bits, two of 8, or four of 4. */
#pragma once

#include "device/cuda/kernels/common/mma.cuh"
#include "device/cuda/kernels/gemm/gemm.h"
#include "fp8.cuh"

constexpr int CORE_BYTES = BAND_ROWS * 16;
constexpr int BAND_SCALE_BYTES = BAND_ROWS * sizeof(uint32_t); /* for one group */
constexpr int SLAB_COLUMNS = 64;                               /* which kernels take at a time */
constexpr int SLAB_STEPS = SLAB_COLUMNS / 16;

template <DataType W> constexpr bool IS_FP4 = W == TYPE_NVFP4 || W == TYPE_MXFP4;
template <DataType W>
constexpr int BITS_IN = IS_FP4<W> || W == TYPE_INT4       ? 4
                        : W == TYPE_FP8 || W == TYPE_INT8 ? 8
                                                          : 16;

__host__ __device__ constexpr int band_bytes(int bits, int columns) {
    return columns * bits * BAND_ROWS / 8;
}

/* Turns the elements of a word into T, a pair at a time. Each instruction counts, and none is a conversion:
 * packing has put the bits where a mask, or a shift and a mask, leaves them in their places in T. They are
 * then the element over a power of two, which the scale makes up for. */
template <typename T, DataType W> struct Dequantiser;

/* The first pair lies in its places, and the second in two pieces in the bits left over. FP8's two NaNs
 * become 480 and -480. A packed scale is in the low half of its word. */
template <typename T> struct Dequantiser<T, TYPE_FP8> {
    static constexpr int LOWEST = FP8_LOWEST<T>;
    static constexpr uint32_t FIRST_PIECE = IS_HALF<T> ? 0x3F803F80 : 0x80F080F0;

    __device__ static uint32_t pack(uint32_t word, int index, uint32_t first, uint32_t second) {
        uint32_t bytes = first | second << 16;
        uint32_t placed = (bytes & 0x00800080) << 8 | (bytes & 0x007F007F) << LOWEST;
        uint32_t rest = placed & ~FIRST_PIECE;
        return word | (index == 0 ? placed
                                  : (placed & FIRST_PIECE) >> LOWEST | (IS_HALF<T> ? rest >> 1 : rest << 4));
    }

    __device__ static uint32_t pack_scale(float stored) {
        return make_pair<T>(stored * widened_fp8_scale(IS_HALF<T>), 0);
    }

    __device__ static uint32_t pair(uint32_t word, int index, uint32_t packed_scale) {
        /* The bits of a where c has a one, and else of b. The compiler would take two instructions. */
        if (index == 1)
            asm("lop3.b32 %0, %1, %2, %3, 0xE4;"
                : "=r"(word)
                : "r"(word << LOWEST), "r"(IS_HALF<T> ? word << 1 : word >> 4), "n"(FIRST_PIECE));
        T scale = two_of<T>(packed_scale).x;
        return bits_of(__hmul2(two_of<T>(word & FP8_PLACES<T>), TwoOf<T>(scale, scale)));
    }
};

/* Each half of a word has one element of each pair, in their order. Masked within a byte, an element is a
 * number of T's smallest steps. One exact FMA makes that (element - zero point) / LEFT_OVER. A packed scale
 * has the scale times LEFT_OVER in its low half, and what that FMA adds in its high half. */
template <typename T, int BITS, uint32_t ZERO_POINT> struct IntegerDequantiser {
    static constexpr float LEFT_OVER = IS_HALF<T> ? 0x1p9f : 0x1p6f;
    /* T's largest power of two, and a sixteenth of it. */
    static constexpr uint32_t EVEN = IS_HALF<T> ? 0x78007800 : 0x7F007F00,
                              ODD = IS_HALF<T> ? 0x68006800 : 0x7D007D00;

    __device__ static uint32_t pack(uint32_t word, int index, uint32_t first, uint32_t second) {
        return word | (first | second << 16) << BITS * index;
    }

    __device__ static uint32_t pack_scale(float stored) {
        uint32_t bits = __float_as_uint(stored);
        return make_pair<T>(__uint_as_float(bits & ~ZERO_POINT) * LEFT_OVER,
                            -(float)(bits & ZERO_POINT) / LEFT_OVER);
    }

    __device__ static uint32_t pair(uint32_t word, int index, uint32_t packed_scale) {
        int place = BITS * index;
        TwoOf<T> scale = two_of<T>(packed_scale),
                 steps = two_of<T>(word >> place / 8 * 8 & ((1u << BITS) - 1) * 0x10001u << place % 8);
        TwoOf<T> unscaled = __hfma2(steps, two_of<T>(place % 8 ? ODD : EVEN), TwoOf<T>(scale.y, scale.y));
        return bits_of(__hmul2(unscaled, TwoOf<T>(scale.x, scale.x)));
    }
};

template <typename T> struct Dequantiser<T, TYPE_INT4> : IntegerDequantiser<T, 4, ZERO_POINT_MASK> {};
template <typename T> struct Dequantiser<T, TYPE_INT8> : IntegerDequantiser<T, 8, INT8_ZERO_POINT_MASK> {};

/* In bf16 an e2m1's bits belong in 15 and in 8 to 6. Pairs 0 to 2 get there by a shift of 0, 3 or 6, and the
 * last lies in the bits left over: 14, 13, 11 and 10. The result is the element over 2^126, or in f16 over
 * 2^14. No scale in T makes up for all of that, so the sums are multiplied by the rest, LEFT_OVER. */
template <typename T> struct Fp4Dequantiser {
    static constexpr uint32_t SIGNS = 0x80008000, MAGNITUDES = 0x01C001C0, TOPS = 0x01000100;

    __device__ static uint32_t pack(uint32_t word, int index, uint32_t first, uint32_t second) {
        uint32_t both = first | second << 16, placed = (both << 12 & SIGNS) | (both << 6 & MAGNITUDES);
        return word | (index < 3 ? placed >> 3 * index
                                 : (placed & SIGNS) >> 1 | (placed & TOPS) << 5 |
                                       (placed & MAGNITUDES & ~TOPS) << 4);
    }

    __device__ static TwoOf<T> elements(uint32_t word, int index) {
        uint32_t placed = index < 3
                              ? word << 3 * index & (SIGNS | MAGNITUDES)
                              : (word << 1 & SIGNS) | (word >> 5 & TOPS) | (word >> 4 & MAGNITUDES & ~TOPS);
        return two_of<T>(IS_HALF<T> ? (placed & SIGNS) | (placed & MAGNITUDES) << 3 : placed);
    }
};

/* A packed scale is a slab's four, as two pairs of FP8. */
template <typename T> struct Dequantiser<T, TYPE_NVFP4> : Fp4Dequantiser<T> {
    using Fp8 = Dequantiser<T, TYPE_FP8>;
    static constexpr float LEFT_OVER = 0x1p7f;
    static constexpr uint32_t ONE_AS_FP8_SCALE = IS_HALF<T> ? 0x5C00 : 0x7B80; /* 2^8, 2^120 */
    static constexpr uint32_t RAISE = IS_HALF<T> ? 0x58005800 : 0x7B007B00;    /* 2^7, 2^119 */

    __device__ static uint32_t pack_scale(float stored) {
        uint32_t bytes = __float_as_uint(stored);
        return Fp8::pack(Fp8::pack(0, 0, bytes & 255, bytes >> 8 & 255), 1, bytes >> 16 & 255, bytes >> 24);
    }

    __device__ static uint32_t pair(uint32_t word, int index, uint32_t packed_scale, int step) {
        TwoOf<T> two =
            __hmul2(two_of<T>(Fp8::pair(packed_scale, step / 2, ONE_AS_FP8_SCALE)), two_of<T>(RAISE));
        T scale = step % 2 ? two.y : two.x;
        return bits_of(__hmul2(Fp4Dequantiser<T>::elements(word, index), TwoOf<T>(scale, scale)));
    }
};

/* A packed scale is two slabs' two, each the byte of a T that holds its exponent. bf16 takes scales up to
 * 2^33, and f16 those from 2^-16 to 2^15; larger ones become infinite. */
template <typename T> struct Dequantiser<T, TYPE_MXFP4> : Fp4Dequantiser<T> {
    static constexpr float LEFT_OVER = IS_HALF<T> ? 1 : 0x1p32f;
    static constexpr int PLACE = IS_HALF<T> ? 8 : 7; /* of that byte */

    __device__ static uint32_t pack_scale(float stored) {
        uint32_t packed = 0;
        for (int shift = 0; shift < 32; shift += 8) {
            int exponent = __float_as_uint(stored) >> shift & 255;
            uint32_t byte = IS_HALF<T> ? make_pair<T>(__uint_as_float(exponent << 23), 0) >> PLACE
                                       : min(exponent + 126 - 32, 255);
            packed |= byte << shift;
        }
        return packed;
    }

    /* `packed_scale` has the slab's two in its low half. */
    __device__ static uint32_t pair(uint32_t word, int index, uint32_t packed_scale, int step) {
        T scale = two_of<T>((packed_scale >> step / 2 * 8 & 255) << PLACE).x;
        TwoOf<T> values = Fp4Dequantiser<T>::elements(word, index);
        if (IS_HALF<T>)
            values = __hmul2(values, two_of<T>(0x74007400)); /* 2^14 */
        return bits_of(__hmul2(values, TwoOf<T>(scale, scale)));
    }
};

/* What a lane has of one slab of a tile. */
template <typename T, DataType W> struct Slab {
    static constexpr int BITS = BITS_IN<W>;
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
        if constexpr (IS_FP4<W>) /* whose scales are all in the first piece's */
            word = Dequantiser<T, W>::pair(word, index % PAIRS, scales[0][half], index / 2);
        else if constexpr (BITS < 16)
            word = Dequantiser<T, W>::pair(word, index % PAIRS, scales[index * 8 / GROUP_MULTIPLE][half]);
        return word;
    }
};

template <DataType W> using WeightType = std::integral_constant<DataType, W>;

/* Calls `body` with a value of T and a constant for W. */
template <typename Body> cudaError_t with_weights(DataType activations, DataType weights, Body body) {
    return with_type(activations, [&](auto element) {
        constexpr DataType OWN = IS_HALF<decltype(element)> ? TYPE_F16 : TYPE_BF16;
        switch (weights) {
        case TYPE_FP8:
            return body(element, WeightType<TYPE_FP8>());
        case TYPE_INT4:
            return body(element, WeightType<TYPE_INT4>());
        case TYPE_INT8:
            return body(element, WeightType<TYPE_INT8>());
        case TYPE_NVFP4:
            return body(element, WeightType<TYPE_NVFP4>());
        case TYPE_MXFP4:
            return body(element, WeightType<TYPE_MXFP4>());
        case TYPE_F16:
        case TYPE_BF16:
        case TYPE_F32:
            break;
        }
        return weights == OWN ? body(element, WeightType<OWN>()) : cudaErrorInvalidValue;
    });
}
