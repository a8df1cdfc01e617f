/* The worker threads, and their queues. */
#include "daemon/worker_pool.h"

#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    LANE_WORKERS = 2,
    SMALL_BYTES = 32 << 10, /* a few milliseconds of tokenising */
    LANE_RATIO = 8,         /* of one lane's largest input to that of the lane before */
    SLOW_NICENESS = 5,      /* a quarter of a contended core */
};

typedef struct Queue {
    WorkerPool *pool;
    pthread_t threads[LANE_WORKERS];
    int thread_count;
    pthread_cond_t has_work;
    TAILQ_HEAD(, Task) tasks;
} Queue;

struct WorkerPool {
    struct ev_loop *loop;
    Progress *progress;
    ev_async wake;

    pthread_mutex_t mutex; /* guards the lists, each task's `is_queued`, and `stopping` */
    Queue queues[LANE_COUNT];
    TAILQ_HEAD(, Task) done;
    bool stopping;
};

Lane lane_for_bytes(size_t bytes) {
    Lane lane = LANE_SMALL;
    for (size_t most = SMALL_BYTES; bytes > most && lane < LANE_HUGE; most *= LANE_RATIO)
        lane++;
    return lane;
}

static Task *await_task(Queue *queue) {
    WorkerPool *pool = queue->pool;
    pthread_mutex_lock(&pool->mutex);
    while (TAILQ_EMPTY(&queue->tasks) && !pool->stopping)
        pthread_cond_wait(&queue->has_work, &pool->mutex);
    Task *task = TAILQ_FIRST(&queue->tasks);
    if (task) {
        TAILQ_REMOVE(&queue->tasks, task, link);
        task->is_queued = false;
    }
    pthread_mutex_unlock(&pool->mutex);
    return task;
}

static void *run_worker(void *argument) {
    Queue *queue = argument;
    WorkerPool *pool = queue->pool;
    Lane lane = (Lane)(queue - pool->queues);
    /* Where cores are short, the engine and the quicker lanes go first. On Linux this is for one thread. */
    if (lane == LANE_HUGE || lane == LANE_SLOW_GRAMMAR)
        setpriority(PRIO_PROCESS, gettid(), getpriority(PRIO_PROCESS, gettid()) + SLOW_NICENESS);
    for (Task *task; (task = await_task(queue));) {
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
    TAILQ_INIT(&pool->done);
    ev_async_init(&pool->wake, on_wake);
    pool->wake.data = pool;
    ev_async_start(loop, &pool->wake);
    for (Queue *queue = pool->queues; queue < pool->queues + LANE_COUNT; queue++) {
        queue->pool = pool;
        condition_init(&queue->has_work);
        TAILQ_INIT(&queue->tasks);
    }

    for (Queue *queue = pool->queues; queue < pool->queues + LANE_COUNT; queue++) {
        for (; queue->thread_count < LANE_WORKERS; queue->thread_count++) {
            if (!thread_start(&queue->threads[queue->thread_count], "worker", run_worker, queue, error)) {
                worker_pool_stop(pool);
                return NULL;
            }
        }
    }
    return pool;
}

void worker_pool_stop(WorkerPool *pool) {
    if (!pool)
        return;
    pthread_mutex_lock(&pool->mutex);
    pool->stopping = true;
    for (int lane = 0; lane < LANE_COUNT; lane++)
        pthread_cond_broadcast(&pool->queues[lane].has_work);
    pthread_mutex_unlock(&pool->mutex);
    for (int lane = 0; lane < LANE_COUNT; lane++)
        for (int i = 0; i < pool->queues[lane].thread_count; i++)
            pthread_join(pool->queues[lane].threads[i], NULL);

    finish_tasks(pool);
    ev_async_stop(pool->loop, &pool->wake);
    for (int lane = 0; lane < LANE_COUNT; lane++)
        pthread_cond_destroy(&pool->queues[lane].has_work);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}

void worker_pool_submit(WorkerPool *pool, Task *task) {
    Queue *queue = &pool->queues[task->lane];
    pthread_mutex_lock(&pool->mutex);
    task->is_queued = true;
    TAILQ_INSERT_TAIL(&queue->tasks, task, link);
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_signal(&queue->has_work);
}

void worker_pool_cancel(WorkerPool *pool, Task *task) {
    pthread_mutex_lock(&pool->mutex);
    if (task->is_queued) {
        TAILQ_REMOVE(&pool->queues[task->lane].tasks, task, link);
        TAILQ_INSERT_TAIL(&pool->done, task, link);
        task->is_queued = false;
    }
    pthread_mutex_unlock(&pool->mutex);
    ev_async_send(pool->loop, &pool->wake);
}
