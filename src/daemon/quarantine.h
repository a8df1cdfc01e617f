/* Finding the request that causes a fault, and keeping it out. These functions are for the loop.
 *
 * Each sequence in the step at which a process failed gets a strike, and any progress wipes its strikes out.
 * A sequence with a strike runs in steps of its own, so only a culprit keeps collecting them.
 * The request that the loop was attending to when it crashed or hung gets a strike too. */
#pragma once

#include "daemon/connection_store.h"
#include "tpd/engine.h"

enum {
    STRIKE_LIMIT = 3, /* so two unrelated faults in a row convict nobody */
    QUARANTINE_S = 600,
    MAX_QUARANTINED = 16,
};

/* The part that is in the journal. */
typedef struct QuarantineRecord {
    struct {
        uint64_t hash;
        double until; /* on the monotonic clock, which all processes share */
    } refused[MAX_QUARANTINED];
    Drill poison;
    bool has_poison;
} QuarantineRecord;

typedef struct Quarantine {
    QuarantineRecord record;
    JournalEntry *entry;         /* or NULL */
    volatile uint64_t *attended; /* in the journal, or NULL */
    Ending ending;
    uint64_t blamed[STEP_MAX_SEQUENCES + 1]; /* jobs: a step's, and the loop's */
    size_t blamed_count;
} Quarantine;

/* Reads the flight record and empties it, so this comes before the engine starts. */
void quarantine_open(Quarantine *quarantine, const ConnectionStore *connections, Ending ending);
/* Says which request the loop works on from now, by one of its jobs; 0 for none. It is a single store. */
void quarantine_attend(Quarantine *quarantine, uint64_t job);
/* Whether the last process failed at one of the `count` jobs from `first` on. */
bool quarantine_blames(const Quarantine *quarantine, uint64_t first, size_t count);

/* `hash` is of a prompt's ids, or of a body that never got as far as a prompt. */
void quarantine_add(Quarantine *quarantine, uint64_t hash, double now);
bool quarantine_holds(const Quarantine *quarantine, uint64_t hash, double now);
bool quarantine_is_empty(const Quarantine *quarantine, double now);
/* Remembers the `poison` drill for later processes. */
void quarantine_keep_drill(Quarantine *quarantine, const Drill *drill);
