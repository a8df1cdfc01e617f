/* What the bits of a quantised Tensor stand for, on the host. Part of `device`. */
#pragma once

#include <math.h>
#include <string.h>

#include "tpd/tensor.h"

/* A sign, four bits of exponent with a bias of 7, and three of fraction. */
static inline float widen_e4m3(uint8_t element) {
    int exponent = element >> 3 & 15, fraction = element & 7;
    int units = exponent == 0 ? fraction : (8 + fraction) << (exponent - 1);
    float magnitude = (element & 0x7F) == 0x7F ? NAN : (float)units * 0x1p-9f;
    return element & 0x80 ? -magnitude : magnitude;
}

/* An f32's exponent, but 0 is 2^-127 and 255 is NaN. */
static inline float widen_e8m0(uint8_t exponent) {
    uint32_t bits = (uint32_t)exponent << 23 | (exponent == 0 || exponent == 255) << 22;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static const float e2m1_values[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

/* What a group's elements are multiplied by. */
typedef struct GroupScale {
    uint32_t word; /* of Tensor.scales */
    float row;     /* of Tensor.row_scales, where the type has them */
} GroupScale;

static inline int zero_point_of(DataType type, GroupScale scale) {
    return (int)(scale.word & zero_point_mask(type));
}

/* The factor of the element that is `column` columns into its group. */
static inline float factor_of(DataType type, GroupScale scale, int column) {
    switch (type) {
    case TYPE_NVFP4:
        return widen_e4m3(scale.word >> column / NVFP4_BLOCK * 8) * scale.row;
    case TYPE_MXFP4:
        return widen_e8m0(scale.word >> column / MXFP4_BLOCK * 8);
    case TYPE_FP8:
    case TYPE_INT4:
    case TYPE_INT8: {
        float factor;
        memcpy(&factor, &(uint32_t){scale.word & ~zero_point_mask(type)}, sizeof factor);
        return factor;
    }
    case TYPE_F32:
    case TYPE_F16:
    case TYPE_BF16:
        break;
    }
    wrong_type();
}

static inline unsigned element_at(DataType type, const uint8_t *elements, size_t index) {
    return type_bits(type) == 8 ? elements[index] : elements[index / 2] >> 4 * (index % 2) & 15;
}

/* What the factor multiplies. */
static inline float level_of(DataType type, unsigned element, int zero_point) {
    return type == TYPE_FP8    ? widen_e4m3(element)
           : type_is_fp4(type) ? e2m1_values[element]
                               : (float)((int)element - zero_point);
}
