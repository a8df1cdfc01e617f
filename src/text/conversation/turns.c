/* Replaces the sequences of turns that a template refuses. Each pass leaves only shapes that later passes
 * know.
 */
#include "text/conversation/conversation.h"

/* What stands where the template needs a turn, or a text, that the conversation lacks. */
#define MISSING_QUESTION "Continue."
#define MISSING_RESULT "(no result)"
#define MISSING_TEXT "(nothing)"

static json_t *last_of(const json_t *messages) {
    return json_array_get(messages, json_array_size(messages) - 1);
}

static json_t *new_message(const char *role, const char *text) {
    return json_pack("{ss ss}", "role", role, "content", text);
}

static Span content_of(const json_t *message) {
    return span_of_json(json_member(message, "content"));
}

static void set_text(json_t *message, const char *key, const Buffer *text) {
    json_object_set_new(message, key, json_stringn_nocheck(buffer_string(text), text->length));
}

static void append_line(Buffer *text, Span line) {
    if (text->length > 0 && line.length > 0)
        buffer_append_byte(text, '\n');
    buffer_append_span(text, line);
}

/* ---- Joining */

/* Appends one message that has the text, the reasoning and the calls of those from `first` up to `end`. */
static void append_joined(const json_t *messages, size_t first, size_t end, json_t *output) {
    json_t *joined = json_array_get(messages, first);
    json_array_append(output, joined);
    if (end - first == 1)
        return;
    AUTO_BUFFER content = {0};
    AUTO_BUFFER reasoning = {0};
    json_auto_t *calls = json_array();
    for (size_t i = first; i < end; i++) {
        const json_t *message = json_array_get(messages, i);
        append_line(&content, content_of(message));
        append_line(&reasoning, span_of_json(json_member(message, "reasoning_content")));
        json_array_extend(calls, json_member(message, "tool_calls"));
    }
    set_text(joined, "content", &content);
    if (reasoning.length > 0)
        set_text(joined, "reasoning_content", &reasoning);
    if (json_array_size(calls) > 0)
        json_object_set(joined, "tool_calls", calls);
}

/* Joins each run of messages in this role. */
static void join_runs(json_t *messages, const char *role) {
    json_auto_t *output = json_array();
    for (size_t first = 0, end; first < json_array_size(messages); first = end) {
        end = first + 1;
        while (has_role(json_array_get(messages, first), role) &&
               has_role(json_array_get(messages, end), role))
            end++;
        append_joined(messages, first, end, output);
    }
    replace_messages(messages, output);
}

/* ---- Roles that become the user's */

static void show_system_as_user(json_t *messages, size_t first) {
    for (size_t i = first; i < json_array_size(messages); i++)
        if (has_role(json_array_get(messages, i), "system"))
            json_object_set_new(json_array_get(messages, i), "role", json_string("user"));
}

static void show_result_as_user(json_t *messages, size_t index) {
    AUTO_BUFFER text = {0};
    buffer_append_string(&text, "A tool returned:");
    append_line(&text, content_of(json_array_get(messages, index)));
    json_t *message = new_message("user", "");
    set_text(message, "content", &text);
    json_array_set_new(messages, index, message);
}

static void show_calls_as_text(json_t *message) {
    const json_t *calls = json_member(message, "tool_calls");
    AUTO_BUFFER text = {0};
    buffer_append_span(&text, content_of(message));
    for (size_t i = 0; i < json_array_size(calls); i++) {
        append_line(&text, span_of_string("Calling a tool: "));
        buffer_append_json(&text, json_member(json_array_get(calls, i), "function"));
    }
    set_text(message, "content", &text);
    json_object_del(message, "tool_calls");
}

static void mend_tool_turns(json_t *messages, const bool *refuses) {
    bool follows_call = false;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (has_role(message, "tool")) {
            if (refuses[REFUSES_TOOL_TURNS] || (refuses[REFUSES_STRAY_RESULT] && !follows_call))
                show_result_as_user(messages, i);
            continue;
        }
        follows_call = json_member(message, "tool_calls") != NULL;
        if (follows_call && refuses[REFUSES_TOOL_TURNS])
            show_calls_as_text(message);
    }
}

/* ---- Turns that are missing */

/* Qwen's templates take a user's message that is all in these tags for a tool's result. */
static bool is_question(const json_t *message) {
    return has_role(message, "user") &&
           !span_starts_with(span_without_blanks(content_of(message)), span_of_string("<tool_response>"));
}

static void add_first_question(json_t *messages, const bool *refuses) {
    bool has_question = false;
    for (size_t i = 0; i < json_array_size(messages); i++)
        has_question |= is_question(json_array_get(messages, i));
    size_t first = 0;
    while (has_role(json_array_get(messages, first), "system"))
        first++;
    const json_t *opening = json_array_get(messages, first);
    if ((refuses[REFUSES_NO_USER] && !has_question) ||
        (refuses[REFUSES_ASSISTANT_FIRST] && opening && !has_role(opening, "user")))
        json_array_insert_new(messages, first, new_message("user", MISSING_QUESTION));
}

static void append_missing_results(const json_t *calls, json_t *output) {
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *result = new_message("tool", MISSING_RESULT);
        json_object_set(result, "tool_call_id", json_member(json_array_get(calls, i), "id"));
        json_array_append_new(output, result);
    }
}

/* The user has broken into the assistant's work, before a call's result or right after it. */
static void end_interrupted_turns(json_t *messages, const bool *refuses) {
    json_auto_t *output = json_array();
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (has_role(message, "user") && refuses[REFUSES_UNANSWERED_CALL])
            append_missing_results(json_member(last_of(output), "tool_calls"), output);
        if (has_role(message, "user") && refuses[REFUSES_USER_AFTER_RESULT] &&
            has_role(last_of(output), "tool"))
            json_array_append_new(output, new_message("assistant", ""));
        json_array_append(output, message);
    }
    replace_messages(messages, output);
}

static void fill_empty_messages(json_t *messages) {
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (span_without_blanks(content_of(message)).length == 0 && !json_member(message, "tool_calls"))
            json_object_set_new(message, "content", json_string(MISSING_TEXT));
    }
}

/* ---- The passes in order */

static void mend_system_messages(json_t *messages, const bool *refuses) {
    if (!refuses[REFUSES_SYSTEM] && !refuses[REFUSES_LATER_SYSTEM])
        return;
    join_runs(messages, "system");
    show_system_as_user(messages, refuses[REFUSES_SYSTEM] ? 0 : 1);
}

void conversation_mend_turns(json_t *messages, const TemplateLimits *limits) {
    const bool *refuses = limits->refuses;
    mend_system_messages(messages, refuses);
    mend_tool_turns(messages, refuses);
    add_first_question(messages, refuses);
    if (refuses[REFUSES_USER_TWICE])
        join_runs(messages, "user");
    if (refuses[REFUSES_ASSISTANT_TWICE])
        join_runs(messages, "assistant");
    end_interrupted_turns(messages, refuses);
    if (refuses[REFUSES_EMPTY_MESSAGE])
        fill_empty_messages(messages);
}
