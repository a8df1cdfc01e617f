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
    GPU_MAX_HIDDEN = 32768,
    PEER_MAX_ROWS = 16
};

LAUNCHER cudaError_t prepare_mark(void);
LAUNCHER cudaError_t launch_mark(Launch launch, CollectiveCounters counters, CollectiveMark mark);
/* `terms` has a row for each rank, and `sum` one row. Its end may be followed by a collective. */
LAUNCHER cudaError_t launch_sum_terms(Launch launch, Tensor sum, Tensor terms);
/* `partial` has been summed over the ranks. */
LAUNCHER cudaError_t launch_add_norm(Launch launch, AddNorm add_norm, CollectiveCounters counters,
                                     CollectiveMark mark);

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
LAUNCHER cudaError_t launch_peer_add_norm(Launch launch, AddNorm add_norm, CollectiveCounters counters,
                                          Peers peers);
