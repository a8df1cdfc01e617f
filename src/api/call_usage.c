/* What is measured of a call: for the metrics as it goes, and for the request log when it ends. */
#include <math.h>

#include "api/call_parts.h"

static double since_arrival(const Call *call, double time) {
    return time - http_head(call->connection)->arrived;
}

/* MARK_WAITS has two halves, each 1 + a number of milliseconds. */
static uint64_t pack_wait(double seconds) {
    return 1 + (uint64_t)fmin(fmax(seconds * 1000, 0), UINT32_MAX - 1);
}

static double unpack_wait(uint32_t half) {
    return ((double)half - 1) / 1000;
}

static void measure_first_token(Call *call, const Reply *reply, const Event *event, double now) {
    Metrics *metrics = call->calls->options.metrics;
    double queue_s = since_arrival(call, event->admitted), first_token_s = since_arrival(call, now);
    if (call->marks[MARK_WAITS] == 0)
        call->marks[MARK_WAITS] = pack_wait(queue_s) << 32 | pack_wait(first_token_s);
    call->runs[reply->choice].first_token_at = now;
    if (call->is_resumed)
        return;
    call_count(call, COUNT_PROMPT_TOKENS, reply->prompt->count);
    metrics_observe(metrics, LATENCY_QUEUE, queue_s);
    metrics_observe(metrics, LATENCY_PREFILL, first_token_s - queue_s);
    metrics_observe(metrics, LATENCY_FIRST_TOKEN, first_token_s);
}

void call_measure_event(Call *call, const Reply *reply, const Event *event) {
    Run *run = &call->runs[reply->choice];
    double now = clock_seconds();
    run->drafted = event->drafted;
    run->accepted = event->accepted;
    if (event->kind == EVENT_SCORE && event->finish == FINISH_NONE)
        return;
    call_count(call, COUNT_GENERATED_TOKENS, event->kind == EVENT_TOKEN);
    if (run->last_token_at > 0)
        metrics_observe(call->calls->options.metrics, LATENCY_BETWEEN_TOKENS, now - run->last_token_at);
    else
        measure_first_token(call, reply, event, now);
    run->last_token_at = now;
}

void call_measure_end(Call *call) {
    Metrics *metrics = call->calls->options.metrics;
    for (size_t choice = 0; choice < call->generation.choice_count; choice++) {
        const Reply *reply = &call->generation.replies[choice];
        const Run *run = &call->runs[choice];
        call_count(call, reply->end == END_LENGTH ? COUNT_AT_LENGTH : COUNT_STOPPED, 1);
        metrics_observe(metrics, LENGTH_PROMPT, (double)reply->prompt->count);
        metrics_observe(metrics, LENGTH_GENERATED, (double)reply->generated.count);
        if (!call->is_resumed)
            metrics_observe(metrics, LATENCY_DECODE, run->last_token_at - run->first_token_at);
    }
    if (!call->is_resumed)
        metrics_observe(metrics, LATENCY_REQUEST, since_arrival(call, clock_seconds()));
}

/* Counts as the replies would, were the notes replayed. */
static void count_notes(Record notes, Usage *usage) {
    size_t prompt_lengths[MAX_CHOICES] = {0}, prompt_count = 0, choices_per_prompt = 1, choice;
    bool has_heard[MAX_CHOICES] = {0};
    NoteKind kind;
    Event event;
    for (Record note; notes_next(&notes, &kind, &note);) {
        if (kind == NOTE_PLAN) {
            usage->has_tokens = true;
            choices_per_prompt = notes_read_plan(note).choices_per_prompt ?: 1;
        } else if (kind == NOTE_PROMPT && prompt_count < MAX_CHOICES) {
            prompt_lengths[prompt_count] = notes_read_prompt_length(note);
            usage->prompt += prompt_lengths[prompt_count++];
        } else if (kind == NOTE_EVENT && notes_read_event(note, INT32_MAX, &choice, &event) &&
                   choice < MAX_CHOICES) {
            usage->output += event.kind == EVENT_TOKEN;
            if (!has_heard[choice] && choice % choices_per_prompt == 0)
                usage->cached += reply_cached_tokens(&event, prompt_lengths[choice / choices_per_prompt]);
            has_heard[choice] = true;
        }
    }
}

Usage call_usage_as_kept(const uint64_t *marks, const Buffer *notes) {
    Usage usage = {
        .queue_s = unpack_wait(marks[MARK_WAITS] >> 32),
        .first_token_s = unpack_wait((uint32_t)marks[MARK_WAITS]),
        .restarts = marks[MARK_RESTARTS],
    };
    count_notes((Record){notes->data, notes->length}, &usage);
    return usage;
}

Usage call_usage(const Call *call) {
    /* A worker only reads the notes of an earlier process, and one that writes the answer only the replies.
     */
    bool has_replies = call->handler->dialect && call->stage > CALL_PREPARING && !call->has_failed;
    if (!has_replies)
        return call_usage_as_kept(call->marks, call->has_notes ? &call->notes : &(Buffer){0});
    Usage usage = call_usage_as_kept(call->marks, &(Buffer){0});
    usage.has_tokens = true;
    for (size_t choice = 0; choice < call->generation.choice_count; choice++) {
        const Reply *reply = &call->generation.replies[choice];
        usage.output += reply->generated.count;
        usage.drafted += call->runs ? call->runs[choice].drafted : 0;
        usage.accepted += call->runs ? call->runs[choice].accepted : 0;
        if (choice == 0 || reply->prompt != reply[-1].prompt) {
            usage.prompt += reply->prompt->count;
            usage.cached += reply->cached_tokens;
        }
    }
    return usage;
}
