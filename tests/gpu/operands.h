/* Seeded operands for both of the twins, beyond plain tensors. */
#pragma once

#include "twins.h"

/* That a graph has beyond its step. */
enum {
    SPARE_ROWS = 3
};

typedef struct AddNorms {
    AddNorm on[SIDE_COUNT];
    Pair after, normed;
} AddNorms;

AddNorms make_add_norms(Twins *twins, int rows, int width, ResidualMode mode);

typedef struct Extent {
    int rows, length;
} Extent;

/* Lays the sequences out over pages in a scattered order, and returns how many pages that takes. */
int write_step(Step *step, const Extent *extents, int count, int decode_count);

typedef struct Attentions {
    Attention on[SIDE_COUNT];
    Pair cache;
    int query_columns, qkv_columns;
} Attentions;

/* `limits`, for a device that runs this attention. */
DeviceLimits limits_for(DeviceLimits limits, Attention attention);
/* Also writes the step. What lies in the cache beyond a sequence's end is `beyond`. */
Attentions make_attentions(Twins *twins, Attention attention, const Extent *extents, int count,
                           int decode_count, float beyond);
/* Compares the queries and the cache. */
void expect_stored_alike(Twins *twins, const Attentions *made, Pair qkv, float roundings, const char *name,
                         size_t index);

typedef struct Format {
    DataType type; /* one that is not quantised stands for the twins' own */
    int group;     /* 0 is a whole row; 4-bit floats have their own */
} Format;

/* `elements` are packed, and `scales` hold the zero points. */
Pair make_quantised(Twins *twins, Format format, int rows, int columns, const uint8_t *elements,
                    const float *scales, const float *row_scales);
/* Weights that keep the size of what they multiply. */
Pair make_weights(Twins *twins, Format format, int rows, int columns);
float with_zero_point(float scale, unsigned zero_point);
