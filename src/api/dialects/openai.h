/* Reading OpenAI's requests, which /tokenize shares. Any thread. */
#pragma once

#include "api/request.h"

bool openai_read_chat(const json_t *document, const ServedModel *model, Request *request, Problem *problem);
bool openai_read_completion(const json_t *document, const ServedModel *model, Request *request,
                            Problem *problem);

/* `model` is absent, or names the served one. */
bool openai_check_model(const json_t *document, const ServedModel *model, Problem *problem);
/* `messages`, `tools`, and what else steers the template. */
bool openai_read_messages(const json_t *document, Request *request, Problem *problem);
/* `tools`, `tool_choice`, `parallel_tool_calls` and `response_format`. */
bool openai_read_tools(const json_t *document, Request *request, Problem *problem);
bool openai_read_prompt(const json_t *document, const ServedModel *model, Request *request, Problem *problem);
