#include "model/unpack.h"
#include "tpd/quantised.h"

enum {
    WORD_ELEMENTS = 8, /* of 4 bits */
};

/* Where in an AWQ word each of its rows is. */
static const int awq_places[WORD_ELEMENTS] = {0, 4, 1, 5, 2, 6, 3, 7};

/* The blocks of `size` that a range touches. */
static IndexRange blocks_of(IndexRange range, int size) {
    int first = range.first / size;
    return (IndexRange){first, (int)divide_up(range.first + range.count, size) - first};
}

static int word_elements(const StoredMatrix *matrix) {
    return 32 / (int)type_bits(matrix->type);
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

/* ---- Elements. Strides count words. */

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
    IndexRange words = blocks_of(area.columns, word_elements(matrix));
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

static bool read_bytes(const StoredMatrix *matrix, Rectangle area, Destination out, Error *error) {
    int64_t width = (int64_t)elements_size(matrix->type, matrix->shape.columns);
    IndexRange bytes = blocks_of(area.columns, type_is_fp4(matrix->type) ? 2 : 1);
    if (!checkpoint_read_as(matrix->elements, width, area.rows, bytes, out.data, out.row_bytes, error))
        return false;
    for (int row = 0; matrix->type == TYPE_INT8 && row < area.rows.count; row++) {
        uint8_t *elements = (uint8_t *)out.data + row * out.row_bytes;
        for (int i = 0; i < bytes.count; i++)
            elements[i] ^= 128; /* from signed to around the middle */
    }
    return true;
}

bool unpack_elements(const StoredMatrix *matrix, Rectangle area, Destination out, Error *error) {
    size_t stride = out.row_bytes / sizeof(uint32_t);
    if (matrix->order && !matrix->has_order && !check_order(matrix, area.columns, error))
        return false;
    switch (matrix->packing) {
    case PACKING_AWQ:
        return read_awq(matrix, area, out.data, stride, error);
    case PACKING_GPTQ:
    case PACKING_GPTQ_V2:
        return read_gptq(matrix, area, out.data, stride, error);
    case PACKING_COMPRESSED:
        return checkpoint_read(matrix->elements, area.rows, blocks_of(area.columns, word_elements(matrix)),
                               out.data, stride, error);
    case PACKING_NONE:
        break;
    }
    return read_bytes(matrix, area, out, error);
}

/* Padding meets only zeroes, so any element will do for it. */
bool unpack_in_order(const StoredMatrix *matrix, Rectangle area, const ColumnOrder *order, Destination out,
                     Error *error) {
    size_t stored_bytes = divide_up(area.columns.count, word_elements(matrix)) * sizeof(uint32_t);
    AUTO_FREE uint8_t *stored = reallocate(NULL, area.rows.count, stored_bytes);
    if (!unpack_elements(matrix, area, (Destination){stored, stored_bytes}, error))
        return false;
    const int32_t *columns = order->columns;
    for (int row = 0, width = order->width; row < area.rows.count; row++) {
        const uint8_t *elements = stored + row * stored_bytes;
        uint8_t *sorted = (uint8_t *)out.data + row * out.row_bytes;
        if (matrix->type == TYPE_INT8)
            for (int i = 0; i < width; i++)
                sorted[i] = elements[MAX(columns[i], 0)];
        else
            for (int i = 0; i < width; i += 2)
                sorted[i / 2] = element_at(TYPE_INT4, elements, MAX(columns[i], 0)) |
                                element_at(TYPE_INT4, elements, MAX(columns[i + 1], 0)) << 4;
    }
    return true;
}

/* ---- Scales */

static uint32_t zero_point(const StoredMatrix *matrix, const Grid *zero_points, int row, int block) {
    uint32_t bits = type_bits(matrix->type), levels = 1u << bits;
    if (!matrix->zero_points)
        return levels / 2;
    int count = word_elements(matrix);
    int place = matrix->packing == PACKING_AWQ ? awq_places[row % count] : row % count;
    uint32_t stored = grid_at(zero_points, row / count, block) >> bits * place;
    return (stored + (matrix->packing == PACKING_GPTQ)) % levels; /* GPTQ stores a 0 as the highest */
}

bool unpack_scales(const StoredMatrix *matrix, Rectangle area, int group, const int32_t *blocks,
                   Destination out, Error *error) {
    IndexRange columns = blocks ? (IndexRange){0, matrix->shape.columns} : area.columns;
    Rectangle stored = {blocks_of(area.rows, matrix->block_rows), blocks_of(columns, matrix->block_columns)};
    if (type_is_fp4(matrix->type))
        return checkpoint_read(matrix->scales, stored.rows, stored.columns, out.data, out.row_bytes, error);

    AUTO_GRID scales = {0};
    AUTO_GRID zero_points = {0};
    Rectangle words = {blocks_of(area.rows, word_elements(matrix)), stored.columns};
    if (!grid_read_floats(&scales, matrix->scales, stored, matrix->transposed_scales, error) ||
        (matrix->zero_points &&
         !grid_read(&zero_points, matrix->zero_points, words, matrix->transposed_scales, error)))
        return false;

    uint32_t mask = zero_point_mask(matrix->type), *own = out.data;
    for (int row = area.rows.first; row < area.rows.first + area.rows.count; row++) {
        int row_block = row / matrix->block_rows;
        for (int i = 0; i * group < area.columns.count; i++) {
            int block = blocks ? blocks[i] : (area.columns.first + i * group) / matrix->block_columns;
            own[i] = grid_at(&scales, row_block, block) & ~mask;
            if (mask)
                own[i] |= zero_point(matrix, &zero_points, row, block);
        }
        own += out.row_bytes / sizeof *own;
    }
    return true;
}

bool unpack_row_scales(const StoredMatrix *matrix, IndexRange rows, float *out, Error *error) {
    AUTO_GRID scales = {0};
    Rectangle stored = {{0, 1}, blocks_of(rows, matrix->global_rows)};
    if (!grid_read_floats(&scales, matrix->global_scales, stored, false, error))
        return false;
    for (int i = 0; i < rows.count; i++) {
        memcpy(&out[i], &(uint32_t){grid_at(&scales, 0, (rows.first + i) / matrix->global_rows)},
               sizeof *out);
        if (matrix->global_scales_divide)
            out[i] = 1 / out[i];
    }
    return true;
}

/* ---- Weights */

bool unpack_weights(const StoredMatrix *matrix, Rectangle area, float *out, Error *error) {
    DataType type = matrix->type;
    AUTO_FREE int32_t *order = matrix->has_order ? checkpoint_read_order(matrix, error) : NULL;
    if (matrix->has_order && !order)
        return false;
    int before = area.columns.first % GROUP_MULTIPLE;
    Rectangle aligned = {area.rows, {area.columns.first - before, area.columns.count + before}};
    int group = order ? 1 : type_is_fp4(type) ? fp4_group(type) : GROUP_MULTIPLE;
    size_t width = round_up(aligned.columns.count, GROUP_MULTIPLE), groups = divide_up(width, group);
    AUTO_FREE uint8_t *elements = allocate(area.rows.count, elements_size(type, width));
    AUTO_FREE uint32_t *scales = allocate(area.rows.count * groups, sizeof *scales);
    AUTO_FREE float *row_scales = allocate(area.rows.count, sizeof *row_scales);
    if (!unpack_elements(matrix, aligned, (Destination){elements, elements_size(type, width)}, error) ||
        !unpack_scales(matrix, aligned, group, order ? order + aligned.columns.first : NULL,
                       (Destination){scales, groups * sizeof *scales}, error) ||
        (type == TYPE_NVFP4 && !unpack_row_scales(matrix, area.rows, row_scales, error)))
        return false;
    for (int row = 0; row < area.rows.count; row++) {
        for (int column = before; column < aligned.columns.count; column++) {
            GroupScale scale = {scales[row * groups + column / group], row_scales[row]};
            *out++ =
                level_of(type, element_at(type, elements, row * width + column), zero_point_of(type, scale)) *
                factor_of(type, scale, column % group);
        }
    }
    return true;
}
