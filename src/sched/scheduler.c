/* The queue of sequences, and what becomes of a step once it is planned: its logit edits and its results. */
#include "scheduler.h"

#include <stdlib.h>

void event_list_append(EventList *list, const Event *event) {
    list->events = array_reserve(list->events, &list->capacity, list->count + 1, sizeof *event);
    list->events[list->count++] = *event;
}

Scheduler *scheduler_new(SchedulerLimits limits, MaskMaker *masks) {
    Scheduler *scheduler = allocate(1, sizeof *scheduler);
    scheduler->limits = limits;
    scheduler->masks = masks;
    scheduler->encoder = (Encoder){.limits = limits.encoder, .step_tokens = limits.tokens};
    TAILQ_INIT(&scheduler->queue);
    for (int slot = limits.sequences - 1; slot >= 0; slot--)
        token_list_append(&scheduler->free_slots, slot);
    cache_open(&scheduler->cache, &limits);
    return scheduler;
}

void scheduler_release(Scheduler *scheduler, Sequence *sequence) {
    if (sequence->state == SEQUENCE_RUNNING)
        token_list_append(&scheduler->free_slots, sequence->slot);
    cache_release(&scheduler->cache, sequence);
    drafts_release(&sequence->drafts);
    sequence->state = SEQUENCE_WAITING;
}

static void end(Scheduler *scheduler, Sequence *sequence) {
    scheduler_release(scheduler, sequence);
    TAILQ_REMOVE(&scheduler->queue, sequence, link);
    scheduler->queue_length--;
    sequence->state = SEQUENCE_ENDED;
}

static void free_if_unused(Sequence *sequence) {
    if (sequence->state == SEQUENCE_ENDED && sequence->samples_in_flight == 0)
        sequence_free(sequence);
}

/* Returns the sample's sequence, or NULL if the sample does not count. From now on it does not. */
static Sequence *disown(Flight *flight, int sample) {
    Sequence *sequence = flight->owners[sample];
    flight->owners[sample] = NULL;
    if (sequence)
        sequence->samples_in_flight--;
    return sequence;
}

void scheduler_free(Scheduler *scheduler) {
    if (!scheduler)
        return;
    while (!TAILQ_EMPTY(&scheduler->queue))
        scheduler_cancel(scheduler, TAILQ_FIRST(&scheduler->queue)->job.id);
    for (Flight *flight = scheduler->flights; flight < scheduler->flights + STEPS_IN_FLIGHT; flight++) {
        for (int i = 0; i < flight->sample_count; i++) {
            Sequence *sequence = disown(flight, i);
            if (sequence)
                free_if_unused(sequence);
        }
    }
    token_list_free(&scheduler->free_slots);
    cache_close(&scheduler->cache);
    free(scheduler);
}

void scheduler_set_time(Scheduler *scheduler, double now) {
    scheduler->now = now;
}

void scheduler_add(Scheduler *scheduler, Job copy) {
    Sequence *sequence = sequence_new(copy, scheduler->masks);
    Sequence *ahead = TAILQ_LAST(&scheduler->queue, Queue);
    while (ahead && outranks(sequence, ahead))
        ahead = TAILQ_PREV(ahead, Queue, link);
    if (ahead)
        TAILQ_INSERT_AFTER(&scheduler->queue, ahead, sequence, link);
    else
        TAILQ_INSERT_HEAD(&scheduler->queue, sequence, link);
    scheduler->queue_length++;
}

void scheduler_cancel(Scheduler *scheduler, uint64_t id) {
    Sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->queue, link) {
        if (sequence->job.id == id) {
            end(scheduler, sequence);
            free_if_unused(sequence);
            return;
        }
    }
}

/* ---- Logit edits */

/* The sequence whose edits the oldest step's sample needs, or NULL. */
static Sequence *editor_of(const Scheduler *scheduler, const Step *step, int sample) {
    Sequence *sequence = scheduler->flights[scheduler->finished % STEPS_IN_FLIGHT].owners[sample];
    return step->samples[sample].edited && sequence && sequence->state != SEQUENCE_ENDED ? sequence : NULL;
}

bool scheduler_has_masks(const Scheduler *scheduler, const Step *step) {
    for (int i = 0; i < step->sample_count; i++) {
        const Sequence *sequence = editor_of(scheduler, step, i);
        if (sequence && !logit_processor_is_ready(sequence->processor))
            return false;
    }
    return true;
}

void scheduler_edit_logits(Scheduler *scheduler, const Step *step, LogitEdits *edits) {
    edits->word_count = 0;
    for (int i = 0; i < step->sample_count; i++)
        edits->rows[i] = (LogitEditRow){.mask = NO_MASK};
    for (int i = 0; i < step->sample_count; i++) {
        Sequence *sequence = editor_of(scheduler, step, i);
        if (!sequence)
            continue;
        if (logit_processor_is_ready(sequence->processor)) {
            const Round *round = &sequence->drafts.in_flight[0];
            for (int drafts = 0; drafts <= round->count; drafts++)
                edits->rows[i + drafts] = logit_processor_write(
                    sequence->processor, scheduler->limits.vocabulary, round->ids, drafts, edits);
            continue;
        }
        /* No later step is planned yet, so nothing has gone on from this draw. */
        disown(&scheduler->flights[scheduler->finished % STEPS_IN_FLIGHT], i);
        drafts_learn_of_late_masks(&sequence->drafts);
        sequence_deliver(sequence);
        sequence->awaits_mask = true;
        cache_undo(&scheduler->cache, sequence);
    }
}

/* ---- Results */

static void start_again_without_cache(Scheduler *scheduler, Sequence *sequence) {
    for (Flight *flight = scheduler->flights; flight < scheduler->flights + STEPS_IN_FLIGHT; flight++)
        for (int i = 0; i < flight->sample_count; i++)
            if (flight->owners[i] == sequence)
                disown(flight, i);
    sequence->undelivered = 0;
    sequence->next_score = sequence->job.token_count - sequence->scores_left;
    sequence->shuns_cache = true;
    scheduler_release(scheduler, sequence);
}

/* Returns whether the sequence goes on from this result. */
static bool take_result(Scheduler *scheduler, Sequence *sequence, const Sampled *result, EventList *events) {
    /* A NaN in one position can reach earlier ones that were computed with it. */
    bool finite = result->token.id != NO_TOKEN;
    if (!finite)
        cache_withdraw(&scheduler->cache, sequence);
    if (sequence->state == SEQUENCE_ENDED)
        return false;
    /* So it may have come from a draft, or through the cache from another's later tokens. Only computing it
     * all again, without either, tells. */
    if (!finite && (sequence->has_shared || sequence->drafts.drafted > 0) && !sequence->shuns_cache) {
        start_again_without_cache(scheduler, sequence);
        return false;
    }
    Event event = sequence_advance(sequence, result);
    event_list_append(events, &event);
    if (event.finish != FINISH_NONE)
        end(scheduler, sequence);
    return event.finish == FINISH_NONE;
}

/* Takes a draw, and the one after each draft that equals the draw before it. */
static void take_round(Scheduler *scheduler, Sequence *sequence, const Sampled *drawn,
                       const Sampled *proposals, EventList *events) {
    Drafts *drafts = &sequence->drafts;
    const Round round = sequence_deliver(sequence);
    drafts->drafted += round.count;
    scheduler->totals.drafted += round.count;
    int accepted = 0;
    for (const Sampled *result = drawn;; result++, accepted++) {
        if (!take_result(scheduler, sequence, result, events))
            return;
        if (accepted == round.count || result->token.id != round.ids[accepted])
            break;
        drafts->accepted++;
        scheduler->totals.accepted++;
        if (sequence->state == SEQUENCE_RUNNING)
            cache_accept_draft(&scheduler->cache, sequence);
    }
    drafts_learn(drafts, &scheduler->limits.drafts, &round, accepted, proposals, sequence->undelivered);
    const Round *next = &drafts->in_flight[0];
    logit_processor_expect(sequence->processor, next->ids, sequence->undelivered > 0 ? next->count : 0);
}

void scheduler_finish(Scheduler *scheduler, const Sampled *results, EventList *events) {
    Flight *flight = &scheduler->flights[scheduler->finished++ % STEPS_IN_FLIGHT];
    for (int i = 0; i < flight->sample_count; i++) {
        Sequence *sequence = disown(flight, i);
        if (!sequence)
            continue;
        if (sequence->scores_left > 0 || sequence->state == SEQUENCE_ENDED)
            take_result(scheduler, sequence, &results[i], events);
        else
            take_round(scheduler, sequence, &results[i], &results[flight->sample_count], events);
        free_if_unused(sequence);
    }
    flight->sample_count = 0;
    flight->edit_words = 0;
}

/* ---- Reports */

StepContents scheduler_last_step(const Scheduler *scheduler, int32_t token) {
    StepContents contents = {0};
    const Sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->queue, link) {
        if (sequence->last_step != scheduler->planned)
            continue;
        if (sequence->computed > sequence->job.token_count)
            contents.decodes = true;
        else
            contents.prefills = true;
        for (size_t i = 0; i < sequence->tokens.count; i++)
            contents.holds_token |= sequence->tokens.ids[i] == token;
    }
    return contents;
}

SchedulerLoad scheduler_load(const Scheduler *scheduler) {
    SchedulerLoad load = scheduler->totals;
    load.running = running_count(scheduler);
    load.waiting = scheduler->queue_length - load.running;
    load.blocks_used = pool_blocks_used(scheduler->cache.pool);
    return load;
}
