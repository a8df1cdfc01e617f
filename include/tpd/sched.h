/* The scheduler: which sequences run in the next step, and which KV pages they hold.
 * It does no I/O and reads no clock. It belongs to the engine thread. */
#pragma once

#include "tpd/base.h"
#include "tpd/step.h"

/* One sequence to generate. */
typedef struct Job {
    uint64_t id; /* the caller's choice; never used twice in a process */
    /* The prompt, then whatever an earlier process had generated. At least one; all within the vocabulary. */
    const int32_t *tokens;
    int token_count;
    /* The sequence ends at this length, which is between token_count and the context. It equals token_count
     * only to score a prompt, and then scoring must have something left to do. */
    int max_length;
    /* Tokens from this position on (1 at least) are reported as EVENT_SCORE. token_count scores none. */
    int score_from;
    int top_count;
    Sampling sampling;
    const int32_t *end_tokens;
    int end_token_count;
    bool alone; /* suspected of causing a fault: shares no step until it has drawn a token */
} Job;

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
    Sampled sampled;
} Event;

typedef struct EventList {
    Event *events;
    size_t count;
    size_t capacity;
} EventList;
