/* The part of one stored matrix that a rank loads, and what it becomes on the device. */
#pragma once

#include "model/unpack.h"

enum {
    ROUNDED_GROUP = 128
};

/* Which part of a Tensor a slice is. */
typedef enum SliceContent {
    SLICE_ELEMENTS,
    SLICE_SCALES,
    SLICE_ROW_SCALES, /* one column of f32 */
    SLICE_ORDER,      /* one row: the order's `columns` */
} SliceContent;

typedef struct Slice {
    StoredMatrix matrix;
    Rectangle stored; /* may be empty */
    int rows;         /* those stored, then zeroes */
    int columns;      /* likewise */
    DataType type;    /* the stored one, any that is not quantised, or TYPE_INT8 in groups of ROUNDED_GROUP */
    SliceContent content;
    int scale_group;          /* SLICE_SCALES: the columns that share a word */
    const ColumnOrder *order; /* NULL, or what the stored columns become */
    bool adds_one;
    size_t offset; /* in the weights' buffer */
} Slice;

size_t slice_row_bytes(const Slice *slice);
/* Whether the file holds it column after column, in the order that it keeps, so that a few columns are
 * quicker to read than a few rows. */
bool slice_is_transposed(const Slice *slice);
/* Writes `part`, which is counted within the slice, to its place in `rows`, where its first row begins. A
 * part has all the columns, or a multiple of GROUP_MULTIPLE of a transposed slice's. Any thread may call
 * this. */
bool slice_read(const Slice *slice, Rectangle part, char *rows, Error *error);
