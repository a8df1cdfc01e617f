/* The model as the routes see it. Once the daemon is ready, any thread may read it. */
#pragma once

#include "tpd/answer.h"
#include "tpd/checkpoint.h"
#include "tpd/sched.h"

typedef struct ServedModel {
    const char *name;
    uint64_t content; /* checkpoint_content() */
    Tokenizer *tokenizer;
    ChatTemplate *chat;
    AnswerStyle style;
    int vocabulary;
    int context;
    Sampling sampling; /* the defaults */
    Penalties penalties;
    int32_t end_tokens[MAX_END_TOKENS + 1];
    int end_token_count;
    TokenIndex *token_index; /* only through served_model_token_index() */
} ServedModel;

/* Fills in the rest, once the tokenizer and the template are loaded. */
void served_model_complete(ServedModel *model, const GenerationDefaults *defaults, int context);
/* After every constraint has been freed. */
void served_model_free(ServedModel *model);
/* The first call builds it, which is too slow for the loop. The model must have an end token. */
TokenIndex *served_model_token_index(const ServedModel *model);
