/* The launchers: the border between the backend's C and its kernels. Each enqueues one kernel. Pointers are
 * to device memory. tpd/device.h says what the operations compute. */
#pragma once

#include <cuda_runtime_api.h>

#include "device/sampling.h"
#include "tpd/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct Hardware {
    int multiprocessors;
    int max_shared_bytes; /* for one block, apart from a little static memory */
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
cudaError_t prepare_attention(DataType type, int head_size);
cudaError_t prepare_thin(DataType type, Hardware hardware);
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
typedef enum Crossing {
    CROSSING_ENTER = 1,
    CROSSING_LEAVE = 2,
    CROSSING_BOTH = 3,
} Crossing;

cudaError_t launch_cross(Launch launch, Counters counters, Crossing crossing);

/* ---- Rows */

cudaError_t launch_gather(Launch launch, Tensor out, Tensor table, int first_id, const int32_t *last_tokens);
cudaError_t launch_select(Launch launch, Tensor out, Tensor in);
cudaError_t launch_rope_store(Launch launch, Tensor qkv, Attention attention);

/* ---- The residual and its norm */

/* `partial` has been summed over the ranks. */
cudaError_t launch_norm(Launch launch, Junction junction, Counters counters, Crossing crossing);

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
cudaError_t launch_peer_norm(Launch launch, Junction junction, Counters counters, Peers peers);

/* ---- Products. Up to THIN_MAX_ROWS rows have kernels of their own; cuBLASLt does the rest. */

enum {
    THIN_MAX_ROWS = 16,
    THIN_MAX_FUSED_ROWS = 4,
    THIN_MAX_NORM_COLUMNS = 8192
};

typedef enum ThinEnding {
    ENDING_PLAINLY,
    ENDING_WITH_GATE,
    ENDING_WITH_ROPE, /* only where thin_can_normalize(), and without a norm of the heads */
} ThinEnding;

typedef struct Thin {
    Tensor out;
    Tensor in;
    Tensor weight; /* both sides are multiples of 8 */
    const float *bias;
    ThinEnding ending;
    Attention attention;
    /* Instead of reading `in`, does what launch_norm() would with these. */
    bool normalizes;
    Junction junction;
    Counters counters;
    Crossing crossing;
} Thin;

bool thin_can_normalize(Hardware hardware, Tensor in);
cudaError_t launch_thin(Launch launch, Thin thin);
cudaError_t launch_add_bias(Launch launch, Tensor values, const float *bias);
/* `both` is [rows][gate, up][out.columns]. */
cudaError_t launch_gate(Launch launch, Tensor out, Tensor both);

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
    int32_t unused[2];
} AttentionWork;

/* Where splits meet. For each block: SPLIT_QUERIES * (head size + 2) floats, and one counter that is 0. */
typedef struct SplitScratch {
    float *partials;
    unsigned *arrivals;
} SplitScratch;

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
    const Steering *steering;
    float *steered;       /* scratch: [rows][vocabulary, rounded up to 4] */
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
