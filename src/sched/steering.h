/* What a sequence does to its logits before a draw: penalties, biases and a constraint. */
#pragma once

#include "tpd/sched.h"

typedef struct Steerer Steerer;

/* NULL for a job that leaves its logits alone. `job` outlives it. */
Steerer *steerer_new(const Job *job);
void steerer_free(Steerer *steerer);
void steerer_note_generated(Steerer *steerer, int32_t token);
/* The most words that the next draw can need, even if one more token is noted first. */
size_t steerer_words(const Steerer *steerer, int vocabulary);
SteeringRow steerer_write(const Steerer *steerer, int vocabulary, Steering *steering);
