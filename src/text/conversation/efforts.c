/* Reasoning efforts, and the other variables of a chat template. */
#include "text/conversation/conversation.h"

const char *const effort_names[EFFORT_COUNT] = {"none", "minimal", "low", "medium",
                                                "high", "xhigh",   "max", "ultra"};

static int effort_of(const json_t *variables) {
    for (int effort = 0; effort < EFFORT_COUNT; effort++)
        if (span_is(span_of_json(json_member(variables, "reasoning_effort")), effort_names[effort]))
            return effort;
    return EFFORT_UNKNOWN;
}

static bool takes(const TemplateLimits *limits, int effort) {
    return effort >= 0 && effort < EFFORT_COUNT && !(limits->refused_efforts >> effort & 1);
}

/* The higher of two that are as near. */
static int nearest_effort(const TemplateLimits *limits, int wanted) {
    for (int distance = 0; distance < EFFORT_COUNT; distance++) {
        if (takes(limits, wanted + distance))
            return wanted + distance;
        if (takes(limits, wanted - distance))
            return wanted - distance;
    }
    return EFFORT_UNKNOWN;
}

json_t *conversation_variables(json_t *defaults, json_t *given, const TemplateLimits *limits) {
    json_t *variables = json_object();
    json_object_update(variables, defaults);
    json_object_update(variables, given);

    int effort = effort_of(variables);
    if (effort == EFFORT_NONE && !json_member(given, "enable_thinking"))
        json_object_set_new(variables, "enable_thinking", json_false());
    if (effort > EFFORT_NONE && limits->thinks_only_if_told && !json_member(variables, "enable_thinking"))
        json_object_set_new(variables, "enable_thinking", json_true());
    /* A template that picks among efforts and has "none" among them may have no other switch. */
    const json_t *thinks = json_member(variables, "enable_thinking");
    if (limits->refused_efforts != 0 && takes(limits, EFFORT_NONE))
        effort = json_is_false(thinks)                                                 ? EFFORT_NONE
                 : json_is_true(thinks) && !json_member(variables, "reasoning_effort") ? EFFORT_HIGH
                                                                                       : effort;
    if (effort == EFFORT_UNKNOWN)
        return variables;

    effort = nearest_effort(limits, effort);
    if (effort == EFFORT_UNKNOWN)
        json_object_del(variables, "reasoning_effort");
    else
        json_object_set_new(variables, "reasoning_effort", json_string(effort_names[effort]));
    return variables;
}
