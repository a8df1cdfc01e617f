/* Keeps a number of streamed completions in flight on one thread, and times each event as it arrives. */
#include "cli/load.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "cli/transfer.h"

enum {
    MAX_PENDING_BYTES = 16 << 20
};

static const JsonLimits answer_limits = {.max_depth = 64, .max_nodes = 1000000};

static void samples_add(Samples *samples, double value) {
    samples->values = array_reserve(samples->values, &samples->capacity, samples->count + 1, sizeof value);
    samples->values[samples->count++] = value;
}

void load_result_free(LoadResult *result) {
    free(result->first_token.values);
    free(result->token_gap.values);
    free(result->stream_rate.values);
}

/* ---- One request. All zeroes is an idle one. */

typedef struct Stream {
    CURL *curl;
    struct curl_slist *headers;
    char problem[CURL_ERROR_SIZE];
    bool has_events; /* otherwise the whole body collects in `pending` */
    Buffer pending;  /* received and not yet parsed */
    Buffer failure;  /* what an event said went wrong */
    double started;
    Samples arrivals; /* the time of each event with tokens */
    double finished;  /* the time of the last event with a choice, which may have no text */
    json_t *usage;
} Stream;

static void stream_clear(Stream *stream) {
    curl_easy_cleanup(stream->curl);
    curl_slist_free_all(stream->headers);
    buffer_free(&stream->pending);
    buffer_free(&stream->failure);
    free(stream->arrivals.values);
    json_decref(stream->usage);
    *stream = (Stream){0};
}

static void on_event(Stream *stream, const char *data, size_t length, double now) {
    if (stream->failure.length > 0 || strncmp(data + strspn(data, " "), "[DONE]", 6) == 0)
        return;
    Error error;
    json_auto_t *event = json_parse(data, length, answer_limits, &error);
    if (!event || json_member(event, "error")) {
        buffer_append_string(&stream->failure,
                             event ? "the stream ended in an error" : "an event is not JSON");
        transfer_append_reason(&stream->failure, data, length);
        return;
    }
    if (json_member(event, "usage")) {
        json_decref(stream->usage);
        stream->usage = json_incref(json_member(event, "usage"));
    }
    const json_t *choice = json_array_get(json_member(event, "choices"), 0);
    if (!choice)
        return;
    /* A token may have no text, but an empty event that gives the reason is mostly just a full stop. */
    bool only_finishes =
        json_member(choice, "finish_reason") && json_string_length(json_member(choice, "text")) == 0;
    if (!only_finishes || stream->arrivals.count == 0)
        samples_add(&stream->arrivals, now);
    stream->finished = now;
}

static long status_of(const Stream *stream) {
    long status = 0;
    curl_easy_getinfo(stream->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t on_bytes(char *bytes, size_t size, size_t length, void *argument) {
    Stream *stream = argument;
    double now = clock_seconds();
    if (stream->pending.length + length > MAX_PENDING_BYTES)
        return 0;
    buffer_append(&stream->pending, bytes, length);
    if (!stream->has_events || status_of(stream) != 200)
        return size * length;

    char *line = stream->pending.data, *end = line + stream->pending.length;
    for (char *newline; (newline = memchr(line, '\n', end - line)); line = newline + 1)
        if (strncmp(line, "data:", 5) == 0)
            on_event(stream, line + 5, newline - line - 5, now);
    buffer_drop_front(&stream->pending, line - stream->pending.data);
    return size * length;
}

static void stream_open(Stream *stream, const LoadPlan *plan, const char *path) {
    AUTO_FREE char *url = string_format("%s%s", plan->url, path);
    stream->curl = transfer_new(url, plan->stall_seconds, stream->problem);
    /* The empty Expect spares a long prompt the round trip of "100 Continue". */
    stream->headers = curl_slist_append(curl_slist_append(NULL, "Content-Type: application/json"), "Expect:");
    if (*plan->authorization)
        stream->headers = curl_slist_append(stream->headers, plan->authorization);
    curl_easy_setopt(stream->curl, CURLOPT_HTTPHEADER, stream->headers);
    curl_easy_setopt(stream->curl, CURLOPT_WRITEFUNCTION, on_bytes);
    curl_easy_setopt(stream->curl, CURLOPT_WRITEDATA, stream);
    curl_easy_setopt(stream->curl, CURLOPT_PRIVATE, stream);
}

static bool check_answer(const Stream *stream, CURLcode code, Error *error) {
    if (stream->failure.length > 0)
        return fail(error, ERROR_UNAVAILABLE, "%s", stream->failure.data);
    if (code != CURLE_OK)
        return fail(error, ERROR_UNAVAILABLE, "%s",
                    *stream->problem ? stream->problem : curl_easy_strerror(code));
    if (status_of(stream) == 200)
        return true;
    AUTO_BUFFER reason = {0};
    transfer_append_reason(&reason, buffer_string(&stream->pending), stream->pending.length);
    return fail(error, ERROR_UNAVAILABLE, "HTTP %ld%s", status_of(stream), buffer_string(&reason));
}

char *load_find_model(const LoadPlan *plan, Error *error) {
    CLEANUP(stream_clear) Stream stream = {0};
    stream_open(&stream, plan, "/v1/models");
    if (check_answer(&stream, curl_easy_perform(stream.curl), error)) {
        json_auto_t *list =
            json_parse(buffer_string(&stream.pending), stream.pending.length, answer_limits, error);
        const char *model = json_member_string(json_array_get(json_member(list, "data"), 0), "id");
        if (model)
            return string_copy(model);
        error_set(error, ERROR_UNAVAILABLE, "it lists no model; give --model");
    }
    error_prefix(error, "%s/v1/models", plan->url);
    return NULL;
}

/* A prompt depends only on the seed and the request's number. No two are alike, so no cache helps. */
static json_t *random_prompt(const LoadPlan *plan, int number) {
    json_t *prompt = json_array();
    for (int position = 0; position < plan->input_tokens; position++) {
        const int counter[] = {plan->seed, number, position};
        json_array_append_new(
            prompt, json_integer((json_int_t)(XXH3_64bits(counter, sizeof counter) % plan->vocabulary)));
    }
    return prompt;
}

static void start_request(Stream *stream, const LoadPlan *plan, int number) {
    json_auto_t *fields = json_deep_copy(plan->fields);
    json_object_set_new(fields, "prompt", random_prompt(plan, number));
    json_object_set_new(fields, "seed", json_integer((json_int_t)plan->seed + number));
    AUTO_BUFFER body = {0};
    buffer_append_json(&body, fields);
    stream_open(stream, plan, "/v1/completions");
    curl_easy_setopt(stream->curl, CURLOPT_COPYPOSTFIELDS, body.data);
    stream->has_events = true;
    stream->started = clock_seconds();
}

static bool record(const Stream *stream, LoadResult *result, Error *error) {
    const Samples *arrivals = &stream->arrivals;
    int64_t tokens = json_integer_value(json_member(stream->usage, "completion_tokens"));
    if (arrivals->count == 0 || tokens <= 0)
        return fail(error, ERROR_UNAVAILABLE, "the stream ended without %s",
                    arrivals->count == 0 ? "a token" : "its usage");
    result->input_tokens += json_integer_value(json_member(stream->usage, "prompt_tokens"));
    result->output_tokens += tokens;
    samples_add(&result->first_token, arrivals->values[0] - stream->started);
    for (size_t i = 1; i < arrivals->count; i++)
        samples_add(&result->token_gap, arrivals->values[i] - arrivals->values[i - 1]);
    if (tokens > 1 && stream->finished > arrivals->values[0])
        samples_add(&result->stream_rate, (double)(tokens - 1) / (stream->finished - arrivals->values[0]));
    return true;
}

/* ---- All of them */

/* Returns how many requests ended. Their streams are idle again. */
static int collect_ended(CURLM *multi, LoadResult *result) {
    int ended = 0, queued;
    for (const CURLMsg *message; (message = curl_multi_info_read(multi, &queued)); ended++) {
        char *owner = NULL;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &owner);
        Stream *stream = (Stream *)owner;
        Error error;
        bool succeeded = check_answer(stream, message->data.result, &error) && record(stream, result, &error);
        if (!succeeded && result->failed++ == 0)
            result->first_failure = error;
        curl_multi_remove_handle(multi, stream->curl);
        stream_clear(stream);
    }
    return ended;
}

static CURLMcode drive(CURLM *multi, Stream *streams, const LoadPlan *plan, LoadResult *result) {
    CURLMcode code = CURLM_OK;
    for (int started = 0, ended = 0, running; code == CURLM_OK && ended < plan->requests;) {
        for (int i = 0; code == CURLM_OK && i < plan->streams && started < plan->requests; i++) {
            if (streams[i].curl)
                continue;
            start_request(&streams[i], plan, started++);
            code = curl_multi_add_handle(multi, streams[i].curl);
        }
        if (code == CURLM_OK)
            code = curl_multi_poll(multi, NULL, 0, 1000, NULL);
        if (code == CURLM_OK)
            code = curl_multi_perform(multi, &running);
        ended += collect_ended(multi, result);
    }
    return code;
}

bool load_run(const LoadPlan *plan, LoadResult *result, Error *error) {
    AUTO_FREE Stream *streams = allocate(plan->streams, sizeof *streams);
    CURLM *multi = curl_multi_init();
    double started = clock_seconds();
    CURLMcode code = drive(multi, streams, plan, result);
    result->seconds = clock_seconds() - started;
    for (int i = 0; i < plan->streams; i++)
        stream_clear(&streams[i]);
    curl_multi_cleanup(multi);
    return code == CURLM_OK ||
           fail(error, ERROR_UNAVAILABLE, "libcurl failed: %s", curl_multi_strerror(code));
}
