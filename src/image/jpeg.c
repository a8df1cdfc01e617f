/* JPEG, through libjpeg-turbo: baseline or progressive; grey, colour or CMYK. */
#include <setjmp.h>

/* Each needs the one before. */
/* clang-format off */
#include <stdio.h>
#include <jpeglib.h>
#include <jerror.h>
/* clang-format on */

#include "image/bitmap.h"

enum {
    MAX_SCANS = 32, /* encoders write 10 to 18; each can be a few bytes long and still cross all pixels */
    INKS = 4,
};

typedef struct Reader {
    struct jpeg_decompress_struct jpeg; /* first, so that a callback's argument is its Reader */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    Error *error;
} Reader;

static void on_error(j_common_ptr common) {
    Reader *reader = (Reader *)common;
    char message[JMSG_LENGTH_MAX];
    reader->errors.format_message(common, message);
    error_set(reader->error, ERROR_INVALID, "the JPEG is damaged: %s", message);
    longjmp(reader->escape, 1);
}

/* Cameras earn harmless warnings, such as for padding. After these, the library would make up pixels. */
static void on_message(j_common_ptr common, int level) {
    int code = common->err->msg_code;
    if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
                      code == JWRN_MUST_RESYNC))
        on_error(common);
}

static void count_scans(j_common_ptr common) {
    Reader *reader = (Reader *)common;
    if (reader->jpeg.input_scan_number <= MAX_SCANS)
        return;
    error_set(reader->error, ERROR_INVALID, "the JPEG has more than %d scans", MAX_SCANS);
    longjmp(reader->escape, 1);
}

static void read_header(struct jpeg_decompress_struct *jpeg, ImageHeader *header) {
    jpeg_save_markers(jpeg, JPEG_APP0 + 1, UINT16_MAX);
    jpeg_read_header(jpeg, TRUE);
    *header = (ImageHeader){{(int)jpeg->image_width, (int)jpeg->image_height}, .channels = IMAGE_CHANNELS};
    for (jpeg_saved_marker_ptr marker = jpeg->marker_list; marker && !header->orientation;
         marker = marker->next)
        header->orientation = exif_orientation(marker->data, marker->data_length);
}

/* Files hold inks inverted, as Adobe began to. */
static void mix_inks(uint8_t *out, const uint8_t *inks, size_t count) {
    for (; count-- > 0; inks += INKS)
        for (int i = 0; i < IMAGE_CHANNELS; i++)
            *out++ = (uint8_t)((inks[i] * inks[INKS - 1] + 127) / 255);
}

static void read_pixels(struct jpeg_decompress_struct *jpeg, uint8_t *pixels) {
    bool has_inks = jpeg->num_components == INKS;
    jpeg->out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(jpeg);
    JSAMPARRAY inks = jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, jpeg->output_width * INKS, 1);
    while (jpeg->output_scanline < jpeg->output_height) {
        JSAMPROW row = pixels + (size_t)jpeg->output_scanline * jpeg->output_width * IMAGE_CHANNELS;
        jpeg_read_scanlines(jpeg, has_inks ? inks : &row, 1);
        if (has_inks)
            mix_inks(row, *inks, jpeg->output_width);
    }
}

static bool try_reading(Reader *reader, const uint8_t *file, size_t bytes, ImageHeader *header,
                        uint8_t *pixels) {
    if (setjmp(reader->escape))
        return false;
    jpeg_create_decompress(&reader->jpeg);
    reader->jpeg.progress = &reader->progress;
    jpeg_mem_src(&reader->jpeg, file, bytes);
    read_header(&reader->jpeg, header);
    if (pixels)
        read_pixels(&reader->jpeg, pixels);
    return true;
}

bool read_jpeg(const uint8_t *file, size_t bytes, ImageHeader *header, uint8_t *pixels, Error *error) {
    Reader reader = {.progress.progress_monitor = count_scans, .error = error};
    reader.jpeg.err = jpeg_std_error(&reader.errors);
    reader.errors.error_exit = on_error;
    reader.errors.emit_message = on_message;
    bool is_read = try_reading(&reader, file, bytes, header, pixels);
    jpeg_destroy_decompress(&reader.jpeg);
    return is_read;
}
