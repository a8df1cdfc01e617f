/* What the probe and the steps of conversation_normalize() share. */
#pragma once

#include "text/answer/format.h"
#include "tpd/conversation.h"

static inline bool has_role(const json_t *message, const char *role) {
    return span_is(span_of_json(json_member(message, "role")), role);
}

/* Replaces the items of `messages`. */
static inline void replace_messages(json_t *messages, json_t *others) {
    json_array_clear(messages);
    json_array_extend(messages, others);
}

/* efforts.c: from the lowest. */
enum {
    EFFORT_UNKNOWN = -1,
    EFFORT_NONE,
    EFFORT_LOW = 2,
    EFFORT_MEDIUM,
    EFFORT_HIGH,
    EFFORT_COUNT = 8,
};
extern const char *const effort_names[EFFORT_COUNT];

/* turns.c: replaces each shape that the template refuses. Every message has a string as its content. */
void conversation_mend_turns(json_t *messages, const TemplateLimits *limits);
