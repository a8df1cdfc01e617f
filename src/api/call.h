/* A call is a request that cannot be answered at once: it passes through a worker, and then the engine. These
 * functions are for the loop. */
#pragma once

#include <sys/queue.h>

#include "api/routes.h"

typedef struct Call Call;

enum {
    JOB_BUCKETS = 1024
};

typedef struct Calls {
    TAILQ_HEAD(, Call) all; /* oldest first */
    size_t count;
    size_t further_choices; /* beyond each call's first; they take room in the queue too */
    size_t with_workers;
    size_t being_written; /* of those */
    size_t waiting;
    bool is_trying_suspect;                /* one is with a worker, and nobody else may be */
    LIST_HEAD(, Call) by_job[JOB_BUCKETS]; /* those that the engine has */
} Calls;

void calls_init(Calls *calls);
size_t calls_before_engine(const Calls *calls);

void call_begin(Server *server, const Route *route, HttpConnection *connection);
/* For a request that an earlier process had accepted. */
void call_resume(Server *server, const Route *route, HttpConnection *connection, const Buffer *notes);

/* Starts the calls that were waiting for the model. */
void calls_admit(Server *server);
void calls_deliver(Server *server, const Event *event);
/* Answers with an error the calls that the next process could not resume, or all of them. */
void calls_fail(Server *server, bool kept_too, const char *reason);
