/* One inference request from its body to the engine's jobs, and the notes from which another process rebuilds
 * it. No I/O; any one thread at a time. */
#pragma once

#include "api/dialects/dialect.h"
#include "api/notes.h"

typedef struct EventPlace {
    uint32_t choice;
    uint32_t event;
} EventPlace;

/* All zeroes may be freed. Not to be moved once prepared. */
typedef struct Generation {
    Plan plan; /* a resumed request has it before it is read */
    Request request;
    size_t choice_count;
    size_t unfinished;
    Reply *replies;           /* for each choice */
    Constraint **constraints; /* for each choice, until its job takes it */
    EventPlace *order;        /* the events of all replies, as a stream has them */
    size_t event_count;
    size_t event_capacity;
    size_t bytes;           /* of memory, for the budget */
    bool lacks_constraints; /* see generation_constrain() */
} Generation;

/* With no `notes`, reads a new request and writes its first note into them. With the notes of an earlier
 * process, reads the same request and replays its events. */
bool generation_prepare(Generation *generation, const Dialect *dialect, const ServedModel *model, uint64_t id,
                        const json_t *document, Buffer *notes, Problem *problem);
/* For a prepared generation that lacks constraints. In a hurry it may succeed and still lack them. */
bool generation_constrain(Generation *generation, bool is_hurried, Problem *problem);
void generation_free(Generation *generation);

/* Whether the engine's event can be part of the answer. If not, the whole request has failed. */
bool generation_accepts(const Generation *generation, size_t choice, const Event *event, Problem *problem);
/* Adds an event to a choice's reply, as reply_push() does. */
void generation_push(Generation *generation, size_t choice, const Event *event);
/* Appends the event at this place in `order`, and after the last one the stream's ending. */
void generation_write_event(const Generation *generation, const Dialect *dialect, size_t place,
                            Buffer *stream);
/* What remains to be done for a choice that has not ended, once. The job points into `tokens`, and has
 * no id yet. */
Job generation_job(Generation *generation, size_t choice, TokenList *tokens);
