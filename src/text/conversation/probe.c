/* Finds what a chat template refuses, by rendering a short conversation of each shape. */
#include <ctype.h>

#include "text/conversation/conversation.h"

#define CALL_ID "probe0001" /* of the form that every template takes */

/* A shape has a letter for each message: system, user, assistant, an assistant's call, and a tool's result.
 * The text of a capital must come out, after that of the capitals before it. A dot after a letter empties it.
 */
static const struct {
    Refusal refusal;
    const char *shapes[6];
} probes[] = {
    {REFUSES_SYSTEM, {"Su"}},
    {REFUSES_LATER_SYSTEM, {"SSu", "US", "sUS", "uASU", "suASU"}},
    {REFUSES_TOOL_TURNS, {"ucT"}},
    {REFUSES_STRAY_RESULT, {"uT", "uaT", "uaTau", "sTu"}},
    {REFUSES_UNANSWERED_CALL, {"ucU"}},
    {REFUSES_USER_AFTER_RESULT, {"uctU"}},
    {REFUSES_USER_TWICE, {"UU"}},
    {REFUSES_ASSISTANT_TWICE, {"uAAu"}},
    {REFUSES_ASSISTANT_FIRST, {"AU"}},
    {REFUSES_NO_USER, {"S", "a", "sa"}},
    {REFUSES_EMPTY_MESSAGE, {"ua.u", "uau."}},
};

typedef struct Probe {
    const ChatTemplate *chat;
    const json_t *variables;
    const json_t *tools; /* or NULL */
} Probe;

static char *text_at(size_t position) {
    return string_format("probe-%zu-text", position);
}

static json_t *message_at(const char *shape, size_t position) {
    AUTO_FREE char *text = shape[position + 1] == '.' ? string_copy("") : text_at(position);
    int letter = tolower((unsigned char)shape[position]);
    if (letter == 'c')
        return json_pack("{ss ss s[{ss ss s{ss s{}}}]}", "role", "assistant", "content", "", "tool_calls",
                         "id", CALL_ID, "type", "function", "function", "name", "probe", "arguments");
    if (letter == 't')
        return json_pack("{ss ss ss}", "role", "tool", "content", text, "tool_call_id", CALL_ID);
    const char *role = letter == 's' ? "system" : letter == 'u' ? "user" : "assistant";
    return json_pack("{ss ss}", "role", role, "content", text);
}

static bool renders(const Probe *probe, const char *shape) {
    json_auto_t *messages = json_array();
    for (size_t i = 0; shape[i]; i++)
        if (shape[i] != '.')
            json_array_append_new(messages, message_at(shape, i));
    const ChatInput input = {.messages = messages,
                             .tools = probe->tools,
                             .variables = probe->variables,
                             .add_generation_prompt = true};
    AUTO_BUFFER prompt = {0};
    Error ignored;
    if (!chat_template_render(probe->chat, &input, &prompt, &ignored))
        return false;
    const char *rest = buffer_string(&prompt);
    for (size_t i = 0; shape[i] && rest; i++) {
        AUTO_FREE char *text = text_at(i);
        rest = isupper((unsigned char)shape[i]) ? strstr(rest, text) : rest;
    }
    return rest != NULL;
}

static unsigned probe_efforts(Probe probe) {
    json_auto_t *variables = json_object();
    json_object_update(variables, (json_t *)probe.variables);
    probe.variables = variables;
    /* A template may check the effort only while it thinks. */
    json_object_set_new(variables, "enable_thinking", json_true());
    unsigned refused = 0;
    for (int effort = 0; effort < EFFORT_COUNT; effort++) {
        json_object_set_new(variables, "reasoning_effort", json_string(effort_names[effort]));
        refused |= (unsigned)!renders(&probe, "u") << effort;
    }
    return refused;
}

static bool takes_typed_default(Probe probe) {
    json_auto_t *tools = json_deep_copy(probe.tools);
    json_t *parameters = json_member(json_member(json_array_get(tools, 0), "function"), "parameters");
    json_object_set_new(parameters, "properties",
                        json_pack("{s{ss ss s[i] si}}", "count", "type", "integer", "description", "", "enum",
                                  1, "default", 1));
    probe.tools = tools;
    return renders(&probe, "U");
}

TemplateLimits conversation_probe(const ChatTemplate *chat, json_t *defaults, bool with_tools) {
    json_auto_t *bare =
        with_tools ? json_pack("[{ss s{ss}}]", "type", "function", "function", "name", "probe") : NULL;
    json_auto_t *tools = conversation_tools(bare, &(TemplateLimits){.refuses[REFUSES_BARE_TOOL] = true});
    json_auto_t *variables = json_object();
    json_object_update(variables, defaults);
    json_object_del(variables, "reasoning_effort");
    const Probe probe = {chat, variables, tools};
    /* Such a template would refuse every shape, and no rewrite would help. */
    if (!renders(&probe, "U"))
        return (TemplateLimits){0};

    TemplateLimits limits = {.refused_efforts = probe_efforts(probe)};
    AnswerStyle style = answer_style_of(chat);
    limits.thinks_only_if_told = style.thought == THOUGHT_GEMMA;
    if (style.calls == CALLS_HARMONY) /* which prints any word, but knows three */
        limits.refused_efforts |= ~(1u << EFFORT_LOW | 1u << EFFORT_MEDIUM | 1u << EFFORT_HIGH);
    limits.refuses[REFUSES_TYPED_DEFAULT] = !takes_typed_default(probe);
    limits.refuses[REFUSES_BARE_TOOL] = !renders(&(Probe){chat, variables, bare}, "U");
    for (size_t i = 0; i < COUNT_OF(probes); i++)
        for (const char *const *shape = probes[i].shapes; *shape; shape++)
            limits.refuses[probes[i].refusal] |= !renders(&probe, *shape);
    /* That template opens a result after every call, and would leave it open. */
    limits.refuses[REFUSES_UNANSWERED_CALL] |= style.calls == CALLS_GEMMA;
    return limits;
}
