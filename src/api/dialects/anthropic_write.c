/* A Reply as Anthropic's message, whole or as a stream, and a Problem as Anthropic's error. */
#include <inttypes.h>

#include "api/dialects/anthropic.h"
#include "api/dialects/block.h"
#include "api/dialects/dialect.h"
#include "api/dialects/json_writer.h"

/* ---- The parts of a message */

/* A stream begins each block without its text or arguments. */
static void write_block(Block block, Buffer *json) {
    switch (block.kind) {
    case BLOCK_REASONING:
        buffer_append_string(json, "{\"type\":\"thinking\",\"signature\":\"\",\"thinking\":");
        json_write_text(json, block.text, block.length);
        break;
    case BLOCK_CONTENT:
        buffer_append_string(json, "{\"type\":\"text\",\"text\":");
        json_write_text(json, block.text, block.length);
        break;
    case BLOCK_CALL:
        buffer_printf(json, "{\"type\":\"tool_use\",\"id\":\"%s\",\"name\":", block.call->id);
        json_write_text(json, block.call->name.data, block.call->name.length);
        buffer_printf(json, ",\"input\":%s", block.length > 0 ? block.text : "{}");
        break;
    }
    buffer_append_byte(json, '}');
}

static void write_stop(const Reply *reply, Buffer *json) {
    static const char *const reasons[] = {[END_TOKEN] = "end_turn",
                                          [END_STOP_STRING] = "stop_sequence",
                                          [END_LENGTH] = "max_tokens",
                                          [END_CALLS] = "tool_use"};
    buffer_printf(json, "\"stop_reason\":\"%s\",\"stop_sequence\":", reasons[reply->end]);
    if (reply->end == END_STOP_STRING) {
        const Buffer *stop = &reply->request->stops[reply->stop];
        json_write_text(json, stop->data, stop->length);
    } else {
        buffer_append_string(json, "null");
    }
}

/* Here the input tokens are only those that were not cached. */
static void write_usage(const Reply *reply, size_t generated, Buffer *json) {
    buffer_printf(json,
                  ",\"usage\":{\"input_tokens\":%zu,\"cache_creation_input_tokens\":0,"
                  "\"cache_read_input_tokens\":%zu,\"output_tokens\":%zu",
                  reply->prompt->count - reply->cached_tokens, reply->cached_tokens, generated);
    if (reply->model->style.reasons && generated > 0)
        buffer_printf(json, ",\"output_tokens_details\":{\"thinking_tokens\":%zu}", reply->reasoning_tokens);
    buffer_append_byte(json, '}');
}

static void open_message(const Reply *reply, Buffer *json) {
    buffer_printf(
        json,
        "{\"id\":\"msg_%016" PRIx64 "\",\"type\":\"message\",\"role\":\"assistant\",\"model\":", reply->id);
    json_write_string(json, reply->model->name);
    buffer_append_string(json, ",\"content\":[");
}

/* A broken call has no object to be its input. Its text is in the content. */
static void write_whole(const Reply *reply, Buffer *json) {
    const Answer *answer = reply->answer;
    open_message(reply, json);
    for (size_t delta = 0; delta < answer->delta_count; delta++) {
        if (!block_ends_at(answer, delta))
            continue;
        Block block = block_whole(answer, delta);
        if (block.kind != BLOCK_CALL || block.call->state == CALL_COMPLETE) {
            json_write_separate(json);
            write_block(block, json);
        }
    }
    buffer_append_string(json, "],");
    write_stop(reply, json);
    write_usage(reply, reply->generated.count, json);
    buffer_append_byte(json, '}');
}

/* ---- Streams */

static void write_message_start(const Reply *reply, Buffer *stream) {
    json_write_open_event(stream, "message_start");
    buffer_append_string(stream, ",\"message\":");
    open_message(reply, stream);
    buffer_append_string(stream, "],\"stop_reason\":null,\"stop_sequence\":null");
    write_usage(reply, 0, stream);
    buffer_append_string(stream, "}}\n\n");
}

static void write_block_start(Block block, Buffer *stream) {
    json_write_open_event(stream, "content_block_start");
    buffer_printf(stream, ",\"index\":%u,\"content_block\":", block.index);
    block.length = 0;
    write_block(block, stream);
    buffer_append_string(stream, "}\n\n");
}

static void write_block_delta(Block piece, Buffer *stream) {
    static const char *const openings[] = {[BLOCK_REASONING] = "\"thinking_delta\",\"thinking\"",
                                           [BLOCK_CONTENT] = "\"text_delta\",\"text\"",
                                           [BLOCK_CALL] = "\"input_json_delta\",\"partial_json\""};
    json_write_open_event(stream, "content_block_delta");
    buffer_printf(stream, ",\"index\":%u,\"delta\":{\"type\":%s:", piece.index, openings[piece.kind]);
    json_write_text(stream, piece.text, piece.length);
    buffer_append_string(stream, "}}\n\n");
}

static void write_block_stop(uint32_t index, Buffer *stream) {
    json_write_open_event(stream, "content_block_stop");
    buffer_printf(stream, ",\"index\":%u}\n\n", index);
}

static void write_delta(const Answer *answer, size_t delta, Buffer *stream) {
    Block piece = block_piece(answer, delta);
    if (block_begins_at(answer, delta)) {
        if (block_text_is_open(answer, delta))
            write_block_stop(piece.index - 1, stream);
        write_block_start(piece, stream);
    }
    if (answer->deltas[delta].kind == DELTA_CALL_END)
        write_block_stop(piece.index, stream);
    else if (piece.length > 0)
        write_block_delta(piece, stream);
}

static void write_message_stop(const Reply *reply, Buffer *stream) {
    const Answer *answer = reply->answer;
    if (block_text_is_open(answer, answer->delta_count))
        write_block_stop(answer->deltas[answer->delta_count - 1].block, stream);
    json_write_open_event(stream, "message_delta");
    buffer_append_string(stream, ",\"delta\":{");
    write_stop(reply, stream);
    buffer_append_byte(stream, '}');
    write_usage(reply, reply->generated.count, stream);
    buffer_append_string(stream, "}\n\n");
    json_write_open_event(stream, "message_stop");
    buffer_append_string(stream, "}\n\n");
}

static void write_event(const Reply *reply, size_t index, Buffer *stream) {
    if (index == 0)
        write_message_start(reply, stream);
    for (size_t delta = index > 0 ? reply->events[index - 1].delta_end : 0;
         delta < reply->events[index].delta_end; delta++)
        write_delta(reply->answer, delta, stream);
}

/* ---- Errors */

static const char *error_type(int status) {
    static const struct {
        int status;
        const char *type;
    } types[] = {{401, "authentication_error"}, {404, "not_found_error"}, {413, "request_too_large"},
                 {429, "rate_limit_error"},     {500, "api_error"},       {503, "overloaded_error"}};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (types[i].status == status)
            return types[i].type;
    return "invalid_request_error";
}

void anthropic_write_problem(const Problem *problem, Buffer *json) {
    /* Clients look for these words to know that they should shorten their history. */
    AUTO_FREE char *message = string_format(
        "%s%s", problem->kind == PROBLEM_TOO_LONG ? "prompt is too long. " : "", problem->message);
    buffer_printf(json, "{\"type\":\"error\",\"error\":{\"type\":\"%s\",\"message\":",
                  error_type(problem_status(problem)));
    json_write_string(json, message);
    buffer_append_string(json, "}}");
}

static void write_problem_event(const Reply *reply, size_t sent, const Problem *problem, Buffer *stream) {
    (void)reply;
    (void)sent;
    buffer_append_string(stream, "event: error\ndata: ");
    anthropic_write_problem(problem, stream);
    buffer_append_string(stream, "\n\n");
}

static void write_keep_alive(const Reply *unbegun, Buffer *stream) {
    (void)unbegun;
    json_write_open_event(stream, "ping");
    buffer_append_string(stream, "}\n\n");
}

const Dialect anthropic_messages = {anthropic_read,      write_whole,        write_event,
                                    write_problem_event, write_message_stop, write_keep_alive};
