/* OpenAI's Responses into a Request. Nothing is stored, so each request brings its whole conversation. */
#include <string.h>

#include "api/dialects/json_writer.h"
#include "api/dialects/responses.h"
#include "api/dialects/translate.h"
#include "api/fields.h"

enum {
    MAX_METADATA_BYTES = 64 << 10
};

static bool refuse_unsupported(const json_t *document, Problem *problem) {
    static const char *const stateful[] = {"previous_response_id", "conversation", "prompt", "background"};
    for (size_t i = 0; i < COUNT_OF(stateful); i++) {
        const json_t *value = json_member(document, stateful[i]);
        if (value && !json_is_false(value))
            return reject(problem, PROBLEM_UNSUPPORTED, stateful[i],
                          "%s is not supported: this server stores nothing between requests", stateful[i]);
    }
    const char *truncation = json_member_string(document, "truncation");
    if (truncation && strcmp(truncation, "disabled") != 0)
        return reject(problem, PROBLEM_UNSUPPORTED, "truncation",
                      "truncation is not supported; leave it out");
    if (json_array_size(json_member(document, "context_management")) > 0)
        return reject(problem, PROBLEM_UNSUPPORTED, "context_management",
                      "context_management is not supported");

    bool wants_logprobs = json_number_value(json_member(document, "top_logprobs")) > 0;
    const json_t *included = json_member(document, "include");
    for (size_t i = 0; i < json_array_size(included); i++) {
        const char *name = json_string_value(json_array_get(included, i));
        wants_logprobs |= name && strcmp(name, "message.output_text.logprobs") == 0;
    }
    return !wants_logprobs ||
           reject(problem, PROBLEM_UNSUPPORTED, "top_logprobs",
                  "top_logprobs and logprobs are not supported here; use /v1/chat/completions");
}

/* ---- Input */

static bool add_message(json_t *messages, const json_t *item, Problem *problem) {
    static const char *const roles[] = {"system", "developer", "user", "assistant"};
    int role = -1;
    if (!field_choice(item, "role", roles, COUNT_OF(roles), &role, problem))
        return false;
    if (role < 0)
        return reject(problem, PROBLEM_INVALID, "", "role is required");
    const char *name = strcmp(roles[role], "developer") == 0 ? "system" : roles[role];
    return translate_add_text(messages, name, json_member(item, "content"), problem);
}

/* Another server's reasoning may have only a summary, or only what it encrypted. */
static bool add_reasoning(json_t *messages, const json_t *item, Problem *problem) {
    json_t *content = json_member(item, "content");
    if (json_array_size(content) == 0)
        content = json_member(item, "summary");
    return json_array_size(content) == 0 || translate_add_reasoning(messages, content, problem);
}

static bool add_call(json_t *messages, const json_t *item, const json_t *origins, Problem *problem) {
    json_auto_t *name = responses_offered_name(origins, item);
    json_auto_t *arguments = has_type(item, "custom_tool_call")
                                 ? json_pack("{sO}", CUSTOM_INPUT_KEY, json_member(item, "input"))
                                 : json_incref(json_member(item, "arguments"));
    return translate_add_call(messages, json_member(item, "call_id"), name, arguments, problem);
}

/* Such as the work of a hosted tool, or a summary that another server encrypted. */
static bool add_other_item(json_t *messages, const json_t *item, Problem *problem) {
    json_t *content = json_member(item, "content");
    json_auto_t *note = content_note(item);
    return (content && translate_add_text(messages, "user", content, problem)) ||
           translate_add_text(messages, "user", note, problem);
}

static bool add_item(json_t *messages, const json_t *item, const json_t *origins, Problem *problem) {
    if (!json_member_string(item, "type") || has_type(item, "message"))
        return add_message(messages, item, problem);
    if (has_type(item, "reasoning"))
        return add_reasoning(messages, item, problem);
    if (has_type(item, "function_call") || has_type(item, "custom_tool_call"))
        return add_call(messages, item, origins, problem);
    if (has_type(item, "function_call_output") || has_type(item, "custom_tool_call_output"))
        return translate_add_result(messages, json_member(item, "call_id"), json_member(item, "output"),
                                    problem);
    if (has_type(item, "item_reference") || has_type(item, "compaction_trigger"))
        return reject(problem, PROBLEM_UNSUPPORTED, "",
                      "an item of type \"%s\" is not supported: this server stores nothing between requests",
                      json_member_string(item, "type"));
    return responses_item_brings_tools(item) || add_other_item(messages, item, problem);
}

static bool translate_input(const json_t *document, json_t *messages, const json_t *origins,
                            const ServedModel *model, Images *images, Problem *problem) {
    json_t *instructions = json_member(document, "instructions"), *input = json_member(document, "input");
    if (instructions && !json_is_string(instructions))
        return reject(problem, PROBLEM_INVALID, "instructions", "instructions must be a string");
    if (json_string_length(instructions) > 0 &&
        !translate_add_text(messages, "system", instructions, problem))
        return false;
    if (json_is_string(input))
        return translate_add_text(messages, "user", input, problem);
    if (json_array_size(input) == 0)
        return reject(problem, PROBLEM_INVALID, "input",
                      "input must be a string or a list of at least one item");
    BlockPlace attached;
    if (!content_take_attachments(input, "input", false, model, images, &attached, problem))
        return translate_blame(problem, "input", attached.message);
    for (size_t i = 0; i < json_array_size(input); i++)
        if (!add_item(messages, json_array_get(input, i), origins, problem))
            return translate_blame(problem, "input", i);
    return true;
}

/* ---- Options */

static bool translate_output(const json_t *document, json_t *chat, Problem *problem) {
    json_t *reasoning = NULL, *text = NULL, *format = NULL;
    if (!field_object(document, "reasoning", &reasoning, problem) ||
        !field_object(document, "text", &text, problem) || !field_object(text, "format", &format, problem))
        return false;
    json_object_set(chat, "reasoning_effort", json_member(reasoning, "effort"));
    if (has_type(format, "json_schema"))
        json_object_set_new(chat, "response_format",
                            json_pack("{ss sO}", "type", "json_schema", "json_schema", format));
    else
        json_object_set(chat, "response_format", format);
    return true;
}

/* What a response repeats of its request. */
static json_t *repeated_members(const json_t *document) {
    json_t *members =
        json_loads("{\"instructions\": null, \"max_output_tokens\": null, \"metadata\": {},"
                   " \"parallel_tool_calls\": true, \"reasoning\": null, \"tool_choice\": \"auto\","
                   " \"text\": {\"format\": {\"type\": \"text\"}}, \"tools\": []}",
                   0, NULL);
    for (void *at = json_object_iter(members); at; at = json_object_iter_next(members, at))
        json_object_iter_set(members, at, json_member(document, json_object_iter_key(at)));

    /* These may be left out of a request's function, but not of a response's. */
    json_auto_t *required = json_pack("{sn sn}", "parameters", "strict");
    const json_t *tools = json_member(members, "tools");
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (has_type(json_array_get(tools, i), "function"))
            json_object_update_missing(json_array_get(tools, i), required);
    return members;
}

/* Done once, here: a stream has them three times, and is written on the loop. */
static bool write_repeated(const json_t *document, Buffer *json, Problem *problem) {
    json_auto_t *members = repeated_members(document);
    const char *key;
    json_t *value;
    json_object_foreach (members, key, value) {
        buffer_printf(json, ",\"%s\":", key);
        size_t start = json->length;
        json_write_value(json, value);
        if (strcmp(key, "metadata") == 0 && json->length - start > MAX_METADATA_BYTES)
            return reject(problem, PROBLEM_INVALID, key, "metadata must be at most %d bytes of JSON",
                          MAX_METADATA_BYTES);
    }
    return true;
}

bool responses_read(const json_t *document, const ServedModel *model, Request *request, Problem *problem) {
    static const Synonym synonyms[] = {{"max_output_tokens", "max_tokens"},
                                       {"parallel_tool_calls", "parallel_tool_calls"}};
    json_auto_t *chat = json_pack("{s[]}", "messages");
    json_auto_t *origins = json_object();
    if (!refuse_unsupported(document, problem) ||
        !responses_translate_tools(document, chat, origins, problem) ||
        !translate_input(document, json_member(chat, "messages"), origins, model, &request->images,
                         problem) ||
        !translate_output(document, chat, problem) ||
        !translate_read(document, chat, synonyms, COUNT_OF(synonyms), model, request, problem))
        return false;
    request->tool_origins = json_object_size(origins) > 0 ? json_incref(origins) : NULL;
    return write_repeated(document, &request->repeated, problem);
}
