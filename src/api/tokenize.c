/* /tokenize and /detokenize, on a worker. */
#include "api/dialects/json_writer.h"
#include "api/dialects/openai.h"
#include "api/fields.h"
#include "api/routes.h"

bool route_tokenize(const ServedModel *model, const json_t *document, Buffer *json, Problem *problem) {
    AUTO_REQUEST request;
    request_init(&request, model, 0);
    if (!openai_check_model(document, model, problem))
        return false;
    bool is_read = json_member(document, "messages")
                       ? openai_read_messages(document, model, &request, problem)
                       : openai_read_prompt(document, model, &request, problem);
    if (!is_read || !request_tokenize(&request, model, time(NULL), problem))
        return false;
    if (request.prompt_count > 1)
        return reject(problem, PROBLEM_INVALID, "prompt", "prompt must be one text, not a list");

    buffer_printf(json, "{\"count\":%zu,\"max_model_len\":%d,\"tokens\":[", request.prompts->count,
                  model->context);
    for (size_t i = 0; i < request.prompts->count; i++) {
        json_write_separate(json);
        json_write_integer(json, request.prompts->ids[i]);
    }
    buffer_append_string(json, "]}");
    return true;
}

bool route_detokenize(const ServedModel *model, const json_t *document, Buffer *json, Problem *problem) {
    int vocabulary = MAX(model->vocabulary, tokenizer_size(model->tokenizer));
    AUTO_TOKENS tokens = {0};
    if (!openai_check_model(document, model, problem) ||
        !field_tokens(json_member(document, "tokens"), "tokens", vocabulary, &tokens, problem))
        return false;

    Detokenizer detokenizer = {.tokenizer = model->tokenizer, .at_start = true};
    AUTO_BUFFER text = {0};
    for (size_t i = 0; i < tokens.count; i++)
        detokenizer_push(&detokenizer, tokens.ids[i], &text);
    detokenizer_flush(&detokenizer, &text);
    buffer_append_string(json, "{\"prompt\":");
    json_write_text(json, text.data, text.length);
    buffer_append_byte(json, '}');
    return true;
}
