/* OpenAI's messages, and the variables for the template, into a Request. */
#include <string.h>

#include "api/dialects/content.h"
#include "api/dialects/openai.h"
#include "api/fields.h"

static const Unsupported unsupported_in_chat[] = {
    {"functions", "[[]]"},          {"function_call", "[\"none\", \"auto\"]"},
    {"modalities", "[[\"text\"]]"}, {"audio", "[]"},
    {"web_search_options", "[]"},   {"documents", "[[]]"},
    {"chat_template", "[]"},        {"echo", "[false]"},
};

static const Unsupported unsupported_in_message[] = {
    {"function_call", "[]"},
};

/* Templates expect a string. */
static bool flatten_content(json_t *message, Problem *problem) {
    const json_t *content = json_member(message, "content");
    if (json_is_object(content))
        return reject(problem, PROBLEM_INVALID, "content", "content must be a string or a list of parts");
    json_t *text =
        content ? content_text(content, json_member_string(message, "role"), problem) : json_string("");
    return json_object_set_new(message, "content", text) == 0;
}

/* Rewrites a message into the form that templates are written for. */
static bool read_message(json_t *message, Problem *problem) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    int role = -1;
    if (!field_choice(message, "role", roles, COUNT_OF(roles), &role, problem))
        return false;
    if (role < 0)
        return reject(problem, PROBLEM_INVALID, "role", "role is required");
    if (!openai_refuse_unsupported(message, unsupported_in_message, COUNT_OF(unsupported_in_message),
                                   problem))
        return false;
    if (strcmp(roles[role], "developer") == 0)
        json_object_set_new(message, "role", json_string("system"));
    if (strcmp(roles[role], "assistant") != 0 && !json_member(message, "content"))
        return reject(problem, PROBLEM_INVALID, "content", "content is required");

    /* Templates ask whether a key is there, not whether it is empty. */
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe (message, next, key, value)
        if (json_is_null(value))
            json_object_del(message, key);
    return flatten_content(message, problem);
}

static bool blame_message(size_t index, Problem *problem) {
    const Problem inner = *problem;
    AUTO_FREE char *parameter = string_format("messages[%zu].%s", index, inner.parameter);
    return reject(problem, inner.kind, parameter, "messages[%zu].%s", index, inner.message);
}

static bool read_each_message(const ServedModel *model, Request *request, Problem *problem) {
    json_t *messages = request->source;
    if (json_array_size(messages) == 0)
        return reject(problem, PROBLEM_INVALID, "messages",
                      "messages must be a list of at least one message");
    BlockPlace attached;
    if (!content_take_attachments(messages, "messages", request->continue_final_message, model,
                                  &request->images, &attached, problem))
        return blame_message(attached.message, problem);
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!read_message(json_array_get(messages, i), problem))
            return blame_message(i, problem);
    return true;
}

static bool read_template_variables(const json_t *document, Request *request, Problem *problem) {
    json_t *given = NULL;
    bool thinks = false;
    if (!field_object(document, "chat_template_kwargs", &given, problem) ||
        !field_boolean(document, "enable_thinking", &thinks, problem))
        return false;
    request->variables = given ? json_incref(given) : json_object();
    if (json_member(document, "enable_thinking") && !json_member(given, "enable_thinking"))
        json_object_set_new(request->variables, "enable_thinking", json_boolean(thinks));
    json_t *effort = json_member(document, "reasoning_effort");
    if (json_is_string(effort))
        json_object_set(request->variables, "reasoning_effort", effort);
    return true;
}

bool openai_read_messages(const json_t *document, const ServedModel *model, Request *request,
                          Problem *problem) {
    request->prompt_kind = PROMPT_MESSAGES;
    request->source = json_incref(json_member(document, "messages"));
    request_add_prompts(request, 1);
    return field_boolean(document, "continue_final_message", &request->continue_final_message, problem) &&
           read_each_message(model, request, problem) &&
           openai_refuse_unsupported(document, unsupported_in_chat, COUNT_OF(unsupported_in_chat), problem) &&
           read_template_variables(document, request, problem) &&
           openai_read_tools(document, request, problem) &&
           field_boolean(document, "add_generation_prompt", &request->add_generation_prompt, problem) &&
           field_boolean(document, "add_special_tokens", &request->add_special_tokens, problem);
}
