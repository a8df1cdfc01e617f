/* Decoded images, and the file formats that give them. */
#pragma once

#include "tpd/image.h"

typedef struct Bitmap {
    ImageSize size;
    uint8_t *pixels; /* [height][width][red, green, blue] */
} Bitmap;

static inline void bitmap_free(Bitmap *bitmap) {
    free_pointer(&bitmap->pixels);
}

#define AUTO_BITMAP CLEANUP(bitmap_free) Bitmap

static inline size_t bitmap_stride(const Bitmap *bitmap) {
    return (size_t)bitmap->size.width * IMAGE_CHANNELS;
}

/* The size of the upright image, within the limits. */
bool bitmap_measure(const Buffer *file, ImageSize *size, Error *error);
/* Upright, and over white where it was transparent. Colour profiles are ignored, as they were in training. */
bool bitmap_decode(const Buffer *file, Bitmap *bitmap, Error *error);
void bitmap_resize(Bitmap *bitmap, ImageSize size, Filter filter);

/* ---- The formats */

typedef struct ImageHeader {
    ImageSize size;  /* as stored */
    int orientation; /* EXIF's, from 1 to 8; 0 without one */
    int channels;    /* that the reader writes: 3, or 4 with alpha */
} ImageHeader;

/* Fills in the header. With `pixels`, which has room for what that header describes, also decodes. */
typedef bool FormatReader(const uint8_t *file, size_t bytes, ImageHeader *header, uint8_t *pixels,
                          Error *error);

FormatReader read_png, read_jpeg, read_webp;

/* Of an EXIF block, with or without its "Exif" prefix. */
int exif_orientation(const uint8_t *block, size_t bytes);
