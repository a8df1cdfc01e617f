/* Start-up: choosing devices, planning memory and loading the model, on a thread of its own. The engine
 * thread sees only this much of the folder. */
#pragma once

#include "engine/rank_pool.h"

typedef struct Startup Startup;

Startup *startup_new(RankPool *pool);
void startup_free(Startup *startup); /* once the ranks have stopped */

/* Chooses devices, opens and connects the ranks, plans their memory and describes that plan. */
bool startup_check(Startup *startup, Buffer *report, Error *error);

/* Opens and connects the ranks, and tests and times what joins them. */
bool startup_check_links(Startup *startup, FILE *out, Error *error);

/* What the engine has to work with. */
typedef struct Capacity {
    SchedulerLimits scheduler;
    int context;              /* the longest sequence that fits the cache */
    double pages_per_block;   /* a block's worth of pages, each over all layers that attend */
    size_t device_bytes;      /* of the largest device */
    const char *why_no_tower; /* where the scheduler has none */
} Capacity;

/* Prepares likewise, and then loads the weights, captures the graphs and tries them. */
bool startup_run(Startup *startup, Capacity *capacity, Error *error);
/* After a start that failed, and before the exit. */
void startup_linger(Startup *startup, const Error *error);
