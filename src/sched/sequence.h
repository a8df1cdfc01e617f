/* A job as the scheduler tracks it. */
#pragma once

#include <sys/queue.h>

#include "drafts.h"
#include "logit_processor.h"
#include "pool.h"

typedef enum SequenceState {
    SEQUENCE_WAITING, /* has no slot, no pages and no state */
    SEQUENCE_RUNNING,
    SEQUENCE_ENDED, /* kept only until the steps that sample it have finished */
} SequenceState;

/* A sequence's pages in one group, from position 0. It holds those from `first` on. */
typedef struct PageTable {
    TokenList pages;
    int first;
    int kept_from; /* it has let go of those from here to `first`, but a restart may need them */
} PageTable;

/* keys[i] covers the first i + 1 pages. They are worked out when first needed. */
typedef struct PrefixKeys {
    PrefixKey *keys;
    size_t count;
    size_t capacity;
} PrefixKeys;

/* A running sequence's way through the states of recurrent layers. */
typedef struct StateCursor {
    /* It holds each of these that is not NO_STATE. */
    int32_t current;  /* what planned steps bring up to `computed`; none at position 0 */
    int32_t previous; /* what its latest chunk reads, if that is another; until the next step is planned */
    int32_t next;     /* set aside for its next chunk to write */
    int32_t pinned;   /* its `lasting` snapshot, where that saves much work after a preemption */
    /* Positions; 0 is none. */
    int chunk_start;      /* of its latest chunk */
    int next_snapshot;    /* at which that chunk was meant to end */
    int lasting;          /* its last snapshot within the prompt, or the one that it started from */
    int passing;          /* its snapshot within the answer, which the next one replaces */
    int replaced;         /* the one before, which stays until a restart would find `passing` */
    int fork;             /* how far the cached pages went, where that was well past any snapshot */
    uint64_t replaced_in; /* the number of that step */
} StateCursor;

#define NO_STATE_CURSOR                                                                                      \
    ((StateCursor){.current = NO_STATE, .previous = NO_STATE, .next = NO_STATE, .pinned = NO_STATE})

typedef struct Sequence {
    TAILQ_ENTRY(Sequence) link;
    Job job;
    LogitProcessor *processor;
    TokenList tokens; /* those that the host knows */
    SequenceState state;
    int32_t slot;

    PageTable tables[MAX_PAGE_GROUPS];
    int published;          /* so many pages from the first were shared, or offered to the prefix cache */
    int hit_position, fork; /* of the Hit that it started from */
    int settled[2];         /* `computed` after its last two chunks, the earlier first */
    PrefixKeys prefixes;
    StateCursor cursor;
    bool has_run;
    bool has_shared;  /* has ever taken something from the prefix cache */
    bool shuns_cache; /* and takes nothing more */
    int cached_tokens;
    double admitted;

    Drafts drafts;

    /* A draft counts in neither until the host has seen it accepted. */
    int computed;    /* positions that planned steps put in the cache */
    int undelivered; /* tokens that planned steps draw and the host has not read */
    int next_score;  /* the first position that no planned step scores */
    int scores_left;
    int samples_in_flight;
    bool awaits_mask; /* a draw came before its mask, and is to be planned again */

    /* Steps are numbered from 1; 0 is never. */
    uint64_t last_step;  /* the last one that it was part of */
    uint64_t refused_in; /* the last one in which it tried to overtake, and could not start */
    uint64_t looked_in;  /* the one for which expected_hit was looked up */
    int expected_hit;    /* while it waits: the positions that the prefix cache would supply */
} Sequence;

/* The rows that a sequence may bring to one step. */
typedef struct Chunk {
    int end;          /* the position after the last */
    int sample_limit; /* they end sooner once the step has so many samples */
    bool is_edited;   /* a draw among them */
    int32_t state_before;
    int32_t state_after;
} Chunk;

Sequence *sequence_new(Job copy, MaskMaker *masks);
void sequence_free(Sequence *sequence);

/* How many positions must be in the cache before the sequence needs another token. */
int sequence_goal(const Sequence *sequence);
/* Its drafts in flight: it may be so much further than `computed` says. */
int sequence_slack(const Sequence *sequence);
/* How far beyond the chunk's end the step being planned may write. */
int sequence_overhang(const Sequence *sequence);
/* Appends the chunk to the step, one row at least, and then the drafts of its next round. */
void sequence_plan(Sequence *sequence, Chunk chunk, int page_groups, Step *step);
/* Takes the oldest undelivered draw off the books, and returns what went with it. */
Round sequence_deliver(Sequence *sequence);
/* Takes the result of the sequence's oldest sample that counts. */
Event sequence_advance(Sequence *sequence, const Sampled *sampled);
