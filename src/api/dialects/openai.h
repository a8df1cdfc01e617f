/* Reading OpenAI's requests, which /tokenize shares. Any thread. */
#pragma once

#include "api/request.h"

enum {
    MAX_KEPT_VALUES = 65536
};

/* A member that would change the result, but is not implemented. */
typedef struct Unsupported {
    const char *key;
    const char *harmless; /* a JSON list of the values that change nothing */
} Unsupported;

bool openai_refuse_unsupported(const json_t *object, const Unsupported *table, size_t count,
                               Problem *problem);
/* Bounds a tree that lives as long as the request, because the loop frees it. */
bool openai_may_keep(json_t *value, const char *parameter, Problem *problem);

bool openai_read_chat(const json_t *given, const ServedModel *model, Request *request, Problem *problem);
bool openai_read_completion(const json_t *given, const ServedModel *model, Request *request,
                            Problem *problem);

/* `model` is absent, or is one of the served names. */
bool openai_check_model(const json_t *document, const ServedModel *model, Problem *problem);
/* `messages`, `tools`, and what else steers the template. */
bool openai_read_messages(const json_t *document, const ServedModel *model, Request *request,
                          Problem *problem);
/* `tools`, `tool_choice` and `parallel_tool_calls`. */
bool openai_read_tools(const json_t *document, Request *request, Problem *problem);
/* `response_format`, and its other spellings. */
bool openai_read_format(const json_t *document, Request *request, Problem *problem);
bool openai_read_prompt(const json_t *document, const ServedModel *model, Request *request, Problem *problem);
