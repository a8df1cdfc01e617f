/* A rank's thread: it owns one device and one communicator, does the tasks that it is given, and decides
 * nothing. It starts the next step while the last is still running, and every wait watches the fault flag. */
#include "engine/rank_pool.h"

/* A ring ends an idle wait; the bound is only a backstop. */
static const double IDLE_WAIT_S = 1;

bool rank_device_ok(const Rank *rank, Error *error) {
    if (rank->device->failed)
        *error = rank->device->error;
    return !rank->device->failed;
}

static void raise_fault(Rank *rank, const Error *error) {
    /* With a sound device, what failed was connecting. */
    bool by_device = rank->device && rank->device->failed && !rank->device->comm_failed;
    FaultCause cause = by_device ? FAULT_DEVICE : FAULT_COMM_ERROR;
    fault_raise(rank->pool->fault, cause, rank->number, "rank %d (%s): %s", rank->number,
                device_label(rank->pool->devices.names[rank->index]).text, error->message);
}

static void hand_back(Rank *rank) {
    atomic_fetch_add(&rank->progress->finished, 1);
    doorbell_ring(&rank->pool->doorbell);
}

static void make_call(Rank *rank, const Task *task) {
    if (!task->call(rank, task->context, &rank->error)) {
        if (rank->error.kind == ERROR_FAULT) {
            raise_fault(rank, &rank->error);
            return;
        }
        atomic_store(&rank->failed, true);
    }
    hand_back(rank);
}

/* Causes a drill's fault. Except after sabotage, the rank then leaves its peers alone in their collective. */
static void do_drill(Rank *rank, DrillKind kind) {
    if (kind == DRILL_DEVICE_FAULT) {
        rank->device->ops->sabotage(rank->device);
        return;
    }
    if (kind == DRILL_ABORT_HANG)
        comm_drill_abort_hang(rank->comm);
    if (kind == DRILL_ASYNC_ERROR)
        comm_drill_async_error(rank->comm);
    while (!fault_is_raised(rank->pool->fault))
        doorbell_wait(&rank->doorbell, IDLE_WAIT_S);
}

static bool is_drilled(const Rank *rank, const Task *task) {
    return task->has_drill && task->drill.rank == rank->number;
}

static bool may_overlap(const Rank *rank, const Task *task) {
    return task->kind == TASK_STEP && !is_drilled(rank, task) && graphs_suffice(rank, task->step);
}

/* Hands back the oldest step if the device has finished it. */
static bool collect(Rank *rank, Task *task) {
    StepState state = rank->device->ops->poll_step(rank->device, task->results[rank->index]);
    if (state == STEP_FAILED)
        raise_fault(rank, &rank->device->error);
    /* An aborted step looks like a success, but an abort comes only after the flag. */
    if (state != STEP_DONE || fault_is_raised(rank->pool->fault))
        return false;
    task->rows_hashes[rank->index] = rank->device->rows_hash;
    hand_back(rank);
    return true;
}

/* Returns false for TASK_EXIT. */
static bool start(Rank *rank, const Task *task) {
    if (task->kind == TASK_STEP)
        graphs_prepare(rank, task->step); /* first, so that a drill finds the peers in their collective */
    if (is_drilled(rank, task))
        do_drill(rank, task->drill.kind);
    if (fault_is_raised(rank->pool->fault))
        return true;
    if (task->kind == TASK_STEP)
        graphs_begin_step(rank, task->step);
    else if (task->kind == TASK_CALL)
        make_call(rank, task);
    return task->kind != TASK_EXIT;
}

/* No peer waits for this, and freeing a GPU may take longer than a stall. The stop's deadline bounds it. */
static void close_device(Rank *rank) {
    hand_back(rank);
    if (rank->model)
        model_free(rank->model);
    if (rank->device)
        rank->device->ops->close(rank->device);
}

void *rank_run(void *argument) {
    Rank *rank = argument;
    RankPool *pool = rank->pool;
    uint64_t started = 0;
    const Task *half_sent = NULL; /* a step whose sampling is not enqueued yet */
    unsigned attempts = 0;
    while (!fault_is_raised(pool->fault)) {
        uint64_t finished = atomic_load(&rank->progress->finished);
        bool in_flight = finished + (half_sent != NULL) < started;
        bool has_next = !half_sent && started < atomic_load(&rank->progress->begun);
        const Task *next = rank_pool_task(pool, started);

        if (half_sent && !atomic_load(&half_sent->edits_pending)) {
            graphs_end_step(rank, half_sent->step, half_sent->edits, &half_sent->units);
            half_sent = NULL;
        } else if (in_flight && collect(rank, rank_pool_task(pool, finished))) {
            attempts = 0; /* the wait for each step begins with quick polls */
        } else if (has_next && (!in_flight || may_overlap(rank, next))) {
            half_sent = next->kind == TASK_STEP ? next : NULL;
            started++;
            if (!start(rank, next)) {
                close_device(rank);
                return NULL;
            }
        } else if (in_flight) {
            back_off(&attempts);
        } else {
            doorbell_wait(&rank->doorbell, IDLE_WAIT_S);
        }
    }

    /* The watchdog's abort cannot return while a graph holds the communicator. */
    if (rank->device && rank->device->has_graphs)
        rank->device->ops->destroy_graphs(rank->device);
    for (;;)
        sleep_seconds(IDLE_WAIT_S); /* until the watchdog ends the process */
}
