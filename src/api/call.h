/* A call is a request that cannot be answered at once: it passes through a worker, and then the engine. These
 * functions are for the loop. */
#pragma once

#include "api/dialects/dialect.h"
#include "api/metrics.h"
#include "api/request_log.h"
#include "daemon/quarantine.h"
#include "daemon/worker_pool.h"
#include "tpd/http.h"

/* What a call keeps in its connection's marks, for the next process. The values are stored. */
enum {
    MARK_ID = 0,       /* random: the answer's id, and the seed of a request that has none */
    MARK_STREAMED = 1, /* events of the replies that have become wire bytes */
    MARK_ARRIVAL = 2,  /* quarantine_next_arrival() */
    MARK_HAS_RUN = 3,  /* an engine has reported on it */
    MARK_RESTARTS = 4, /* how often it has been resumed */
    MARK_WAITS = 5,    /* for the engine, and for its first token; see call_usage.c */
};

/* How a call is answered. One of the two is set. */
typedef struct Handler {
    const Dialect *dialect; /* by the engine */
    /* On a worker, once the model is loaded. */
    bool (*compute)(const ServedModel *model, const json_t *document, Buffer *json, Problem *problem);
} Handler;

/* All of these outlive the calls. */
typedef struct CallsOptions {
    const Config *config;
    const ServedModel *model;
    Metrics *metrics;
    struct ev_loop *loop;
    Progress *progress; /* the loop's */
    WorkerPool *workers;
    Engine *engine;
    Quarantine *quarantine;
    void (*reach_phase)(void *context, DrillPhase phase); /* a call has entered it */
    void *context;
} CallsOptions;

typedef struct Calls Calls;
typedef struct Call Call; /* the context of its connection's observer */

Calls *calls_new(const CallsOptions *options);
/* After every connection has ended, and the workers have stopped. Accepts NULL. */
void calls_free(Calls *calls);

void call_begin(Calls *calls, const Handler *handler, HttpConnection *connection);
/* For a request that an earlier process had accepted. Comes before calls_open(). */
void call_resume(Calls *calls, const Handler *handler, HttpConnection *connection, const Buffer *notes);

/* The model is loaded. Starts the calls that were waiting for it. */
void calls_open(Calls *calls);
/* New requests get 503 from now on. */
void calls_drain(Calls *calls);
/* The process is about to exit: no call is started any more, and new requests that the next process could
 * not resume get 503. */
void calls_close(Calls *calls);

void calls_deliver(Calls *calls, const Event *event);
/* Answers with an error the calls that the next process could not resume, or all of them. */
void calls_fail(Calls *calls, bool kept_too, const char *reason);

Usage call_usage(const Call *call);
/* The same from what an earlier process left of a call. */
Usage call_usage_as_kept(const uint64_t *marks, const Buffer *notes);
size_t calls_count(const Calls *calls);
size_t calls_before_engine(const Calls *calls);
