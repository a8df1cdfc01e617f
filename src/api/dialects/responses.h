/* What the parts of the Responses dialect share. Any thread.
 *
 * The model knows only functions. A custom tool is offered as a function of one string. A tool in a namespace
 * is offered under its own name, or as NAMESPACE__NAME if another tool has that name too.
 * Request.tool_origins leads back from either spelling to {"name", "namespace" if any, "offered", "custom"};
 * plain functions are not in it. */
#pragma once

#include "api/request.h"

#define CUSTOM_INPUT_KEY "input"

bool responses_read(const json_t *document, const ServedModel *model, Request *request, Problem *problem);

/* Sets the chat's `tools` and `tool_choice`, and fills the object `origins`. Hosted tools are left out. */
bool responses_translate_tools(const json_t *document, json_t *chat, json_t *origins, Problem *problem);
bool responses_item_brings_tools(const json_t *item);
/* A new reference to the name by which the model knows the tool of a call or a choice, or NULL. */
json_t *responses_offered_name(const json_t *origins, const json_t *reference);
