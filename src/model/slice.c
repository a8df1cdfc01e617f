/* Reads a slice: turns each stored type and packing into the one layout of tensor.h. */
#include <math.h>
#include <string.h>

#include "model/slice.h"

enum {
    WORD_ELEMENTS = 8, /* of 4 bits */
    MIDDLE = 8,        /* the zero point of symmetric weights */
};

/* Where in an AWQ word each of its rows is. */
static const int awq_places[WORD_ELEMENTS] = {0, 4, 1, 5, 2, 6, 3, 7};

/* The blocks of `size` that a range touches. */
static IndexRange blocks_of(IndexRange range, int size) {
    int first = range.first / size;
    return (IndexRange){first, (int)divide_up(range.first + range.count, size) - first};
}

/* ---- Grids: rectangles of 32-bit values, each read as it lies in its tensor */

typedef struct Grid {
    uint32_t *values;
    Rectangle area;
    bool transposed; /* the tensor's rows are the grid's columns */
} Grid;

static void grid_free(Grid *grid) {
    free_pointer(&grid->values);
}

#define AUTO_GRID CLEANUP(grid_free) Grid

static size_t grid_size(const Grid *grid) {
    return (size_t)grid->area.rows.count * grid->area.columns.count;
}

static bool grid_read(Grid *grid, const StoredTensor *tensor, Rectangle area, bool transposed, Error *error) {
    *grid = (Grid){.area = area, .transposed = transposed};
    grid->values = reallocate(NULL, grid_size(grid), sizeof(uint32_t));
    IndexRange outer = transposed ? area.columns : area.rows, inner = transposed ? area.rows : area.columns;
    return checkpoint_read(tensor, outer, inner, grid->values, inner.count, error);
}

/* The values become the bits of f32. */
static bool grid_read_floats(Grid *grid, const StoredTensor *tensor, Rectangle area, bool transposed,
                             Error *error) {
    if (!grid_read(grid, tensor, area, transposed, error))
        return false;
    AUTO_FREE uint32_t *stored = grid->values;
    grid->values = reallocate(NULL, grid_size(grid), sizeof(float));
    convert_elements(grid->values, TYPE_F32, stored, checkpoint_tensor_type(tensor), grid_size(grid));
    return true;
}

static inline uint32_t grid_at(const Grid *grid, int row, int column) {
    size_t down = row - grid->area.rows.first, across = column - grid->area.columns.first;
    return grid->values[grid->transposed ? across * grid->area.rows.count + down
                                         : down * grid->area.columns.count + across];
}

/* ---- Quantised elements. An area of them begins at a whole word's column; strides count words. */

/* Takes the words as the rows of a square of 4-bit elements, and swaps ever smaller corners of it. */
static inline void transpose_words(uint32_t words[WORD_ELEMENTS]) {
    static const uint32_t low_halves[] = {[4] = 0x0000FFFF, [2] = 0x00FF00FF, [1] = 0x0F0F0F0F};
#pragma GCC unroll 3
    for (int size = 4; size > 0; size /= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < WORD_ELEMENTS; i++) {
            if (i & size)
                continue;
            uint32_t difference = (words[i] >> 4 * size ^ words[i + size]) & low_halves[size];
            words[i] ^= difference << 4 * size;
            words[i + size] ^= difference;
        }
    }
}

static bool read_awq(const StoredMatrix *matrix, Rectangle area, uint32_t *out, size_t stride, Error *error) {
    AUTO_GRID grid = {0};
    IndexRange bands = blocks_of(area.rows, WORD_ELEMENTS);
    if (!grid_read(&grid, matrix->elements, (Rectangle){bands, area.columns}, true, error))
        return false;
    for (int band = bands.first; band < bands.first + bands.count; band++) {
        for (int column = 0; column < area.columns.count; column += WORD_ELEMENTS) {
            uint32_t words[WORD_ELEMENTS];
            for (int i = 0; i < WORD_ELEMENTS; i++)
                words[i] = column + i < area.columns.count
                               ? grid_at(&grid, band, area.columns.first + column + i)
                               : 0;
            transpose_words(words);
            for (int i = 0; i < WORD_ELEMENTS; i++) {
                int row = band * WORD_ELEMENTS + i - area.rows.first;
                if (row >= 0 && row < area.rows.count)
                    out[row * stride + column / WORD_ELEMENTS] = words[awq_places[i]];
            }
        }
    }
    return true;
}

static bool read_gptq(const StoredMatrix *matrix, Rectangle area, uint32_t *out, size_t stride,
                      Error *error) {
    AUTO_GRID grid = {0};
    IndexRange words = blocks_of(area.columns, WORD_ELEMENTS);
    if (!grid_read(&grid, matrix->elements, (Rectangle){area.rows, words}, true, error))
        return false;
    for (int row = 0; row < area.rows.count; row++)
        for (int word = 0; word < words.count; word++)
            out[row * stride + word] = grid_at(&grid, area.rows.first + row, words.first + word);
    return true;
}

/* Memory was planned for what config.json says, which need not be true. */
static bool check_order(const StoredMatrix *matrix, IndexRange columns, Error *error) {
    AUTO_GRID groups = {0};
    if (!grid_read(&groups, matrix->order, (Rectangle){{0, 1}, columns}, false, error))
        return false;
    for (int column = columns.first; column < columns.first + columns.count; column++)
        if (grid_at(&groups, 0, column) != (uint32_t)(column / matrix->block_columns))
            return fail(error, ERROR_INVALID,
                        "tensor %s puts the columns in activation order, but config.json does not; set its "
                        "desc_act to true without static_groups, or its actorder to \"group\"",
                        checkpoint_tensor_name(matrix->order));
    return true;
}

static bool read_quantised(const StoredMatrix *matrix, Rectangle area, void *out, size_t row_bytes,
                           Error *error) {
    size_t stride = row_bytes / sizeof(uint32_t);
    if (matrix->order && !matrix->has_order && !check_order(matrix, area.columns, error))
        return false;
    switch (matrix->packing) {
    case PACKING_AWQ:
        return read_awq(matrix, area, out, stride, error);
    case PACKING_GPTQ:
    case PACKING_GPTQ_V2:
        return read_gptq(matrix, area, out, stride, error);
    case PACKING_COMPRESSED:
        return checkpoint_read(matrix->elements, area.rows, blocks_of(area.columns, WORD_ELEMENTS), out,
                               stride, error);
    case PACKING_NONE:
        break;
    }
    return checkpoint_read(matrix->elements, area.rows, area.columns, out, row_bytes, error);
}

static inline uint32_t element_at(const uint8_t *elements, size_t index) {
    return elements[index / 2] >> 4 * (index % 2) & 15;
}

/* Padding meets only zeroes, so any element will do for it. */
static bool read_in_order(const Slice *slice, Rectangle area, uint8_t *out, Error *error) {
    size_t stored_bytes = divide_up(area.columns.count, WORD_ELEMENTS) * sizeof(uint32_t);
    AUTO_FREE uint8_t *stored = reallocate(NULL, area.rows.count, stored_bytes);
    if (!read_quantised(&slice->matrix, area, stored, stored_bytes, error))
        return false;
    const int32_t *columns = slice->order->columns;
    for (int row = 0, width = slice->columns; row < area.rows.count; row++) {
        const uint8_t *elements = stored + row * stored_bytes;
        for (int i = 0; i < width; i += 2) {
            int low = MAX(columns[i], 0), high = MAX(columns[i + 1], 0);
            *out++ = element_at(elements, low) | element_at(elements, high) << 4;
        }
    }
    return true;
}

/* ---- Scales */

static uint32_t zero_point(const StoredMatrix *matrix, const Grid *zero_points, int row, int block) {
    if (!matrix->zero_points)
        return MIDDLE;
    int place = matrix->packing == PACKING_AWQ ? awq_places[row % WORD_ELEMENTS] : row % WORD_ELEMENTS;
    uint32_t stored = grid_at(zero_points, row / WORD_ELEMENTS, block) >> 4 * place;
    return (stored + (matrix->packing == PACKING_GPTQ)) & 15; /* GPTQ stores a 0 as 15 */
}

/* One for each `group` columns of the area, as tensor.h has them. In activation order, `order` has the block
 * that each comes from. */
static bool read_scales(const StoredMatrix *matrix, Rectangle area, int group, const int32_t *order,
                        uint32_t *out, size_t stride, Error *error) {
    AUTO_GRID scales = {0};
    AUTO_GRID zero_points = {0};
    Rectangle blocks = {
        blocks_of(area.rows, matrix->block_rows),
        blocks_of(order ? (IndexRange){0, matrix->shape.columns} : area.columns, matrix->block_columns)};
    Rectangle words = {blocks_of(area.rows, WORD_ELEMENTS), blocks.columns};
    if (!grid_read_floats(&scales, matrix->scales, blocks, matrix->transposed_scales, error) ||
        (matrix->zero_points &&
         !grid_read(&zero_points, matrix->zero_points, words, matrix->transposed_scales, error)))
        return false;

    for (int row = area.rows.first; row < area.rows.first + area.rows.count; row++, out += stride) {
        int row_block = row / matrix->block_rows;
        for (int i = 0; i * group < area.columns.count; i++) {
            int block = order ? order[i] : (area.columns.first + i * group) / matrix->block_columns;
            out[i] = grid_at(&scales, row_block, block);
            if (matrix->type == TYPE_INT4)
                out[i] = (out[i] & ~(uint32_t)ZERO_POINT_MASK) | zero_point(matrix, &zero_points, row, block);
        }
    }
    return true;
}

/* ---- Floats */

static float fp8_value(uint8_t element) {
    int exponent = element >> 3 & 15, fraction = element & 7;
    float magnitude = (element & 127) == 127 ? NAN
                      : exponent == 0        ? (float)fraction / 512
                                             : (float)((8 + fraction) << exponent) / 1024;
    return element & 128 ? -magnitude : magnitude;
}

static float weight_at(DataType type, const uint8_t *elements, size_t index, uint32_t bits) {
    uint32_t zero = type == TYPE_INT4 ? bits & ZERO_POINT_MASK : 0;
    float scale;
    memcpy(&scale, &(uint32_t){bits - zero}, sizeof scale);
    if (type == TYPE_FP8)
        return fp8_value(elements[index]) * scale;
    return (float)((int)element_at(elements, index) - (int)zero) * scale;
}

/* Multiplies a quantised area out, into f32 [rows][columns]. */
static bool read_widened(const StoredMatrix *matrix, Rectangle area, float *out, Error *error) {
    int before = area.columns.first % GROUP_MULTIPLE;
    Rectangle aligned = {area.rows, {area.columns.first - before, area.columns.count + before}};
    size_t width = round_up(aligned.columns.count, GROUP_MULTIPLE),
           row_bytes = elements_size(matrix->type, width);
    AUTO_FREE int32_t *order = matrix->has_order ? checkpoint_read_order(matrix, error) : NULL;
    if (matrix->has_order && !order)
        return false;
    int group = order ? 1 : GROUP_MULTIPLE;
    AUTO_FREE uint8_t *elements = allocate(area.rows.count, row_bytes);
    AUTO_FREE uint32_t *scales = allocate(area.rows.count * width / group, sizeof *scales);
    if (!read_quantised(matrix, aligned, elements, row_bytes, error) ||
        !read_scales(matrix, aligned, group, order ? order + aligned.columns.first : NULL, scales,
                     width / group, error))
        return false;
    for (int row = 0; row < area.rows.count; row++) {
        for (int column = 0; column < area.columns.count; column++) {
            size_t index = row * width + before + column;
            *out++ = weight_at(matrix->type, elements, index, scales[order ? index : index / GROUP_MULTIPLE]);
        }
    }
    return true;
}

static bool read_floats(const Slice *slice, Rectangle area, char *out, Error *error) {
    const StoredMatrix *matrix = &slice->matrix;
    if (matrix->type == slice->type)
        return checkpoint_read(matrix->elements, area.rows, area.columns, out, slice->columns, error);

    bool widens = type_is_quantised(matrix->type);
    DataType type = widens ? TYPE_F32 : matrix->type;
    size_t row_bytes = elements_size(type, area.columns.count);
    AUTO_FREE void *scratch = reallocate(NULL, area.rows.count, row_bytes);
    if (!(widens ? read_widened(matrix, area, scratch, error)
                 : checkpoint_read(matrix->elements, area.rows, area.columns, scratch, area.columns.count,
                                   error)))
        return false;
    for (int row = 0; row < area.rows.count; row++)
        convert_elements(out + row * slice_row_bytes(slice), slice->type, (char *)scratch + row * row_bytes,
                         type, area.columns.count);
    return true;
}

/* ---- Slices */

static size_t bytes_of_columns(const Slice *slice, int columns) {
    return slice->scale_group > 0 ? columns / slice->scale_group * sizeof(float)
                                  : elements_size(slice->type, columns);
}

size_t slice_row_bytes(const Slice *slice) {
    return bytes_of_columns(slice, slice->columns);
}

bool slice_is_transposed(const Slice *slice) {
    return slice->type == TYPE_INT4 && slice->scale_group == 0 &&
           slice->matrix.packing != PACKING_COMPRESSED && !slice->order;
}

/* Where `part` of a slice's range is stored, without what it has of the padding. */
static IndexRange stored_part(IndexRange stored, IndexRange part) {
    return (IndexRange){stored.first + part.first, MAX(MIN(part.count, stored.count - part.first), 0)};
}

bool slice_read(const Slice *slice, Rectangle part, char *rows, Error *error) {
    if (slice->is_order) {
        memcpy(rows, slice->order->columns, slice_row_bytes(slice));
        return true;
    }
    Rectangle area = {stored_part(slice->stored.rows, part.rows),
                      stored_part(slice->stored.columns, part.columns)};
    size_t row_bytes = slice_row_bytes(slice);
    void *out = rows + bytes_of_columns(slice, part.columns.first);
    for (int row = area.columns.count < part.columns.count ? 0 : area.rows.count; row < part.rows.count;
         row++)
        memset((char *)out + row * row_bytes, 0, bytes_of_columns(slice, part.columns.count));
    if (area.rows.count == 0 || area.columns.count == 0)
        return true;

    size_t stride = row_bytes / sizeof(float);
    if (slice->scale_group > 0 && slice->order)
        return read_scales(&slice->matrix, (Rectangle){area.rows, part.columns}, slice->scale_group,
                           slice->order->blocks, out, stride, error);
    if (slice->scale_group > 0)
        return read_scales(&slice->matrix, area, slice->scale_group, NULL, out, stride, error);
    if (slice->order)
        return read_in_order(slice, area, out, error);
    if (type_is_quantised(slice->type))
        return read_quantised(&slice->matrix, area, out, row_bytes, error);
    if (!read_floats(slice, area, out, error))
        return false;
    for (int i = 0; slice->adds_one && i < area.columns.count; i++)
        ((float *)out)[i] += 1;
    return true;
}
