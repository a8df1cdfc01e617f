/* The states of recurrent layers, and the prefix cache's snapshots among them.
 *
 * A snapshot is a state that is no longer written. It is published under the name of the pages that led to
 * it, so it is out of reach once any of them is. Whoever goes on from it reads it and writes another state.
 * When nobody holds it, it stays as it is until its room is needed, the longest unused first. */
#pragma once

#include "pages.h"

typedef struct States States;

typedef enum SnapshotKind {
    SNAPSHOT_LASTING,
    /* Its author will soon replace it. Every sequence that generates wants one, so they get at most half of
     * the states that nobody holds. */
    SNAPSHOT_PASSING,
} SnapshotKind;

typedef enum SnapshotStatus {
    SNAPSHOT_ABSENT,
    SNAPSHOT_PENDING, /* the step being planned writes it, so only a later one may read it */
    SNAPSHOT_READY,
} SnapshotStatus;

States *states_new(int count);
void states_free(States *states);

/* Trades the hold on `before`, which may be NO_STATE, for one on the state that the step being planned is to
 * write. NO_STATE refuses: the step's other sequences are reading all that could be had. So long as there are
 * no more sequences than states, the first in a step is never refused. */
int32_t states_advance(States *states, int32_t before);
void states_end_step(States *states);
void states_release(States *states, int32_t number);

/* Offers a held state as the snapshot at the end of `prefix`. */
void states_publish(States *states, int32_t number, Prefix prefix, SnapshotKind kind);
SnapshotStatus states_find(const States *states, Prefix prefix);
/* Holds and returns a snapshot that is ready, and makes it a lasting one. */
int32_t states_share(States *states, Prefix prefix);

/* These do nothing where there is no such snapshot. */
void states_make_lasting(States *states, Prefix prefix);
void states_withdraw_passing(States *states, Prefix prefix);
void states_withdraw(States *states, Prefix prefix);
