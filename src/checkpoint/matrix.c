/* Finds the tensors that hold a matrix, in each format, and checks them against config.json. A quantised
 * checkpoint may leave any matrix as it was, so the tensors decide, not its lists of modules. */
#include <inttypes.h>
#include <string.h>

#include "checkpoint/matrix.h"

#define FLOATS "BF16, F16 or F32"
#define WORDS "I32"
#define FP8 "F8_E4M3"

/* The tensors of a 4-bit matrix. In their names, * stands for the matrix's and ^ for its module's. */
typedef struct PackedNames {
    const char *elements;
    const char *scales;
    const char *zero_points;
    const char *order;
} PackedNames;

static const PackedNames compressed_names = {"*_packed", "*_scale", "*_zero_point", "*_g_idx"};
static const PackedNames gptq_names = {"^.qweight", "^.scales", "^.qzeros", "^.g_idx"}; /* AWQ's too */

/* One matrix that is being looked for. */
typedef struct Search {
    const Checkpoint *checkpoint;
    const char *name;
    MatrixShape shape;
    const Quantisation *quantisation;
} Search;

static char *expand(const Search *search, const char *pattern) {
    const char *dot = strrchr(search->name, '.');
    bool of_module = pattern[0] == '^' && dot && strcmp(dot, ".weight") == 0;
    int length = of_module ? (int)(dot - search->name) : (int)strlen(search->name);
    return string_format("%.*s%s", length, search->name, pattern + 1);
}

static const StoredTensor *find(const Search *search, const char *pattern) {
    AUTO_FREE char *name = expand(search, pattern);
    return checkpoint_find(search->checkpoint, name);
}

static const StoredTensor *require(const Search *search, const char *pattern, const char *types,
                                   Error *error) {
    AUTO_FREE char *name = expand(search, pattern);
    const StoredTensor *tensor = checkpoint_find(search->checkpoint, name);
    if (!tensor) {
        error_set(error, ERROR_INVALID, "%s has no tensor %s, which its config.json calls for",
                  checkpoint_folder(search->checkpoint), name);
        return NULL;
    }
    if (strcmp(types, tensor->is_float ? FLOATS : tensor->type_name) != 0) {
        error_set(error, ERROR_INVALID, "%s: tensor %s is %s, but config.json implies %s", tensor->file->path,
                  name, tensor->type_name, types);
        return NULL;
    }
    return tensor;
}

static bool check_shape(const StoredTensor *tensor, int64_t rows, int64_t columns, Error *error) {
    if (tensor->dimensions <= 3 && tensor->rows == rows && tensor->columns == columns)
        return true;
    return fail(error, ERROR_INVALID,
                "%s: tensor %s is %" PRId64 " by %" PRId64
                " in %d dimensions, but config.json implies %" PRId64 " by %" PRId64,
                tensor->file->path, tensor->name, tensor->rows, tensor->columns, tensor->dimensions, rows,
                columns);
}

/* Without blocks, a scale is for a row, for one of the stacked matrices, or for all, and they may be a
 * vector. */
static bool find_fp8_scales(const Search *search, StoredMatrix *matrix, Error *error) {
    MatrixShape shape = search->shape;
    const Quantisation *quantisation = search->quantisation;
    /* Both multiply, whatever the name suggests. */
    bool inverse = find(search, "*_scale_inv") || (!find(search, "*_scale") && quantisation->block_rows > 0 &&
                                                   strcmp(quantisation->method, "fp8") == 0);
    const StoredTensor *scales = matrix->scales =
        require(search, inverse ? "*_scale_inv" : "*_scale", FLOATS, error);
    if (!scales)
        return false;

    int64_t count = scales->dimensions <= 1 ? scales->columns : scales->columns == 1 ? scales->rows : 0;
    if (count > 0 && (count == 1 || count == shape.stacked || count == shape.rows)) {
        matrix->transposed_scales = scales->dimensions <= 1;
        matrix->block_rows = shape.rows / (int)count;
        matrix->block_columns = shape.columns;
        return true;
    }
    if (quantisation->block_rows == 0)
        return check_shape(scales, shape.rows, 1, error);

    matrix->block_rows = quantisation->block_rows;
    matrix->block_columns = MIN(quantisation->block_columns, shape.columns);
    if (shape.stacked > 1 && shape.rows / shape.stacked % matrix->block_rows != 0)
        return fail(error, ERROR_INVALID,
                    "%s: tensor %s stacks matrices that end in part of a block, which is not supported",
                    scales->file->path, search->name);
    return check_shape(scales, divide_up(shape.rows, matrix->block_rows),
                       divide_up(shape.columns, matrix->block_columns), error);
}

static bool find_packed(const Search *search, const PackedNames *names, StoredMatrix *matrix, Error *error) {
    const Quantisation *quantisation = search->quantisation;
    int rows = search->shape.rows, columns = search->shape.columns;
    bool by_rows = quantisation->packing == PACKING_AWQ;
    bool transposed = quantisation->packing != PACKING_COMPRESSED;
    *matrix = (StoredMatrix){
        .type = TYPE_INT4,
        .packing = quantisation->packing,
        .has_order = quantisation->has_order,
        .transposed_scales = transposed,
        .block_rows = 1,
        .block_columns =
            quantisation->schemes[0].group > 0 ? MIN(quantisation->schemes[0].group, columns) : columns,
        .shape = search->shape,
    };
    int64_t groups = divide_up(columns, matrix->block_columns), row_words = divide_up(rows, 8);
    const struct {
        const StoredTensor **tensor;
        const char *pattern;
        const char *types;
        int64_t rows, columns;
        bool transposed, needed;
    } parts[] = {
        {&matrix->elements, names->elements, WORDS, by_rows ? row_words : rows,
         by_rows ? columns : divide_up(columns, 8), transposed, true},
        {&matrix->scales, names->scales, FLOATS, rows, groups, transposed, true},
        {&matrix->zero_points, names->zero_points, WORDS, row_words, groups, transposed,
         quantisation->has_zero_points},
        {&matrix->order, names->order, WORDS, 1, columns, false,
         quantisation->has_order || find(search, names->order)},
    };
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        if (!parts[i].needed)
            continue;
        const StoredTensor *tensor = *parts[i].tensor =
            require(search, parts[i].pattern, parts[i].types, error);
        if (!tensor || !(parts[i].transposed ? check_shape(tensor, parts[i].columns, parts[i].rows, error)
                                             : check_shape(tensor, parts[i].rows, parts[i].columns, error)))
            return false;
    }
    return true;
}

/* NULL if the matrix is not stored in 4 bits. */
static const PackedNames *packed_names(const Search *search) {
    return find(search, gptq_names.elements)         ? &gptq_names
           : find(search, compressed_names.elements) ? &compressed_names
                                                     : NULL;
}

bool matrix_exists(const Checkpoint *checkpoint, const char *name) {
    return checkpoint_find(checkpoint, name) ||
           packed_names(&(Search){.checkpoint = checkpoint, .name = name});
}

bool matrix_find(const Checkpoint *checkpoint, const char *name, MatrixShape shape, StoredMatrix *matrix,
                 Error *error) {
    const Quantisation *quantisation = &checkpoint_architecture(checkpoint)->quantisation;
    const Search search = {checkpoint, name, shape, quantisation};
    const StoredTensor *plain = checkpoint_find(checkpoint, name);
    const PackedNames *names = plain ? NULL : packed_names(&search);
    if (names) {
        if (quantisation->packing == PACKING_NONE ||
            (quantisation->packing == PACKING_COMPRESSED) != (names == &compressed_names))
            return fail(error, ERROR_INVALID,
                        "%s stores %s packed, but its config.json has no quantization_config "
                        "for that packing",
                        checkpoint_folder(checkpoint), name);
        return find_packed(&search, names, matrix, error);
    }

    bool is_fp8 = quantisation->types >> TYPE_FP8 & 1 && plain && !plain->is_float;
    const StoredTensor *elements = require(&search, "*", is_fp8 ? FP8 : FLOATS, error);
    if (!elements || !check_shape(elements, shape.rows, shape.columns, error))
        return false;
    *matrix = (StoredMatrix){.type = is_fp8 ? TYPE_FP8 : elements->type, .elements = elements};
    return !is_fp8 || find_fp8_scales(&search, matrix, error);
}

/* The quantiser fills one block after another, so only the last may be short. */
bool matrix_read_order(const StoredMatrix *matrix, int32_t *blocks, Error *error) {
    const StoredTensor *tensor = matrix->order;
    int columns = matrix->shape.columns, size = matrix->block_columns, count = (int)divide_up(columns, size);
    if (!checkpoint_read(tensor, (IndexRange){0, 1}, (IndexRange){0, columns}, blocks, columns, error))
        return false;
    AUTO_FREE int *filled = allocate(count, sizeof *filled);
    for (int column = 0; column < columns; column++) {
        int block = blocks[column];
        bool exists = block >= 0 && block < count;
        if (!exists || ++filled[block] > MIN(size, columns - block * size))
            return fail(error, ERROR_INVALID,
                        "%s: tensor %s puts column %d in group %d, which %s; download the file again",
                        tensor->file->path, tensor->name, column, block,
                        exists ? "is full" : "does not exist");
    }
    return true;
}
