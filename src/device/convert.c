/* Conversion between element types on the host. Everything passes through f32, which holds the
 * narrower types exactly. The functions for single elements choose between values and do not branch, so that
 * the compiler turns the loops into vector code. */
#include <string.h>

#include "tpd/device.h"

enum {
    BLOCK = 32 /* elements; a fixed count is what lets gcc vectorise at -O2 */
};

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t choose(bool condition, uint32_t if_true, uint32_t if_false) {
    uint32_t mask = 0u - condition;
    return (if_true & mask) | (if_false & ~mask);
}

static inline uint32_t widen_f16(uint16_t half) {
    uint32_t magnitude = half & 0x7FFFu;
    uint32_t normal = (magnitude << 13) + ((127u - 15) << 23);
    uint32_t subnormal = bits_of((float)(int32_t)magnitude * 0x1p-24f);
    uint32_t finite = choose(magnitude < 0x400, subnormal, normal);
    return (half & 0x8000u) << 16 | choose(magnitude >= 0x7C00, normal | 0x7F800000, finite);
}

/* Drops the low `count` bits, rounding to nearest even. */
static inline uint32_t round_off(uint32_t bits, int count) {
    return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

static inline uint16_t narrow_f16(uint32_t bits) {
    uint32_t magnitude = bits & 0x7FFFFFFF;
    uint32_t normal = round_off(magnitude - ((127u - 15) << 23), 13);
    /* Floats next to 0.5 are as far apart as f16's subnormals, so the addition does the rounding. */
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    uint32_t finite = choose(magnitude < bits_of(0x1p-14f), subnormal, normal);
    uint32_t special = choose(magnitude > 0x7F800000, 0x7E00, 0x7C00);
    return (uint16_t)((bits >> 16 & 0x8000) | choose(magnitude >= bits_of(65536), special, finite));
}

static inline uint16_t narrow_bf16(uint32_t bits) {
    bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    return (uint16_t)choose(is_nan, bits >> 16 | 0x40, round_off(bits, 16));
}

/* In the places of an f16's bits, an FP8's make 1/256 of its value. */
static inline uint32_t widen_fp8(uint8_t byte) {
    return bits_of(float_of(widen_f16((byte & 0x80) << 8 | (byte & 0x7F) << 7)) * 256);
}

static inline uint8_t narrow_fp8(uint32_t bits) {
    uint32_t magnitude = MIN(bits & 0x7FFFFFFF, bits_of(448));
    uint32_t normal = round_off(magnitude - ((127u - 7) << 23), 20);
    uint32_t subnormal = bits_of(float_of(magnitude) + 0x1p14f) - bits_of(0x1p14f); /* as for f16 */
    return (uint8_t)((bits >> 24 & 0x80) | choose(magnitude < bits_of(0x1p-6f), subnormal, normal));
}

/* Sources and destinations go through memcpy() because they may have any alignment. */
static inline void widen_block(uint32_t *wide, const void *source, DataType from) {
    uint16_t narrow[BLOCK];
    memcpy(narrow, source, from == TYPE_FP8 ? BLOCK : sizeof narrow);
    switch (from) {
    case TYPE_F32:
        memcpy(wide, source, BLOCK * sizeof *wide);
        return;
    case TYPE_BF16:
        for (int i = 0; i < BLOCK; i++)
            wide[i] = (uint32_t)narrow[i] << 16;
        return;
    case TYPE_F16:
        for (int i = 0; i < BLOCK; i++)
            wide[i] = widen_f16(narrow[i]);
        return;
    case TYPE_FP8:
        for (int i = 0; i < BLOCK; i++)
            wide[i] = widen_fp8(((const uint8_t *)narrow)[i]);
        return;
    case TYPE_INT4:
    case TYPE_INT8:
    case TYPE_NVFP4:
    case TYPE_MXFP4:
        break;
    }
    wrong_type();
}

static inline void narrow_block(void *destination, DataType to, const uint32_t *wide) {
    uint16_t narrow[BLOCK];
    switch (to) {
    case TYPE_F32:
        memcpy(destination, wide, BLOCK * sizeof *wide);
        return;
    case TYPE_BF16:
        for (int i = 0; i < BLOCK; i++)
            narrow[i] = narrow_bf16(wide[i]);
        memcpy(destination, narrow, sizeof narrow);
        return;
    case TYPE_F16:
        for (int i = 0; i < BLOCK; i++)
            narrow[i] = narrow_f16(wide[i]);
        memcpy(destination, narrow, sizeof narrow);
        return;
    case TYPE_FP8:
        for (int i = 0; i < BLOCK; i++)
            ((uint8_t *)destination)[i] = narrow_fp8(wide[i]);
        return;
    case TYPE_INT4:
    case TYPE_INT8:
    case TYPE_NVFP4:
    case TYPE_MXFP4:
        break;
    }
    wrong_type();
}

static inline void convert_block(void *destination, DataType to, const void *source, DataType from) {
    uint32_t wide[BLOCK];
    widen_block(wide, source, from);
    narrow_block(destination, to, wide);
}

void convert_elements(void *destination, DataType to, const void *source, DataType from, size_t count) {
    if (to == from) {
        memcpy(destination, source, count * type_size(to));
        return;
    }
    char *output = destination;
    const char *input = source;
    for (; count >= BLOCK; count -= BLOCK, output += BLOCK * type_size(to), input += BLOCK * type_size(from))
        convert_block(output, to, input, from);
    if (count > 0) {
        uint32_t rest[BLOCK] = {0};
        memcpy(rest, input, count * type_size(from));
        convert_block(rest, to, rest, from);
        memcpy(output, rest, count * type_size(to));
    }
}
