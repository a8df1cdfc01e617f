/* Renders chat templates for pytest. Each line of input is a JSON object with "folder", "messages" and
 * optionally "tools", "variables", "add_generation_prompt" and "now". Each line of output has "prompt",
 * "render_error" or "load_error". */
#include <stdio.h>
#include <string.h>

#include "tpd/text.h"

static json_t *failure(const char *key, const Error *error) {
    return json_pack("{so}", key, json_text(error->message, strlen(error->message)));
}

static json_t *answer(const json_t *request) {
    Error error;
    ChatTemplate *chat = chat_template_load(json_member_string(request, "folder"), &error);
    if (!chat)
        return failure("load_error", &error);
    ChatInput input = {
        .messages = json_member(request, "messages"),
        .tools = json_member(request, "tools"),
        .variables = json_member(request, "variables"),
        .add_generation_prompt = json_is_true(json_member(request, "add_generation_prompt")),
        .now = json_integer_value(json_member(request, "now")),
    };
    AUTO_BUFFER prompt = {0};
    bool rendered = chat_template_render(chat, &input, &prompt, &error);
    chat_template_free(chat);
    return rendered ? json_pack("{ss%}", "prompt", prompt.data, prompt.length)
                    : failure("render_error", &error);
}

int main(void) {
    AUTO_FREE char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        Error error;
        json_auto_t *request = json_parse(line, length, (JsonLimits){2000, SIZE_MAX}, &error);
        json_auto_t *reply = request ? answer(request) : failure("request_error", &error);
        json_dumpf(reply, stdout, JSON_COMPACT);
        putchar('\n');
        fflush(stdout);
    }
    return 0;
}
