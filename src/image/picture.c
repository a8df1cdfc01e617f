/* A picture's life: from base64 to its header, its digest and its tiles. */
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

#include "image/bitmap.h"

enum {
    LARGE_PIXELS = 1 << 23, /* just above a 4K screen's */
    VERIFIED_SETS = 1024,
    VERIFIED_WAYS = 8,
};

/* Clients choose the files, and a cache hit compares only digests. */
static ImageDigest digest_of(const void *head, size_t head_bytes, const void *body, size_t body_bytes) {
    ImageDigest digest;
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    if (!context || !EVP_DigestInit_ex(context, EVP_sha256(), NULL) ||
        !EVP_DigestUpdate(context, head, head_bytes) || !EVP_DigestUpdate(context, body, body_bytes) ||
        !EVP_DigestFinal_ex(context, digest.bytes, NULL))
        abort(); /* as allocate() does: only a host without memory fails here */
    EVP_MD_CTX_free(context);
    return digest;
}

/* ---- Opening */

static bool check_length(size_t bytes, Error *error) {
    return bytes <= IMAGE_MAX_BYTES ||
           fail(error, ERROR_INVALID, "the image's file has %zu bytes, but the limit is %d MiB", bytes,
                IMAGE_MAX_BYTES >> 20);
}

/* Takes over the file. */
static Picture *picture_new(Buffer file, const ImageRules *rules, Error *error) {
    ImageSize size;
    if (!check_length(file.length, error) || !bitmap_measure(&file, &size, error)) {
        buffer_free(&file);
        return NULL;
    }
    Picture *picture = allocate(1, sizeof *picture);
    *picture = (Picture){
        .references = 1,
        .file = file,
        .size = size,
        .rules = *rules,
        .tiling = image_tiling(rules, size),
        .digest = digest_of(rules, sizeof *rules, file.data, file.length),
    };
    return picture;
}

Picture *picture_open(const void *file, size_t bytes, const ImageRules *rules, Error *error) {
    return picture_new((Buffer){duplicate(file, bytes, 1), bytes, bytes}, rules, error);
}

/* Also takes lines, the URL-safe alphabet and missing padding, which OpenSSL does not. */
Picture *picture_from_base64(const char *text, size_t length, const ImageRules *rules, Error *error) {
    AUTO_FREE uint8_t *digits = reallocate(NULL, length + 4, 1);
    size_t count = 0;
    for (const char *at = text; at < text + length; at++)
        if (*at != '=' && *at != '\n' && *at != '\r' && *at != ' ')
            digits[count++] = *at == '-' ? '+' : *at == '_' ? '/' : *at;
    size_t bytes = count * 3 / 4;
    if (!check_length(bytes, error))
        return NULL;
    while (count % 4 != 0)
        digits[count++] = 'A';

    Buffer file = {allocate(count / 4 * 3 + 1, 1), bytes, count / 4 * 3 + 1};
    if (EVP_DecodeBlock((uint8_t *)file.data, digits, (int)count) == (int)(count / 4 * 3))
        return picture_new(file, rules, error);
    buffer_free(&file);
    error_set(error, ERROR_INVALID, "the image's data is not base64");
    return NULL;
}

Picture *picture_retain(Picture *picture) {
    atomic_fetch_add(&picture->references, 1);
    return picture;
}

void picture_release(Picture *picture) {
    if (!picture || atomic_fetch_sub(&picture->references, 1) > 1)
        return;
    buffer_free(&picture->file);
    free(picture->tiles);
    free(picture);
}

size_t picture_memory(const Picture *picture) {
    size_t tiles = picture->tiles ? tiling_count(&picture->tiling) * tile_bytes(&picture->tiling) : 0;
    return sizeof *picture + picture->file.capacity + tiles;
}

/* ---- Decoding */

static void cut_grid(const Bitmap *bitmap, const Tiling *tiling, uint8_t *out) {
    size_t row_bytes = (size_t)tiling->tile.width * IMAGE_CHANNELS;
    for (int top = 0; top < bitmap->size.height; top += tiling->tile.height)
        for (size_t left = 0; left < bitmap_stride(bitmap); left += row_bytes)
            for (int y = top; y < top + tiling->tile.height; y++, out += row_bytes)
                memcpy(out, bitmap->pixels + y * bitmap_stride(bitmap) + left, row_bytes);
}

static uint8_t *cut_tiles(Bitmap *bitmap, const Tiling *tiling, Filter filter) {
    uint8_t *tiles = reallocate(NULL, tiling_count(tiling), tile_bytes(tiling));
    ImageSize grid = tiling->grid, tile = tiling->tile;
    if (tiling->scaled.width > 0)
        bitmap_resize(bitmap, tiling->scaled, filter);
    if (grid.width > 0) {
        bitmap_resize(bitmap, (ImageSize){grid.width * tile.width, grid.height * tile.height}, filter);
        cut_grid(bitmap, tiling, tiles);
    }
    bitmap_resize(bitmap, tile, filter);
    memcpy(tiles + image_area(grid) * tile_bytes(tiling), bitmap->pixels, tile_bytes(tiling));
    return tiles;
}

/* `tiles` may be NULL. Large images take turns, so that memory does not grow with the number of threads. */
static bool decode(const Picture *picture, uint8_t **tiles, Error *error) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    bool is_large = image_area(picture->size) > LARGE_PIXELS;
    if (is_large)
        pthread_mutex_lock(&turn);
    Bitmap bitmap = {0};
    bool is_decoded = bitmap_decode(&picture->file, &bitmap, error);
    if (is_decoded && tiles)
        *tiles = cut_tiles(&bitmap, &picture->tiling, picture->rules.filter);
    bitmap_free(&bitmap);
    if (is_large)
        pthread_mutex_unlock(&turn);
    return is_decoded;
}

uint8_t *picture_make_tiles(const Picture *picture, Error *error) {
    uint8_t *tiles = NULL;
    decode(picture, &tiles, error);
    return tiles;
}

/* ---- Verifying */

/* Whether the key is remembered. If `adds`, it then is, in place of the oldest of its set. */
static bool recall(ImageDigest key, bool adds) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static ImageDigest verified[VERIFIED_SETS][VERIFIED_WAYS];
    ImageDigest *set = verified[(key.bytes[0] << 8 | key.bytes[1]) % VERIFIED_SETS];
    bool is_known = false;
    pthread_mutex_lock(&mutex);
    for (int way = 0; way < VERIFIED_WAYS; way++)
        is_known |= memcmp(&set[way], &key, sizeof key) == 0;
    if (adds && !is_known) {
        memmove(set + 1, set, (VERIFIED_WAYS - 1) * sizeof key);
        set[0] = key;
    }
    pthread_mutex_unlock(&mutex);
    return is_known;
}

bool picture_verify(Picture *picture, const uint8_t salt[32], bool keeps, Error *error) {
    ImageDigest key = digest_of(salt, sizeof key, &picture->digest, sizeof picture->digest);
    if (recall(key, false))
        return true;
    if (!decode(picture, keeps ? &picture->tiles : NULL, error))
        return false;
    recall(key, true);
    return true;
}
