/* One rank: a thread that owns a device and a communicator, and the tasks that it is given. */
#pragma once

#include "engine/doorbell.h"
#include "tpd/engine.h"
#include "tpd/model.h"

typedef struct Rank Rank;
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
    Sampled *results[MAX_RANKS]; /* each [limits.samples] */
    bool has_drill;
    Drill drill;
} Task;

/* Captured graphs of one part of the forward pass, by increasing size. */
typedef struct GraphSet {
    int count;
    int sizes[32];
    int graphs[32];
} GraphSet;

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
    Tensor probe;
    int probe_block; /* of the cache; no sequence has it */
    GraphSet decode, mixed, heads;
    atomic_bool failed; /* the last call did, with `error` */
    Error error;
};

/* ---- On a rank's thread */

void *rank_run(void *argument); /* a Rank */
/* False, with the error, once the device has failed. */
bool rank_device_ok(const Rank *rank, Error *error);

void graphs_capture(Rank *rank);
/* These two enqueue the forward pass for a step. Only the second needs its edits. */
void graphs_begin_step(Rank *rank, const Step *step);
void graphs_end_step(Rank *rank, const Step *step, const LogitEdits *edits);

bool probe_prepare(Rank *rank, Error *error);
RankCall probe_collective; /* an all-reduce whose sums are known */
RankCall probe_forward;    /* a step whose logits must be finite */
