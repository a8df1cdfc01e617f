/* A few threads for the work that would hold up the loop. These functions are for the loop. */
#pragma once

#include <ev.h>
#include <sys/queue.h>

#include "tpd/base.h"

typedef struct WorkerPool WorkerPool;

typedef struct Task {
    void (*run)(void *context);    /* on a worker */
    void (*finish)(void *context); /* then on the loop; may free the task */
    void *context;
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
