/* Finding the prompt that ends processes, and keeping it out. For the loop, unless a function says otherwise.
 *
 * Whatever the daemon does for a request, it does under a name: 32 bits of a hash of the content, 24 of the
 * request's arrival number, and 8 for the choice. The engine's job ids are such names. The names at work are
 * in the request journal, so the next process knows the content at which this one failed. It needs no disk
 * for that, and the request may be long gone.
 *
 * Each of those names gets a strike, which only its own progress wipes out. Work on content with a strike is
 * done alone, so only a culprit keeps collecting them. Content is convicted by the failures in which any
 * request had a strike for it, so copies count as one. */
#pragma once

#include "tpd/engine.h"
#include "tpd/journal.h"

enum {
    STRIKE_LIMIT = 3, /* faults; so two unrelated ones in a row convict nobody */
    QUARANTINE_S = 600,
    NAME_CHOICES = 256,
};

/* Of its entry in the request journal. No socket has this inode number. */
#define QUARANTINE_KEY UINT64_MAX

typedef struct Quarantine Quarantine;

/* Gives the strikes for the last process's ending and empties the evidence, so this comes before the engine
 * starts. Without a `journal` nobody is ever blamed. */
Quarantine *quarantine_open(Journal *journal, Ending ending);
void quarantine_close(Quarantine *quarantine);
/* Requests are read from now on, so the time of a new conviction starts. */
void quarantine_begin(Quarantine *quarantine, double now);

/* ---- Names. Those that take no quarantine are for any thread. */

/* The next request's number. They rise over restarts too, and are not 0. */
uint64_t quarantine_next_arrival(Quarantine *quarantine);
uint64_t quarantine_name(uint64_t content, uint64_t arrival, size_t choice);
/* The part of a name that all of a request's have in common. */
uint32_t quarantine_request_of(uint64_t name);

/* The content of a request that has not become token ids yet: its bytes, and the member that holds its prompt
 * or its conversation, whatever the spacing and the other parameters. */
uint64_t quarantine_content_of_body(const Buffer *body);
uint64_t quarantine_content_of_document(const json_t *document);
uint64_t quarantine_content_of_prompt(const TokenList *prompt);

/* ---- Evidence */

/* Says what the loop works on from now; 0 for nothing. It is a single store. */
void quarantine_attend(Quarantine *quarantine, uint64_t name);
/* The same for a worker, which may have two names at a time. Any thread. */
void quarantine_enter(Quarantine *quarantine, uint64_t name);
void quarantine_leave(Quarantine *quarantine, uint64_t name);
/* The same for the engine's thread that decodes images, which stores its job's name here. */
_Atomic uint64_t *quarantine_decoding_slot(Quarantine *quarantine);

/* Wraps a constraint, so that whichever thread runs it does so like a worker. */
Constraint *quarantine_watch_constraint(Quarantine *quarantine, uint64_t name, Constraint *constraint);

/* ---- Verdicts */

/* Whether the name's content is convicted. Any thread, after quarantine_begin(). */
bool quarantine_refuses(const Quarantine *quarantine, uint64_t name, double now);
/* Whether a job of this name must run alone. */
bool quarantine_suspects(const Quarantine *quarantine, uint64_t name, double now);
/* Whether this request was with a worker at a failure, and so must be again with no other. */
bool quarantine_suspects_worker(const Quarantine *quarantine, uint64_t arrival);
/* The work of this name has advanced. */
void quarantine_acquit(Quarantine *quarantine, uint64_t name);

/* ---- The `poison` drill, which stays armed in later processes */

void quarantine_keep_drill(Quarantine *quarantine, const Drill *drill);
bool quarantine_kept_drill(const Quarantine *quarantine, Drill *drill);

/* ---- What it stores, for the migration of an older request journal */

typedef struct Strike {
    uint64_t name;
    uint32_t failure; /* counted from 1, over restarts */
    bool is_for_kill;
    bool is_for_worker;
} Strike;

typedef struct Conviction {
    uint32_t content;
    double until; /* on the monotonic clock, which all processes share; 0 before quarantine_begin() */
} Conviction;

void quarantine_write_strike(Buffer *track, const Strike *strike);
void quarantine_write_conviction(Buffer *track, const Conviction *conviction);
void quarantine_write_drill(Buffer *track, const Drill *drill);
