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

/* Filled with values from -1 to 1 that every type holds exactly. A CPU device's memory is the host's. */
static inline Tensor rig_tensor(Rig *rig, DataType type, int rows, int columns) {
    size_t count = (size_t)rows * columns;
    AUTO_FREE float *values = allocate(count, sizeof *values);
    for (size_t i = 0; i < count; i++) {
        rig->random = rig->random * 1664525 + 1013904223;
        values[i] = (float)(rig->random >> 24) / 128 - 1;
    }
    Tensor tensor = tensor_of(rig->ops->allocate(rig->device, count * type_size(type)), type, rows, columns);
    convert_elements(tensor.data, type, values, TYPE_F32, count);
    return tensor;
}

static inline double element(Tensor tensor, int row, int column) {
    float value;
    size_t index = (size_t)row * tensor.columns + column;
    convert_elements(&value, TYPE_F32, (char *)tensor.data + index * type_size(tensor.type), tensor.type, 1);
    return value;
}

/* Unlike cmocka's own, this one fails for NaN. */
#define assert_near(actual, expected, tolerance)                                                             \
    do {                                                                                                     \
        if (!(fabs((double)(actual) - (expected)) <= (tolerance)))                                           \
            fail_msg("%.9g is not %.9g", (double)(actual), (double)(expected));                              \
    } while (0)
