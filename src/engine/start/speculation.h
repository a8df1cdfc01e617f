/* What the configuration's speculation means for memory and for the scheduler. */
#pragma once

#include "engine/start/memory_plan.h"

#define NO_ROOM_TO_DRAFT "too little memory is free for more"

/* The checkpoint, or the same without its head if "auto" added that and it costs much of the context. It goes
 * by the sizes of the host's GPUs, and not by what is free, so every restart decides alike. */
const Checkpoint *speculation_fit(HostSizes host, const Checkpoint *checkpoint);
/* Gives up the next thing that only "auto" asked for: the head, and then the drafts themselves, whose rows a
 * recurrent layer must record. False if there is none. */
bool speculation_yield(const Config *config, const Checkpoint **checkpoint, int group_size,
                       DeviceLimits *limits);

typedef struct DraftingPlan {
    const Checkpoint *checkpoint;
    HostSizes host;
    MemoryPlan memory;
    int yields;
    bool occupied; /* as in plan_memory() */
} DraftingPlan;

/* Takes the checkpoint and the host, fills in the ranks' needs on devices with the types of `like`, and
 * yields until all that is required fits. A failure is that of the least that could run. */
bool speculation_plan(DraftingPlan *plan, Device *like, Error *error);
/* Logs what yielding has led to. */
void speculation_warn_of_yield(const DeviceLimits *limits, const char *reason);

/* `max_tokens` is DeviceLimits.drafts. */
DraftPolicy speculation_policy(const Architecture *architecture, int max_tokens, const Backend *backend);
void speculation_describe(const Architecture *architecture, int max_tokens, Buffer *report);
