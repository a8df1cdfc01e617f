/* The pieces of a chat completion's request. */
#include "api/dialects/translate.h"

#include <string.h>

#include "api/dialects/openai.h"

/* ---- Messages */

static json_t *begin_message(json_t *messages, const char *role) {
    json_t *message = json_pack("{ss s[]}", "role", role, "content");
    json_array_append_new(messages, message);
    return message;
}

static json_t *continue_message(json_t *messages, const char *role) {
    json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    return member_is(last, "role", role) ? last : begin_message(messages, role);
}

static void append_to_member(json_t *object, const char *key, json_t *new_item) {
    if (!json_member(object, key))
        json_object_set_new(object, key, json_array());
    json_array_append_new(json_member(object, key), new_item);
}

bool translate_add_text(json_t *messages, const char *role, json_t *content, Problem *problem) {
    json_auto_t *text = content_text(content, role, problem);
    if (!text)
        return false;
    if (json_string_length(text) > 0 || strcmp(role, "system") != 0)
        append_to_member(continue_message(messages, role), "content", json_incref(text));
    return true;
}

bool translate_add_reasoning(json_t *messages, json_t *content, Problem *problem) {
    json_t *text = content_text(content, "assistant", problem);
    if (!text)
        return false;
    json_t *message = continue_message(messages, "assistant");
    if (json_member(message, "reasoning_content"))
        message = begin_message(messages, "assistant");
    json_object_set_new(message, "reasoning_content", text);
    return true;
}

bool translate_add_call(json_t *messages, json_t *id, json_t *name, json_t *arguments, Problem *problem) {
    if (!json_is_string(id) || !json_is_string(name) || !arguments)
        return reject(problem, PROBLEM_INVALID, "", "a tool call needs its id, its name and its arguments");
    append_to_member(continue_message(messages, "assistant"), "tool_calls",
                     json_pack("{sO ss s{sO sO}}", "id", id, "type", "function", "function", "name", name,
                               "arguments", arguments));
    return true;
}

bool translate_add_result(json_t *messages, json_t *id, json_t *content, Problem *problem) {
    if (!json_is_string(id))
        return reject(problem, PROBLEM_INVALID, "", "a tool's result needs the id of its call");
    json_object_set(begin_message(messages, "tool"), "tool_call_id", id);
    return !content || translate_add_text(messages, "tool", content, problem);
}

/* ---- The rest of the request */

json_t *translate_function(const json_t *tool, const char *schema_key) {
    json_t *strict = json_is_true(json_member(tool, "strict")) ? json_true() : NULL;
    return json_pack("{sO* sO* sO* sO*}", "name", json_member(tool, "name"), "description",
                     json_member(tool, "description"), "parameters", json_member(tool, schema_key), "strict",
                     strict);
}

void translate_add_tool(json_t *chat, const json_t *tool, const char *schema_key) {
    append_to_member(
        chat, "tools",
        json_pack("{ss so}", "type", "function", "function", translate_function(tool, schema_key)));
}

void translate_force_tool(json_t *chat, json_t *name) {
    json_object_set_new(chat, "tool_choice",
                        json_pack("{ss s{sO*}}", "type", "function", "function", "name", name));
}

static bool offers(const json_t *chat, const char *name) {
    const json_t *tools = json_member(chat, "tools");
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (member_is(json_member(json_array_get(tools, i), "function"), "name", name))
            return true;
    return false;
}

bool translate_check_hosted(const json_t *tools, const json_t *chat, Problem *problem) {
    const char *name = json_member_string(json_member(json_member(chat, "tool_choice"), "function"), "name");
    if (name ? offers(chat, name) : !member_is(chat, "tool_choice", "required") || json_member(chat, "tools"))
        return true;
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        if (!name || member_is(tool, "name", name))
            return reject(problem, PROBLEM_UNSUPPORTED, "tool_choice",
                          "tool_choice needs a tool of type \"%.64s\", which this server does not provide",
                          json_member_string(tool, "type") ?: "");
    }
    return true;
}

bool translate_blame(Problem *problem, const char *list, size_t index) {
    const Problem inner = *problem;
    AUTO_FREE char *parameter = string_format("%s[%zu]", list, index);
    return reject(problem, inner.kind, parameter, "%s: %s", parameter, inner.message);
}

static void rename_problem(Problem *problem, const Synonym *synonym) {
    const Problem given = *problem;
    size_t length = strlen(synonym->chat);
    if (strcmp(given.parameter, synonym->chat) == 0 && strncmp(given.message, synonym->chat, length) == 0)
        problem_set(problem, given.kind, synonym->own, "%s%s", synonym->own, given.message + length);
}

static void copy_missing(const json_t *document, json_t *chat, const char *const *keys, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!json_member(chat, keys[i]))
            json_object_set(chat, keys[i], json_member(document, keys[i]));
}

bool translate_read(const json_t *document, json_t *chat, const Synonym *synonyms, size_t synonym_count,
                    const ServedModel *model, Request *request, Problem *problem) {
    /* Every dialect has these names, or takes them as additions. */
    static const char *const common[] = {"model", "stream",     "temperature",
                                         "top_p", "top_k",      "min_p",
                                         "seed",  "ignore_eos", "chat_template_kwargs"};
    static const char *const later_additions[] = {"enable_thinking",
                                                  "cache_salt",
                                                  "priority",
                                                  "min_tokens",
                                                  "stop_token_ids",
                                                  "include_stop_str_in_output",
                                                  "structured_outputs",
                                                  "json_schema",
                                                  "regex",
                                                  "grammar",
                                                  "presence_penalty",
                                                  "frequency_penalty",
                                                  "repetition_penalty"};
    copy_missing(document, chat, common, COUNT_OF(common));
    if (!request->has_first_rules)
        copy_missing(document, chat, later_additions, COUNT_OF(later_additions));
    /* Agents ask for their vendor's longest answer, whatever the context is. */
    request->cuts_max_tokens = true;
    for (size_t i = 0; i < synonym_count; i++)
        json_object_set(chat, synonyms[i].chat, json_member(document, synonyms[i].own));
    if (openai_read_chat(chat, model, request, problem))
        return true;
    for (size_t i = 0; i < synonym_count; i++)
        rename_problem(problem, &synonyms[i]);
    return false;
}
