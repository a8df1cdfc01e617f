/* Probes a chat template and renders conversations for pytest. The argument is the template's folder. Each
 * line of input is {"messages", "tools", "variables"}, and each line of output {"prompt"} or {"error"}. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "require.h"
#include "tpd/conversation.h"

static bool render(const ChatTemplate *chat, const TemplateLimits *limits, const json_t *request,
                   Buffer *prompt, Error *error) {
    json_t *messages = json_member(request, "messages");
    json_auto_t *tools = conversation_tools(json_member(request, "tools"), limits);
    json_auto_t *variables = conversation_variables(NULL, json_member(request, "variables"), limits);
    const ChatInput input = {
        .messages = messages, .tools = tools, .variables = variables, .add_generation_prompt = true};
    return conversation_normalize(messages, answer_style_of(chat).calls, limits, error) &&
           chat_template_render(chat, &input, prompt, error);
}

int main(int count, char **arguments) {
    Error error;
    REQUIRE(count == 2);
    ChatTemplate *chat = chat_template_load(arguments[1], &error);
    REQUIRE(chat);
    const TemplateLimits limits[] = {conversation_probe(chat, NULL, false),
                                     conversation_probe(chat, NULL, true)};

    AUTO_FREE char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        json_auto_t *request = json_loadb(line, length, 0, NULL);
        AUTO_BUFFER prompt = {0};
        json_auto_t *reply =
            render(chat, &limits[json_member(request, "tools") != NULL], request, &prompt, &error)
                ? json_pack("{ss}", "prompt", buffer_string(&prompt))
                : json_pack("{so}", "error", json_text(error.message, strlen(error.message)));
        json_dumpf(reply, stdout, JSON_COMPACT);
        putchar('\n');
    }
    chat_template_free(chat);
    return 0;
}
