/* OpenAI's chat completions and completions, with vLLM's additions, into a Request. */
#include <ctype.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api/dialects/openai.h"
#include "api/fields.h"

enum {
    DEFAULT_COMPLETION_TOKENS = 16,
    MAX_TEMPERATURE = 100,
    MAX_CHOICES_PER_PROMPT = 128,
    MAX_BIAS = 100,
    MAX_BIASES = 16384,
};

/* ---- What would change the result but is not implemented */

typedef struct Unsupported {
    const char *key;
    const char *harmless; /* a JSON list of the values that change nothing */
} Unsupported;

static const Unsupported unsupported_in_sampling[] = {
    {"best_of", "[1]"},
    {"typical_p", "[1]"},
    {"suffix", "[\"\"]"},
    {"min_tokens", "[0]"},
    {"stop_token_ids", "[[]]"},
    {"include_stop_str_in_output", "[false]"},
    {"use_beam_search", "[false]"},
    {"prompt_logprobs", "[]"},
    {"prompt_embeds", "[]"},
    {"truncate_prompt_tokens", "[]"},
    {"allowed_token_ids", "[]"},
    {"bad_words", "[[]]"},
    {"structured_outputs", "[]"},
    {"guided_json", "[]"},
    {"guided_regex", "[]"},
    {"guided_choice", "[]"},
    {"guided_grammar", "[]"},
};

static const Unsupported unsupported_in_chat[] = {
    {"functions", "[[]]"},          {"function_call", "[\"none\", \"auto\"]"},
    {"modalities", "[[\"text\"]]"}, {"audio", "[]"},
    {"web_search_options", "[]"},   {"documents", "[[]]"},
    {"chat_template", "[]"},        {"echo", "[false]"},
};

static const Unsupported unsupported_in_completion[] = {
    {"response_format", "[{\"type\": \"text\"}]"},
};

static const Unsupported unsupported_in_message[] = {
    {"function_call", "[]"},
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

static bool refuse_unsupported(const json_t *object, const Unsupported *table, size_t count,
                               Problem *problem) {
    for (const Unsupported *entry = table; entry < table + count; entry++) {
        const json_t *value = json_member(object, entry->key);
        if (value && !is_harmless(value, entry))
            return reject(problem, PROBLEM_UNSUPPORTED, entry->key,
                          "%s is not supported with this value; leave it out", entry->key);
    }
    return true;
}

/* ---- Messages */

static bool append_part(const json_t *part, Buffer *text, Problem *problem) {
    const char *type = json_member_string(part, "type");
    if (type && strcmp(type, "text") != 0 && strcmp(type, "refusal") != 0)
        return reject(problem, PROBLEM_UNSUPPORTED, "content",
                      "content of type \"%.40s\" is not supported; tpd serves only text", type);
    const json_t *words = type ? json_member(part, type) : part;
    if (!json_is_string(words))
        return reject(problem, PROBLEM_INVALID, "content",
                      "content must have parts like {\"type\": \"text\", \"text\": \"...\"}");
    buffer_append(text, json_string_value(words), json_string_length(words));
    return true;
}

/* Templates expect a string. Parts are joined with line breaks. */
static bool flatten_content(json_t *message, Problem *problem) {
    const json_t *content = json_member(message, "content");
    if (json_is_string(content))
        return true;
    if (content && !json_is_array(content))
        return reject(problem, PROBLEM_INVALID, "content", "content must be a string or a list of parts");
    AUTO_BUFFER text = {0};
    for (size_t i = 0; i < json_array_size(content); i++) {
        if (i > 0)
            buffer_append_byte(&text, '\n');
        if (!append_part(json_array_get(content, i), &text, problem))
            return false;
    }
    json_object_set_new(message, "content", json_stringn_nocheck(buffer_string(&text), text.length));
    return true;
}

/* Rewrites a message into the form that templates are written for. */
static bool normalize_message(json_t *message, Problem *problem) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    int role = -1;
    if (!field_choice(message, "role", roles, COUNT_OF(roles), &role, problem))
        return false;
    if (role < 0)
        return reject(problem, PROBLEM_INVALID, "role", "role is required");
    if (!refuse_unsupported(message, unsupported_in_message, COUNT_OF(unsupported_in_message), problem))
        return false;
    if (strcmp(roles[role], "developer") == 0)
        json_object_set_new(message, "role", json_string("system"));
    if (strcmp(roles[role], "assistant") != 0 && !json_member(message, "content"))
        return reject(problem, PROBLEM_INVALID, "content", "content is required");

    /* Templates ask whether a key is there, not whether it is empty. */
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe (message, next, key, value)
        if (json_is_null(value))
            json_object_del(message, key);
    return flatten_content(message, problem);
}

static bool read_template_variables(const json_t *document, Request *request, Problem *problem) {
    json_t *given = NULL;
    if (!field_object(document, "chat_template_kwargs", &given, problem))
        return false;
    request->variables = given ? json_incref(given) : json_object();
    json_t *effort = json_member(document, "reasoning_effort");
    if (json_is_string(effort))
        json_object_set(request->variables, "reasoning_effort", effort);
    return true;
}

bool openai_read_messages(const json_t *document, Request *request, Problem *problem) {
    json_t *messages = json_member(document, "messages");
    if (json_array_size(messages) == 0)
        return reject(problem, PROBLEM_INVALID, "messages",
                      "messages must be a list of at least one message");
    for (size_t i = 0; i < json_array_size(messages); i++) {
        Problem inner;
        if (!normalize_message(json_array_get(messages, i), &inner)) {
            AUTO_FREE char *parameter = string_format("messages[%zu].%s", i, inner.parameter);
            return reject(problem, inner.kind, parameter, "messages[%zu].%s", i, inner.message);
        }
    }
    request->prompt_kind = PROMPT_MESSAGES;
    request->source = json_incref(messages);
    request_add_prompts(request, 1);
    return refuse_unsupported(document, unsupported_in_chat, COUNT_OF(unsupported_in_chat), problem) &&
           read_template_variables(document, request, problem) &&
           openai_read_tools(document, request, problem) &&
           field_boolean(document, "continue_final_message", &request->continue_final_message, problem) &&
           field_boolean(document, "add_generation_prompt", &request->add_generation_prompt, problem) &&
           field_boolean(document, "add_special_tokens", &request->add_special_tokens, problem);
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
    if (*name && strcmp(name, model->name) != 0)
        return reject(problem, PROBLEM_NO_MODEL, "model",
                      "the model \"%.200s\" does not exist; this server has \"%s\"", name, model->name);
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

static bool read_sampling(const json_t *document, Sampling *sampling, Problem *problem) {
    if (!field_number(document, "temperature", 0, MAX_TEMPERATURE, &sampling->temperature, problem) ||
        !field_number(document, "top_p", 0, 1, &sampling->top_p, problem) ||
        !field_number(document, "min_p", 0, 1, &sampling->min_p, problem) ||
        !field_integer(document, "top_k", -1, INT_MAX, &sampling->top_k, problem))
        return false;
    /* Both -1 and 0 mean no top_k; a top_p of 0 still keeps the likeliest token. */
    sampling->top_k = sampling->top_p == 0 ? 1 : MAX(sampling->top_k, 0);
    return read_seed(document, sampling, problem);
}

static bool read_penalties(const json_t *document, Penalties *penalties, Problem *problem) {
    return field_number(document, "presence_penalty", -2, 2, &penalties->presence, problem) &&
           field_number(document, "frequency_penalty", -2, 2, &penalties->frequency, problem) &&
           field_number(document, "repetition_penalty", 0.01, 100, &penalties->repetition, problem);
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

static bool read_options(const json_t *document, const ServedModel *model, int least_tokens, Request *request,
                         Problem *problem) {
    json_t *stream_options = NULL;
    return refuse_unsupported(document, unsupported_in_sampling, COUNT_OF(unsupported_in_sampling),
                              problem) &&
           read_sampling(document, &request->sampling, problem) && read_stops(document, request, problem) &&
           read_penalties(document, &request->penalties, problem) &&
           read_biases(document, model, request, problem) && read_choices(document, request, problem) &&
           field_integer(document, "max_tokens", least_tokens, INT_MAX, &request->max_tokens, problem) &&
           field_integer(document, "max_completion_tokens", least_tokens, INT_MAX, &request->max_tokens,
                         problem) &&
           field_boolean(document, "ignore_eos", &request->ignore_eos, problem) &&
           field_boolean(document, "skip_special_tokens", &request->skip_special_tokens, problem) &&
           field_boolean(document, "return_tokens_as_token_ids", &request->tokens_as_ids, problem) &&
           field_boolean(document, "stream", &request->stream, problem) &&
           field_object(document, "stream_options", &stream_options, problem) &&
           field_boolean(stream_options, "include_usage", &request->include_usage, problem);
}

/* ---- The two routes */

bool openai_read_chat(const json_t *document, const ServedModel *model, Request *request, Problem *problem) {
    if (!openai_check_model(document, model, problem) || !openai_read_messages(document, request, problem) ||
        !read_options(document, model, 1, request, problem) ||
        !field_boolean(document, "logprobs", &request->logprobs, problem) ||
        !field_integer(document, "top_logprobs", 0, MAX_TOP_LOGPROBS, &request->top_count, problem))
        return false;
    if (request->top_count > 0 && !request->logprobs)
        return reject(problem, PROBLEM_INVALID, "top_logprobs", "top_logprobs needs \"logprobs\": true");
    return true;
}

bool openai_read_completion(const json_t *document, const ServedModel *model, Request *request,
                            Problem *problem) {
    const json_t *logprobs = json_member(document, "logprobs");
    request->logprobs = logprobs && !json_is_false(logprobs);
    request->max_tokens = DEFAULT_COMPLETION_TOKENS;
    return openai_check_model(document, model, problem) &&
           openai_read_prompt(document, model, request, problem) &&
           refuse_unsupported(document, unsupported_in_completion, COUNT_OF(unsupported_in_completion),
                              problem) &&
           read_options(document, model, 0, request, problem) &&
           field_boolean(document, "echo", &request->echo, problem) &&
           (!request->logprobs ||
            field_integer(document, "logprobs", 0, MAX_TOP_LOGPROBS, &request->top_count, problem));
}
