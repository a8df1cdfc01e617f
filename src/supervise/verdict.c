/* Decides whether anything has stalled, and whom to blame. No clock, no thread, no I/O. */
#include "supervise/verdict.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

double verdict_interval(double stall_timeout_s) {
    return MIN(0.05, stall_timeout_s / 12);
}

double verdict_counted_time(double elapsed_s, double stall_timeout_s) {
    return MIN(elapsed_s, 3 * verdict_interval(stall_timeout_s));
}

static bool has_work(const Counters *counters) {
    return counters->begun != counters->finished;
}

static bool is_in_collective(const Counters *counters) {
    return counters->entered != counters->left;
}

/* `begun` is left out: being handed more work is no advance. */
static bool has_moved(const Counters *before, const Counters *after) {
    return before->finished != after->finished || before->ticks != after->ticks ||
           before->entered != after->entered || before->left != after->left;
}

/* Work that has just appeared starts at zero, since it may be only an instant old. */
static bool is_stuck(const Counters *before, const Counters *after) {
    return has_work(before) && has_work(after) && !has_moved(before, after);
}

/* ---- Blame */

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* Negative when rank `a` is further behind than rank `b`. */
static int compare_ranks(const Watch *watch, int a, int b) {
    const Counters *first = &watch->previous.ranks[a], *second = &watch->previous.ranks[b];
    bool is_starting = watch->previous.stage == STAGE_STARTING;
    int by_work = COMPARE(has_work(second), has_work(first));
    /* Loading has no collectives to count. Ranks that are through wait for the one that fell silent first. */
    bool is_loading = is_starting && !is_in_collective(first) && !is_in_collective(second);
    const int criteria[] = {
        is_starting ? by_work : 0,
        COMPARE(first->entered, second->entered),
        by_work,
        COMPARE(first->finished, second->finished),
        COMPARE(first->left, second->left),
        is_loading ? COMPARE(watch->rank_silent_s[b], watch->rank_silent_s[a]) : 0,
    };
    for (size_t i = 0; i < COUNT_OF(criteria); i++)
        if (criteria[i] != 0)
            return criteria[i];
    return 0;
}

/* The lowest of the ranks that are furthest behind, or NO_RANK when several ranks are all level. */
static int rank_behind(const Watch *watch) {
    int worst = 0;
    bool are_level = watch->previous.rank_count > 1;
    for (int rank = 1; rank < watch->previous.rank_count; rank++) {
        int order = compare_ranks(watch, rank, worst);
        are_level &= order == 0;
        if (order < 0)
            worst = rank;
    }
    return are_level ? NO_RANK : worst;
}

PRINTF(2) static void explain(Verdict *verdict, const char *format, ...) {
    size_t length = strlen(verdict->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(verdict->message + length, sizeof verdict->message - length, format, arguments);
    va_end(arguments);
}

static void blame_ranks(Verdict *verdict, const Watch *watch, double timeout_s) {
    const Snapshot *snapshot = &watch->previous;
    uint64_t most_entered = 0;
    bool waits_in_collective = false;
    for (int rank = 0; rank < snapshot->rank_count; rank++) {
        most_entered = MAX(most_entered, snapshot->ranks[rank].entered);
        waits_in_collective |= snapshot->rank_count > 1 && is_in_collective(&snapshot->ranks[rank]);
    }

    bool is_starting = snapshot->stage == STAGE_STARTING;
    verdict->cause = FAULT_STALL;
    verdict->rank = rank_behind(watch);
    explain(verdict, "no rank has advanced for %g s%s; ", timeout_s, is_starting ? " during start-up" : "");
    if (verdict->rank == NO_RANK)
        explain(verdict, "all are level, at collective %" PRIu64, most_entered);
    else if (snapshot->ranks[verdict->rank].entered < most_entered)
        explain(verdict, "rank %d has not entered collective %" PRIu64, verdict->rank,
                snapshot->ranks[verdict->rank].entered + 1);
    else
        explain(verdict, "rank %d has not finished its work", verdict->rank);
    if (is_starting && waits_in_collective)
        explain(verdict, "; if ACS or an IOMMU blocks traffic between the GPUs, try NCCL_P2P_DISABLE=1");
}

/* ---- Time */

/* Adds the time since the last look to whatever is stuck. Returns whether the engine or a rank moved. */
static bool account(Watch *watch, const Snapshot *after, double now) {
    const Snapshot *before = &watch->previous;
    /* A new stage has a new timeout, so it starts afresh. */
    bool is_same_stage = before->stage == after->stage;
    double elapsed = verdict_counted_time(now - watch->time, watch->stall_timeout_s);

    bool ranks_moved = false, ranks_have_work = false;
    for (int rank = 0; rank < after->rank_count; rank++) {
        bool moved = has_moved(&before->ranks[rank], &after->ranks[rank]);
        watch->rank_silent_s[rank] = moved ? 0 : watch->rank_silent_s[rank] + elapsed;
        ranks_moved |= moved;
        ranks_have_work |= has_work(&before->ranks[rank]) && has_work(&after->ranks[rank]);
    }
    bool engine_moved = has_moved(&before->engine, &after->engine);

    /* Ranks wait for each other, so they stall as a group. The engine may be waiting for them. Start-up as a
     * whole counts as its work, so that no part of it goes unwatched. */
    bool ranks_stuck = ranks_have_work && !ranks_moved;
    bool engine_stuck =
        after->stage == STAGE_STARTING ? !engine_moved : is_stuck(&before->engine, &after->engine);
    engine_stuck &= !ranks_have_work && !ranks_moved;
    bool loop_stuck = is_stuck(&before->loop, &after->loop);
    /* A shutdown waits for threads and devices, under a bound of its own. */
    if (after->stage == STAGE_STOPPING)
        engine_stuck = loop_stuck = false;

    watch->ranks_stuck_s = is_same_stage && ranks_stuck ? watch->ranks_stuck_s + elapsed : 0;
    watch->engine_stuck_s = is_same_stage && engine_stuck ? watch->engine_stuck_s + elapsed : 0;
    watch->loop_stuck_s = is_same_stage && loop_stuck ? watch->loop_stuck_s + elapsed : 0;
    watch->time = now;
    watch->previous = *after;
    return ranks_moved || engine_moved;
}

Verdict verdict_next(Watch *watch, const Snapshot *snapshot, double now) {
    Verdict verdict = {.rank = NO_RANK, .has_advanced = account(watch, snapshot, now)};
    double timeout_s = snapshot->was_ready ? watch->stall_timeout_s : watch->start_timeout_s;
    double longest_s = MAX(watch->ranks_stuck_s, MAX(watch->engine_stuck_s, watch->loop_stuck_s));
    if (longest_s < timeout_s) {
        verdict.condition = longest_s < timeout_s / 2 ? CONDITION_SOUND : CONDITION_SUSPECT;
        return verdict;
    }

    verdict.condition = CONDITION_FAULT;
    if (watch->ranks_stuck_s >= timeout_s) {
        blame_ranks(&verdict, watch, timeout_s);
    } else if (watch->loop_stuck_s >= timeout_s) {
        verdict.cause = FAULT_LOOP_HANG;
        explain(&verdict, "the event loop has not advanced for %g s", timeout_s);
    } else {
        verdict.cause = FAULT_ENGINE_HANG;
        explain(&verdict, "%s has not advanced for %g s", snapshot->was_ready ? "the engine" : "start-up",
                timeout_s);
    }
    return verdict;
}
