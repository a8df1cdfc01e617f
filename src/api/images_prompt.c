/* Images on their way through the chat template and the tokenizer. */
#include <stdlib.h>
#include <string.h>

#include "api/images.h"

typedef struct Text {
    const char *at;
    const char *end;
} Text;

static const char *find(Text text, const char *word) {
    return memmem(text.at, text.end - text.at, word, strlen(word));
}

static void append_text(Buffer *buffer, Text text) {
    buffer_append(buffer, text.at, text.end - text.at);
}

/* Takes the next mark, and what comes before it, from `rest`. NULL if there is none. */
static Attachment *take_mark(const Images *images, Text *rest, Text *before) {
    const char *mark = images->count > 0 ? find(*rest, images->mark) : NULL;
    char *after = NULL;
    size_t index = mark ? strtoul(mark + strlen(images->mark), &after, 10) : 0;
    if (!mark || *after != '_' || index >= images->count)
        return NULL;
    *before = (Text){rest->at, mark};
    rest->at = after + 1;
    return &images->attachments[index];
}

/* ---- Before the template */

static void flush_part(Buffer *text, json_t *parts) {
    if (text->length > 0)
        json_array_append_new(parts, json_pack("{ss so}", "type", "text", "text",
                                               json_stringn_nocheck(text->data, text->length)));
    buffer_truncate(text, 0);
}

static void show_in_message(Images *images, json_t *message, bool takes_parts) {
    const json_t *content = json_member(message, "content");
    Text rest = {json_string_value(content), json_string_value(content) + json_string_length(content)},
         before;
    json_auto_t *parts = json_array();
    AUTO_BUFFER text = {0};
    for (Attachment *attachment; (attachment = take_mark(images, &rest, &before));) {
        if (!attachment->picture) {
            append_text(&text, before);
            buffer_printf(&text, "[An image was left out: %s.]", attachment->refusal);
            continue;
        }
        /* Blocks were joined with line breaks, but templates put none around an image. */
        Text mark = {before.end, rest.at};
        before.end -= before.end > before.at && before.end[-1] == '\n';
        rest.at += *rest.at == '\n';
        append_text(&text, before);
        attachment->is_part = takes_parts;
        if (takes_parts) {
            flush_part(&text, parts);
            json_array_append_new(parts, json_pack("{ss}", "type", "image"));
        }
        append_text(&text, mark);
        if (takes_parts)
            flush_part(&text, parts);
    }
    append_text(&text, rest);
    if (json_array_size(parts) > 0) {
        flush_part(&text, parts);
        json_object_set(message, "content", parts);
    } else {
        json_object_set_new(message, "content", json_stringn_nocheck(buffer_string(&text), text.length));
    }
}

/* Templates know images in the user's turns at best. Elsewhere, one stands in the text as it would there. */
void images_show(Images *images, const ServedModel *model, json_t *messages) {
    for (size_t i = 0; images->count > 0 && i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (json_member_string(message, "content"))
            show_in_message(images, message,
                            model->takes_image_parts &&
                                strcmp(json_member_string(message, "role"), "user") == 0);
    }
}

/* ---- After it */

typedef struct Speller {
    Images *images;
    const ImageWords *words;
    Buffer text;
    size_t tokens; /* image tokens in it */
} Speller;

static void spell_text(Speller *speller, Text text) {
    append_text(&speller->text, text);
    for (; (text.at = find(text, speller->words->token)); text.at++)
        speller->tokens++;
}

static void spell_tile(Speller *speller, const Attachment *attachment, int tile) {
    Images *images = speller->images;
    images->places =
        array_reserve(images->places, &images->place_capacity, images->place_count + 1, sizeof(TilePlace));
    images->places[images->place_count++] =
        (TilePlace){attachment - images->attachments, tile, speller->tokens++};
    buffer_append_string(&speller->text, speller->words->token);
}

static void spell_image(Speller *speller, const Attachment *attachment, bool is_wrapped) {
    const ImageWords *words = speller->words;
    ImageSize grid = attachment->picture->tiling.grid;
    for (int row = 0; row < grid.height; row++) {
        for (int column = 0; column < grid.width; column++) {
            buffer_printf(&speller->text, "%s<row_%d_col_%d>", words->before, row + 1, column + 1);
            spell_tile(speller, attachment, row * grid.width + column);
        }
        buffer_append_string(&speller->text, row + 1 < grid.height ? "\n" : "\n\n");
    }
    buffer_printf(&speller->text, "%s%s", is_wrapped ? "" : words->before,
                  words->labels_tiles ? "<global-img>" : "");
    spell_tile(speller, attachment, (int)image_area(grid));
    buffer_append_string(&speller->text, is_wrapped ? "" : words->after);
}

static const char *find_last(Text text, const char *word) {
    const char *last = NULL;
    for (; (text.at = find(text, word)); text.at++)
        last = text.at;
    return last;
}

void images_spell(Images *images, const ServedModel *model, Buffer *text) {
    if (images->count == 0)
        return;
    Speller speller = {images, &model->tower->words, {0}, 0};
    Text rest = {buffer_string(text), buffer_string(text) + text->length}, before;
    for (const Attachment *attachment; (attachment = take_mark(images, &rest, &before));) {
        /* The mark of a part follows whatever the template wrote for it. */
        const char *written = attachment->is_part ? find_last(before, speller.words->token) : NULL;
        spell_text(&speller, (Text){before.at, written ?: before.end});
        if (attachment->picture)
            spell_image(&speller, attachment, written && speller.words->is_templated);
        if (written)
            spell_text(&speller, (Text){written + strlen(speller.words->token), before.end});
    }
    append_text(&speller.text, rest);
    buffer_free(text);
    *text = speller.text;
}

bool images_expand(Images *images, const ServedModel *model, TokenList *prompt, Problem *problem) {
    if (images->place_count == 0)
        return true;
    AUTO_TOKENS brief = *prompt;
    *prompt = (TokenList){0};
    const TilePlace *next = images->places, *end = next + images->place_count;
    for (size_t i = 0, ordinal = 0; i < brief.count; i++) {
        int count = 1;
        if (brief.ids[i] == model->image_token && next < end && next->ordinal == ordinal++) {
            ImageSpan span = {images->attachments[next->attachment].picture, next->tile, (int)prompt->count,
                              0};
            image_spans_append(&images->spans, span);
            count = image_span_tokens(&span);
            next++;
        }
        while (count-- > 0)
            token_list_append(prompt, brief.ids[i]);
    }
    return next == end ||
           reject(problem, PROBLEM_INVALID, "messages", "the tokenizer did not read each %s as one token",
                  model->tower->words.token);
}
