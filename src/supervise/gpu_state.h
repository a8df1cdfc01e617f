/* What NVML says about the host's GPUs. */
#pragma once

#include "tpd/base.h"

/* {"driver", "devices": [...]}, or {"unavailable": the reason}. May never return, as a sick driver does not:
 * call it on a thread that can be lost. */
json_t *gpu_state_read(void);
