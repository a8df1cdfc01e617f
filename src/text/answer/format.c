/* The table of formats, which of them a template uses, and the check of a request's rules. */
#include "text/answer/format.h"

#include <xxhash.h>

#include "text/answer/strict.h"

enum {
    PROMPT_TAIL_TOKENS = 32 /* holds a marker and the blank lines after it, even at a byte a token */
};

/* A template has the first format whose signs it shows. */
static const Format FORMATS[CALL_FORMAT_COUNT] = {
    [CALLS_UNKNOWN] = {.name = "unknown"},
    [CALLS_QWEN_XML] = {.name = "qwen-xml",
                        .signs = {"<tool_call>", XML_PARAMETER_OPEN},
                        .body = BODY_XML,
                        .unopened = XML_FUNCTION_OPEN,
                        .opener = "<tool_call>",
                        .closer = "</tool_call>",
                        .before_first = "<tool_call>\n",
                        .between = "\n</tool_call>\n<tool_call>\n",
                        .after_last = "\n</tool_call>"},
    [CALLS_HERMES] = {.name = "hermes",
                      .signs = {"<tool_call>", "arguments"},
                      .countersign = "<arg_key>", /* GLM puts something else in the same tags */
                      .unopened = "{\"name\"",
                      .body = BODY_OBJECT,
                      .opener = "<tool_call>",
                      .closer = "</tool_call>",
                      .before_first = "<tool_call>\n",
                      .between = "\n</tool_call>\n<tool_call>\n",
                      .after_last = "\n</tool_call>",
                      .arguments_key = "arguments"},
    [CALLS_MISTRAL_NAMED] = {.name = "mistral-named",
                             .signs = {"[TOOL_CALLS]", MISTRAL_ARGUMENTS},
                             .body = BODY_NAMED,
                             .opener = "[TOOL_CALLS]",
                             .before_first = "[TOOL_CALLS]",
                             .between = "[TOOL_CALLS]",
                             .after_last = "",
                             .needs_short_ids = true},
    [CALLS_MISTRAL_LIST] = {.name = "mistral-list",
                            .signs = {"[TOOL_CALLS]", "tool_calls"},
                            .body = BODY_OBJECT,
                            .opener = "[TOOL_CALLS]",
                            .closer = "]",
                            .before_first = "[TOOL_CALLS][",
                            .between = ", ",
                            .after_last = "]",
                            .arguments_key = "arguments",
                            .needs_short_ids = true},
    [CALLS_LLAMA] = {.name = "llama3",
                     .signs = {"ipython", "\"parameters\""},
                     .body = BODY_OBJECT,
                     .opener = "<|python_tag|>",
                     .is_bare = true,
                     .between = "; ",
                     .after_last = "",
                     .arguments_key = "parameters",
                     .needs_one_call_a_message = true},
};

const Format *answer_format(CallFormat format) {
    return &FORMATS[format];
}

const char *answer_format_name(CallFormat format) {
    return FORMATS[format].name;
}

static bool is_format_of(const Format *format, const ChatTemplate *chat) {
    return chat_template_mentions(chat, format->signs[0]) && chat_template_mentions(chat, format->signs[1]) &&
           !(format->countersign && chat_template_mentions(chat, format->countersign));
}

AnswerStyle answer_style_of(const ChatTemplate *chat) {
    AnswerStyle style = {.reasons = chat_template_mentions(chat, THINK_OPEN) ||
                                    chat_template_mentions(chat, THINK_CLOSE)};
    for (CallFormat format = CALLS_UNKNOWN + 1; format < CALL_FORMAT_COUNT && !style.calls; format++)
        if (is_format_of(&FORMATS[format], chat))
            style.calls = format;
    return style;
}

static bool ends_with(Span text, const char *word) {
    size_t length = strlen(word);
    return text.length >= length && span_is(span_slice(text, text.length - length, text.length), word);
}

Reasoning answer_reasoning_after(AnswerStyle style, const Tokenizer *tokenizer, const TokenList *prompt) {
    if (!style.reasons)
        return REASONING_NONE;
    AUTO_BUFFER bytes = {0};
    for (size_t i = prompt->count - MIN(prompt->count, PROMPT_TAIL_TOKENS); i < prompt->count; i++) {
        Span token;
        token.data = tokenizer_token_bytes(tokenizer, prompt->ids[i], &token.length);
        buffer_append_span(&bytes, token);
    }
    Span tail = span_without_blanks(span_of_buffer(&bytes));
    return ends_with(tail, THINK_OPEN)    ? REASONING_OPEN
           : ends_with(tail, THINK_CLOSE) ? REASONING_NONE
                                          : REASONING_OPTIONAL;
}

/* ---- Names and ids */

bool answer_is_name_byte(char byte) {
    return (uint8_t)byte > ' ' && !strchr("\"\\<>[]{}", byte);
}

bool answer_is_name(Span name) {
    for (size_t i = 0; i < name.length; i++)
        if (!answer_is_name_byte(name.data[i]))
            return false;
    return name.length > 0 && name.length <= MAX_NAME_BYTES;
}

void answer_write_call_id(Span source, uint64_t seed, char id[CALL_ID_LENGTH + 1]) {
    static const char digits[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    const size_t base = sizeof digits - 1;
    uint64_t hash = XXH64(source.data, source.length, seed);
    for (int i = 0; i < CALL_ID_LENGTH; i++, hash /= base)
        id[i] = digits[hash % base];
    id[CALL_ID_LENGTH] = '\0';
}

/* ---- Rules */

bool answer_forces_call(const AnswerRules *rules) {
    return rules->choice == TOOLS_REQUIRED || rules->choice == TOOLS_NAMED;
}

bool answer_allows_calls(const AnswerRules *rules) {
    return json_array_size(rules->tools) > 0 && rules->choice != TOOLS_NONE;
}

bool answer_constrains_content(const AnswerRules *rules) {
    return rules->schema || rules->pattern;
}

bool answer_is_wholly_constrained(const AnswerRules *rules) {
    return answer_forces_call(rules) || answer_constrains_content(rules);
}

bool answer_is_constrained(const AnswerRules *rules) {
    for (size_t i = 0; i < json_array_size(rules->tools); i++)
        if (strict_applies(rules, json_member(json_array_get(rules->tools, i), "function")))
            return true;
    return answer_is_wholly_constrained(rules);
}

Markers answer_markers(const AnswerRules *rules) {
    const Format *format = &FORMATS[rules->style.calls];
    Markers markers = {0};
    const char **next = markers.texts;
    if (rules->style.reasons) {
        *next++ = THINK_OPEN;
        *next++ = THINK_CLOSE;
    }
    if (!answer_allows_calls(rules))
        return markers;
    if (format->body == BODY_NAMED) {
        *next++ = MISTRAL_CALL_ID;
        *next++ = MISTRAL_ARGUMENTS;
    }
    *next++ = format->opener;
    *next = format->closer;
    return markers;
}

/* Adds the tool's name to the set `names`. */
static bool check_tool(const json_t *tool, json_t *names, Error *error) {
    const json_t *type = json_member(tool, "type");
    if (type && !span_is(span_of_json(type), "function"))
        return fail(error, ERROR_INVALID, "only tools of type \"function\" are supported");
    const json_t *function = json_member(tool, "function");
    Span name = span_of_json(json_member(function, "name"));
    if (!answer_is_name(name))
        return fail(error, ERROR_INVALID,
                    "function.name must be 1 to %d bytes, without spaces, quotes, backslashes or brackets",
                    MAX_NAME_BYTES);
    const json_t *parameters = json_member(function, "parameters");
    if (parameters && !json_is_object(parameters))
        return fail(error, ERROR_INVALID, "function.parameters must be a JSON schema");
    if (json_object_get(names, name.data))
        return fail(error, ERROR_INVALID, "an earlier tool is also named \"%s\"", name.data);
    json_object_set_new(names, name.data, json_true());
    return true;
}

static bool check_chosen(const json_t *names, const char *name, Error *error) {
    return json_object_get(names, name) ||
           fail(error, ERROR_INVALID, "tool_choice names \"%.200s\", which is not among the tools", name);
}

bool answer_rules_check(const AnswerRules *rules, Error *error) {
    if (rules->tools && !json_is_array(rules->tools))
        return fail(error, ERROR_INVALID, "tools must be a list");
    json_auto_t *names = json_object();
    for (size_t i = 0; i < json_array_size(rules->tools); i++)
        if (!check_tool(json_array_get(rules->tools, i), names, error))
            return fail_in(error, "tools[%zu]", i);

    if (answer_forces_call(rules) && json_object_size(names) == 0)
        return fail(error, ERROR_INVALID, "tool_choice asks for a call, but there are no tools");
    if (rules->choice == TOOLS_NAMED && !check_chosen(names, rules->function, error))
        return false;
    json_t *allowed = (json_t *)rules->allowed;
    for (void *at = json_object_iter(allowed); at; at = json_object_iter_next(allowed, at))
        if (!check_chosen(names, json_object_iter_key(at), error))
            return false;
    if (answer_allows_calls(rules) && rules->style.calls == CALLS_UNKNOWN)
        return fail(error, ERROR_INVALID,
                    "tools are not supported with this model: its chat template has none of the Qwen, "
                    "Hermes, Llama 3 and Mistral formats for calls");
    return true;
}
