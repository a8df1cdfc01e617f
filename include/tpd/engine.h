/* The engine thread and the rank threads under it. These functions are for the loop; none of them waits for
 * a device. */
#pragma once

#include <stdio.h>

#include "tpd/checkpoint.h"
#include "tpd/cluster.h"
#include "tpd/config.h"
#include "tpd/sched.h"
#include "tpd/supervise.h"

typedef struct Engine Engine;

/* Gives a checkpoint that was just opened the drafter with weights that the configuration calls for, if any.
 */
bool engine_add_drafter(const Config *config, Checkpoint *checkpoint, Error *error);

/* All of these outlive the engine. */
typedef struct EngineOptions {
    const Config *config;
    const Checkpoint *checkpoint;
    Supervisor *supervisor;
    Store *store;
    FlightRecord *flight;       /* or NULL */
    _Atomic uint64_t *decoding; /* holds the id of a job while one of its images is decoded */
    Cluster *cluster;           /* NULL for a lone host. A follower's engine takes no jobs or drills. */
    /* Called from the engine's thread when there are events or the state has changed. Must not block. */
    void (*wake)(void *context);
    void *wake_context;
} EngineOptions;

/* Returns at once; devices are chosen and weights loaded in the background. */
Engine *engine_start(const EngineOptions *options, Error *error);
/* Drops every job and waits for the threads; supervisor_stopping() bounds that wait. */
void engine_stop(Engine *engine);
void engine_free(Engine *engine); /* after supervisor_stop() */

typedef enum EngineState {
    ENGINE_STARTING,
    ENGINE_READY,
    ENGINE_FAILED, /* could not start */
} EngineState;

/* Fills in the error for ENGINE_FAILED. Faults are not shown here, but by the fault flag. */
EngineState engine_state(Engine *engine, Error *error);

/* Once ready. */
typedef struct EngineLoad {
    int context;    /* the longest sequence; one of this length always fits the cache */
    int rank_count; /* on all hosts */
    DeviceKind device_kind;
    size_t device_bytes;    /* the memory of the largest */
    const TowerSpec *tower; /* NULL if jobs cannot have images. These two last as long as the engine. */
    const char *why_no_tower;
    int running;
    int waiting;
    /* The cache's memory, in pages that span all layers that attend. States count as the pages they displace.
     */
    int pages_used;
    int page_count;
    uint64_t preemptions;
    uint64_t prefix_queries;
    uint64_t prefix_hits;
    uint64_t drafted;
    uint64_t accepted;
    uint64_t steps;
} EngineLoad;

EngineLoad engine_load(Engine *engine);

/* Once ready. Copies the job and its arrays, and takes over its constraint. */
void engine_submit(Engine *engine, const Job *job);
/* Frees the job wherever it is. Events that were already queued may still arrive. An unknown id is fine. */
void engine_cancel(Engine *engine, uint64_t id);
/* Replaces the list's contents with the events since the last call. Each comes from a step that every rank
 * finished before any fault. */
void engine_take_events(Engine *engine, EventList *list);

typedef enum DrillKind {
    DRILL_WEDGE,
    DRILL_ABORT_HANG,
    DRILL_ASYNC_ERROR,
    DRILL_DEVICE_FAULT,
    DRILL_POISON, /* a wedge in any step that runs a sequence holding `token` */
} DrillKind;

typedef enum DrillPhase {
    PHASE_ANY, /* an idle probe too */
    PHASE_PREFILL,
    PHASE_DECODE,
} DrillPhase;

typedef struct Drill {
    DrillKind kind;
    DrillPhase phase;
    int rank;
    int32_t token;
} Drill;

/* Causes the fault in the next step of that phase, and leaves its detection to the ordinary code. */
void engine_drill(Engine *engine, const Drill *drill);

/* For `tpd check`: opens the devices, connects the ranks, verifies a collective and plans the memory as
 * engine_start() would, but loads no weights. Describes the plan in `report`. This one does wait, and it
 * calls supervisor_stop() itself, since the watchdog must stop before the communicators are freed. One host
 * of several plans its own share, and connects no ranks.
 *
 * With `links`, it plans nothing, but tests what joins one host's devices and prints there as it goes. */
bool engine_check(const Config *config, const Checkpoint *checkpoint, Supervisor *supervisor, Buffer *report,
                  FILE *links, Error *error);
/* For a reload, on any thread: fails if that configuration names absent devices, does not suit the model, or
 * would not fit even with all of the devices' memory free. `now` may be zeroes, before the engine is ready.
 */
bool engine_foresee(const Config *config, const Checkpoint *checkpoint, const EngineLoad *now, Error *error);
/* engine_check()'s plan for GPUs of `gpu_bytes` each, at least 2 GiB, without opening any. Where the
 * configuration names no devices, it is for the fewest that hold the model. */
bool engine_estimate(const Config *config, const Checkpoint *checkpoint, size_t gpu_bytes, Buffer *report,
                     Error *error);
