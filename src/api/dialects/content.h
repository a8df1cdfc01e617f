/* A message's content in any dialect, as the text that the model reads. Any thread.
 *
 * A client sends its whole history with each request, so a refusal of anything in it would end the
 * conversation for good. A block that the model cannot take therefore becomes a note, except where the user
 * has just attached it and can still take it back. */
#pragma once

#include "api/images.h"

/* The object's `key` is this text. */
bool member_is(const json_t *object, const char *key, const char *text);
/* The object's `type` is this one. */
bool has_type(const json_t *object, const char *type);

/* `content` is a string, a block or a list of them, which are joined with line breaks. Returns a new string,
 * or NULL. */
json_t *content_text(const json_t *content, const char *role, Problem *problem);
/* A new string that tells the model of a block or an item that it is not shown. */
json_t *content_note(const json_t *block);

typedef struct BlockPlace {
    size_t message;
    size_t block;
    const char *type;
} BlockPlace;

/* For `list`, a dialect's messages or items, which it calls `name`. Moves the images to `images`, if the
 * model reads them, and refuses whatever else the user attached to the newest turn. `is_continued`: a final
 * message of the assistant's is the beginning of the answer. `*place` is set to the block at fault. */
bool content_take_attachments(const json_t *list, const char *name, bool is_continued,
                              const ServedModel *model, Images *images, BlockPlace *place, Problem *problem);
