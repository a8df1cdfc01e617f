/* Hands tasks to the rank threads and waits for them. */
#include "team.h"

#include <stdio.h>
#include <stdlib.h>

void doorbell_init(Doorbell *doorbell) {
    pthread_mutex_init(&doorbell->mutex, NULL);
    condition_init(&doorbell->condition);
}

void doorbell_ring(Doorbell *doorbell) {
    pthread_mutex_lock(&doorbell->mutex);
    doorbell->rung = true;
    pthread_mutex_unlock(&doorbell->mutex);
    pthread_cond_signal(&doorbell->condition);
}

void doorbell_wait(Doorbell *doorbell, double seconds) {
    pthread_mutex_lock(&doorbell->mutex);
    if (!doorbell->rung)
        condition_wait(&doorbell->condition, &doorbell->mutex, seconds);
    doorbell->rung = false;
    pthread_mutex_unlock(&doorbell->mutex);
}

void team_wake_ranks(Team *team) {
    for (int i = 0; i < MAX_RANKS; i++)
        doorbell_ring(&team->ranks[i].doorbell);
}

static void wake_everyone(void *context) {
    Team *team = context;
    doorbell_ring(&team->doorbell);
    team_wake_ranks(team);
}

void team_init(Team *team, const EngineOptions *options) {
    team->options = *options;
    team->fault = supervisor_fault(options->supervisor);
    doorbell_init(&team->doorbell);
    for (int i = 0; i < MAX_RANKS; i++)
        doorbell_init(&team->ranks[i].doorbell);
    supervisor_on_fault(options->supervisor, wake_everyone, team);
}

static void wake_director(void *context) {
    doorbell_ring(&((Team *)context)->doorbell);
}

/* The watchdog sees the ranks of other hosts too, so it can tell a slow host from a stall, and whom to blame.
 */
static bool watch_ranks(Team *team, const DeviceList *all, Error *error) {
    Progress *records[MAX_RANKS] = {0};
    for (int i = 0; i < all->count; i++)
        records[i] = supervisor_add_rank(team->options.supervisor, i / team->devices.count, all->names[i]);
    for (int i = 0; i < team->devices.count; i++)
        team->ranks[i].progress = records[team_rank_number(team, i)];
    return !team->options.cluster ||
           cluster_watch(team->options.cluster, records, wake_director, team, error);
}

bool team_start_ranks(Team *team, const DeviceList *all, Error *error) {
    if (!watch_ranks(team, all, error))
        return false;
    int vocabulary = checkpoint_architecture(team->options.checkpoint)->vocabulary;
    size_t max_pages = (size_t)team->limits.sequences * divide_up(team->limits.context, PAGE_TOKENS);
    for (Task *task = team->tasks; task < team->tasks + TASK_RING; task++) {
        task->step = allocate(1, step_size(max_pages));
        task->edits = allocate(1, logit_edits_size(logit_edits_capacity(team->limits.samples, vocabulary)));
        for (int i = 0; i < team->devices.count; i++)
            task->results[i] = allocate(team->limits.samples, sizeof(Sampled));
    }

    for (int i = 0; i < team->devices.count; i++) {
        Rank *rank = &team->ranks[i];
        rank->team = team;
        rank->index = i;
        rank->number = team_rank_number(team, i);
        rank->weights_descriptor = -1;
        rank->comm = comm_new(team->group, rank->number, team->fault);
        supervisor_watch_comm(team->options.supervisor, rank->number, rank->comm);
        char name[24];
        snprintf(name, sizeof name, "rank-%d", rank->number);
        if (!thread_start(&rank->thread, name, rank_run, rank, error))
            return false;
        team->rank_count++;
    }
    return true;
}

void team_post(Team *team, TaskKind kind, const Drill *drill) {
    Task *task = team_task(team, team->posted++);
    task->kind = kind;
    atomic_store(&task->edits_pending, kind == TASK_STEP && task->step->edited_count > 0);
    task->has_drill = drill != NULL;
    if (drill)
        task->drill = *drill;
    if (team->is_relaying)
        relay_task(team, task);
    for (int i = 0; i < team->rank_count; i++)
        atomic_store(&team->ranks[i].progress->begun, team->posted);
    team_wake_ranks(team);
}

uint64_t team_finished(const Team *team) {
    uint64_t finished = team->is_relaying ? cluster_confirmed(team->options.cluster) : team->posted;
    for (int i = 0; i < team->rank_count; i++) {
        uint64_t own = atomic_load(&team->ranks[i].progress->finished);
        finished = MIN(finished, own);
    }
    return finished;
}

/* The ranks' counters bound this wait, so the director only shows that it is still there. */
static void wait_for_ranks(Team *team) {
    doorbell_wait(&team->doorbell, team->options.config->watchdog.stall_timeout_s / 8);
    progress_tick(supervisor_engine_progress(team->options.supervisor));
}

static void settle(Team *team) {
    while (team_finished(team) < team->posted && !fault_is_raised(team->fault))
        wait_for_ranks(team);
}

static Rank *first_failed(Team *team) {
    for (int i = 0; i < team->rank_count; i++)
        if (atomic_load(&team->ranks[i].failed))
            return &team->ranks[i];
    return NULL;
}

bool team_do(Team *team, Chore *chore, const Drill *drill, Error *error) {
    if (first_failed(team))
        settle(team);
    for (int i = 0; i < team->rank_count; i++)
        atomic_store(&team->ranks[i].failed, false);
    team_task(team, team->posted)->chore = chore;
    team_post(team, TASK_CHORE, drill);

    for (;; wait_for_ranks(team)) {
        bool finished = team_finished(team) == team->posted;
        if (fault_is_raised(team->fault))
            return fail(error, ERROR_FAULT, "%s", team->fault->message);
        /* Its peers may be waiting for a rank that failed, so do not wait for them. */
        const Rank *failed = first_failed(team);
        if (failed) {
            *error = failed->error;
            return false;
        }
        if (finished)
            return true;
    }
}

/* Every rank samples from the same logits by the same rule, so any difference is corruption. */
bool team_agrees(Team *team, const Task *task) {
    for (int rank = 1; rank < team->rank_count; rank++) {
        for (int i = 0; i < task->step->sample_count; i++) {
            if (task->results[rank][i].token.id != task->results[0][i].token.id) {
                fault_raise(team->fault, FAULT_BAD_RESULT, team->ranks[rank].number,
                            "rank %d drew another token than rank %d", team->ranks[rank].number,
                            team->ranks[0].number);
                return false;
            }
        }
    }
    return true;
}

static bool disconnect(Rank *rank, Error *error) {
    (void)error;
    if (rank->device && rank->device->has_graphs)
        rank->device->ops->destroy_graphs(rank->device);
    comm_disconnect(rank->comm);
    return true;
}

void team_stop_ranks(Team *team) {
    Error ignored;
    settle(team);
    /* After a fault the ranks stay where they are, and the watchdog ends the process. */
    if (fault_is_raised(team->fault) || !team_do(team, disconnect, NULL, &ignored))
        return;
    team_post(team, TASK_EXIT, NULL);
    settle(team);
    for (int i = 0; i < team->rank_count; i++)
        pthread_join(team->ranks[i].thread, NULL);
}

void team_destroy(Team *team) {
    for (int i = 0; i < MAX_RANKS; i++)
        if (team->ranks[i].comm)
            comm_free(team->ranks[i].comm);
    if (team->group)
        comm_group_free(team->group);
    for (Task *task = team->tasks; task < team->tasks + TASK_RING; task++) {
        free(task->step);
        free(task->edits);
        for (int i = 0; i < MAX_RANKS; i++)
            free(task->results[i]);
    }
}
