/* What a sequence does to its logits before a draw: penalties, biases and a constraint. */
#pragma once

#include "tpd/sched.h"

typedef struct LogitProcessor LogitProcessor;

/* NULL for a job that leaves its logits alone. `job` outlives it. */
LogitProcessor *logit_processor_new(const Job *job);
void logit_processor_free(LogitProcessor *processor);
void logit_processor_note_generated(LogitProcessor *processor, int32_t token);
/* The most words that the next draw can need, even if one more token is noted first. */
size_t logit_processor_words(const LogitProcessor *processor, int vocabulary);
LogitEditRow logit_processor_write(const LogitProcessor *processor, int vocabulary, LogitEdits *edits);
