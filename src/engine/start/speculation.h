/* What the configuration's speculation means for memory and for the scheduler. */
#pragma once

#include "engine/start/memory_plan.h"

/* What must fit for a start: without the model's head, if only "auto" asked for that. */
const Checkpoint *speculation_least(const Config *config, const Checkpoint *checkpoint);
/* That, or the checkpoint itself if its head costs little of the context. It goes by the sizes of the host's
 * GPUs, and not by what is free, so every restart decides alike. */
const Checkpoint *speculation_fit(HostSizes host, const Checkpoint *checkpoint);

/* `max_tokens` is DeviceLimits.drafts. */
DraftPolicy speculation_policy(const Architecture *architecture, int max_tokens, const Backend *backend);
void speculation_describe(const Architecture *architecture, int max_tokens, Buffer *report);
