/* Stands in for the toolkit's header. */
#pragma once

#include "numbers.hh"

enum {
    __NV_SATFINITE,
    __NV_E4M3
};

inline uint8_t __nv_cvt_float_to_fp8(float number, int, int) {
    return e4m3_bits(number);
}

inline uint16_t __nv_cvt_float2_to_fp8x2(float2 pair, int, int) {
    return e4m3_bits(pair.x) | e4m3_bits(pair.y) << 8;
}
