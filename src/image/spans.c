/* The tiles of a prompt, and what they mean for each of its rows. */
#include <stdlib.h>

#include "tpd/image.h"

/* Of the text after so many spans. */
static int rope_shift_after(const ImageSpans *list, size_t count) {
    const ImageSpan *last = count > 0 ? &list->spans[count - 1] : NULL;
    if (!last || last->picture->rules.rows != ROWS_ON_AXES)
        return 0;
    ImageSize tokens = last->picture->tiling.tokens;
    return last->rope_shift + MAX(tokens.width, tokens.height) - image_span_tokens(last);
}

void image_spans_append(ImageSpans *list, ImageSpan span) {
    span.rope_shift = rope_shift_after(list, list->count);
    list->spans = array_reserve(list->spans, &list->capacity, list->count + 1, sizeof span);
    list->spans[list->count++] = span;
    picture_retain(span.picture);
}

ImageSpans image_spans_copy(const ImageSpans *list) {
    ImageSpans copy = {0};
    for (size_t i = 0; i < list->count; i++)
        image_spans_append(&copy, list->spans[i]);
    return copy;
}

void image_spans_free(ImageSpans *list) {
    for (size_t i = 0; i < list->count; i++)
        picture_release(list->spans[i].picture);
    free(list->spans);
    *list = (ImageSpans){0};
}

size_t image_spans_find(const ImageSpans *list, int position) {
    size_t low = 0, high = list->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (image_span_end(&list->spans[middle]) > position)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

RowImage image_spans_row(const ImageSpans *list, int position) {
    size_t index = image_spans_find(list, position);
    RowImage row = {.rope_shift = rope_shift_after(list, index)};
    if (index == list->count || position < list->spans[index].first)
        return row;

    const ImageSpan *span = &list->spans[index];
    int token = position - span->first, width = span->picture->tiling.tokens.width;
    row.feature = (int16_t)(1 + token);
    switch (span->picture->rules.rows) {
    case ROWS_AS_TEXT:
        break;
    case ROWS_ON_AXES:
        row.rope_shift -= token;
        row.down = (int16_t)(token / width);
        row.across = (int16_t)(token % width);
        break;
    case ROWS_SEE_AHEAD:
        row.ahead = (int16_t)(image_span_end(span) - 1 - position);
        break;
    }
    return row;
}
