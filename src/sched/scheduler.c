/* The scheduling policy.
 *
 * Sequences stand in one queue, oldest first. Every sequence that is generating gets a row in every step, and
 * prompts share what is left, in order. A sequence is admitted with pages for all that it already holds. When
 * a growing one finds no page, the youngest gives up all of its own and is computed again later, so the
 * oldest always finishes. */
#include <stdlib.h>

#include "sequence.h"

/* A planned step: whose each sample is. */
typedef struct Flight {
    int sample_count;
    Sequence *owners[STEP_MAX_SEQUENCES];
} Flight;

struct Scheduler {
    SchedulerLimits limits;
    TAILQ_HEAD(Queue, Sequence) queue; /* running and waiting */
    int queue_length;
    IdPool slots;
    IdPool pages;
    Flight flights[STEPS_IN_FLIGHT];
    uint64_t planned;
    uint64_t finished;
    uint64_t preemptions;
};

void event_list_append(EventList *list, const Event *event) {
    list->events = array_reserve(list->events, &list->capacity, list->count + 1, sizeof *event);
    list->events[list->count++] = *event;
}

Scheduler *scheduler_new(SchedulerLimits limits) {
    Scheduler *scheduler = allocate(1, sizeof *scheduler);
    scheduler->limits = limits;
    TAILQ_INIT(&scheduler->queue);
    scheduler->slots = id_pool_new(limits.sequences);
    scheduler->pages = id_pool_new(limits.pages);
    return scheduler;
}

static int running_count(const Scheduler *scheduler) {
    return scheduler->limits.sequences - scheduler->slots.count;
}

/* Steps run in order, so whatever a step in flight still uses can be promised to the next one at once. */
static void release(Scheduler *scheduler, Sequence *sequence) {
    if (sequence->state == SEQUENCE_RUNNING)
        id_pool_return(&scheduler->slots, sequence->slot);
    while (sequence->pages.count > 0)
        id_pool_return(&scheduler->pages, sequence->pages.ids[--sequence->pages.count]);
    sequence->computed = 0;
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
    while (scheduler->finished < scheduler->planned)
        scheduler_finish(scheduler, NULL, NULL); /* every owner has ended, so neither is used */
    free(scheduler->slots.free);
    free(scheduler->pages.free);
    free(scheduler);
}

void scheduler_add(Scheduler *scheduler, const Job *job) {
    Sequence *sequence = sequence_new(job);
    if (job->alone)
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
    scheduler->preemptions++;
}

static int pages_missing(const Sequence *sequence) {
    return (int)divide_up(sequence_goal(sequence), PAGE_TOKENS) - (int)sequence->pages.count;
}

/* Gives a running sequence pages up to its goal, unless it turns out to be the youngest itself. */
static void grow(Scheduler *scheduler, Sequence *sequence) {
    while (sequence->state == SEQUENCE_RUNNING && pages_missing(sequence) > 0) {
        if (scheduler->pages.count > 0)
            token_list_append(&sequence->pages, id_pool_take(&scheduler->pages));
        else
            preempt_youngest(scheduler);
    }
}

static bool admit(Scheduler *scheduler, Sequence *sequence) {
    /* A preempted sequence's last token was left in the slot that it lost; it must reach the host first. */
    if (sequence->undelivered > 0)
        return false;
    /* A spare page for each running sequence keeps the newcomer from being preempted straight away. */
    while (scheduler->slots.count == 0 ||
           pages_missing(sequence) + running_count(scheduler) > scheduler->pages.count) {
        if (!sequence->job.alone)
            return false;
        preempt_youngest(scheduler);
    }
    sequence->slot = id_pool_take(&scheduler->slots);
    sequence->state = SEQUENCE_RUNNING;
    grow(scheduler, sequence);
    return true;
}

static int rows_wanted(const Sequence *sequence) {
    return sequence_goal(sequence) - sequence->computed;
}

static void include(Scheduler *scheduler, Sequence *sequence, Step *step, uint64_t *ids) {
    Flight *flight = &scheduler->flights[scheduler->planned % STEPS_IN_FLIGHT];
    ids[step->sequence_count] = sequence->job.id;
    sequence->last_step = scheduler->planned + 1;
    sequence_plan(sequence, step, &scheduler->limits);
    while (flight->sample_count < step->sample_count)
        flight->owners[flight->sample_count++] = sequence;
}

static bool has_room_for_chunk(const Scheduler *scheduler, const Step *step) {
    return step->token_count < scheduler->limits.tokens && step->sample_count < scheduler->limits.samples &&
           step->sequence_count - step->single_count < STEP_MAX_CHUNKS;
}

static void plan_together(Scheduler *scheduler, Step *step, uint64_t *ids) {
    Sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->queue, link) {
        grow(scheduler, sequence);
        if (sequence->state == SEQUENCE_RUNNING && rows_wanted(sequence) == 1)
            include(scheduler, sequence, step, ids);
    }
    step->single_count = step->sequence_count;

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
    step->token_count = step->sequence_count = step->single_count = step->sample_count = step->page_count = 0;
    Sequence *suspect = first_suspect(scheduler);
    if (suspect)
        plan_alone(scheduler, suspect, step, ids);
    else
        plan_together(scheduler, step, ids);
    if (step->token_count == 0)
        return false;
    scheduler->planned++;
    return true;
}

void scheduler_finish(Scheduler *scheduler, const Sampled *results, EventList *events) {
    Flight *flight = &scheduler->flights[scheduler->finished++ % STEPS_IN_FLIGHT];
    for (int i = 0; i < flight->sample_count; i++) {
        Sequence *sequence = flight->owners[i];
        sequence->samples_in_flight--;
        if (sequence->state != SEQUENCE_ENDED) {
            Event event = sequence_advance(sequence, &results[i]);
            event_list_append(events, &event);
            if (event.finish != FINISH_NONE)
                end(scheduler, sequence);
        }
        free_if_unused(sequence);
    }
    flight->sample_count = 0;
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
    return (SchedulerLoad){
        .running = running_count(scheduler),
        .waiting = scheduler->queue_length - running_count(scheduler),
        .pages_used = scheduler->limits.pages - scheduler->pages.count,
        .preemptions = scheduler->preemptions,
    };
}
