/* The inner loops in plain C. */
#include <math.h>

#include "device/cpu/kernels.h"

enum {
    LANES = 8,         /* independent sums, which a compiler may keep in vector registers */
    DEPTH_BLOCK = 512, /* weights converted at a time */
};

static float dot(const float *left, const float *right, int count) {
    float lanes[LANES] = {0};
    int at = 0;
    for (; at + LANES <= count; at += LANES)
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane] += left[at + lane] * right[at + lane];
    float sum = 0;
    for (; at < count; at++)
        sum += left[at] * right[at];
    for (int lane = 0; lane < LANES; lane++)
        sum += lanes[lane];
    return sum;
}

static void multiply(const Product *product) {
    size_t depth = product->depth, element = type_size(product->weight_type);
    for (int output = 0; output < product->outputs; output++) {
        for (size_t at = 0; at < depth; at += DEPTH_BLOCK) {
            float weights[DEPTH_BLOCK];
            int count = (int)MIN(depth - at, DEPTH_BLOCK);
            convert_elements(weights, TYPE_F32,
                             (const char *)product->weight + (output * depth + at) * element,
                             product->weight_type, count);
            for (int row = 0; row < product->rows; row++) {
                float *out = &product->out[row * product->out_stride + output];
                *out = (at > 0 ? *out : 0) + dot(product->in + row * product->in_stride + at, weights, count);
            }
        }
    }
}

static void expand(float *out, const uint8_t *elements, DataType type, GroupScale scale, int count) {
    int zero_point = zero_point_of(type, scale);
    for (int at = 0; at < count; at += NVFP4_BLOCK) { /* the least that any scale is for */
        float factor = factor_of(type, scale, at);
        for (int i = at; i < at + NVFP4_BLOCK; i++)
            out[i] = level_of(type, element_at(type, elements, i), zero_point) * factor;
    }
}

static void gate(float *out, const float *gates, const float *ups, int count) {
    for (int i = 0; i < count; i++)
        out[i] = gates[i] / (1 + expf(-gates[i])) * ups[i];
}

static float find_largest(const float *in, int count) {
    float largest = in[0];
    for (int i = 1; i < count; i++)
        largest = MAX(largest, in[i]);
    return largest;
}

static float exponentiate(float *out, const float *in, int count, float largest, float scale) {
    double sum = 0;
    for (int i = 0; i < count; i++) {
        out[i] = expf((in[i] - largest) * scale);
        sum += out[i];
    }
    return (float)sum;
}

static void accumulate(float *sum, const float *weights, const float *rows, int count, int size) {
    for (int row = 0; row < count; row++)
        for (int i = 0; i < size; i++)
            sum[i] += weights[row] * rows[row * size + i];
}

static void decay_and_add(float *matrix, float decay, const float *left, const float *right, int count,
                          int size) {
    for (int row = 0; row < count; row++)
        for (int i = 0; i < size; i++)
            matrix[row * size + i] = decay * matrix[row * size + i] + left[row] * right[i];
}

static bool is_supported(void) {
    return true;
}

const Kernels kernels_portable = {
    .name = "portable",
    .is_supported = is_supported,
    .multiply = multiply,
    .expand = expand,
    .gate = gate,
    .find_largest = find_largest,
    .exponentiate = exponentiate,
    .accumulate = accumulate,
    .decay_and_add = decay_and_add,
};
