/* Sums over the ranks whose results are known. These run on a rank's thread, and every rank makes each call.
 */
#pragma once

#include "tpd/base.h"

typedef struct Rank Rank;

typedef enum SumPath {
    PATH_COMM,
    PATH_PEERS,
} SumPath;

typedef struct KnownSum {
    int rows;
    SumPath path;
    double patience_s; /* with peers; the watchdog bounds the communicator */
} KnownSum;

/* From good to bad. */
typedef enum SumOutcome {
    SUM_RIGHT,
    SUM_WRONG,
    SUM_LOST,        /* a peer's part did not arrive, and that path is of no more use */
    SUM_INTERRUPTED, /* by the device's failure, or a fault */
} SumOutcome;

typedef struct SumCheck {
    SumOutcome outcome;
    float found, expected; /* the first that is wrong */
} SumCheck;

/* The sizes that are tried: each is `factor` times the last, up to `largest`. After that comes 0. */
static inline int next_sum_size(int rows, int factor, int largest) {
    return rows < largest ? MIN(rows * factor, largest) : 0;
}

bool known_sums_prepare(Rank *rank, Error *error);
SumCheck known_sum_check(Rank *rank, KnownSum sum);
/* The seconds that one takes; infinite if any was lost. Capturing may allocate, so a barrier stands between
 * these two. */
int known_sum_capture(Rank *rank, KnownSum sum);
double known_sum_time(Rank *rank, KnownSum sum, int graph);
