/* A wire format: a translation into a Request, and out of a Reply. Any thread.
 *
 * A dialect keeps no state. What it writes for an event depends only on the reply up to that event, so after
 * a restart a stream goes on from the first event that the client was not sent. */
#pragma once

#include "api/reply.h"

typedef struct Dialect {
    bool (*read)(const json_t *document, const ServedModel *model, Request *request, Problem *problem);
    void (*write_whole)(const Reply *reply, Buffer *json);
    /* Server-sent events for one of the reply's events; for its last, also those that end the stream. */
    void (*write_event)(const Reply *reply, size_t index, Buffer *stream);
    void (*write_problem_event)(const Problem *problem, Buffer *stream);
} Dialect;

extern const Dialect openai_chat;
extern const Dialect openai_completions;
