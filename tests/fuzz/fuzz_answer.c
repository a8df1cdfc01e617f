/* The parser of answers, alone or behind its constraint, and the preparation of conversations.
 * Input: a byte for the format and one for the rules, the JSON of {"tools", "messages"}, a NUL, and a text.
 */
#include "../text/answer_checks.h"
#include "tpd/conversation.h"
#include "walk.h"

enum {
    FLAG_REASONS = 1,
    FLAG_SINGLE = 2,
    FLAG_REQUIRED = 4,
    FLAG_REASONING_OPEN = 8,
    FLAG_CUT_OFF = 16,
};

static void check_call(const json_t *call) {
    Span text = span_of_json(json_member(call, "arguments"));
    json_error_t problem;
    json_auto_t *arguments = json_loadb(text.data, text.length, JSON_ALLOW_NUL, &problem);
    /* Beyond JSON's grammar, jansson limits numbers, depth, keys and surrogates. */
    enum json_error_code code = arguments ? json_error_unknown : json_error_code(&problem);
    if (code != json_error_numeric_overflow && code != json_error_stack_overflow &&
        code != json_error_null_byte_in_key && (arguments || !strstr(problem.text, "invalid Unicode")))
        REQUIRE(json_is_object(arguments) == json_is_true(json_member(call, "complete")));
}

static void check_text(const AnswerRules *rules, const TokenList *prompt, const Buffer *text,
                       bool is_cut_off) {
    json_auto_t *whole =
        parse_in_pieces(rules, model_tokenizer(), prompt, text, SIZE_MAX, SIZE_MAX, is_cut_off);
    json_auto_t *pieces = parse_in_pieces(rules, model_tokenizer(), prompt, text, 1, 1, is_cut_off);
    REQUIRE(json_equal(whole, pieces));
    const json_t *calls = json_member(whole, "calls");
    for (size_t i = 0; i < json_array_size(calls); i++)
        check_call(json_array_get(calls, i));
    if (rules->choice == TOOLS_REQUIRED)
        REQUIRE(json_array_size(calls) > 0 && json_string_length(json_member(whole, "content")) == 0);
}

int LLVMFuzzerTestOneInput(const char *data, size_t size) {
    Span input = {data, size};
    CallFormat format = take_byte(&input) % CALL_FORMAT_COUNT;
    unsigned flags = take_byte(&input);
    json_auto_t *request = take_json(&input);
    AnswerRules rules = {
        .style = {format, flags & FLAG_REASONS, format == CALLS_GEMMA ? THOUGHT_GEMMA : THOUGHT_TAGS},
        .tools = json_member(request, "tools"),
        .choice = flags & FLAG_REQUIRED ? TOOLS_REQUIRED : TOOLS_AUTO,
        .single_call = flags & FLAG_SINGLE};
    Error error;
    if (!answer_rules_check(&rules, &error) ||
        !conversation_normalize(json_member(request, "messages"), format, &(TemplateLimits){0}, &error))
        return 0;
    AUTO_TOKENS prompt = {0};
    for (const char *byte = flags & FLAG_REASONING_OPEN ? "<think>" : ""; *byte; byte++)
        token_list_append(&prompt, *byte);

    AUTO_BUFFER text = {0};
    if (answer_is_constrained(&rules)) {
        Constraint *constraint = answer_constraint(&rules, model_tokenizer(), &prompt, model_index(), &error);
        if (!constraint || !walk(constraint, input, &text))
            return 0;
    } else {
        buffer_append_utf8(&text, input.data, input.length);
    }
    check_text(&rules, &prompt, &text, flags & FLAG_CUT_OFF);
    return 0;
}
