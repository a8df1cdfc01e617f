/* Blocks of text, images, and notes for the others. */
#include "api/dialects/content.h"

#include <string.h>

/* Claude Code begins its system prompt with this line, whose value differs between conversations. */
#define BILLING_LINE "x-anthropic-billing-header:"

bool member_is(const json_t *object, const char *key, const char *text) {
    const char *given = json_member_string(object, key);
    return given && strcmp(given, text) == 0;
}

bool has_type(const json_t *object, const char *type) {
    return member_is(object, "type", type);
}

/* The string or the blocks that a block stands for: JSON's null if it lacks them, and NULL if it is no text.
 */
static const json_t *inside_of(const json_t *block) {
    static const struct {
        const char *type;
        const char *key;
    } kinds[] = {
        {"text", "text"},         {"input_text", "text"},       {"output_text", "text"},
        {"refusal", "refusal"},   {"reasoning_text", "text"},   {"summary_text", "text"},
        {"thinking", "thinking"}, {"search_result", "content"},
    };
    if (!json_member_string(block, "type"))
        return json_is_string(block) ? block : json_null();
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (has_type(block, kinds[i].type))
            return json_member(block, kinds[i].key) ?: json_null();
    if (has_type(block, "compaction"))
        return json_member(block, "content");
    const json_t *source = has_type(block, "document") ? json_member(block, "source") : NULL;
    return has_type(source, "text")      ? json_member(source, "data")
           : has_type(source, "content") ? json_member(source, "content")
                                         : NULL;
}

json_t *content_note(const json_t *block) {
    const char *type = json_member_string(block, "type");
    AUTO_FREE char *what =
        strstr(type, "image") ? string_copy("An image") : string_format("A part of type %.64s", type);
    AUTO_FREE char *note = string_format("[%s was left out: this model reads only text.]", what);
    return json_text(note, strlen(note));
}

static void append_line(const json_t *line, bool is_system, Buffer *text, size_t *count) {
    const char *start = json_string_value(line), *end = start + json_string_length(line);
    if (is_system && strncmp(start, BILLING_LINE, strlen(BILLING_LINE)) == 0) {
        start += strcspn(start, "\n");
        start += strspn(start, "\n");
        if (start == end)
            return;
    }
    if ((*count)++ > 0)
        buffer_append_byte(text, '\n');
    buffer_append(text, start, end - start);
}

/* `count` is of the lines so far. The parser has bounded the depth. */
static bool append_content(const json_t *content, bool is_system, Buffer *text, size_t *count) {
    if (json_is_array(content)) {
        for (size_t i = 0; i < json_array_size(content); i++)
            if (!append_content(json_array_get(content, i), is_system, text, count))
                return false;
        return true;
    }
    const json_t *inside = inside_of(content);
    if (json_is_array(inside))
        return append_content(inside, is_system, text, count);
    json_auto_t *note = inside ? NULL : content_note(content);
    if (inside && !json_is_string(inside))
        return false;
    append_line(inside ?: note, is_system, text, count);
    return true;
}

json_t *content_text(const json_t *content, const char *role, Problem *problem) {
    AUTO_BUFFER text = {0};
    size_t count = 0;
    if (append_content(content, strcmp(role, "system") == 0, &text, &count))
        return json_stringn_nocheck(buffer_string(&text), text.length);
    problem_set(problem, PROBLEM_INVALID, "content",
                "content must be a string, or parts like {\"type\": \"text\", \"text\": \"...\"}");
    return NULL;
}

/* ---- The newest turn */

static bool holds_result(const json_t *message) {
    const json_t *content = json_member(message, "content");
    for (size_t i = 0; i < json_array_size(content); i++)
        if (has_type(json_array_get(content, i), "tool_result"))
            return true;
    return member_is(message, "role", "tool") ||
           (json_member(message, "call_id") && json_member(message, "output"));
}

static bool is_instruction(const json_t *message) {
    return member_is(message, "role", "system") || member_is(message, "role", "developer");
}

/* The index of the message that the user has just written, or SIZE_MAX. */
static size_t find_newest_turn(const json_t *list, bool is_continued) {
    size_t at = json_array_size(list) - 1;
    at -= is_continued && member_is(json_array_get(list, at), "role", "assistant");
    while (is_instruction(json_array_get(list, at)))
        at--;
    const json_t *message = json_array_get(list, at);
    /* Agents put a picture that a tool opened beside its result, or in a message right after it. */
    bool is_users = member_is(message, "role", "user") && !holds_result(message) &&
                    !holds_result(json_array_get(list, at - 1));
    return is_users ? at : SIZE_MAX;
}

/* ---- Images */

static bool is_image(const json_t *block) {
    return has_type(block, "image_url") || has_type(block, "input_image") || has_type(block, "image");
}

/* Returns why the block has no data, or NULL. */
static const char *find_data(const json_t *block, Attachment *attachment) {
    const json_t *source = json_member(block, "source");
    json_t *url = json_member(block, "image_url") ?: json_member(source, "url");
    url = json_member(url, "url") ?: url;
    if (has_type(source, "base64") && json_member_string(source, "data")) {
        attachment->source = json_incref(json_member(source, "data"));
        return NULL;
    }
    if (!json_is_string(url))
        return "the image has no inline data, and tpd stores no files; send it in base64";
    const char *text = json_string_value(url), *comma = strchr(text, ',');
    if (strncasecmp(text, "data:", strlen("data:")) != 0)
        return "tpd never fetches a URL; send the image inline, in base64";
    if (!comma || !memmem(text, comma - text, ";base64", strlen(";base64")))
        return "the image's URL must begin like data:image/png;base64,";
    attachment->source = json_incref(url);
    attachment->offset = comma + 1 - text;
    return NULL;
}

/* `blocks` are a message's, or those of a tool's result within it. */
static void take_images(json_t *blocks, Attachment place, bool is_nested, const char *refusal,
                        Images *images) {
    for (size_t i = 0; i < json_array_size(blocks); i++) {
        const json_t *block = json_array_get(blocks, i);
        Attachment attachment = place;
        attachment.block = is_nested ? place.block : i;
        if (!is_nested && has_type(block, "tool_result"))
            take_images(json_member(block, "content"), attachment, true, refusal, images);
        if (!is_image(block))
            continue;
        const char *cause = refusal ?: find_data(block, &attachment);
        attachment.refusal = cause ? string_copy(cause) : NULL;
        json_array_set_new(blocks, i, images_attach(images, attachment));
    }
}

static bool refuse_block(const json_t *block, const ServedModel *model, Problem *problem) {
    const char *type = json_member_string(block, "type"), *cause = model->no_tower.message;
    if (is_image(block) && *cause)
        return reject(problem, PROBLEM_UNSUPPORTED, "content",
                      "content of type \"%.40s\" is not supported; images are off, since %s", type, cause);
    return reject(problem, PROBLEM_UNSUPPORTED, "content", "content of type \"%.40s\" is not supported; %s",
                  type, model->tower ? "tpd serves only text and images" : "tpd serves only text");
}

bool content_take_attachments(const json_t *list, const char *name, bool is_continued,
                              const ServedModel *model, Images *images, BlockPlace *place, Problem *problem) {
    size_t newest = find_newest_turn(list, is_continued);
    for (size_t at = 0; model->tower && at < json_array_size(list); at++) {
        const json_t *message = json_array_get(list, at);
        bool may_show = !is_instruction(message) && !member_is(message, "role", "assistant");
        take_images(json_member(message, "content") ?: json_member(message, "output"),
                    (Attachment){.list = name, .message = at, .is_new = at == newest}, false,
                    may_show ? NULL : "only the user and tools can show one", images);
    }

    const json_t *content = json_member(json_array_get(list, newest), "content");
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *block = json_array_get(content, i);
        *place = (BlockPlace){newest, i, json_member_string(block, "type")};
        if (!inside_of(block) && !has_type(block, "tool_use"))
            return refuse_block(block, model, problem);
    }
    return true;
}
