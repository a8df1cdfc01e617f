/* A lone row of activations in shared memory, and its product with one line of each of 16 weight rows.
 *
 * Widening 4-bit weights properly takes longer than reading them. So here quantised weights reach the tensor
 * cores as bare f16 numbers, and scales and zero points are applied to the sums. The row is prepared to suit:
 * each piece of 32 columns is brought into f16's range by a power of two. */
#pragma once

#include "async.cuh"

constexpr int SEGMENT_BYTES = 16; /* of a weight row, with a single scale */
constexpr int LINE_BYTES = 8 * SEGMENT_BYTES;

/* Over the lanes whose numbers differ only in the bits from FIRST up to below END. */
template <int FIRST, int END> __device__ float2 sum_between(float2 values) {
    for (int distance = FIRST; distance < END; distance *= 2)
        values = {values.x + __shfl_xor_sync(ALL_LANES, values.x, distance),
                  values.y + __shfl_xor_sync(ALL_LANES, values.y, distance)};
    return values;
}

/* ---- Bare weights. Those of 16 bits stay as they are. */

__device__ inline uint4 bare(Stored<16> stored) {
    return {stored.words[0], stored.words[1], stored.words[2], stored.words[3]};
}

__device__ inline uint4 bare(Stored<8> stored) {
    auto two = [](uint16_t bytes) {
        uint32_t pair;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
        return pair;
    };
    return {two(stored.words[0]), two(stored.words[0] >> 16), two(stored.words[1]),
            two(stored.words[1] >> 16)};
}

/* Masked where they lie, elements are subnormal numbers: 2^-24 of their value, and the odd ones 2^-20.
 * Element i is paired with i + 4. */
__device__ inline uint4 bare(Stored<4> stored) {
    uint32_t word = stored.words[0];
    return {word & 0x000F000F, word & 0x00F000F0, word >> 8 & 0x000F000F, word >> 8 & 0x00F000F0};
}

/* ---- The row */

struct alignas(8) Piece {
    float factor; /* from a sum of bare products to a true one, but for the scale */
    float sum;    /* of the activations, for the zero point */
};

/* Rows are padded with zeroes to whole lines and whole warps. */
__host__ __device__ constexpr int padded_packs(int columns) {
    return blocks_for(columns, WARP * PACK) * WARP;
}

/* There is room for a gap after every 8 packs. */
constexpr int lone_row_bytes(int columns) {
    return padded_packs(columns) / 8 * (9 * sizeof(uint4) + 2 * sizeof(Piece));
}

/* One line of a lane's pair of weight rows, in shared memory. */
struct Line {
    const char *weights[2]; /* of the upper and the lower row */
    const float *scales[2]; /* likewise; segment s has the one at (first_segment + s) >> scale_shift */
    int first_segment;
    int scale_shift;
};

template <typename T, int BITS> class LoneRow {
  public:
    __device__ LoneRow(void *memory, int pack_count)
        : packs(static_cast<uint4 *>(memory)), pieces(reinterpret_cast<Piece *>(packs + pack_count / 8 * 9)) {
    }

    /* A warp puts 32 neighbouring packs together. */
    __device__ void put(int index, uint4 pack) const {
        if constexpr (BITS < 16) {
            const float2 pairs[] = {split_pair<T>(pack.x), split_pair<T>(pack.y), split_pair<T>(pack.z),
                                    split_pair<T>(pack.w)};
            float largest = 0, sum = 0;
            for (float2 pair : pairs) {
                largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
                sum += pair.x + pair.y;
            }
            for (int distance = 1; distance < 4; distance *= 2) {
                largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
                sum += __shfl_xor_sync(ALL_LANES, sum, distance);
            }
            /* The largest ends up just above 2^14. */
            int exponent = min(max((__float_as_int(largest) >> 23) - 127 - 14, -100), 100);
            if (index % 4 == 0)
                pieces[index / 4] = {power_of_two(BITS == 4 ? exponent + 24 : exponent), sum};
            pack = arrange(pairs, power_of_two(-exponent));
        }
        packs[place_of(index)] = pack;
    }

    /* Adds a lane's part of the sums of its pair of weight rows, lane / 4. The line begins at pack `first`.
     *
     * Of the tensor cores' 8 rows of activations, each gets one segment and zeroes elsewhere, so the
     * segments' sums stay apart: lane t of a pair reads segments t and t + 4, and is handed their sums. Odd
     * pairs take the two in the other order, against bank conflicts. */
    __device__ void add_line(float2 &total, unsigned first, const Line &line) const {
        unsigned pair = threadIdx.x % WARP / 4, own = threadIdx.x % 4;
        uint4 in[PACKS] = {};
#pragma unroll
        for (int pack = 0; pack < PACKS; pack++)
            if (pair / 2 == own)
                in[pack] = packs[place_of(first) + place_of((pair % 2 * 4 + own) * PACKS) + pack];
#pragma unroll
        for (unsigned turn = 0; turn < 2; turn++) {
            unsigned second = pair % 2 ^ turn, segment = second * 4 + own;
            uint4 upper = reinterpret_cast<const uint4 *>(line.weights[0])[segment];
            uint4 lower = reinterpret_cast<const uint4 *>(line.weights[1])[segment];
            float sums[4] = {};
#pragma unroll
            for (int pack = 0; pack < PACKS; pack++)
                multiply_packs<std::conditional_t<BITS == 16, T, __half>>(
                    sums, bare(pack_in<BITS>(upper, pack)), bare(pack_in<BITS>(lower, pack)), in[pack]);
            float2 sum = second ? float2{sums[1], sums[3]} : float2{sums[0], sums[2]};
            if constexpr (BITS < 16) {
                Piece piece = pieces[first / 4 + segment * PACKS / 4];
                int scale = (line.first_segment + segment) >> line.scale_shift;
                sum = {weigh(sum.x, piece, line.scales[0][scale]),
                       weigh(sum.y, piece, line.scales[1][scale])};
            }
            total = {total.x + sum.x, total.y + sum.y};
        }
    }

  private:
    static constexpr int PACKS = SEGMENT_BYTES / BITS; /* of activations, for one segment */
    uint4 *packs;
    Piece *pieces;

    /* A gap after each half line avoids bank conflicts. */
    __device__ static unsigned place_of(unsigned pack) {
        return BITS == 16 ? pack : pack + pack / (4 * PACKS);
    }

    __device__ static float power_of_two(int exponent) {
        return __int_as_float((exponent + 127) << 23);
    }

    /* In the order of bare(), and making up for its odd elements. */
    __device__ static uint4 arrange(const float2 (&pairs)[4], float factor) {
        auto two = [](float first, float second, float by) {
            return make_pair<__half>(first * by, second * by);
        };
        if (BITS == 8)
            return {two(pairs[0].x, pairs[0].y, factor), two(pairs[1].x, pairs[1].y, factor),
                    two(pairs[2].x, pairs[2].y, factor), two(pairs[3].x, pairs[3].y, factor)};
        return {two(pairs[0].x, pairs[2].x, factor), two(pairs[0].y, pairs[2].y, factor / 16),
                two(pairs[1].x, pairs[3].x, factor), two(pairs[1].y, pairs[3].y, factor / 16)};
    }

    __device__ static float weigh(float sum, Piece piece, float scale) {
        if (BITS == 8)
            return sum * piece.factor * scale;
        uint32_t bits = __float_as_uint(scale);
        return (sum * piece.factor - (float)(bits & ZERO_POINT_MASK) * piece.sum) *
               __uint_as_float(bits & ~ZERO_POINT_MASK);
    }
};
