/* What the content must match, into a Request: OpenAI's `response_format`, vLLM's `structured_outputs`, and
 * the `json_schema` and `regex` that clients of llama.cpp and SGLang send. */
#include <ctype.h>
#include <string.h>

#include "api/dialects/content.h"
#include "api/dialects/openai.h"
#include "api/fields.h"

typedef bool FormatReader(json_t *value, const char *parameter, Request *request, Problem *problem);

/* vLLM and SGLang also take a schema's text. */
static bool read_schema(json_t *value, const char *parameter, Request *request, Problem *problem) {
    const JsonLimits limits = {.max_depth = MAX_JSON_DEPTH, .max_nodes = MAX_KEPT_VALUES};
    Error error;
    request->schema = json_is_string(value)
                          ? json_parse(json_string_value(value), json_string_length(value), limits, &error)
                          : json_incref(value);
    if (!request->schema)
        return reject(problem, PROBLEM_INVALID, parameter, "%s: %s", parameter, error.message);
    return json_is_object(request->schema) || json_is_boolean(request->schema) ||
           reject(problem, PROBLEM_INVALID, parameter, "%s must be a JSON schema", parameter);
}

static bool read_json_object(json_t *value, const char *parameter, Request *request, Problem *problem) {
    request->schema = json_pack("{ss}", "type", "object");
    return json_is_true(value) || reject(problem, PROBLEM_INVALID, parameter, "%s must be true", parameter);
}

static bool read_regex(json_t *value, const char *parameter, Request *request, Problem *problem) {
    if (!json_is_string(value) || strlen(json_string_value(value)) < json_string_length(value))
        return reject(problem, PROBLEM_INVALID, parameter, "%s must be a string without a NUL", parameter);
    request->pattern = string_copy(json_string_value(value));
    return true;
}

static void append_escaped(Buffer *pattern, const json_t *text) {
    for (size_t i = 0; i < json_string_length(text); i++) {
        unsigned char byte = json_string_value(text)[i];
        if (byte < 0x80 && !isalnum(byte))
            buffer_printf(pattern, "\\x%02x", byte);
        else
            buffer_append_byte(pattern, (char)byte);
    }
}

static bool read_choice(json_t *value, const char *parameter, Request *request, Problem *problem) {
    AUTO_BUFFER pattern = {0};
    size_t count = 0;
    for (; json_is_string(json_array_get(value, count)); count++) {
        buffer_append_string(&pattern, count > 0 ? "|" : "");
        append_escaped(&pattern, json_array_get(value, count));
    }
    if (count == 0 || count < json_array_size(value))
        return reject(problem, PROBLEM_INVALID, parameter, "%s must be a list of at least one string",
                      parameter);
    request->pattern = string_copy(buffer_string(&pattern));
    return true;
}

static bool read_response_format(json_t *format, const char *parameter, Request *request, Problem *problem) {
    json_t *schema = json_member(json_member(format, "json_schema"), "schema");
    if (has_type(format, "json_schema") && (json_is_object(schema) || json_is_boolean(schema)))
        return read_schema(schema, parameter, request, problem);
    /* llama.cpp's spelling. */
    if (has_type(format, "json_object") && json_member(format, "schema") && !request->has_first_rules)
        return read_schema(json_member(format, "schema"), parameter, request, problem);
    if (has_type(format, "json_object"))
        return read_json_object(json_true(), parameter, request, problem);
    return reject(problem, PROBLEM_INVALID, parameter,
                  "response_format must be of type text, json_object or json_schema, the last with "
                  "\"json_schema\": {\"schema\": {...}}");
}

static bool refuse_grammar(json_t *value, const char *parameter, Request *request, Problem *problem) {
    (void)value;
    (void)request;
    return reject(problem, PROBLEM_UNSUPPORTED, parameter,
                  "%s is not supported; give a JSON schema or a regular expression instead", parameter);
}

static const struct {
    const char *parameter; /* a dot leads into structured_outputs */
    FormatReader *read;
} formats[] = {
    {"response_format", read_response_format},
    {"structured_outputs.json", read_schema},
    {"structured_outputs.json_object", read_json_object},
    {"structured_outputs.regex", read_regex},
    {"structured_outputs.choice", read_choice},
    {"structured_outputs.grammar", refuse_grammar},
    {"structured_outputs.structural_tag", refuse_grammar},
    {"json_schema", read_schema},
    {"regex", read_regex},
    {"grammar", refuse_grammar},
    {"ebnf", refuse_grammar},
};

/* What clients send when they want no constraint. */
static bool is_neutral(const char *parameter, const json_t *value) {
    if (strcmp(parameter, "response_format") == 0)
        return has_type(value, "text");
    return json_is_false(value) || (json_is_string(value) && json_string_length(value) == 0);
}

bool openai_read_format(const json_t *document, Request *request, Problem *problem) {
    json_t *structured = NULL;
    if (!field_object(document, "structured_outputs", &structured, problem))
        return false;
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        const char *parameter = formats[i].parameter, *dot = strchr(parameter, '.');
        json_t *value = dot ? json_member(structured, dot + 1) : json_member(document, parameter);
        if (!value || is_neutral(parameter, value))
            continue;
        if (request->format_parameter)
            return reject(problem, PROBLEM_INVALID, parameter,
                          "%s cannot be combined with %s; give one of them", parameter,
                          request->format_parameter);
        request->format_parameter = parameter;
        if (!openai_may_keep(value, parameter, problem) ||
            !formats[i].read(value, parameter, request, problem))
            return false;
    }
    if (json_object_size(structured) > 0 && !request->format_parameter)
        return reject(problem, PROBLEM_INVALID, "structured_outputs",
                      "structured_outputs must have one of json, json_object, regex and choice");
    return true;
}
