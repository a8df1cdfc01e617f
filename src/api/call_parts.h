/* Calls as their files share them: call.c has the way to the engine, call_work.c what a worker does,
 * call_answer.c the way from the engine to the client, and call_usage.c what is measured on that way.
 *
 *   WAITING -> PREPARING [-> HELD] -> RUNNING -> SENDING (a stream)
 *                                             -> WRITING (a whole answer too large to write on the loop)
 *
 * A resumed call takes the same way. Preparing replays its notes, and its stream starts at MARK_STREAMED. */
#pragma once

#include <sys/queue.h>

#include "api/call.h"
#include "api/generation.h"

_Static_assert((int)MAX_CHOICES <= (int)NAME_CHOICES, "a job's name has room for its choice");

enum {
    JOB_BUCKETS = 1024
};

typedef enum CallStage {
    CALL_WAITING,
    CALL_PREPARING, /* a worker has it */
    CALL_HELD,      /* until the resumed calls before it have reached the engine */
    CALL_RUNNING,   /* the engine has it */
    CALL_SENDING,   /* only the loop has it */
    CALL_WRITING,   /* a worker has it */
} CallStage;

/* One choice's time with this process's engine. */
typedef struct Run {
    uint64_t name;                        /* its job's id; see quarantine.h */
    double first_token_at, last_token_at; /* 0 before the first */
    bool is_suspect;                      /* it runs alone, until it has advanced */
    int advances;                         /* its events while it is */
    int drafted, accepted;                /* as its latest event has them */
} Run;

struct Call {
    /* The loop's own. */
    TAILQ_ENTRY(Call) link;
    LIST_ENTRY(Call) job_link;
    CallStage stage;
    HttpConnection *connection;
    uint64_t *marks;
    bool is_over;           /* and off every list; it is freed when its worker is done */
    bool is_worker_suspect; /* a worker had it when an earlier process ended */
    bool has_notes;         /* with the connection */
    size_t further_choices;
    Task task;
    ev_timer silence; /* since the stream was last written */

    /* Unchanging. */
    Calls *calls;
    const Handler *handler;
    uint64_t id;
    uint64_t arrival;
    bool is_resumed;

    /* A worker's while one has the call. */
    Buffer body;
    Buffer notes;
    uint64_t body_name, document_name; /* under which it was read */
    bool has_failed;
    Problem problem;
    Generation generation;
    Run *runs; /* for each choice */
    Buffer answer;
};

struct Calls {
    CallsOptions options;
    bool is_open, is_draining, is_closed;
    TAILQ_HEAD(CallList, Call)
    all; /* those that had run in an earlier process, then the rest; oldest first */
    size_t count;
    size_t further_choices; /* beyond each call's first; they take room in the queue too */
    size_t waiting;
    size_t with_workers;
    size_t being_written; /* of those */
    size_t held;
    ev_timer order;                        /* active while calls may be held */
    bool is_trying_suspect;                /* one is with a worker, and nobody else may be */
    size_t resumed_suspects;               /* runs */
    LIST_HEAD(, Call) by_job[JOB_BUCKETS]; /* those that the engine has */
    Buffer note;                           /* scratch */
};

static inline void call_count(Call *call, Counter counter, uint64_t amount) {
    call->calls->options.metrics->counters[counter] += amount;
}

/* ---- call.c */

void call_free(Call *call);
/* Takes the call from wherever it is. Its connection has been answered, or is gone. */
void call_end(Call *call);
void call_give_to_workers(Call *call, CallStage stage, Lane lane, void (*run)(void *),
                          void (*finish)(void *));
void call_leave_workers(Call *call);
/* Starts the waiting calls that may start. */
void calls_admit(Calls *calls);

/* ---- call_work.c, on a worker. A `context` is the call. */

/* Reads the body, and makes the answer or the generation and its runs. */
void call_prepare(void *context);
/* Then, for a generation that needs it; in a hurry unless the task is in LANE_SLOW_GRAMMAR. */
void call_constrain(void *context);
void call_write_whole(void *context);

/* ---- call_answer.c */

/* For a prepared call. */
void call_run(Call *call);
void call_leave_engine(Call *call);
/* From now until call_end(), a stream that is silent gets keep-alives. */
void call_watch_silence(Call *call);
void call_on_drained(void *context);
void call_end_with_answer(Call *call);
void call_end_with_problem(Call *call, const Problem *problem);

/* ---- call_usage.c */

/* Before the event is added to its reply. */
void call_measure_event(Call *call, const Reply *reply, const Event *event);
/* Every reply has ended. */
void call_measure_end(Call *call);
