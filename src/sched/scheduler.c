/* The scheduling policy.
 *
 * Sequences stand in one queue, oldest first. Every sequence that is generating gets a row in every step that
 * has room for its edits, and prompts share what is left, in order. A sequence is admitted with pages for
 * all that it already holds. When a growing one finds no page, the youngest gives up all of its own and is
 * computed again later, so the oldest always finishes. With recurrent layers, no more sequences run than
 * there are states, so none is ever preempted for one. */
#include <stdlib.h>
#include <string.h>

#include "cache.h"

/* A planned step: whose each sample is. */
typedef struct Flight {
    int sample_count;
    size_t edit_words; /* the most that they can need */
    Sequence *owners[STEP_MAX_SEQUENCES];
} Flight;

struct Scheduler {
    SchedulerLimits limits;
    TAILQ_HEAD(Queue, Sequence) queue; /* running and waiting */
    int queue_length;
    TokenList free_slots;
    Cache cache;
    Flight flights[STEPS_IN_FLIGHT];
    uint64_t planned;
    uint64_t finished;
    SchedulerLoad totals;
};

void event_list_append(EventList *list, const Event *event) {
    list->events = array_reserve(list->events, &list->capacity, list->count + 1, sizeof *event);
    list->events[list->count++] = *event;
}

Scheduler *scheduler_new(SchedulerLimits limits) {
    Scheduler *scheduler = allocate(1, sizeof *scheduler);
    if (limits.states > 0) {
        limits.sequences = MIN(limits.sequences, limits.states);
        scheduler->cache.states = states_new(limits.states);
    }
    scheduler->limits = limits;
    TAILQ_INIT(&scheduler->queue);
    for (int slot = limits.sequences - 1; slot >= 0; slot--)
        token_list_append(&scheduler->free_slots, slot);
    scheduler->cache.pages = pages_new(limits.pages, limits.idle_pages);
    scheduler->cache.enabled = limits.prefix_cache;
    return scheduler;
}

static int running_count(const Scheduler *scheduler) {
    return scheduler->limits.sequences - (int)scheduler->free_slots.count;
}

/* Steps run in order, so whatever a step in flight still uses can be promised to the next one at once. */
static void release(Scheduler *scheduler, Sequence *sequence) {
    if (sequence->state == SEQUENCE_RUNNING)
        token_list_append(&scheduler->free_slots, sequence->slot);
    cache_release(&scheduler->cache, sequence);
    sequence->state = SEQUENCE_WAITING;
}

static void end(Scheduler *scheduler, Sequence *sequence) {
    release(scheduler, sequence);
    TAILQ_REMOVE(&scheduler->queue, sequence, link);
    scheduler->queue_length--;
    sequence->state = SEQUENCE_ENDED;
}

static void free_if_unused(Sequence *sequence) {
    if (sequence->state == SEQUENCE_ENDED && sequence->samples_in_flight == 0)
        sequence_free(sequence);
}

void scheduler_free(Scheduler *scheduler) {
    if (!scheduler)
        return;
    while (!TAILQ_EMPTY(&scheduler->queue))
        scheduler_cancel(scheduler, TAILQ_FIRST(&scheduler->queue)->job.id);
    for (Flight *flight = scheduler->flights; flight < scheduler->flights + STEPS_IN_FLIGHT; flight++) {
        for (int i = 0; i < flight->sample_count; i++) {
            flight->owners[i]->samples_in_flight--;
            free_if_unused(flight->owners[i]);
        }
    }
    token_list_free(&scheduler->free_slots);
    pages_free(scheduler->cache.pages);
    states_free(scheduler->cache.states);
    free(scheduler);
}

void scheduler_add(Scheduler *scheduler, Job copy) {
    Sequence *sequence = sequence_new(copy);
    if (copy.alone)
        TAILQ_INSERT_HEAD(&scheduler->queue, sequence, link);
    else
        TAILQ_INSERT_TAIL(&scheduler->queue, sequence, link);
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

static void preempt_youngest(Scheduler *scheduler) {
    Sequence *victim = TAILQ_LAST(&scheduler->queue, Queue);
    while (victim->state != SEQUENCE_RUNNING)
        victim = TAILQ_PREV(victim, Queue, link);
    release(scheduler, victim);
    scheduler->totals.preemptions++;
}

static int pages_missing(const Sequence *sequence) {
    return (int)divide_up(sequence_goal(sequence), PAGE_TOKENS) - (int)sequence->pages.count;
}

/* Gives a running sequence pages up to its goal, unless it turns out to be the youngest itself. */
static void grow(Scheduler *scheduler, Sequence *sequence) {
    while (sequence->state == SEQUENCE_RUNNING && pages_missing(sequence) > 0) {
        if (pages_available(scheduler->cache.pages) > 0)
            token_list_append(&sequence->pages, pages_take(scheduler->cache.pages));
        else
            preempt_youngest(scheduler);
    }
}

/* A spare page for each running sequence keeps a newcomer from being preempted straight away. */
static bool has_room_for(const Scheduler *scheduler, const Sequence *sequence) {
    return scheduler->free_slots.count > 0 &&
           pages_missing(sequence) + running_count(scheduler) <= pages_available(scheduler->cache.pages);
}

static bool admit(Scheduler *scheduler, Sequence *sequence) {
    /* A preempted sequence's last token was left in the slot that it lost; it must reach the host first. */
    if (sequence->undelivered > 0)
        return false;
    bool can_start = cache_share(&scheduler->cache, sequence);
    while (sequence->job.alone && !has_room_for(scheduler, sequence))
        preempt_youngest(scheduler);
    if (!can_start || !has_room_for(scheduler, sequence)) {
        cache_release(&scheduler->cache, sequence);
        return false;
    }

    sequence->has_shared |= sequence->computed > 0;
    if (!sequence->has_run) {
        sequence->has_run = true;
        sequence->cached_tokens = sequence->computed;
        scheduler->totals.prefix_queries += sequence->tokens.count;
        scheduler->totals.prefix_hits += sequence->computed;
    }
    sequence->slot = scheduler->free_slots.ids[--scheduler->free_slots.count];
    sequence->state = SEQUENCE_RUNNING;
    grow(scheduler, sequence);
    return true;
}

static int rows_wanted(const Sequence *sequence) {
    return sequence_goal(sequence) - sequence->computed;
}

static void include(Scheduler *scheduler, Sequence *sequence, Step *step, uint64_t *ids) {
    Flight *flight = &scheduler->flights[scheduler->planned % STEPS_IN_FLIGHT];
    const SchedulerLimits *limits = &scheduler->limits;
    size_t words = sequence->processor ? logit_processor_words(sequence->processor, limits->vocabulary) : 0;
    if (flight->edit_words + words > limits->edit_words)
        return; /* others have penalties on very many tokens; it waits until one of them ends */
    Chunk chunk;
    if (!cache_begin_chunk(&scheduler->cache, sequence, limits->tokens - step->token_count, &chunk))
        return;
    flight->edit_words += words;

    ids[step->sequence_count] = sequence->job.id;
    sequence->last_step = scheduler->planned + 1;
    sequence_plan(sequence, chunk, step, limits);
    cache_publish(&scheduler->cache, sequence);
    while (flight->sample_count < step->sample_count)
        flight->owners[flight->sample_count++] = sequence;
}

static bool has_room_for_chunk(const Scheduler *scheduler, const Step *step) {
    return step->token_count < scheduler->limits.tokens && step->sample_count < scheduler->limits.samples &&
           step->sequence_count - step->decode_count < STEP_MAX_PREFILLS;
}

static void plan_together(Scheduler *scheduler, Step *step, uint64_t *ids) {
    Sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->queue, link) {
        grow(scheduler, sequence);
        if (sequence->state == SEQUENCE_RUNNING && rows_wanted(sequence) == 1)
            include(scheduler, sequence, step, ids);
    }
    step->decode_count = step->sequence_count;

    bool admitting = true; /* nobody overtakes a sequence that does not fit yet */
    TAILQ_FOREACH (sequence, &scheduler->queue, link) {
        if (!has_room_for_chunk(scheduler, step))
            return;
        if (sequence->state == SEQUENCE_WAITING)
            admitting = admitting && admit(scheduler, sequence);
        bool included = sequence->last_step > scheduler->planned;
        if (sequence->state == SEQUENCE_RUNNING && !included && rows_wanted(sequence) > 0)
            include(scheduler, sequence, step, ids);
    }
}

static void plan_alone(Scheduler *scheduler, Sequence *suspect, Step *step, uint64_t *ids) {
    bool running = suspect->state == SEQUENCE_RUNNING || admit(scheduler, suspect);
    if (running && suspect->undelivered == 0 && rows_wanted(suspect) > 0)
        include(scheduler, suspect, step, ids);
}

static Sequence *first_suspect(const Scheduler *scheduler) {
    Sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->queue, link)
        if (sequence->job.alone)
            return sequence;
    return NULL;
}

bool scheduler_plan(Scheduler *scheduler, Step *step, uint64_t *ids) {
    memset(step, 0, offsetof(Step, sequences));
    Sequence *suspect = first_suspect(scheduler);
    if (suspect)
        plan_alone(scheduler, suspect, step, ids);
    else
        plan_together(scheduler, step, ids);
    if (step->token_count == 0)
        return false;
    if (scheduler->cache.states)
        states_end_step(scheduler->cache.states);
    scheduler->planned++;
    return true;
}

void scheduler_edit_logits(Scheduler *scheduler, const Step *step, LogitEdits *edits, Progress *progress) {
    const Flight *flight = &scheduler->flights[scheduler->finished % STEPS_IN_FLIGHT];
    edits->word_count = 0;
    for (int i = 0; i < flight->sample_count; i++) {
        const Sequence *sequence = flight->owners[i];
        edits->rows[i] = (LogitEditRow){.mask = NO_MASK};
        if (step->samples[i].edited && sequence->state != SEQUENCE_ENDED)
            edits->rows[i] = logit_processor_write(sequence->processor, scheduler->limits.vocabulary, edits);
        progress_tick(progress);
    }
}

static void take_result(Scheduler *scheduler, Sequence *sequence, const Sampled *result, EventList *events) {
    /* A NaN in one position can reach earlier ones that were computed with it. */
    bool finite = result->token.id != NO_TOKEN;
    if (!finite)
        cache_withdraw(&scheduler->cache, sequence);
    if (sequence->state == SEQUENCE_ENDED)
        return;
    /* So it may have come through the cache from another's later tokens. Only computing it all again tells.
     */
    if (!finite && sequence->has_shared && !sequence->shuns_cache) {
        sequence->shuns_cache = true;
        sequence_void_samples(sequence);
        release(scheduler, sequence);
        return;
    }
    Event event = sequence_advance(sequence, result);
    event_list_append(events, &event);
    if (event.finish != FINISH_NONE)
        end(scheduler, sequence);
}

void scheduler_finish(Scheduler *scheduler, const Sampled *results, EventList *events) {
    Flight *flight = &scheduler->flights[scheduler->finished++ % STEPS_IN_FLIGHT];
    for (int i = 0; i < flight->sample_count; i++) {
        Sequence *sequence = flight->owners[i];
        sequence->samples_in_flight--;
        if (sequence->void_samples > 0)
            sequence->void_samples--;
        else
            take_result(scheduler, sequence, &results[i], events);
        free_if_unused(sequence);
    }
    flight->sample_count = 0;
    flight->edit_words = 0;
}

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
    load.pages_used = scheduler->limits.pages - pages_available(scheduler->cache.pages);
    return load;
}
