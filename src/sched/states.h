/* A sequence's states of recurrent layers, and the snapshots that it leaves in the prefix cache.
 *
 * A snapshot is a state that is no longer written, published under the key of the pages that led to it.
 * Whoever goes on from it reads it and writes another state. */
#pragma once

#include "prefix.h"

typedef struct States States;

States *states_new(Pool *pool, PrefixHasher *hasher, const SchedulerLimits *limits);
void states_free(States *states);
void states_end_step(States *states); /* after planning one */

/* Holds the snapshot at `position`, unless that is 0. False if the step being planned writes it, so that only
 * a later one may read it. */
bool states_share(States *states, Sequence *sequence, int position, int pages_end);
/* Whether the sequence has no state that it may write. */
bool states_lacks_one(const States *states, const Sequence *sequence);
bool states_begin_chunk(States *states, Sequence *sequence, bool may_undo, Chunk *chunk);
/* At a page boundary whose key is known: makes the current state a snapshot, if one is wanted there. */
void states_offer(States *states, Sequence *sequence);
/* Goes back to the state from before the latest chunk, and returns its position. */
int states_undo(States *states, Sequence *sequence);
void states_settle(States *states, Sequence *sequence);
/* Lets go of the states that the sequence writes, and of its snapshots beyond `position`. */
void states_release_beyond(States *states, Sequence *sequence, int position);
