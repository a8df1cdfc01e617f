/* The tools of a Messages request, as the functions that the model is offered.
 *
 * A template lists the tools at the head of the prompt, so a client that adds one would lose its whole cached
 * prefix. A deferred tool is therefore left out of that list, and is shown where a message first refers to
 * it. */
#include <string.h>

#include "api/dialects/anthropic.h"
#include "api/dialects/translate.h"

typedef struct Offer {
    json_t *chat;
    json_t *names;  /* the set of those offered */
    json_t *unseen; /* from names to the tools that the model has not been shown */
} Offer;

static bool is_own(const json_t *tool) {
    return !json_member(tool, "type") || has_type(tool, "custom");
}

static bool is_deferred(const json_t *tool) {
    return json_is_true(json_member(tool, "defer_loading"));
}

/* Not if the search for them is a hosted tool, which is left out; nor if the template would get no tool. */
static bool can_defer(const json_t *tools) {
    bool has_listed = false;
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        if (strncmp(json_member_string(tool, "type") ?: "", "tool_search", strlen("tool_search")) == 0)
            return false;
        has_listed |= is_own(tool) && !is_deferred(tool);
    }
    return has_listed;
}

static void add_tool(const Offer *offer, const json_t *tool) {
    translate_add_tool(offer->chat, tool, "input_schema");
    json_object_set_new(offer->names, json_member_string(tool, "name"), json_true());
}

/* Returns the text that stands for a reference to a tool, or for its definition. */
static json_t *introduce(const Offer *offer, const json_t *reference) {
    json_t *definition = json_member(reference, "definition");
    const char *name =
        json_member_string(definition ?: reference, "name") ?: json_member_string(reference, "tool_name");
    if (!name || !is_own(definition))
        return content_note(reference);
    if (definition && !json_object_get(offer->names, name))
        add_tool(offer, definition);

    AUTO_BUFFER text = {0};
    buffer_printf(&text, "[The tool %.256s is available.]", name);
    const json_t *tool = definition ?: json_object_get(offer->unseen, name);
    if (tool) {
        json_auto_t *function = translate_function(tool, "input_schema");
        buffer_append_byte(&text, '\n');
        buffer_append_json(&text, function);
        json_object_del(offer->unseen, name);
    }
    return json_text(text.data, text.length);
}

/* Replaces each block that speaks of a tool with a text. */
static void introduce_all(const Offer *offer, json_t *content) {
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *block = json_array_get(content, i), *tool = json_member(block, "tool");
        if (has_type(block, "tool_result"))
            introduce_all(offer, json_member(block, "content"));
        else if (has_type(block, "tool_reference"))
            json_array_set_new(content, i, introduce(offer, block));
        else if (has_type(block, "tool_addition") && json_member_string(tool, "type"))
            json_array_set_new(content, i, introduce(offer, tool));
        else if (has_type(block, "tool_removal") && json_member_string(tool, "name"))
            json_array_set_new(content, i,
                               json_sprintf("[The tool %s is gone.]", json_member_string(tool, "name")));
    }
}

static bool translate_choice(const json_t *document, json_t *chat, Problem *problem) {
    const json_t *choice = json_member(document, "tool_choice");
    if (has_type(choice, "tool"))
        translate_force_tool(chat, json_member(choice, "name"));
    else if (has_type(choice, "any"))
        json_object_set_new(chat, "tool_choice", json_string("required"));
    else if (has_type(choice, "none"))
        json_object_set_new(chat, "tool_choice", json_string("none"));
    else if (choice && !has_type(choice, "auto"))
        return reject(problem, PROBLEM_INVALID, "tool_choice",
                      "tool_choice must have the type auto, any, tool or none");
    if (json_is_true(json_member(choice, "disable_parallel_tool_use")))
        json_object_set_new(chat, "parallel_tool_calls", json_false());
    return translate_check_hosted(json_member(document, "tools"), chat, problem);
}

bool anthropic_translate_tools(const json_t *document, json_t *chat, size_t *unlisted, Problem *problem) {
    const json_t *tools = json_member(document, "tools"), *messages = json_member(document, "messages");
    if (tools && !json_is_array(tools))
        return reject(problem, PROBLEM_INVALID, "tools", "tools must be a list");
    json_auto_t *names = json_object();
    json_auto_t *unseen = json_object();
    const Offer offer = {chat, names, unseen};
    const char *forced = json_member_string(json_member(document, "tool_choice"), "name") ?: "";
    bool defers = can_defer(tools);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *tool = json_array_get(tools, i);
        const char *name = json_member_string(tool, "name");
        if (is_own(tool) && defers && is_deferred(tool) && name && strcmp(name, forced) != 0)
            json_object_set(unseen, name, tool);
        else if (is_own(tool))
            add_tool(&offer, tool);
    }

    size_t listed = json_array_size(json_member(chat, "tools"));
    for (void *at = json_object_iter(unseen); at; at = json_object_iter_next(unseen, at))
        add_tool(&offer, json_object_iter_value(at));
    for (size_t i = 0; i < json_array_size(messages); i++)
        introduce_all(&offer, json_member(json_array_get(messages, i), "content"));
    *unlisted = listed > 0 ? json_array_size(json_member(chat, "tools")) - listed : 0;
    return translate_choice(document, chat, problem);
}
