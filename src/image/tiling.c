/* The size that a model gives an image. Each rule rounds where transformers does, so token counts agree.
 * Where that refuses a very narrow image, these squeeze it instead. */
#include <math.h>
#include <stdlib.h>

#include "tpd/image.h"

/* One tile of about so many tokens. */
static Tiling one_tile(const ImageRules *rules, double across, double down) {
    ImageSize tokens = {.height = (int)fmin(fmax(down, 1), rules->max_tokens)};
    tokens.width = MIN((int)fmax(across, 1), rules->max_tokens / tokens.height);
    return (Tiling){.tile = {tokens.width * rules->token_side, tokens.height * rules->token_side},
                    .tokens = tokens};
}

static Tiling keep_area_within(const ImageRules *rules, ImageSize size) {
    double side = rules->token_side, area = (double)image_area(size);
    double across = nearbyint(size.width / side), down = nearbyint(size.height / side);
    if (across * down > rules->max_tokens) {
        double factor = sqrt(area / (rules->max_tokens * side * side));
        return one_tile(rules, floor(size.width / factor / side), floor(size.height / factor / side));
    }
    if (across * down * side * side < rules->min_pixels) {
        double factor = sqrt(rules->min_pixels / area);
        return one_tile(rules, ceil(size.width * factor / side), ceil(size.height * factor / side));
    }
    return one_tile(rules, across, down);
}

static Tiling fill_area(const ImageRules *rules, ImageSize size) {
    double side = rules->token_side,
           factor = sqrt(rules->max_tokens * side * side / (double)image_area(size));
    return one_tile(rules, floor(factor * size.width / side), floor(factor * size.height / side));
}

/* With this longer side, and the other rounded down and then up to a multiple. */
static ImageSize with_longer_side(ImageSize size, int length, int multiple) {
    double aspect = (double)size.width / size.height;
    bool is_wide = size.width >= size.height;
    int other = (int)round_up((int)(is_wide ? length / aspect : length * aspect), multiple);
    other = MAX(other, 1);
    return is_wide ? (ImageSize){length, other} : (ImageSize){other, length};
}

static Tiling cut_squares(const ImageRules *rules, ImageSize size) {
    int square = rules->square, tokens = square / rules->token_side;
    Tiling tiling = {.tile = {square, square},
                     .tokens = {tokens, tokens},
                     .scaled = with_longer_side(size, rules->longest, 2)};
    if (rules->longest > square) {
        ImageSize covered = with_longer_side(tiling.scaled, (int)round_up(rules->longest, square), square);
        tiling.grid =
            (ImageSize){(int)divide_up(covered.width, square), (int)divide_up(covered.height, square)};
    }
    return tiling;
}

Tiling image_tiling(const ImageRules *rules, ImageSize size) {
    switch (rules->rule) {
    case SIZE_AREA_WITHIN:
        return keep_area_within(rules, size);
    case SIZE_FILL_AREA:
        return fill_area(rules, size);
    case SIZE_SQUARES:
        return cut_squares(rules, size);
    }
    abort();
}
