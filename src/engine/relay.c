/* How the leader's engine directs the ranks of other hosts.
 *
 * The leader sends each task as it posts it. A follower posts the same task to its own ranks, and confirms it
 * once they have all finished it before any fault there. Only then does the leader count the task as
 * finished: to its own ranks, a step that another host aborted can look like a success. */
#include <string.h>
#include <xxhash.h>

#include "team.h"

_Static_assert((int)TASK_RING <= CLUSTER_MAX_UNCONFIRMED, "every task in the ring keeps its digest");

typedef enum RelayKind {
    RELAY_STEP,
    RELAY_EDITS,
    RELAY_PROBE_COLLECTIVE,
    RELAY_PROBE_FORWARD,
} RelayKind;

/* An order starts with this. The parts of a Step or a LogitEdits that are in use follow. */
typedef struct Heading {
    uint64_t number; /* of the task */
    RelayKind kind;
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

static bool pass_step(Passage *passage, const Team *team, Step *step) {
    const DeviceLimits *limits = &team->limits;
    int64_t max_pages = limits->sequences * divide_up(limits->context, PAGE_TOKENS);
    return pass(passage, step, 1, 1, offsetof(Step, sequences)) &&
           pass(passage, step->sequences, step->sequence_count, limits->sequences, sizeof(StepSequence)) &&
           pass(passage, step->samples, step->sample_count, limits->samples, sizeof(StepSample)) &&
           pass(passage, step->tokens, step->token_count, limits->tokens, sizeof(StepToken)) &&
           pass(passage, step->pages, step->page_count, max_pages, sizeof(int32_t));
}

static bool pass_edits(Passage *passage, const Team *team, const Task *task) {
    LogitEdits *edits = task->edits;
    int vocabulary = checkpoint_architecture(team->options.checkpoint)->vocabulary;
    int64_t max_words = (int64_t)logit_edits_capacity(team->limits.samples, vocabulary);
    return pass(passage, edits, 1, 1, offsetof(LogitEdits, rows)) &&
           pass(passage, edits->rows, task->step->sample_count, team->limits.samples, sizeof(LogitEditRow)) &&
           pass(passage, edits->words, edits->word_count, max_words, sizeof(uint32_t));
}

static uint64_t digest_of(const Task *task) {
    uint64_t digest = 0;
    for (int i = 0; task->kind == TASK_STEP && i < task->step->sample_count; i++)
        digest = XXH3_64bits_withSeed(&task->results[0][i].token.id, sizeof(int32_t), digest);
    return digest;
}

/* ---- The leader */

static void send_order(Team *team, RelayKind kind, uint64_t number) {
    const Task *task = team_task(team, number);
    AUTO_BUFFER order = {0};
    buffer_append(&order, &(Heading){number, kind, task->has_drill, task->drill}, sizeof(Heading));
    if (kind == RELAY_STEP)
        pass_step(&(Passage){.orders = &order}, team, task->step);
    if (kind == RELAY_EDITS)
        pass_edits(&(Passage){.orders = &order}, team, task);
    cluster_order(team->options.cluster, &order);
}

/* While serving, the only chores are the two probes. */
void relay_task(Team *team, const Task *task) {
    RelayKind probe = task->chore == probe_forward ? RELAY_PROBE_FORWARD : RELAY_PROBE_COLLECTIVE;
    send_order(team, task->kind == TASK_STEP ? RELAY_STEP : probe, team->posted - 1);
}

void relay_edits(Team *team, uint64_t number) {
    send_order(team, RELAY_EDITS, number);
}

bool relay_agrees(Team *team, uint64_t number) {
    int rank = cluster_dissenter(team->options.cluster, number, digest_of(team_task(team, number)));
    if (rank != NO_RANK)
        fault_raise(team->fault, FAULT_BAD_RESULT, rank, "rank %d drew another token than rank 0", rank);
    return rank == NO_RANK;
}

/* ---- A follower */

static bool obey_edits(Team *team, Passage *passage, uint64_t number) {
    Task *task = team_task(team, number);
    if (!atomic_load(&task->edits_pending) || !pass_edits(passage, team, task))
        return false;
    atomic_store(&task->edits_pending, false);
    team_wake_ranks(team);
    return true;
}

/* Returns whether the order made sense. The leader reuses a task only after this host has confirmed it. */
static bool obey(Team *team, Passage *passage, uint64_t confirmed) {
    Heading heading;
    if (!pass(passage, &heading, 1, 1, sizeof heading) || heading.kind > RELAY_PROBE_FORWARD)
        return false;
    if (heading.kind == RELAY_EDITS)
        return obey_edits(team, passage, heading.number);

    Task *task = team_task(team, heading.number);
    if (heading.number != team->posted || team->posted - confirmed >= TASK_RING ||
        (heading.kind == RELAY_STEP && !pass_step(passage, team, task->step)))
        return false;
    task->chore = heading.kind == RELAY_PROBE_FORWARD ? probe_forward : probe_collective;
    team_post(team, heading.kind == RELAY_STEP ? TASK_STEP : TASK_CHORE,
              heading.has_drill ? &heading.drill : NULL);
    return true;
}

static bool went_well(Team *team, const Task *task) {
    for (const Rank *rank = team->ranks; rank < team->ranks + team->rank_count; rank++)
        if (atomic_load(&rank->failed))
            fault_raise(team->fault, FAULT_BAD_RESULT, NO_RANK, "a probe failed: %s", rank->error.message);
    return (task->kind != TASK_STEP || team_agrees(team, task)) && !fault_is_raised(team->fault);
}

void relay_follow(Team *team) {
    Cluster *cluster = team->options.cluster;
    Progress *progress = supervisor_engine_progress(team->options.supervisor);
    AUTO_BUFFER orders = {0};
    uint64_t confirmed = team->posted;
    while (!atomic_load(&team->stopping) && !fault_is_raised(team->fault)) {
        atomic_fetch_add(&progress->begun, 1);
        for (; confirmed < team_finished(team) && went_well(team, team_task(team, confirmed)); confirmed++)
            cluster_confirm(cluster, confirmed, digest_of(team_task(team, confirmed)));

        cluster_take_orders(cluster, &orders);
        Passage passage = {.orders = &orders, .is_incoming = true};
        while (passage.taken < orders.length && !fault_is_raised(team->fault))
            if (!obey(team, &passage, confirmed))
                fault_raise(team->fault, FAULT_HOST_LOST, 0,
                            "the leader gave an order that makes no sense here");
        atomic_fetch_add(&progress->finished, 1);
        doorbell_wait(&team->doorbell, 1); /* a ring ends it; the bound is only a backstop */
    }
}
