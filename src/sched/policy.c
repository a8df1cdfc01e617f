/* The scheduling policy.
 *
 * Sequences stand in one queue: resumed ones first, then by priority, then by arrival. Every sequence that is
 * generating gets a row in every step, unless its mask is late or the step lacks room for its edits. Prompts
 * share the remaining rows in the queue's order, with two exceptions for a prompt of the same rank that has
 * at most half as much left to compute:
 *
 *   it may take up to half of those rows from the first prompt, which keeps the other half;
 *   it may start before a prompt that does not fit in memory yet, while that one is waiting for sequences
 *   ahead of it anyway.
 *
 * An image that must lie within one step would wait for ever under a steady load. So while it lacks rows,
 * nothing behind it starts, nothing overtakes, and no stream has drafts.
 *
 * A sequence is admitted with memory for all that it already holds. When a growing one finds none, the last
 * running one in the queue gives up all of its own and is computed again later, so the first always finishes.
 */
#include <string.h>

#include "scheduler.h"

enum {
    MAX_OVERTAKERS = STEP_MAX_PREFILLS / 2, /* in a step */
    /* Looking a long prompt up in the prefix cache takes a millisecond or more, so it is rationed. */
    LOOK_UPS_IN_STEP = 4,
    STEPS_BETWEEN_TRIES = 8,
};

/* The step being planned, and the totals that it may reach for now. */
typedef struct Batch {
    Step *step;
    uint64_t *ids;
    int token_limit;
    int sample_limit;
    int prefill_limit;
} Batch;

static uint64_t this_step(const Scheduler *scheduler) {
    return scheduler->planned + 1;
}

/* For a waiting sequence, an estimate. */
static int rows_left(const Sequence *sequence) {
    return sequence_goal(sequence) -
           (sequence->state == SEQUENCE_RUNNING ? sequence->computed : sequence->expected_hit);
}

/* ---- Memory. A sequence that is in the step must keep what it has, so all preemption comes first. */

/* A suspect that needs the room comes last only if nobody else is running. */
static void preempt_last(Scheduler *scheduler, const Sequence *needy) {
    const Sequence *spared = needy->job.alone && running_count(scheduler) > 1 ? needy : NULL;
    Sequence *victim = TAILQ_LAST(&scheduler->queue, Queue);
    while (victim->state != SEQUENCE_RUNNING || victim == spared)
        victim = TAILQ_PREV(victim, Queue, link);
    scheduler_release(scheduler, victim);
    scheduler->totals.preemptions++;
}

/* Gives a running sequence what its next chunk needs, unless it turns out to be the last itself. */
static void grow(Scheduler *scheduler, Sequence *sequence) {
    while (sequence->state == SEQUENCE_RUNNING) {
        Demand demand = cache_demand(&scheduler->cache, sequence);
        if (pool_fits(scheduler->cache.pool, &demand)) {
            cache_supply(&scheduler->cache, sequence, demand);
            return;
        }
        preempt_last(scheduler, sequence);
    }
}

/* A spare page for each running sequence keeps a newcomer from being preempted straight away. */
static bool has_memory_for(const Scheduler *scheduler, const Sequence *sequence) {
    Demand demand = cache_demand(&scheduler->cache, sequence);
    for (int group = 0; group < scheduler->limits.layout.page_group_count; group++)
        demand.units[group] += running_count(scheduler);
    return pool_fits(scheduler->cache.pool, &demand);
}

/* A preempted sequence's last token was left in the slot that it lost; it must reach the host first. */
static bool has_slot_for(const Scheduler *scheduler, const Sequence *sequence) {
    return scheduler->free_slots.count > 0 && sequence->undelivered == 0;
}

static Hit look_up(const Scheduler *scheduler, Sequence *sequence) {
    Hit hit = cache_look_up(&scheduler->cache, sequence);
    sequence->expected_hit = hit.position;
    sequence->looked_in = this_step(scheduler);
    return hit;
}

static bool admit_at(Scheduler *scheduler, Sequence *sequence, Hit hit) {
    if (!cache_share(&scheduler->cache, sequence, hit))
        return false;
    if (!has_memory_for(scheduler, sequence)) {
        cache_release(&scheduler->cache, sequence);
        if (running_count(scheduler) > 0)
            return false;
        /* Its cached pages lie scattered over too many blocks. Computed afresh, they fit. */
        cache_share(&scheduler->cache, sequence, (Hit){0});
    }

    sequence->has_shared |= sequence->computed > 0;
    if (!sequence->has_run) {
        sequence->has_run = true;
        sequence->admitted = scheduler->now;
        sequence->cached_tokens = sequence->computed;
        scheduler->totals.prefix_queries += sequence->tokens.count;
        scheduler->totals.prefix_hits += sequence->computed;
    }
    sequence->slot = scheduler->free_slots.ids[--scheduler->free_slots.count];
    sequence->state = SEQUENCE_RUNNING;
    cache_supply(&scheduler->cache, sequence, cache_demand(&scheduler->cache, sequence));
    return true;
}

static bool admit(Scheduler *scheduler, Sequence *sequence) {
    return has_slot_for(scheduler, sequence) && admit_at(scheduler, sequence, look_up(scheduler, sequence));
}

/* ---- Rows */

static bool has_room(const Batch *batch) {
    const Step *step = batch->step;
    return step->token_count < batch->token_limit && step->sample_count < batch->sample_limit &&
           step->sequence_count - step->decode_count < batch->prefill_limit;
}

static bool wants_rows(const Scheduler *scheduler, const Sequence *sequence) {
    return sequence->last_step < this_step(scheduler) && !sequence->awaits_mask && rows_left(sequence) > 0;
}

/* For its draw, and for those after its drafts. */
static size_t edit_words(const Scheduler *scheduler, const Sequence *sequence) {
    int draws = 1 + sequence->drafts.next.count;
    return draws * logit_processor_words(sequence->processor, scheduler->limits.vocabulary,
                                         sequence_slack(sequence) + draws);
}

/* Gives a running sequence that wants rows as many as there is room for. */
static void include(Scheduler *scheduler, Sequence *sequence, const Batch *batch) {
    Flight *flight = &scheduler->flights[scheduler->planned % STEPS_IN_FLIGHT];
    const SchedulerLimits *limits = &scheduler->limits;
    Step *step = batch->step;
    if (flight->edit_words + edit_words(scheduler, sequence) > limits->edit_words)
        sequence->drafts.next.count = 0;
    size_t words = edit_words(scheduler, sequence);
    if (flight->edit_words + words > limits->edit_words)
        return; /* others have penalties on very many tokens; it waits until one of them ends */

    Chunk chunk = {
        .end = sequence->computed + MIN(rows_left(sequence), batch->token_limit - step->token_count),
        .sample_limit = batch->sample_limit,
        .is_edited = words > 0,
    };
    chunk.end = encoder_advance(&scheduler->encoder, sequence, chunk.end, step);
    if (scheduler->encoder.client == sequence)
        sequence->last_step = this_step(scheduler);
    if (chunk.end == sequence->computed)
        return;
    bool mask_may_be_late = chunk.end == sequence_goal(sequence) &&
                            logit_processor_is_constrained(sequence->processor) &&
                            (sequence->undelivered > 0 || !logit_processor_is_ready(sequence->processor));
    if (!cache_begin_chunk(&scheduler->cache, sequence, mask_may_be_late, &chunk))
        return;
    flight->edit_words += words;

    batch->ids[step->sequence_count] = sequence->job.id;
    sequence->last_step = this_step(scheduler);
    int samples = step->sample_count;
    sequence_plan(sequence, chunk, limits->layout.page_group_count, step);
    cache_publish(&scheduler->cache, sequence);
    for (int i = samples; i < step->sample_count; i++)
        flight->owners[i] = i < step->sample_count - sequence->drafts.next.count ? sequence : NULL;
    flight->sample_count = step->sample_count;
}

/* ---- Overtaking */

static bool is_recent(const Scheduler *scheduler, uint64_t step) {
    return step > 0 && step + STEPS_BETWEEN_TRIES > this_step(scheduler);
}

/* The next in the queue, if it is of the same rank. */
static Sequence *next_equal(const Sequence *sequence) {
    Sequence *next = TAILQ_NEXT(sequence, link);
    return next && !outranks(sequence, next) ? next : NULL;
}

/* A long prompt is short if the cache has most of it, as it has of a conversation's next turn. */
static void refresh_estimates(const Scheduler *scheduler, const Sequence *overtaken) {
    for (int i = 0; i < LOOK_UPS_IN_STEP; i++) {
        Sequence *stalest = NULL;
        for (Sequence *other = next_equal(overtaken); other; other = next_equal(other))
            if (other->state == SEQUENCE_WAITING && (!stalest || other->looked_in < stalest->looked_in))
                stalest = other;
        if (!stalest || is_recent(scheduler, stalest->looked_in))
            return;
        look_up(scheduler, stalest);
    }
}

static Sequence *shortest_behind(const Scheduler *scheduler, const Sequence *overtaken) {
    Sequence *shortest = NULL;
    int shortest_rows = rows_left(overtaken) / 2 + 1;
    for (Sequence *other = next_equal(overtaken); other; other = next_equal(other)) {
        bool may_run = other->state == SEQUENCE_RUNNING || has_slot_for(scheduler, other);
        if (may_run && wants_rows(scheduler, other) && !is_recent(scheduler, other->refused_in) &&
            rows_left(other) < shortest_rows) {
            shortest = other;
            shortest_rows = rows_left(other);
        }
    }
    return shortest;
}

/* One that begins like a prompt in progress waits for those pages, instead of computing them a second time.
 */
static bool admit_out_of_turn(Scheduler *scheduler, Sequence *sequence, const Sequence *overtaken) {
    Hit hit = look_up(scheduler, sequence);
    Sequence *other;
    TAILQ_FOREACH (other, &scheduler->queue, link)
        if (other->state == SEQUENCE_RUNNING && cache_will_extend(&scheduler->cache, other, sequence, hit))
            return false;
    return rows_left(sequence) <= rows_left(overtaken) / 2 && admit_at(scheduler, sequence, hit);
}

static void overtake(Scheduler *scheduler, const Sequence *overtaken, const Batch *batch) {
    if (scheduler->free_slots.count > 0)
        refresh_estimates(scheduler, overtaken);
    for (int i = 0; i < MAX_OVERTAKERS && has_room(batch); i++) {
        Sequence *sequence = shortest_behind(scheduler, overtaken);
        if (!sequence)
            return;
        if (sequence->state == SEQUENCE_RUNNING || admit_out_of_turn(scheduler, sequence, overtaken))
            include(scheduler, sequence, batch);
        if (sequence->last_step < this_step(scheduler))
            sequence->refused_in = this_step(scheduler);
    }
}

/* Where the first prompt is running, leaves it half of the room and lets shorter ones have the rest. */
static void share_with_short_prompts(Scheduler *scheduler, Batch batch) {
    const Sequence *first = TAILQ_FIRST(&scheduler->queue);
    while (first && first->state == SEQUENCE_RUNNING &&
           !(wants_rows(scheduler, first) && rows_left(first) > 1))
        first = TAILQ_NEXT(first, link);
    if (!first || first->state != SEQUENCE_RUNNING)
        return;
    batch.token_limit -= MIN((batch.token_limit - batch.step->token_count + 1) / 2, rows_left(first));
    batch.sample_limit -= (batch.sample_limit - batch.step->sample_count + 1) / 2;
    batch.prefill_limit--;
    overtake(scheduler, first, &batch);
}

/* ---- A step */

static void plan_prompts(Scheduler *scheduler, const Batch *batch) {
    if (!scheduler->is_cramped)
        share_with_short_prompts(scheduler, *batch);
    scheduler->is_cramped = false;
    Sequence *sequence, *blocked = NULL; /* the first that cannot start */
    TAILQ_FOREACH (sequence, &scheduler->queue, link) {
        if (!has_room(batch))
            return;
        if (sequence->state == SEQUENCE_WAITING && !blocked && !scheduler->is_cramped &&
            !admit(scheduler, sequence))
            blocked = sequence;
        if (sequence->state != SEQUENCE_RUNNING || !wants_rows(scheduler, sequence))
            continue;
        int computed = sequence->computed;
        include(scheduler, sequence, batch);
        scheduler->is_cramped |=
            sequence->computed == computed && encoder_is_ready(&scheduler->encoder, sequence);
    }
    if (blocked && !scheduler->is_cramped && blocked != TAILQ_FIRST(&scheduler->queue) &&
        scheduler->free_slots.count > 0)
        overtake(scheduler, blocked, batch);
}

static void plan_together(Scheduler *scheduler, const Batch *batch) {
    Sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->queue, link)
        grow(scheduler, sequence);
    if (!scheduler->is_cramped)
        plan_rounds(scheduler);
    TAILQ_FOREACH (sequence, &scheduler->queue, link)
        if (sequence->state == SEQUENCE_RUNNING && wants_rows(scheduler, sequence) &&
            rows_left(sequence) == 1 && sequence->drafts.next.count == 0)
            include(scheduler, sequence, batch);
    batch->step->decode_count = batch->step->sequence_count;
    TAILQ_FOREACH (sequence, &scheduler->queue, link)
        if (sequence->drafts.next.count > 0)
            include(scheduler, sequence, batch);
    plan_prompts(scheduler, batch);
}

/* One that is waiting for its mask has no rows in any step, so others may run meanwhile. */
static Sequence *first_suspect(const Scheduler *scheduler) {
    Sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->queue, link)
        if (sequence->job.alone && !sequence->awaits_mask)
            return sequence;
    return NULL;
}

static void plan_alone(Scheduler *scheduler, Sequence *suspect, const Batch *batch) {
    if (suspect->undelivered > 0)
        return;
    grow(scheduler, suspect);
    while (suspect->state == SEQUENCE_WAITING && !admit(scheduler, suspect))
        preempt_last(scheduler, suspect);
    if (wants_rows(scheduler, suspect))
        include(scheduler, suspect, batch);
}

bool scheduler_plan(Scheduler *scheduler, Step *step, uint64_t *ids) {
    memset(step, 0, offsetof(Step, sequences));
    encoder_begin_step(&scheduler->encoder);
    Sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->queue, link) {
        sequence->drafts.next = (Round){0};
        if (sequence->state == SEQUENCE_RUNNING) {
            cache_settle(&scheduler->cache, sequence);
            encoder_note(&scheduler->encoder, sequence);
        }
        sequence->awaits_mask = sequence->awaits_mask && !logit_processor_is_ready(sequence->processor);
    }

    const Batch batch = {step, ids, scheduler->limits.tokens, scheduler->limits.samples, STEP_MAX_PREFILLS};
    Sequence *suspect = first_suspect(scheduler);
    if (suspect)
        plan_alone(scheduler, suspect, &batch);
    else
        plan_together(scheduler, &batch);
    if (step->token_count == 0 && step->encoding.stage_count == 0)
        return false;
    encoder_end_step(&scheduler->encoder, step, ids);
    if (scheduler->cache.states)
        states_end_step(scheduler->cache.states);
    scheduler->planned++;
    return true;
}
