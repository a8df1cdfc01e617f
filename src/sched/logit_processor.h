/* What a sequence does to its logits before a draw: penalties, biases, min_tokens and a constraint. */
#pragma once

#include "tpd/sched.h"

typedef struct LogitProcessor LogitProcessor;

/* Takes the job's constraint from it. `job` outlives the result. */
LogitProcessor *logit_processor_new(Job *job, MaskMaker *masks);
void logit_processor_free(LogitProcessor *processor);
void logit_processor_note_generated(LogitProcessor *processor, int32_t token);
bool logit_processor_is_constrained(const LogitProcessor *processor);
/* False while the mask that follows the last token noted is being worked out. */
bool logit_processor_is_ready(const LogitProcessor *processor);
/* The most words that the next draw can need, even if one more token is noted first. 0 leaves the logits
 * alone. */
size_t logit_processor_words(const LogitProcessor *processor, int vocabulary);
/* Once it is ready. */
LogitEditRow logit_processor_write(const LogitProcessor *processor, int vocabulary, LogitEdits *edits);
