/* A request's defaults and the end tokens, from generation_config.json and config.json. */
#include <limits.h>

#include "checkpoint/hf_config.h"

static bool add_end_token(const json_t *value, int vocabulary, GenerationDefaults *defaults, Error *error) {
    if (!json_is_integer(value))
        return fail(error, ERROR_INVALID, "eos_token_id must be an integer or a list of integers");
    json_int_t id = json_integer_value(value);
    bool needed = id >= 0 && id < vocabulary; /* any other is never drawn */
    for (int i = 0; i < defaults->end_token_count; i++)
        needed = needed && defaults->end_tokens[i] != id;
    if (!needed)
        return true;
    if (defaults->end_token_count == MAX_END_TOKENS)
        return fail(error, ERROR_INVALID, "eos_token_id lists more than %d tokens", MAX_END_TOKENS);
    defaults->end_tokens[defaults->end_token_count++] = (int32_t)id;
    return true;
}

static bool add_end_tokens(const json_t *file, int vocabulary, GenerationDefaults *defaults, Error *error) {
    const json_t *ids = json_member(file, "eos_token_id");
    if (!json_is_array(ids))
        return !ids || add_end_token(ids, vocabulary, defaults, error);
    for (size_t i = 0; i < json_array_size(ids); i++)
        if (!add_end_token(json_array_get(ids, i), vocabulary, defaults, error))
            return false;
    return true;
}

bool hf_config_generation(const json_t *config, const json_t *generation, int vocabulary,
                          GenerationDefaults *defaults, Error *error) {
    *defaults = (GenerationDefaults){.sampling = {.temperature = 1, .top_p = 1}, .repetition_penalty = 1};
    Sampling *sampling = &defaults->sampling;
    int top_k = 0;
    bool valid =
        json_read_number(generation, "temperature", 0, 1e6, &sampling->temperature, error) &&
        json_read_number(generation, "top_p", 0, 1, &sampling->top_p, error) &&
        json_read_number(generation, "min_p", 0, 1, &sampling->min_p, error) &&
        json_read_number(generation, "repetition_penalty", 0.01, 100, &defaults->repetition_penalty, error) &&
        json_read_integer(generation, "top_k", -1, INT_MAX, &top_k, error) &&
        add_end_tokens(generation, vocabulary, defaults, error);
    if (!valid)
        return fail_in(error, "generation_config.json");
    sampling->top_k = MAX(top_k, 0);
    if (json_is_false(json_member(generation, "do_sample")))
        sampling->temperature = 0;
    return (add_end_tokens(config, vocabulary, defaults, error) &&
            add_end_tokens(hf_config_text(config), vocabulary, defaults, error)) ||
           fail_in(error, "config.json");
}
