/* The launchers: the border between the backend's C and its kernels. Each enqueues one kernel. Pointers are
 * to device memory. tpd/device.h says what the operations compute. */
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#if CUDA_VERSION < 12000
#error "tpd needs version 12 or later of the CUDA Toolkit"
#endif

#include "device/sampling.h"
#include "tpd/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct Hardware {
    int multiprocessors;
    int max_shared_bytes;                           /* for one block, apart from a little static memory */
    bool is_hopper;                                 /* and may use the kernels that run nowhere else */
    __typeof__(cuTensorMapEncodeTiled) *map_tensor; /* the driver's */
} Hardware;

typedef struct Launch {
    Hardware hardware;
    cudaStream_t stream;
    const Step *step;
    /* The kernel may start while the one before it, also ours, is still running (Hopper and later). */
    bool overlap;
} Launch;

/* Once for each device, before any launch. They let kernels use their shared memory, and load those that are
 * not captured in graphs: loading one later could deadlock with a collective that is running. */
cudaError_t prepare_attention(DataType type, int head_size, bool gated);
cudaError_t prepare_thin(DataType type, Hardware hardware);
cudaError_t prepare_tiled(DataType type);
cudaError_t prepare_cross(void);
cudaError_t prepare_upkeep(void);
/* Whether the code that runs on this GPU was compiled to wait for an overlapped kernel. */
bool kernels_can_overlap(void);

/* ---- Progress. `count` is on the device; the other two are host memory that the watchdog reads. */

typedef struct Counters {
    unsigned long long *count;
    unsigned long long *entered;
    unsigned long long *left;
} Counters;

/* Flags: which side of a collective a kernel reports. */
typedef enum CollectiveMark {
    MARK_ENTER = 1,
    MARK_LEAVE = 2,
    MARK_BOTH = 3,
} CollectiveMark;

cudaError_t launch_cross(Launch launch, Counters counters, CollectiveMark mark);

/* ---- Rows */

cudaError_t launch_embed(Launch launch, Tensor out, Tensor table, int first_id, const int32_t *last_tokens);
cudaError_t launch_select(Launch launch, Tensor out, Tensor in);
cudaError_t launch_reorder(Launch launch, Tensor out, Tensor in, const int32_t *order);

enum {
    MAX_HEAD_SIZE = 256
};

/* The usual RoPE, which has a kernel of its own and can end a product. */
static inline bool rope_is_plain(const Attention *attention) {
    return !attention->gated && attention->rotary == attention->head_size && attention->head_size <= 128 &&
           attention->amplitude == 1;
}

cudaError_t launch_rope_store(Launch launch, Tensor qkv, Attention attention);

/* ---- The residual and its norm */

/* `partial` has been summed over the ranks. */
cudaError_t launch_norm(Launch launch, AddNorm add_norm, Counters counters, CollectiveMark mark);

enum {
    PEER_MAX_ROWS = 16
};

/* What the other ranks write into one rank's memory. Rows follow it: [2][PEER_MAX_ROWS][ranks][hidden]. */
typedef struct Mailbox {
    unsigned sent[PEER_MAX_ROWS];                /* how many times this rank has sent each row */
    unsigned received[PEER_MAX_ROWS][MAX_RANKS]; /* and each rank has, to here */
} Mailbox;

typedef struct Peers {
    int rank;
    int count;
    Mailbox *mailboxes[MAX_RANKS];
    const unsigned *give_up; /* host memory: once it is set, nothing waits for a peer */
} Peers;

/* Sums `partial` over the ranks too. */
cudaError_t launch_peer_norm(Launch launch, AddNorm add_norm, Counters counters, Peers peers);

/* ---- Products. With 16-bit weights, cuBLASLt does those of more than THIN_MAX_ROWS rows. */

enum {
    THIN_MAX_ROWS = 16,
    THIN_MAX_FUSED_ROWS = 4,
    THIN_MAX_NORM_COLUMNS = 8192
};

/* Where blocks that split one sum meet: floats for each block, and counters that are 0 between kernels. */
typedef struct SplitScratch {
    float *partials;
    unsigned *arrivals;
} SplitScratch;

typedef enum ThinEnding {
    ENDING_PLAINLY,
    ENDING_WITH_GATE,
    ENDING_WITH_ROPE, /* rope_is_plain(). Except in launch_wide(), only after a fused norm, and heads have
                         none. */
} ThinEnding;

/* A product for our own kernels. Only launch_tiled() and launch_wide() take many rows. */
typedef struct Thin {
    Tensor out;
    Tensor in;
    Tensor weight;     /* both sides are multiples of 8 */
    const float *bias; /* not with the gate */
    ThinEnding ending;
    Attention attention;
    /* Instead of reading `in`, does what launch_norm() would with these. */
    bool normalizes;
    AddNorm add_norm;
    Counters counters;
    CollectiveMark mark;
} Thin;

bool thin_can_normalize(Hardware hardware, Tensor in);
cudaError_t launch_thin(Launch launch, Thin thin);
cudaError_t launch_add_bias(Launch launch, Tensor values, const float *bias);
/* `both` is [rows][gate, up][out.columns]. */
cudaError_t launch_gate(Launch launch, Tensor out, Tensor both);

/* ---- Products with quantised weights, and those of experts, whose weights may have any type */

enum {
    NARROW_MAX_ROWS = 8,
    NARROW_MAX_STAGED_COLUMNS = 16384,
    TILED_MAX_ROWS = 256, /* with more, and without Hopper, it pays to expand the weights for cuBLASLt */
    TILE_ROWS = 64,
    TILE_WEIGHT_ROWS = 128,
    TILED_BLOCKS_EACH = 2, /* for each multiprocessor, where the columns are split among blocks */
    QUANTISED_MAX_COLUMNS = 1 << 16,
};

/* One of a row's chosen experts. Choice c belongs to row c / chosen. */
typedef struct Choice {
    int32_t expert;
    float weight;
} Choice;

typedef struct Routes {
    Choice *choices; /* [rows][chosen] */
    int32_t *counts; /* [experts]: zeroes, except between launch_route() and launch_combine() */
    int32_t *lists;  /* [experts][list_capacity]: the choices of each, in no order */
    int list_capacity;
} Routes;

/* Makes a product one of experts: `out` has a row for each choice, and `weight` is the first expert's. */
typedef struct Grouping {
    int experts; /* 0 for an ordinary product */
    int chosen;
    int sharing; /* so many choices in a row read one row of `in` */
    Routes routes;
} Grouping;

/* Whether a narrow product can have the norm inside. */
static inline bool narrow_can_normalize(Tensor in) {
    return in.rows == 1 && in.columns <= NARROW_MAX_STAGED_COLUMNS;
}

/* Up to NARROW_MAX_ROWS rows. With experts, each choice reads its expert by itself. */
cudaError_t launch_narrow(Launch launch, Thin thin, Grouping grouping);
/* Any number of rows, without a norm or RoPE. The scratch has a tile of floats and a counter for each block.
 */
cudaError_t launch_tiled(Launch launch, Thin thin, Grouping grouping, SplitScratch scratch);
/* Writes quantised weights out in 16 bits. */
cudaError_t launch_expand(Launch launch, Tensor out, Tensor weight);

/* ---- Products that only Hopper runs */

enum {
    WIDE_TILE_ROWS = 256 /* at most, by TILE_WEIGHT_ROWS */
};

cudaError_t prepare_ring(DataType type, Hardware hardware);
cudaError_t prepare_wide(DataType type);
/* Whether these activations fit beside the ring. */
bool ring_takes(Tensor in);
/* One row, or one row's choices of experts, with weights of any type. A norm inside also writes `normed`. */
cudaError_t launch_ring(Launch launch, Thin thin, Grouping grouping);
/* Any number of rows and quantised weights, without a norm, and not into f32. RoPE needs heads of
 * TILE_WEIGHT_ROWS. The scratch has a tile of floats and two counters for each multiprocessor. */
cudaError_t launch_wide(Launch launch, Thin thin, SplitScratch scratch);

/* ---- Around the experts' products */

enum {
    MAX_EXPERTS = 512,
    MAX_CHOSEN_EXPERTS = 32
};

cudaError_t launch_route(Launch launch, Tensor scores, Experts experts, Routes routes);
/* `results` has a row for each choice. */
cudaError_t launch_combine(Launch launch, Tensor out, Tensor results, Tensor scores, Experts experts,
                           Routes routes);

/* ---- Gated DeltaNet: convolve; the delta rule for single rows, and in two kernels for chunks; gate_norm */

enum {
    MAX_RECURRENT_SIZE = 128, /* of a key or a value, which are multiples of 8 */
    MAX_TAPS = 4,
    RUN_TOKENS = 16, /* of a chunk, that go through the delta rule together */
};

/* Of one token and value head. */
typedef struct DeltaRates {
    float log_decay;
    float strength; /* of the update */
} DeltaRates;

/* How the tokens of one run bear on one another, for one value head. The matrices have the activation type.
 */
typedef struct DeltaRun {
    uint16_t updates[RUN_TOKENS][RUN_TOKENS]; /* token i's update, from the errors of the run's first state */
    uint16_t results[RUN_TOKENS][RUN_TOKENS]; /* token i's result, from the updates */
    float decays_until[RUN_TOKENS];           /* from the start of the run, the token's own included */
    float decays_after[RUN_TOKENS];           /* to the end of the run */
} DeltaRun;

/* Each chunk may leave its last run partly empty. */
static inline int delta_run_count(int rows) {
    return rows / RUN_TOKENS + STEP_MAX_PREFILLS;
}

typedef struct Delta {
    Recurrence layer;
    Tensor out;
    Tensor in;
    Tensor rates;
    /* Scratch. */
    void *mixed;             /* [rows][channels], of the activation type; results replace the values */
    DeltaRates *token_rates; /* [rows][value_heads] */
    DeltaRun *runs;          /* [delta_run_count()][value_heads] */
} Delta;

cudaError_t launch_convolve(Launch launch, Delta delta);
cudaError_t launch_delta_singles(Launch launch, Delta delta, int max_sequences);
cudaError_t launch_solve_runs(Launch launch, Delta delta);
cudaError_t launch_delta_chunks(Launch launch, Delta delta);
cudaError_t launch_gate_norm(Launch launch, Delta delta);

/* ---- Attention. A query is one head of one row; the queries that share a KV head are served together. */

enum {
    SPLIT_QUERIES = 16, /* in one block of the kernel for single rows */
    SPLIT_WARPS = 4,
    MAX_SPLITS = 64,    /* of one sequence's context */
    TILE_QUERIES = 128, /* in one block of the kernel for chunks */
};

/* One block's work, for each KV head. The host lays these out for each step. */
typedef struct AttentionWork {
    StepSequence sequence; /* row_count is 0 where there is no work */
    int32_t part;          /* which split of the context, or which tile of the queries */
    int32_t part_count;
} AttentionWork;

/* The scratch has SPLIT_QUERIES * (head size + 2) floats and a counter for each block. */
cudaError_t launch_attend_singles(Launch launch, Tensor out, Tensor qkv, Attention attention,
                                  const AttentionWork *work, int work_count, SplitScratch scratch);
cudaError_t launch_attend_chunks(Launch launch, Tensor out, Tensor qkv, Attention attention,
                                 const AttentionWork *work, int work_count);

/* ---- Sampling */

typedef struct Logits {
    const float *values; /* [rank][rows][columns] */
    int rows;
    int columns;
    int vocabulary;
} Logits;

enum {
    SAMPLE_MAX_CREW = 16,
    SAMPLE_HISTOGRAMS = 4 /* two each for top-k and top-p */
};

/* Where the blocks that share a row meet. It starts as zeroes. */
typedef struct SampleScratch {
    unsigned arrivals;
    unsigned meetings;
    int2 exchanged[2][SAMPLE_MAX_CREW];
    unsigned long long histograms[SAMPLE_HISTOGRAMS][SAMPLING_DIGITS];
} SampleScratch;

typedef struct Sampler {
    SampleScratch *scratch; /* [rows] */
    const LogitEdits *edits;
    float *edited;        /* scratch: [rows][vocabulary, rounded up to 4] */
    Sampled *results;     /* [rows] */
    int32_t *last_tokens; /* [slots] */
} Sampler;

cudaError_t launch_sample(Launch launch, Logits logits, Sampler sampler);

/* ---- Upkeep */

/* Adds to `*sum` a hash of each 16 bytes and their place. */
cudaError_t launch_checksum(Launch launch, const void *memory, size_t bytes, unsigned long long *sum);
cudaError_t launch_illegal_write(Launch launch);

#ifdef __cplusplus
}
#endif
