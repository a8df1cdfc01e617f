/* A job as the scheduler tracks it. */
#pragma once

#include <sys/queue.h>

#include "pages.h"
#include "steering.h"

typedef enum SequenceState {
    SEQUENCE_WAITING, /* has no slot and no pages */
    SEQUENCE_RUNNING,
    SEQUENCE_ENDED, /* kept only until the steps that sample it have finished */
} SequenceState;

typedef struct Sequence {
    TAILQ_ENTRY(Sequence) link;
    Job job;
    Steerer *steerer; /* or NULL */
    TokenList tokens; /* those that the host knows */
    SequenceState state;
    int32_t slot;
    TokenList pages;
    int published; /* of those pages, from the first */
    Prefix prefix; /* that the published ones make */
    bool has_run;
    int cached_tokens;
    int computed;    /* positions that planned steps put in the cache */
    int undelivered; /* tokens that planned steps draw and the host has not read */
    int next_score;  /* the first position that no planned step scores */
    int scores_left;
    int samples_in_flight;
    uint64_t last_step; /* the number of the last step that it was part of */
} Sequence;

Sequence *sequence_new(Job copy);
void sequence_free(Sequence *sequence);

/* How many positions must be in the cache before the sequence needs another token. */
int sequence_goal(const Sequence *sequence);
/* For a sequence without pages: takes all that the prefix cache has of what it need not compute itself. */
void sequence_share_pages(Sequence *sequence, Pages *pages);
/* Offers the pages that planned steps fill. Even the same step may share them: each layer stores all its keys
 * before it attends. */
void sequence_publish_pages(Sequence *sequence, Pages *pages);
void sequence_release_pages(Sequence *sequence, Pages *pages);
/* Appends to the step as many of the sequence's next positions as the limits allow: one at least. */
void sequence_plan(Sequence *sequence, Step *step, const SchedulerLimits *limits);
/* Takes the result of the sequence's oldest sample. */
Event sequence_advance(Sequence *sequence, const Sampled *sampled);
