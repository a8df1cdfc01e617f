/* A Reply as OpenAI's chat completion or completion, whole or as a stream with one chunk for each event. */
#include <inttypes.h>
#include <string.h>

#include "api/dialect.h"
#include "api/openai.h"
#include "api/wire.h"

/* ---- Tokens */

static bool is_utf8(const char *bytes, size_t length) {
    AUTO_BUFFER mended = {0};
    buffer_append_utf8(&mended, bytes, length);
    return mended.length == length && memcmp(mended.data, bytes, length) == 0;
}

/* Part of a character is spelled out, so that two such tokens never have one name. */
static void write_token(const Reply *reply, int32_t id, Buffer *json) {
    size_t length;
    const char *bytes = tokenizer_token_bytes(reply->model->tokenizer, id, &length);
    if (reply->request->tokens_as_ids) {
        buffer_printf(json, "\"token_id:%d\"", id);
    } else if (length == 0 || is_utf8(bytes, length)) {
        wire_text(json, bytes, length);
    } else {
        buffer_append_string(json, "\"bytes:");
        for (size_t i = 0; i < length; i++)
            buffer_printf(json, "\\\\x%02x", (uint8_t)bytes[i]);
        buffer_append_byte(json, '"');
    }
}

/* ---- A chat completion's choice */

/* Leaves the object open. */
static void write_chat_token(const Reply *reply, ScoredToken token, size_t silent_bytes, Buffer *json) {
    wire_separate(json);
    buffer_append_string(json, "{\"token\":");
    write_token(reply, token.id, json);
    buffer_append_string(json, ",\"logprob\":");
    wire_logprob(json, token.logprob);
    buffer_append_string(json, ",\"bytes\":[");
    size_t length;
    const char *bytes = tokenizer_token_bytes(reply->model->tokenizer, token.id, &length);
    for (size_t i = silent_bytes; i < length; i++) {
        wire_separate(json);
        wire_integer(json, (uint8_t)bytes[i]);
    }
    buffer_append_byte(json, ']');
}

static void write_chat_logprobs(const Reply *reply, ReplySpan span, Buffer *json) {
    buffer_append_string(json, "{\"content\":[");
    for (size_t index = span.first; index < span.end; index++) {
        write_chat_token(reply, reply->events[index].token, reply->events[index].silent_bytes, json);
        buffer_append_string(json, ",\"top_logprobs\":[");
        size_t count;
        const ScoredToken *top = reply_alternatives(reply, index, &count);
        for (size_t i = 0; i < count; i++) {
            write_chat_token(reply, top[i], 0, json);
            buffer_append_byte(json, '}');
        }
        buffer_append_string(json, "]}");
    }
    buffer_append_string(json, "],\"refusal\":null}");
}

static void write_chat_content(const Reply *reply, ReplySpan span, Buffer *json) {
    size_t length;
    const char *text = reply_text(reply, span, &length);
    buffer_append_string(json, reply->request->stream ? "\"delta\":{" : "\"message\":{\"refusal\":null,");
    buffer_append_string(json, span.first == 0 ? "\"role\":\"assistant\",\"content\":" : "\"content\":");
    wire_text(json, text, length);
    buffer_append_byte(json, '}');
}

/* ---- A completion's choice, whose log-probabilities are four lists with a cell for each token */

static void write_token_cell(const Reply *reply, size_t index, Buffer *json) {
    write_token(reply, reply->events[index].token.id, json);
}

static void write_offset_cell(const Reply *reply, size_t index, Buffer *json) {
    wire_integer(json, reply->events[index].offset);
}

static void write_logprob_cell(const Reply *reply, size_t index, Buffer *json) {
    wire_logprob(json, reply->events[index].token.logprob);
}

static void write_top_member(const Reply *reply, ScoredToken token, Buffer *json) {
    wire_separate(json);
    write_token(reply, token.id, json);
    buffer_append_byte(json, ':');
    wire_logprob(json, token.logprob);
}

/* The token itself is always among them. */
static void write_top_cell(const Reply *reply, size_t index, Buffer *json) {
    ScoredToken token = reply->events[index].token;
    bool has_token = false;
    size_t count;
    const ScoredToken *top = reply_alternatives(reply, index, &count);
    buffer_append_byte(json, '{');
    for (size_t i = 0; i < count; i++) {
        write_top_member(reply, top[i], json);
        has_token |= top[i].id == token.id;
    }
    if (!has_token)
        write_top_member(reply, token, json);
    buffer_append_byte(json, '}');
}

static void write_completion_logprobs(const Reply *reply, ReplySpan span, Buffer *json) {
    static const struct {
        const char *key;
        void (*write_cell)(const Reply *reply, size_t index, Buffer *json);
        bool needs_score;
    } lists[] = {
        {"tokens", write_token_cell, false},
        {"text_offset", write_offset_cell, false},
        {"token_logprobs", write_logprob_cell, true},
        {"top_logprobs", write_top_cell, true},
    };
    buffer_append_byte(json, '{');
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        wire_separate(json);
        buffer_printf(json, "\"%s\":[", lists[i].key);
        for (size_t index = span.first; index < span.end; index++) {
            ReplyEventKind kind = reply->events[index].kind;
            if (kind == REPLY_TEXT)
                continue;
            wire_separate(json);
            if (kind == REPLY_FIRST && lists[i].needs_score)
                buffer_append_string(json, "null");
            else
                lists[i].write_cell(reply, index, json);
        }
        buffer_append_byte(json, ']');
    }
    buffer_append_byte(json, '}');
}

static void write_completion_content(const Reply *reply, ReplySpan span, Buffer *json) {
    size_t length;
    const char *text = reply_text(reply, span, &length);
    buffer_append_string(json, "\"text\":");
    wire_text(json, text, length);
}

/* ---- The envelope that both share */

typedef struct Shape {
    const char *id_prefix;
    const char *whole_object;
    const char *chunk_object;
    void (*write_content)(const Reply *reply, ReplySpan span, Buffer *json);
    void (*write_logprobs)(const Reply *reply, ReplySpan span, Buffer *json);
} Shape;

static const Shape chat_shape = {"chatcmpl", "chat.completion", "chat.completion.chunk", write_chat_content,
                                 write_chat_logprobs};
static const Shape completion_shape = {"cmpl", "text_completion", "text_completion", write_completion_content,
                                       write_completion_logprobs};

static ReplyEnd end_of(const Reply *reply, ReplySpan span) {
    return span.end == reply->event_count ? reply->end : END_NONE;
}

static void write_choice(const Shape *shape, const Reply *reply, ReplySpan span, Buffer *json) {
    static const char *const finish_reasons[] = {[END_NONE] = "null",
                                                 [END_TOKEN] = "\"stop\"",
                                                 [END_STOP_STRING] = "\"stop\"",
                                                 [END_LENGTH] = "\"length\""};
    buffer_append_string(json, "{\"index\":0,");
    shape->write_content(reply, span, json);
    buffer_append_string(json, ",\"logprobs\":");
    if (reply->request->logprobs)
        shape->write_logprobs(reply, span, json);
    else
        buffer_append_string(json, "null");
    buffer_append_string(json, ",\"finish_reason\":");
    buffer_append_string(json, finish_reasons[end_of(reply, span)]);
    buffer_append_byte(json, '}');
}

static void open_envelope(const Shape *shape, const Reply *reply, Buffer *json) {
    buffer_printf(json, "{\"id\":\"%s-%016" PRIx64 "\",\"object\":\"%s\",\"created\":%" PRId64 ",\"model\":",
                  shape->id_prefix, reply->id,
                  reply->request->stream ? shape->chunk_object : shape->whole_object, reply->created);
    wire_string(json, reply->model->name);
    buffer_append_string(json, ",\"choices\":[");
}

static void close_with_usage(const Reply *reply, Buffer *json) {
    size_t prompt = reply->request->prompt.count, generated = reply->generated.count;
    buffer_printf(json, "],\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu}}",
                  prompt, generated, prompt + generated);
}

static void write_whole(const Shape *shape, const Reply *reply, Buffer *json) {
    open_envelope(shape, reply, json);
    write_choice(shape, reply, (ReplySpan){0, reply->event_count}, json);
    close_with_usage(reply, json);
}

static void write_event(const Shape *shape, const Reply *reply, size_t index, Buffer *stream) {
    const ReplySpan span = {index, index + 1};
    buffer_append_string(stream, "data: ");
    open_envelope(shape, reply, stream);
    write_choice(shape, reply, span, stream);
    buffer_append_string(stream, reply->request->include_usage ? "],\"usage\":null}\n\n" : "]}\n\n");
    if (end_of(reply, span) == END_NONE)
        return;

    if (reply->request->include_usage) {
        buffer_append_string(stream, "data: ");
        open_envelope(shape, reply, stream);
        close_with_usage(reply, stream);
        buffer_append_string(stream, "\n\n");
    }
    buffer_append_string(stream, "data: [DONE]\n\n");
}

static void write_problem_event(const Problem *problem, Buffer *stream) {
    buffer_append_string(stream, "data: ");
    problem_write(problem, stream);
    buffer_append_string(stream, "\n\n");
}

static void write_chat(const Reply *reply, Buffer *json) {
    write_whole(&chat_shape, reply, json);
}

static void write_chat_event(const Reply *reply, size_t index, Buffer *stream) {
    write_event(&chat_shape, reply, index, stream);
}

static void write_completion(const Reply *reply, Buffer *json) {
    write_whole(&completion_shape, reply, json);
}

static void write_completion_event(const Reply *reply, size_t index, Buffer *stream) {
    write_event(&completion_shape, reply, index, stream);
}

const Dialect openai_chat = {openai_read_chat, write_chat, write_chat_event, write_problem_event};
const Dialect openai_completions = {openai_read_completion, write_completion, write_completion_event,
                                    write_problem_event};
