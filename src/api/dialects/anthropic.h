/* Anthropic's Messages: its requests and its errors. Any thread. */
#pragma once

#include "api/request.h"

bool anthropic_read(const json_t *document, const ServedModel *model, Request *request, Problem *problem);
void anthropic_write_problem(const Problem *problem, Buffer *json);
/* The answer to /v1/messages/count_tokens. */
bool anthropic_count_tokens(const ServedModel *model, const json_t *document, Buffer *json, Problem *problem);
/* Sets the chat's `tools` and `tool_choice`; see Request.unlisted_tools. Hosted tools are left out. Blocks
 * that refer to a tool become text in the document's messages. */
bool anthropic_translate_tools(const json_t *document, json_t *chat, size_t *unlisted, Problem *problem);
