/* The backend interface: what the one forward pass needs of a CPU or a GPU.
 *
 * A Device belongs to the thread that opened it. Operations only enqueue. The first error sticks in
 * `error`, and later operations do nothing. Whatever changes between steps is read from the step given to
 * begin_step(), so on a device with graphs the same operations replay for any step that fits their shapes.
 * Tensors there may have more rows than the step; the extra rows hold rubbish and reach no result. */
#pragma once

#include <string.h>

#include "tpd/base.h"
#include "tpd/card.h"
#include "tpd/comm.h"
#include "tpd/config.h"
#include "tpd/stamp.h"
#include "tpd/step.h"
#include "tpd/tensor.h"
#include "tpd/tower_ops.h"

typedef enum StepKind {
    STEP_DECODE, /* every sequence has one row */
    STEP_MIXED,
} StepKind;

enum {
    MAX_ATTENTION_SHAPES = 2 * MAX_PAGE_GROUPS /* a drafter may have other queries for the same pages */
};

/* What decides how a GPU divides a layer's attention among its blocks. */
typedef struct AttentionShape {
    int heads;
    int kv_heads;
    int head_size;
    int window;
} AttentionShape;

/* The largest shapes that one rank will use, from which a backend sizes its scratch memory. */
typedef struct DeviceLimits {
    int tokens;      /* rows in a step */
    int sequences;   /* slots, and sequences in a step */
    int samples;     /* in a step */
    int context;     /* positions in a sequence */
    int drafts;      /* in a round; 0 without speculation */
    int page_groups; /* cache groups that hold KV pages; 0 counts as 1 */
    int hidden;
    int feed_forward; /* the widest that matmul_glu() gives; may be 0 where all layers have experts */
    int heads;
    int kv_heads;
    int head_size;
    int attention_count; /* of different shapes */
    AttentionShape attentions[MAX_ATTENTION_SHAPES];
    bool has_fp8_cache;
    int experts; /* 0 without any */
    int chosen_experts;
    int expert_width;
    Recurrence recurrence;    /* its sizes alone; all 0 without recurrent layers */
    Switch fp8_activations;   /* off without FP8 weights; automatic only if the checkpoint declares them */
    unsigned quantised_types; /* a bit for each DataType that config.json declares */
    bool has_drafter;         /* with weights, whose head may be TYPE_INT8 whatever is declared */
    int reordered;            /* the widest that reorder() gives to a quantised product; 0 without any */
    int vocabulary_rows;      /* this rank's, with padding */
} DeviceLimits;

/* Its index among the limits' shapes, or their count. */
static inline int find_attention(const DeviceLimits *limits, AttentionShape shape) {
    int index = 0;
    while (index < limits->attention_count && memcmp(&limits->attentions[index], &shape, sizeof shape) != 0)
        index++;
    return index;
}

/* Of a dense product. */
static inline int widest_input(const DeviceLimits *limits) {
    int mixed = MAX(limits->heads * limits->head_size,
                    limits->recurrence.value_heads * limits->recurrence.value_size);
    return MAX(MAX(limits->hidden, limits->feed_forward), MAX(mixed, limits->reordered));
}

/* The most entries in Step.pages. */
static inline size_t max_step_pages(const DeviceLimits *limits) {
    return (size_t)limits->sequences * divide_up(limits->context, PAGE_TOKENS) * MAX(limits->page_groups, 1);
}

/* The most results of a step. */
static inline size_t max_step_results(const DeviceLimits *limits) {
    return (size_t)limits->samples + STEP_MAX_ROUNDS;
}

/* A backend reports its own memory as the host's available memory, or the GPU's. */
typedef struct DeviceMemory {
    size_t free;
    size_t total;
} DeviceMemory;

typedef enum StepState {
    STEP_RUNNING,
    STEP_DONE,
    STEP_FAILED,
} StepState;

enum {
    UPLOAD_MAX_BYTES = 16 << 20
};

/* The allocations that can outlive the process. */
typedef enum Kept {
    KEPT_WEIGHTS, /* adopted read-only */
    KEPT_CACHE,
    KEPT_COUNT,
} Kept;

typedef struct Device Device;

typedef struct DeviceOps {
    /* ---- Memory. Allocations are zeroed, aligned to 256 bytes, and last until close(). NULL sets `error`.
     */
    DeviceMemory (*memory)(Device *device);
    void *(*allocate)(Device *device, size_t bytes);
    /* Returns host memory to fill with at most UPLOAD_MAX_BYTES, which upload_end() sends on. */
    void *(*upload_begin)(Device *device, void *destination, size_t bytes);
    void (*upload_end)(Device *device);
    /* Waits for all earlier work, watching the fault flag. False if it failed or the flag was raised. */
    bool (*download)(Device *device, void *host, const void *source, size_t bytes);

    /* ---- Steps. At most STEPS_IN_FLIGHT are between begin_step() and a poll that says STEP_DONE. */
    void (*begin_step)(Device *device, const Step *step); /* `step` stays unchanged until it is done */
    void (*edit_logits)(Device *device, const LogitEdits *edits); /* likewise; before sample() */
    void (*end_step)(Device *device);
    /* About the oldest step. When done, `results` is filled: [step_result_count()]. */
    StepState (*poll_step)(Device *device, Sampled *results);

    /* ---- Operations. Activations have the device's activation type unless a comment says f32. The weight
     * of any product may be quantised. */

    /* Once for each matrix that a product or embed() will read, after its upload: puts it, with its scales,
     * into the order that the backend likes. NULL where that is the order of tensor.h. */
    void (*pack)(Device *device, Tensor weight);
    /* out[row] = table[id of the row - first_id] * scale, or zeroes when another rank has that id. */
    void (*embed)(Device *device, Tensor out, Tensor table, int first_id, float scale);
    /* out[row][j] = in[row][order[j]], or zero where that is negative. `order` is [out.columns] of weights'
     * memory, and out.columns a multiple of GROUP_MULTIPLE. */
    void (*reorder)(Device *device, Tensor out, Tensor in, const int32_t *order);
    /* out = in * weight^T + bias. weight is [out.columns][in.columns]; bias is [out.columns] or NULL;
     * out may be f32. */
    void (*matmul)(Device *device, Tensor out, Tensor in, Tensor weight, const float *bias);
    /* out = glu(in * gate^T, in * up^T). weight is the gate's rows, then as many up rows. */
    void (*matmul_glu)(Device *device, Tensor out, Tensor in, Tensor weight, Glu glu);
    /* Counts as one collective, even with one rank. */
    void (*reduce_add_norm)(Device *device, const AddNorm *add_norm);
    /* reduce_add_norm() and then matmul() or matmul_glu(), which a backend may fuse. */
    void (*norm_matmul)(Device *device, Tensor out, const AddNorm *add_norm, Tensor weight,
                        const float *bias);
    void (*norm_glu)(Device *device, Tensor gated, const AddNorm *add_norm, Tensor weight, Glu glu);
    /* out = RMSNorm(f32 in) * scale. It is no collective. */
    void (*normalize)(Device *device, Tensor out, Tensor in, Norm norm, float scale);
    /* RoPE, the KV write, and causal attention over each sequence's pages. out is [rows][heads][head_size].
     * qkv is [rows][heads + 2 * kv_heads][head_size], and where attention is gated, each row ends in as many
     * gates as it has queries. Its queries may be turned in place, and the rest of a sequence's last page may
     * be cleared. */
    void (*attend)(Device *device, Tensor out, Tensor qkv, const Attention *attention, StepKind kind);
    /* Gated DeltaNet, from the convolution to the gated norm. in is [rows][channels, then a gate for each
     * value], and may be spoilt. f32 `rates` is [rows][value_heads of b, as many of a, then padding].
     * out is [rows][value_heads][value_size]. */
    void (*delta_net)(Device *device, Tensor out, Tensor in, Tensor rates, const Recurrence *recurrence,
                      StepKind kind);
    /* out = the sum of each row's chosen experts over `in`, weighted by the softmax of f32 `scores`, which is
     * [rows][count, then padding]. With a shared expert, `out` comes holding its result, which joins the sum
     * weighted by the sigmoid of scores[row][count]. */
    void (*moe)(Device *device, Tensor out, Tensor in, Tensor scores, const Experts *experts);
    /* Each of the f32 `logits` becomes cap * tanh(itself / cap), unless it is not finite. */
    void (*soft_cap)(Device *device, Tensor logits, float cap);
    /* Folds the step's f32 rows into `rows_hash`. */
    void (*hash_rows)(Device *device, Tensor rows);
    /* out[i] = in[the row of sample i]. */
    void (*select)(Device *device, Tensor out, Tensor in);
    /* Answers each StepSample from the ranks' shards of f32 logits, [samples][vocabulary_rows] each, of which
     * the first `vocabulary` count. With several ranks it is one collective. A drawn token is remembered for
     * its slot (0 if none could be drawn). */
    void (*sample)(Device *device, Tensor logits, int vocabulary);
    const TowerOps *tower; /* NULL where there are none */

    /* ---- Speculation, by the rules in src/device/rounds.h. begin_step() resolves a step's rounds. */

    /* After sample(): finds which drafts stand. */
    void (*accept_drafts)(Device *device);
    /* After that: writes the states of the rounds with drafts, from the records that delta_net() left. */
    void (*delta_commit)(Device *device, const Recurrence *recurrence);
    /* After sample(): gives each row the id of the token that follows it. */
    void (*shift_tokens)(Device *device);
    /* Once in a step at most: later operations read this pass instead. The step's results stay as they are.
     */
    void (*begin_pass)(Device *device, const Step *pass);
    /* In a pass: as sample(), but what is drawn or selected becomes its rounds' proposals. */
    void (*propose)(Device *device, Tensor logits, int vocabulary, const Selector *selector);
    /* out[row][first_column + j] = in[row][j], where `out` has that column. A norm with a weight is applied
     * to `in` first. `in` may be f32, and `first_column` negative. */
    void (*join)(Device *device, Tensor out, Tensor in, int first_column, Norm norm);
    void (*convolve_blocks)(Device *device, Tensor values,
                            const BlockConvolution *convolution); /* in place */

    /* ---- Graphs, where `has_graphs`. Operations between the two calls are recorded instead of run. */
    void (*capture_begin)(Device *device);
    int (*capture_end)(Device *device);
    void (*replay)(Device *device, int graph);
    /* Also ends any wait for a peer's memory. An NCCL abort waits for this. */
    void (*destroy_graphs)(Device *device);

    /* ---- Memory that can outlive the process, where `can_keep`. It lives for as long as anyone holds
     * its descriptor. These return NULL, without an error, when the driver or the descriptor will not do. */
    void *(*keep_new)(Device *device, Kept which, size_t bytes, int *descriptor);
    void *(*keep_adopt)(Device *device, Kept which, size_t bytes, int descriptor);
    /* Makes the weights read-only, and gives a checksum of all of them. */
    bool (*keep_seal)(Device *device, uint64_t *checksum);
    void (*keep_release)(Device *device, Kept which);
    /* Takes a checksum of each extent with its seed. `extents` is host memory, and free again on return. It
     * is never captured in a graph. */
    void (*stamp)(Device *device, Stamping how, const UnitExtent *extents, int count);

    /* ---- Sums straight through the peers' memory, where DeviceOptions.peer_all_reduce asked for them. */
    /* Every rank makes this call, with a barrier after it. Gives the most that `peer_rows` may be, which is 0
     * if the memory cannot be mapped. */
    int (*link_peers)(Device *device, Device *const *all);
    /* Waits for all earlier work. False if that took over `patience_s`: then nothing waits for a peer again.
     */
    bool (*await_peers)(Device *device, double patience_s);

    /* The device-fault drill. */
    void (*sabotage)(Device *device);
    void (*close)(Device *device);
} DeviceOps;

struct Device {
    const DeviceOps *ops;
    char description[96];
    DataType weight_type; /* what matrices are converted to as they load */
    DataType activation_type;
    uint64_t identity; /* of the hardware, whatever its ordinal */
    uint64_t packing;  /* differs wherever pack() may order weights differently */
    uint64_t
        arithmetic; /* differs wherever one build may give different bits: kernels, libraries, settings */
    bool has_fp8_activations; /* it runs tensors that take FP8 */
    bool has_graphs;
    bool can_keep;
    /* Sums of at most so many rows go through peer memory, and if that is any, so do the sampler's exchanges.
     * The same on all ranks, and settled before any graph of the model is captured. */
    int peer_rows;
    uint64_t rows_hash; /* of all steps up to the last that a poll found done */
    bool failed;
    bool comm_failed; /* the error is the communicator's */
    Error error;
};

typedef struct DeviceOptions {
    DeviceName name;
    DataType stored_type; /* of the checkpoint's matrices */
    DeviceLimits limits;
    int threads;           /* CPU: for this rank, its own included */
    Comm *comm;            /* not connected yet; the device uses it from its first collective on */
    bool peer_all_reduce;  /* link_peers() will follow */
    bool has_unlike_peers; /* so it takes the kernels that every card has */
    Progress *progress;
    const Fault *fault;
} DeviceOptions;

/* A kind of device, before any is open. */
typedef struct Backend {
    int default_step_tokens;
    float row_cost; /* roughly what each row adds to a small step, as a share of a step with one */
    /* Where untouched memory costs nothing, how much the prefix cache may keep by default; else 0. */
    size_t idle_cache_bytes;
    /* Such as "driver 13.0, runtime 13.0", once count() has found a device; NULL if there is nothing to say.
     */
    const char *version;
    /* How many there are; 0 sets the error, with the cause. */
    int (*count)(Error *error);
    /* These two are NULL but for GPUs. The first fails for one that is too old. */
    bool (*describe)(int index, Card *card, Error *error);
    bool (*reaches)(int index, int peer); /* it claims that it can write to the peer's memory */
    CommGroup *(*new_group)(const Config *config, int rank_count, const DeviceLimits *limits, Error *error);
    Device *(*open)(const DeviceOptions *options, Error *error);
} Backend;

/* What planning must know of the CUDA backend even where it is absent. */
enum {
    GPU_STEP_TOKENS = 2048
};

/* The tensor cores take 16 bits; f32 weights become bf16, which has their range. */
static inline DataType gpu_type_for(DataType stored_type) {
    return stored_type == TYPE_F16 ? TYPE_F16 : TYPE_BF16;
}

/* src/device/interface.mk gives the program and libtpd-cuda.so a digest of the headers that they share. */
#ifndef TPD_INTERFACE
#define TPD_INTERFACE "unknown"
#endif

/* For DEVICE_CUDA, loads libtpd-cuda.so from beside the program or from ../lib/tpd. */
const Backend *backend_load(DeviceKind kind, Error *error);

/* What the process may still have of the host's memory. The page cache counts as free. */
DeviceMemory device_host_memory(void);

/* Records the device's first error. */
PRINTF(3) void device_fail(Device *device, ErrorKind kind, const char *format, ...);
void device_fail_in_comm(Device *device, const Error *error);
/* The fused operations, made of their parts. */
void device_norm_matmul(Device *device, Tensor out, const AddNorm *add_norm, Tensor weight,
                        const float *bias);
void device_norm_glu(Device *device, Tensor gated, const AddNorm *add_norm, Tensor weight, Glu glu);
/* Copies host memory of any size to the device. */
void device_upload(Device *device, void *destination, const void *source, size_t bytes);
/* Converts between element types on the host, rounding to nearest even. FP8 has no scale here, and saturates.
 */
void convert_elements(void *destination, DataType to, const void *source, DataType from, size_t count);
