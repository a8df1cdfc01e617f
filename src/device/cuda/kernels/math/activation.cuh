/* Functions of one number. The usual ones spend more on subnormal numbers than on the rest. */
#pragma once

#include "device/cuda/kernels/common/common.cuh"

__device__ inline float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

__device__ inline float sigmoid(float value) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power_of_two(value * (float)-M_LOG2E)));
    return result;
}

__device__ inline float silu(float value) {
    return value * sigmoid(value);
}

/* What RMSNorm multiplies by. */
__device__ inline float inverse_rms(float squares, int count, float epsilon) {
    return rsqrtf(__fdividef(squares, (float)count) + epsilon);
}
