/* Scattered changes to device memory, in one kernel that reads them straight from the host. */
#pragma once

#include "launch.h"

/* A warp reads it in one access. */
typedef struct Patch {
    uint32_t first; /* word */
    uint32_t count;
    uint32_t words[30];
} Patch;

LAUNCHER cudaError_t prepare_patch(void);
/* `patches` are in pinned memory, and do not overlap. */
LAUNCHER cudaError_t launch_patch(Launch launch, void *memory, const Patch *patches, int count);
