/* A job as the scheduler tracks it, and the pools that it draws from. */
#pragma once

#include <sys/queue.h>

#include "tpd/sched.h"

/* The free numbers below a limit. The one returned last is taken first, which keeps few pages warm. */
typedef struct IdPool {
    int32_t *free;
    int count;
} IdPool;

IdPool id_pool_new(int size);
int32_t id_pool_take(IdPool *pool);
void id_pool_return(IdPool *pool, int32_t number);

typedef enum SequenceState {
    SEQUENCE_WAITING, /* has no slot and no pages */
    SEQUENCE_RUNNING,
    SEQUENCE_ENDED, /* kept only until the steps that sample it have finished */
} SequenceState;

typedef struct Sequence {
    TAILQ_ENTRY(Sequence) link;
    Job job;          /* owns its end_tokens; its tokens are in the list below */
    TokenList tokens; /* those that the host knows */
    SequenceState state;
    int32_t slot;
    TokenList pages;
    int computed;    /* positions that planned steps put in the cache */
    int undelivered; /* tokens that planned steps draw and the host has not read */
    int next_score;  /* the first position that no planned step scores */
    int scores_left;
    int samples_in_flight;
    uint64_t last_step; /* the number of the last step that it was part of */
} Sequence;

Sequence *sequence_new(const Job *job);
void sequence_free(Sequence *sequence);

/* How many positions must be in the cache before the sequence needs another token. */
int sequence_goal(const Sequence *sequence);
/* Appends to the step as many of the sequence's next positions as the limits allow: one at least. */
void sequence_plan(Sequence *sequence, Step *step, const SchedulerLimits *limits);
/* Takes the result of the sequence's oldest sample. */
Event sequence_advance(Sequence *sequence, const Sampled *sampled);
