/* Anthropic's Messages into a Request, and the route that counts their tokens. */
#include <string.h>

#include "api/dialects/anthropic.h"
#include "api/dialects/translate.h"
#include "api/fields.h"

/* ---- Messages */

static bool add_block(json_t *messages, const char *role, json_t *block, Problem *problem) {
    if (has_type(block, "tool_use"))
        return translate_add_call(messages, json_member(block, "id"), json_member(block, "name"),
                                  json_member(block, "input"), problem);
    if (has_type(block, "tool_result"))
        return translate_add_result(messages, json_member(block, "tool_use_id"),
                                    json_member(block, "content"), problem);
    if (has_type(block, "thinking"))
        return translate_add_reasoning(messages, block, problem);
    /* Only the model that wrote redacted thinking can read it. */
    return has_type(block, "redacted_thinking") || translate_add_text(messages, role, block, problem);
}

static bool add_message(json_t *messages, const json_t *message, Problem *problem) {
    static const char *const roles[] = {"user", "assistant", "system"};
    int role = -1;
    if (!field_choice(message, "role", roles, COUNT_OF(roles), &role, problem))
        return false;
    if (role < 0)
        return reject(problem, PROBLEM_INVALID, "", "role is required");
    json_t *content = json_member(message, "content");
    if (json_array_size(content) == 0)
        return translate_add_text(messages, roles[role], content, problem);
    for (size_t i = 0; i < json_array_size(content); i++)
        if (!add_block(messages, roles[role], json_array_get(content, i), problem))
            return false;
    return true;
}

/* Claude Code joins a refused message with the user's next one, and so would send the block for ever. It
 * drops a block that an error names by such a path. */
static bool blame_block(BlockPlace place, Problem *problem) {
    const Problem inner = *problem;
    problem_set(problem, inner.kind, "", "%s (messages.%zu.content.%zu.%.40s)", inner.message, place.message,
                place.block, place.type);
    return translate_blame(problem, "messages", place.message);
}

static bool translate_messages(const json_t *document, json_t *chat, const ServedModel *model, Images *images,
                               Problem *problem) {
    json_t *messages = json_member(chat, "messages"), *system = json_member(document, "system");
    const json_t *given = json_member(document, "messages");
    size_t count = json_array_size(given);
    if (count == 0)
        return reject(problem, PROBLEM_INVALID, "messages",
                      "messages must be a list of at least one message");
    BlockPlace attached;
    if (!content_take_attachments(given, "messages", true, model, images, &attached, problem))
        return blame_block(attached, problem);
    if (system && !translate_add_text(messages, "system", system, problem))
        return translate_blame(problem, "system", 0);
    for (size_t i = 0; i < count; i++)
        if (!add_message(messages, json_array_get(given, i), problem))
            return translate_blame(problem, "messages", i);

    /* Such a message is the beginning of the answer, which a new turn would silently not continue. */
    if (strcmp(json_member_string(json_array_get(given, count - 1), "role"), "assistant") == 0)
        json_object_set_new(chat, "continue_final_message", json_true());
    return true;
}

/* ---- Options */

/* Without `thinking`, the template's own default holds. */
static bool translate_thinking(const json_t *document, json_t *chat, Problem *problem) {
    json_t *thinking = NULL;
    if (!field_object(document, "thinking", &thinking, problem))
        return false;
    if (thinking)
        json_object_set_new(chat, "enable_thinking", json_boolean(!has_type(thinking, "disabled")));
    return true;
}

static bool translate_output(const json_t *document, json_t *chat, Problem *problem) {
    json_t *config = NULL, *format = NULL;
    if (!field_object(document, "output_config", &config, problem) ||
        !field_object(document, "output_format", &format, problem) || /* its older place */
        !field_object(config, "format", &format, problem))
        return false;
    json_object_set(chat, "reasoning_effort", json_member(config, "effort"));
    if (!format)
        return true;
    if (!has_type(format, "json_schema") || !json_member(format, "schema"))
        return reject(problem, PROBLEM_INVALID, "output_config",
                      "output_config.format must have the type json_schema, and a schema");
    json_object_set_new(chat, "response_format",
                        json_pack("{ss sO}", "type", "json_schema", "json_schema", format));
    return true;
}

bool anthropic_read(const json_t *document, const ServedModel *model, Request *request, Problem *problem) {
    static const Synonym synonyms[] = {{"max_tokens", "max_tokens"}, {"stop_sequences", "stop"}};
    json_auto_t *chat = json_pack("{s[]}", "messages");
    return anthropic_translate_tools(document, chat, &request->unlisted_tools, problem) &&
           translate_messages(document, chat, model, &request->images, problem) &&
           translate_thinking(document, chat, problem) && translate_output(document, chat, problem) &&
           translate_read(document, chat, synonyms, COUNT_OF(synonyms), model, request, problem);
}

bool anthropic_count_tokens(const ServedModel *model, const json_t *document, Buffer *json,
                            Problem *problem) {
    AUTO_REQUEST request;
    request_init(&request, model, 0);
    if (!anthropic_read(document, model, &request, problem) ||
        !request_tokenize(&request, model, time(NULL), problem))
        return false;
    buffer_printf(json, "{\"input_tokens\":%zu}", request.prompts[0].count);
    return true;
}
