/* The inner loops for x86 processors with AVX2, FMA and F16C. Only these functions are compiled for them, so
 * the program still starts on any other. Rows that are no multiple of eight long go to the portable kernels.
 */
#include "device/cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#define KERNEL static __attribute__((target("avx2,fma,f16c")))
/* Inlined and unrolled, so that constant arguments leave one loop for each type and tile, with its sums in
 * registers. */
#define PART KERNEL inline __attribute__((always_inline))

/* A tile's twelve sums, three inputs and one weight fill the sixteen registers. */
enum {
    LANES = 8,
    TILE_ROWS = 3,
    TILE_OUTPUTS = 4,
};

/* ---- Products */

PART __m256 load_weights(const char *source, DataType type) {
    /* A bf16 is the upper half of an f32. The load does the broadcast, which leaves one shuffle. */
    const __m256i spread = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1, 0x0908, -1,
                                             0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
    __m128i halves = _mm_loadu_si128((const __m128i *)source);
    switch (type) {
    case TYPE_F32:
        return _mm256_loadu_ps((const float *)source);
    case TYPE_F16:
        return _mm256_cvtph_ps(halves);
    case TYPE_BF16:
        return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), spread));
    case QUANTISED_TYPES:
        break;
    }
    wrong_type();
}

/* The sum of each vector's lanes. All four are added in the same order. */
PART __m128 sum_four(__m256 a, __m256 b, __m256 c, __m256 d) {
    __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    return _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1));
}

PART __m256i first_lanes(int count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

/* `rows` rows from `first_row`, by TILE_OUTPUTS from `first_output`. A tile that overhangs the last output
 * computes that one again instead, and does not store it. */
PART void multiply_tile(const Product *product, DataType type, int first_row, int rows, int first_output) {
    size_t depth = product->depth, element = type_size(type);
    int outputs = MIN(product->outputs - first_output, TILE_OUTPUTS);
    const float *in = product->in + first_row * product->in_stride;
    const char *weights[TILE_OUTPUTS];
#pragma GCC unroll 8
    for (int i = 0; i < TILE_OUTPUTS; i++)
        weights[i] = (const char *)product->weight + (first_output + MIN(i, outputs - 1)) * depth * element;
    const char *next_tile = weights[0] + TILE_OUTPUTS * depth * element;

    __m256 sums[TILE_ROWS][TILE_OUTPUTS] = {0};
    for (size_t at = 0; at < depth; at += LANES) {
        /* The processor's own prefetcher loses track of four short streams. Later rows find them cached. */
        if (first_row == 0)
            __builtin_prefetch(next_tile + at * element * TILE_OUTPUTS);
        __m256 inputs[TILE_ROWS];
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++)
            inputs[row] = _mm256_loadu_ps(in + row * product->in_stride + at);
#pragma GCC unroll 8
        for (int i = 0; i < TILE_OUTPUTS; i++) {
            __m256 weight = load_weights(weights[i] + at * element, type);
#pragma GCC unroll 8
            for (int row = 0; row < rows; row++)
                sums[row][i] = _mm256_fmadd_ps(inputs[row], weight, sums[row][i]);
        }
    }

#pragma GCC unroll 8
    for (int row = 0; row < rows; row++) {
        float *out = product->out + (first_row + row) * product->out_stride + first_output;
        __m128 four = sum_four(sums[row][0], sums[row][1], sums[row][2], sums[row][3]);
        if (outputs == TILE_OUTPUTS)
            _mm_storeu_ps(out, four);
        else
            _mm_maskstore_ps(out, _mm256_castsi256_si128(first_lanes(outputs)), four);
    }
}

PART void multiply_rows(const Product *product, DataType type, int row) {
    for (int output = 0; output < product->outputs; output += TILE_OUTPUTS) {
        if (product->rows - row == 1)
            multiply_tile(product, type, row, 1, output);
        else if (product->rows - row == 2)
            multiply_tile(product, type, row, 2, output);
        else
            multiply_tile(product, type, row, TILE_ROWS, output);
    }
}

/* The first rows have a call of their own, so that no inner loop has to ask whether to prefetch. */
PART void multiply_as(const Product *product, DataType type) {
    multiply_rows(product, type, 0);
    for (int row = TILE_ROWS; row < product->rows; row += TILE_ROWS)
        multiply_rows(product, type, row);
}

KERNEL void multiply(const Product *product) {
    if (product->depth % LANES != 0) {
        kernels_portable.multiply(product);
        return;
    }
    switch (product->weight_type) {
    case TYPE_F32:
        multiply_as(product, TYPE_F32);
        return;
    case TYPE_F16:
        multiply_as(product, TYPE_F16);
        return;
    case TYPE_BF16:
        multiply_as(product, TYPE_BF16);
        return;
    case QUANTISED_TYPES:
        break;
    }
    wrong_type();
}

/* ---- Quantised weights */

/* An FP8's sign, exponent and fraction, put in the places of an f16's, make 1/256 of its value. */
PART __m256 load_fp8(const uint8_t *elements) {
    __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)elements)), 7);
    /* Bit 14 has become a copy of the sign. It must be 1 for a NaN, where adding one carries into it, and
     * else 0. */
    __m128i carried = _mm_and_si128(_mm_add_epi16(halves, _mm_set1_epi16(1 << 7)), _mm_set1_epi16(1 << 14));
    return _mm256_mul_ps(_mm256_cvtph_ps(_mm_xor_si128(halves, carried)), _mm256_set1_ps(256));
}

/* Each lane's element is in its lowest four bits, under the later ones. */
PART __m256i spread_nibbles(const uint8_t *elements) {
    int32_t word;
    memcpy(&word, elements, sizeof word);
    return _mm256_srlv_epi32(_mm256_set1_epi32(word), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}

PART __m256 load_fp4(const uint8_t *elements) {
    __m256i nibbles = spread_nibbles(elements);
    __m256 magnitudes = _mm256_permutevar8x32_ps(_mm256_loadu_ps(e2m1_values), nibbles); /* by three bits */
    __m256i signs = _mm256_slli_epi32(_mm256_srli_epi32(nibbles, 3), 31);
    return _mm256_or_ps(magnitudes, _mm256_castsi256_ps(signs));
}

PART __m256 load_levels(const uint8_t *elements, DataType type, int zero_point) {
    if (type == TYPE_FP8)
        return load_fp8(elements);
    if (type_is_fp4(type))
        return load_fp4(elements);
    __m256i integers = type == TYPE_INT8 ? _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)elements))
                                         : _mm256_and_si256(spread_nibbles(elements), _mm256_set1_epi32(15));
    return _mm256_cvtepi32_ps(_mm256_sub_epi32(integers, _mm256_set1_epi32(zero_point)));
}

PART void expand_as(float *out, const uint8_t *elements, DataType type, GroupScale scale, int count) {
    int zero_point = zero_point_of(type, scale), block = type_is_fp4(type) ? fp4_block(type) : count;
    for (int first = 0; first < count; first += block) {
        __m256 factor = _mm256_set1_ps(factor_of(type, scale, first));
        for (int at = first; at < first + block; at += LANES) {
            __m256 levels = load_levels(elements + elements_size(type, at), type, zero_point);
            _mm256_storeu_ps(out + at, _mm256_mul_ps(levels, factor));
        }
    }
}

KERNEL void expand(float *out, const uint8_t *elements, DataType type, GroupScale scale, int count) {
    switch (type) {
    case TYPE_FP8:
        expand_as(out, elements, TYPE_FP8, scale, count);
        return;
    case TYPE_INT4:
        expand_as(out, elements, TYPE_INT4, scale, count);
        return;
    case TYPE_INT8:
        expand_as(out, elements, TYPE_INT8, scale, count);
        return;
    case TYPE_NVFP4:
        expand_as(out, elements, TYPE_NVFP4, scale, count);
        return;
    case TYPE_MXFP4:
        expand_as(out, elements, TYPE_MXFP4, scale, count);
        return;
    case TYPE_F32:
    case TYPE_F16:
    case TYPE_BF16:
        break;
    }
    wrong_type();
}

/* ---- Exponentials */

/* e^x as 2^n * e^r, where |r| <= ln(2) / 2 makes seven terms of the series enough for a float. The result is
 * 0 below -80, which keeps slow subnormals out of later sums, and stops growing at 88. NaN stays NaN. */
PART __m256 exponential(__m256 x) {
    static const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    const __m256 least = _mm256_set1_ps(-80);
    __m256 vanishes = _mm256_cmp_ps(x, least, _CMP_LT_OQ);
    x = _mm256_min_ps(_mm256_set1_ps(88), _mm256_max_ps(least, x));

    __m256i n = _mm256_cvtps_epi32(_mm256_mul_ps(x, _mm256_set1_ps(0x1.715476p0f))); /* x / ln(2) */
    __m256 whole = _mm256_cvtepi32_ps(n);
    __m256 r = _mm256_fnmadd_ps(whole, _mm256_set1_ps(0x1.62e43p-1f), x); /* ln(2), then its rounding error */
    r = _mm256_fnmadd_ps(whole, _mm256_set1_ps(-0x1.05c61p-29f), r);

    __m256 series = _mm256_set1_ps(1.f / 5040);
#pragma GCC unroll 8
    for (size_t i = 0; i < COUNT_OF(terms); i++)
        series = _mm256_fmadd_ps(series, r, _mm256_set1_ps(terms[i]));
    __m256i power = _mm256_slli_epi32(_mm256_add_epi32(n, _mm256_set1_epi32(127)), 23);
    return _mm256_andnot_ps(vanishes, _mm256_mul_ps(series, _mm256_castsi256_ps(power)));
}

/* These two touch no more than `count` floats. */
PART __m256 load_up_to(const float *source, int count) {
    return count >= LANES ? _mm256_loadu_ps(source) : _mm256_maskload_ps(source, first_lanes(count));
}

PART void store_up_to(float *destination, int count, __m256 values) {
    if (count >= LANES)
        _mm256_storeu_ps(destination, values);
    else
        _mm256_maskstore_ps(destination, first_lanes(count), values);
}

KERNEL void gate(float *out, const float *gates, const float *ups, int count) {
    for (int at = 0; at < count; at += LANES) {
        __m256 x = load_up_to(gates + at, count - at);
        __m256 divisor = _mm256_add_ps(_mm256_set1_ps(1), exponential(_mm256_sub_ps(_mm256_setzero_ps(), x)));
        store_up_to(out + at, count - at,
                    _mm256_mul_ps(_mm256_div_ps(x, divisor), load_up_to(ups + at, count - at)));
    }
}

KERNEL float find_largest(const float *in, int count) {
    __m256 lanes = _mm256_set1_ps(in[0]);
    int at = 0;
    for (; at + LANES <= count; at += LANES)
        lanes = _mm256_max_ps(lanes, _mm256_loadu_ps(in + at));
    float largest = in[0];
    for (; at < count; at++)
        largest = MAX(largest, in[at]);
    for (int lane = 0; lane < LANES; lane++)
        largest = MAX(largest, lanes[lane]);
    return largest;
}

KERNEL float exponentiate(float *out, const float *in, int count, float largest, float scale) {
    __m256d sums = _mm256_setzero_pd(); /* floats would lose a vocabulary's worth of small terms */
    for (int at = 0; at < count; at += LANES) {
        __m256 x = _mm256_sub_ps(load_up_to(in + at, count - at), _mm256_set1_ps(largest));
        __m256 y = exponential(_mm256_mul_ps(x, _mm256_set1_ps(scale)));
        y = _mm256_and_ps(y, _mm256_castsi256_ps(first_lanes(count - at)));
        store_up_to(out + at, count - at, y);
        __m128 pairs = _mm_add_ps(_mm256_castps256_ps128(y), _mm256_extractf128_ps(y, 1));
        sums = _mm256_add_pd(sums, _mm256_cvtps_pd(pairs));
    }
    return (float)((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

/* ---- Weighted sums of rows */

/* The first `vectors` * LANES columns. */
PART void accumulate_strip(float *sum, const float *weights, const float *rows, int count, size_t size,
                           size_t vectors) {
    __m256 sums[8];
#pragma GCC unroll 8
    for (size_t i = 0; i < vectors; i++)
        sums[i] = _mm256_loadu_ps(sum + i * LANES);
    for (int row = 0; row < count; row++) {
        __m256 weight = _mm256_set1_ps(weights[row]);
#pragma GCC unroll 8
        for (size_t i = 0; i < vectors; i++)
            sums[i] = _mm256_fmadd_ps(weight, _mm256_loadu_ps(rows + row * size + i * LANES), sums[i]);
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < vectors; i++)
        _mm256_storeu_ps(sum + i * LANES, sums[i]);
}

KERNEL void accumulate(float *sum, const float *weights, const float *rows, int count, int size) {
    if (size % LANES != 0) {
        kernels_portable.accumulate(sum, weights, rows, count, size);
        return;
    }
    int at = 0;
    for (; at + 8 * LANES <= size; at += 8 * LANES)
        accumulate_strip(sum + at, weights, rows + at, count, size, 8);
    for (; at < size; at += LANES)
        accumulate_strip(sum + at, weights, rows + at, count, size, 1);
}

KERNEL void decay_and_add(float *matrix, float decay, const float *left, const float *right, int count,
                          int size) {
    if (size % LANES != 0) {
        kernels_portable.decay_and_add(matrix, decay, left, right, count, size);
        return;
    }
    for (int row = 0; row < count; row++, matrix += size) {
        __m256 factor = _mm256_set1_ps(left[row]);
        for (int at = 0; at < size; at += LANES) {
            __m256 added = _mm256_mul_ps(factor, _mm256_loadu_ps(right + at));
            _mm256_storeu_ps(matrix + at,
                             _mm256_fmadd_ps(_mm256_set1_ps(decay), _mm256_loadu_ps(matrix + at), added));
        }
    }
}

static bool is_supported(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

const Kernels kernels_avx2 = {
    .name = "avx2",
    .is_supported = is_supported,
    .multiply = multiply,
    .expand = expand,
    .gate = gate,
    .find_largest = find_largest,
    .exponentiate = exponentiate,
    .accumulate = accumulate,
    .decay_and_add = decay_and_add,
};
#endif
