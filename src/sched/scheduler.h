/* The inside of a Scheduler. policy.c plans its steps. */
#pragma once

#include "cache.h"
#include "encoder.h"

/* A planned step: whose each sample is. */
typedef struct Flight {
    int sample_count;
    size_t edit_words;                    /* the most that they can need */
    Sequence *owners[STEP_MAX_SEQUENCES]; /* NULL for drafts, and where the result does not count */
} Flight;

struct Scheduler {
    SchedulerLimits limits;
    MaskMaker *masks;
    TAILQ_HEAD(Queue, Sequence) queue; /* running and waiting; equals stand in order of arrival */
    int queue_length;
    TokenList free_slots;
    Cache cache;
    Encoder encoder;
    bool is_cramped; /* the last step had too few rows left for a tile that must be whole */
    Flight flights[STEPS_IN_FLIGHT];
    uint64_t planned;
    uint64_t finished;
    SchedulerLoad totals;
    double now;
};

/* The queue's order. */
static inline bool outranks(const Sequence *sequence, const Sequence *other) {
    if (sequence->job.resumed != other->job.resumed)
        return sequence->job.resumed;
    return sequence->job.priority < other->job.priority;
}

static inline int running_count(const Scheduler *scheduler) {
    return scheduler->limits.sequences - (int)scheduler->free_slots.count;
}

/* Takes away the sequence's slot and all that it holds, and leaves it waiting. */
void scheduler_release(Scheduler *scheduler, Sequence *sequence);
/* Once every running sequence has the memory for its own rows: chooses the drafts of the next step. */
void plan_rounds(Scheduler *scheduler);
