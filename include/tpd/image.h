/* From an image file to the tiles of pixels that a vision tower reads. Files come from clients: every size is
 * checked from the header, before anything is decoded. Any thread, unless a comment says otherwise. */
#pragma once

#include "tpd/base.h"
#include "tpd/step.h"

enum {
    IMAGE_MAX_BYTES = 20 << 20,
    IMAGE_MAX_SIDE = 1 << 15,
    IMAGE_MAX_PIXELS = 1 << 26,
    IMAGE_CHANNELS = 3,
};

typedef struct ImageSize {
    int width;
    int height;
} ImageSize;

static inline size_t image_area(ImageSize size) {
    return (size_t)size.width * size.height;
}

/* ---- How a model wants its images. These follow transformers' image processors. */

typedef enum SizeRule {
    SIZE_AREA_WITHIN, /* whole tokens, nearest to the image's own size; then within the bounds (Qwen) */
    SIZE_FILL_AREA,   /* as many whole tokens as the bound allows (Gemma) */
    SIZE_SQUARES,     /* squares that cover it at a given length, then all of it in one more (SmolVLM) */
} SizeRule;

typedef enum Filter {
    FILTER_BILINEAR,
    FILTER_BICUBIC,
    FILTER_LANCZOS,
} Filter;

/* How the language model treats a tile's tokens. */
typedef enum ImageRows {
    ROWS_AS_TEXT,
    ROWS_ON_AXES,   /* RoPE knows their row and column, and the text goes on from the larger (Qwen) */
    ROWS_SEE_AHEAD, /* they see each other both ways, so no step may end among them (Gemma) */
} ImageRows;

typedef struct ImageRules {
    ImageRows rows;
    SizeRule rule;
    Filter filter;
    int token_side; /* the pixels along one side of a token */
    int min_pixels; /* SIZE_AREA_WITHIN */
    int max_tokens; /* in one tile */
    int square;     /* SIZE_SQUARES: a tile's side, and the length of the image's longer one, in pixels */
    int longest;
} ImageRules;

/* An image becomes one tile, which may follow a grid of tiles of the same size that show its parts. */
typedef struct Tiling {
    ImageSize tile;
    ImageSize tokens; /* of each tile */
    ImageSize grid;   /* in tiles; zeroes without one */
    ImageSize scaled; /* SIZE_SQUARES: the size that the image takes first */
} Tiling;

Tiling image_tiling(const ImageRules *rules, ImageSize size);

static inline int tiling_count(const Tiling *tiling) {
    return (int)image_area(tiling->grid) + 1;
}

static inline size_t tile_bytes(const Tiling *tiling) {
    return image_area(tiling->tile) * IMAGE_CHANNELS;
}

/* ---- Pictures: files whose headers have been read. Decoding waits until someone needs the pixels, which
 * for a conversation's earlier images is seldom. A picture is shared by counting references. */

typedef struct ImageDigest {
    uint8_t bytes[32];
} ImageDigest;

typedef struct Picture {
    atomic_int references;
    Buffer file;
    ImageSize size; /* once it is upright */
    ImageRules rules;
    Tiling tiling;
    ImageDigest digest; /* a SHA-256 of the file and the rules, and so of the tiles */
    uint8_t *tiles;     /* [tiling_count()][height][width][red, green, blue], or NULL */
} Picture;

/* PNG, JPEG or WebP, whatever its sender called it. Both take any file, and give NULL with the cause. */
Picture *picture_open(const void *file, size_t bytes, const ImageRules *rules, Error *error);
Picture *picture_from_base64(const char *text, size_t length, const ImageRules *rules, Error *error);
Picture *picture_retain(Picture *picture);
void picture_release(Picture *picture); /* accepts NULL */
size_t picture_memory(const Picture *picture);

/* Before the picture is shared: whether all of it decodes. If so, and `keeps`, it may be given its tiles.
 * The process remembers thousands that did, each for one `salt`, and does not decode those again. */
bool picture_verify(Picture *picture, const uint8_t salt[32], bool keeps, Error *error);
/* The caller frees the tiles. */
uint8_t *picture_make_tiles(const Picture *picture, Error *error);

/* A thread that decodes verified pictures for one other thread, which must not wait. */
typedef struct PictureLoader PictureLoader;

/* While it decodes, `*at_work` holds the job that asked, and otherwise 0. */
PictureLoader *picture_loader_new(void (*wake)(void *context), void *context, _Atomic uint64_t *at_work,
                                  Error *error);
void picture_loader_free(PictureLoader *loader); /* accepts NULL */
/* The picture's tiles, good until the next call. Or NULL, and then `wake` says when to ask again. */
const uint8_t *picture_loader_tiles(PictureLoader *loader, Picture *picture, uint64_t job);

/* ---- Prompts */

/* The tokens of a prompt that stand for one tile, row by row. */
typedef struct ImageSpan {
    Picture *picture;
    int tile;
    int first;      /* the position of its first token */
    int rope_shift; /* of the text before it; image_spans_append() fills it in */
} ImageSpan;

static inline int image_span_tokens(const ImageSpan *span) {
    return (int)image_area(span->picture->tiling.tokens);
}

static inline int image_span_end(const ImageSpan *span) {
    return span->first + image_span_tokens(span);
}

/* In order of position. Each span holds a reference to its picture. All zeroes is an empty list. */
typedef struct ImageSpans {
    ImageSpan *spans;
    size_t count;
    size_t capacity;
} ImageSpans;

void image_spans_append(ImageSpans *list, ImageSpan span);
ImageSpans image_spans_copy(const ImageSpans *list);
void image_spans_free(ImageSpans *list);
/* The index of the first span that ends after this position, or `count`. */
size_t image_spans_find(const ImageSpans *list, int position);
RowImage image_spans_row(const ImageSpans *list, int position);
