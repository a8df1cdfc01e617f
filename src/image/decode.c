/* What all formats share: telling them apart, the limits, transparency and orientation. */
#include <stdlib.h>
#include <string.h>

#include "image/bitmap.h"

/* ---- Orientation */

typedef struct Tiff {
    const uint8_t *data;
    size_t bytes;
} Tiff;

/* 0 beyond the end. */
static size_t tiff_number(Tiff tiff, size_t at, size_t width) {
    size_t number = 0;
    for (size_t i = 0; at + width <= tiff.bytes && i < width; i++)
        number = number << 8 | tiff.data[tiff.data[0] == 'M' ? at + i : at + width - 1 - i];
    return number;
}

int exif_orientation(const uint8_t *block, size_t bytes) {
    enum {
        TIFF_MAGIC = 42,
        ENTRY_BYTES = 12,
        ORIENTATION_TAG = 0x0112,
    };
    static const char prefix[] = "Exif\0";
    Tiff tiff = {block, bytes};
    if (bytes >= sizeof prefix && memcmp(block, prefix, sizeof prefix) == 0)
        tiff = (Tiff){block + sizeof prefix, bytes - sizeof prefix};
    if (tiff_number(tiff, 2, 2) != TIFF_MAGIC)
        return 0;
    size_t directory = tiff_number(tiff, 4, 4), count = tiff_number(tiff, directory, 2);
    for (size_t at = directory + 2; count-- > 0 && at < tiff.bytes; at += ENTRY_BYTES) {
        size_t value = tiff_number(tiff, at + 8, 2);
        if (tiff_number(tiff, at, 2) == ORIENTATION_TAG && value <= 8)
            return (int)value;
    }
    return 0;
}

/* Where the upright image's pixels are in the stored one. */
static const struct Turn {
    bool transposes, from_right, from_bottom;
} turns[] = {
    [2] = {false, true, false}, [3] = {false, true, true}, [4] = {false, false, true},
    [5] = {true, false, false}, [6] = {true, false, true}, [7] = {true, true, true},
    [8] = {true, true, false},
};

static ImageSize upright_size(const ImageHeader *header) {
    ImageSize size = header->size;
    return turns[header->orientation].transposes ? (ImageSize){size.height, size.width} : size;
}

static void set_upright(Bitmap *bitmap, const ImageHeader *header) {
    struct Turn turn = turns[header->orientation];
    AUTO_BITMAP stored = *bitmap;
    *bitmap = (Bitmap){upright_size(header), reallocate(NULL, image_area(stored.size), IMAGE_CHANNELS)};
    uint8_t *out = bitmap->pixels;
    for (int y = 0; y < bitmap->size.height; y++) {
        for (int x = 0; x < bitmap->size.width; x++, out += IMAGE_CHANNELS) {
            size_t across = turn.transposes ? y : x, down = turn.transposes ? x : y;
            across = turn.from_right ? stored.size.width - 1 - across : across;
            down = turn.from_bottom ? stored.size.height - 1 - down : down;
            memcpy(out, stored.pixels + (down * stored.size.width + across) * IMAGE_CHANNELS, IMAGE_CHANNELS);
        }
    }
}

/* ---- Transparency */

static void lay_on_white(uint8_t *pixels, size_t count) {
    uint8_t *out = pixels;
    for (const uint8_t *in = pixels; count-- > 0; in += IMAGE_CHANNELS + 1) {
        unsigned alpha = in[IMAGE_CHANNELS];
        for (int i = 0; i < IMAGE_CHANNELS; i++)
            *out++ = (uint8_t)((in[i] * alpha + 255 * (255 - alpha) + 127) / 255);
    }
}

/* ---- Formats */

static const struct Format {
    const char *name;
    size_t offset;
    const char *signature;
    FormatReader *read; /* NULL for those that are only named in the refusal */
} formats[] = {
    {"PNG", 0, "\x89PNG", read_png},   {"JPEG", 0, "\xFF\xD8\xFF", read_jpeg},
    {"WebP", 8, "WEBP", read_webp},    {"GIF", 0, "GIF8", NULL},
    {"HEIC or AVIF", 4, "ftyp", NULL}, {"BMP", 0, "BM", NULL},
    {"TIFF", 0, "II*", NULL},          {"SVG", 0, "<svg", NULL},
    {"PDF", 0, "%PDF", NULL},
};

static FormatReader *choose_reader(const Buffer *file, Error *error) {
    const struct Format *found = NULL;
    for (const struct Format *format = formats; !found && format < formats + COUNT_OF(formats); format++) {
        size_t length = strlen(format->signature);
        if (file->length >= format->offset + length &&
            memcmp(file->data + format->offset, format->signature, length) == 0)
            found = format;
    }
    if (found && found->read)
        return found->read;
    error_set(error, ERROR_INVALID, "the image is %s; send PNG, JPEG or WebP",
              found ? found->name : "in no known format");
    return NULL;
}

static FormatReader *read_header(const Buffer *file, ImageHeader *header, Error *error) {
    FormatReader *read = choose_reader(file, error);
    if (!read || !read((const uint8_t *)file->data, file->length, header, NULL, error))
        return NULL;
    ImageSize size = header->size;
    if (MAX(size.width, size.height) <= IMAGE_MAX_SIDE && image_area(size) <= IMAGE_MAX_PIXELS)
        return read;
    error_set(error, ERROR_INVALID,
              "the image is %d by %d pixels, but the limits are %d a side and %d in all; scale it down",
              size.width, size.height, IMAGE_MAX_SIDE, IMAGE_MAX_PIXELS);
    return NULL;
}

bool bitmap_measure(const Buffer *file, ImageSize *size, Error *error) {
    ImageHeader header;
    if (!read_header(file, &header, error))
        return false;
    *size = upright_size(&header);
    return true;
}

bool bitmap_decode(const Buffer *file, Bitmap *bitmap, Error *error) {
    ImageHeader header;
    FormatReader *read = read_header(file, &header, error);
    if (!read)
        return false;
    uint8_t *pixels = allocate(image_area(header.size), header.channels);
    if (!read((const uint8_t *)file->data, file->length, &header, pixels, error)) {
        free(pixels);
        return false;
    }
    if (header.channels > IMAGE_CHANNELS)
        lay_on_white(pixels, image_area(header.size));
    *bitmap = (Bitmap){header.size, reallocate(pixels, image_area(header.size), IMAGE_CHANNELS)};
    if (header.orientation > 1)
        set_upright(bitmap, &header);
    return true;
}
