/* OpenAI's tools and response formats, into a Request. The tools themselves are checked with the rules. */
#include <string.h>

#include "api/dialects/openai.h"
#include "api/fields.h"

enum {
    MAX_KEPT_VALUES = 65536
};

/* The parser has bounded the depth. */
static size_t count_values(json_t *value) {
    size_t count = 1;
    for (size_t i = 0; i < json_array_size(value); i++)
        count += count_values(json_array_get(value, i));
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at))
        count += count_values(json_object_iter_value(at));
    return count;
}

/* These trees live as long as the request, and the loop frees them. */
static bool may_keep(const json_t *document, const char *key, Problem *problem) {
    return count_values(json_member(document, key)) <= MAX_KEPT_VALUES ||
           reject(problem, PROBLEM_INVALID, key, "%s must have at most %d JSON values", key, MAX_KEPT_VALUES);
}

static bool has_type(const json_t *object, const char *type) {
    const char *given = json_member_string(object, "type");
    return given && strcmp(given, type) == 0;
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
    const char *name = json_member_string(json_member(choice, "function"), "name");
    if (!name)
        return reject(
            problem, PROBLEM_INVALID, "tool_choice",
            "tool_choice as an object must be {\"type\": \"function\", \"function\": {\"name\": \"...\"}}");
    request->tool_choice = TOOLS_NAMED;
    request->function = string_copy(name);
    return true;
}

static bool read_response_format(const json_t *document, Request *request, Problem *problem) {
    const json_t *format = json_member(document, "response_format");
    if (!format || has_type(format, "text"))
        return true;
    const json_t *described = json_member(format, "json_schema");
    json_t *schema = json_member(described, "schema");
    if (has_type(format, "json_schema") && (json_is_object(schema) || json_is_boolean(schema)))
        request->schema = json_incref(schema);
    else if (has_type(format, "json_object"))
        request->schema = json_pack("{ss}", "type", "object");
    else
        return reject(problem, PROBLEM_INVALID, "response_format",
                      "response_format must be of type text, json_object or json_schema, the last with "
                      "\"json_schema\": {\"schema\": {...}}");
    return true;
}

bool openai_read_tools(const json_t *document, Request *request, Problem *problem) {
    if (!may_keep(document, "tools", problem) || !may_keep(document, "response_format", problem))
        return false;
    json_t *tools = json_member(document, "tools");
    /* Templates ask whether there is a list, not whether it is empty. */
    if (!json_is_array(tools) || json_array_size(tools) > 0)
        request->tools = json_incref(tools);
    bool is_parallel = true;
    if (!field_boolean(document, "parallel_tool_calls", &is_parallel, problem))
        return false;
    request->single_call = !is_parallel;
    return read_tool_choice(document, request, problem) && read_response_format(document, request, problem);
}
