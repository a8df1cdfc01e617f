/* Hands tasks to the rank threads and waits for them. */
#include "engine/rank_pool.h"

#include <stdio.h>
#include <stdlib.h>

#include "engine/relay.h"
#include "tpd/page_log.h"

void rank_pool_wake(RankPool *pool) {
    for (int i = 0; i < MAX_RANKS; i++)
        doorbell_ring(&pool->ranks[i].doorbell);
}

/* Only the next process hears how this one ended, and it may not get as far as dropping the cache. */
static void react_to_fault(void *context) {
    RankPool *pool = context;
    void *page_log = atomic_load(&pool->page_log);
    if (page_log && casts_doubt_on_devices(pool->fault->cause))
        page_log_doubt(page_log);
    doorbell_ring(&pool->doorbell);
    rank_pool_wake(pool);
}

void rank_pool_init(RankPool *pool, const EngineOptions *options) {
    pool->options = *options;
    pool->fault = supervisor_fault(options->supervisor);
    doorbell_init(&pool->doorbell);
    for (int i = 0; i < MAX_RANKS; i++)
        doorbell_init(&pool->ranks[i].doorbell);
    supervisor_on_fault(options->supervisor, react_to_fault, pool);
}

static void wake_engine(void *context) {
    doorbell_ring(&((RankPool *)context)->doorbell);
}

/* The watchdog sees the ranks of other hosts too, so it can tell a slow host from a stall, and whom to blame.
 */
static bool watch_ranks(RankPool *pool, const DeviceList *all, Error *error) {
    Progress *records[MAX_RANKS] = {0};
    for (int i = 0; i < all->count; i++)
        records[i] = supervisor_add_rank(pool->options.supervisor, i / pool->devices.count, all->names[i]);
    for (int i = 0; i < pool->devices.count; i++) {
        int number = rank_pool_rank_number(pool, i);
        pool->ranks[i].progress = records[number];
        if (*pool->cards[i].uuid)
            supervisor_note_card(pool->options.supervisor, number, pool->cards[i].uuid,
                                 pool->cards[i].pci_address);
    }
    return !pool->options.cluster || cluster_watch(pool->options.cluster, records, wake_engine, pool, error);
}

bool rank_pool_start(RankPool *pool, const DeviceList *all, Error *error) {
    if (!watch_ranks(pool, all, error))
        return false;
    int vocabulary = checkpoint_architecture(pool->options.checkpoint)->vocabulary;
    for (Task *task = pool->tasks; task < pool->tasks + TASK_SLOTS; task++) {
        task->step = allocate(1, step_size(max_step_pages(&pool->limits)));
        task->edits = allocate(1, logit_edits_size(logit_edits_capacity(pool->limits.samples, vocabulary)));
        for (int i = 0; i < pool->devices.count; i++)
            task->results[i] = allocate(max_step_results(&pool->limits), sizeof(Sampled));
    }

    for (int i = 0; i < pool->devices.count; i++) {
        Rank *rank = &pool->ranks[i];
        rank->pool = pool;
        rank->index = i;
        rank->number = rank_pool_rank_number(pool, i);
        rank->comm = comm_new(pool->group, rank->number, pool->fault);
        supervisor_watch_comm(pool->options.supervisor, rank->number, rank->comm);
        char name[24];
        snprintf(name, sizeof name, "rank-%d", rank->number);
        if (!thread_start(&rank->thread, name, rank_run, rank, error))
            return false;
        pool->rank_count++;
    }
    return true;
}

void rank_pool_post(RankPool *pool, TaskKind kind, const Drill *drill) {
    Task *task = rank_pool_task(pool, pool->posted++);
    task->kind = kind;
    atomic_store(&task->edits_pending, kind == TASK_STEP && task->step->edited_count > 0);
    task->has_drill = drill != NULL;
    if (drill)
        task->drill = *drill;
    if (pool->is_relaying)
        relay_task(pool, task);
    for (int i = 0; i < pool->rank_count; i++)
        atomic_store(&pool->ranks[i].progress->begun, pool->posted);
    rank_pool_wake(pool);
}

uint64_t rank_pool_finished(const RankPool *pool) {
    uint64_t finished = pool->is_relaying ? cluster_confirmed(pool->options.cluster) : pool->posted;
    for (int i = 0; i < pool->rank_count; i++) {
        uint64_t own = atomic_load(&pool->ranks[i].progress->finished);
        finished = MIN(finished, own);
    }
    return finished;
}

/* The ranks' counters bound this wait, so this thread only shows that it is still there. */
static void wait_for_ranks(RankPool *pool) {
    doorbell_wait(&pool->doorbell, pool->options.config->watchdog.stall_timeout_s / 8);
    progress_tick(supervisor_engine_progress(pool->options.supervisor));
}

static void settle(RankPool *pool) {
    while (rank_pool_finished(pool) < pool->posted && !fault_is_raised(pool->fault))
        wait_for_ranks(pool);
}

static Rank *first_failed(RankPool *pool) {
    for (int i = 0; i < pool->rank_count; i++)
        if (atomic_load(&pool->ranks[i].failed))
            return &pool->ranks[i];
    return NULL;
}

bool rank_pool_call(RankPool *pool, RankCall *call, void *context, const Drill *drill, Error *error) {
    if (first_failed(pool))
        settle(pool);
    for (int i = 0; i < pool->rank_count; i++)
        atomic_store(&pool->ranks[i].failed, false);
    rank_pool_task(pool, pool->posted)->call = call;
    rank_pool_task(pool, pool->posted)->context = context;
    rank_pool_post(pool, TASK_CALL, drill);

    for (;; wait_for_ranks(pool)) {
        bool finished = rank_pool_finished(pool) == pool->posted;
        if (fault_is_raised(pool->fault))
            return fail(error, ERROR_FAULT, "%s", pool->fault->message);
        /* Its peers may be waiting for a rank that failed, so do not wait for them. */
        const Rank *failed = first_failed(pool);
        if (failed) {
            *error = failed->error;
            return false;
        }
        if (finished)
            return true;
    }
}

bool rank_pool_rows_agree(RankPool *pool, const uint64_t *hashes) {
    int odd = 0, fewest = pool->rank_count;
    for (int rank = 0; rank < pool->rank_count; rank++) {
        int alike = 0;
        for (int other = 0; other < pool->rank_count; other++)
            alike += hashes[other] == hashes[rank];
        if (alike < fewest) {
            fewest = alike;
            odd = rank;
        }
    }
    if (fewest == pool->rank_count)
        return true;
    /* Of two that differ, either may be right. */
    fault_raise(pool->fault, FAULT_BAD_RESULT, pool->rank_count > 2 ? pool->ranks[odd].number : NO_RANK,
                "the hidden rows of rank %d differ from another rank's, so a sum went wrong; run \"tpd check "
                "--links\"",
                pool->ranks[odd].number);
    return false;
}

/* Every rank adds the same terms and samples by the same rule, so any difference is corruption. */
bool rank_pool_agrees(RankPool *pool, const Task *task) {
    if (!rank_pool_rows_agree(pool, task->rows_hashes))
        return false;
    for (int rank = 1; rank < pool->rank_count; rank++) {
        for (int i = 0; i < task->step->sample_count; i++) {
            if (task->results[rank][i].token.id != task->results[0][i].token.id) {
                fault_raise(pool->fault, FAULT_BAD_RESULT, pool->ranks[rank].number,
                            "rank %d drew another token than rank %d", pool->ranks[rank].number,
                            pool->ranks[0].number);
                return false;
            }
        }
    }
    return true;
}

static bool disconnect(Rank *rank, void *context, Error *error) {
    (void)context, (void)error;
    if (rank->device && rank->device->has_graphs)
        rank->device->ops->destroy_graphs(rank->device);
    comm_disconnect(rank->comm);
    return true;
}

void rank_pool_stop(RankPool *pool) {
    Error ignored;
    settle(pool);
    /* After a fault the ranks stay where they are, and the watchdog ends the process. */
    if (fault_is_raised(pool->fault) || !rank_pool_call(pool, disconnect, NULL, NULL, &ignored))
        return;
    rank_pool_post(pool, TASK_EXIT, NULL);
    settle(pool);
    for (int i = 0; i < pool->rank_count; i++)
        pthread_join(pool->ranks[i].thread, NULL);
}

void rank_pool_destroy(RankPool *pool) {
    for (int i = 0; i < MAX_RANKS; i++)
        free(pool->ranks[i].kept_cache.extents);
    for (int i = 0; i < MAX_RANKS; i++)
        if (pool->ranks[i].comm)
            comm_free(pool->ranks[i].comm);
    for (int i = 0; i < MAX_RANKS; i++)
        free(pool->ranks[i].pass);
    if (pool->group)
        comm_group_free(pool->group);
    for (Task *task = pool->tasks; task < pool->tasks + TASK_SLOTS; task++) {
        free(task->step);
        free(task->edits);
        for (int i = 0; i < MAX_RANKS; i++)
            free(task->results[i]);
    }
}
