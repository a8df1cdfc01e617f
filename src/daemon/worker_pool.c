/* The worker threads, and their two queues. */
#include "daemon/worker_pool.h"

#include <stdlib.h>

enum {
    WORKER_COUNT = 4
};

struct WorkerPool {
    struct ev_loop *loop;
    Progress *progress;
    ev_async wake;
    pthread_t threads[WORKER_COUNT];
    int thread_count;

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t has_work;
    TAILQ_HEAD(, Task) queued;
    TAILQ_HEAD(, Task) done;
    bool stopping;
};

static Task *await_task(WorkerPool *pool) {
    pthread_mutex_lock(&pool->mutex);
    while (TAILQ_EMPTY(&pool->queued) && !pool->stopping)
        pthread_cond_wait(&pool->has_work, &pool->mutex);
    Task *task = TAILQ_FIRST(&pool->queued);
    if (task) {
        TAILQ_REMOVE(&pool->queued, task, link);
        task->is_queued = false;
    }
    pthread_mutex_unlock(&pool->mutex);
    return task;
}

static void *run_worker(void *argument) {
    WorkerPool *pool = argument;
    for (Task *task; (task = await_task(pool));) {
        task->run(task->context);
        pthread_mutex_lock(&pool->mutex);
        TAILQ_INSERT_TAIL(&pool->done, task, link);
        pthread_mutex_unlock(&pool->mutex);
        ev_async_send(pool->loop, &pool->wake);
    }
    return NULL;
}

static Task *take_done(WorkerPool *pool) {
    pthread_mutex_lock(&pool->mutex);
    Task *task = TAILQ_FIRST(&pool->done);
    if (task)
        TAILQ_REMOVE(&pool->done, task, link);
    pthread_mutex_unlock(&pool->mutex);
    return task;
}

static void finish_tasks(WorkerPool *pool) {
    for (Task *task; (task = take_done(pool));) {
        progress_tick(pool->progress);
        task->finish(task->context);
    }
}

static void on_wake(struct ev_loop *loop, ev_async *watcher, int events) {
    (void)loop, (void)events;
    finish_tasks(watcher->data);
}

WorkerPool *worker_pool_start(struct ev_loop *loop, Progress *progress, Error *error) {
    WorkerPool *pool = allocate(1, sizeof *pool);
    pool->loop = loop;
    pool->progress = progress;
    pthread_mutex_init(&pool->mutex, NULL);
    condition_init(&pool->has_work);
    TAILQ_INIT(&pool->queued);
    TAILQ_INIT(&pool->done);
    ev_async_init(&pool->wake, on_wake);
    pool->wake.data = pool;
    ev_async_start(loop, &pool->wake);

    for (; pool->thread_count < WORKER_COUNT; pool->thread_count++) {
        if (!thread_start(&pool->threads[pool->thread_count], "worker", run_worker, pool, error)) {
            worker_pool_stop(pool);
            return NULL;
        }
    }
    return pool;
}

void worker_pool_stop(WorkerPool *pool) {
    if (!pool)
        return;
    pthread_mutex_lock(&pool->mutex);
    pool->stopping = true;
    pthread_cond_broadcast(&pool->has_work);
    pthread_mutex_unlock(&pool->mutex);
    for (int i = 0; i < pool->thread_count; i++)
        pthread_join(pool->threads[i], NULL);

    finish_tasks(pool);
    ev_async_stop(pool->loop, &pool->wake);
    pthread_cond_destroy(&pool->has_work);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}

void worker_pool_submit(WorkerPool *pool, Task *task) {
    pthread_mutex_lock(&pool->mutex);
    task->is_queued = true;
    TAILQ_INSERT_TAIL(&pool->queued, task, link);
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_signal(&pool->has_work);
}

void worker_pool_cancel(WorkerPool *pool, Task *task) {
    pthread_mutex_lock(&pool->mutex);
    if (task->is_queued) {
        TAILQ_REMOVE(&pool->queued, task, link);
        TAILQ_INSERT_TAIL(&pool->done, task, link);
        task->is_queued = false;
    }
    pthread_mutex_unlock(&pool->mutex);
    ev_async_send(pool->loop, &pool->wake);
}
