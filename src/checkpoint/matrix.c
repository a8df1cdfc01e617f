/* Finds the tensors that hold a matrix, in each format, and checks them against config.json. A quantised
 * checkpoint may leave any matrix as it was, so the tensors decide, not its lists of modules. */
#include <inttypes.h>
#include <string.h>

#include "checkpoint/matrix.h"
#include "checkpoint/quantisation.h"

#define FLOATS "BF16, F16 or F32"
#define WORDS "I32"
#define BYTES "U8"
#define SIGNED_BYTES "I8"
#define FP8 "F8_E4M3"

/* The tensors of a matrix of packed integers. In their names, * stands for the matrix's and ^ for its
 * module's. */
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
    if (tensor->dimensions <= 4 && tensor->rows == rows && tensor->columns == columns)
        return true;
    return fail(error, ERROR_INVALID,
                "%s: tensor %s is %" PRId64 " by %" PRId64
                " in %d dimensions, but config.json implies %" PRId64 " by %" PRId64,
                tensor->file->path, tensor->name, tensor->rows, tensor->columns, tensor->dimensions, rows,
                columns);
}

static const StoredTensor *require_shaped(const Search *search, const char *pattern, const char *types,
                                          int64_t rows, int64_t columns, Error *error) {
    const StoredTensor *tensor = require(search, pattern, types, error);
    return tensor && check_shape(tensor, rows, columns, error) ? tensor : NULL;
}

static bool has_type(const StoredTensor *tensor, const char *type) {
    return tensor && strcmp(tensor->type_name, type) == 0;
}

/* ---- Elements of a byte each */

/* Without blocks, a scale is for a row, for one of the stacked matrices, or for all, and they may be a
 * vector. */
static bool find_byte_scales(const Search *search, StoredMatrix *matrix, Error *error) {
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

static bool find_bytes(const Search *search, DataType type, StoredMatrix *matrix, Error *error) {
    matrix->type = type;
    matrix->elements = require_shaped(search, "*", type == TYPE_FP8 ? FP8 : SIGNED_BYTES, search->shape.rows,
                                      search->shape.columns, error);
    return matrix->elements && find_byte_scales(search, matrix, error);
}

/* ---- 4-bit floats */

typedef struct Fp4Layout {
    DataType type;
    const char *elements;
    const char *scales;
    const char *global_scales; /* NVFP4's */
    bool global_scales_divide;
    bool has_block_axis; /* the elements are [rows][blocks][16 bytes] */
} Fp4Layout;

static const Fp4Layout modelopt_nvfp4 = {TYPE_NVFP4, "*", "*_scale", "*_scale_2", false, false};
static const Fp4Layout compressed_nvfp4 = {TYPE_NVFP4, "*_packed", "*_scale", "*_global_scale", true, false};
static const Fp4Layout compressed_mxfp4 = {TYPE_MXFP4, "*_packed", "*_scale", NULL, false, false};
static const Fp4Layout gpt_oss_mxfp4 = {TYPE_MXFP4, "*_blocks", "*_scales", NULL, false, true};

/* One for the whole tensor, or a vector with one for each stacked matrix. */
static bool find_global_scales(const Search *search, const Fp4Layout *layout, StoredMatrix *matrix,
                               Error *error) {
    const StoredTensor *scales = matrix->global_scales =
        require(search, layout->global_scales, FLOATS, error);
    int count = scales && scales->columns == search->shape.stacked ? search->shape.stacked : 1;
    matrix->global_rows = search->shape.rows / count;
    matrix->global_scales_divide = layout->global_scales_divide;
    return scales && check_shape(scales, 1, count, error);
}

static bool find_fp4(const Search *search, const Fp4Layout *layout, StoredMatrix *matrix, Error *error) {
    int64_t rows = search->shape.rows, columns = search->shape.columns, block = fp4_block(layout->type);
    if (columns % block != 0)
        return fail(error, ERROR_INVALID, "%s stores %s in %s, but its rows are not whole blocks of %" PRId64,
                    checkpoint_folder(search->checkpoint), search->name, type_name(layout->type), block);
    int64_t width = layout->has_block_axis ? block : columns;
    matrix->type = layout->type;
    matrix->block_rows = 1;
    matrix->block_columns = (int)block;
    matrix->elements =
        require_shaped(search, layout->elements, BYTES, rows * columns / width, width / 2, error);
    if (!matrix->elements)
        return false;
    matrix->scales = require_shaped(search, layout->scales, layout->type == TYPE_NVFP4 ? FP8 : BYTES, rows,
                                    columns / block, error);
    return matrix->scales && (!layout->global_scales || find_global_scales(search, layout, matrix, error));
}

/* NULL if the matrix is not of 4-bit floats. */
static const Fp4Layout *fp4_layout(const Search *search) {
    if (find(search, "*"))
        return has_type(find(search, "*"), BYTES) && find(search, "*_scale") ? &modelopt_nvfp4 : NULL;
    if (has_type(find(search, "*_packed"), BYTES))
        return has_type(find(search, "*_scale"), BYTES) ? &compressed_mxfp4 : &compressed_nvfp4;
    return find(search, gpt_oss_mxfp4.elements) ? &gpt_oss_mxfp4 : NULL;
}

/* ---- Packed integers */

static bool find_in_scheme(const Search *search, const PackedNames *names, IntegerScheme scheme,
                           StoredMatrix *matrix, Error *error) {
    const Quantisation *quantisation = search->quantisation;
    int rows = search->shape.rows, columns = search->shape.columns,
        in_word = 32 / (int)type_bits(scheme.type);
    bool by_rows = quantisation->packing == PACKING_AWQ;
    bool transposed = quantisation->packing != PACKING_COMPRESSED;
    *matrix = (StoredMatrix){
        .type = scheme.type,
        .packing = quantisation->packing,
        .has_order = quantisation->has_order,
        .transposed_scales = transposed,
        .block_rows = 1,
        .block_columns = scheme.group > 0 ? MIN(scheme.group, columns) : columns,
        .shape = search->shape,
    };
    int64_t groups = divide_up(columns, matrix->block_columns), row_words = divide_up(rows, in_word);
    const struct {
        const StoredTensor **tensor;
        const char *pattern;
        const char *types;
        int64_t rows, columns;
        bool transposed, needed;
    } parts[] = {
        {&matrix->elements, names->elements, WORDS, by_rows ? row_words : rows,
         by_rows ? columns : divide_up(columns, in_word), transposed, true},
        {&matrix->scales, names->scales, FLOATS, rows, groups, transposed, true},
        {&matrix->zero_points, names->zero_points, WORDS, row_words, groups, transposed,
         quantisation->has_zero_points || (by_rows && find(search, names->zero_points))},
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

/* If no scheme fits, the error is about the first. */
static bool find_packed(const Search *search, const PackedNames *names, StoredMatrix *matrix, Error *error) {
    const Quantisation *quantisation = search->quantisation;
    for (int i = quantisation->scheme_count; i-- > 0;)
        if (find_in_scheme(search, names, quantisation->schemes[i], matrix, error))
            return true;
    return false;
}

/* NULL if the matrix is not of packed integers. */
static const PackedNames *packed_names(const Search *search) {
    return find(search, gptq_names.elements)         ? &gptq_names
           : find(search, compressed_names.elements) ? &compressed_names
                                                     : NULL;
}

/* ---- Matrices */

static bool find_plain(const Search *search, StoredMatrix *matrix, Error *error) {
    MatrixShape shape = search->shape;
    const StoredTensor *elements = matrix->elements = require(search, "*", FLOATS, error);
    if (!elements)
        return false;
    matrix->type = elements->type;
    if (shape.rows == 1 && shape.stacked > 1)
        return check_shape(elements, shape.stacked, shape.columns / shape.stacked, error);
    if (shape.transposed)
        return check_shape(elements, (int64_t)shape.stacked * shape.columns, shape.rows / shape.stacked,
                           error);
    return check_shape(elements, shape.rows, shape.columns, error);
}

static bool fail_undeclared(const Search *search, Error *error) {
    return fail(error, ERROR_INVALID,
                "%s stores %s packed, but its config.json has no quantization_config for that packing",
                checkpoint_folder(search->checkpoint), search->name);
}

static bool find_any(const Search *search, StoredMatrix *matrix, Error *error) {
    const Quantisation *quantisation = search->quantisation;
    const StoredTensor *named = find(search, "*");
    const Fp4Layout *layout = fp4_layout(search);
    const PackedNames *names = named ? NULL : packed_names(search);
    if (layout)
        return quantisation_has(quantisation, layout->type) ? find_fp4(search, layout, matrix, error)
                                                            : fail_undeclared(search, error);
    if (names && (quantisation->packing == PACKING_NONE ||
                  (quantisation->packing == PACKING_COMPRESSED) != (names == &compressed_names)))
        return fail_undeclared(search, error);
    if (names)
        return find_packed(search, names, matrix, error);
    if (has_type(named, SIGNED_BYTES) && quantisation_has(quantisation, TYPE_INT8))
        return find_bytes(search, TYPE_INT8, matrix, error);
    if (named && !named->is_float && quantisation_has(quantisation, TYPE_FP8))
        return find_bytes(search, TYPE_FP8, matrix, error);
    return find_plain(search, matrix, error);
}

bool matrix_exists(const Checkpoint *checkpoint, const char *name) {
    const Search search = {.checkpoint = checkpoint, .name = name};
    return find(&search, "*") || packed_names(&search) || find(&search, gpt_oss_mxfp4.elements);
}

bool matrix_find(const Checkpoint *checkpoint, const char *name, MatrixShape shape, StoredMatrix *matrix,
                 Error *error) {
    const Search search = {checkpoint, name, shape, &checkpoint_architecture(checkpoint)->quantisation};
    *matrix = (StoredMatrix){.shape = shape};
    if (!find_any(&search, matrix, error))
        return false;
    /* Which way round another quantiser left a square matrix, its shape cannot tell. */
    return !shape.transposed || !type_is_quantised(matrix->type) || fp4_layout(&search) == &gpt_oss_mxfp4 ||
           fail(error, ERROR_INVALID, "%s stores %s in %s, which is not supported for this family's experts",
                checkpoint_folder(checkpoint), name, type_name(matrix->type));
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
