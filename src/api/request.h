/* What a client asks for, whichever wire format it used. Any one thread at a time. */
#pragma once

#include "api/images.h"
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
    MAX_STOP_TOKENS = 256,
};

typedef struct Request {
    /* Version 0.1.0 began its answer, which must go on by that version's rules. Set before it is read. */
    bool has_first_rules;

    PromptKind prompt_kind;
    json_t *source;    /* the messages, or a list of texts */
    json_t *variables; /* for the template, or NULL */
    bool add_generation_prompt;
    bool continue_final_message;
    bool add_special_tokens;
    bool must_fit;      /* the context; a request that only counts tokens need not */
    TokenList *prompts; /* a chat has one */
    size_t prompt_count;
    Images images; /* a chat's */
    int choices_per_prompt;

    /* For a chat. See AnswerRules. */
    json_t *tools;
    size_t unlisted_tools; /* so many at the end may be called, but the template does not get them */
    ToolChoice tool_choice;
    char *function;
    json_t *allowed_tools;
    bool single_call;
    json_t *schema;
    char *pattern;
    const char *format_parameter; /* the one that gave `schema` or `pattern` */
    json_t *tool_origins;         /* for Responses; see responses.h */

    Sampling sampling;
    Penalties penalties;
    LogitBias *biases;
    int bias_count;
    int max_tokens;
    bool cuts_max_tokens; /* to what the context has left, instead of refusing it */
    int min_tokens;
    bool ignore_eos;
    Buffer stops[MAX_STOPS];
    size_t stop_count;
    StopStrings stop_strings; /* made of those, for the replies */
    TokenList end_tokens;     /* the client's stop tokens, then those of the model that apply */
    size_t stop_token_count;
    bool includes_stop; /* the text has the string or the client's token that ended it */
    int priority;
    CacheSalt cache_salt;

    Buffer repeated; /* members that the answer repeats, as JSON, each after a comma */
    bool stream;
    bool include_usage;
    bool continuous_usage;
    bool echo;
    bool skip_special_tokens;
    bool logprobs;
    int top_count;
    bool prompt_logprobs;
    int prompt_top_count;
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
/* Checks that each prompt and its answer fit the context, and that a whole answer is not too large. Cuts
 * `max_tokens` if it may. */
bool request_fit(Request *request, const ServedModel *model, Problem *problem);
/* Makes a fresh constraint for each choice of a request that needs them. Too slow for the loop. In a hurry,
 * it makes none from a grammar that would take long. */
bool request_constrain(const Request *request, const ServedModel *model, bool is_hurried,
                       Constraint **constraints, Problem *problem);
/* The prompt's own log-probabilities are wanted. */
bool request_scores_prompt(const Request *request);
/* How many alternatives the engine must give with each token. */
int request_top_count(const Request *request);
