/* OpenAI's tools into a Request. The tools themselves are checked with the rules. */
#include "api/dialects/content.h"
#include "api/dialects/openai.h"
#include "api/fields.h"

/* The parser has bounded the depth. */
static size_t count_values(json_t *value) {
    size_t count = 1;
    for (size_t i = 0; i < json_array_size(value); i++)
        count += count_values(json_array_get(value, i));
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at))
        count += count_values(json_object_iter_value(at));
    return count;
}

bool openai_may_keep(json_t *value, const char *parameter, Problem *problem) {
    return count_values(value) <= MAX_KEPT_VALUES ||
           reject(problem, PROBLEM_INVALID, parameter, "%s must have at most %d JSON values", parameter,
                  MAX_KEPT_VALUES);
}

/* The template still gets every tool, so that the prompt's beginning stays cached. */
static bool read_allowed_tools(const json_t *allowed, Request *request, Problem *problem) {
    const json_t *tools = json_member(allowed, "tools");
    bool is_required = member_is(allowed, "mode", "required");
    if (!json_is_array(tools) ||
        (json_member(allowed, "mode") && !is_required && !member_is(allowed, "mode", "auto")))
        return reject(
            problem, PROBLEM_INVALID, "tool_choice",
            "tool_choice of type allowed_tools needs a list of tools, and the mode auto or required");
    if (is_required && json_array_size(tools) == 0)
        return reject(problem, PROBLEM_INVALID, "tool_choice",
                      "tool_choice asks for a call, but allows no tool that this server provides");
    request->tool_choice = is_required ? TOOLS_REQUIRED : TOOLS_AUTO;
    request->allowed_tools = json_object();
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const char *name = json_member_string(json_member(json_array_get(tools, i), "function"), "name");
        if (!name)
            return reject(problem, PROBLEM_INVALID, "tool_choice",
                          "tool_choice: each allowed tool must be a function with a name");
        json_object_set_new(request->allowed_tools, name, json_true());
    }
    return true;
}

static bool read_tool_choice(const json_t *document, Request *request, Problem *problem) {
    static const char *const words[] = {
        [TOOLS_AUTO] = "auto", [TOOLS_NONE] = "none", [TOOLS_REQUIRED] = "required"};
    const json_t *choice = json_member(document, "tool_choice");
    if (!json_is_object(choice)) {
        int word = TOOLS_AUTO;
        if (!field_choice(document, "tool_choice", words, COUNT_OF(words), &word, problem))
            return false;
        request->tool_choice = (ToolChoice)word;
        return true;
    }
    if (has_type(choice, "allowed_tools"))
        return read_allowed_tools(json_member(choice, "allowed_tools"), request, problem);
    const char *name = json_member_string(json_member(choice, "function"), "name");
    if (!name)
        return reject(
            problem, PROBLEM_INVALID, "tool_choice",
            "tool_choice as an object must be {\"type\": \"function\", \"function\": {\"name\": \"...\"}}");
    request->tool_choice = TOOLS_NAMED;
    request->function = string_copy(name);
    return true;
}

bool openai_read_tools(const json_t *document, Request *request, Problem *problem) {
    json_t *tools = json_member(document, "tools");
    if (!openai_may_keep(tools, "tools", problem))
        return false;
    for (size_t i = 0; request->has_first_rules && i < json_array_size(tools); i++)
        json_object_del(json_member(json_array_get(tools, i), "function"), "strict");
    /* Templates ask whether there is a list, not whether it is empty. */
    if (!json_is_array(tools) || json_array_size(tools) > 0)
        request->tools = json_incref(tools);
    bool is_parallel = true;
    if (!field_boolean(document, "parallel_tool_calls", &is_parallel, problem))
        return false;
    request->single_call = !is_parallel;
    return read_tool_choice(document, request, problem);
}
