/* Any conversation that a client may send, made fit for one chat template. Part of `text`. Any thread.
 *
 * Only what the template refuses is rewritten, so a conversation that it takes renders as in transformers. A
 * rewrite happens in place, so the prompt of one turn stays a prefix of the next one's. */
#pragma once

#include "tpd/answer.h"

/* A shape of conversation at which the template raises an error, or of which it loses a part. */
typedef enum Refusal {
    REFUSES_SYSTEM,
    REFUSES_LATER_SYSTEM, /* or moves it to the front */
    REFUSES_TOOL_TURNS,   /* calls and their results */
    REFUSES_STRAY_RESULT, /* one that follows no call */
    REFUSES_UNANSWERED_CALL,
    REFUSES_USER_AFTER_RESULT,
    REFUSES_USER_TWICE,
    REFUSES_ASSISTANT_TWICE,
    REFUSES_ASSISTANT_FIRST,
    REFUSES_NO_USER,
    REFUSES_EMPTY_MESSAGE,
    REFUSES_BARE_TOOL,     /* one without a description or parameters */
    REFUSES_TYPED_DEFAULT, /* of a parameter with alternatives, where it is no string */
    REFUSAL_COUNT,
} Refusal;

/* All zeroes is a template that takes anything. */
typedef struct TemplateLimits {
    bool refuses[REFUSAL_COUNT];
    unsigned refused_efforts; /* a bit for each known reasoning effort, from the lowest */
    bool thinks_only_if_told; /* by enable_thinking, which an effort must then set */
} TemplateLimits;

/* Renders a few dozen short conversations. `defaults` are variables for the template, or NULL. A request with
 * tools may take another path through the template, or another template. */
TemplateLimits conversation_probe(const ChatTemplate *chat, json_t *defaults, bool with_tools);

/* Rewrites OpenAI's messages, whose contents are strings or absent, in place. A call's arguments become an
 * object, and reasoning becomes `reasoning_content`. Ids and parallel calls take a form that the format's
 * templates accept, and whatever `limits` refuses is replaced. */
bool conversation_normalize(json_t *messages, CallFormat format, const TemplateLimits *limits, Error *error);
/* Likewise for tools that have passed answer_rules_check(). Returns a new reference, or NULL for NULL. */
json_t *conversation_tools(json_t *tools, const TemplateLimits *limits);
/* The template's variables: the request's own over the defaults, either of which may be NULL. A known
 * `reasoning_effort` becomes the nearest that the template takes, and "none" switches thinking off. */
json_t *conversation_variables(json_t *defaults, json_t *given, const TemplateLimits *limits);
