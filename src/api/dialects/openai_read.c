/* OpenAI's chat completions and completions, with vLLM's additions, into a Request. */
#include <ctype.h>
#include <limits.h>
#include <math.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

#include "api/dialects/openai.h"
#include "api/fields.h"

enum {
    DEFAULT_COMPLETION_TOKENS = 16,
    MAX_CHOICES_PER_PROMPT = 128,
    MAX_BIAS = 100,
    MAX_BIASES = 16384,
};

/* ---- What would change the result but is not implemented */

static const Unsupported unsupported_in_sampling[] = {
    {"best_of", "[1]"},          {"typical_p", "[1]"},
    {"suffix", "[\"\"]"},        {"use_beam_search", "[false]"},
    {"prompt_embeds", "[]"},     {"truncate_prompt_tokens", "[]"},
    {"allowed_token_ids", "[]"}, {"bad_words", "[[]]"},
    {"guided_json", "[]"},       {"guided_regex", "[]"},
    {"guided_choice", "[]"},     {"guided_grammar", "[]"},
};

static bool is_harmless(const json_t *value, const Unsupported *entry) {
    json_auto_t *values = json_loads(entry->harmless, 0, NULL);
    for (size_t i = 0; i < json_array_size(values); i++) {
        const json_t *each = json_array_get(values, i);
        bool are_numbers = json_is_number(value) && json_is_number(each);
        if (are_numbers ? json_number_value(value) == json_number_value(each) : json_equal(value, each))
            return true;
    }
    return false;
}

bool openai_refuse_unsupported(const json_t *object, const Unsupported *table, size_t count,
                               Problem *problem) {
    for (const Unsupported *entry = table; entry < table + count; entry++) {
        const json_t *value = json_member(object, entry->key);
        if (value && !is_harmless(value, entry))
            return reject(problem, PROBLEM_UNSUPPORTED, entry->key,
                          "%s is not supported with this value; leave it out", entry->key);
    }
    return true;
}

/* ---- Prompts */

bool openai_read_prompt(const json_t *document, const ServedModel *model, Request *request,
                        Problem *problem) {
    json_t *prompt = json_member(document, "prompt");
    json_t *first = json_array_get(prompt, 0);
    bool is_list = json_is_string(first) || json_is_array(first);
    json_auto_t *list = is_list ? json_incref(prompt) : json_pack("[O?]", prompt);
    request->prompt_kind = json_is_array(is_list ? first : prompt) ? PROMPT_TOKENS : PROMPT_TEXT;
    if (json_array_size(list) > MAX_CHOICES)
        return reject(problem, PROBLEM_INVALID, "prompt", "prompt must have at most %d prompts", MAX_CHOICES);
    request_add_prompts(request, json_array_size(list));

    for (size_t i = 0; i < request->prompt_count; i++) {
        const json_t *each = json_array_get(list, i);
        if (request->prompt_kind == PROMPT_TEXT && !json_is_string(each))
            return reject(problem, PROBLEM_INVALID, "prompt",
                          "prompt must be a string, a list of token ids, or a list of either");
        if (request->prompt_kind == PROMPT_TOKENS &&
            !field_tokens(each, "prompt", model->vocabulary, &request->prompts[i], problem))
            return false;
    }
    if (request->prompt_kind == PROMPT_TEXT)
        request->source = json_incref(list);
    request->add_special_tokens = true;
    return field_boolean(document, "add_special_tokens", &request->add_special_tokens, problem);
}

/* ---- What both routes share */

bool openai_check_model(const json_t *document, const ServedModel *model, Problem *problem) {
    if (!json_member(document, "model"))
        return true;
    const char *name = json_member_string(document, "model");
    if (!name)
        return reject(problem, PROBLEM_INVALID, "model", "model must be a string");
    if (*name && !served_model_answers_to(model, name))
        return reject(problem, PROBLEM_NO_MODEL, "model",
                      "the model \"%.200s\" does not exist; this server has \"%.200s\". Its setting "
                      "served_name can list more names",
                      name, model->name);
    return true;
}

static bool read_seed(const json_t *document, Sampling *sampling, Problem *problem) {
    const json_t *seed = json_member(document, "seed");
    if (!seed)
        return true;
    double real = json_number_value(seed);
    if (!json_is_number(seed) || floor(real) != real)
        return reject(problem, PROBLEM_INVALID, "seed", "seed must be an integer");
    /* A seed beyond 63 bits arrives rounded. Its bits still give the same answer every time. */
    if (json_is_integer(seed))
        sampling->seed = (uint64_t)json_integer_value(seed);
    else if (fabs(real) < 0x1p63)
        sampling->seed = (uint64_t)(int64_t)real;
    else
        memcpy(&sampling->seed, &real, sizeof real);
    return true;
}

static bool read_sampling(const json_t *document, Request *request, Problem *problem) {
    Sampling *sampling = &request->sampling;
    if (!served_model_read_sampling(document, sampling, &request->penalties, problem))
        return false;
    /* A top_p of 0 still keeps the likeliest token. */
    sampling->top_k = sampling->top_p == 0 ? 1 : MAX(sampling->top_k, 0);
    return read_seed(document, sampling, problem);
}

static bool read_biases(const json_t *document, const ServedModel *model, Request *request,
                        Problem *problem) {
    json_t *biases = NULL;
    if (!field_object(document, "logit_bias", &biases, problem))
        return false;
    if (json_object_size(biases) > MAX_BIASES)
        return reject(problem, PROBLEM_INVALID, "logit_bias", "logit_bias must have at most %d tokens",
                      MAX_BIASES);
    request->biases = allocate(json_object_size(biases), sizeof *request->biases);
    const char *key;
    const json_t *bias;
    json_object_foreach (biases, key, bias) {
        char *end;
        long id = strtol(key, &end, 10);
        if (!isdigit((unsigned char)*key) || *end || id >= model->vocabulary)
            return reject(problem, PROBLEM_INVALID, "logit_bias",
                          "logit_bias: \"%.40s\" is not a token id: the vocabulary runs from 0 to %d", key,
                          model->vocabulary - 1);
        if (!json_is_number(bias) || fabs(json_number_value(bias)) > MAX_BIAS)
            return reject(problem, PROBLEM_INVALID, "logit_bias",
                          "logit_bias: each bias must be a number from %d to %d", -MAX_BIAS, MAX_BIAS);
        request->biases[request->bias_count++] = (LogitBias){(int32_t)id, (float)json_number_value(bias)};
    }
    return true;
}

static bool read_choices(const json_t *document, Request *request, Problem *problem) {
    if (!field_integer(document, "n", 1, MAX_CHOICES_PER_PROMPT, &request->choices_per_prompt, problem))
        return false;
    return request_choice_count(request) <= MAX_CHOICES ||
           reject(problem, PROBLEM_INVALID, "n", "n times the number of prompts must be at most %d",
                  MAX_CHOICES);
}

static bool add_stop(const json_t *stop, Request *request, Problem *problem) {
    size_t length = json_string_length(stop);
    if (!json_is_string(stop) || length > MAX_STOP_BYTES || request->stop_count == MAX_STOPS)
        return reject(problem, PROBLEM_INVALID, "stop",
                      "stop must be a string or a list of up to %d strings, each of up to %d bytes",
                      MAX_STOPS, MAX_STOP_BYTES);
    if (length > 0)
        buffer_append(&request->stops[request->stop_count++], json_string_value(stop), length);
    return true;
}

static bool read_stops(const json_t *document, Request *request, Problem *problem) {
    const json_t *stops = json_member(document, "stop");
    if (stops && !json_is_array(stops))
        return add_stop(stops, request, problem);
    for (size_t i = 0; i < json_array_size(stops); i++)
        if (!add_stop(json_array_get(stops, i), request, problem))
            return false;
    return true;
}

static bool read_end_tokens(const json_t *document, const ServedModel *model, Request *request,
                            Problem *problem) {
    const json_t *given = json_member(document, "stop_token_ids");
    if (json_array_size(given) > MAX_STOP_TOKENS)
        return reject(problem, PROBLEM_INVALID, "stop_token_ids",
                      "stop_token_ids must have at most %d tokens", MAX_STOP_TOKENS);
    if ((given && !field_tokens(given, "stop_token_ids", model->vocabulary, &request->end_tokens, problem)) ||
        !field_boolean(document, "ignore_eos", &request->ignore_eos, problem))
        return false;
    request->stop_token_count = request->end_tokens.count;
    /* A constraint allows nothing after its end token. */
    const AnswerRules rules = request_rules(request, model);
    if (!request->ignore_eos || answer_is_constrained(&rules))
        for (int i = 0; i < model->end_token_count; i++)
            token_list_append(&request->end_tokens, model->end_tokens[i]);
    return true;
}

static bool read_lengths(const json_t *document, int least_tokens, Request *request, Problem *problem) {
    /* A default is no demand of the client's. */
    request->cuts_max_tokens |=
        !json_member(document, "max_tokens") && !json_member(document, "max_completion_tokens");
    return field_integer(document, "max_tokens", least_tokens, INT_MAX, &request->max_tokens, problem) &&
           field_integer(document, "max_completion_tokens", least_tokens, INT_MAX, &request->max_tokens,
                         problem) &&
           field_integer(document, "min_tokens", 0, request->max_tokens, &request->min_tokens, problem);
}

static bool read_scheduling(const json_t *document, Request *request, Problem *problem) {
    const json_t *salt = json_member(document, "cache_salt");
    if (salt && json_string_length(salt) == 0)
        return reject(problem, PROBLEM_INVALID, "cache_salt",
                      "cache_salt must be a string that is not empty");
    _Static_assert(sizeof request->cache_salt.bytes == SHA256_DIGEST_LENGTH, "a salt is a digest");
    if (salt)
        SHA256((const uint8_t *)json_string_value(salt), json_string_length(salt), request->cache_salt.bytes);
    return field_integer(document, "priority", -INT_MAX, INT_MAX, &request->priority, problem);
}

static bool read_streaming(const json_t *document, Request *request, Problem *problem) {
    json_t *options = NULL;
    return field_boolean(document, "stream", &request->stream, problem) &&
           field_object(document, "stream_options", &options, problem) &&
           field_boolean(options, "include_usage", &request->include_usage, problem) &&
           (request->has_first_rules ||
            field_boolean(options, "continuous_usage_stats", &request->continuous_usage, problem));
}

/* As in vLLM, a stream has no place for them, and ignores a count of 0. */
static bool read_prompt_logprobs(const json_t *document, Request *request, Problem *problem) {
    if (!field_integer(document, "prompt_logprobs", 0, MAX_TOP_LOGPROBS, &request->prompt_top_count, problem))
        return false;
    request->prompt_logprobs = json_member(document, "prompt_logprobs") && !request->stream;
    return !request->stream || request->prompt_top_count == 0 ||
           reject(problem, PROBLEM_INVALID, "prompt_logprobs",
                  "prompt_logprobs cannot be streamed; leave out stream");
}

static bool read_options(const json_t *document, const ServedModel *model, int least_tokens, Request *request,
                         Problem *problem) {
    return openai_refuse_unsupported(document, unsupported_in_sampling, COUNT_OF(unsupported_in_sampling),
                                     problem) &&
           read_sampling(document, request, problem) && read_biases(document, model, request, problem) &&
           read_choices(document, request, problem) && openai_read_format(document, request, problem) &&
           read_stops(document, request, problem) && read_end_tokens(document, model, request, problem) &&
           read_lengths(document, least_tokens, request, problem) &&
           read_scheduling(document, request, problem) && read_streaming(document, request, problem) &&
           read_prompt_logprobs(document, request, problem) &&
           field_boolean(document, "include_stop_str_in_output", &request->includes_stop, problem) &&
           field_boolean(document, "skip_special_tokens", &request->skip_special_tokens, problem) &&
           field_boolean(document, "return_tokens_as_token_ids", &request->tokens_as_ids, problem);
}

/* Version 0.1.0 ignored these, whatever their values were. */
static json_t *as_it_was_read(const json_t *document, const Request *request) {
    static const char *const later_keys[] = {
        "cache_salt", "priority", "enable_thinking", "json_schema", "regex", "grammar", "ebnf"};
    json_t *copy = json_copy((json_t *)document);
    for (size_t i = 0; request->has_first_rules && i < COUNT_OF(later_keys); i++)
        json_object_del(copy, later_keys[i]);
    return copy;
}

/* ---- The two routes */

bool openai_read_chat(const json_t *given, const ServedModel *model, Request *request, Problem *problem) {
    json_auto_t *document = as_it_was_read(given, request);
    if (!openai_check_model(document, model, problem) ||
        !openai_read_messages(document, model, request, problem) ||
        !read_options(document, model, 1, request, problem) ||
        !field_boolean(document, "logprobs", &request->logprobs, problem) ||
        !field_integer(document, "top_logprobs", 0, MAX_TOP_LOGPROBS, &request->top_count, problem))
        return false;
    if (request->top_count > 0 && !request->logprobs)
        return reject(problem, PROBLEM_INVALID, "top_logprobs", "top_logprobs needs \"logprobs\": true");
    return true;
}

bool openai_read_completion(const json_t *given, const ServedModel *model, Request *request,
                            Problem *problem) {
    json_auto_t *document = as_it_was_read(given, request);
    const json_t *logprobs = json_member(document, "logprobs");
    request->logprobs = logprobs && !json_is_false(logprobs);
    request->max_tokens = model->max_tokens ?: DEFAULT_COMPLETION_TOKENS;
    return openai_check_model(document, model, problem) &&
           openai_read_prompt(document, model, request, problem) &&
           read_options(document, model, 0, request, problem) &&
           field_boolean(document, "echo", &request->echo, problem) &&
           (!request->logprobs ||
            field_integer(document, "logprobs", 0, MAX_TOP_LOGPROBS, &request->top_count, problem));
}
