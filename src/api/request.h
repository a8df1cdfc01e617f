/* What a client asks for, whichever wire format it used. Any one thread at a time. */
#pragma once

#include "api/problem.h"
#include "tpd/checkpoint.h"
#include "tpd/text.h"

/* The model as the routes see it. It never changes once the daemon is ready. */
typedef struct ServedModel {
    const char *name;
    uint64_t fingerprint;
    Tokenizer *tokenizer;
    ChatTemplate *chat;
    int vocabulary;
    int context;
    Sampling sampling; /* the defaults */
    int32_t end_tokens[MAX_END_TOKENS + 1];
    int end_token_count;
} ServedModel;

typedef enum PromptKind {
    PROMPT_MESSAGES,
    PROMPT_TEXT,
    PROMPT_TOKENS,
} PromptKind;

enum {
    MAX_STOPS = 64,
    MAX_STOP_BYTES = 4096,
    UNLIMITED_TOKENS = -1,
};

typedef struct Request {
    PromptKind prompt_kind;
    json_t *source;    /* the messages, or the text */
    json_t *variables; /* for the template, or NULL */
    bool add_generation_prompt;
    bool add_special_tokens;
    TokenList prompt;

    Sampling sampling;
    int max_tokens;
    bool ignore_eos;
    Buffer stops[MAX_STOPS];
    size_t stop_count;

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

/* Fills in `prompt` from the messages or the text. */
bool request_tokenize(Request *request, const ServedModel *model, time_t now, Problem *problem);
/* Checks that the prompt and the answer fit the context, and settles an unlimited `max_tokens`. */
bool request_fit(Request *request, const ServedModel *model, Problem *problem);
/* The prompt's own log-probabilities are wanted. */
bool request_scores_prompt(const Request *request);
