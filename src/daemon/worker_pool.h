/* Threads for the work that would hold up the loop. Each lane has a queue and threads of its own, so a task
 * waits only behind those of a like cost. These functions are for the loop. */
#pragma once

#include <ev.h>
#include <sys/queue.h>

#include "tpd/base.h"

typedef struct WorkerPool WorkerPool;

typedef enum Lane {
    /* Work that grows with its input; see lane_for_bytes(). */
    LANE_SMALL,
    LANE_MEDIUM,
    LANE_LARGE,
    LANE_HUGE,
    /* A grammar's cost cannot be told from its size. It gets a short try, and if that fails a full one. */
    LANE_GRAMMAR,
    LANE_SLOW_GRAMMAR,
    LANE_COUNT,
} Lane;

Lane lane_for_bytes(size_t bytes);

typedef struct Task {
    void (*run)(void *context);    /* on a worker */
    void (*finish)(void *context); /* then on the loop; may free the task */
    void *context;
    Lane lane;

    /* The pool's own. */
    TAILQ_ENTRY(Task) link;
    bool is_queued;
} Task;

/* `progress` ticks for each task finished. */
WorkerPool *worker_pool_start(struct ev_loop *loop, Progress *progress, Error *error);
/* Runs and finishes every task that is left. */
void worker_pool_stop(WorkerPool *pool);
void worker_pool_submit(WorkerPool *pool, Task *task);
/* Skips the task's work unless a worker has begun it. It is finished later either way. */
void worker_pool_cancel(WorkerPool *pool, Task *task);
