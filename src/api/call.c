/* A call's way through the daemon:
 *
 *   WAITING -> PREPARING -> RUNNING -> SENDING (a stream)
 *                                   -> WRITING (a whole answer too large to write on the loop)
 *
 * A resumed call takes the same way. Preparing replays its notes, and its stream starts at MARK_STREAMED. */
#include "api/call.h"

#include <stdlib.h>
#include <sys/random.h>
#include <xxhash.h>

#include "api/fields.h"
#include "api/generation.h"
#include "api/server.h"
#include "api/wire.h"

enum {
    MAX_LOOP_LOGPROBS = 1024 /* about a millisecond's writing */
};

/* What a call keeps in its connection's marks, for the next process. */
enum {
    MARK_JOB,
    MARK_STREAMED,  /* events of the reply that have become wire bytes */
    MARK_STRIKES,   /* see quarantine.h */
    MARK_PREPARING, /* a helper has it, or had it at a crash */
};

typedef enum CallState {
    CALL_WAITING,
    CALL_PREPARING, /* a helper has it */
    CALL_RUNNING,   /* the engine has it */
    CALL_SENDING,   /* only the loop has it */
    CALL_WRITING,   /* a helper has it */
} CallState;

struct Call {
    /* The loop's own. */
    TAILQ_ENTRY(Call) link;
    LIST_ENTRY(Call) job_link;
    CallState state;
    HttpConnection *connection;
    uint64_t *marks;
    bool is_over; /* and off every list; it is freed when its helper is done */
    bool is_resumed;
    bool has_notes; /* with the connection */
    double arrived;
    double last_token_at; /* 0 before this process's first */
    Task task;

    /* A helper's while one has the call. */
    Server *server;
    const Route *route;
    uint64_t id;
    Buffer body;
    Buffer notes;
    bool has_failed;
    Problem problem;
    Generation generation;
    Buffer answer;
};

void calls_init(Calls *calls) {
    TAILQ_INIT(&calls->all);
}

size_t calls_before_engine(const Calls *calls) {
    return calls->waiting + calls->with_helpers;
}

static void count(Call *call, Counter counter, uint64_t amount) {
    call->server->metrics.counters[counter] += amount;
}

/* ---- Endings */

static void call_free(Call *call) {
    buffer_free(&call->body);
    buffer_free(&call->notes);
    buffer_free(&call->answer);
    generation_free(&call->generation);
    free(call);
}

static void leave_helpers(Call *call) {
    Calls *calls = &call->server->calls;
    if (--calls->with_helpers == 0)
        calls->is_trying_suspect = false;
}

/* Takes the call from wherever it is. Its connection has been answered, or is gone. */
static void end(Call *call) {
    Server *server = call->server;
    TAILQ_REMOVE(&server->calls.all, call, link);
    server->calls.count--;
    call->is_over = true;
    if (call->state == CALL_WAITING)
        server->calls.waiting--;
    if (call->state == CALL_RUNNING) {
        LIST_REMOVE(call, job_link);
        engine_cancel(server->engine, call->id);
    }
    if (call->state == CALL_PREPARING || call->state == CALL_WRITING)
        helpers_cancel(server->helpers, &call->task);
    else
        call_free(call);
}

static void end_with_answer(Call *call) {
    http_respond(call->connection, 200, JSON_HEADERS, &call->answer);
    end(call);
}

static void end_with_problem(Call *call, const Problem *problem) {
    count(call, COUNT_FAILED, problem_status(problem) >= 500);
    if (http_is_streaming(call->connection)) {
        AUTO_BUFFER event = {0};
        call->route->dialect->write_problem_event(problem, &event);
        http_stream_write(call->connection, &event);
        http_stream_end(call->connection);
    } else {
        route_respond_problem(call->connection, problem);
    }
    end(call);
}

static void on_client_gone(void *context) {
    Call *call = context;
    count(call, COUNT_ABORTED, call->route->kind == ROUTE_GENERATED && call->state <= CALL_RUNNING);
    end(call);
}

void calls_fail(Server *server, bool kept_too, const char *reason) {
    Problem problem;
    problem_set(&problem, PROBLEM_UNAVAILABLE, "", "%s", reason);
    for (Call *call = TAILQ_FIRST(&server->calls.all), *next; call; call = next) {
        next = TAILQ_NEXT(call, link);
        if (kept_too || !http_is_kept(call->connection))
            end_with_problem(call, &problem);
    }
}

/* ---- Answering */

/* A slow reader's backlog waits as the reply's events, which are far smaller than their wire bytes. */
static void stream(void *context) {
    Call *call = context;
    const Reply *reply = &call->generation.reply;
    if (call->state != CALL_RUNNING && call->state != CALL_SENDING)
        return;
    uint64_t *streamed = &call->marks[MARK_STREAMED];
    while (*streamed < reply->event_count && !http_is_congested(call->connection)) {
        buffer_truncate(&call->answer, 0);
        call->route->dialect->write_event(reply, (*streamed)++, &call->answer);
        http_stream_write(call->connection, &call->answer);
    }
    if (call->state == CALL_SENDING && *streamed >= reply->event_count) {
        http_stream_end(call->connection);
        end(call);
    }
}

static void write_whole(void *context) {
    Call *call = context;
    call->route->dialect->write_whole(&call->generation.reply, &call->answer);
}

static void on_written(void *context) {
    Call *call = context;
    call->state = CALL_SENDING;
    if (call->is_over)
        call_free(call);
    else
        end_with_answer(call);
}

/* The reply has ended, and the engine no longer has the call. */
static void conclude(Call *call) {
    const Reply *reply = &call->generation.reply;
    count(call, reply->end == END_LENGTH ? COUNT_AT_LENGTH : COUNT_STOPPED, 1);
    if (!call->is_resumed)
        metrics_observe(&call->server->metrics, LATENCY_REQUEST, ev_now(call->server->loop) - call->arrived);

    call->state = CALL_SENDING;
    if (reply->request->stream) {
        stream(call);
    } else if (reply->request->logprobs && reply->event_count + reply->top_count > MAX_LOOP_LOGPROBS) {
        call->state = CALL_WRITING;
        call->task = (Task){.run = write_whole, .finish = on_written, .context = call};
        helpers_submit(call->server->helpers, &call->task);
    } else {
        write_whole(call);
        end_with_answer(call);
    }
}

/* ---- With the engine */

static void measure(Call *call, const Event *event) {
    Metrics *metrics = &call->server->metrics;
    double now = ev_now(call->server->loop);
    if (event->kind == EVENT_SCORE && event->finish == FINISH_NONE)
        return;
    count(call, COUNT_GENERATED_TOKENS, event->kind == EVENT_TOKEN);
    if (call->last_token_at > 0) {
        metrics_observe(metrics, LATENCY_BETWEEN_TOKENS, now - call->last_token_at);
    } else if (!call->is_resumed) {
        count(call, COUNT_PROMPT_TOKENS, call->generation.request.prompt.count);
        metrics_observe(metrics, LATENCY_FIRST_TOKEN, now - call->arrived);
    }
    call->last_token_at = now;
}

void calls_deliver(Server *server, const Event *event) {
    Call *call = LIST_FIRST(&server->calls.by_job[event->id % JOB_BUCKETS]);
    while (call && call->id != event->id)
        call = LIST_NEXT(call, job_link);
    if (!call)
        return;
    if (event->finish == FINISH_NOT_FINITE) {
        problem_set(&call->problem, PROBLEM_NOT_FINITE, "",
                    "the model's output for this request is not finite");
        end_with_problem(call, &call->problem);
        return;
    }

    Reply *reply = &call->generation.reply;
    measure(call, event);
    drill_reach_phase(server, PHASE_DECODE);
    call->marks[MARK_STRIKES] = 0;
    http_note(call->connection, event, generation_note_size(event));
    reply_push(reply, event);
    if (reply->end != END_NONE) {
        LIST_REMOVE(call, job_link);
        if (event->finish == FINISH_NONE)
            engine_cancel(server->engine, call->id);
        conclude(call);
    } else if (reply->request->stream) {
        stream(call);
    }
}

static void run(Call *call) {
    Server *server = call->server;
    AUTO_TOKENS tokens = {0};
    Job job = generation_job(&call->generation, &tokens);
    job.alone = call->marks[MARK_STRIKES] > 0;
    call->state = CALL_RUNNING;
    LIST_INSERT_HEAD(&server->calls.by_job[call->id % JOB_BUCKETS], call, job_link);
    engine_submit(server->engine, &job);
    drill_reach_phase(server, PHASE_PREFILL);
    if (call->generation.request.stream)
        stream(call);
}

/* ---- Preparing */

/* Convicts a call that has reached the limit of strikes, and recognises its repeats. */
static bool is_refused(Call *call, uint64_t hash) {
    Quarantine *quarantine = &call->server->quarantine;
    if (call->marks[MARK_STRIKES] >= STRIKE_LIMIT) {
        log_warning(
            "request %016jx caused %d faults in a row; it has failed, and its repeats are refused for "
            "%d s",
            (uintmax_t)call->id, STRIKE_LIMIT, QUARANTINE_S);
        quarantine_add(quarantine, hash, clock_seconds());
    } else if (!quarantine_holds(quarantine, hash, clock_seconds())) {
        return false;
    }
    count(call, COUNT_QUARANTINED, 1);
    problem_set(&call->problem, PROBLEM_POISON, "",
                "this request made the server fail %d times in a row, and is refused for %d minutes",
                STRIKE_LIMIT, QUARANTINE_S / 60);
    return true;
}

static void prepare(void *context) {
    Call *call = context;
    const ServedModel *model = &call->server->model;
    if (call->route->kind == ROUTE_COMPUTED) {
        json_auto_t *document = fields_parse(&call->body, &call->problem);
        call->has_failed = !document || !call->route->compute(model, document, &call->answer, &call->problem);
    } else {
        call->has_failed = !generation_prepare(&call->generation, call->route->dialect, model, call->id,
                                               &call->body, &call->notes, &call->problem);
    }
    buffer_free(&call->body);
}

static void go_on_prepared(Call *call) {
    const Generation *generation = &call->generation;
    const TokenList *prompt = &generation->request.prompt;
    call->marks[MARK_PREPARING] = false;
    if (!call->has_failed && call->route->kind == ROUTE_COMPUTED) {
        end_with_answer(call);
        return;
    }
    if (call->has_failed || is_refused(call, XXH3_64bits(prompt->ids, prompt->count * sizeof *prompt->ids))) {
        end_with_problem(call, &call->problem);
        return;
    }

    if (!call->has_notes)
        http_note(call->connection, call->notes.data, call->notes.length);
    buffer_free(&call->notes);
    if (generation->request.stream && !http_is_streaming(call->connection))
        http_stream_begin(call->connection);
    http_commit(call->connection);
    if (generation->reply.end != END_NONE)
        conclude(call);
    else
        run(call);
}

static void on_prepared(void *context) {
    Call *call = context;
    Server *server = call->server;
    leave_helpers(call);
    call->state = CALL_SENDING;
    if (call->is_over)
        call_free(call);
    else
        go_on_prepared(call);
    calls_admit(server);
}

/* It was with a helper when an earlier process crashed. */
static bool is_helper_suspect(const Call *call) {
    return call->marks[MARK_PREPARING] && call->marks[MARK_STRIKES] > 0;
}

/* One that crashes helpers never gets as far as a prompt, so the quarantine knows it by its body. */
static bool is_body_refused(Call *call) {
    bool is_new = call->marks[MARK_STRIKES] == 0;
    bool may_be_repeat = is_new && !quarantine_is_empty(&call->server->quarantine, clock_seconds());
    return (is_helper_suspect(call) || may_be_repeat) &&
           is_refused(call, XXH3_64bits(call->body.data, call->body.length));
}

static void admit(Call *call) {
    Calls *calls = &call->server->calls;
    if (is_body_refused(call)) {
        end_with_problem(call, &call->problem);
        return;
    }
    calls->is_trying_suspect = is_helper_suspect(call);
    calls->waiting--;
    calls->with_helpers++;
    call->marks[MARK_PREPARING] = true;
    http_commit(call->connection);
    call->state = CALL_PREPARING;
    call->task = (Task){.run = prepare, .finish = on_prepared, .context = call};
    helpers_submit(call->server->helpers, &call->task);
}

void calls_admit(Server *server) {
    Calls *calls = &server->calls;
    if (server->state != SERVER_READY && server->state != SERVER_DRAINING)
        return;
    for (Call *call = TAILQ_FIRST(&calls->all), *next; call && calls->waiting > 0; call = next) {
        next = TAILQ_NEXT(call, link);
        if (call->state != CALL_WAITING)
            continue;
        if (calls->is_trying_suspect || (is_helper_suspect(call) && calls->with_helpers > 0))
            return;
        admit(call);
    }
}

/* ---- Arriving */

static Call *call_new(Server *server, const Route *route, HttpConnection *connection) {
    Call *call = allocate(1, sizeof *call);
    call->server = server;
    call->route = route;
    call->connection = connection;
    call->marks = http_marks(connection);
    while (call->marks[MARK_JOB] == 0 && getrandom(&call->marks[MARK_JOB], sizeof call->id, 0) < 0)
        continue;
    call->id = call->marks[MARK_JOB];
    call->body = http_take_body(connection);
    call->arrived = ev_now(server->loop);
    http_observe(connection, (HttpObserver){.drained = stream, .gone = on_client_gone, .context = call});
    TAILQ_INSERT_TAIL(&server->calls.all, call, link);
    server->calls.count++;
    server->calls.waiting++;
    return call;
}

static bool has_room(Server *server, const Route *route, HttpConnection *connection, Problem *problem) {
    size_t limit = (size_t)server->config->max_sequences + server->config->max_queue;
    if (server->state == SERVER_DRAINING)
        return reject(problem, PROBLEM_UNAVAILABLE, "", "the server is shutting down");
    if (server->state == SERVER_FAULTED && !http_is_kept(connection))
        return reject(problem, PROBLEM_UNAVAILABLE, "", "the server has had a fault and is exiting");
    if (route->kind == ROUTE_GENERATED && server->calls.count >= limit) {
        server->metrics.counters[COUNT_QUEUE_FULL]++;
        return reject(problem, PROBLEM_QUEUE_FULL, "", "the server has its limit of %zu requests; try again",
                      limit);
    }
    return true;
}

void call_begin(Server *server, const Route *route, HttpConnection *connection) {
    Problem problem;
    if (!has_room(server, route, connection, &problem)) {
        route_respond_problem(connection, &problem);
        return;
    }
    call_new(server, route, connection);
    calls_admit(server);
}

void call_resume(Server *server, const Route *route, HttpConnection *connection, const Buffer *notes) {
    Call *call = call_new(server, route, connection);
    call->is_resumed = true;
    call->has_notes = notes->length > 0;
    buffer_append(&call->notes, notes->data, notes->length);
    count(call, COUNT_RESUMED, 1);

    bool was_with_helper = call->marks[MARK_PREPARING] && server->quarantine.ending == ENDING_CRASH;
    call->marks[MARK_PREPARING] = was_with_helper;
    call->marks[MARK_STRIKES] += was_with_helper || quarantine_blames(&server->quarantine, call->id);
    http_commit(connection);
}
