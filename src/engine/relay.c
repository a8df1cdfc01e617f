/* The leader sends each task as it posts it. A follower posts the same task to its own ranks, and confirms it
 * once they have all finished it before any fault there. Only then does the leader count the task as
 * finished: to its own ranks, a step that another host aborted can look like a success. */
#include "engine/relay.h"

#include <string.h>
#include <xxhash.h>

#include "engine/stamps.h"

_Static_assert((int)TASK_SLOTS <= CLUSTER_MAX_UNCONFIRMED, "every task that has a slot keeps its digest");

typedef enum RelayKind {
    RELAY_STEP,
    RELAY_EDITS,
    RELAY_CALL,
} RelayKind;

/* All that are made while serving. The context of each is its Task, or unused. */
static RankCall *const calls[] = {probe_collective, probe_forward, graphs_capture_one, stamps_write_now,
                                  stamps_check};

/* An order starts with this. The parts of its Step, units or LogitEdits that are in use follow. */
typedef struct Heading {
    uint64_t number; /* of the task */
    RelayKind kind;
    uint32_t call; /* its place among `calls` */
    int32_t has_drill;
    Drill drill;
} Heading;

/* Orders on their way out, or in. One list of parts serves both ways, so the two cannot differ. */
typedef struct Passage {
    Buffer *orders;
    bool is_incoming;
    size_t taken;
} Passage;

static bool pass(Passage *passage, void *items, int64_t count, int64_t room, size_t item_size) {
    if (count < 0 || count > room)
        return false;
    size_t length = (size_t)count * item_size;
    if (!passage->is_incoming) {
        buffer_append(passage->orders, items, length);
        return true;
    }
    if (length > passage->orders->length - passage->taken)
        return false;
    memcpy(items, passage->orders->data + passage->taken, length);
    passage->taken += length;
    return true;
}

static bool pass_step(Passage *passage, const RankPool *pool, Step *step) {
    const DeviceLimits *limits = &pool->limits;
    int64_t max_pages = (int64_t)max_step_pages(limits);
    return pass(passage, step, 1, 1, offsetof(Step, sequences)) &&
           pass(passage, step->sequences, step->sequence_count, limits->sequences, sizeof(StepSequence)) &&
           pass(passage, step->samples, step->sample_count, limits->samples, sizeof(StepSample)) &&
           pass(passage, step->tokens, step->token_count, limits->tokens, sizeof(StepToken)) &&
           pass(passage, step->pages, step->page_count, max_pages, sizeof(int32_t));
}

static bool pass_task(Passage *passage, const RankPool *pool, RelayKind kind, Task *task) {
    UnitList *list = &task->units;
    return (kind != RELAY_STEP || pass_step(passage, pool, task->step)) &&
           pass(passage, &list->count, 1, 1, sizeof list->count) &&
           pass(passage, list->units, list->count, MAX_STAMPS, sizeof(KeyedUnit));
}

static bool pass_edits(Passage *passage, const RankPool *pool, const Task *task) {
    LogitEdits *edits = task->edits;
    int vocabulary = checkpoint_architecture(pool->options.checkpoint)->vocabulary;
    int64_t max_words = (int64_t)logit_edits_capacity(pool->limits.samples, vocabulary);
    return pass(passage, edits, 1, 1, offsetof(LogitEdits, rows)) &&
           pass(passage, edits->rows, task->step->sample_count, pool->limits.samples, sizeof(LogitEditRow)) &&
           pass(passage, edits->words, edits->word_count, max_words, sizeof(uint32_t));
}

static uint64_t digest_of(const RankPool *pool, const Task *task) {
    if (task->kind == TASK_CALL && task->call == stamps_check)
        return stamps_digest(pool, task);
    uint64_t digest = task->kind == TASK_STEP ? task->rows_hashes[0] : 0;
    for (int i = 0; task->kind == TASK_STEP && i < task->step->sample_count; i++)
        digest = XXH3_64bits_withSeed(&task->results[0][i].token.id, sizeof(int32_t), digest);
    return digest;
}

/* ---- The leader */

static void send_order(RankPool *pool, RelayKind kind, uint64_t number) {
    Task *task = rank_pool_task(pool, number);
    Heading heading = {.number = number, .kind = kind, .has_drill = task->has_drill, .drill = task->drill};
    while (kind == RELAY_CALL && calls[heading.call] != task->call)
        heading.call++;
    AUTO_BUFFER order = {0};
    buffer_append(&order, &heading, sizeof heading);
    if (kind == RELAY_EDITS)
        pass_edits(&(Passage){.orders = &order}, pool, task);
    else
        pass_task(&(Passage){.orders = &order}, pool, kind, task);
    cluster_order(pool->options.cluster, &order);
}

void relay_task(RankPool *pool, const Task *task) {
    send_order(pool, task->kind == TASK_STEP ? RELAY_STEP : RELAY_CALL, pool->posted - 1);
}

void relay_edits(RankPool *pool, uint64_t number) {
    send_order(pool, RELAY_EDITS, number);
}

int relay_dissenter(RankPool *pool, uint64_t number) {
    return cluster_dissenter(pool->options.cluster, number, digest_of(pool, rank_pool_task(pool, number)));
}

bool relay_agrees(RankPool *pool, uint64_t number) {
    int rank = relay_dissenter(pool, number);
    if (rank != NO_RANK)
        fault_raise(pool->fault, FAULT_BAD_RESULT, rank,
                    "rank %d has other hidden rows or another token than rank 0", rank);
    return rank == NO_RANK;
}

/* ---- A follower */

static bool obey_edits(RankPool *pool, Passage *passage, uint64_t number) {
    Task *task = rank_pool_task(pool, number);
    if (!atomic_load(&task->edits_pending) || !pass_edits(passage, pool, task))
        return false;
    atomic_store(&task->edits_pending, false);
    rank_pool_wake(pool);
    return true;
}

/* Returns whether the order made sense. The leader reuses a task only after this host has confirmed it. */
static bool obey(RankPool *pool, Passage *passage, uint64_t confirmed) {
    Heading heading;
    if (!pass(passage, &heading, 1, 1, sizeof heading) || heading.kind > RELAY_CALL ||
        heading.call >= COUNT_OF(calls))
        return false;
    if (heading.kind == RELAY_EDITS)
        return obey_edits(pool, passage, heading.number);

    Task *task = rank_pool_task(pool, heading.number);
    if (heading.number != pool->posted || pool->posted - confirmed >= TASK_SLOTS ||
        !pass_task(passage, pool, heading.kind, task))
        return false;
    task->call = calls[heading.call];
    task->context = task;
    rank_pool_post(pool, heading.kind == RELAY_STEP ? TASK_STEP : TASK_CALL,
                   heading.has_drill ? &heading.drill : NULL);
    return true;
}

static bool went_well(RankPool *pool, const Task *task) {
    for (const Rank *rank = pool->ranks; rank < pool->ranks + pool->rank_count; rank++)
        if (atomic_load(&rank->failed))
            fault_raise(pool->fault, FAULT_BAD_RESULT, NO_RANK, "a probe failed: %s", rank->error.message);
    return (task->kind != TASK_STEP || rank_pool_agrees(pool, task)) && !fault_is_raised(pool->fault);
}

void relay_follow(RankPool *pool) {
    Cluster *cluster = pool->options.cluster;
    Progress *progress = supervisor_engine_progress(pool->options.supervisor);
    AUTO_BUFFER orders = {0};
    uint64_t confirmed = pool->posted;
    while (!atomic_load(&pool->stopping) && !fault_is_raised(pool->fault)) {
        atomic_fetch_add(&progress->begun, 1);
        for (; confirmed < rank_pool_finished(pool) && went_well(pool, rank_pool_task(pool, confirmed));
             confirmed++)
            cluster_confirm(cluster, confirmed, digest_of(pool, rank_pool_task(pool, confirmed)));

        cluster_take_orders(cluster, &orders);
        Passage passage = {.orders = &orders, .is_incoming = true};
        while (passage.taken < orders.length && !fault_is_raised(pool->fault))
            if (!obey(pool, &passage, confirmed))
                fault_raise(pool->fault, FAULT_HOST_LOST, 0,
                            "the leader gave an order that makes no sense here");
        atomic_fetch_add(&progress->finished, 1);
        doorbell_wait(&pool->doorbell, 1); /* a ring ends it; the bound is only a backstop */
    }
}
