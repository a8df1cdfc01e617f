/* A connection's state and a request's head as the next process reads them. Add fields only at the end. */
#include "http/connection.h"

void http_state_write(const HttpState *state, Buffer *bytes) {
    size_t start = record_begin(bytes);
    record_put(bytes, state->received, 8);
    record_put(bytes, state->unconsumed, 8);
    record_put(bytes, state->output_start, 8);
    record_put(bytes, state->output_sent, 8);
    record_put(bytes, state->phase, 1);
    record_put(bytes, state->writing, 1);
    record_put(bytes, state->closing, 1);
    record_put(bytes, HTTP_MARK_COUNT, 1);
    for (int i = 0; i < HTTP_MARK_COUNT; i++)
        record_put(bytes, state->marks[i], 8);
    record_end(bytes, start);
}

bool http_state_read(Record bytes, HttpState *state) {
    Record record;
    if (!record_next(&bytes, &record))
        return false;
    *state = (HttpState){0};
    state->received = record_take(&record, 8);
    state->unconsumed = record_take(&record, 8);
    state->output_start = record_take(&record, 8);
    state->output_sent = record_take(&record, 8);
    state->phase = (uint32_t)record_take(&record, 1);
    state->writing = record_take(&record, 1);
    state->closing = record_take(&record, 1);
    uint64_t mark_count = record_take(&record, 1);
    for (size_t i = 0; i < mark_count; i++) {
        uint64_t mark = record_take(&record, 8);
        if (i < HTTP_MARK_COUNT)
            state->marks[i] = mark;
    }
    return true;
}

void http_head_write(const HttpHead *head, Buffer *bytes) {
    size_t start = record_begin(bytes);
    record_put_text(bytes, head->method);
    record_put_text(bytes, head->path);
    record_put_text(bytes, head->origin);
    record_put(bytes, head->content_length, 8);
    record_put(bytes, head->chunked, 1);
    record_put(bytes, head->expects_continue, 1);
    record_put(bytes, head->keep_alive, 1);
    record_put(bytes, head->is_http_1_0, 1);
    record_put_text(bytes, head->id);
    record_put_text(bytes, head->key_name);
    record_put(bytes, (uint64_t)(head->arrived * 1e6), 8);
    record_end(bytes, start);
}

bool http_head_read(Record *track, HttpHead *head) {
    Record record;
    if (!record_next(track, &record))
        return false;
    record_take_text(&record, head->method, sizeof head->method);
    record_take_text(&record, head->path, sizeof head->path);
    record_take_text(&record, head->origin, sizeof head->origin);
    head->content_length = record_take(&record, 8);
    head->chunked = record_take(&record, 1);
    head->expects_continue = record_take(&record, 1);
    head->keep_alive = record_take(&record, 1);
    head->is_http_1_0 = record_take(&record, 1);
    record_take_text(&record, head->id, sizeof head->id);
    record_take_text(&record, head->key_name, sizeof head->key_name);
    head->arrived = (double)record_take(&record, 8) / 1e6;
    return true;
}
