/* The served model's defaults, and the index that constrained output needs. */
#include "api/served_model.h"

void served_model_complete(ServedModel *model, const GenerationDefaults *defaults, int context) {
    model->context = context;
    model->style = answer_style_of(model->chat);
    model->sampling = defaults->sampling;
    model->penalties.repetition = defaults->repetition_penalty;
    for (int i = 0; i < defaults->end_token_count; i++)
        model->end_tokens[model->end_token_count++] = defaults->end_tokens[i];
    if (tokenizer_end_token(model->tokenizer) >= 0)
        model->end_tokens[model->end_token_count++] = tokenizer_end_token(model->tokenizer);
}

void served_model_free(ServedModel *model) {
    if (model->token_index)
        token_index_free(model->token_index);
    if (model->tokenizer)
        tokenizer_free(model->tokenizer);
    if (model->chat)
        chat_template_free(model->chat);
}

/* Built on demand, so that a restart does not wait for it. It is a cache: the model stays const to callers.
 */
TokenIndex *served_model_token_index(const ServedModel *model) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    if (!model->token_index)
        ((ServedModel *)model)->token_index =
            token_index_new(model->tokenizer, model->vocabulary, model->end_tokens, model->end_token_count);
    pthread_mutex_unlock(&mutex);
    return model->token_index;
}
