/* What the files of the CPU backend share: the open device, and its operations as DeviceOps describes them.
 */
#pragma once

#include "device/cpu/kernels.h"
#include "device/cpu/pool.h"

typedef struct Mapping {
    void *address;
    size_t bytes;
} Mapping;

/* A finished step that has not been polled yet. */
typedef struct StepResults {
    int count;
    Sampled *samples; /* [limits.samples] */
} StepResults;

typedef struct Cpu {
    Device device; /* first, so that a Device is its Cpu */
    DeviceOptions options;
    const Kernels *kernels;
    Pool *pool;

    Mapping kept;
    Mapping *mappings;
    size_t mapping_count;
    size_t mapping_capacity;
    float *scratch; /* [threads][scratch_floats] */
    size_t scratch_floats;
    float *gathered_logits; /* [ranks][samples][vocabulary_rows] */

    const Step *step;
    const Steering *steering;
    int32_t *last_tokens; /* [limits.sequences]: what was last drawn for each slot */
    StepResults results[STEPS_IN_FLIGHT];
    uint64_t steps_ended;
    uint64_t steps_polled;
} Cpu;

static inline Cpu *cpu_of(Device *device) {
    return (Cpu *)device;
}

/* A row of an f32 tensor. */
static inline float *row_of(Tensor tensor, int row) {
    return (float *)tensor.data + (size_t)row * tensor.columns;
}

static inline float *cpu_scratch(const Cpu *cpu, int thread) {
    return cpu->scratch + thread * cpu->scratch_floats;
}

/* ---- device.c */

/* False once the device has failed. A raised fault flag fails it. */
bool cpu_is_working(Cpu *cpu);
/* pool_run(), unless the device has failed. */
void cpu_run(Cpu *cpu, PoolTask *task, void *context, int count);
/* The collectives, counted in the rank's Progress. */
bool cpu_sum_over_ranks(Cpu *cpu, Tensor values);
bool cpu_gather_from_ranks(Cpu *cpu, Tensor values, float *gathered);

/* ---- memory.c */

DeviceMemory cpu_host_memory(const char *root); /* `root` is "", or where a test keeps its /proc and /sys */

/* ---- keep.c */

void *cpu_keep_new(Device *device, size_t bytes, int *descriptor);
void *cpu_keep_adopt(Device *device, size_t bytes, int descriptor);
bool cpu_keep_seal(Device *device, uint64_t *checksum);
void cpu_keep_release(Device *device);

/* ---- rows.c */

void cpu_normalize(float *out, const float *in, int count, Norm norm);
void cpu_gather(Device *device, Tensor out, Tensor table, int first_id);
void cpu_reduce_norm(Device *device, const Junction *junction);
void cpu_select(Device *device, Tensor out, Tensor in);

/* ---- matmul.c */

void cpu_matmul(Device *device, Tensor out, Tensor in, Tensor weight, const float *bias);
void cpu_gated_matmul(Device *device, Tensor out, Tensor in, Tensor weight);

/* ---- attention.c */

void cpu_rope_store(Device *device, Tensor qkv, const Attention *attention);
void cpu_attend(Device *device, Tensor out, Tensor qkv, const Attention *attention, StepKind kind);

/* ---- sample.c */

void cpu_sample(Device *device, Tensor logits, int vocabulary);
