/* A few threads for the work that would hold up the loop. These functions are for the loop. */
#pragma once

#include <ev.h>
#include <sys/queue.h>

#include "tpd/base.h"

typedef struct Helpers Helpers;

typedef struct Task {
    void (*run)(void *context);    /* on a helper */
    void (*finish)(void *context); /* then on the loop; may free the task */
    void *context;
    TAILQ_ENTRY(Task) link;
    bool is_queued;
} Task;

/* `progress` ticks for each task finished. */
Helpers *helpers_start(struct ev_loop *loop, Progress *progress, Error *error);
/* Runs and finishes every task that is left. */
void helpers_stop(Helpers *helpers);
void helpers_submit(Helpers *helpers, Task *task);
/* Skips the task's work unless a helper has begun it. It is finished later either way. */
void helpers_cancel(Helpers *helpers, Task *task);
