/* A Reply as OpenAI's Response, whole or as a stream of numbered events. */
#include <inttypes.h>
#include <string.h>

#include "api/dialects/block.h"
#include "api/dialects/dialect.h"
#include "api/dialects/json_writer.h"
#include "api/dialects/responses.h"

typedef struct Writer {
    const Reply *reply;
    Buffer *json;
    size_t number; /* of the stream's next event */
} Writer;

typedef struct ItemKind {
    const char *type;
    const char *id_prefix;
    const char *delta_event;
    const char *done_event;
    const char *event_extras;
    const char *text_key;
} ItemKind;

static const ItemKind kinds[] = {
    [BLOCK_REASONING] = {"reasoning", "rs", "response.reasoning_text.delta", "response.reasoning_text.done",
                         "", "text"},
    [BLOCK_CONTENT] = {"message", "msg", "response.output_text.delta", "response.output_text.done",
                       ",\"logprobs\":[]", "text"},
    [BLOCK_CALL] = {"function_call", "fc", "response.function_call_arguments.delta",
                    "response.function_call_arguments.done", "", "arguments"},
};
static const ItemKind custom_call = {"custom_tool_call",
                                     "ctc",
                                     "response.custom_tool_call_input.delta",
                                     "response.custom_tool_call_input.done",
                                     "",
                                     "input"};

/* ---- Output items: one for each block */

/* NULL but for a call of a custom tool, or of one in a namespace. */
static const json_t *origin_of(const Writer *writer, Block block) {
    return block.call
               ? json_object_get(writer->reply->request->tool_origins, buffer_string(&block.call->name))
               : NULL;
}

static const ItemKind *kind_of(const Writer *writer, Block block) {
    return json_is_true(json_member(origin_of(writer, block), "custom")) ? &custom_call : &kinds[block.kind];
}

/* As block_piece(), with a custom tool's input in place of the arguments. */
static Block item_piece(const Writer *writer, size_t delta) {
    Block piece = block_piece(writer->reply->answer, delta);
    if (kind_of(writer, piece) == &custom_call)
        piece.text = custom_inputs_text(&writer->reply->inputs, delta, delta, &piece.length);
    return piece;
}

/* As block_whole(). A broken call has no input: nothing in free text would show a client that it is only
 * half. */
static Block item_whole(const Writer *writer, size_t delta) {
    const Answer *answer = writer->reply->answer;
    Block block = block_whole(answer, delta);
    if (kind_of(writer, block) == &custom_call) {
        block.text = custom_inputs_text(&writer->reply->inputs, block_first_delta(answer, delta), delta,
                                        &block.length);
        block.length = block.call->state == CALL_COMPLETE ? block.length : 0;
    }
    return block;
}

static void write_item_id(const Writer *writer, Block block) {
    buffer_printf(writer->json, "\"%s_%016" PRIx64 "_%u\"", kind_of(writer, block)->id_prefix,
                  writer->reply->id, block.index);
}

static void write_part(Block block, Buffer *json) {
    buffer_append_string(json,
                         block.kind == BLOCK_REASONING
                             ? "{\"type\":\"reasoning_text\",\"text\":"
                             : "{\"type\":\"output_text\",\"annotations\":[],\"logprobs\":[],\"text\":");
    json_write_text(json, block.text, block.length);
    buffer_append_byte(json, '}');
}

static void write_call_members(const Writer *writer, Block block) {
    Buffer *json = writer->json;
    const json_t *origin = origin_of(writer, block);
    if (json_member(origin, "namespace")) {
        buffer_append_string(json, ",\"namespace\":");
        json_write_value(json, json_member(origin, "namespace"));
    }
    buffer_append_string(json, ",\"name\":");
    json_write_string(json, json_member_string(origin, "name") ?: buffer_string(&block.call->name));
    buffer_printf(json, ",\"%s\":", kind_of(writer, block)->text_key);
    json_write_text(json, block.text, block.length);
}

/* Text that is still empty has no part. */
static void write_item(const Writer *writer, Block block, const char *status) {
    Buffer *json = writer->json;
    buffer_append_string(json, "{\"id\":");
    write_item_id(writer, block);
    buffer_printf(json, ",\"status\":\"%s\",\"type\":\"%s\",", status, kind_of(writer, block)->type);
    if (block.kind == BLOCK_CALL) {
        buffer_printf(json, "\"call_id\":\"%s\"", block.call->id);
        write_call_members(writer, block);
    } else {
        buffer_append_string(json, block.kind == BLOCK_REASONING ? "\"summary\":[],\"content\":["
                                                                 : "\"role\":\"assistant\",\"content\":[");
        if (block.length > 0)
            write_part(block, json);
        buffer_append_byte(json, ']');
    }
    buffer_append_byte(json, '}');
}

/* `is_last`: the answer ended inside this block. */
static const char *final_status(const Writer *writer, Block block, bool is_last) {
    bool is_cut = block.kind == BLOCK_CALL ? block.call->state != CALL_COMPLETE
                                           : is_last && writer->reply->end == END_LENGTH;
    return is_cut ? "incomplete" : "completed";
}

/* ---- The response */

static void open_response(const Reply *reply, const char *status, Buffer *json) {
    const Sampling *sampling = &reply->request->sampling;
    buffer_printf(
        json,
        "{\"id\":\"resp_%016" PRIx64 "\",\"object\":\"response\",\"created_at\":%" PRId64
        ",\"status\":\"%s\",\"error\":null,\"store\":false,\"temperature\":%g,\"top_p\":%g,\"model\":",
        reply->id, reply->created, status, (double)sampling->temperature, (double)sampling->top_p);
    json_write_string(json, reply->model->name);
    buffer_append(json, reply->request->repeated.data, reply->request->repeated.length);
}

static void write_response(const Writer *writer) {
    const Reply *reply = writer->reply;
    Buffer *json = writer->json;
    bool is_cut = reply->end == END_LENGTH;
    open_response(reply, is_cut ? "incomplete" : "completed", json);
    buffer_printf(json, ",\"incomplete_details\":%s,\"output\":[",
                  is_cut ? "{\"reason\":\"max_output_tokens\"}" : "null");
    for (size_t delta = 0; delta < writer->reply->answer->delta_count; delta++) {
        if (block_ends_at(writer->reply->answer, delta)) {
            Block block = item_whole(writer, delta);
            json_write_separate(json);
            write_item(writer, block,
                       final_status(writer, block, delta + 1 == writer->reply->answer->delta_count));
        }
    }
    size_t prompt = reply->prompt->count, generated = reply->generated.count;
    buffer_printf(json,
                  "],\"usage\":{\"input_tokens\":%zu,\"output_tokens\":%zu,\"total_tokens\":%zu,"
                  "\"input_tokens_details\":{\"cached_tokens\":%zu,\"cache_write_tokens\":0},"
                  "\"output_tokens_details\":{\"reasoning_tokens\":%zu}}}",
                  prompt, generated, prompt + generated, reply->cached_tokens, reply->reasoning_tokens);
}

static void write_whole(const Reply *reply, Buffer *json) {
    write_response(&(Writer){.reply = reply, .json = json});
}

/* ---- Streams */

/* How many events the stream has had after so many deltas. There are two at its start, then one for each
 * early keep-alive, and one for each delta. Text has two more before it and three after it; a call has one
 * more at its end. */
static size_t count_events(const Reply *reply, size_t delta_count) {
    const Answer *answer = reply->answer;
    size_t opening = 2 + reply->keep_alives;
    if (delta_count == 0)
        return opening;
    const AnswerDelta *last = &answer->deltas[delta_count - 1];
    size_t earlier_calls = last->call, earlier_texts = last->block - last->call;
    size_t own = block_text_is_open(answer, delta_count) ? 2 : last->kind == DELTA_CALL_END;
    return opening + delta_count + 5 * earlier_texts + earlier_calls + own;
}

static void open_event(Writer *writer, const char *type) {
    json_write_open_event(writer->json, type);
    buffer_printf(writer->json, ",\"sequence_number\":%zu", writer->number++);
}

static void close_event(const Writer *writer) {
    buffer_append_string(writer->json, "}\n\n");
}

static void open_block_event(Writer *writer, const char *type, Block block) {
    open_event(writer, type);
    buffer_printf(writer->json, ",\"output_index\":%u%s,\"item_id\":", block.index,
                  block.kind == BLOCK_CALL ? "" : ",\"content_index\":0");
    write_item_id(writer, block);
}

static void write_item_event(Writer *writer, const char *type, Block block, const char *status) {
    open_event(writer, type);
    buffer_printf(writer->json, ",\"output_index\":%u,\"item\":", block.index);
    write_item(writer, block, status);
    close_event(writer);
}

static void write_part_event(Writer *writer, const char *type, Block block) {
    open_block_event(writer, type, block);
    buffer_append_string(writer->json, ",\"part\":");
    write_part(block, writer->json);
    close_event(writer);
}

static void write_text_event(Writer *writer, const char *type, const char *key, Block block) {
    open_block_event(writer, type, block);
    buffer_printf(writer->json, "%s,\"%s\":", kinds[block.kind].event_extras, key);
    json_write_text(writer->json, block.text, block.length);
    close_event(writer);
}

static void begin_block(Writer *writer, Block block) {
    block.length = 0;
    write_item_event(writer, "response.output_item.added", block, "in_progress");
    if (block.kind != BLOCK_CALL)
        write_part_event(writer, "response.content_part.added", block);
}

static void end_block(Writer *writer, Block block, bool is_last) {
    if (block.kind == BLOCK_CALL) {
        open_block_event(writer, kind_of(writer, block)->done_event, block);
        write_call_members(writer, block);
        close_event(writer);
    } else {
        write_text_event(writer, kinds[block.kind].done_event, "text", block);
        write_part_event(writer, "response.content_part.done", block);
    }
    write_item_event(writer, "response.output_item.done", block, final_status(writer, block, is_last));
}

static void write_delta(Writer *writer, size_t delta) {
    const Answer *answer = writer->reply->answer;
    Block piece = item_piece(writer, delta);
    if (block_begins_at(answer, delta)) {
        if (block_text_is_open(answer, delta))
            end_block(writer, block_whole(answer, delta - 1), false);
        begin_block(writer, piece);
    }
    if (answer->deltas[delta].kind == DELTA_CALL_END)
        end_block(writer, item_whole(writer, delta), false);
    else if (answer->deltas[delta].kind != DELTA_CALL_BEGIN)
        write_text_event(writer, kind_of(writer, piece)->delta_event, "delta", piece);
}

static void write_opening_event(Writer *writer, const char *type) {
    open_event(writer, type);
    buffer_append_string(writer->json, ",\"response\":");
    open_response(writer->reply, "in_progress", writer->json);
    buffer_append_string(writer->json, ",\"incomplete_details\":null,\"output\":[]}");
    close_event(writer);
}

static void open_stream_once(Writer *writer) {
    if (writer->reply->keep_alives > 0)
        return;
    write_opening_event(writer, "response.created");
    write_opening_event(writer, "response.in_progress");
}

/* Codex measures silence between events, so a comment would not carry it through a long queue or prompt. */
static void write_keep_alive(const Reply *unbegun, Buffer *stream) {
    if (!unbegun) {
        buffer_append_string(stream, KEEP_ALIVE_COMMENT);
        return;
    }
    Writer writer = {.reply = unbegun, .json = stream};
    open_stream_once(&writer);
    writer.number = count_events(unbegun, 0);
    write_opening_event(&writer, "response.in_progress");
}

static void write_event(const Reply *reply, size_t index, Buffer *stream) {
    Writer writer = {.reply = reply, .json = stream};
    if (index == 0)
        open_stream_once(&writer);
    size_t first = index > 0 ? reply->events[index - 1].delta_end : 0;
    writer.number = count_events(reply, first);
    for (size_t delta = first; delta < reply->events[index].delta_end; delta++)
        write_delta(&writer, delta);
}

static void write_ending(const Reply *reply, Buffer *stream) {
    const Answer *answer = reply->answer;
    Writer writer = {.reply = reply, .json = stream, .number = count_events(reply, answer->delta_count)};
    if (block_text_is_open(answer, answer->delta_count))
        end_block(&writer, block_whole(answer, answer->delta_count - 1), true);
    open_event(&writer, reply->end == END_LENGTH ? "response.incomplete" : "response.completed");
    buffer_append_string(stream, ",\"response\":");
    write_response(&writer);
    close_event(&writer);
}

/* The published event has its members at the top. The official client raises only for one with `error`. */
static void write_problem_event(const Reply *reply, size_t sent, const Problem *problem, Buffer *stream) {
    Writer writer = {.json = stream};
    if (sent > 0)
        writer.number = count_events(reply, reply->events[sent - 1].delta_end);
    else if (reply && reply->keep_alives > 0)
        writer.number = count_events(reply, 0);
    AUTO_BUFFER body = {0};
    problem_write(problem, &body);
    open_event(&writer, "error");
    buffer_printf(stream, ",\"code\":\"%s\",\"param\":null,\"message\":", problem_code(problem));
    json_write_string(stream, problem->message);
    buffer_printf(stream, ",%s\n\n", body.data + strlen("{"));
}

const Dialect openai_responses = {responses_read,      write_whole,  write_event,
                                  write_problem_event, write_ending, write_keep_alive};
