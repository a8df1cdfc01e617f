/* An image on its way to tiles. Input: a byte that chooses the model's rules, and a file or its base64. */
#include <stdlib.h>

#include "fuzz.h"
#include "tpd/image.h"

enum {
    MOST_PIXELS = 1 << 18 /* larger ones only take longer; their headers are still read */
};

static const ImageRules all_rules[] = {
    {ROWS_ON_AXES, SIZE_AREA_WITHIN, FILTER_BICUBIC, .token_side = 8, .min_pixels = 256, .max_tokens = 40},
    {ROWS_SEE_AHEAD, SIZE_FILL_AREA, FILTER_BILINEAR, .token_side = 6, .max_tokens = 30},
    {ROWS_AS_TEXT, SIZE_SQUARES, FILTER_LANCZOS, .token_side = 8, .max_tokens = 4, .square = 16,
     .longest = 45},
};

static void check_tiling(const Picture *picture) {
    const Tiling *tiling = &picture->tiling;
    REQUIRE(image_area(picture->size) > 0 && image_area(picture->size) <= IMAGE_MAX_PIXELS);
    REQUIRE(image_area(tiling->tokens) > 0 &&
            image_area(tiling->tokens) <= (size_t)picture->rules.max_tokens);
    REQUIRE(tiling->tile.width == tiling->tokens.width * picture->rules.token_side);
    REQUIRE(tiling->tile.height == tiling->tokens.height * picture->rules.token_side);
}

/* The loader counts on a picture that decoded once to do so again, and the cache on the same pixels. */
static void check_decoding(const Picture *picture) {
    Error error = {0};
    AUTO_FREE uint8_t *first = picture_make_tiles(picture, &error);
    REQUIRE(first || error.message[0]);
    if (!first)
        return;
    AUTO_FREE uint8_t *again = picture_make_tiles(picture, &error);
    REQUIRE(again &&
            memcmp(first, again, tiling_count(&picture->tiling) * tile_bytes(&picture->tiling)) == 0);
}

int LLVMFuzzerTestOneInput(const char *data, size_t size) {
    Span input = {data, size};
    uint8_t choice = take_byte(&input);
    const ImageRules *rules = &all_rules[choice % COUNT_OF(all_rules)];
    Error error;
    Picture *picture = choice >= 128 ? picture_from_base64(input.data, input.length, rules, &error)
                                     : picture_open(input.data, input.length, rules, &error);
    if (!picture)
        return 0;
    check_tiling(picture);
    if (image_area(picture->size) <= MOST_PIXELS)
        check_decoding(picture);
    picture_release(picture);
    return 0;
}
