/* A job as the scheduler tracks it. */
#pragma once

#include <sys/queue.h>

#include "logit_processor.h"
#include "pages.h"

typedef enum SequenceState {
    SEQUENCE_WAITING, /* has no slot, no pages and no state */
    SEQUENCE_RUNNING,
    SEQUENCE_ENDED, /* kept only until the steps that sample it have finished */
} SequenceState;

/* A running sequence's way through the states of recurrent layers. A position of 0 is none. */
typedef struct Trail {
    int32_t
        state; /* which it holds, and which planned steps bring up to `computed`; NO_STATE at position 0 */
    int last_snapshot;
    int next_snapshot; /* at which its latest chunk was meant to end */
    int fork;          /* how far the cached pages went, where that was well past any snapshot */
    Prefix answer;     /* of its passing snapshot */
} Trail;

typedef struct Sequence {
    TAILQ_ENTRY(Sequence) link;
    Job job;
    LogitProcessor *processor; /* or NULL */
    TokenList tokens;          /* those that the host knows */
    SequenceState state;
    int32_t slot;
    TokenList pages;
    int published; /* of those pages, from the first */
    Prefix prefix; /* that the published ones make */
    Trail trail;
    bool has_run;
    bool has_shared;  /* has ever taken something from the prefix cache */
    bool shuns_cache; /* and takes nothing more */
    int cached_tokens;
    int computed;    /* positions that planned steps put in the cache */
    int undelivered; /* tokens that planned steps draw and the host has not read */
    int next_score;  /* the first position that no planned step scores */
    int scores_left;
    int samples_in_flight;
    int void_samples;   /* the oldest of those, whose results do not count */
    uint64_t last_step; /* the number of the last step that it was part of */
} Sequence;

/* The rows that a sequence may bring to one step. */
typedef struct Chunk {
    int end; /* the position after the last */
    int32_t state_before;
    int32_t state_after;
} Chunk;

Sequence *sequence_new(Job copy);
void sequence_free(Sequence *sequence);

/* How many positions must be in the cache before the sequence needs another token. */
int sequence_goal(const Sequence *sequence);
/* Appends to the step as much of the chunk as the limits allow: one row at least. */
void sequence_plan(Sequence *sequence, Chunk chunk, Step *step, const SchedulerLimits *limits);
/* Gives up on the samples in flight, so that they are planned again. */
void sequence_void_samples(Sequence *sequence);
/* Takes the result of the sequence's oldest sample. */
Event sequence_advance(Sequence *sequence, const Sampled *sampled);
