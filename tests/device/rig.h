/* One CPU rank, opened as the engine would open it, for tests that drive DeviceOps. */
#pragma once

#include <math.h>
#include <stdlib.h>

#include "unit.h"

#include "device/cpu/cpu.h"

typedef struct Rig {
    Progress progress;
    Fault fault;
    CommGroup *group;
    Comm *comm;
    Device *device;
    const DeviceOps *ops;
    Step *step;
    uint32_t random;
} Rig;

/* `kernels` is a value for TPD_CPU_KERNELS. */
static inline Rig *rig_open(const char *kernels, int threads) {
    const DeviceLimits limits = {
        .tokens = 128,
        .sequences = 64,
        .samples = 64,
        .context = 128,
        .hidden = 128,
        .heads = 8,
        .experts = 12,
        .chosen_experts = 4,
        .expert_width = 64,
        .recurrence = {.key_size = 32, .value_size = 72},
        .vocabulary_rows = 4096,
    };
    Error error;
    Rig *rig = allocate(1, sizeof *rig);
    rig->step = allocate(1, step_size(64));
    rig->group = cpu_backend.new_group(NULL, 1, &limits, &error);
    assert_succeeds(rig->group, error);
    rig->comm = comm_new(rig->group, 0, &rig->fault);
    DeviceOptions options = {
        .limits = limits,
        .threads = threads,
        .comm = rig->comm,
        .progress = &rig->progress,
        .fault = &rig->fault,
    };
    setenv("TPD_CPU_KERNELS", kernels, 1);
    rig->device = cpu_backend.open(&options, &error);
    assert_succeeds(rig->device && comm_connect(rig->comm, &error), error);
    rig->ops = rig->device->ops;
    return rig;
}

static inline void rig_close(Rig *rig) {
    comm_disconnect(rig->comm);
    rig->ops->close(rig->device);
    comm_free(rig->comm);
    comm_group_free(rig->group);
    free(rig->step);
    free(rig);
}

static inline uint8_t rig_byte(Rig *rig) {
    rig->random = rig->random * 1664525 + 1013904223;
    return rig->random >> 24;
}

/* Filled with values from -1 to 1 that every type holds exactly. A CPU device's memory is the host's. */
static inline Tensor rig_tensor(Rig *rig, DataType type, int rows, int columns) {
    size_t count = (size_t)rows * columns;
    AUTO_FREE float *values = allocate(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)rig_byte(rig) / 128 - 1;
    Tensor tensor = tensor_of(rig->ops->allocate(rig->device, count * type_size(type)), type, rows, columns);
    convert_elements(tensor.data, type, values, TYPE_F32, count);
    return tensor;
}

static inline Tensor rig_copy(Rig *rig, Tensor tensor) {
    size_t bytes = elements_size(tensor.type, (size_t)tensor.rows * tensor.columns);
    tensor.data = memcpy(rig->ops->allocate(rig->device, bytes), tensor.data, bytes);
    return tensor;
}

static inline Tensor rig_fp4(Rig *rig, Tensor tensor) {
    tensor.group = fp4_group(tensor.type);
    size_t count = (size_t)tensor.rows * tensor_groups(tensor) * sizeof(float);
    uint8_t *scales = rig->ops->allocate(rig->device, count);
    float *row_scales = rig->ops->allocate(rig->device, tensor.rows * sizeof(float));
    for (size_t i = 0; i < count; i++)
        scales[i] = tensor.type == TYPE_NVFP4 ? rig_byte(rig) % 0x7F : 124 - rig_byte(rig) % 8;
    for (int row = 0; row < tensor.rows; row++)
        row_scales[row] = (float)rig_byte(rig) / (1 << 20);
    tensor.scales = (const float *)scales;
    tensor.row_scales = row_scales;
    return tensor;
}

/* Weights from -1 to 1 that a float holds exactly, with every zero point and every element but NaN. 4-bit
 * floats have groups of their own. */
static inline Tensor rig_quantised(Rig *rig, DataType type, int rows, int columns, int group) {
    size_t count = (size_t)rows * columns;
    uint8_t *elements = rig->ops->allocate(rig->device, elements_size(type, count));
    for (size_t i = 0; i < elements_size(type, count); i++) {
        elements[i] = rig_byte(rig);
        elements[i] -= type == TYPE_FP8 && (elements[i] & 0x7F) == 0x7F;
    }
    if (type_is_fp4(type))
        return rig_fp4(rig, tensor_of(elements, type, rows, columns));
    float *scales = rig->ops->allocate(rig->device, count / group * sizeof(float));
    for (size_t i = 0; i < count / group; i++) {
        scales[i] = ((float)rig_byte(rig) - 127.5f) / (type == TYPE_INT4 ? 2048 : 65536);
        *(uint8_t *)&scales[i] |= type == TYPE_FP8 ? 0 : rig_byte(rig) % (type == TYPE_INT4 ? 17 : 256);
    }
    return (Tensor){elements, type, rows, columns, group, scales, NULL, false};
}

/* A sign, then an exponent with the usual bias, then a fraction. */
static inline double small_float(int code, int exponent_bits, int fraction_bits) {
    int exponent = (code >> fraction_bits) % (1 << exponent_bits), bias = (1 << (exponent_bits - 1)) - 1;
    double fraction = ldexp(code % (1 << fraction_bits), -fraction_bits);
    double magnitude = exponent ? ldexp(1 + fraction, exponent - bias) : ldexp(fraction, 1 - bias);
    return code >> (exponent_bits + fraction_bits) ? -magnitude : magnitude;
}

static inline double quantised_element(Tensor tensor, int row, int column) {
    const uint8_t *elements =
        (uint8_t *)tensor.data + elements_size(tensor.type, (size_t)row * tensor.columns);
    int code = type_bits(tensor.type) == 8 ? elements[column] : elements[column / 2] >> column % 2 * 4 & 15;
    const float *scales = tensor.scales + (size_t)row * tensor_groups(tensor);
    if (tensor.type == TYPE_NVFP4)
        return small_float(code, 2, 1) * small_float(((const uint8_t *)scales)[column / 16], 4, 3) *
               tensor.row_scales[row];
    if (tensor.type == TYPE_MXFP4)
        return ldexp(small_float(code, 2, 1), ((const uint8_t *)scales)[column / 32] - 127);
    float scale = scales[column / tensor.group];
    if (tensor.type == TYPE_FP8)
        return small_float(code, 4, 3) * scale;
    int zero_point = *(uint8_t *)&scale & (tensor.type == TYPE_INT4 ? 31 : 255);
    *(uint8_t *)&scale -= zero_point;
    return (double)(code - zero_point) * scale;
}

static inline double element(Tensor tensor, int row, int column) {
    size_t index = (size_t)row * tensor.columns + column;
    if (type_is_quantised(tensor.type))
        return quantised_element(tensor, row, column);
    float value;
    convert_elements(&value, TYPE_F32, (char *)tensor.data + index * type_size(tensor.type), tensor.type, 1);
    return value;
}

static inline double dot(Tensor in, int row, Tensor weight, int output) {
    double sum = 0;
    for (int i = 0; i < in.columns; i++)
        sum += element(in, row, i) * element(weight, output, i);
    return sum;
}

static inline double logistic(double x) {
    return 1 / (1 + exp(-x));
}

#define WITH_BOTH_KERNELS(test)                                                                              \
    cmocka_unit_test_prestate(test, ""), cmocka_unit_test_prestate(test, "portable")

/* Unlike cmocka's own, this one fails for NaN. */
#define assert_near(actual, expected, tolerance)                                                             \
    do {                                                                                                     \
        if (!(fabs((double)(actual) - (expected)) <= (tolerance)))                                           \
            fail_msg("%.9g is not %.9g", (double)(actual), (double)(expected));                              \
    } while (0)
