/* The rule by which a token is drawn, shared by every backend so that they draw alike.
 *
 * Logit edits, if any, come first. A token's distance is then (largest logit - its logit) / temperature, in
 * nats.
 *  1. Tokens at SAMPLING_REACH or beyond are out: all together they hold less than 1e-8 of the probability.
 *  2. top_k keeps the nearest buckets of distance that together hold at least k tokens.
 *  3. top_p keeps, of those, the nearest buckets that together hold at least that share of their mass.
 *  4. min_p keeps, of those, the tokens whose distance is at most -log(min_p).
 *  5. The kept token with the largest noise - distance wins (the Gumbel-max trick); the lowest id on a tie.
 *
 * Buckets and masses are integers, so sums do not depend on their order and every rank gets the same token.
 * The noise is a function of the seed, the position and the id, so there is no state to save. */
#pragma once

#include <math.h>
#include <stdbool.h>

#include "tpd/step.h"

#ifdef __CUDACC__
#define SAMPLING_FUNCTION static inline __device__
#else
#define SAMPLING_FUNCTION static inline
#endif

enum {
    SAMPLING_REACH = 32,
    SAMPLING_DIGIT_BITS = 11, /* a bucket number is two digits, each found with one histogram */
    SAMPLING_DIGITS = 1 << SAMPLING_DIGIT_BITS,
    SAMPLING_BUCKETS = SAMPLING_DIGITS * SAMPLING_DIGITS,
};

/* Greedy takes the largest logit; the lowest id on a tie. */
SAMPLING_FUNCTION bool sampling_is_greedy(const Sampling *sampling) {
    return sampling->temperature < 1e-6f || sampling->top_k == 1;
}

/* The result stays finite, or minus infinity for a token that a mask has ruled out. */
SAMPLING_FUNCTION float sampling_change(float logit, LogitChange change) {
    float changed = (logit > 0 ? logit / change.divisor : logit * change.divisor) + change.shift;
    return logit == -INFINITY ? logit : fminf(fmaxf(changed, -1e30f), 1e30f);
}

SAMPLING_FUNCTION float sampling_distance(float logit, float largest, float inverse_temperature) {
    return (largest - logit) * inverse_temperature;
}

/* SAMPLING_BUCKETS for a token that is out of reach. */
SAMPLING_FUNCTION uint32_t sampling_bucket(float distance) {
    return (uint32_t)(fminf(distance, SAMPLING_REACH) * ((float)SAMPLING_BUCKETS / SAMPLING_REACH));
}

/* The likeliest token has 2^40, so the sum over any vocabulary fits. */
SAMPLING_FUNCTION uint64_t sampling_mass(float distance) {
    return (uint64_t)(expf(-distance) * 0x1p40f);
}

/* How much of `total` top_p asks for; at least 1, so that the likeliest token is always kept. */
SAMPLING_FUNCTION uint64_t sampling_mass_wanted(uint64_t total, float top_p) {
    uint64_t wanted = (uint64_t)((double)total * top_p);
    return wanted > 0 ? wanted : 1;
}

/* The last bucket that min_p keeps. */
SAMPLING_FUNCTION uint32_t sampling_min_p_bucket(float min_p) {
    uint32_t bucket = min_p > 0 ? sampling_bucket(fabsf(logf(min_p))) : (uint32_t)SAMPLING_BUCKETS;
    return bucket < SAMPLING_BUCKETS ? bucket : SAMPLING_BUCKETS - 1;
}

/* The output function of SplitMix64. */
SAMPLING_FUNCTION uint64_t sampling_mix(uint64_t value) {
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9u;
    value = (value ^ value >> 27) * 0x94D049BB133111EBu;
    return value ^ value >> 31;
}

SAMPLING_FUNCTION uint64_t sampling_stream(uint64_t seed, int32_t position) {
    return sampling_mix(sampling_mix(seed) + (uint64_t)position);
}

SAMPLING_FUNCTION uint64_t sampling_bits(uint64_t stream, int32_t id) {
    return sampling_mix(stream + ((uint64_t)id + 1) * 0x9E3779B97F4A7C15u);
}

/* Gumbel noise. Its upper tail comes from the smallest uniform values, where floats are dense, so an
 * unlikely token wins as rarely as it should even among 100,000 of them. */
SAMPLING_FUNCTION float sampling_noise(uint64_t stream, int32_t id) {
    uint64_t bits = sampling_bits(stream, id);
    float uniform = fminf(((float)(bits >> 16) + 0.5f) * 0x1p-48f, 0x1.fffffep-1f);
    return -logf(-log1pf(-uniform));
}
