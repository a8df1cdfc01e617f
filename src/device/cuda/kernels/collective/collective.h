/* The sum over the ranks, the residual and its norm, and the count of collectives that the watchdog reads. */
#pragma once

#include "device/cuda/kernels/launch.h"

/* `count` is on the device; the other two are host memory that the watchdog reads. */
typedef struct CollectiveCounters {
    unsigned long long *count;
    unsigned long long *entered;
    unsigned long long *left;
} CollectiveCounters;

/* Flags: which side of a collective a kernel reports. */
typedef enum CollectiveMark {
    MARK_ENTER = 1,
    MARK_LEAVE = 2,
    MARK_BOTH = 3,
    MARK_SILENT = 4, /* it counts, and leaves the report to a later one */
} CollectiveMark;

enum {
    GPU_MAX_HIDDEN = 32768
};

static inline bool has_post_steps(const AddNorm *add_norm) {
    return add_norm->branch_norm.weight || add_norm->post_norm.weight || add_norm->scale;
}

/* Activations as the FP8 tensor cores take them. */
typedef struct Fp8Rows {
    uint8_t *elements; /* [rows][fp8_pitch()], ending in zeroes */
    float *scales;     /* [rows] */
} Fp8Rows;

NUMERICS_FUNCTION int fp8_pitch(int columns) {
    return (columns + CHUNK_COLUMNS - 1) / CHUNK_COLUMNS * CHUNK_COLUMNS;
}

LAUNCHER cudaError_t prepare_add_norm(Tensor row);
LAUNCHER cudaError_t launch_mark(Launch launch, CollectiveCounters counters, CollectiveMark mark);
/* `terms` has a row for each rank, and `sum` one row. Its end may be followed by a collective. */
LAUNCHER cudaError_t launch_sum_terms(Launch launch, Tensor sum, Tensor terms);
/* `partial` has been summed over the ranks. `fp8` gets the result too, unless it is empty. */
LAUNCHER cudaError_t launch_add_norm(Launch launch, AddNorm add_norm, Fp8Rows fp8,
                                     CollectiveCounters counters, CollectiveMark mark);

/* ---- Peer memory: sum_slots.cuh has the protocol of sums, and channel.cuh that of the sampler */

enum {
    PEER_MAX_ROWS = 512,
    PEER_MAX_CHANNELS = 128,
    ONE_SHOT_MOST_TERMS = 64, /* rows times ranks */
};

/* What the other ranks write into one rank's memory. Slots follow it, [channels][2][ranks][packs]: those of
 * the sampler, and then those of sums. */
typedef struct Mailbox {
    unsigned sums[PEER_MAX_CHANNELS];                /* the turns that this rank has taken on each, in sums */
    unsigned sent[PEER_MAX_CHANNELS];                /* and in the sampler */
    unsigned received[PEER_MAX_CHANNELS][MAX_RANKS]; /* those whose messages have come from each rank */
} Mailbox;

typedef struct Peers {
    int rank;
    int count;
    int channels;   /* the most blocks that may wait at once; the same on all ranks */
    int slot_packs; /* of 16 bytes: room for a histogram of the sampler */
    int sum_packs;  /* and for a row, or for two slices of one */
    int first_sum_pack;
    bool shares_card;
    /* The sender that this rank is in each mailbox: itself, unless it plays its own peers to be timed alone.
     */
    uint8_t seats[MAX_RANKS];
    Mailbox *mailboxes[MAX_RANKS];
    const unsigned *give_up; /* host memory: once it is set, nothing waits for a peer */
} Peers;

#ifdef __CUDACC__
/* It is read across the bus, so ask seldom. */
__device__ inline bool has_given_up(const Peers &peers) {
    return *(const volatile unsigned *)peers.give_up;
}
#endif

LAUNCHER cudaError_t prepare_peer_sum(Tensor row);
/* Sums `partial` over the ranks too. */
LAUNCHER cudaError_t launch_peer_sum(Launch launch, AddNorm add_norm, CollectiveCounters counters,
                                     Peers peers);
