/* The served model's names, template and defaults, and the index that constrained output needs. */
#include "api/served_model.h"

#include <limits.h>
#include <string.h>
#include <xxhash.h>

#include "api/fields.h"

enum {
    MAX_TEMPERATURE = 100
};

uint64_t served_model_template_digest(const Config *config) {
    AUTO_BUFFER source = {0};
    Error ignored; /* loading reports it */
    bool is_read =
        config->chat_template && file_read(config->chat_template, MAX_TEMPLATE_BYTES, &source, &ignored);
    return is_read ? XXH3_64bits(source.data, source.length) : 0;
}

void served_model_init(ServedModel *model, const Config *config, const Checkpoint *checkpoint) {
    *model = (ServedModel){.name = json_string_value(json_array_get(config->served_name, 0)),
                           .names = config->served_name,
                           .defaults = config->defaults,
                           .content = checkpoint_content(checkpoint),
                           .template_digest = served_model_template_digest(config),
                           .vocabulary = checkpoint_architecture(checkpoint)->vocabulary};
}

bool served_model_answers_to(const ServedModel *model, const char *name) {
    for (size_t i = 1; i < json_array_size(model->names); i++) {
        const char *other = json_string_value(json_array_get(model->names, i));
        size_t last = strlen(other) - 1;
        if (other[last] == '*' ? strncmp(name, other, last) == 0 : strcmp(name, other) == 0)
            return true;
    }
    return strcmp(name, model->name) == 0;
}

/* ---- Defaults */

bool served_model_read_sampling(const json_t *object, Sampling *sampling, Penalties *penalties,
                                Problem *problem) {
    return field_number(object, "temperature", 0, MAX_TEMPERATURE, &sampling->temperature, problem) &&
           field_number(object, "top_p", 0, 1, &sampling->top_p, problem) &&
           field_number(object, "min_p", 0, 1, &sampling->min_p, problem) &&
           field_integer(object, "top_k", -1, INT_MAX, &sampling->top_k, problem) &&
           field_number(object, "presence_penalty", -2, 2, &penalties->presence, problem) &&
           field_number(object, "frequency_penalty", -2, 2, &penalties->frequency, problem) &&
           field_number(object, "repetition_penalty", 0.01, 100, &penalties->repetition, problem);
}

static bool read_defaults(ServedModel *model, Problem *problem) {
    static const char known[] = "temperature, top_p, top_k, min_p, presence_penalty, frequency_penalty, "
                                "repetition_penalty, max_tokens, chat_template_kwargs";
    AUTO_FREE char *list = string_format(", %s,", known);
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)model->defaults, key, value) {
        AUTO_FREE char *item = string_format(", %s,", key);
        if (!strstr(list, item))
            return reject(problem, PROBLEM_INVALID, "", "unknown key \"%.128s\"; it takes %s", key, known);
    }
    return served_model_read_sampling(model->defaults, &model->sampling, &model->penalties, problem) &&
           field_integer(model->defaults, "max_tokens", 1, INT_MAX, &model->max_tokens, problem) &&
           field_object(model->defaults, "chat_template_kwargs", &value, problem);
}

static bool renders_with(const ServedModel *model, json_t *defaults, Error *error) {
    json_auto_t *messages = json_pack("[{ss ss}]", "role", "user", "content", "Hello");
    json_auto_t *variables = conversation_variables(defaults, NULL, &model->limits[false]);
    const ChatInput input = {.messages = messages, .variables = variables, .add_generation_prompt = true};
    AUTO_BUFFER prompt = {0};
    return chat_template_render(model->chat, &input, &prompt, error);
}

/* ---- Loading */

bool served_model_load_template(ServedModel *model, const char *folder, const char *file, Error *error) {
    Problem problem;
    if (!read_defaults(&(ServedModel){.defaults = model->defaults}, &problem))
        return fail(error, ERROR_INVALID, "\"defaults\": %s", problem.message);
    model->chat = chat_template_load_with(folder, file, error);
    if (!model->chat)
        return false;

    model->style = answer_style_of(model->chat);
    json_t *variables = json_member(model->defaults, "chat_template_kwargs");
    for (size_t with_tools = 0; with_tools < COUNT_OF(model->limits); with_tools++)
        model->limits[with_tools] = conversation_probe(model->chat, variables, with_tools);
    return !renders_with(model, NULL, error) || renders_with(model, variables, error) ||
           fail_in(error, "\"defaults\": chat_template_kwargs");
}

void served_model_complete(ServedModel *model, const GenerationDefaults *defaults, int context) {
    model->context = context;
    model->sampling = defaults->sampling;
    model->penalties.repetition = defaults->repetition_penalty;
    read_defaults(model, &(Problem){0}); /* they were checked with the template */
    for (int i = 0; i < defaults->end_token_count; i++)
        model->end_tokens[model->end_token_count++] = defaults->end_tokens[i];
    if (tokenizer_end_token(model->tokenizer) >= 0)
        model->end_tokens[model->end_token_count++] = tokenizer_end_token(model->tokenizer);
    model->end_token_count +=
        answer_end_tokens(model->style, model->tokenizer, model->end_tokens + model->end_token_count);
}

static bool template_takes_parts(const ServedModel *model, const char *token) {
    json_auto_t *messages = json_pack("[{ss s[{ss} {ss ss}]}]", "role", "user", "content", "type", "image",
                                      "type", "text", "text", "Hello");
    const ChatInput input = {.messages = messages, .add_generation_prompt = true};
    AUTO_BUFFER prompt = {0};
    return chat_template_render(model->chat, &input, &prompt, &(Error){0}) &&
           strstr(buffer_string(&prompt), token) && strstr(buffer_string(&prompt), "Hello");
}

void served_model_use_tower(ServedModel *model, const TowerSpec *tower, const char *why_not) {
    error_set(&model->no_tower, ERROR_INVALID, "%s", why_not ?: "");
    if (!tower)
        return;
    const char *token = tower->words.token;
    AUTO_TOKENS ids = {0};
    if (!tokenizer_encode(model->tokenizer, token, strlen(token), false, &ids, &(Error){0}) ||
        ids.count != 1) {
        error_set(&model->no_tower, ERROR_INVALID, "the tokenizer has no token %s", token);
        log_warning("images are off: %s", model->no_tower.message);
        return;
    }
    model->tower = tower;
    model->image_token = ids.ids[0];
    model->takes_image_parts = template_takes_parts(model, token);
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
