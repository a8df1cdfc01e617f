/* A Reply as OpenAI's chat completion or completion, whole or as a stream with one chunk for each event. */
#include <inttypes.h>
#include <string.h>

#include "api/dialects/dialect.h"
#include "api/dialects/json_writer.h"
#include "api/dialects/openai.h"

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
        json_write_text(json, bytes, length);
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
    json_write_separate(json);
    buffer_append_string(json, "{\"token\":");
    write_token(reply, token.id, json);
    buffer_append_string(json, ",\"logprob\":");
    json_write_logprob(json, token.logprob);
    buffer_append_string(json, ",\"bytes\":[");
    size_t length;
    const char *bytes = tokenizer_token_bytes(reply->model->tokenizer, token.id, &length);
    for (size_t i = silent_bytes; i < length; i++) {
        json_write_separate(json);
        json_write_integer(json, (uint8_t)bytes[i]);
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

static void write_text_member(const char *key, const Buffer *text, Buffer *json) {
    json_write_separate(json);
    buffer_printf(json, "\"%s\":", key);
    json_write_text(json, text->data, text->length);
}

/* Clients know it by one name or the other. */
static void write_reasoning(const Buffer *text, Buffer *json) {
    if (text->length == 0)
        return;
    write_text_member("reasoning_content", text, json);
    write_text_member("reasoning", text, json);
}

/* The members of a call's object. One that a stream has announced gets only more arguments. */
static void write_call(const AnswerCall *call, bool is_new, const Buffer *arguments, Buffer *json) {
    if (is_new)
        buffer_printf(json, "\"id\":\"%s\",\"type\":\"function\",", call->id);
    buffer_append_string(json, "\"function\":{");
    if (is_new)
        write_text_member("name", &call->name, json);
    write_text_member("arguments", arguments, json);
    buffer_append_byte(json, '}');
}

static void write_message(const Answer *answer, Buffer *json) {
    buffer_append_string(json, "\"message\":{\"refusal\":null,\"role\":\"assistant\"");
    if (answer->content.length == 0 && answer->complete_count > 0)
        buffer_append_string(json, ",\"content\":null");
    else
        write_text_member("content", &answer->content, json);
    write_reasoning(&answer->reasoning, json);
    if (answer->complete_count > 0) {
        buffer_append_string(json, ",\"tool_calls\":[");
        for (const AnswerCall *call = answer->calls; call < answer->calls + answer->call_count; call++) {
            if (call->state != CALL_COMPLETE)
                continue;
            json_write_separate(json);
            buffer_append_byte(json, '{');
            write_call(call, true, &call->arguments, json);
            buffer_append_byte(json, '}');
        }
        buffer_append_byte(json, ']');
    }
    buffer_append_byte(json, '}');
}

/* Joins the text of the deltas of one kind. */
static void gather(const Answer *answer, const AnswerDelta *deltas, size_t count, DeltaKind kind,
                   Buffer *text) {
    for (size_t i = 0; i < count; i++) {
        size_t length;
        const char *piece = deltas[i].kind == kind ? answer_delta_text(answer, &deltas[i], &length) : NULL;
        if (piece)
            buffer_append(text, piece, length);
    }
}

/* One item for each call: clients cannot merge two with the same index in a chunk. */
static void write_call_deltas(const Answer *answer, const AnswerDelta *deltas, size_t count, Buffer *items) {
    for (size_t first = 0, end; first < count; first = end) {
        const AnswerDelta *delta = &deltas[first];
        end = first + 1;
        if (delta->kind != DELTA_CALL_BEGIN && delta->kind != DELTA_ARGUMENTS)
            continue;
        while (end < count && deltas[end].kind == DELTA_ARGUMENTS)
            end++;
        AUTO_BUFFER arguments = {0};
        gather(answer, delta, end - first, DELTA_ARGUMENTS, &arguments);
        buffer_printf(items, "%s{\"index\":%" PRIu32 ",", items->length > 0 ? "," : "", delta->call);
        write_call(&answer->calls[delta->call], delta->kind == DELTA_CALL_BEGIN, &arguments, items);
        buffer_append_byte(items, '}');
    }
}

static void write_delta(const Reply *reply, ReplySpan span, Buffer *json) {
    size_t count;
    const AnswerDelta *deltas = reply_deltas(reply, span, &count);
    AUTO_BUFFER reasoning = {0};
    AUTO_BUFFER content = {0};
    AUTO_BUFFER calls = {0};
    gather(reply->answer, deltas, count, DELTA_REASONING, &reasoning);
    gather(reply->answer, deltas, count, DELTA_CONTENT, &content);
    write_call_deltas(reply->answer, deltas, count, &calls);

    buffer_append_string(json, span.first == 0 ? "\"delta\":{\"role\":\"assistant\"" : "\"delta\":{");
    write_reasoning(&reasoning, json);
    if (content.length > 0 || reasoning.length + calls.length == 0)
        write_text_member("content", &content, json);
    if (calls.length > 0) {
        json_write_separate(json);
        buffer_printf(json, "\"tool_calls\":[%s]", calls.data);
    }
    buffer_append_byte(json, '}');
}

static void write_chat_content(const Reply *reply, ReplySpan span, Buffer *json) {
    if (reply->request->stream)
        write_delta(reply, span, json);
    else
        write_message(reply->answer, json);
}

/* ---- A completion's choice, whose log-probabilities are four lists with a cell for each token */

static void write_token_cell(const Reply *reply, size_t index, Buffer *json) {
    write_token(reply, reply->events[index].token.id, json);
}

static void write_offset_cell(const Reply *reply, size_t index, Buffer *json) {
    json_write_integer(json, reply->events[index].offset);
}

static void write_logprob_cell(const Reply *reply, size_t index, Buffer *json) {
    json_write_logprob(json, reply->events[index].token.logprob);
}

static void write_top_member(const Reply *reply, ScoredToken token, Buffer *json) {
    json_write_separate(json);
    write_token(reply, token.id, json);
    buffer_append_byte(json, ':');
    json_write_logprob(json, token.logprob);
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
        json_write_separate(json);
        buffer_printf(json, "\"%s\":[", lists[i].key);
        for (size_t index = span.first; index < span.end; index++) {
            ReplyEventKind kind = reply->events[index].kind;
            if (kind == REPLY_TEXT)
                continue;
            json_write_separate(json);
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
    json_write_text(json, text, length);
}

/* ---- vLLM's prompt_logprobs: for each token but the first, an object from ids to entries */

/* The engine ranks only the alternatives, so a token outside them has no rank. */
static void write_prompt_entry(const Reply *reply, ScoredToken token, int rank, Buffer *json) {
    json_write_separate(json);
    buffer_printf(json, "\"%d\":{\"logprob\":", token.id);
    json_write_logprob(json, token.logprob);
    if (rank > 0)
        buffer_printf(json, ",\"rank\":%d,\"decoded_token\":", rank);
    else
        buffer_append_string(json, ",\"rank\":null,\"decoded_token\":");
    write_token(reply, token.id, json);
    buffer_append_byte(json, '}');
}

/* The prompt's own token comes first. */
static void write_prompt_logprobs(const Reply *reply, Buffer *json) {
    int alternatives = reply->request->prompt_top_count;
    buffer_append_string(json, ",\"prompt_logprobs\":[null");
    for (size_t position = 1; position < reply->prompt->count; position++) {
        const ScoredToken *row = reply->prompt_scores + position * (1 + alternatives);
        int own_rank = alternatives;
        while (own_rank > 0 && row[own_rank].id != row[0].id)
            own_rank--;
        buffer_append_string(json, ",{");
        write_prompt_entry(reply, row[0], own_rank, json);
        for (int rank = 1; rank <= alternatives; rank++)
            if (rank != own_rank && row[rank].id != NO_TOKEN)
                write_prompt_entry(reply, row[rank], rank, json);
        buffer_append_byte(json, '}');
    }
    buffer_append_byte(json, ']');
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

static const Shape *shape_of(const Reply *reply) {
    return reply->request->prompt_kind == PROMPT_MESSAGES ? &chat_shape : &completion_shape;
}

static ReplyEnd end_of(const Reply *reply, ReplySpan span) {
    return span.end == reply->event_count ? reply->end : END_NONE;
}

static void write_choice(const Reply *reply, ReplySpan span, Buffer *json) {
    static const char *const finish_reasons[] = {[END_NONE] = "null",
                                                 [END_TOKEN] = "\"stop\"",
                                                 [END_STOP_STRING] = "\"stop\"",
                                                 [END_LENGTH] = "\"length\"",
                                                 [END_CALLS] = "\"tool_calls\""};
    const Shape *shape = shape_of(reply);
    json_write_separate(json);
    buffer_printf(json, "{\"index\":%zu,", reply->choice);
    shape->write_content(reply, span, json);
    buffer_append_string(json, ",\"logprobs\":");
    if (reply->request->logprobs)
        shape->write_logprobs(reply, span, json);
    else
        buffer_append_string(json, "null");
    if (reply->prompt_scores && shape == &completion_shape)
        write_prompt_logprobs(reply, json);
    buffer_append_string(json, ",\"finish_reason\":");
    buffer_append_string(json, finish_reasons[end_of(reply, span)]);
    buffer_append_byte(json, '}');
}

static void open_envelope(const Reply *reply, Buffer *json) {
    const Shape *shape = shape_of(reply);
    buffer_printf(json, "{\"id\":\"%s-%016" PRIx64 "\",\"object\":\"%s\",\"created\":%" PRId64 ",\"model\":",
                  shape->id_prefix, reply->id,
                  reply->request->stream ? shape->chunk_object : shape->whole_object, reply->created);
    json_write_string(json, reply->model->name);
    buffer_append_string(json, ",\"choices\":[");
}

typedef struct Usage {
    size_t prompt;
    size_t cached;
    size_t generated;
    size_t reasoning;
} Usage;

/* A prompt counts once, however many choices it has. */
static Usage usage_of_all(const Reply *replies) {
    const Request *request = replies->request;
    Usage usage = {0};
    for (const Reply *reply = replies; reply < replies + request_choice_count(request); reply++) {
        bool is_first = reply->choice % request->choices_per_prompt == 0;
        usage.prompt += is_first ? reply->prompt->count : 0;
        usage.cached += is_first ? reply->cached_tokens : 0;
        usage.generated += reply->generated.count;
        usage.reasoning += reply->reasoning_tokens;
    }
    return usage;
}

static void close_with_usage(const Reply *reply, Usage usage, Buffer *json) {
    buffer_printf(json,
                  ",\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu,"
                  "\"prompt_tokens_details\":{\"cached_tokens\":%zu}",
                  usage.prompt, usage.generated, usage.prompt + usage.generated, usage.cached);
    if (shape_of(reply) == &chat_shape && reply->model->style.reasons)
        buffer_printf(json, ",\"completion_tokens_details\":{\"reasoning_tokens\":%zu}", usage.reasoning);
    buffer_append_string(json, "}}");
}

static void write_whole(const Reply *replies, Buffer *json) {
    open_envelope(replies, json);
    for (const Reply *reply = replies; reply < replies + request_choice_count(replies->request); reply++)
        write_choice(reply, (ReplySpan){0, reply->event_count}, json);
    buffer_append_byte(json, ']');
    if (replies->prompt_scores && shape_of(replies) == &chat_shape)
        write_prompt_logprobs(replies, json);
    close_with_usage(replies, usage_of_all(replies), json);
}

static void write_event(const Reply *reply, size_t index, Buffer *stream) {
    const Request *request = reply->request;
    const ReplyEvent *event = &reply->events[index];
    buffer_append_string(stream, "data: ");
    open_envelope(reply, stream);
    write_choice(reply, (ReplySpan){index, index + 1}, stream);
    buffer_append_byte(stream, ']');
    if (request->continuous_usage)
        close_with_usage(
            reply, (Usage){reply->prompt->count, reply->cached_tokens, event->generated, event->reasoning},
            stream);
    else
        buffer_append_string(stream, request->include_usage ? ",\"usage\":null}" : "}");
    buffer_append_string(stream, "\n\n");
}

static void write_ending(const Reply *replies, Buffer *stream) {
    if (replies->request->include_usage) {
        buffer_append_string(stream, "data: ");
        open_envelope(replies, stream);
        buffer_append_byte(stream, ']');
        close_with_usage(replies, usage_of_all(replies), stream);
        buffer_append_string(stream, "\n\n");
    }
    buffer_append_string(stream, "data: [DONE]\n\n");
}

static void write_problem_event(const Reply *replies, size_t sent, const Problem *problem, Buffer *stream) {
    (void)replies;
    (void)sent;
    buffer_append_string(stream, "data: ");
    problem_write(problem, stream);
    buffer_append_string(stream, "\n\n");
}

static void write_keep_alive(const Reply *unbegun, Buffer *stream) {
    (void)unbegun;
    buffer_append_string(stream, KEEP_ALIVE_COMMENT);
}

const Dialect openai_chat = {openai_read_chat,    write_whole,  write_event,
                             write_problem_event, write_ending, write_keep_alive};
const Dialect openai_completions = {openai_read_completion, write_whole,  write_event,
                                    write_problem_event,    write_ending, write_keep_alive};
