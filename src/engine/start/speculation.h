/* What the configuration's speculation means for the scheduler. */
#pragma once

#include "tpd/model.h"
#include "tpd/sched.h"

/* `max_tokens` is DeviceLimits.drafts. */
DraftPolicy speculation_policy(const Architecture *architecture, int max_tokens, const Backend *backend);
void speculation_describe(const Architecture *architecture, int max_tokens, Buffer *report);
