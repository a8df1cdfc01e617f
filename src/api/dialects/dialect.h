/* A wire format: a translation into a Request, and out of a Reply. Any thread.
 *
 * A dialect keeps no state. What it writes for an event depends only on the reply up to that event, so after
 * a restart a stream goes on from the first event that the client was not sent. */
#pragma once

#include "api/reply.h"

typedef struct Dialect {
    bool (*read)(const json_t *document, const ServedModel *model, Request *request, Problem *problem);
    /* `replies` has one for each of the request's choices. */
    void (*write_whole)(const Reply *replies, Buffer *json);
    /* Server-sent events for one of a reply's events. */
    void (*write_event)(const Reply *reply, size_t index, Buffer *stream);
    /* The stream has had `sent` events of `replies`. It is 0 when they could not be rebuilt. */
    void (*write_problem_event)(const Reply *replies, size_t sent, const Problem *problem, Buffer *stream);
    /* What follows the last event of all choices. A dialect with one choice may leave this out. */
    void (*write_ending)(const Reply *replies, Buffer *stream);
    /* For a stream that has been silent. `unbegun` is the first reply if it is at hand and the stream has had
     * none of its events; the caller then counts this in its `keep_alives`. */
    void (*write_keep_alive)(const Reply *unbegun, Buffer *stream);
} Dialect;

extern const Dialect openai_chat;
extern const Dialect openai_completions;
extern const Dialect openai_responses;
extern const Dialect anthropic_messages;
