/* One inference request from its body to the engine's job, and the notes from which another process rebuilds
 * it. No I/O; any one thread at a time. */
#pragma once

#include "api/dialect.h"

/* All zeroes may be freed. Not to be moved once prepared. */
typedef struct Generation {
    Request request;
    Reply reply;
} Generation;

/* With no `notes`, reads a new request and writes its first note into them. With the notes of an earlier
 * process, reads the same request and replays its events. The id is the job's and the reply's. */
bool generation_prepare(Generation *generation, const Dialect *dialect, const ServedModel *model, uint64_t id,
                        const Buffer *body, Buffer *notes, Problem *problem);
void generation_free(Generation *generation);

/* An event's note is its first so many bytes. */
size_t generation_note_size(const Event *event);
/* What remains to be done for a reply that has not ended. The job points into `tokens`. */
Job generation_job(const Generation *generation, TokenList *tokens);
