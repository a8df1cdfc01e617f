/* A call from the engine to its client: jobs, their events, and the stream or the whole answer. */
#include "api/call_parts.h"
#include "api/dialects/json_writer.h"
#include "api/respond.h"

/* Each is about a millisecond's writing. */
enum {
    MAX_LOOP_LOGPROBS = 1024,
    MAX_LOOP_TEXT_BYTES = 256 << 10,
};

/* Proxies and clients give up on a stream that is silent for long. A resumed one has been silent for a while.
 */
static const double KEEP_ALIVE_S = 10, FIRST_RESUMED_KEEP_ALIVE_S = 3;

static bool has_replies(const Call *call) {
    return (call->stage == CALL_HELD || call->stage == CALL_RUNNING || call->stage == CALL_SENDING) &&
           !call->has_failed;
}

/* ---- Endings */

void call_end_with_answer(Call *call) {
    if (!http_budget_admits_answer(call->connection, call->answer.length)) {
        problem_set(&call->problem, PROBLEM_UNAVAILABLE, "", HTTP_OVER_BUDGET);
        call_end_with_problem(call, &call->problem);
        return;
    }
    http_respond(call->connection, 200, JSON_HEADERS, &call->answer);
    call_end(call);
}

void call_end_with_problem(Call *call, const Problem *problem) {
    call_count(call, COUNT_FAILED, problem_status(problem) >= 500);
    call_count(call, COUNT_QUARANTINED, problem->kind == PROBLEM_POISON);
    if (http_is_streaming(call->connection)) {
        AUTO_BUFFER event = {0};
        call->handler->dialect->write_problem_event(has_replies(call) ? call->generation.replies : NULL,
                                                    has_replies(call) ? call->marks[MARK_STREAMED] : 0,
                                                    problem, &event);
        http_stream_write(call->connection, &event);
        http_set_error_code(call->connection, problem_code(problem));
        http_stream_end(call->connection);
    } else {
        respond_problem(call->connection, problem);
    }
    call_end(call);
}

/* ---- Answering */

/* A slow reader's backlog waits as the reply's events, which are far smaller than their wire bytes. */
static void stream(Call *call) {
    const Generation *generation = &call->generation;
    if (call->stage != CALL_RUNNING && call->stage != CALL_SENDING)
        return;
    uint64_t *streamed = &call->marks[MARK_STREAMED];
    while (*streamed < generation->event_count && !http_is_congested(call->connection)) {
        progress_tick(call->calls->options.progress);
        buffer_truncate(&call->answer, 0);
        generation_write_event(generation, call->handler->dialect, (*streamed)++, &call->answer);
        http_stream_write(call->connection, &call->answer);
        /* A token whose text the parser holds back has no bytes in some dialects. */
        if (call->answer.length > 0)
            ev_timer_again(call->calls->options.loop, &call->silence);
    }
    if (call->stage == CALL_SENDING && *streamed >= generation->event_count) {
        http_stream_end(call->connection);
        call_end(call);
    }
}

static void on_silence(struct ev_loop *loop, ev_timer *timer, int events) {
    (void)loop, (void)events;
    Call *call = timer->data;
    if (!http_is_streaming(call->connection) || http_is_congested(call->connection))
        return;
    Reply *unbegun = has_replies(call) && call->marks[MARK_STREAMED] == 0 ? call->generation.replies : NULL;
    AUTO_BUFFER keep_alive = {0};
    call->handler->dialect->write_keep_alive(unbegun, &keep_alive);
    http_stream_write(call->connection, &keep_alive);
    if (unbegun) {
        AUTO_BUFFER note = {0};
        notes_write_keep_alive(&note);
        http_note(call->connection, note.data, note.length);
        unbegun->keep_alives++;
    }
}

void call_watch_silence(Call *call) {
    ev_timer_init(&call->silence, on_silence, call->is_resumed ? FIRST_RESUMED_KEEP_ALIVE_S : KEEP_ALIVE_S,
                  KEEP_ALIVE_S);
    call->silence.data = call;
    ev_timer_start(call->calls->options.loop, &call->silence);
}

void call_on_drained(void *context) {
    Call *call = context;
    Quarantine *quarantine = call->calls->options.quarantine;
    if (call->stage != CALL_RUNNING && call->stage != CALL_SENDING)
        return;
    quarantine_attend(quarantine, call->runs[0].name);
    stream(call);
    quarantine_attend(quarantine, 0);
}

static void on_written(void *context) {
    Call *call = context;
    Calls *calls = call->calls;
    uint64_t name = call->runs[0].name;
    calls->being_written--;
    call_leave_workers(call);
    if (call->is_over) {
        call_free(call);
    } else {
        quarantine_attend(calls->options.quarantine, name);
        call_end_with_answer(call);
        quarantine_attend(calls->options.quarantine, 0);
        quarantine_acquit(calls->options.quarantine, name);
    }
    calls_admit(calls);
}

static bool is_quick_to_write(const Generation *generation) {
    const Request *request = &generation->request;
    size_t logprobs = request->logprobs ? generation->event_count * (1 + request->top_count) : 0;
    return generation->choice_count == 1 && logprobs <= MAX_LOOP_LOGPROBS && !request->prompt_logprobs &&
           generation->replies->text.length <= MAX_LOOP_TEXT_BYTES;
}

/* Every reply has ended, and the engine no longer has the call. */
static void conclude(Call *call) {
    const Generation *generation = &call->generation;
    call_measure_end(call);
    call->stage = CALL_SENDING;
    if (generation->request.stream) {
        stream(call);
    } else if (is_quick_to_write(generation)) {
        call->handler->dialect->write_whole(generation->replies, &call->answer);
        call_end_with_answer(call);
    } else {
        call->calls->being_written++;
        call_give_to_workers(call, CALL_WRITING, lane_for_bytes(generation->bytes), call_write_whole,
                             on_written);
    }
}

/* ---- With the engine */

static size_t bucket_of(uint64_t job) {
    return quarantine_request_of(job) % JOB_BUCKETS;
}

static void set_suspect(Call *call, Run *run, bool is_suspect) {
    if (call->is_resumed)
        call->calls->resumed_suspects += (size_t)is_suspect - run->is_suspect;
    run->is_suspect = is_suspect;
}

static void submit(Call *call, size_t choice) {
    const CallsOptions *options = &call->calls->options;
    Run *run = &call->runs[choice];
    progress_tick(options->progress);
    set_suspect(call, run, quarantine_suspects(options->quarantine, run->name, clock_seconds()));
    AUTO_TOKENS tokens = {0};
    Job job = generation_job(&call->generation, choice, &tokens);
    job.id = run->name;
    job.alone = run->is_suspect;
    if (job.constraint)
        job.constraint = quarantine_watch_constraint(options->quarantine, run->name, job.constraint);
    engine_submit(options->engine, &job);
}

void call_run(Call *call) {
    Calls *calls = call->calls;
    if (call->generation.unfinished == 0) {
        conclude(call);
        return;
    }
    call->stage = CALL_RUNNING;
    LIST_INSERT_HEAD(&calls->by_job[bucket_of(call->runs[0].name)], call, job_link);
    for (size_t choice = 0; choice < call->generation.choice_count; choice++)
        if (call->generation.replies[choice].end == END_NONE)
            submit(call, choice);
    calls->options.reach_phase(calls->options.context, PHASE_PREFILL);
    if (call->generation.request.stream)
        stream(call);
}

void call_leave_engine(Call *call) {
    LIST_REMOVE(call, job_link);
    for (size_t choice = 0; choice < call->generation.choice_count; choice++) {
        set_suspect(call, &call->runs[choice], false);
        if (call->generation.replies[choice].end == END_NONE)
            engine_cancel(call->calls->options.engine, call->runs[choice].name);
    }
}

static bool may_grow(Call *call) {
    http_budget_hold(call->connection, call->generation.bytes + call->answer.capacity);
    return http_budget_lets_grow(call->connection) ||
           reject(
               &call->problem, PROBLEM_UNAVAILABLE, "",
               "the answer has outgrown the server's memory for requests; lower max_tokens, n or logprobs");
}

static void deliver(Call *call, size_t choice, const Event *event) {
    Calls *calls = call->calls;
    Generation *generation = &call->generation;
    if (!generation_accepts(generation, choice, event, &call->problem) || !may_grow(call)) {
        call_end_with_problem(call, &call->problem);
        return;
    }

    const Reply *reply = &generation->replies[choice];
    call_measure_event(call, reply, event);
    calls->options.reach_phase(calls->options.context, PHASE_DECODE);
    buffer_truncate(&calls->note, 0);
    notes_write_event(&calls->note, choice, event);
    http_note(call->connection, calls->note.data, calls->note.length);
    call->marks[MARK_HAS_RUN] = true;
    generation_push(generation, choice, event);
    if (reply->end != END_NONE && event->finish == FINISH_NONE) {
        set_suspect(call, &call->runs[choice], false);
        engine_cancel(calls->options.engine, event->id);
    }
    if (generation->unfinished == 0) {
        call_leave_engine(call);
        conclude(call);
    } else if (reply->request->stream) {
        stream(call);
    }
}

void calls_deliver(Calls *calls, const Event *event) {
    Quarantine *quarantine = calls->options.quarantine;
    size_t choice = event->id % NAME_CHOICES;
    Call *call = LIST_FIRST(&calls->by_job[bucket_of(event->id)]);
    while (call && (choice >= call->generation.choice_count || call->runs[choice].name != event->id))
        call = LIST_NEXT(call, job_link);
    if (!call || call->generation.replies[choice].end != END_NONE)
        return;

    bool had_suspects = calls->resumed_suspects > 0;
    /* A first token is not enough: each process would draw one for a request whose decode steps fail. */
    Run *run = &call->runs[choice];
    bool is_acquitted =
        run->is_suspect && (++run->advances == SUSPECT_TOKENS || event->finish != FINISH_NONE);
    if (is_acquitted)
        set_suspect(call, run, false);
    quarantine_attend(quarantine, event->id);
    deliver(call, choice, event);
    quarantine_attend(quarantine, 0);
    /* Only now, since it may be the delivery that ends each process. */
    if (is_acquitted)
        quarantine_acquit(quarantine, event->id);
    if (had_suspects && calls->resumed_suspects == 0)
        calls_admit(calls);
}
