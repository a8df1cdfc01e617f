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

#include "api/dialects/json_writer.h"
#include "api/fields.h"
#include "api/generation.h"
#include "daemon/server.h"

enum {
    MAX_LOOP_LOGPROBS = 1024 /* about a millisecond's writing */
};

/* What a call keeps in its connection's marks, for the next process. */
enum {
    MARK_JOB,         /* the first choice's; a multiple of MAX_CHOICES */
    MARK_STREAMED,    /* events of the replies that have become wire bytes */
    MARK_STRIKES,     /* see quarantine.h */
    MARK_WITH_WORKER, /* in the process that made the commit */
};

typedef enum CallStage {
    CALL_WAITING,
    CALL_PREPARING, /* a worker has it */
    CALL_RUNNING,   /* the engine has it */
    CALL_SENDING,   /* only the loop has it */
    CALL_WRITING,   /* a worker has it */
} CallStage;

/* One choice's time with this process's engine. */
typedef struct Run {
    double last_token_at; /* 0 before the first */
    bool is_suspect;      /* the call has strikes, and this job has not advanced since */
} Run;

struct Call {
    /* The loop's own. */
    TAILQ_ENTRY(Call) link;
    LIST_ENTRY(Call) job_link;
    CallStage stage;
    HttpConnection *connection;
    uint64_t *marks;
    bool is_over; /* and off every list; it is freed when its worker is done */
    bool is_resumed;
    bool is_worker_suspect; /* a worker had it when the last process crashed */
    bool has_notes;         /* with the connection */
    double arrived;
    Run *runs;
    size_t suspects;
    size_t further_choices;
    Task task;

    /* A worker's while one has the call. */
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
    return calls->waiting + calls->with_workers - calls->being_written;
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
    free(call->runs);
    free(call);
}

/* The mark lets the next process blame the call for a crash. */
static void give_to_workers(Call *call, CallStage stage, void (*run)(void *), void (*finish)(void *)) {
    Calls *calls = &call->server->calls;
    calls->is_trying_suspect |= call->is_worker_suspect;
    calls->with_workers++;
    call->marks[MARK_WITH_WORKER] = true;
    http_commit(call->connection);
    call->stage = stage;
    call->task = (Task){.run = run, .finish = finish, .context = call};
    worker_pool_submit(call->server->workers, &call->task);
}

static void leave_workers(Call *call) {
    Calls *calls = &call->server->calls;
    if (--calls->with_workers == 0)
        calls->is_trying_suspect = false;
}

/* Takes the call from wherever it is. Its connection has been answered, or is gone. */
static void end(Call *call) {
    Server *server = call->server;
    TAILQ_REMOVE(&server->calls.all, call, link);
    server->calls.count--;
    server->calls.further_choices -= call->further_choices;
    call->is_over = true;
    if (call->stage == CALL_WAITING)
        server->calls.waiting--;
    if (call->stage == CALL_RUNNING) {
        LIST_REMOVE(call, job_link);
        for (size_t choice = 0; choice < call->generation.choice_count; choice++)
            if (call->generation.replies[choice].end == END_NONE)
                engine_cancel(server->engine, call->id + choice);
    }
    if (call->stage == CALL_PREPARING || call->stage == CALL_WRITING)
        worker_pool_cancel(server->workers, &call->task);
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
        bool has_replies = (call->stage == CALL_RUNNING || call->stage == CALL_SENDING) && !call->has_failed;
        call->route->dialect->write_problem_event(has_replies ? call->generation.replies : NULL,
                                                  has_replies ? call->marks[MARK_STREAMED] : 0, problem,
                                                  &event);
        http_stream_write(call->connection, &event);
        http_stream_end(call->connection);
    } else {
        route_respond_problem(call->connection, problem);
    }
    end(call);
}

static void on_client_gone(void *context) {
    Call *call = context;
    count(call, COUNT_ABORTED, call->route->kind == ROUTE_GENERATED && call->stage <= CALL_RUNNING);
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
static void stream(Call *call) {
    const Generation *generation = &call->generation;
    if (call->stage != CALL_RUNNING && call->stage != CALL_SENDING)
        return;
    uint64_t *streamed = &call->marks[MARK_STREAMED];
    while (*streamed < generation->event_count && !http_is_congested(call->connection)) {
        buffer_truncate(&call->answer, 0);
        generation_write_event(generation, call->route->dialect, (*streamed)++, &call->answer);
        http_stream_write(call->connection, &call->answer);
    }
    if (call->stage == CALL_SENDING && *streamed >= generation->event_count) {
        http_stream_end(call->connection);
        end(call);
    }
}

static void on_drained(void *context) {
    Call *call = context;
    Quarantine *quarantine = &call->server->quarantine;
    quarantine_attend(quarantine, call->id);
    stream(call);
    quarantine_attend(quarantine, 0);
}

static void write_whole(void *context) {
    Call *call = context;
    call->route->dialect->write_whole(call->generation.replies, &call->answer);
}

static void on_written(void *context) {
    Call *call = context;
    Server *server = call->server;
    server->calls.being_written--;
    leave_workers(call);
    call->stage = CALL_SENDING;
    if (call->is_over)
        call_free(call);
    else
        end_with_answer(call);
    calls_admit(server);
}

/* Every reply has ended, and the engine no longer has the call. */
static void conclude(Call *call) {
    const Generation *generation = &call->generation;
    const Request *request = &generation->request;
    for (size_t choice = 0; choice < generation->choice_count; choice++)
        count(call, generation->replies[choice].end == END_LENGTH ? COUNT_AT_LENGTH : COUNT_STOPPED, 1);
    if (!call->is_resumed)
        metrics_observe(&call->server->metrics, LATENCY_REQUEST, ev_now(call->server->loop) - call->arrived);

    call->stage = CALL_SENDING;
    size_t logprobs = request->logprobs ? generation->event_count * (1 + request->top_count) : 0;
    if (request->stream) {
        stream(call);
    } else if (logprobs > MAX_LOOP_LOGPROBS || generation->choice_count > 1) {
        call->server->calls.being_written++;
        give_to_workers(call, CALL_WRITING, write_whole, on_written);
    } else {
        write_whole(call);
        end_with_answer(call);
    }
}

/* ---- With the engine */

static size_t bucket_of(uint64_t job) {
    return job / MAX_CHOICES % JOB_BUCKETS;
}

static void measure(Call *call, const Reply *reply, const Event *event) {
    Metrics *metrics = &call->server->metrics;
    Run *run = &call->runs[reply->choice];
    double now = ev_now(call->server->loop);
    if (event->kind == EVENT_SCORE && event->finish == FINISH_NONE)
        return;
    count(call, COUNT_GENERATED_TOKENS, event->kind == EVENT_TOKEN);
    if (run->last_token_at > 0) {
        metrics_observe(metrics, LATENCY_BETWEEN_TOKENS, now - run->last_token_at);
    } else if (!call->is_resumed) {
        count(call, COUNT_PROMPT_TOKENS, reply->prompt->count);
        metrics_observe(metrics, LATENCY_FIRST_TOKEN, now - call->arrived);
    }
    run->last_token_at = now;
}

/* Every choice must advance, or a sound one would keep wiping out the strikes of one that causes faults. */
static void acquit(Call *call, Run *run) {
    call->suspects -= run->is_suspect;
    run->is_suspect = false;
    if (call->suspects == 0)
        call->marks[MARK_STRIKES] = 0;
}

static void deliver(Server *server, const Event *event) {
    size_t choice = event->id % MAX_CHOICES;
    Call *call = LIST_FIRST(&server->calls.by_job[bucket_of(event->id)]);
    while (call && call->id + choice != event->id)
        call = LIST_NEXT(call, job_link);
    if (!call || call->generation.replies[choice].end != END_NONE)
        return;
    if (event->finish == FINISH_NOT_FINITE) {
        problem_set(&call->problem, PROBLEM_NOT_FINITE, "",
                    "the model's output for this request is not finite");
        end_with_problem(call, &call->problem);
        return;
    }

    const Reply *reply = &call->generation.replies[choice];
    measure(call, reply, event);
    drill_reach_phase(server, PHASE_DECODE);
    acquit(call, &call->runs[choice]);
    http_note(call->connection, event, generation_note_size(event));
    generation_push(&call->generation, event);
    if (reply->end != END_NONE && event->finish == FINISH_NONE)
        engine_cancel(server->engine, event->id);
    if (call->generation.unfinished == 0) {
        LIST_REMOVE(call, job_link);
        conclude(call);
    } else if (reply->request->stream) {
        stream(call);
    }
}

void calls_deliver(Server *server, const Event *event) {
    quarantine_attend(&server->quarantine, event->id);
    deliver(server, event);
    quarantine_attend(&server->quarantine, 0);
}

static void submit(Call *call, size_t choice) {
    progress_tick(supervisor_loop_progress(call->server->supervisor));
    AUTO_TOKENS tokens = {0};
    Job job = generation_job(&call->generation, choice, &tokens);
    job.alone = call->runs[choice].is_suspect = call->marks[MARK_STRIKES] > 0;
    call->suspects += job.alone;
    engine_submit(call->server->engine, &job);
}

static void start_running(Call *call) {
    Server *server = call->server;
    call->stage = CALL_RUNNING;
    call->is_worker_suspect = false;
    call->runs = allocate(call->generation.choice_count, sizeof *call->runs);
    LIST_INSERT_HEAD(&server->calls.by_job[bucket_of(call->id)], call, job_link);
    for (size_t choice = 0; choice < call->generation.choice_count; choice++)
        if (call->generation.replies[choice].end == END_NONE)
            submit(call, choice);
    drill_reach_phase(server, PHASE_PREFILL);
    if (call->generation.request.stream)
        stream(call);
}

/* ---- The queue's bound */

static size_t queue_limit(const Server *server) {
    return (size_t)server->config->max_sequences + server->config->max_queue;
}

static bool queue_takes(Server *server, size_t more, Problem *problem) {
    if (server->calls.count + server->calls.further_choices + more <= queue_limit(server))
        return true;
    server->metrics.counters[COUNT_QUEUE_FULL]++;
    return reject(problem, PROBLEM_QUEUE_FULL, "", "the server has its limit of %zu requests; try again",
                  queue_limit(server));
}

/* A call arrives as one request; how many choices it has is known only once it is read. */
static bool queue_choices(Call *call) {
    Server *server = call->server;
    size_t choices = call->generation.choice_count;
    if (choices > 1 && !call->has_notes) {
        if (choices > queue_limit(server))
            return reject(&call->problem, PROBLEM_INVALID, "n",
                          "the request has %zu choices, but this server takes at most %zu at a time", choices,
                          queue_limit(server));
        if (!queue_takes(server, choices - 1, &call->problem))
            return false;
    }
    call->further_choices = choices - 1;
    server->calls.further_choices += call->further_choices;
    return true;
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

static uint64_t hash_prompts(const Request *request) {
    uint64_t hash = 0;
    for (size_t i = 0; i < request->prompt_count; i++)
        hash =
            XXH3_64bits_withSeed(request->prompts[i].ids, request->prompts[i].count * sizeof(int32_t), hash);
    return hash;
}

static void go_on_prepared(Call *call) {
    const Generation *generation = &call->generation;
    call->marks[MARK_WITH_WORKER] = false;
    if (!call->has_failed && call->route->kind == ROUTE_COMPUTED) {
        end_with_answer(call);
        return;
    }
    if (call->has_failed || is_refused(call, hash_prompts(&generation->request)) || !queue_choices(call)) {
        end_with_problem(call, &call->problem);
        return;
    }

    if (!call->has_notes)
        http_note(call->connection, call->notes.data, call->notes.length);
    buffer_free(&call->notes);
    if (generation->request.stream && !http_is_streaming(call->connection))
        http_stream_begin(call->connection);
    http_commit(call->connection);
    if (generation->unfinished == 0)
        conclude(call);
    else
        start_running(call);
}

static void on_prepared(void *context) {
    Call *call = context;
    Server *server = call->server;
    leave_workers(call);
    call->stage = CALL_SENDING;
    quarantine_attend(&server->quarantine, call->id);
    if (call->is_over)
        call_free(call);
    else
        go_on_prepared(call);
    quarantine_attend(&server->quarantine, 0);
    calls_admit(server);
}

/* One that crashes workers never gets as far as a prompt, so the quarantine knows it by its body. */
static bool is_body_refused(Call *call) {
    bool is_new = call->marks[MARK_STRIKES] == 0;
    bool may_be_repeat = is_new && !quarantine_is_empty(&call->server->quarantine, clock_seconds());
    return (call->is_worker_suspect || may_be_repeat) &&
           is_refused(call, XXH3_64bits(call->body.data, call->body.length));
}

static void admit(Call *call) {
    Calls *calls = &call->server->calls;
    if (is_body_refused(call)) {
        end_with_problem(call, &call->problem);
        return;
    }
    calls->waiting--;
    give_to_workers(call, CALL_PREPARING, prepare, on_prepared);
}

void calls_admit(Server *server) {
    Calls *calls = &server->calls;
    if (server->state != SERVER_READY && server->state != SERVER_DRAINING)
        return;
    for (Call *call = TAILQ_FIRST(&calls->all), *next; call && calls->waiting > 0; call = next) {
        next = TAILQ_NEXT(call, link);
        if (call->stage != CALL_WAITING)
            continue;
        if (calls->is_trying_suspect || (call->is_worker_suspect && calls->with_workers > 0))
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
    call->marks[MARK_JOB] -= call->marks[MARK_JOB] % MAX_CHOICES;
    call->id = call->marks[MARK_JOB];
    call->body = http_take_body(connection);
    call->arrived = ev_now(server->loop);
    http_observe(connection, (HttpObserver){.drained = on_drained, .gone = on_client_gone, .context = call});
    TAILQ_INSERT_TAIL(&server->calls.all, call, link);
    server->calls.count++;
    server->calls.waiting++;
    return call;
}

static bool has_room(Server *server, HttpConnection *connection, Problem *problem) {
    if (server->state == SERVER_DRAINING)
        return reject(problem, PROBLEM_UNAVAILABLE, "", "the server is shutting down");
    if (server->state == SERVER_FAULTED && !http_is_kept(connection))
        return reject(problem, PROBLEM_UNAVAILABLE, "", "the server has had a fault and is exiting");
    return queue_takes(server, 1, problem);
}

void call_begin(Server *server, const Route *route, HttpConnection *connection) {
    Problem problem;
    if (!has_room(server, connection, &problem)) {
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

    call->is_worker_suspect = call->marks[MARK_WITH_WORKER] && server->quarantine.ending == ENDING_CRASH;
    call->marks[MARK_WITH_WORKER] = false;
    call->marks[MARK_STRIKES] +=
        call->is_worker_suspect || quarantine_blames(&server->quarantine, call->id, MAX_CHOICES);
    http_commit(connection);
}
