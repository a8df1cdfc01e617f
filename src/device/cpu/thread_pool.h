/* The threads that help one CPU rank. Only the rank's thread calls these functions. */
#pragma once

#include "tpd/base.h"

typedef struct ThreadPool ThreadPool;

/* `thread` is below the pool's thread count; the caller's own is 0. */
typedef void ParallelBody(void *context, int index, int thread);

/* Every task that runs ticks `progress`. Once `fault` is raised, tasks are skipped. */
ThreadPool *thread_pool_new(int thread_count, Progress *progress, const Fault *fault, Error *error);
void thread_pool_free(ThreadPool *pool);
/* Runs the task for each index below `count`, in any order, and returns when all are over. */
void thread_pool_run(ThreadPool *pool, ParallelBody *task, void *context, int count);
