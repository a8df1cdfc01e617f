/* One host's ranks, as the thread that gives them work sees them.
 *
 * That thread (start-up, then the engine) posts tasks, and every rank does every task, in order. A rank's
 * Progress counts them: `begun` hands one over and `finished` hands it back, which also orders the memory
 * that goes with it. Waiting for a task is therefore a barrier, and the watchdog sees exactly what is owed.
 *
 * With several hosts, each starts its own pool, meeting the others before every collective (start/hosts.c);
 * then the leader's engine gives tasks to them all (relay.c). */
#pragma once

#include "engine/rank.h"

/* Each step in flight may need a probe behind it before its results are published. */
enum {
    TASK_SLOTS = 2 * STEPS_IN_FLIGHT
};

struct RankPool {
    EngineOptions options;
    Fault *fault;
    atomic_bool stopping;
    Doorbell doorbell; /* of the thread that posts */

    /* Settled before rank_pool_start(). */
    DeviceList devices;    /* this host's */
    Card cards[MAX_RANKS]; /* zeroes for CPUs */
    DeviceLimits limits;
    CommGroup *group;

    int rank_count; /* threads started */
    Rank ranks[MAX_RANKS];
    Task tasks[TASK_SLOTS];
    uint64_t posted;
    bool is_relaying;          /* other hosts do every task too */
    _Atomic uint64_t arrivals; /* of ranks, at the barriers around a capture */
    void *_Atomic page_log;    /* its memory, on a leader or lone host that keeps its cache */
};

void rank_pool_init(RankPool *pool, const EngineOptions *options);
/* `all` has the devices of every host. */
bool rank_pool_start(RankPool *pool, const DeviceList *all, Error *error);
void rank_pool_stop(RankPool *pool);
void rank_pool_destroy(RankPool *pool); /* after supervisor_stop() */

static inline Task *rank_pool_task(RankPool *pool, uint64_t number) {
    return &pool->tasks[number % TASK_SLOTS];
}

/* The model is split over the ranks of all hosts, numbered host by host. */
static inline int rank_pool_group_size(const RankPool *pool) {
    return pool->devices.count * pool->options.config->cluster.hosts;
}

static inline int rank_pool_rank_number(const RankPool *pool, int index) {
    return pool->devices.count * pool->options.config->cluster.host + index;
}

/* Hands rank_pool_task(pool, pool->posted) to every rank. `drill` may be NULL. */
void rank_pool_post(RankPool *pool, TaskKind kind, const Drill *drill);
void rank_pool_wake(RankPool *pool);
/* How many tasks every rank has finished. */
uint64_t rank_pool_finished(const RankPool *pool);
/* Has every rank make a call, and waits for them all, for the first failure, or for a fault. After a failure,
 * others may still be using `context`. */
bool rank_pool_call(RankPool *pool, RankCall *call, void *context, const Drill *drill, Error *error);
/* Raises a fault unless this host's ranks all have the same hash of their hidden rows. */
bool rank_pool_rows_agree(RankPool *pool, const uint64_t *hashes);
/* Of a finished step: the same, and they must have drawn the same tokens. */
bool rank_pool_agrees(RankPool *pool, const Task *task);
