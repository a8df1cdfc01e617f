/* What a client asks for, whichever wire format it used. Any one thread at a time. */
#pragma once

#include "api/problem.h"
#include "api/served_model.h"

typedef enum PromptKind {
    PROMPT_MESSAGES,
    PROMPT_TEXT,
    PROMPT_TOKENS,
} PromptKind;

enum {
    MAX_STOPS = 64,
    MAX_STOP_BYTES = 4096,
    MAX_CHOICES = 256,          /* of all prompts together */
    MAX_WHOLE_TOKENS = 1 << 24, /* in an answer that is not streamed, with their alternatives */
    UNLIMITED_TOKENS = -1,
};

typedef struct Request {
    PromptKind prompt_kind;
    json_t *source;    /* the messages, or a list of texts */
    json_t *variables; /* for the template, or NULL */
    bool add_generation_prompt;
    bool continue_final_message;
    bool add_special_tokens;
    bool must_fit;      /* the context; a request that only counts tokens need not */
    TokenList *prompts; /* a chat has one */
    size_t prompt_count;
    int choices_per_prompt;

    /* For a chat. See AnswerRules. */
    json_t *tools;
    ToolChoice tool_choice;
    char *function;
    bool single_call;
    json_t *schema;

    Sampling sampling;
    Penalties penalties;
    LogitBias *biases;
    int bias_count;
    int max_tokens;
    bool ignore_eos;
    Buffer stops[MAX_STOPS];
    size_t stop_count;

    Buffer repeated; /* members that the answer repeats, as JSON, each after a comma */
    bool stream;
    bool include_usage;
    bool echo;
    bool skip_special_tokens;
    bool logprobs;
    int top_count;
    bool tokens_as_ids;
} Request;

/* The model's defaults, with this seed. */
void request_init(Request *request, const ServedModel *model, uint64_t seed);
void request_free(Request *request);
#define AUTO_REQUEST CLEANUP(request_free) Request
/* Frees what only the chat template reads. As a tree it can be a hundred times the size of the body. */
void request_release_chat(Request *request);

/* Makes room for so many prompts, all empty. */
void request_add_prompts(Request *request, size_t count);
size_t request_choice_count(const Request *request);
/* They point into the request. */
AnswerRules request_rules(const Request *request, const ServedModel *model);
bool request_check_rules(const Request *request, const ServedModel *model, Problem *problem);

/* Checks the rules, and fills in `prompts` from the messages or the texts. */
bool request_tokenize(Request *request, const ServedModel *model, time_t now, Problem *problem);
/* Checks that each prompt and its answer fit the context, and that a whole answer is not too large. Settles
 * an unlimited `max_tokens`. */
bool request_fit(Request *request, const ServedModel *model, Problem *problem);
/* Makes a fresh constraint for each choice, if the request needs them. Too slow for the loop. */
bool request_constrain(const Request *request, const ServedModel *model, Constraint **constraints,
                       Problem *problem);
/* The prompt's own log-probabilities are wanted. */
bool request_scores_prompt(const Request *request);
