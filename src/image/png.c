/* PNG, through libpng: every colour type and depth, interlaced or not. */
#include <png.h>
#include <string.h>

#include "image/bitmap.h"

enum {
    MAX_TAIL_BYTES = 1024, /* after the last row, only the checksums are due */
};

typedef struct Input {
    const uint8_t *at;
    size_t left;
    png_uint_32 height; /* 0 until the header is read */
    size_t tail;        /* bytes asked for after the last row */
} Input;

static bool has_all_rows(png_structp png, const Input *input) {
    return input->height > 0 && (png_get_current_row_number(png) >= input->height ||
                                 png_get_current_pass_number(png) >= PNG_INTERLACE_ADAM7_PASSES);
}

static void take(png_structp png, png_bytep out, size_t bytes) {
    Input *input = png_get_io_ptr(png);
    /* libpng would inflate all that follows the last row, to a thousand times the file's size. */
    input->tail += has_all_rows(png, input) ? bytes : 0;
    if (input->tail > MAX_TAIL_BYTES)
        png_longjmp(png, 1);
    if (bytes > input->left)
        png_error(png, "the file ends too soon");
    memcpy(out, input->at, bytes);
    input->at += bytes;
    input->left -= bytes;
}

static void on_error(png_structp png, png_const_charp message) {
    error_set(png_get_error_ptr(png), ERROR_INVALID, "the PNG is damaged: %s", message);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, png_const_charp message) {
    (void)png, (void)message;
}

static void read_header(png_structp png, png_infop info, ImageHeader *header) {
    /* Texts and profiles are compressed too, and could take any time to inflate. */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT, (png_const_bytep) "eXIf", 1);
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX); /* the caller has its own */
    png_read_info(png, info);
    png_bytep exif = NULL;
    png_uint_32 exif_bytes = 0;
    png_get_eXIf_1(png, info, &exif_bytes, &exif);
    bool has_alpha =
        png_get_color_type(png, info) & PNG_COLOR_MASK_ALPHA || png_get_valid(png, info, PNG_INFO_tRNS);
    *header = (ImageHeader){
        .size = {(int)png_get_image_width(png, info), (int)png_get_image_height(png, info)},
        .orientation = exif_orientation(exif, exif_bytes),
        .channels = IMAGE_CHANNELS + has_alpha,
    };
}

static void read_pixels(png_structp png, png_infop info, const ImageHeader *header, uint8_t *pixels) {
    size_t stride = (size_t)header->size.width * header->channels;
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    if (png_get_rowbytes(png, info) != stride)
        png_error(png, "its transparency does not suit its colours");
    ((Input *)png_get_io_ptr(png))->height = header->size.height;
    while (passes-- > 0)
        for (int row = 0; row < header->size.height; row++)
            png_read_row(png, pixels + row * stride, NULL);
}

static bool try_reading(png_structp png, png_infop info, ImageHeader *header, uint8_t *pixels) {
    if (setjmp(png_jmpbuf(png)))
        return ((const Input *)png_get_io_ptr(png))->tail > MAX_TAIL_BYTES;
    read_header(png, info, header);
    if (pixels)
        read_pixels(png, info, header, pixels);
    return true;
}

bool read_png(const uint8_t *file, size_t bytes, ImageHeader *header, uint8_t *pixels, Error *error) {
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, error, on_error, on_warning);
    png_infop info = png_create_info_struct(png);
    Input input = {.at = file, .left = bytes};
    png_set_read_fn(png, &input, take);
    bool is_read =
        info ? try_reading(png, info, header, pixels) : fail(error, ERROR_UNAVAILABLE, "libpng cannot start");
    png_destroy_read_struct(&png, &info, NULL);
    return is_read;
}
