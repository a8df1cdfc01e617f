/* From a request's messages or text to a prompt that fits. */
#include "api/request.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum {
    USUAL_TOKEN_BYTES = 8, /* more than prose or code averages */
    PIECE_BYTES = 64 << 10,
    TOKENS_PER_CUT = 64, /* more than cutting a text in two can add */
};

void request_init(Request *request, const ServedModel *model, uint64_t seed) {
    *request = (Request){
        .add_generation_prompt = true,
        .choices_per_prompt = 1,
        .sampling = model->sampling,
        .penalties = model->penalties,
        .max_tokens = model->max_tokens ?: INT_MAX,
        .skip_special_tokens = true,
    };
    request->sampling.seed = seed;
}

void request_free(Request *request) {
    json_decref(request->source);
    json_decref(request->variables);
    buffer_free(&request->repeated);
    json_decref(request->tools);
    json_decref(request->allowed_tools);
    json_decref(request->schema);
    json_decref(request->tool_origins);
    token_list_free(&request->end_tokens);
    images_free(&request->images);
    free(request->pattern);
    free(request->function);
    free(request->biases);
    for (size_t i = 0; i < request->prompt_count; i++)
        token_list_free(&request->prompts[i]);
    free(request->prompts);
    stop_strings_free(&request->stop_strings);
    for (size_t i = 0; i < request->stop_count; i++)
        buffer_free(&request->stops[i]);
    *request = (Request){0};
}

void request_release_chat(Request *request) {
    if (request->prompt_kind != PROMPT_MESSAGES)
        return;
    json_decref(request->source);
    json_decref(request->variables);
    request->source = request->variables = NULL;
    images_release_attachments(&request->images);
}

void request_add_prompts(Request *request, size_t count) {
    request->prompts = allocate(count, sizeof *request->prompts);
    request->prompt_count = count;
}

size_t request_choice_count(const Request *request) {
    return request->prompt_count * request->choices_per_prompt;
}

bool request_scores_prompt(const Request *request) {
    return (request->echo && request->logprobs) || request->prompt_logprobs;
}

int request_top_count(const Request *request) {
    return MAX(request->top_count, request->prompt_top_count);
}

/* ---- Tools and schemas */

AnswerRules request_rules(const Request *request, const ServedModel *model) {
    return (AnswerRules){.style = request->prompt_kind == PROMPT_MESSAGES ? model->style : (AnswerStyle){0},
                         .tools = request->tools,
                         .choice = request->tool_choice,
                         .function = request->function,
                         .allowed = request->allowed_tools,
                         .single_call = request->single_call,
                         .schema = request->schema,
                         .pattern = request->pattern,
                         .has_first_rules = request->has_first_rules};
}

/* For an error whose message starts with the parameter at fault. */
static bool reject_as(const Error *error, Problem *problem) {
    AUTO_FREE char *parameter = string_format("%.*s", (int)strcspn(error->message, ": "), error->message);
    return reject(problem, PROBLEM_INVALID, parameter, "%s", error->message);
}

bool request_check_rules(const Request *request, const ServedModel *model, Problem *problem) {
    const AnswerRules rules = request_rules(request, model);
    Error error;
    return answer_rules_check(&rules, &error) || reject_as(&error, problem);
}

bool request_constrain(const Request *request, const ServedModel *model, bool is_hurried,
                       Constraint **constraints, Problem *problem) {
    AnswerRules rules = request_rules(request, model);
    rules.is_hurried = is_hurried;
    const char *parameter = request->format_parameter
                                ?: request->tool_choice == TOOLS_AUTO ? "tools"
                                                                      : "tool_choice";
    if (model->end_token_count == 0)
        return reject(problem, PROBLEM_UNSUPPORTED, parameter,
                      "%s is not supported with this model: it has no end token", parameter);
    Error error;
    if (answer_constraints(&rules, model->tokenizer, &request->prompts[0], served_model_token_index(model),
                           constraints, request_choice_count(request), &error) ||
        error.kind == ERROR_UNAVAILABLE)
        return true;
    bool blames_tool = strncmp(error.message, "tools[", strlen("tools[")) == 0;
    if (blames_tool)
        return reject_as(&error, problem);
    /* The rules know the content's format by OpenAI's name, whichever the client used. */
    bool blames_format = strncmp(error.message, "response_format", strlen("response_format")) == 0;
    return reject(problem, PROBLEM_INVALID, parameter, "%s%s", blames_format ? parameter : "",
                  error.message + (blames_format ? strlen("response_format") : 0));
}

/* ---- Prompts */

static const char *prompt_parameter(const Request *request) {
    return request->prompt_kind == PROMPT_MESSAGES ? "messages" : "prompt";
}

/* To continue a message, this is put after its content, and the prompt is cut where it comes out. The space
 * shows whether the template trims the content. */
#define CUT_WORD "TPD_CONTINUES_HERE"
#define CUT_MARK CUT_WORD " "

static void mark_final_message(json_t *messages) {
    json_t *message = json_array_get(messages, json_array_size(messages) - 1);
    const json_t *content = json_member(message, "content");
    AUTO_BUFFER text = {0};
    if (json_is_string(content))
        buffer_append(&text, json_string_value(content), json_string_length(content));
    buffer_append_string(&text, CUT_MARK);
    json_object_set_new(message, "content", json_text(text.data, text.length));
}

static bool cut_at_mark(Buffer *text, Error *error) {
    const char *start = buffer_string(text), *last = NULL;
    for (const char *at = start; (at = memmem(at, start + text->length - at, CUT_WORD, strlen(CUT_WORD)));
         at++)
        last = at;
    if (!last)
        return fail(error, ERROR_INVALID,
                    "the final message cannot be continued: the chat template leaves it out");
    bool is_trimmed = last[strlen(CUT_WORD)] != ' ';
    while (is_trimmed && last > start && isspace((unsigned char)last[-1]))
        last--;
    buffer_truncate(text, last - start);
    return true;
}

static bool render_messages(Request *request, const ServedModel *model, time_t now, Buffer *text,
                            Error *error) {
    bool continues = request->continue_final_message;
    const TemplateLimits *limits = &model->limits[request->tools != NULL];
    json_auto_t *listed = json_copy(request->tools);
    for (size_t i = 0; i < request->unlisted_tools; i++)
        json_array_remove(listed, json_array_size(listed) - 1);
    json_auto_t *tools = conversation_tools(listed, limits);
    json_auto_t *variables = conversation_variables(json_member(model->defaults, "chat_template_kwargs"),
                                                    request->variables, limits);
    const ChatInput input = {.messages = request->source,
                             .tools = tools,
                             .variables = variables,
                             .add_generation_prompt = request->add_generation_prompt && !continues,
                             .now = now};
    if (continues)
        mark_final_message(request->source);
    if (!conversation_normalize(request->source, model->style.calls, limits, error))
        return false;
    images_show(&request->images, model, request->source);
    return chat_template_render(model->chat, &input, text, error) && (!continues || cut_at_mark(text, error));
}

/* Tokenizing megabytes takes seconds, and many times their size in memory. So a long text is first counted in
 * pieces, until it has filled the context twice. Its length alone would not tell: a tokenizer may drop text.
 */
static bool is_far_too_long(const ServedModel *model, const char *text, size_t length) {
    size_t context = model->context, most = 2 * context;
    if (length <= context * USUAL_TOKEN_BYTES)
        return false;
    AUTO_TOKENS tokens = {0};
    Error ignored;
    for (size_t at = 0; at + PIECE_BYTES < length && tokens.count <= most; at += PIECE_BYTES) {
        if (!tokenizer_encode(model->tokenizer, text + at, PIECE_BYTES, false, &tokens, &ignored))
            return false;
        most += TOKENS_PER_CUT;
    }
    return tokens.count > most;
}

static bool tokenize_text(const Request *request, const ServedModel *model, const char *text, size_t length,
                          TokenList *prompt, Problem *problem) {
    if (request->must_fit && is_far_too_long(model, text, length))
        return reject(
            problem, PROBLEM_TOO_LONG, prompt_parameter(request),
            "This model's maximum context length is %d tokens, but the prompt of %zu bytes has more "
            "than twice as many. Shorten the prompt.",
            model->context, length);
    Error error;
    return tokenizer_encode(model->tokenizer, text, length, request->add_special_tokens, prompt, &error) ||
           reject(problem, PROBLEM_INVALID, prompt_parameter(request), "%s", error.message);
}

static bool tokenize_messages(Request *request, const ServedModel *model, time_t now, Problem *problem) {
    AUTO_BUFFER text = {0};
    Error error;
    if (!images_open(&request->images, model, &request->cache_salt, request->must_fit, problem))
        return false;
    if (!render_messages(request, model, now, &text, &error))
        return reject(problem, PROBLEM_INVALID, "messages", "%s", error.message);
    images_spell(&request->images, model, &text);
    return tokenize_text(request, model, buffer_string(&text), text.length, &request->prompts[0], problem) &&
           images_expand(&request->images, model, &request->prompts[0], problem);
}

static bool tokenize_texts(Request *request, const ServedModel *model, Problem *problem) {
    for (size_t i = 0; i < request->prompt_count; i++) {
        const json_t *text = json_array_get(request->source, i);
        if (!tokenize_text(request, model, json_string_value(text), json_string_length(text),
                           &request->prompts[i], problem))
            return false;
    }
    return true;
}

bool request_tokenize(Request *request, const ServedModel *model, time_t now, Problem *problem) {
    if (request->prompt_kind == PROMPT_TOKENS)
        return true;
    if (!request_check_rules(request, model, problem))
        return false;
    return request->prompt_kind == PROMPT_MESSAGES ? tokenize_messages(request, model, now, problem)
                                                   : tokenize_texts(request, model, problem);
}

static bool fits(const Request *request, const TokenList *prompt, const ServedModel *model,
                 Problem *problem) {
    const char *parameter = prompt_parameter(request);
    size_t count = prompt->count;
    if (count == 0)
        return reject(problem, PROBLEM_INVALID, parameter, "the prompt is empty");

    /* Clients look for these words to know that they should shorten their history. */
    size_t wanted =
        request->cuts_max_tokens ? (size_t)MIN(request->max_tokens, 1) : (size_t)request->max_tokens;
    if (count + wanted > (size_t)model->context)
        return reject(problem, PROBLEM_TOO_LONG, parameter,
                      "This model's maximum context length is %d tokens, but the request needs %zu: %zu in "
                      "the prompt and %zu for the answer. Shorten the prompt or lower max_tokens.",
                      model->context, count + wanted, count, wanted);

    /* A tokenizer may have added tokens for which the model has no row. */
    for (size_t i = 0; i < count; i++)
        if (prompt->ids[i] >= model->vocabulary)
            return reject(problem, PROBLEM_INVALID, parameter,
                          "the prompt has token %d, but the model's vocabulary ends at %d", prompt->ids[i],
                          model->vocabulary - 1);
    return true;
}

/* An answer that is not streamed is in memory all at once. */
static bool whole_answer_fits(const Request *request, Problem *problem) {
    size_t tokens = 0;
    for (size_t i = 0; i < request->prompt_count; i++)
        tokens +=
            (request->echo || request->prompt_logprobs ? request->prompts[i].count : 0) + request->max_tokens;
    tokens *= (size_t)request->choices_per_prompt * (1 + request_top_count(request));
    return tokens <= MAX_WHOLE_TOKENS ||
           reject(
               problem, PROBLEM_INVALID, "stream",
               "the answer could have %zu tokens, counting every choice and alternative, but without stream "
               "the limit is %d; stream it, or lower max_tokens, n or logprobs",
               tokens, MAX_WHOLE_TOKENS);
}

bool request_fit(Request *request, const ServedModel *model, Problem *problem) {
    /* A step scores too few rows to hold a whole image. */
    if (request->images.spans.count > 0 && model->tower->rules.rows == ROWS_SEE_AHEAD &&
        request_scores_prompt(request))
        return reject(problem, PROBLEM_UNSUPPORTED, "prompt_logprobs",
                      "prompt_logprobs is not supported with this model's images");
    size_t longest = 0;
    for (size_t i = 0; i < request->prompt_count; i++) {
        if (!fits(request, &request->prompts[i], model, problem))
            return false;
        longest = MAX(longest, request->prompts[i].count);
    }
    request->max_tokens = MIN(request->max_tokens, model->context - (int)longest);
    return request->stream || whole_answer_fits(request, problem);
}
