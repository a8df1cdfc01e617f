/* Reads rectangles of a stored matrix that is quantised, turning each packing into the layout of tensor.h. An
 * area begins at a column that is a multiple of GROUP_MULTIPLE, unless a comment says otherwise. */
#pragma once

#include "model/order.h"

typedef struct Rectangle {
    IndexRange rows;
    IndexRange columns;
} Rectangle;

/* Where an area goes. Its rows are whole 32-bit words. */
typedef struct Destination {
    void *data;
    size_t row_bytes;
} Destination;

bool unpack_elements(const StoredMatrix *matrix, Rectangle area, Destination out, Error *error);
/* The same, with the columns where `order` puts them. */
bool unpack_in_order(const StoredMatrix *matrix, Rectangle area, const ColumnOrder *order, Destination out,
                     Error *error);
/* A word for each `group` columns. In activation order, `blocks` has the block that each comes from. */
bool unpack_scales(const StoredMatrix *matrix, Rectangle area, int group, const int32_t *blocks,
                   Destination out, Error *error);
bool unpack_row_scales(const StoredMatrix *matrix, IndexRange rows, float *out, Error *error);
/* Multiplies any area out, into [rows][columns]. */
bool unpack_weights(const StoredMatrix *matrix, Rectangle area, float *out, Error *error);
