/* The scheduler: which sequences run in the next step, and which KV pages and states they hold.
 * It does no I/O and reads no clock. It belongs to the engine thread. */
#pragma once

#include "tpd/cache_layout.h"
#include "tpd/tower.h"

/* All zeroes is none. */
typedef struct Penalties {
    float presence;
    float frequency;
    float repetition; /* 1 is none too */
} Penalties;

typedef struct LogitBias {
    int32_t id;
    float bias;
} LogitBias;

/* A digest of a client's cache_salt, such as its SHA-256. All zeroes is none. */
typedef struct CacheSalt {
    uint8_t bytes[32];
} CacheSalt;

enum {
    SUSPECT_TOKENS = 2 /* one from its prefill, and one from a decode step */
};

/* One sequence to generate. */
typedef struct Job {
    uint64_t id; /* the caller's choice; never used twice in a process */
    /* The prompt, then whatever an earlier process had generated. At least one; all within the vocabulary. */
    const int32_t *tokens;
    int token_count;
    ImageSpans images;   /* within the prompt, and not at its end */
    int generated_count; /* how many of them came after the prompt */
    /* The sequence ends at this length, which is between token_count and the context. It equals token_count
     * only to score a prompt, and then scoring must have something left to do. */
    int max_length;
    /* Tokens from this position on (1 at least) are reported as EVENT_SCORE. token_count scores none. */
    int score_from;
    int top_count;
    Sampling sampling;
    Penalties penalties;
    const LogitBias *biases;
    int bias_count;
    Constraint *constraint; /* or NULL; it has seen no token yet */
    const int32_t *end_tokens;
    int end_token_count;
    int min_tokens;       /* no end token is drawn until so many were generated, generated_count included */
    CacheSalt cache_salt; /* only jobs with the same one share the prefix cache */
    int priority;         /* the lower goes first */
    bool resumed;         /* an earlier process was generating it: it goes before all that were not */
    bool alone;           /* suspected of causing a fault: shares no step until it has drawn SUSPECT_TOKENS */
} Job;

/* The copy owns its arrays, and takes over the constraint. */
Job job_copy(const Job *job);
void job_free(Job *copy);

typedef enum EventKind {
    EVENT_SCORE, /* a token that was given, with its log-probability */
    EVENT_TOKEN, /* a token that was drawn */
} EventKind;

/* Any value but FINISH_NONE marks a job's last event. */
typedef enum Finish {
    FINISH_NONE,
    FINISH_END_TOKEN, /* the event's token is one of end_tokens */
    FINISH_LENGTH,
    FINISH_NOT_FINITE, /* the logits were not finite; the event has no token */
} Finish;

typedef struct Event {
    uint64_t id;
    EventKind kind;
    Finish finish;
    int cached_tokens; /* how many of the job's tokens the prefix cache supplied */
    double admitted;   /* when the job first got rows; see scheduler_set_time() */
    int drafted;       /* for the job so far, and how many of those stood */
    int accepted;
    Sampled sampled;
} Event;

typedef struct EventList {
    Event *events;
    size_t count;
    size_t capacity;
} EventList;

void event_list_append(EventList *list, const Event *event);

/* Works out constraints' masks away from the scheduler's thread. None of these waits for that work. */
typedef struct MaskMaker MaskMaker;
typedef struct Masker Masker; /* one constraint's */

struct MaskMaker {
    /* Takes over the constraint, and starts on the mask that follows the tokens generated so far. */
    Masker *(*open)(MaskMaker *maker, Constraint *constraint, const int32_t *generated, int count);
    /* [1 + drafts][mask_words(vocabulary)], or NULL while they are not ready. */
    const uint32_t *(*mask)(Masker *masker);
    /* Once they are ready: starts on the mask that follows `drawn` tokens, and on one after each of the
     * `drafts` that follow those. After a draft that is not allowed, any mask will do. */
    void (*advance)(Masker *masker, const int32_t *tokens, int drawn, int drafts);
    void (*close)(Masker *masker);
};

typedef struct EncoderLimits {
    const TowerSpec *tower; /* NULL if no job has images */
    double work;            /* a step runs one stage, and more while they have no more multiplications */
    PictureLoader *loader;
} EncoderLimits;

/* Speculation, as the scheduler sees it. All zeroes is none. Costs are shares of a step with one row. */
typedef struct DraftPolicy {
    int max_tokens;      /* drafts in a round */
    bool has_weights;    /* the devices propose them; otherwise the scheduler looks them up in the text */
    int block;           /* positions that they write in doing so, however few they propose */
    bool is_forced;      /* for tests and benchmarks: as many drafts as possible, whatever they cost */
    float row_cost;      /* of each further row */
    float round_cost;    /* of having drafts at all */
    float proposal_cost; /* of making each */
} DraftPolicy;

/* `sequences` is at most `samples`, which is at most `tokens`, so every sequence that is generating fits in
 * every step. A sequence of the longest length that will be submitted fits in `blocks`, with its state. */
typedef struct SchedulerLimits {
    int tokens;
    int samples;
    int sequences;
    CacheLayout layout;
    int blocks;
    int idle_blocks; /* how many the prefix cache may keep while untouched ones remain */
    bool prefix_cache;
    int vocabulary;
    size_t edit_words; /* for a step; enough for any one sequence */
    EncoderLimits encoder;
    DraftPolicy drafts;
} SchedulerLimits;

typedef struct Scheduler Scheduler;

Scheduler *scheduler_new(SchedulerLimits limits, MaskMaker *masks);
void scheduler_free(Scheduler *scheduler);

void scheduler_add(Scheduler *scheduler, Job copy); /* takes over what job_copy() gave */
void scheduler_cancel(Scheduler *scheduler, uint64_t id);

/* Only for Event.admitted: no decision depends on the time. */
void scheduler_set_time(Scheduler *scheduler, double now);
/* Writes the next step, and the id of each job in it. False when nothing can run until a job is
 * added, a step finishes, or a mask or a picture is ready. At most STEPS_IN_FLIGHT steps may be planned and
 * not yet finished; they must run in order, since a later one may reuse an earlier one's pages, states and
 * slots. */
bool scheduler_plan(Scheduler *scheduler, Step *step, uint64_t *ids);
/* Whether the oldest planned step has every mask that it needs. */
bool scheduler_has_masks(const Scheduler *scheduler, const Step *step);
/* For the oldest planned step, if it has edited samples, and before the next call of scheduler_plan(). A draw
 * whose mask is not ready does not count: its sequence sits out until the mask is, and then draws again. */
void scheduler_edit_logits(Scheduler *scheduler, const Step *step, LogitEdits *edits);
/* Takes the results of the oldest planned step, and appends what clients should hear. */
void scheduler_finish(Scheduler *scheduler, const Sampled *results, EventList *events);

typedef struct StepContents {
    bool prefills;
    bool decodes;
    bool holds_token; /* anywhere in one of its sequences */
} StepContents;

/* For drills: what the step that was just planned does. */
StepContents scheduler_last_step(const Scheduler *scheduler, int32_t token);

typedef struct SchedulerLoad {
    int running;
    int waiting;
    double blocks_used; /* a block's held pages count as their share of it */
    uint64_t preemptions;
    uint64_t prefix_queries; /* tokens looked up in the prefix cache, and found there */
    uint64_t prefix_hits;
    uint64_t drafted; /* drafts that steps have tried, and that stood */
    uint64_t accepted;
} SchedulerLoad;

SchedulerLoad scheduler_load(const Scheduler *scheduler);
