/* Resampling with antialiasing, to the bit as torchvision does it for 8-bit images: first across and then
 * down, with 16-bit weights, rounding to 8 bits after each pass. */
#include <math.h>
#include <stdlib.h>

#include "image/bitmap.h"

enum {
    MAX_PRECISION = 22,
    RUN = 32, /* samples that go through a loop of fixed length, which compilers vectorise */
};

static double sinc(double x) {
    return x == 0 ? 1 : sin(M_PI * x) / (M_PI * x);
}

static const int radii[] = {[FILTER_BILINEAR] = 1, [FILTER_BICUBIC] = 2, [FILTER_LANCZOS] = 3};

static double filter_at(Filter filter, double x) {
    if (x >= radii[filter])
        return 0;
    switch (filter) {
    case FILTER_BILINEAR:
        return 1 - x;
    case FILTER_BICUBIC: /* Keys's, with a = -0.5 */
        return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((-0.5 * x + 2.5) * x - 4) * x + 2;
    case FILTER_LANCZOS:
        return sinc(x) * sinc(x / 3);
    }
    abort();
}

/* For each output along one axis, the inputs that it mixes. */
typedef struct Taps {
    int stride;
    int precision;    /* a weight of 1 is 1 << precision */
    int *firsts;      /* [outputs] */
    int *counts;      /* [outputs] */
    int16_t *weights; /* [outputs][stride] */
} Taps;

static void taps_free(Taps *taps) {
    free(taps->firsts);
    free(taps->counts);
    free(taps->weights);
}

static Taps taps_for(int inputs, int outputs, Filter filter) {
    double scale = (double)inputs / outputs, stretch = fmax(scale, 1), radius = radii[filter] * stretch;
    Taps taps = {.stride = 2 * (int)ceil(radius) + 1,
                 .firsts = allocate(outputs, sizeof(int)),
                 .counts = allocate(outputs, sizeof(int))};
    size_t count = (size_t)outputs * taps.stride;
    AUTO_FREE double *exact = allocate(count, sizeof *exact);
    double largest = 0;
    for (int i = 0; i < outputs; i++) {
        double centre = scale * (i + 0.5), total = 0, *own = exact + (size_t)i * taps.stride;
        int first = taps.firsts[i] = MAX((int)(centre - radius + 0.5), 0);
        taps.counts[i] = MIN((int)(centre + radius + 0.5), inputs) - first;
        for (int j = 0; j < taps.counts[i]; j++)
            total += own[j] = filter_at(filter, fabs((first + j - centre + 0.5) / stretch));
        for (int j = 0; j < taps.counts[i]; j++)
            largest = fmax(largest, own[j] /= total);
    }

    while (taps.precision < MAX_PRECISION && lround(ldexp(largest, taps.precision + 1)) <= INT16_MAX)
        taps.precision++;
    taps.weights = allocate(count, sizeof *taps.weights);
    for (size_t i = 0; i < count; i++)
        taps.weights[i] = (int16_t)lround(ldexp(exact[i], taps.precision));
    return taps;
}

static inline uint8_t to_sample(int32_t sum, int precision) {
    sum = (sum + (1 << precision) / 2) >> precision;
    return (uint8_t)MIN(MAX(sum, 0), UINT8_MAX);
}

static void resize_across(const Bitmap *in, const Bitmap *out, const Taps *taps) {
    uint8_t *sample = out->pixels;
    for (int y = 0; y < out->size.height; y++) {
        for (int x = 0; x < out->size.width; x++) {
            const uint8_t *pixel =
                in->pixels + y * bitmap_stride(in) + (size_t)taps->firsts[x] * IMAGE_CHANNELS;
            const int16_t *weights = taps->weights + (size_t)x * taps->stride;
            int32_t red = 0, green = 0, blue = 0;
            for (int i = 0; i < taps->counts[x]; i++, pixel += IMAGE_CHANNELS) {
                red += weights[i] * pixel[0];
                green += weights[i] * pixel[1];
                blue += weights[i] * pixel[2];
            }
            *sample++ = to_sample(red, taps->precision);
            *sample++ = to_sample(green, taps->precision);
            *sample++ = to_sample(blue, taps->precision);
        }
    }
}

static inline void mix_rows(uint8_t *out, const uint8_t *in, size_t stride, const Taps *taps, int y,
                            int length) {
    int32_t sums[RUN] = {0};
    int precision = taps->precision;
    for (int i = 0; i < taps->counts[y]; i++, in += stride) {
        int16_t weight = taps->weights[(size_t)y * taps->stride + i];
        for (int j = 0; j < length; j++)
            sums[j] += weight * in[j];
    }
    for (int j = 0; j < length; j++)
        out[j] = to_sample(sums[j], precision);
}

static void resize_down(const Bitmap *in, const Bitmap *out, const Taps *taps) {
    size_t stride = bitmap_stride(out), whole = stride / RUN * RUN;
    for (int y = 0; y < out->size.height; y++) {
        const uint8_t *top = in->pixels + taps->firsts[y] * stride;
        uint8_t *row = out->pixels + y * stride;
        for (size_t at = 0; at < whole; at += RUN)
            mix_rows(row + at, top + at, stride, taps, y, RUN);
        mix_rows(row + whole, top + whole, stride, taps, y, (int)(stride - whole));
    }
}

/* `size` differs along one axis at most. */
static void resize_axis(Bitmap *bitmap, ImageSize size, Filter filter) {
    bool is_across = size.width != bitmap->size.width;
    if (!is_across && size.height == bitmap->size.height)
        return;
    AUTO_BITMAP in = *bitmap;
    *bitmap = (Bitmap){size, reallocate(NULL, image_area(size), IMAGE_CHANNELS)};
    CLEANUP(taps_free)
    Taps taps = is_across ? taps_for(in.size.width, size.width, filter)
                          : taps_for(in.size.height, size.height, filter);
    (is_across ? resize_across : resize_down)(&in, bitmap, &taps);
}

void bitmap_resize(Bitmap *bitmap, ImageSize size, Filter filter) {
    resize_axis(bitmap, (ImageSize){size.width, bitmap->size.height}, filter);
    resize_axis(bitmap, size, filter);
}
