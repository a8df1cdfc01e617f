/* What a sequence does to its logits before a draw: penalties, biases, min_tokens and a constraint. */
#pragma once

#include "tpd/sched.h"

typedef struct LogitProcessor LogitProcessor;

/* Takes the job's constraint from it. `job` outlives the result. */
LogitProcessor *logit_processor_new(Job *job, MaskMaker *masks);
void logit_processor_free(LogitProcessor *processor);
void logit_processor_note_generated(LogitProcessor *processor, int32_t token);
/* After the tokens that one step drew: starts on the masks of the next draw, and of the drafts that go with
 * it. */
void logit_processor_expect(LogitProcessor *processor, const int32_t *drafts, int count);
bool logit_processor_is_constrained(const LogitProcessor *processor);
/* False while the mask that follows the last token noted is being worked out. */
bool logit_processor_is_ready(const LogitProcessor *processor);
/* The most words that a draw can need after `ahead` more tokens. 0 leaves the logits alone. */
size_t logit_processor_words(const LogitProcessor *processor, int vocabulary, int ahead);
/* Once it is ready: for the draw that follows the first `count` of the expected drafts. */
LogitEditRow logit_processor_write(const LogitProcessor *processor, int vocabulary, const int32_t *drafts,
                                   int count, LogitEdits *edits);
