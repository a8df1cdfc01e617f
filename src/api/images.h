/* A chat's images, from the blocks that a client sent to the spans of its prompt. Any one thread at a time.
 *
 * Each block is taken out of the messages first, and leaves a line of text that no client can guess: its
 * mark. So images pass through the dialects and the rewriting of conversations as text. Once the template has
 * rendered, each mark gives way to the model's own tokens.
 *
 * As content.h has it, an image that cannot be read is refused only where the user has just attached it. */
#pragma once

#include "api/served_model.h"
#include "tpd/record.h"

enum {
    MAX_IMAGES = 512,
    MAX_REQUEST_PIXELS = 1 << 30,
};

typedef struct Attachment {
    json_t *source;   /* a string whose end is the base64, or NULL */
    size_t offset;    /* of that */
    char *refusal;    /* why it cannot be read, once that is known */
    const char *list; /* where it was: list[message].content[block] */
    size_t message;
    size_t block;
    bool is_new;
    bool is_part; /* the template is shown it as an image */
    Picture *picture;
} Attachment;

/* One tile in a rendered prompt. */
typedef struct TilePlace {
    size_t attachment;
    int tile;
    size_t ordinal; /* among the image tokens, some of which a client may have typed */
} TilePlace;

/* All zeroes has none. */
typedef struct Images {
    char mark[40];
    Attachment *attachments;
    size_t count;
    size_t capacity;
    TilePlace *places; /* one for each span */
    size_t place_count;
    size_t place_capacity;
    ImageSpans spans;
} Images;

/* Takes over the attachment's `source` and `refusal`. Returns a new block of text to put in its place. */
json_t *images_attach(Images *images, Attachment attachment);
/* Lets go of all but the spans. */
void images_release_attachments(Images *images);
void images_free(Images *images);

/* ---- A new request, in this order */

/* Checks all headers and the limits, and only then that each image decodes. */
bool images_open(Images *images, const ServedModel *model, const CacheSalt *salt, bool must_fit,
                 Problem *problem);
/* Gives normalised messages the form in which the template expects images, and writes the notes. */
void images_show(Images *images, const ServedModel *model, json_t *messages);
/* Leaves one image token for each tile in the rendered text. */
void images_spell(Images *images, const ServedModel *model, Buffer *text);
/* Makes each of those as many as its tile has, and fills in the spans. */
bool images_expand(Images *images, const ServedModel *model, TokenList *prompt, Problem *problem);
void images_write_note(const Images *images, Buffer *notes);

/* ---- A resumed one. Decodes nothing. False if the images would not become the same tiles again. */
bool images_read_note(Images *images, const ServedModel *model, Record note, size_t prompt_length);

size_t images_memory(const Images *images);
