/* The helper threads, and their two queues. */
#include "api/helpers.h"

#include <stdlib.h>

enum {
    HELPER_COUNT = 4
};

struct Helpers {
    struct ev_loop *loop;
    Progress *progress;
    ev_async wake;
    pthread_t threads[HELPER_COUNT];
    int thread_count;

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t has_work;
    TAILQ_HEAD(, Task) queued;
    TAILQ_HEAD(, Task) done;
    bool stopping;
};

static Task *await_task(Helpers *helpers) {
    pthread_mutex_lock(&helpers->mutex);
    while (TAILQ_EMPTY(&helpers->queued) && !helpers->stopping)
        pthread_cond_wait(&helpers->has_work, &helpers->mutex);
    Task *task = TAILQ_FIRST(&helpers->queued);
    if (task) {
        TAILQ_REMOVE(&helpers->queued, task, link);
        task->is_queued = false;
    }
    pthread_mutex_unlock(&helpers->mutex);
    return task;
}

static void *run_helper(void *argument) {
    Helpers *helpers = argument;
    for (Task *task; (task = await_task(helpers));) {
        task->run(task->context);
        pthread_mutex_lock(&helpers->mutex);
        TAILQ_INSERT_TAIL(&helpers->done, task, link);
        pthread_mutex_unlock(&helpers->mutex);
        ev_async_send(helpers->loop, &helpers->wake);
    }
    return NULL;
}

static Task *take_done(Helpers *helpers) {
    pthread_mutex_lock(&helpers->mutex);
    Task *task = TAILQ_FIRST(&helpers->done);
    if (task)
        TAILQ_REMOVE(&helpers->done, task, link);
    pthread_mutex_unlock(&helpers->mutex);
    return task;
}

static void finish_tasks(Helpers *helpers) {
    for (Task *task; (task = take_done(helpers));) {
        progress_tick(helpers->progress);
        task->finish(task->context);
    }
}

static void on_wake(struct ev_loop *loop, ev_async *watcher, int events) {
    (void)loop, (void)events;
    finish_tasks(watcher->data);
}

Helpers *helpers_start(struct ev_loop *loop, Progress *progress, Error *error) {
    Helpers *helpers = allocate(1, sizeof *helpers);
    helpers->loop = loop;
    helpers->progress = progress;
    pthread_mutex_init(&helpers->mutex, NULL);
    condition_init(&helpers->has_work);
    TAILQ_INIT(&helpers->queued);
    TAILQ_INIT(&helpers->done);
    ev_async_init(&helpers->wake, on_wake);
    helpers->wake.data = helpers;
    ev_async_start(loop, &helpers->wake);

    for (; helpers->thread_count < HELPER_COUNT; helpers->thread_count++) {
        if (!thread_start(&helpers->threads[helpers->thread_count], "helper", run_helper, helpers, error)) {
            helpers_stop(helpers);
            return NULL;
        }
    }
    return helpers;
}

void helpers_stop(Helpers *helpers) {
    if (!helpers)
        return;
    pthread_mutex_lock(&helpers->mutex);
    helpers->stopping = true;
    pthread_cond_broadcast(&helpers->has_work);
    pthread_mutex_unlock(&helpers->mutex);
    for (int i = 0; i < helpers->thread_count; i++)
        pthread_join(helpers->threads[i], NULL);

    finish_tasks(helpers);
    ev_async_stop(helpers->loop, &helpers->wake);
    pthread_cond_destroy(&helpers->has_work);
    pthread_mutex_destroy(&helpers->mutex);
    free(helpers);
}

void helpers_submit(Helpers *helpers, Task *task) {
    pthread_mutex_lock(&helpers->mutex);
    task->is_queued = true;
    TAILQ_INSERT_TAIL(&helpers->queued, task, link);
    pthread_mutex_unlock(&helpers->mutex);
    pthread_cond_signal(&helpers->has_work);
}

void helpers_cancel(Helpers *helpers, Task *task) {
    pthread_mutex_lock(&helpers->mutex);
    if (task->is_queued) {
        TAILQ_REMOVE(&helpers->queued, task, link);
        TAILQ_INSERT_TAIL(&helpers->done, task, link);
        task->is_queued = false;
    }
    pthread_mutex_unlock(&helpers->mutex);
    ev_async_send(helpers->loop, &helpers->wake);
}
