/* Tools and earlier calls, as clients send them, made fit for a chat template. */
#include <ctype.h>

#include "text/answer/harmony.h"
#include "text/conversation/conversation.h"

static const JsonLimits ARGUMENT_LIMITS = {.max_depth = 64, .max_nodes = 100000};

static bool is_short_id(Span id) {
    for (size_t i = 0; i < id.length; i++)
        if (!isalnum((unsigned char)id.data[i]))
            return false;
    return id.length == CALL_ID_LENGTH;
}

/* The new id depends on the old one alone, so a call and its result still agree, in every turn. */
static void shorten_id(json_t *object, const char *key) {
    Span id = span_of_json(json_member(object, key));
    if (is_short_id(id))
        return;
    char short_id[CALL_ID_LENGTH + 1];
    answer_write_call_id(id, 0, short_id);
    json_object_set_new(object, key, json_string(short_id));
}

/* A broken call comes back with arguments that are no object. To refuse it would end the conversation for
 * good, so the model is shown what it wrote. */
static json_t *arguments_as_object(json_t *arguments) {
    if (json_is_object(arguments))
        return json_incref(arguments);
    Span text = span_without_blanks(span_of_json(arguments));
    if (!arguments || (json_is_string(arguments) && (text.length == 0 || span_is(text, "null"))))
        return json_object();
    Error error;
    json_auto_t *parsed = json_parse(text.data, text.length, ARGUMENT_LIMITS, &error);
    return json_is_object(parsed) ? json_incref(parsed) : json_pack("{sO}", "invalid_arguments", arguments);
}

static bool prepare_call(json_t *call, const Format *format, Error *error) {
    const json_t *function = json_member(call, "function");
    json_t *name = json_member(function, "name");
    if (!json_is_string(name))
        return fail(error, ERROR_INVALID, "function.name must be a string");
    /* Some templates print the whole object, so its members and their order matter. */
    json_t *arguments = arguments_as_object(json_member(function, "arguments"));
    json_object_set_new(call, "function", json_pack("{sOso}", "name", name, "arguments", arguments));
    json_object_set_new(call, "type", json_string("function"));
    if (format->needs_short_ids)
        shorten_id(call, "id");
    return true;
}

/* Harmony's template raises an error at a header in a message, as a broken call leaves one. */
static void append_without_headers(Buffer *whole, const json_t *value) {
    Span text = span_of_json(value);
    if (whole->length > 0 && text.length > 0)
        buffer_append_string(whole, "\n\n");
    for (const char *end; (end = memmem(text.data, text.length, HARMONY_MESSAGE, strlen(HARMONY_MESSAGE)));) {
        buffer_append(whole, text.data, end - text.data);
        buffer_append_byte(whole, ' ');
        text = span_slice(text, end - text.data + strlen(HARMONY_MESSAGE), text.length);
    }
    buffer_append_span(whole, text);
}

/* That template takes reasoning as `thinking`. Beside a call it takes only one text, and shows it as
 * reasoning. */
static void prepare_for_harmony(json_t *message) {
    AUTO_BUFFER thinking = {0};
    AUTO_BUFFER content = {0};
    append_without_headers(&thinking,
                           json_member(message, "reasoning_content") ?: json_member(message, "thinking"));
    append_without_headers(json_member(message, "tool_calls") ? &thinking : &content,
                           json_member(message, "content"));
    json_object_set_new(message, "content", json_text(buffer_string(&content), content.length));
    json_object_del(message, "thinking");
    if (thinking.length > 0)
        json_object_set_new(message, "thinking", json_text(thinking.data, thinking.length));
}

static bool prepare_message(json_t *message, const Format *format, Error *error) {
    if (has_role(message, "tool") && format->needs_short_ids)
        shorten_id(message, "tool_call_id");
    if (has_role(message, "assistant")) {
        if (!json_member(message, "content"))
            json_object_set_new(message, "content", json_string(""));
        json_t *reasoning = json_member(message, "reasoning");
        if (json_is_string(reasoning) && !json_member(message, "reasoning_content"))
            json_object_set(message, "reasoning_content", reasoning);
    }

    const json_t *calls = json_member(message, "tool_calls");
    if (calls && !json_is_array(calls))
        return fail(error, ERROR_INVALID, "tool_calls must be a list");
    for (size_t i = 0; i < json_array_size(calls); i++)
        if (!prepare_call(json_array_get(calls, i), format, error))
            return fail_in(error, "tool_calls[%zu]", i);
    /* Templates ask whether the key is there, not whether it is empty. */
    if (json_array_size(calls) == 0)
        json_object_del(message, "tool_calls");
    return true;
}

/* Appends a message for each call of messages[at], each followed by its result. Returns where to go on. */
static size_t append_calls_in_turn(const json_t *messages, size_t at, json_t *output) {
    const json_t *calls = json_member(json_array_get(messages, at), "tool_calls");
    json_auto_t *unanswered = json_object(); /* from a call's id to its turn */
    json_auto_t *turns = json_array();       /* each a list of messages */
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *call = json_array_get(calls, i);
        json_t *message = i == 0 ? json_copy(json_array_get(messages, at))
                                 : json_pack("{ssss}", "role", "assistant", "content", "");
        json_object_set_new(message, "tool_calls", json_pack("[O]", call));
        json_array_append_new(turns, json_pack("[o]", message));
        json_object_set(unanswered, json_member_string(call, "id"), json_array_get(turns, i));
    }
    json_t *last_turn = json_array_get(turns, json_array_size(turns) - 1);
    while (has_role(json_array_get(messages, ++at), "tool")) {
        json_t *result = json_array_get(messages, at);
        json_t *turn = json_object_get(unanswered, json_member_string(result, "tool_call_id"));
        json_array_append(turn ? turn : last_turn, result);
    }
    for (size_t i = 0; i < json_array_size(turns); i++)
        json_array_extend(output, json_array_get(turns, i));
    return at;
}

static void separate_parallel_calls(json_t *messages) {
    json_auto_t *output = json_array();
    for (size_t at = 0; at < json_array_size(messages);) {
        if (json_array_size(json_member(json_array_get(messages, at), "tool_calls")) > 1)
            at = append_calls_in_turn(messages, at, output);
        else
            json_array_append(output, json_array_get(messages, at++));
    }
    replace_messages(messages, output);
}

/* The content and the reasoning become a message before the one with the calls. */
static void separate_content(json_t *messages) {
    json_auto_t *output = json_array();
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i), *calls = json_member(message, "tool_calls");
        json_array_append(output, message);
        if (!calls || span_without_blanks(span_of_json(json_member(message, "content"))).length == 0)
            continue;
        json_array_append_new(
            output, json_pack("{ss ss sO}", "role", "assistant", "content", "", "tool_calls", calls));
        json_object_del(message, "tool_calls");
    }
    replace_messages(messages, output);
}

bool conversation_normalize(json_t *messages, CallFormat format, const TemplateLimits *limits, Error *error) {
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!prepare_message(json_array_get(messages, i), answer_format(format), error))
            return fail_in(error, "messages[%zu]", i);
    conversation_mend_turns(messages, limits);
    for (size_t i = 0; format == CALLS_HARMONY && i < json_array_size(messages); i++)
        if (has_role(json_array_get(messages, i), "assistant"))
            prepare_for_harmony(json_array_get(messages, i));
    if (answer_format(format)->needs_content_apart)
        separate_content(messages);
    if (answer_format(format)->needs_one_call_a_message)
        separate_parallel_calls(messages);
    return true;
}

static void spell_defaults(const json_t *function) {
    const char *key;
    json_t *schema;
    json_object_foreach (json_member(json_member(function, "parameters"), "properties"), key, schema) {
        const json_t *value = json_object_get(schema, "default");
        if (!value || json_is_string(value) || !(json_member(schema, "enum") || json_member(schema, "oneOf")))
            continue;
        AUTO_BUFFER text = {0};
        buffer_append_json(&text, value);
        json_object_set_new(schema, "default", json_string(text.data));
    }
}

json_t *conversation_tools(json_t *tools, const TemplateLimits *limits) {
    if (!limits->refuses[REFUSES_BARE_TOOL] && !limits->refuses[REFUSES_TYPED_DEFAULT])
        return json_incref(tools);
    json_t *whole = json_deep_copy(tools);
    json_auto_t *needed =
        json_pack("{ss s{ss s{}}}", "description", "", "parameters", "type", "object", "properties");
    const char *key;
    json_t *value;
    for (size_t i = 0; i < json_array_size(whole); i++) {
        json_t *function = json_member(json_array_get(whole, i), "function");
        json_object_foreach (needed, key, value)
            if (limits->refuses[REFUSES_BARE_TOOL] && !json_member(function, key))
                json_object_set(function, key, value);
        if (limits->refuses[REFUSES_TYPED_DEFAULT])
            spell_defaults(function);
    }
    return whole;
}
