/* Other dialects' requests are rewritten as a chat completion's, so that one reader checks and applies them
 * all. Any thread. */
#pragma once

#include "api/request.h"

/* A member that means in a chat completion what it means in the dialect. */
typedef struct Synonym {
    const char *own;
    const char *chat;
} Synonym;

/* The object's `type` is this one. */
bool translate_is_type(const json_t *object, const char *type);

/* ---- Building the messages. Pieces that follow each other in one role make one message. */

/* `content` is a string, a block of text or a list of them. */
bool translate_add_text(json_t *messages, const char *role, json_t *content, Problem *problem);
bool translate_add_reasoning(json_t *messages, json_t *content, Problem *problem);
bool translate_add_call(json_t *messages, json_t *id, json_t *name, json_t *arguments, Problem *problem);
bool translate_add_result(json_t *messages, json_t *id, json_t *content, Problem *problem);

/* Adds one of the client's tools to the chat's. `schema_key` is where it has its parameters. */
void translate_add_tool(json_t *chat, const json_t *tool, const char *schema_key);
void translate_force_tool(json_t *chat, json_t *name);

/* Says that the problem lies in an item of a list. Returns false. */
bool translate_blame(Problem *problem, const char *list, size_t index);

/* Copies the synonyms from `document` to `chat` and reads that. A problem is told in the dialect's names. */
bool translate_read(const json_t *document, json_t *chat, const Synonym *synonyms, size_t synonym_count,
                    const ServedModel *model, Request *request, Problem *problem);
