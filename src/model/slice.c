/* Reads a slice: its padding, the rearrangements that a family's files need, and the change of type. */
#include <math.h>
#include <string.h>

#include "model/slice.h"

static size_t bytes_of_columns(const Slice *slice, int columns) {
    return slice->content == SLICE_SCALES ? divide_up(columns, slice->scale_group) * sizeof(float)
                                          : elements_size(slice->type, columns);
}

size_t slice_row_bytes(const Slice *slice) {
    return bytes_of_columns(slice, slice->columns);
}

bool slice_is_transposed(const Slice *slice) {
    Packing packing = slice->matrix.packing;
    return slice->content == SLICE_ELEMENTS && type_is_quantised(slice->type) && packing != PACKING_NONE &&
           packing != PACKING_COMPRESSED && !slice->order && !slice->matrix.shape.interleaved;
}

/* ---- Floats */

/* In its stored type, from a tensor that is [stacked][columns][each matrix's rows]. */
static bool read_transposed(const StoredMatrix *matrix, Rectangle area, Destination out, Error *error) {
    int height = matrix->shape.rows / matrix->shape.stacked;
    size_t size = type_size(matrix->type);
    AUTO_FREE char *stored = reallocate(NULL, area.columns.count, MIN(area.rows.count, height) * size);
    for (int done = 0, count; done < area.rows.count; done += count) {
        int first = area.rows.first + done;
        count = MIN(area.rows.count - done, height - first % height);
        IndexRange columns = {first / height * matrix->shape.columns + area.columns.first,
                              area.columns.count};
        if (!checkpoint_read(matrix->elements, columns, (IndexRange){first % height, count}, stored, count,
                             error))
            return false;
        for (int row = 0; row < count; row++)
            for (size_t column = 0; column < (size_t)columns.count; column++)
                memcpy((char *)out.data + (done + row) * out.row_bytes + column * size,
                       stored + (column * count + row) * size, size);
    }
    return true;
}

static bool read_plain(const StoredMatrix *matrix, Rectangle area, Destination out, Error *error) {
    if (matrix->shape.transposed)
        return read_transposed(matrix, area, out, error);
    return checkpoint_read_as(matrix->elements, matrix->shape.columns, area.rows, area.columns, out.data,
                              out.row_bytes / type_size(matrix->type), error);
}

static bool read_floats(const Slice *slice, Rectangle area, Destination out, Error *error) {
    const StoredMatrix *matrix = &slice->matrix;
    if (matrix->type == slice->type)
        return read_plain(matrix, area, out, error);

    bool widens = type_is_quantised(matrix->type);
    DataType type = widens ? TYPE_F32 : matrix->type;
    size_t row_bytes = elements_size(type, area.columns.count);
    AUTO_FREE void *scratch = reallocate(NULL, area.rows.count, row_bytes);
    if (!(widens ? unpack_weights(matrix, area, scratch, error)
                 : read_plain(matrix, area, (Destination){scratch, row_bytes}, error)))
        return false;
    for (int row = 0; row < area.rows.count; row++)
        convert_elements((char *)out.data + row * out.row_bytes, slice->type,
                         (char *)scratch + row * row_bytes, type, area.columns.count);
    return true;
}

/* It is a bf16, so that no device rounds it again, and brings the largest weight to at most 127. */
static float rounding_scale(const float *group) {
    float largest = 0x1p-100f;
    for (int i = 0; i < ROUNDED_GROUP; i++)
        largest = MAX(fabsf(group[i]), largest);
    int exponent;
    float fraction = frexpf(largest / 127, &exponent);
    return ldexpf(ceilf(fraction * 256) / 256, exponent);
}

/* Floats as TYPE_INT8: their elements, or their scales. */
static bool read_rounded(const Slice *slice, Rectangle area, Destination out, Error *error) {
    enum {
        ZERO_POINT = 128
    };
    const Slice widened = {.matrix = slice->matrix, .type = TYPE_F32};
    AUTO_FREE float *weights = allocate(area.columns.count, sizeof *weights);
    for (int row = 0; row < area.rows.count; row++) {
        Rectangle one = {{area.rows.first + row, 1}, area.columns};
        if (!read_floats(&widened, one, (Destination){weights, area.columns.count * sizeof *weights}, error))
            return false;
        uint8_t *target = (uint8_t *)out.data + row * out.row_bytes;
        for (int first = 0; first < area.columns.count; first += ROUNDED_GROUP) {
            float scale = rounding_scale(weights + first), inverse = 1 / scale;
            if (slice->content == SLICE_SCALES) {
                memcpy(target + first / ROUNDED_GROUP * sizeof scale, &scale, sizeof scale);
                target[first / ROUNDED_GROUP * sizeof scale] = ZERO_POINT;
                continue;
            }
            for (int i = first; i < first + ROUNDED_GROUP; i++) {
                float steps = weights[i] * inverse;
                target[i] = (uint8_t)((fabsf(steps) < 127.5f ? steps : 0) + ZERO_POINT + 0.5f);
            }
        }
    }
    return true;
}

/* ---- Areas of the stored matrix */

static bool read_area(const Slice *slice, Rectangle area, Destination out, Error *error) {
    const StoredMatrix *matrix = &slice->matrix;
    const ColumnOrder *order = slice->order;
    if (slice->type == TYPE_INT8 && !type_is_quantised(matrix->type))
        return read_rounded(slice, area, out, error);
    switch (slice->content) {
    case SLICE_ORDER:
        memcpy(out.data, order->columns, out.row_bytes);
        return true;
    case SLICE_ROW_SCALES:
        return unpack_row_scales(matrix, area.rows, out.data, error);
    case SLICE_SCALES:
        return unpack_scales(matrix, order ? (Rectangle){area.rows, {0, order->width}} : area,
                             slice->scale_group, order ? order->blocks : NULL, out, error);
    case SLICE_ELEMENTS:
        break;
    }
    return order                            ? unpack_in_order(matrix, area, order, out, error)
           : type_is_quantised(slice->type) ? unpack_elements(matrix, area, out, error)
                                            : read_floats(slice, area, out, error);
}

/* The other half's rows are read too and dropped, since one long read costs less than many short ones. */
static bool read_interleaved(const Slice *slice, Rectangle area, Destination out, Error *error) {
    int half = slice->matrix.shape.rows / slice->matrix.shape.stacked / 2;
    for (int done = 0, count; done < area.rows.count; done += count) {
        int first = area.rows.first + done;
        count = MIN(area.rows.count - done, half - first % half);
        IndexRange both = {first - first % (2 * half) + first % half * 2 + first / half % 2, 2 * count - 1};
        AUTO_FREE char *stored = allocate(both.count, out.row_bytes);
        if (!read_area(slice, (Rectangle){both, area.columns}, (Destination){stored, out.row_bytes}, error))
            return false;
        for (size_t row = 0; row < (size_t)count; row++)
            memcpy((char *)out.data + (done + row) * out.row_bytes, stored + 2 * row * out.row_bytes,
                   out.row_bytes);
    }
    return true;
}

/* As a matrix of one column. */
static bool read_interleaved_vector(Slice slice, IndexRange columns, void *out, Error *error) {
    MatrixShape *shape = &slice.matrix.shape;
    *shape = (MatrixShape){.rows = shape->columns, .columns = 1, .stacked = shape->stacked};
    return read_interleaved(&slice, (Rectangle){columns, {0, 1}}, (Destination){out, type_size(slice.type)},
                            error);
}

/* ---- Slices */

/* Where `part` of a slice's range is stored, without what it has of the padding. */
static IndexRange stored_part(IndexRange stored, IndexRange part) {
    return (IndexRange){stored.first + part.first, MAX(MIN(part.count, stored.count - part.first), 0)};
}

bool slice_read(const Slice *slice, Rectangle part, char *rows, Error *error) {
    Rectangle area = {stored_part(slice->stored.rows, part.rows),
                      stored_part(slice->stored.columns, part.columns)};
    Destination out = {rows + bytes_of_columns(slice, part.columns.first), slice_row_bytes(slice)};
    /* A row's last word of scales may be filled only in part. */
    bool fills_rows = area.columns.count == part.columns.count && slice->content != SLICE_SCALES;
    for (int row = fills_rows ? area.rows.count : 0; row < part.rows.count; row++)
        memset((char *)out.data + row * out.row_bytes, 0, bytes_of_columns(slice, part.columns.count));
    if (area.rows.count == 0 || area.columns.count == 0)
        return true;

    MatrixShape shape = slice->matrix.shape;
    if (!(!shape.interleaved ? read_area(slice, area, out, error)
          : shape.rows == 1  ? read_interleaved_vector(*slice, area.columns, out.data, error)
                             : read_interleaved(slice, area, out, error)))
        return false;
    for (int i = 0; slice->adds_one && i < area.columns.count; i++)
        ((float *)out.data)[i] += 1;
    return true;
}
