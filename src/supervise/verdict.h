/* The watchdog's judgement, as a function of the time and the counters alone. */
#pragma once

#include "tpd/base.h"
#include "tpd/step.h"

typedef enum Stage {
    STAGE_STARTING,
    STAGE_SERVING,
    STAGE_STOPPING,
} Stage;

/* A copy of a Progress. */
typedef struct Counters {
    uint64_t begun;
    uint64_t finished;
    uint64_t ticks;
    uint64_t entered;
    uint64_t left;
} Counters;

typedef struct Snapshot {
    Stage stage;
    bool was_ready; /* a stop during start-up keeps the start timeout */
    Counters loop;
    Counters engine;
    int rank_count;
    Counters ranks[MAX_RANKS];
} Snapshot;

/* What one look leaves for the next. Set the timeouts and the time, and zero the rest. */
typedef struct Watch {
    double start_timeout_s;
    double stall_timeout_s;
    double time;

    Snapshot previous;
    /* For how long each has had work and not advanced. */
    double loop_stuck_s;
    double engine_stuck_s;
    double ranks_stuck_s;
    double rank_silent_s[MAX_RANKS]; /* since its own counters moved, with work or without */
} Watch;

typedef enum Condition {
    CONDITION_SOUND,   /* all are idle or advancing */
    CONDITION_SUSPECT, /* something has been stuck for half its timeout */
    CONDITION_FAULT,
} Condition;

typedef struct Verdict {
    Condition condition;
    bool has_advanced; /* the engine or a rank, since the last look */
    /* For CONDITION_FAULT: */
    FaultCause cause;
    int rank;
    char message[400];
} Verdict;

/* How often to look. */
double verdict_interval(double stall_timeout_s);
/* How much of the time between two looks counts. A long gap means that the one who looks was stopped or
 * starved, and so probably were those it watches. */
double verdict_counted_time(double elapsed_s, double stall_timeout_s);

Verdict verdict_next(Watch *watch, const Snapshot *snapshot, double now);
