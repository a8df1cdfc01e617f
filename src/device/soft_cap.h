/* The soft cap of logits, cap * tanh(logit / cap), shared by every backend. It uses only operations that IEEE
 * 754 rounds one way, so all get the same bits, which their libraries' tanhf() would not give. */
#pragma once

#include "device/sampling.h"

/* e^x - 1, for x from 0 to 20: 2^n * e^rest - 1, with Taylor's series for the rest. */
SAMPLING_FUNCTION float soft_cap_expm1(float x) {
    const float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f; /* n * ln2_high is exact */
    int n = (int)(x * (float)M_LOG2E + 0.5f);
    float rest = x - (float)n * ln2_high - (float)n * ln2_low, power = (float)(1 << n);
    float tail = 1.f / 120 + rest * (1.f / 720 + rest * (1.f / 5040));
    float series = rest + rest * rest * (1.f / 2 + rest * (1.f / 6 + rest * (1.f / 24 + rest * tail)));
    return power * series + (power - 1);
}

/* An overflow must reach the sampler. */
SAMPLING_FUNCTION float soft_capped(float logit, float cap) {
    if (!(fabsf(logit) < INFINITY))
        return logit;
    float grown = soft_cap_expm1(fminf(2 * fabsf(logit) / cap, 20)); /* beyond which tanh rounds to 1 */
    return copysignf(cap * (grown / (grown + 2)), logit);
}
