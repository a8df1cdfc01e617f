/* The table of formats, which of them a template uses, and the check of a request's rules. */
#include "text/answer/format.h"

#include <xxhash.h>

#include "text/answer/harmony.h"
#include "text/answer/strict.h"

enum {
    PROMPT_TAIL_TOKENS = 48 /* holds a marker and the blank lines after it, even at a byte a token */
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
    [CALLS_GEMMA] = {.name = "gemma",
                     .signs = {"<|tool_call>", GEMMA_QUOTE},
                     .body = BODY_GEMMA,
                     .unopened = GEMMA_CALL,
                     .opener = "<|tool_call>",
                     .closer = "<tool_call|>",
                     .before_first = "<|tool_call>",
                     .between = "<tool_call|><|tool_call>",
                     .after_last = "<tool_call|>",
                     .end_tokens = {"<turn|>", "<|tool_response>"},
                     .needs_content_apart = true},
    [CALLS_HARMONY] = {.name = "harmony",
                       .signs = {HARMONY_ANALYSIS, HARMONY_MESSAGE},
                       .body = BODY_HARMONY,
                       .before_first = "",
                       .after_last = "",
                       .end_tokens = {HARMONY_RETURN, HARMONY_CALL},
                       .needs_one_call_a_message = true},
};

/* A template has the first whose markers it mentions. */
static const Thought THOUGHTS[THOUGHT_FORMAT_COUNT] = {
    [THOUGHT_TAGS] = {"<think>", "<think>", "</think>", "\n\n", false},
    [THOUGHT_MISTRAL] = {"[THINK]", "[THINK]", "[/THINK]", "", false},
    [THOUGHT_GEMMA] = {"<|channel>thought", "<|channel>", "<channel|>", "", true},
};

const Thought *answer_thought(AnswerStyle style) {
    static const Thought harmony = {
        .open = HARMONY_ANALYSIS HARMONY_MESSAGE, .close = HARMONY_END, .after_close = HARMONY_TURN};
    return style.calls == CALLS_HARMONY ? &harmony : &THOUGHTS[style.thought];
}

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
    AnswerStyle style = {0};
    for (CallFormat format = CALLS_UNKNOWN + 1; format < CALL_FORMAT_COUNT && !style.calls; format++)
        if (is_format_of(&FORMATS[format], chat))
            style.calls = format;
    style.reasons = style.calls == CALLS_HARMONY;
    for (ThoughtFormat i = 0; i < THOUGHT_FORMAT_COUNT && !style.reasons; i++) {
        style.reasons =
            chat_template_mentions(chat, THOUGHTS[i].open) || chat_template_mentions(chat, THOUGHTS[i].close);
        style.thought = style.reasons ? i : THOUGHT_TAGS;
    }
    return style;
}

int answer_end_tokens(AnswerStyle style, const Tokenizer *tokenizer, int32_t ids[MAX_FORMAT_END_TOKENS]) {
    int count = 0;
    for (size_t i = 0; i < MAX_FORMAT_END_TOKENS; i++) {
        const char *text = FORMATS[style.calls].end_tokens[i];
        AUTO_TOKENS tokens = {0};
        if (text && tokenizer_encode(tokenizer, text, strlen(text), false, &tokens, &(Error){0}) &&
            tokens.count == 1)
            ids[count++] = tokens.ids[0];
    }
    return count;
}

Reasoning answer_reasoning_after(AnswerStyle style, const Tokenizer *tokenizer, const TokenList *prompt) {
    if (!style.reasons && style.calls != CALLS_HARMONY)
        return REASONING_NONE;
    AUTO_BUFFER bytes = {0};
    for (size_t i = prompt->count - MIN(prompt->count, PROMPT_TAIL_TOKENS); i < prompt->count; i++) {
        Span token;
        token.data = tokenizer_token_bytes(tokenizer, prompt->ids[i], &token.length);
        buffer_append_span(&bytes, token);
    }
    Span tail = span_without_blanks(span_of_buffer(&bytes));
    const Thought *thought = answer_thought(style);
    if (span_ends_with(tail, thought->open))
        return REASONING_OPEN;
    if (style.calls != CALLS_HARMONY)
        return span_ends_with(tail, thought->close) ? REASONING_NONE : REASONING_OPTIONAL;
    bool is_in_message =
        tail.length > 0 && !span_ends_with(tail, HARMONY_TURN) && !span_ends_with(tail, HARMONY_END);
    return is_in_message ? REASONING_NONE : REASONING_OPTIONAL;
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
    if (format->body == BODY_HARMONY)
        return (Markers){{HARMONY_START, HARMONY_CHANNEL, HARMONY_CONSTRAIN, HARMONY_MESSAGE, HARMONY_END,
                          HARMONY_CALL, HARMONY_RETURN}};
    Markers markers = {0};
    const char **next = markers.texts;
    if (rules->style.reasons) {
        *next++ = answer_thought(rules->style)->open_token;
        *next++ = answer_thought(rules->style)->close;
    }
    if (!answer_allows_calls(rules))
        return markers;
    if (format->body == BODY_NAMED) {
        *next++ = MISTRAL_CALL_ID;
        *next++ = MISTRAL_ARGUMENTS;
    }
    if (format->body == BODY_GEMMA)
        *next++ = GEMMA_QUOTE;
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
                    "Hermes, Llama 3, Mistral, Gemma and Harmony formats for calls");
    return true;
}
