/* One rank: a thread that owns a device and a communicator, and the tasks that it is given. */
#pragma once

#include "engine/doorbell.h"
#include "engine/known_sums.h"
#include "tpd/engine.h"
#include "tpd/model.h"
#include "tpd/model_tower.h"

typedef struct RankPool RankPool;

/* Work that a rank does with no step in flight. */
typedef bool RankCall(Rank *rank, void *context, Error *error);

typedef enum TaskKind {
    TASK_STEP,
    TASK_CALL,
    TASK_EXIT,
} TaskKind;

typedef struct Task {
    TaskKind kind;
    RankCall *call;
    void *context; /* the call's */
    Step *step;
    LogitEdits *edits;
    atomic_bool edits_pending;   /* the step has edited samples, and the engine is still to write how */
    Sampled *results[MAX_RANKS]; /* each [max_step_results()] */
    UnitList units;              /* to stamp after a step, or for a call of engine/stamps.h */
    uint8_t matches[MAX_RANKS][MAX_STAMPS]; /* of stamps_check() */
    uint64_t rows_hashes[MAX_RANKS];
    bool has_drill;
    Drill drill;
} Task;

/* Of the forward pass. */
typedef enum GraphPart {
    GRAPH_MIXED,
    GRAPH_DECODE,
    GRAPH_FILL, /* a full step from the middle of a prompt */
    GRAPH_HEAD,
    GRAPH_SAMPLER,
    GRAPH_ROUNDS,
    GRAPH_CONTEXT, /* these four with a drafter that has weights */
    GRAPH_FIRST_TURN,
    GRAPH_DRAFTER,
    GRAPH_PROPOSALS,
    GRAPH_PART_COUNT,
} GraphPart;

/* The graphs of one part, by increasing size. */
typedef struct GraphSet {
    int count;
    int sizes[32];
    int graphs[32];
} GraphSet;

/* A rank's cache, where it outlives the process; else all zeroes. */
typedef struct KeptCache {
    char *data;
    int block_count;
    uint64_t *stamps;    /* one for each unit, in the order of units_before() */
    uint8_t *matches;    /* scratch on the device: [MAX_STAMPS] */
    UnitExtent *extents; /* scratch on the host: [MAX_STAMPS] */
} KeptCache;

/* Other threads read a rank's fields only while it has no task. */
struct Rank {
    RankPool *pool;
    int index;  /* on this host */
    int number; /* in the group */
    pthread_t thread;
    Doorbell doorbell;
    Progress *progress;
    Comm *comm;
    Device *device;
    Model *model;
    Step *pass;        /* the drafter's; NULL without one */
    Tower *tower;      /* or NULL; start-up owns it */
    AddNorm known_sum; /* its operands */
    int probe_block;   /* of the cache; no sequence has it */
    KeptCache kept_cache;
    GraphSet graphs[GRAPH_PART_COUNT];
    atomic_bool failed; /* the last call did, with `error` */
    Error error;
};

/* ---- On a rank's thread */

void *rank_run(void *argument); /* a Rank */
/* False, with the error, once the device has failed. */
bool rank_device_ok(const Rank *rank, Error *error);

void graphs_choose_sizes(Rank *rank);
RankCall graphs_capture_all;
RankCall graphs_capture_one; /* of those that are missing */
bool graphs_are_complete(const Rank *rank);
bool graphs_suffice(const Rank *rank, const Step *step);
/* Captures what the step lacks. If it lacks any, the rank must have no step in flight. */
void graphs_prepare(Rank *rank, const Step *step);
/* These two enqueue the forward pass for a step. Only the second needs its edits. It also stamps the units
 * that are `finished`, unless that is NULL. */
void graphs_begin_step(Rank *rank, const Step *step);
void graphs_end_step(Rank *rank, const Step *step, const LogitEdits *edits, const UnitList *finished);
/* Both, in the largest graphs, which have been captured. */
void graphs_run_largest(Rank *rank, const Step *step);

RankCall probe_all_sums;   /* known sums of every size, each on the path that will carry it */
RankCall probe_collective; /* a small one on each path */
RankCall probe_forward;    /* a step whose logits must be finite */
RankCall probe_largest;    /* the same, in the largest graphs, before any slot is in use */
