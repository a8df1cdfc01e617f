/* Other dialects' requests are rewritten as a chat completion's, so that one reader checks and applies them
 * all. Any thread. */
#pragma once

#include "api/dialects/content.h"
#include "api/request.h"

/* A member that means in a chat completion what it means in the dialect. */
typedef struct Synonym {
    const char *own;
    const char *chat;
} Synonym;

/* ---- Building the messages. Pieces that follow each other in one role make one message. */

/* `content` is as content_text() takes it. */
bool translate_add_text(json_t *messages, const char *role, json_t *content, Problem *problem);
bool translate_add_reasoning(json_t *messages, json_t *content, Problem *problem);
bool translate_add_call(json_t *messages, json_t *id, json_t *name, json_t *arguments, Problem *problem);
bool translate_add_result(json_t *messages, json_t *id, json_t *content, Problem *problem);

/* One of the client's tools as a new function. `schema_key` is where it has its parameters. */
json_t *translate_function(const json_t *tool, const char *schema_key);
void translate_add_tool(json_t *chat, const json_t *tool, const char *schema_key);
void translate_force_tool(json_t *chat, json_t *name);
/* Of the client's `tools`, those that its vendor hosts were left out of the chat. Refuses a choice that needs
 * one. */
bool translate_check_hosted(const json_t *tools, const json_t *chat, Problem *problem);

/* Says that the problem lies in an item of a list. Returns false. */
bool translate_blame(Problem *problem, const char *list, size_t index);

/* Copies the synonyms from `document` to `chat` and reads that. A problem is told in the dialect's names. */
bool translate_read(const json_t *document, json_t *chat, const Synonym *synonyms, size_t synonym_count,
                    const ServedModel *model, Request *request, Problem *problem);
