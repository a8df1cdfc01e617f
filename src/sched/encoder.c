#include "encoder.h"

#include <math.h>
#include <string.h>

/* The sequence's next tile, if that begins before `end`. */
static const ImageSpan *next_tile(const Sequence *sequence, int end) {
    const ImageSpans *images = &sequence->job.images;
    size_t index = image_spans_find(images, sequence->computed);
    return index < images->count && images->spans[index].first < end ? &images->spans[index] : NULL;
}

static bool holds(const Encoder *encoder, const ImageSpan *span) {
    return span && span->tile == encoder->tile &&
           memcmp(&span->picture->digest, &encoder->digest, sizeof encoder->digest) == 0;
}

void encoder_begin_step(Encoder *encoder) {
    encoder->is_taken = false;
    encoder->client = NULL;
    encoder->pixels = NULL;
}

void encoder_note(Encoder *encoder, const Sequence *sequence) {
    encoder->is_taken |= holds(encoder, next_tile(sequence, sequence->computed + encoder->step_tokens));
}

/* A suspect has its steps to itself, so it cannot wait for the others. */
static bool take(Encoder *encoder, const Sequence *sequence, const ImageSpan *span) {
    if (!holds(encoder, span)) {
        if (encoder->is_taken && !sequence->job.alone)
            return false;
        encoder->digest = span->picture->digest;
        encoder->tile = span->tile;
        encoder->stages = 0;
    }
    encoder->is_taken = true;
    return true;
}

static void plan_stages(Encoder *encoder, const Sequence *sequence, const ImageSpan *span, Step *step) {
    const TowerSpec *tower = encoder->limits.tower;
    const Tiling *tiling = &span->picture->tiling;
    if (encoder->stages == 0) {
        const uint8_t *tiles = picture_loader_tiles(encoder->limits.loader, span->picture, sequence->job.id);
        if (!tiles)
            return;
        encoder->pixels = tiles + span->tile * tile_bytes(tiling);
    }
    double affordable = fmax(encoder->limits.work / tower_stage_work(tower, image_span_tokens(span)), 1);
    step->encoding = (StepEncoding){
        .first_stage = encoder->stages,
        .stage_count = (int)fmin(affordable, tower_stage_count(tower) - encoder->stages),
        .width = tiling->tile.width,
        .height = tiling->tile.height,
    };
    encoder->stages += step->encoding.stage_count;
    encoder->client = sequence;
}

int encoder_advance(Encoder *encoder, const Sequence *sequence, int end, Step *step) {
    const ImageSpan *span = next_tile(sequence, end);
    if (!span)
        return end;
    int before = MAX(span->first, sequence->computed), all_stages = tower_stage_count(encoder->limits.tower);
    if (!take(encoder, sequence, span))
        return before;
    if (encoder->stages < all_stages && !encoder->client)
        plan_stages(encoder, sequence, span, step);

    bool is_cut = span->picture->rules.rows == ROWS_SEE_AHEAD && end < image_span_end(span);
    if (encoder->stages < all_stages || is_cut)
        return before;
    const ImageSpans *images = &sequence->job.images;
    return span + 1 < images->spans + images->count ? MIN(end, span[1].first) : end;
}

bool encoder_is_ready(const Encoder *encoder, const Sequence *sequence) {
    return holds(encoder, next_tile(sequence, sequence->computed + 1)) &&
           encoder->stages == tower_stage_count(encoder->limits.tower);
}

void encoder_end_step(const Encoder *encoder, Step *step, uint64_t *ids) {
    if (!encoder->client)
        return;
    StepEncoding *encoding = &step->encoding;
    if (encoder->pixels)
        memcpy(step->pages + step->page_count, encoder->pixels,
               (size_t)encoding->width * encoding->height * IMAGE_CHANNELS);
    encoding->adds_job = true;
    for (int i = 0; i < step->sequence_count; i++)
        encoding->adds_job &= ids[i] != encoder->client->job.id;
    if (encoding->adds_job)
        ids[step->sequence_count] = encoder->client->job.id;
}
