/* What the files of the CPU backend share: the open device, and its operations as DeviceOps describes them.
 */
#pragma once

#include <math.h>

#include "device/cpu/kernels.h"
#include "device/cpu/thread_pool.h"
#include "device/rounds.h"

typedef struct Mapping {
    void *address;
    size_t bytes;
} Mapping;

/* A finished step that has not been polled yet. */
typedef struct StepResults {
    uint64_t rows_hash;
    int count;
    Sampled *samples; /* [max_step_results()] */
} StepResults;

/* out = in * weight^T + bias, or the GLU of the two halves of that. */
typedef struct Matmul {
    Tensor out;
    Tensor in;
    Tensor weight;
    const float *bias;
    Glu glu;
    int first_block; /* for cpu_multiply_all() to fill in */
} Matmul;

typedef enum MatmulKind {
    MATMUL_PLAIN,
    MATMUL_GATED,
} MatmulKind;

/* One of the experts that a row goes to. */
typedef struct Choice {
    int expert;
    float weight;
    int place; /* among all choices, sorted by expert */
} Choice;

/* What moe() works in. */
typedef struct MoeScratch {
    Choice *choices;  /* [tokens][chosen_experts] */
    int *ends;        /* [experts]: the place after each one's last */
    Matmul *products; /* [experts] */
    float *sorted;    /* [place][hidden]: the experts' inputs, and later their results */
    float *gated;     /* [place][expert_width] */
} MoeScratch;

typedef struct Sampler Sampler;

typedef struct RoundScratch {
    Step *step;           /* a copy of the step or the pass */
    DraftCursor *cursors; /* [limits.sequences] */
    Sampled *drawn;       /* [limits.samples]: by a pass */
} RoundScratch;

typedef struct Cpu {
    Device device; /* first, so that a Device is its Cpu */
    DeviceOptions options;
    const Kernels *kernels;
    ThreadPool *pool;

    Mapping kept[KEPT_COUNT];
    Mapping *mappings;
    size_t mapping_count;
    size_t mapping_capacity;
    float *scratch; /* [threads][scratch_floats] */
    size_t scratch_floats;
    Sampler *sampler;
    MoeScratch moe;
    RoundScratch rounds;
    float *rounded; /* [tokens][widest_input()], with FP8 activations */

    const Step *step;
    const LogitEdits *edits;
    int32_t *last_tokens; /* what was last drawn for each slot, and then for a drafter */
    StepResults results[STEPS_IN_FLIGHT];
    uint64_t rows_hash;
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

static inline float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

static inline float *cpu_scratch(const Cpu *cpu, int thread) {
    return cpu->scratch + thread * cpu->scratch_floats;
}

/* ---- device.c */

/* False once the device has failed. A raised fault flag fails it. */
bool cpu_is_working(Cpu *cpu);
/* thread_pool_run(), unless the device has failed. */
void cpu_run(Cpu *cpu, ParallelBody *task, void *context, int count);
/* Collectives are counted in the rank's Progress. A failure is the communicator's, and fails the device. */
bool cpu_enter_collective(Cpu *cpu);
bool cpu_leave_collective(Cpu *cpu, bool succeeded, const Error *error);
bool cpu_sum_over_ranks(Cpu *cpu, Tensor values);

/* ---- memory.c */

DeviceMemory cpu_host_memory(const char *root); /* `root` is "", or where a test keeps its /proc and /sys */

/* ---- keep.c */

void *cpu_keep_new(Device *device, Kept which, size_t bytes, int *descriptor);
void *cpu_keep_adopt(Device *device, Kept which, size_t bytes, int descriptor);
bool cpu_keep_seal(Device *device, uint64_t *checksum);
void cpu_keep_release(Device *device, Kept which);
void cpu_stamp(Device *device, Stamping how, const UnitExtent *extents, int count);

/* ---- rows.c */

void cpu_normalize(float *out, const float *in, int count, Norm norm); /* its weight may be NULL */
void cpu_embed(Device *device, Tensor out, Tensor table, int first_id, float scale);
void cpu_normalize_rows(Device *device, Tensor out, Tensor in, Norm norm, float scale);
void cpu_soft_cap(Device *device, Tensor logits, float cap);
void cpu_reduce_add_norm(Device *device, const AddNorm *add_norm);
void cpu_reorder(Device *device, Tensor out, Tensor in, const int32_t *order);
void cpu_select(Device *device, Tensor out, Tensor in);

/* ---- matmul.c */

/* Several products in one run of the pool. */
void cpu_multiply_all(Cpu *cpu, MatmulKind kind, Matmul *products, int count);
void cpu_matmul(Device *device, Tensor out, Tensor in, Tensor weight, const float *bias);
void cpu_matmul_glu(Device *device, Tensor out, Tensor in, Tensor weight, Glu glu);

/* ---- attention.c */

void cpu_attend(Device *device, Tensor out, Tensor qkv, const Attention *attention, StepKind kind);

/* ---- recurrence.c */

size_t cpu_recurrence_scratch_floats(const Recurrence *layer); /* for each thread */
void cpu_delta_net(Device *device, Tensor out, Tensor in, Tensor rates, const Recurrence *layer,
                   StepKind kind);
void cpu_delta_commit(Device *device, const Recurrence *layer);

/* ---- experts.c */

void cpu_moe(Device *device, Tensor out, Tensor in, Tensor scores, const Experts *experts);

/* ---- rounds.c */

void cpu_begin_pass(Device *device, const Step *step); /* or a step */
void cpu_accept_drafts(Device *device);
void cpu_shift_tokens(Device *device);
void cpu_join(Device *device, Tensor out, Tensor in, int first_column, Norm norm);
void cpu_convolve_blocks(Device *device, Tensor values, const BlockConvolution *convolution);
void cpu_propose(Device *device, Tensor logits, int vocabulary, const Selector *selector);

/* ---- sample.c */

Sampler *cpu_sampler_new(Cpu *cpu); /* in the device's memory */
size_t cpu_sampler_message_bytes(const DeviceLimits *limits);
void cpu_sample_into(Cpu *cpu, Tensor logits, int vocabulary, Sampled *results);
void cpu_sample(Device *device, Tensor logits, int vocabulary);
