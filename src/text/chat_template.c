/* A model's chat template: where it is kept, which variables it is given, and how far it may run. */
#include <stdlib.h>
#include <string.h>

#include "text/jinja/jinja.h"
#include "tpd/text.h"

/* Far beyond what a real template needs for the largest request, yet over in a few seconds. */
static const JinjaLimits render_limits = {.steps = 300000000, .memory = 512 << 20, .output = 256 << 20};

/* A model may have more named templates, but transformers picks only among these by itself. */
typedef enum Purpose {
    PURPOSE_DEFAULT,
    PURPOSE_TOOL_USE,
    PURPOSE_COUNT,
} Purpose;

static const char *const purpose_names[PURPOSE_COUNT] = {"default", "tool_use"};

struct ChatTemplate {
    JinjaTemplate *templates[PURPOSE_COUNT]; /* each may be NULL */
    json_t *special_tokens;                  /* "bos_token" and the like, to their text */
    Buffer sources;                          /* of every template, one after another */
};

/* An absent file is an empty object. */
static json_t *read_optional_json(const char *folder, const char *name, Error *error) {
    AUTO_FREE char *path = string_format("%s/%s", folder, name);
    return file_exists(path) ? json_parse_file(path, error) : json_object();
}

/* ---- Finding the templates */

static bool has_template(const ChatTemplate *chat) {
    return chat->templates[PURPOSE_DEFAULT] || chat->templates[PURPOSE_TOOL_USE];
}

static bool compile(ChatTemplate *chat, Purpose purpose, const char *source, size_t length, Error *error) {
    buffer_append(&chat->sources, source, length);
    jinja_free(chat->templates[purpose]);
    chat->templates[purpose] = jinja_compile(source, length, error);
    return chat->templates[purpose] != NULL;
}

/* Whether blanks that an editor does not show follow the last tag, and reach the prompt. Jinja drops the last
 * line end, the one right after a statement or a comment, and everything after a tag that ends in a minus. */
static bool has_stray_ending(const char *text, size_t length) {
    size_t end = length;
    while (end > 0 && strchr(" \t\r\n", text[end - 1]))
        end--;
    if (end < 3 || text[end - 1] != '}' || text[end - 3] == '-')
        return false;
    int line_ends = 0;
    for (size_t at = end; at < length; at++) {
        if (text[at] == ' ' || text[at] == '\t')
            return true;
        line_ends += text[at] == '\n' || text[at + 1] != '\n';
    }
    return line_ends > (text[end - 2] == '}' ? 1 : 2);
}

/* The operator's file, which an editor may have saved in its own way. */
static bool load_own_template(ChatTemplate *chat, const char *path, Error *error) {
    static const char byte_order_mark[] = "\xEF\xBB\xBF";
    AUTO_BUFFER source = {0};
    if (!file_read(path, MAX_TEMPLATE_BYTES, &source, error))
        return false;
    if (strncmp(buffer_string(&source), byte_order_mark, strlen(byte_order_mark)) == 0)
        buffer_drop_front(&source, strlen(byte_order_mark));
    json_auto_t *text = json_stringn(buffer_string(&source), source.length);
    if (!text || strlen(buffer_string(&source)) < source.length)
        return fail(error, ERROR_INVALID, "%s is not UTF-8 text; save it as UTF-8", path);
    if (!strstr(buffer_string(&source), "messages"))
        return fail(error, ERROR_INVALID, "%s is no chat template: it never reads \"messages\"", path);
    if (has_stray_ending(source.data, source.length))
        log_warning("%s has spaces or empty lines after its last tag, and so will every prompt; remove them",
                    path);
    return compile(chat, PURPOSE_DEFAULT, source.data, source.length, error) || fail_in(error, "%s", path);
}

static bool load_template_files(ChatTemplate *chat, const char *folder, Error *error) {
    static const struct {
        const char *name;
        Purpose purpose;
    } files[] = {
        {"chat_template.jinja", PURPOSE_DEFAULT},
        {"additional_chat_templates/default.jinja", PURPOSE_DEFAULT},
        {"additional_chat_templates/tool_use.jinja", PURPOSE_TOOL_USE},
    };
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        AUTO_FREE char *path = string_format("%s/%s", folder, files[i].name);
        AUTO_BUFFER source = {0};
        if (!file_exists(path))
            continue;
        if (!file_read(path, MAX_TEMPLATE_BYTES, &source, error))
            return false;
        if (!compile(chat, files[i].purpose, source.data, source.length, error))
            return fail_in(error, "%s", path);
    }
    return true;
}

/* `templates` is one template, a list of {"name", "template"}, or an object from names to templates. */
static const json_t *template_named(const json_t *templates, Purpose purpose) {
    if (json_is_object(templates))
        return json_member(templates, purpose_names[purpose]);
    if (!json_is_array(templates))
        return purpose == PURPOSE_DEFAULT ? templates : NULL;
    for (size_t i = 0; i < json_array_size(templates); i++) {
        const char *name = json_member_string(json_array_get(templates, i), "name");
        if (name && strcmp(name, purpose_names[purpose]) == 0)
            return json_member(json_array_get(templates, i), "template");
    }
    return NULL;
}

static bool load_embedded_templates(ChatTemplate *chat, const char *folder, const char *name, Error *error) {
    json_auto_t *file = read_optional_json(folder, name, error);
    if (!file)
        return false;
    for (Purpose purpose = 0; purpose < PURPOSE_COUNT; purpose++) {
        const json_t *source = template_named(json_member(file, "chat_template"), purpose);
        if (source && !json_is_string(source))
            return fail(error, ERROR_INVALID, "%s/%s: chat_template is not a string", folder, name);
        if (source && !compile(chat, purpose, json_string_value(source), json_string_length(source), error))
            return fail_in(error, "%s/%s: chat_template", folder, name);
    }
    return true;
}

/* The first place that has any wins. transformers reads chat_template.json only for a multimodal model. */
static bool load_templates(ChatTemplate *chat, const char *folder, Error *error) {
    return load_template_files(chat, folder, error) &&
           (has_template(chat) || load_embedded_templates(chat, folder, "tokenizer_config.json", error)) &&
           (has_template(chat) || load_embedded_templates(chat, folder, "chat_template.json", error));
}

/* ---- Special tokens */

/* A token is its text, or an object with the text under "content". */
static void add_special_token(ChatTemplate *chat, const char *name, json_t *token) {
    json_t *text = json_is_object(token) ? json_member(token, "content") : token;
    if (json_is_string(text))
        json_object_set(chat->special_tokens, name, text);
}

static void add_special_tokens(ChatTemplate *chat, json_t *file) {
    const char *name;
    json_t *token;
    json_object_foreach (file, name, token) {
        const char *suffix = strrchr(name, '_');
        if (suffix && strcmp(suffix, "_token") == 0)
            add_special_token(chat, name, token);
    }
    json_object_foreach (json_member(file, "extra_special_tokens"), name, token) {
        add_special_token(chat, name, token);
    }
}

static bool load_special_tokens(ChatTemplate *chat, const char *folder, Error *error) {
    json_auto_t *config = read_optional_json(folder, "tokenizer_config.json", error);
    if (!config)
        return false;
    add_special_tokens(chat, config);
    /* This key marks the newer layout, in which transformers ignores special_tokens_map.json. */
    if (json_member(config, "added_tokens_decoder"))
        return true;
    json_auto_t *map = read_optional_json(folder, "special_tokens_map.json", error);
    if (!map)
        return false;
    add_special_tokens(chat, map);
    return true;
}

ChatTemplate *chat_template_load(const char *folder, Error *error) {
    return chat_template_load_with(folder, NULL, error);
}

ChatTemplate *chat_template_load_with(const char *folder, const char *file, Error *error) {
    ChatTemplate *chat = allocate(1, sizeof *chat);
    chat->special_tokens = json_object();
    bool is_loaded = file ? load_own_template(chat, file, error) || fail_in(error, "\"chat_template\"")
                          : load_templates(chat, folder, error);
    if (is_loaded && load_special_tokens(chat, folder, error))
        return chat;
    chat_template_free(chat);
    return NULL;
}

void chat_template_free(ChatTemplate *chat) {
    if (!chat)
        return;
    for (Purpose purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        jinja_free(chat->templates[purpose]);
    json_decref(chat->special_tokens);
    buffer_free(&chat->sources);
    free(chat);
}

bool chat_template_mentions(const ChatTemplate *chat, const char *text) {
    return memmem(buffer_string(&chat->sources), chat->sources.length, text, strlen(text)) != NULL;
}

/* ---- Rendering */

/* Returns the end of what it wrote. */
static JinjaVariable *list_members(JinjaVariable *next, const json_t *object) {
    const char *name;
    json_t *value;
    json_object_foreach ((json_t *)object, name, value) {
        *next++ = (JinjaVariable){name, value};
    }
    return next;
}

bool chat_template_render(const ChatTemplate *chat, const ChatInput *input, Buffer *prompt, Error *error) {
    bool uses_tools = json_is_array(input->tools) && chat->templates[PURPOSE_TOOL_USE];
    const JinjaTemplate *compiled = chat->templates[uses_tools ? PURPOSE_TOOL_USE : PURPOSE_DEFAULT];
    if (!compiled)
        return fail(error, ERROR_INVALID,
                    "this model has no %schat template; send a prompt to /v1/completions instead",
                    has_template(chat) ? "default " : "");

    /* The caller's variables may replace a special token or the documents, but not the conversation. */
    size_t most = json_object_size(chat->special_tokens) + json_object_size(input->variables) + 4;
    AUTO_FREE JinjaVariable *variables = allocate(most, sizeof *variables);
    JinjaVariable *next = list_members(variables, chat->special_tokens);
    *next++ = (JinjaVariable){"documents", NULL};
    next = list_members(next, input->variables);
    *next++ = (JinjaVariable){"messages", input->messages};
    *next++ = (JinjaVariable){"tools", input->tools};
    *next++ = (JinjaVariable){"add_generation_prompt", json_boolean(input->add_generation_prompt)};

    JinjaInput rendering = {variables, next - variables, input->now, render_limits};
    return jinja_render(compiled, &rendering, prompt, error) || fail_in(error, "chat template");
}
