/* Drives the answer's parser, constraint and conversation for pytest. The argument is a folder with a
 * tokenizer. Each line of input is a JSON object, and so is each line of output, or {"error"}.
 *
 * Every request has "template" (a folder) and optionally "tools", "choice", "single", "schema", "pattern" and
 * "prompt". with "messages": prepares and renders them with "text":     parses it token by token, and checks
 * that every other way to cut it gives the same; under a constraint, also that each token is allowed. With
 * "cut", the model did not end it. with "walk":     parses the tokens of a random walk, with that seed, under
 * the constraint. It often tries to spell one of the "wishes". */
#include <stdio.h>
#include <stdlib.h>

#include "answer_checks.h"
#include "tpd/conversation.h"

enum {
    MAX_WALK_TOKENS = 20000,
    ENOUGH_TOKENS = 300,  /* of free text */
    MAX_CUT_BYTES = 2000, /* trying every cut takes quadratic time */
};

static Tokenizer *tokenizer;
static TokenIndex *token_index;

static AnswerRules rules_of(const json_t *request, const ChatTemplate *chat) {
    const char *choice = json_member_string(request, "choice");
    return (AnswerRules){.style = answer_style_of(chat),
                         .tools = json_member(request, "tools"),
                         .choice = !choice                           ? TOOLS_AUTO
                                   : strcmp(choice, "none") == 0     ? TOOLS_NONE
                                   : strcmp(choice, "required") == 0 ? TOOLS_REQUIRED
                                                                     : TOOLS_NAMED,
                         .function = choice,
                         .single_call = json_is_true(json_member(request, "single")),
                         .schema = json_member(request, "schema"),
                         .pattern = json_member_string(request, "pattern")};
}

static bool encode(const json_t *text, TokenList *tokens, Error *error) {
    return !text || tokenizer_encode(tokenizer, json_string_value(text), json_string_length(text), false,
                                     tokens, error);
}

static json_t *render(json_t *request, const ChatTemplate *chat, const AnswerRules *rules, Error *error) {
    json_t *messages = json_member(request, "messages");
    const json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    const char *role = json_member_string(last, "role");
    ChatInput input = {.messages = messages,
                       .tools = rules->tools,
                       .variables = json_member(request, "variables"),
                       .add_generation_prompt = role && strcmp(role, "assistant") != 0};
    AUTO_BUFFER prompt = {0};
    if (!conversation_normalize(messages, rules->style.calls, &(TemplateLimits){0}, error) ||
        !chat_template_render(chat, &input, &prompt, error))
        return NULL;
    return json_pack("{sosOsssb}", "prompt", text_of(&prompt), "messages", messages, "format",
                     answer_format_name(rules->style.calls), "reasons", rules->style.reasons);
}

/* As a reply does it. */
static json_t *parse_tokens(const AnswerRules *rules, const TokenList *prompt, const TokenList *tokens,
                            bool is_cut_off) {
    AnswerParser *parser = answer_parser_new(rules, tokenizer, prompt, ANSWER_SEED);
    Detokenizer detokenizer = {.tokenizer = tokenizer};
    AUTO_BUFFER text = {0};
    for (size_t i = 0; i < tokens->count; i++) {
        size_t start = text.length;
        if (!tokenizer_is_special(tokenizer, tokens->ids[i]) || answer_parser_needs(parser, tokens->ids[i]))
            detokenizer_push(&detokenizer, tokens->ids[i], &text);
        answer_parser_push(parser, buffer_string(&text) + start, text.length - start);
    }
    const Answer *answer = answer_parser_result(parser);
    size_t early = answer->delta_count;
    answer_parser_finish(parser, is_cut_off);

    json_t *result = describe_answer(answer);
    for (size_t cut = 0; text.length < MAX_CUT_BYTES && cut <= text.length; cut++) {
        json_auto_t *other = parse_in_pieces(rules, tokenizer, prompt, &text, cut, SIZE_MAX, is_cut_off);
        REQUIRE(json_equal(result, other));
    }
    json_object_set_new(result, "text", text_of(&text));
    json_object_set_new(result, "early_deltas", json_integer((json_int_t)early));
    answer_parser_free(parser);
    return result;
}

static bool is_allowed(const uint32_t *allowed, int32_t id) {
    return allowed[id / 32] >> id % 32 & 1;
}

typedef struct Walker {
    unsigned seed;
    const json_t *wishes;
    const char *wish; /* what is left of the text that it is trying to spell, a byte to a token */
    CallFormat format;
} Walker;

/* Any allowed token; but often a text that ends things, or free text would go on for ever. */
static int32_t draw(Walker *walker, const uint32_t *allowed) {
    static const char *const usual[] = {"</think>", "</parameter>", "\"", "}", "]"};
    static const char *const gemma[COUNT_OF(usual)] = {"<channel|>", ":", "<|\"|>", "}", "]"};
    static const char *const harmony[COUNT_OF(usual)] = {"<|end|>", "\"", "\"", "}", "]"};
    const char *const *enders = walker->format == CALLS_GEMMA     ? gemma
                                : walker->format == CALLS_HARMONY ? harmony
                                                                  : usual;
    size_t wish_count = json_array_size(walker->wishes);
    if (!*walker->wish && wish_count > 0 && rand_r(&walker->seed) % 2)
        walker->wish = json_string_value(json_array_get(walker->wishes, rand_r(&walker->seed) % wish_count));
    if (!*walker->wish && rand_r(&walker->seed) % 2)
        walker->wish = enders[rand_r(&walker->seed) % COUNT_OF(usual)];
    int32_t size = tokenizer_size(tokenizer);
    int32_t id = *walker->wish ? *walker->wish++ : rand_r(&walker->seed) % size;
    for (; !is_allowed(allowed, id); walker->wish = "")
        id = rand_r(&walker->seed) % size;
    return id;
}

static bool walk(Constraint *constraint, uint32_t *allowed, CallFormat format, const json_t *request,
                 TokenList *tokens, Error *error) {
    Walker walker = {json_integer_value(json_member(request, "walk")), json_member(request, "wishes"), "",
                     format};
    while (tokens->count < MAX_WALK_TOKENS) {
        constraint->write_mask(constraint, allowed);
        int32_t end = tokenizer_end_token(tokenizer);
        bool has_had_enough =
            walker.wishes && tokens->count > ENOUGH_TOKENS && !*walker.wish && is_allowed(allowed, end);
        int32_t id = has_had_enough ? end : draw(&walker, allowed);
        if (id == end)
            return true;
        constraint->advance(constraint, id);
        token_list_append(tokens, id);
    }
    return fail(error, ERROR_INVALID, "the walk did not end");
}

static bool follow(Constraint *constraint, uint32_t *allowed, const TokenList *tokens, Error *error) {
    for (size_t i = 0; i <= tokens->count; i++) {
        int32_t id = i < tokens->count ? tokens->ids[i] : tokenizer_end_token(tokenizer);
        constraint->write_mask(constraint, allowed);
        if (!is_allowed(allowed, id))
            return fail(error, ERROR_INVALID, "token %zu is not allowed", i);
        if (i < tokens->count)
            constraint->advance(constraint, id);
    }
    return true;
}

static bool constrain(const AnswerRules *rules, const TokenList *prompt, const json_t *request,
                      TokenList *tokens, Error *error) {
    int32_t end = tokenizer_end_token(tokenizer);
    if (!token_index)
        token_index = token_index_new(tokenizer, tokenizer_size(tokenizer), &end, 1);
    Constraint *constraint = answer_constraint(rules, tokenizer, prompt, token_index, error);
    if (!constraint)
        return false;
    AUTO_FREE uint32_t *allowed = allocate(divide_up(tokenizer_size(tokenizer), 32), sizeof *allowed);
    bool ended = json_member(request, "walk")
                     ? walk(constraint, allowed, rules->style.calls, request, tokens, error)
                     : follow(constraint, allowed, tokens, error);
    constraint->free(constraint);
    return ended;
}

static json_t *respond(json_t *request, const ChatTemplate *chat, Error *error) {
    AnswerRules rules = rules_of(request, chat);
    AUTO_TOKENS prompt = {0};
    AUTO_TOKENS tokens = {0};
    if (!answer_rules_check(&rules, error) || !encode(json_member(request, "prompt"), &prompt, error) ||
        !encode(json_member(request, "text"), &tokens, error))
        return NULL;
    if (json_member(request, "messages"))
        return render(request, chat, &rules, error);
    if (answer_is_constrained(&rules) && !constrain(&rules, &prompt, request, &tokens, error))
        return NULL;
    return parse_tokens(&rules, &prompt, &tokens, json_is_true(json_member(request, "cut")));
}

int main(int count, char **arguments) {
    Error error;
    REQUIRE(count == 2);
    tokenizer = tokenizer_load(arguments[1], &error);
    REQUIRE(tokenizer);

    AUTO_FREE char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        json_auto_t *request = json_parse(line, length, (JsonLimits){2000, SIZE_MAX}, &error);
        ChatTemplate *chat = chat_template_load(json_member_string(request, "template"), &error);
        json_auto_t *reply = chat ? respond(request, chat, &error) : NULL;
        if (!reply)
            reply = json_pack("{so}", "error", json_text(error.message, strlen(error.message)));
        json_dumpf(reply, stdout, JSON_COMPACT);
        putchar('\n');
        fflush(stdout);
        chat_template_free(chat);
    }
    if (token_index)
        token_index_free(token_index);
    tokenizer_free(tokenizer);
    return 0;
}
