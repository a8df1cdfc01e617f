/* A call from its arrival to the engine: the queue's bound, the order, and its turn with the workers. */
#include <stdlib.h>
#include <sys/random.h>

#include "api/call_parts.h"
#include "api/respond.h"

/* For how long one resumed call that is slow to prepare may hold up those that arrived after it. */
static const double ORDER_PATIENCE_S = 5;

size_t calls_count(const Calls *calls) {
    return calls->count;
}

size_t calls_before_engine(const Calls *calls) {
    return calls->waiting + calls->with_workers - calls->being_written + calls->held;
}

/* ---- Endings */

void call_free(Call *call) {
    buffer_free(&call->body);
    buffer_free(&call->notes);
    buffer_free(&call->answer);
    generation_free(&call->generation);
    free(call->runs);
    free(call);
}

void call_end(Call *call) {
    Calls *calls = call->calls;
    TAILQ_REMOVE(&calls->all, call, link);
    calls->count--;
    calls->further_choices -= call->further_choices;
    calls->waiting -= call->stage == CALL_WAITING;
    calls->held -= call->stage == CALL_HELD;
    call->is_over = true;
    ev_timer_stop(calls->options.loop, &call->silence);
    if (call->stage == CALL_RUNNING)
        call_leave_engine(call);
    if (call->stage == CALL_PREPARING || call->stage == CALL_WRITING)
        worker_pool_cancel(calls->options.workers, &call->task);
    else
        call_free(call);
}

static void on_client_gone(void *context) {
    Call *call = context;
    Calls *calls = call->calls;
    call_count(call, COUNT_ABORTED, call->handler->dialect && call->stage <= CALL_RUNNING);
    call_end(call);
    calls_admit(calls); /* a suspect may have been waiting for it */
}

void calls_fail(Calls *calls, bool kept_too, const char *reason) {
    Problem problem;
    problem_set(&problem, PROBLEM_UNAVAILABLE, "", "%s", reason);
    for (Call *call = TAILQ_FIRST(&calls->all), *next; call; call = next) {
        next = TAILQ_NEXT(call, link);
        progress_tick(calls->options.progress);
        if (kept_too || !http_is_kept(call->connection))
            call_end_with_problem(call, &problem);
    }
}

/* ---- The queue's bound */

static size_t queue_limit(const Calls *calls) {
    return (size_t)calls->options.config->max_sequences + calls->options.config->max_queue;
}

static bool queue_takes(Calls *calls, size_t more, Problem *problem) {
    if (calls->count + calls->further_choices + more <= queue_limit(calls))
        return true;
    calls->options.metrics->counters[COUNT_QUEUE_FULL]++;
    return reject(problem, PROBLEM_QUEUE_FULL, "", "the server has its limit of %zu requests; try again",
                  queue_limit(calls));
}

/* A call arrives as one request; how many choices it has is known only once it is read. */
static bool queue_choices(Call *call) {
    Calls *calls = call->calls;
    size_t choices = call->generation.choice_count;
    if (choices > 1 && !call->has_notes) {
        if (choices > queue_limit(calls))
            return reject(&call->problem, PROBLEM_INVALID, "n",
                          "the request has %zu choices, but this server takes at most %zu at a time", choices,
                          queue_limit(calls));
        if (!queue_takes(calls, choices - 1, &call->problem))
            return false;
    }
    call->further_choices = choices - 1;
    calls->further_choices += call->further_choices;
    return true;
}

/* ---- The order after a restart. Workers finish in any order, but the engine gets the calls that had run as
 * soon as each is prepared, and then the rest as they arrived. */

static void run_attended(Call *call) {
    Quarantine *quarantine = call->calls->options.quarantine;
    quarantine_attend(quarantine, call->runs[0].name);
    call_run(call);
    quarantine_attend(quarantine, 0);
}

static void release_held(Calls *calls, bool waits) {
    for (Call *call = TAILQ_FIRST(&calls->all), *next; call; call = next) {
        next = TAILQ_NEXT(call, link);
        if (waits && call->is_resumed && call->handler->dialect && call->stage <= CALL_PREPARING)
            return;
        if (call->stage == CALL_HELD) {
            calls->held--;
            call->stage = CALL_SENDING;
            run_attended(call);
            ev_timer_again(calls->options.loop, &calls->order);
        }
    }
    ev_timer_stop(calls->options.loop, &calls->order);
}

static void on_patience_over(struct ev_loop *loop, ev_timer *timer, int events) {
    (void)loop, (void)events;
    release_held(timer->data, false);
}

/* ---- With the workers */

void call_give_to_workers(Call *call, CallStage stage, Lane lane, void (*run)(void *),
                          void (*finish)(void *)) {
    Calls *calls = call->calls;
    calls->is_trying_suspect |= call->is_worker_suspect;
    calls->with_workers++;
    call->stage = stage;
    call->task = (Task){.run = run, .finish = finish, .context = call, .lane = lane};
    worker_pool_submit(calls->options.workers, &call->task);
}

void call_leave_workers(Call *call) {
    call->stage = CALL_SENDING;
    if (--call->calls->with_workers == 0)
        call->calls->is_trying_suspect = false;
}

static void go_on_prepared(Call *call) {
    Calls *calls = call->calls;
    if (!call->has_failed && call->handler->compute) {
        call_end_with_answer(call);
        return;
    }
    if (call->has_failed || !queue_choices(call)) {
        call_end_with_problem(call, &call->problem);
        return;
    }

    if (!call->has_notes)
        http_note(call->connection, call->notes.data, call->notes.length);
    buffer_free(&call->notes);
    if (call->generation.request.stream && !http_is_streaming(call->connection))
        http_stream_begin(call->connection);
    http_commit(call->connection);
    if (ev_is_active(&calls->order) && !call->marks[MARK_HAS_RUN]) {
        call->stage = CALL_HELD;
        calls->held++;
    } else {
        run_attended(call);
    }
}

/* What an earlier process had accepted is not new work. */
static bool budget_takes(Call *call) {
    http_budget_hold(call->connection, call->generation.bytes);
    return call->has_notes || http_budget_admits(call->connection, call->notes.length) ||
           reject(&call->problem, PROBLEM_UNAVAILABLE, "", HTTP_OVER_BUDGET);
}

/* Compiling is part of preparing, but queues apart: first for a short try, and then for a full one. */
static void queue_to_constrain(Call *call) {
    call->task.lane = call->task.lane == LANE_GRAMMAR ? LANE_SLOW_GRAMMAR : LANE_GRAMMAR;
    call->task.run = call_constrain;
    worker_pool_submit(call->calls->options.workers, &call->task);
}

static void on_prepared(void *context) {
    Call *call = context;
    Calls *calls = call->calls;
    Quarantine *quarantine = calls->options.quarantine;
    if (!call->is_over && !call->has_failed && !call->handler->compute) {
        call->has_failed = !budget_takes(call);
        if (!call->has_failed && call->generation.lacks_constraints) {
            queue_to_constrain(call);
            return;
        }
    }
    call_leave_workers(call);
    if (call->is_worker_suspect) {
        quarantine_acquit(quarantine, call->body_name);
        quarantine_acquit(quarantine, call->document_name);
        call->is_worker_suspect = quarantine_suspects_worker(quarantine, call->arrival);
    }
    quarantine_attend(quarantine, call->document_name);
    if (call->is_over)
        call_free(call);
    else
        go_on_prepared(call);
    quarantine_attend(quarantine, 0);
    if (ev_is_active(&calls->order))
        release_held(calls, true);
    calls_admit(calls);
}

/* A few kilobytes of an image can take as long to decode as megabytes of text take to read. */
static Lane lane_to_prepare(const Call *call) {
    Lane lane = lane_for_bytes(call->body.length + call->notes.length);
    bool may_have_images = lane < LANE_LARGE && call->calls->options.model->tower &&
                           memmem(buffer_string(&call->body), call->body.length, "base64", strlen("base64"));
    return may_have_images ? LANE_LARGE : lane;
}

void calls_admit(Calls *calls) {
    if (!calls->is_open || calls->is_closed)
        return;
    for (Call *call = TAILQ_FIRST(&calls->all); call && calls->waiting > 0; call = TAILQ_NEXT(call, link)) {
        /* The engine's suspects are tried first. A worker that ends each process would else convict them. */
        if (call->stage != CALL_WAITING || (call->is_worker_suspect && calls->resumed_suspects > 0))
            continue;
        if (calls->is_trying_suspect || (call->is_worker_suspect && calls->with_workers > 0))
            return;
        calls->waiting--;
        call_give_to_workers(call, CALL_PREPARING, lane_to_prepare(call), call_prepare, on_prepared);
    }
}

/* ---- Arriving */

static bool goes_before(const Call *call, const Call *other) {
    if (!call->is_resumed || call->marks[MARK_HAS_RUN] == other->marks[MARK_HAS_RUN])
        return call->arrival < other->arrival;
    return call->marks[MARK_HAS_RUN];
}

static void enqueue(Calls *calls, Call *call) {
    Call *before = TAILQ_LAST(&calls->all, CallList);
    while (before && goes_before(call, before))
        before = TAILQ_PREV(before, CallList, link);
    if (before)
        TAILQ_INSERT_AFTER(&calls->all, before, call, link);
    else
        TAILQ_INSERT_HEAD(&calls->all, call, link);
    calls->count++;
    calls->waiting++;
}

static Call *call_new(Calls *calls, const Handler *handler, HttpConnection *connection, bool is_resumed) {
    uint64_t *marks = http_marks(connection);
    while (marks[MARK_ID] == 0 && getrandom(&marks[MARK_ID], sizeof *marks, 0) < 0)
        continue;
    marks[MARK_ID] -= marks[MARK_ID] % MAX_CHOICES; /* each choice adds its index */
    if (marks[MARK_ARRIVAL] == 0)
        marks[MARK_ARRIVAL] = quarantine_next_arrival(calls->options.quarantine);
    marks[MARK_RESTARTS] += is_resumed;
    http_commit(connection);

    Call *call = allocate(1, sizeof *call);
    call->calls = calls;
    call->handler = handler;
    call->connection = connection;
    call->marks = marks;
    call->id = marks[MARK_ID];
    call->arrival = marks[MARK_ARRIVAL];
    call->is_resumed = is_resumed;
    call->body = http_take_body(connection);
    http_observe(connection,
                 (HttpObserver){.drained = call_on_drained, .gone = on_client_gone, .context = call});
    call_watch_silence(call);
    enqueue(calls, call);
    return call;
}

static bool has_room(Calls *calls, HttpConnection *connection, Problem *problem) {
    if (calls->is_closed && !http_is_kept(connection))
        return reject(problem, PROBLEM_UNAVAILABLE, "", "the server has had a fault and is exiting");
    if (calls->is_draining)
        return reject(problem, PROBLEM_UNAVAILABLE, "", "the server is shutting down");
    return queue_takes(calls, 1, problem);
}

void call_begin(Calls *calls, const Handler *handler, HttpConnection *connection) {
    Problem problem;
    if (!has_room(calls, connection, &problem)) {
        respond_problem(connection, &problem);
        return;
    }
    call_new(calls, handler, connection, false);
    calls_admit(calls);
}

void call_resume(Calls *calls, const Handler *handler, HttpConnection *connection, const Buffer *notes) {
    Call *call = call_new(calls, handler, connection, true);
    call->has_notes = notes->length > 0;
    buffer_append(&call->notes, notes->data, notes->length);
    call->is_worker_suspect = quarantine_suspects_worker(calls->options.quarantine, call->arrival);
    call_count(call, COUNT_RESUMED, 1);
}

/* ---- The whole */

Calls *calls_new(const CallsOptions *options) {
    Calls *calls = allocate(1, sizeof *calls);
    calls->options = *options;
    TAILQ_INIT(&calls->all);
    ev_timer_init(&calls->order, on_patience_over, 0, ORDER_PATIENCE_S);
    calls->order.data = calls;
    return calls;
}

void calls_open(Calls *calls) {
    calls->is_open = true;
    quarantine_begin(calls->options.quarantine, clock_seconds());
    ev_timer_again(calls->options.loop, &calls->order);
    calls_admit(calls);
}

void calls_drain(Calls *calls) {
    calls->is_draining = true;
}

void calls_close(Calls *calls) {
    calls->is_closed = true;
    ev_timer_stop(calls->options.loop, &calls->order);
}

void calls_free(Calls *calls) {
    if (!calls)
        return;
    buffer_free(&calls->note);
    free(calls);
}
