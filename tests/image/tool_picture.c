/* Reads an image in base64 from standard input. Writes a line of JSON about it, and then its pixels.
 * usage: tool_picture [MODEL_FOLDER]    With a model, the pixels are its tiles; else the upright image. */
#include <stdio.h>
#include <stdlib.h>

#include "image/bitmap.h"
#include "tpd/checkpoint.h"

enum {
    USUAL_MAX_TOKENS = 4096
};

static bool read_rules(const char *folder, ImageRules *rules, Error *error) {
    Checkpoint *checkpoint = checkpoint_open_for_planning(folder, error);
    TowerSpec tower = {0};
    bool is_read = checkpoint && checkpoint_tower(checkpoint, USUAL_MAX_TOKENS, &tower, error);
    checkpoint_close(checkpoint);
    *rules = tower.rules;
    return is_read;
}

static bool write_pixels(const Picture *picture, bool as_tiles, Error *error) {
    AUTO_BITMAP bitmap = {.size = picture->tiling.tile};
    if (as_tiles)
        bitmap.pixels = picture_make_tiles(picture, error);
    else
        bitmap_decode(&picture->file, &bitmap, error);
    if (!bitmap.pixels)
        return false;
    int count = as_tiles ? tiling_count(&picture->tiling) : 1;
    printf("[%d, %d, %d]\n", count, bitmap.size.height, bitmap.size.width);
    return fwrite(bitmap.pixels, image_area(bitmap.size) * IMAGE_CHANNELS, count, stdout) == (size_t)count;
}

int main(int argc, char **argv) {
    AUTO_BUFFER text = {0};
    char piece[1 << 16];
    for (size_t length; (length = fread(piece, 1, sizeof piece, stdin)) > 0;)
        buffer_append(&text, piece, length);

    Error error = {0};
    ImageRules rules = {.token_side = 1, .max_tokens = 1};
    Picture *picture = argc < 2 || read_rules(argv[1], &rules, &error)
                           ? picture_from_base64(buffer_string(&text), text.length, &rules, &error)
                           : NULL;
    bool is_written = picture && write_pixels(picture, argc > 1, &error);
    picture_release(picture);
    if (!is_written)
        fprintf(stderr, "%s\n", error.message);
    return is_written ? EXIT_SUCCESS : EXIT_FAILURE;
}
