/* The model as the routes see it. Once the daemon is ready, any thread may read it. */
#pragma once

#include "api/problem.h"
#include "tpd/checkpoint.h"
#include "tpd/config.h"
#include "tpd/conversation.h"
#include "tpd/sched.h"

typedef struct ServedModel {
    const char *name;
    const json_t *names;    /* `served_name`, of which `name` is the first */
    const json_t *defaults; /* the operator's, or NULL */
    uint64_t content;       /* checkpoint_content() */
    uint64_t template_digest;
    Tokenizer *tokenizer;
    ChatTemplate *chat;
    AnswerStyle style;
    TemplateLimits limits[2]; /* for requests without tools, and with them */
    int vocabulary;
    int context;
    Sampling sampling; /* the model's defaults, and over them the operator's */
    Penalties penalties;
    int max_tokens; /* the operator's default, or 0 */
    int32_t end_tokens[MAX_END_TOKENS + 1 + MAX_FORMAT_END_TOKENS];
    int end_token_count;
    const TowerSpec *tower; /* NULL where images cannot be read */
    Error no_tower;         /* why, or "" for a model that has none */
    int32_t image_token;
    bool takes_image_parts;  /* the template writes that token for an image among a user's parts */
    TokenIndex *token_index; /* only through served_model_token_index() */
} ServedModel;

/* Of the operator's template as it is on disk now, or 0 for the model's own. */
uint64_t served_model_template_digest(const Config *config);
/* What is known before anything is loaded. The configuration outlives the model. */
void served_model_init(ServedModel *model, const Config *config, const Checkpoint *checkpoint);
/* Loads and probes the template, and checks the operator's defaults. `file` replaces the folder's, or is
 * NULL. */
bool served_model_load_template(ServedModel *model, const char *folder, const char *file, Error *error);
/* Fills in the rest, once the tokenizer and the template are loaded. */
void served_model_complete(ServedModel *model, const GenerationDefaults *defaults, int context);
/* Then, with the engine's tower or the reason why it has none. Either may be NULL. */
void served_model_use_tower(ServedModel *model, const TowerSpec *tower, const char *why_not);
/* After every constraint has been freed. */
void served_model_free(ServedModel *model);

bool served_model_answers_to(const ServedModel *model, const char *name);
/* Reads what a request and the operator's defaults may both have: the sampler's settings and the penalties.
 */
bool served_model_read_sampling(const json_t *object, Sampling *sampling, Penalties *penalties,
                                Problem *problem);
/* The first call builds it, which is too slow for the loop. The model must have an end token. */
TokenIndex *served_model_token_index(const ServedModel *model);
