/* What the host must know of fp8.cuh. */
#pragma once

#include "device/cuda/kernels/launch.h"

/* An FP8 element whose bits were shifted into their places in f16, or else in bf16, is too small by this. */
NUMERICS_FUNCTION float widened_fp8_scale(bool is_half) {
    return is_half ? 0x1p8f : 0x1p120f;
}
