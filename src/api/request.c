/* From a request's messages or text to a prompt that fits. */
#include "api/request.h"

void request_init(Request *request, const ServedModel *model, uint64_t seed) {
    *request = (Request){
        .add_generation_prompt = true,
        .sampling = model->sampling,
        .max_tokens = UNLIMITED_TOKENS,
        .skip_special_tokens = true,
    };
    request->sampling.seed = seed;
}

void request_free(Request *request) {
    json_decref(request->source);
    json_decref(request->variables);
    token_list_free(&request->prompt);
    for (size_t i = 0; i < request->stop_count; i++)
        buffer_free(&request->stops[i]);
    *request = (Request){0};
}

static const char *prompt_parameter(const Request *request) {
    return request->prompt_kind == PROMPT_MESSAGES ? "messages" : "prompt";
}

static bool write_prompt(const Request *request, const ServedModel *model, time_t now, Buffer *text,
                         Error *error) {
    if (request->prompt_kind == PROMPT_TEXT) {
        buffer_append(text, json_string_value(request->source), json_string_length(request->source));
        return true;
    }
    const ChatInput input = {.messages = request->source,
                             .variables = request->variables,
                             .add_generation_prompt = request->add_generation_prompt,
                             .now = now};
    return chat_template_render(model->chat, &input, text, error);
}

bool request_tokenize(Request *request, const ServedModel *model, time_t now, Problem *problem) {
    if (request->prompt_kind == PROMPT_TOKENS)
        return true;
    AUTO_BUFFER text = {0};
    Error error;
    if (!write_prompt(request, model, now, &text, &error) ||
        !tokenizer_encode(model->tokenizer, buffer_string(&text), text.length, request->add_special_tokens,
                          &request->prompt, &error))
        return reject(problem, PROBLEM_INVALID, prompt_parameter(request), "%s", error.message);
    return true;
}

bool request_fit(Request *request, const ServedModel *model, Problem *problem) {
    const char *parameter = prompt_parameter(request);
    size_t count = request->prompt.count;
    if (count == 0)
        return reject(problem, PROBLEM_INVALID, parameter, "the prompt is empty");

    /* Clients look for these words to know that they should shorten their history. */
    size_t wanted = request->max_tokens == UNLIMITED_TOKENS ? 1 : (size_t)request->max_tokens;
    if (count + wanted > (size_t)model->context)
        return reject(problem, PROBLEM_TOO_LONG, parameter,
                      "This model's maximum context length is %d tokens, but the request needs %zu: %zu in "
                      "the prompt and %zu for the answer. Shorten the prompt or lower max_tokens.",
                      model->context, count + wanted, count, wanted);
    if (request->max_tokens == UNLIMITED_TOKENS)
        request->max_tokens = model->context - (int)count;

    /* A tokenizer may have added tokens for which the model has no row. */
    for (size_t i = 0; i < count; i++)
        if (request->prompt.ids[i] >= model->vocabulary)
            return reject(problem, PROBLEM_INVALID, parameter,
                          "the prompt has token %d, but the model's vocabulary ends at %d",
                          request->prompt.ids[i], model->vocabulary - 1);
    return true;
}

bool request_scores_prompt(const Request *request) {
    return request->echo && request->logprobs;
}
