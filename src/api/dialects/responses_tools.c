/* The tools of a Responses request, as the functions that the model is offered. */
#include <string.h>

#include "api/dialects/responses.h"
#include "api/dialects/translate.h"

/* How Codex and Claude Code name the tool of an MCP server. */
static json_t *qualified_name(const json_t *namespace, const json_t *name) {
    if (json_string_length(namespace) == 0 || !json_is_string(name))
        return json_incref((json_t *)name);
    return json_sprintf("%.256s__%s", json_string_value(namespace), json_string_value(name));
}

/* ---- Gathering: `found` is a list of {"tool", and in a namespace "group"}. */

static bool is_offered(const json_t *tool) {
    return has_type(tool, "function") || has_type(tool, "custom");
}

static bool gather(const json_t *tools, json_t *found, Problem *problem) {
    if (tools && !json_is_array(tools))
        return reject(problem, PROBLEM_INVALID, "tools", "tools must be a list");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *tool = json_array_get(tools, i);
        const json_t *inner = has_type(tool, "namespace") ? json_member(tool, "tools") : NULL;
        if (!json_member_string(tool, "type"))
            return reject(problem, PROBLEM_INVALID, "tools", "tools[%zu] needs a type, such as \"function\"",
                          i);
        if (has_type(tool, "namespace") && (!json_is_array(inner) || !json_member_string(tool, "name")))
            return reject(problem, PROBLEM_INVALID, "tools",
                          "tools[%zu]: a namespace needs a name and a list of tools", i);
        if (is_offered(tool))
            json_array_append_new(found, json_pack("{sO}", "tool", tool));
        for (size_t k = 0; k < json_array_size(inner); k++)
            if (is_offered(json_array_get(inner, k)))
                json_array_append_new(found,
                                      json_pack("{sO sO}", "tool", json_array_get(inner, k), "group", tool));
    }
    return true;
}

static const char *name_of(const json_t *entry) {
    return json_member_string(json_member(entry, "tool"), "name") ?: "";
}

static json_t *qualified_name_of(const json_t *entry) {
    return qualified_name(json_member(json_member(entry, "group"), "name"),
                          json_member(json_member(entry, "tool"), "name"));
}

/* An item of the input may bring more tools, and may repeat earlier ones. */
static bool gather_from_input(const json_t *input, json_t *found, Problem *problem) {
    size_t own_count = json_array_size(found);
    json_auto_t *all = json_copy(found);
    for (size_t i = 0; i < json_array_size(input); i++) {
        const json_t *item = json_array_get(input, i);
        if (responses_item_brings_tools(item) && !gather(json_member(item, "tools"), all, problem))
            return translate_blame(problem, "input", i);
    }
    json_auto_t *seen = json_object();
    for (size_t i = 0; i < json_array_size(all); i++) {
        json_auto_t *name = qualified_name_of(json_array_get(all, i));
        if (i >= own_count && !json_object_get(seen, json_string_value(name)))
            json_array_append(found, json_array_get(all, i));
        json_object_set_new(seen, json_string_value(name), json_true());
    }
    return true;
}

/* ---- Offering */

static void append_paragraph(Buffer *text, const char *paragraph) {
    if (paragraph && *paragraph)
        buffer_printf(text, "%s%s", text->length > 0 ? "\n\n" : "", paragraph);
}

/* A namespace's description may be long, so only its first tool has it. */
static json_t *describe(const json_t *entry, bool is_first_of_group) {
    const json_t *tool = json_member(entry, "tool"), *group = json_member(entry, "group");
    const json_t *format = has_type(tool, "custom") ? json_member(tool, "format") : NULL;
    if (!group && !format)
        return json_incref(json_member(tool, "description"));
    AUTO_BUFFER text = {0};
    if (group)
        buffer_printf(&text, "Part of %.256s.", json_member_string(group, "name"));
    if (is_first_of_group && json_member_string(group, "description"))
        buffer_printf(&text, " %s", json_member_string(group, "description"));
    append_paragraph(&text, json_member_string(tool, "description"));
    if (json_member_string(format, "definition")) {
        append_paragraph(&text, "The input must follow this grammar:");
        append_paragraph(&text, json_member_string(format, "definition"));
    }
    return json_text(buffer_string(&text), text.length);
}

static void offer(json_t *chat, const json_t *entry, json_t *offered_name, bool is_first_of_group) {
    json_auto_t *tool = json_copy(json_member(entry, "tool"));
    json_object_set(tool, "name", offered_name);
    json_object_set_new(tool, "description", describe(entry, is_first_of_group));
    if (has_type(tool, "custom"))
        json_object_set_new(tool, "parameters",
                            json_pack("{ss s{s{ss ss}} s[s]}", "type", "object", "properties",
                                      CUSTOM_INPUT_KEY, "type", "string", "description",
                                      "The tool's whole input, as plain text", "required", CUSTOM_INPUT_KEY));
    translate_add_tool(chat, tool, "parameters");
}

/* From each name to whether several tools have it. */
static json_t *find_shared_names(const json_t *found) {
    json_t *shared = json_object();
    for (size_t i = 0; i < json_array_size(found); i++) {
        const char *name = name_of(json_array_get(found, i));
        json_object_set_new(shared, name, json_boolean(json_object_get(shared, name)));
    }
    return shared;
}

static void offer_all(const json_t *found, json_t *chat, json_t *origins) {
    json_auto_t *shared = find_shared_names(found);
    for (size_t i = 0; i < json_array_size(found); i++) {
        const json_t *entry = json_array_get(found, i), *group = json_member(entry, "group");
        const json_t *tool = json_member(entry, "tool");
        json_auto_t *qualified = qualified_name_of(entry);
        json_t *offered =
            json_is_true(json_object_get(shared, name_of(entry))) ? qualified : json_member(tool, "name");
        offer(chat, entry, offered, group && group != json_member(json_array_get(found, i - 1), "group"));
        if (!group && !has_type(tool, "custom"))
            continue;
        json_auto_t *origin =
            json_pack("{sO* sO* sO* sb}", "name", json_member(tool, "name"), "namespace",
                      json_member(group, "name"), "offered", offered, "custom", has_type(tool, "custom"));
        json_object_set(origins, json_string_value(offered), origin);
        if (!json_object_get(shared, json_string_value(qualified)))
            json_object_set(origins, json_string_value(qualified), origin);
    }
}

/* ---- The interface */

bool responses_item_brings_tools(const json_t *item) {
    return has_type(item, "additional_tools") || has_type(item, "tool_search_output");
}

json_t *responses_offered_name(const json_t *origins, const json_t *reference) {
    json_auto_t *qualified =
        qualified_name(json_member(reference, "namespace"), json_member(reference, "name"));
    bool has_namespace = qualified != json_member(reference, "name");
    const json_t *origin = has_namespace ? json_object_get(origins, json_string_value(qualified)) : NULL;
    return json_incref(origin ? json_member(origin, "offered") : qualified);
}

/* Hosted tools are left out here too. */
static json_t *translate_allowed(const json_t *choice, const json_t *origins) {
    const json_t *given = json_member(choice, "tools");
    json_t *tools = json_is_array(given) ? json_array() : NULL;
    for (size_t i = 0; i < json_array_size(given); i++) {
        const json_t *tool = json_array_get(given, i);
        if (is_offered(tool) || has_type(tool, "namespace") || !json_member_string(tool, "type"))
            json_array_append_new(tools,
                                  json_pack("{s{so*}}", "function", "name",
                                            is_offered(tool) ? responses_offered_name(origins, tool) : NULL));
    }
    return json_pack("{ss s{sO* so*}}", "type", "allowed_tools", "allowed_tools", "mode",
                     json_member(choice, "mode"), "tools", tools);
}

static bool translate_choice(const json_t *document, json_t *chat, const json_t *origins, Problem *problem) {
    json_t *choice = json_member(document, "tool_choice");
    const char *type = json_member_string(choice, "type");
    if (has_type(choice, "allowed_tools")) {
        json_object_set_new(chat, "tool_choice", translate_allowed(choice, origins));
        return true;
    }
    if (type && !is_offered(choice))
        return reject(problem, PROBLEM_UNSUPPORTED, "tool_choice",
                      "a tool_choice of type \"%.64s\" is not supported", type);
    if (type) {
        json_auto_t *name = responses_offered_name(origins, choice);
        translate_force_tool(chat, name);
    } else {
        json_object_set(chat, "tool_choice", choice);
    }
    return translate_check_hosted(json_member(document, "tools"), chat, problem);
}

bool responses_translate_tools(const json_t *document, json_t *chat, json_t *origins, Problem *problem) {
    json_auto_t *found = json_array();
    if (!gather(json_member(document, "tools"), found, problem) ||
        !gather_from_input(json_member(document, "input"), found, problem))
        return false;
    offer_all(found, chat, origins);
    return translate_choice(document, chat, origins, problem);
}
