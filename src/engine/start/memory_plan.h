/* The size of a step, and how the devices' memory is divided. These are functions of sizes alone: they open
 * nothing, so they plan as well for GPUs that are not there. */
#pragma once

#include "tpd/model.h"
#include "tpd/sched.h"

#define NO_TOWER_MESSAGE "\"images\" is true, but the model has no vision tower"

bool plan_limits(const Config *config, const Architecture *architecture, int rank_count,
                 int default_step_tokens, DeviceLimits *limits, Error *error);

typedef struct RankSizes {
    int number; /* in the group */
    DeviceName device;
    const char *description;
    DeviceMemory memory; /* the device's, which other ranks may share */
    ModelMemory needs;
    bool has_weights; /* kept from an earlier process, so they are already missing from the free memory */
    size_t tower;     /* what a vision tower has still to allocate */
} RankSizes;

typedef struct HostSizes {
    const Config *config;
    DeviceLimits limits;
    int rank_count;
    RankSizes ranks[MAX_RANKS];
} HostSizes;

/* What a start would find on a GPU of this size that nothing else uses. */
DeviceMemory plan_idle_gpu(size_t bytes);

typedef struct MemoryPlan {
    int blocks;   /* of the cache, for sequences; one more follows, for the known-good step */
    int context;  /* the longest sequence that fits in them */
    size_t tower; /* that it leaves room for */
} MemoryPlan;

/* `*occupied` says of a failure that the memory exists but something else holds it. */
bool plan_memory(const HostSizes *host, MemoryPlan *plan, bool *occupied, Error *error);
/* The plan for a cache that is there already. False if the rest does not fit beside it. */
bool plan_around_cache(const HostSizes *host, int blocks, MemoryPlan *plan);
/* Changes a plan that was made without the first rank's `tower`. Unless `images` is true, a tower may shrink
 * the cache but not the context. `has_cache`: the plan is around one. */
bool plan_with_tower(const HostSizes *host, bool has_cache, MemoryPlan *plan, Error *error);
/* As plan_memory(), but the first rank's `tower` counts only if `images` is true. */
bool plan_required(const HostSizes *host, MemoryPlan *plan, bool *occupied, Error *error);
/* Sets the first rank's `tower` for a device that is not there, of this type. `has_weights`: the tower's
 * tensors are looked for. */
bool plan_absent_tower(HostSizes *host, const Checkpoint *checkpoint, DataType type, bool has_weights,
                       Error *error);
/* `idle_cache_bytes` is as in a Backend. */
SchedulerLimits plan_scheduler(const HostSizes *host, MemoryPlan plan, int vocabulary,
                               size_t idle_cache_bytes);
/* How many positions of every layer that attends so many blocks would hold. */
size_t plan_cache_tokens(const ModelMemory *needs, int blocks);
void plan_warn_of_short_context(const HostSizes *host, MemoryPlan plan);
void plan_describe(const HostSizes *host, MemoryPlan plan, Buffer *report);
