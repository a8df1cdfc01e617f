/* The pieces of a chat completion's request. */
#include "api/dialects/translate.h"

#include <string.h>

#include "api/dialects/openai.h"

static bool member_is(const json_t *object, const char *key, const char *text) {
    const char *given = json_member_string(object, key);
    return given && strcmp(given, text) == 0;
}

bool translate_is_type(const json_t *object, const char *type) {
    return member_is(object, "type", type);
}

/* ---- Text */

static json_t *text_of_block(json_t *block) {
    static const struct {
        const char *type;
        const char *key;
    } kinds[] = {
        {"text", "text"},         {"input_text", "text"},     {"output_text", "text"},
        {"refusal", "refusal"},   {"reasoning_text", "text"}, {"summary_text", "text"},
        {"thinking", "thinking"},
    };
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (translate_is_type(block, kinds[i].type))
            return json_object_get(block, kinds[i].key) ?: json_null();
    return json_member_string(block, "type") ? NULL : block;
}

static bool append_block(json_t *block, Buffer *text, Problem *problem) {
    const json_t *words = text_of_block(block);
    if (block && !words)
        return reject(problem, PROBLEM_UNSUPPORTED, "",
                      "content of type \"%.40s\" is not supported; tpd serves only text",
                      json_member_string(block, "type"));
    if (!json_is_string(words))
        return reject(problem, PROBLEM_INVALID, "",
                      "content must be a string, or blocks with a type and text");
    if (text->length > 0)
        buffer_append_byte(text, '\n');
    buffer_append(text, json_string_value(words), json_string_length(words));
    return true;
}

/* A new string, or NULL. Blocks are joined with line breaks, as a chat completion's parts are. */
static json_t *join_text(json_t *content, Problem *problem) {
    AUTO_BUFFER text = {0};
    if (!json_is_array(content) && !append_block(content, &text, problem))
        return NULL;
    for (size_t i = 0; i < json_array_size(content); i++)
        if (!append_block(json_array_get(content, i), &text, problem))
            return NULL;
    return json_stringn_nocheck(buffer_string(&text), text.length);
}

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
    json_t *text = join_text(content, problem);
    if (text)
        append_to_member(continue_message(messages, role), "content",
                         json_pack("{ss so}", "type", "text", "text", text));
    return text != NULL;
}

bool translate_add_reasoning(json_t *messages, json_t *content, Problem *problem) {
    json_t *text = join_text(content, problem);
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

void translate_add_tool(json_t *chat, const json_t *tool, const char *schema_key) {
    append_to_member(chat, "tools",
                     json_pack("{ss s{sO* sO* sO*}}", "type", "function", "function", "name",
                               json_member(tool, "name"), "description", json_member(tool, "description"),
                               "parameters", json_member(tool, schema_key)));
}

void translate_force_tool(json_t *chat, json_t *name) {
    json_object_set_new(chat, "tool_choice",
                        json_pack("{ss s{sO*}}", "type", "function", "function", "name", name));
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

bool translate_read(const json_t *document, json_t *chat, const Synonym *synonyms, size_t synonym_count,
                    const ServedModel *model, Request *request, Problem *problem) {
    /* Every dialect has these names, or takes them as additions. */
    static const char *const common[] = {"model", "stream",     "temperature",
                                         "top_p", "top_k",      "min_p",
                                         "seed",  "ignore_eos", "chat_template_kwargs"};
    for (size_t i = 0; i < COUNT_OF(common); i++)
        if (!json_member(chat, common[i]))
            json_object_set(chat, common[i], json_member(document, common[i]));
    for (size_t i = 0; i < synonym_count; i++)
        json_object_set(chat, synonyms[i].chat, json_member(document, synonyms[i].own));
    if (openai_read_chat(chat, model, request, problem))
        return true;
    for (size_t i = 0; i < synonym_count; i++)
        rename_problem(problem, &synonyms[i]);
    return false;
}
