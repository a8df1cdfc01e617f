/* A thread pool for runs of a few microseconds to many seconds.
 *
 * A run ends when its tasks are done, not when every worker has turned up, so a worker that is asleep or has
 * lost its core delays nobody unless it holds a task. A worker looks at the run only after it has claimed a
 * task, which keeps that run from ending; so one that was late for a run simply joins the next. */
#include <stdlib.h>

#include "device/cpu/thread_pool.h"

/* Longer than the gaps within a step, and much shorter than a scheduler's time slice. */
#define SPIN_SECONDS 100e-6

typedef struct Worker {
    ThreadPool *pool;
    int index;
    pthread_t thread;
} Worker;

struct ThreadPool {
    Progress *progress;
    const Fault *fault;
    Worker *workers;
    int worker_count;

    /* The current run, published by the store to `unclaimed`. */
    ParallelBody *task;
    void *context;
    int count;
    atomic_int unclaimed;
    atomic_int unfinished;

    /* A sleeper announces itself and then checks its condition; a waker changes the condition and then looks
     * for sleepers. One of them sees the other. */
    pthread_mutex_t mutex;
    pthread_cond_t work_arrived;
    pthread_cond_t work_done;
    atomic_int sleeping_workers;
    atomic_bool owner_sleeps;
    atomic_bool stopping;
};

static void wake(ThreadPool *pool, pthread_cond_t *condition) {
    pthread_mutex_lock(&pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(condition);
}

static void run_task(ThreadPool *pool, int index, int thread) {
    if (fault_is_raised(pool->fault))
        return;
    pool->task(pool->context, index, thread);
    progress_tick(pool->progress);
}

/* Claims shrink as the run goes on: large ones keep memory reads sequential, and small ones even out the end.
 */
static void take_tasks(ThreadPool *pool, int thread) {
    for (int left = atomic_load(&pool->unclaimed); left > 0; left = atomic_load(&pool->unclaimed)) {
        int claim = MAX(left / (2 * (pool->worker_count + 1)), 1);
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - claim))
            continue;
        for (int i = 0; i < claim; i++)
            run_task(pool, pool->count - left + i, thread);
        if (atomic_fetch_sub(&pool->unfinished, claim) == claim && atomic_load(&pool->owner_sleeps))
            wake(pool, &pool->work_done);
    }
}

static bool is_idle(const ThreadPool *pool) {
    return atomic_load(&pool->unclaimed) == 0 && !atomic_load(&pool->stopping);
}

/* An idle worker yields as it spins, since whoever else wants its core has more to do. */
static void wait_for_work(ThreadPool *pool) {
    unsigned attempts = 0;
    for (double end = clock_seconds() + SPIN_SECONDS; is_idle(pool) && clock_seconds() < end;)
        back_off(&attempts);
    if (!is_idle(pool))
        return;
    pthread_mutex_lock(&pool->mutex);
    atomic_fetch_add(&pool->sleeping_workers, 1);
    while (is_idle(pool))
        pthread_cond_wait(&pool->work_arrived, &pool->mutex);
    atomic_fetch_sub(&pool->sleeping_workers, 1);
    pthread_mutex_unlock(&pool->mutex);
}

/* The owner never yields: on a busy machine that would cost it a whole time slice for each operation. */
static void wait_until_done(ThreadPool *pool) {
    for (double end = clock_seconds() + SPIN_SECONDS; clock_seconds() < end;)
        if (atomic_load(&pool->unfinished) == 0)
            return;
    pthread_mutex_lock(&pool->mutex);
    atomic_store(&pool->owner_sleeps, true);
    while (atomic_load(&pool->unfinished) > 0)
        pthread_cond_wait(&pool->work_done, &pool->mutex);
    atomic_store(&pool->owner_sleeps, false);
    pthread_mutex_unlock(&pool->mutex);
}

static void *run_worker(void *argument) {
    const Worker *worker = argument;
    while (!atomic_load(&worker->pool->stopping)) {
        take_tasks(worker->pool, worker->index);
        wait_for_work(worker->pool);
    }
    return NULL;
}

void thread_pool_run(ThreadPool *pool, ParallelBody *task, void *context, int count) {
    pool->task = task;
    pool->context = context;
    pool->count = count;
    if (count <= 1 || pool->worker_count == 0) {
        for (int i = 0; i < count; i++)
            run_task(pool, i, 0);
        return;
    }
    atomic_store(&pool->unfinished, count);
    atomic_store(&pool->unclaimed, count);
    if (atomic_load(&pool->sleeping_workers) > 0)
        wake(pool, &pool->work_arrived);
    take_tasks(pool, 0);
    wait_until_done(pool);
}

ThreadPool *thread_pool_new(int thread_count, Progress *progress, const Fault *fault, Error *error) {
    ThreadPool *pool = allocate(1, sizeof *pool);
    pool->progress = progress;
    pool->fault = fault;
    pool->workers = allocate(thread_count - 1, sizeof *pool->workers);
    pthread_mutex_init(&pool->mutex, NULL);
    condition_init(&pool->work_arrived);
    condition_init(&pool->work_done);
    for (; pool->worker_count < thread_count - 1; pool->worker_count++) {
        Worker *worker = &pool->workers[pool->worker_count];
        *worker = (Worker){.pool = pool, .index = pool->worker_count + 1};
        if (!thread_start(&worker->thread, "cpu worker", run_worker, worker, error)) {
            thread_pool_free(pool);
            return NULL;
        }
    }
    return pool;
}

void thread_pool_free(ThreadPool *pool) {
    if (!pool)
        return;
    atomic_store(&pool->stopping, true);
    wake(pool, &pool->work_arrived);
    for (int i = 0; i < pool->worker_count; i++)
        pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->work_arrived);
    pthread_cond_destroy(&pool->work_done);
    pthread_mutex_destroy(&pool->mutex);
    free(pool->workers);
    free(pool);
}
