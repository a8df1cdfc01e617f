/* A request's attachments, and the pictures in them. */
#include "api/images.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

enum {
    KEPT_TILE_BYTES = 32 << 20 /* of a request; other tiles are made again when their turn comes */
};

json_t *images_attach(Images *images, Attachment attachment) {
    if (images->count == 0) {
        uint64_t secret = 0;
        while (getrandom(&secret, sizeof secret, 0) < 0)
            continue;
        snprintf(images->mark, sizeof images->mark, "TPD_IMAGE_%016" PRIx64 "_", secret);
    }
    images->attachments =
        array_reserve(images->attachments, &images->capacity, images->count + 1, sizeof attachment);
    images->attachments[images->count] = attachment;
    return json_pack("{ss so}", "type", "text", "text",
                     json_sprintf("%s%zu_", images->mark, images->count++));
}

void images_release_attachments(Images *images) {
    for (size_t i = 0; i < images->count; i++) {
        json_decref(images->attachments[i].source);
        free(images->attachments[i].refusal);
        picture_release(images->attachments[i].picture);
    }
    free(images->attachments);
    free(images->places);
    *images = (Images){.spans = images->spans};
}

void images_free(Images *images) {
    images_release_attachments(images);
    image_spans_free(&images->spans);
}

size_t images_memory(const Images *images) {
    size_t bytes = 0;
    for (size_t i = 0; i < images->spans.count; i++)
        bytes += images->spans.spans[i].tile == 0 ? picture_memory(images->spans.spans[i].picture) : 0;
    return bytes;
}

/* ---- Opening */

static Picture *open_picture(Attachment *attachment, const ServedModel *model) {
    Error error;
    if (attachment->picture || attachment->refusal)
        return attachment->picture;
    attachment->picture = picture_from_base64(json_string_value(attachment->source) + attachment->offset,
                                              json_string_length(attachment->source) - attachment->offset,
                                              &model->tower->rules, &error);
    if (!attachment->picture)
        attachment->refusal = string_copy(error.message);
    return attachment->picture;
}

/* The path in brackets is the one by which Claude Code drops a block. */
static bool may_go_on(const Attachment *attachment, Problem *problem) {
    if (!attachment->refusal || !attachment->is_new)
        return true;
    AUTO_FREE char *parameter = string_format("%s[%zu]", attachment->list, attachment->message);
    return reject(problem, attachment->source ? PROBLEM_INVALID : PROBLEM_UNSUPPORTED, parameter,
                  "%s: %s (%s.%zu.content.%zu.image)", parameter, attachment->refusal, attachment->list,
                  attachment->message, attachment->block);
}

static bool check_headers(Images *images, const ServedModel *model, bool must_fit, Problem *problem) {
    const char *list = images->attachments->list;
    if (images->count > MAX_IMAGES)
        return reject(problem, PROBLEM_INVALID, list, "the request has %zu images, but the limit is %d",
                      images->count, MAX_IMAGES);
    size_t pixels = 0, tokens = 0;
    for (Attachment *attachment = images->attachments; attachment < images->attachments + images->count;
         attachment++) {
        const Picture *picture = open_picture(attachment, model);
        if (!may_go_on(attachment, problem))
            return false;
        pixels += picture ? image_area(picture->size) : 0;
        tokens += picture ? tiling_count(&picture->tiling) * image_area(picture->tiling.tokens) : 0;
    }
    if (must_fit && tokens > (size_t)model->context)
        return reject(problem, PROBLEM_TOO_LONG, list,
                      "This model's maximum context length is %d tokens, but the images alone have %zu. "
                      "Shorten the prompt.",
                      model->context, tokens);
    return pixels <= MAX_REQUEST_PIXELS ||
           reject(problem, PROBLEM_INVALID, list,
                  "the request's images have %zu pixels, but the limit is %d; scale them down", pixels,
                  MAX_REQUEST_PIXELS);
}

bool images_open(Images *images, const ServedModel *model, const CacheSalt *salt, bool must_fit,
                 Problem *problem) {
    if (images->count > 0 && !check_headers(images, model, must_fit, problem))
        return false;
    size_t kept = 0;
    for (size_t i = 0; i < images->count; i++) {
        Attachment *attachment = &images->attachments[i];
        Picture *picture = attachment->picture;
        if (!picture)
            continue;
        size_t bytes = tiling_count(&picture->tiling) * tile_bytes(&picture->tiling);
        Error error;
        if (picture_verify(picture, salt->bytes, must_fit && kept + bytes <= KEPT_TILE_BYTES, &error)) {
            kept += picture->tiles ? bytes : 0;
            continue;
        }
        picture_release(picture);
        attachment->picture = NULL;
        attachment->refusal = string_copy(error.message);
        if (!may_go_on(attachment, problem))
            return false;
    }
    return true;
}

/* ---- The request journal. Add new fields only at the end of a tile's record. */

void images_write_note(const Images *images, Buffer *notes) {
    for (size_t i = 0; i < images->spans.count; i++) {
        const ImageSpan *span = &images->spans.spans[i];
        size_t start = record_begin(notes);
        record_put(notes, images->places[i].attachment, 4);
        record_put(notes, span->tile, 4);
        record_put(notes, span->first, 4);
        for (size_t at = 0; at < sizeof span->picture->digest; at++)
            record_put(notes, span->picture->digest.bytes[at], 1);
        record_end(notes, start);
    }
}

bool images_read_note(Images *images, const ServedModel *model, Record note, size_t prompt_length) {
    size_t end = 0;
    for (Record tile; record_next(&note, &tile);) {
        size_t index = record_take(&tile, 4), number = record_take(&tile, 4), first = record_take(&tile, 4);
        Picture *picture = index < images->count ? open_picture(&images->attachments[index], model) : NULL;
        if (!picture || number >= (size_t)tiling_count(&picture->tiling) || first < end)
            return false;
        end = first + image_area(picture->tiling.tokens);
        for (size_t at = 0; at < sizeof picture->digest; at++)
            if (record_take(&tile, 1) != picture->digest.bytes[at])
                return false;
        if (end > prompt_length)
            return false;
        image_spans_append(&images->spans, (ImageSpan){picture, (int)number, (int)first, 0});
    }
    return note.left == 0;
}
