/* CUDA's 16-bit and 8-bit numbers. Each operation is rounded once, to nearest even. */
#pragma once

#include <math.h>
#include <stdint.h>

template <typename To, typename From> inline To same_bits(From from) {
    return __builtin_bit_cast(To, from);
}

/* Rounding to odd first keeps a second rounding, to fewer bits, from going the wrong way. */
inline float round_to_odd(double exact) {
    float near = (float)exact;
    uint32_t bits = same_bits<uint32_t>(near);
    if (near == exact || !isfinite(near))
        return near;
    return same_bits<float>((bits - (fabs(near) > fabs(exact))) | 1);
}

struct __half {
    _Float16 value;

    __half() = default;
    __half(float number) : value((_Float16)number) {
    }
    operator float() const {
        return value;
    }
};

struct __nv_bfloat16 {
    uint16_t bits;

    __nv_bfloat16() = default;
    __nv_bfloat16(float number) {
        uint32_t whole = same_bits<uint32_t>(number);
        bits = isnan(number) ? 0x7FFF : (whole + 0x7FFF + (whole >> 16 & 1)) >> 16;
    }
    operator float() const {
        return same_bits<float>((uint32_t)bits << 16);
    }
};

template <typename T> struct alignas(4) NumberPair {
    T x, y;

    NumberPair() = default;
    NumberPair(T first, T second) : x(first), y(second) {
    }
};
using __half2 = NumberPair<__half>;
using __nv_bfloat162 = NumberPair<__nv_bfloat16>;

inline __half2 __floats2half2_rn(float first, float second) {
    return {first, second};
}

inline __nv_bfloat162 __floats2bfloat162_rn(float first, float second) {
    return {first, second};
}

inline float2 __half22float2(__half2 pair) {
    return {pair.x, pair.y};
}

template <typename T> NumberPair<T> __hfma2(NumberPair<T> a, NumberPair<T> b, NumberPair<T> c) {
    return {round_to_odd((double)a.x * (double)b.x + (double)c.x),
            round_to_odd((double)a.y * (double)b.y + (double)c.y)};
}

template <typename T> NumberPair<T> __hmul2(NumberPair<T> a, NumberPair<T> b) {
    return {(float)a.x * (float)b.x, (float)a.y * (float)b.y};
}

inline float e4m3_value(uint8_t bits) {
    float size = (bits & 0x7F) == 0x7F ? NAN : same_bits<float>((bits & 0x7F) << 20) * 0x1p120f;
    return bits & 0x80 ? -size : size;
}

/* Saturates, as cvt.satfinite does. */
inline uint8_t e4m3_bits(float number) {
    if (isnan(number))
        return 0x7F;
    float size = fminf(fabsf(number), 448), unit = ldexpf(1, ilogbf(fmaxf(size, 0x1p-6f)) - 3);
    return same_bits<uint32_t>(rintf(size / unit) * unit * 0x1p-120f) >> 20 | (signbit(number) ? 0x80 : 0);
}
