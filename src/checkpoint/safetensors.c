/* The safetensors format: a little-endian 64-bit length, a JSON header of that length, then the tensors'
 * bytes. Nothing in a header is believed until it has been checked against the file. Tensors are read, not
 * mapped, so that a failing disk or a file cut short is an error and not a SIGBUS. */
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checkpoint/safetensors.h"

enum {
    LENGTH_BYTES = 8,
    MAX_HEADER_BYTES = 100000000, /* the format's own limit */
};

static const struct {
    const char *name;
    int bytes;
    bool is_float;
    DataType type;
} element_types[] = {
    {"BF16", 2, true, TYPE_BF16},    {"F16", 2, true, TYPE_F16},      {"F32", 4, true, TYPE_F32},
    {.name = "F64", .bytes = 8},     {.name = "F8_E4M3", .bytes = 1}, {.name = "F8_E5M2", .bytes = 1},
    {.name = "F8_E8M0", .bytes = 1}, {.name = "BOOL", .bytes = 1},    {.name = "I8", .bytes = 1},
    {.name = "U8", .bytes = 1},      {.name = "I16", .bytes = 2},     {.name = "U16", .bytes = 2},
    {.name = "I32", .bytes = 4},     {.name = "U32", .bytes = 4},     {.name = "I64", .bytes = 8},
    {.name = "U64", .bytes = 8},
};

bool safetensors_read(const TensorFile *file, void *destination, size_t bytes, int64_t offset, Error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t length =
            pread(file->descriptor, (char *)destination + done, bytes - done, offset + (off_t)done);
        if (length < 0 && errno == EINTR)
            continue;
        if (length < 0)
            return fail(error, ERROR_UNAVAILABLE, "cannot read %s: %m", file->path);
        if (length == 0)
            return fail(error, ERROR_INVALID, "%s is cut off; download it again", file->path);
        done += length;
    }
    return true;
}

/* ---- The header */

/* -1 for anything that is no size. */
static int64_t size_at(const json_t *list, size_t index) {
    const json_t *value = json_array_get(list, index);
    return json_is_integer(value) && json_integer_value(value) >= 0 ? json_integer_value(value) : -1;
}

/* Sets `bytes` to those of one element. */
static bool parse_type(const char *name, StoredTensor *tensor, Error *error) {
    for (size_t i = 0; name && i < COUNT_OF(element_types); i++) {
        if (strcmp(element_types[i].name, name) != 0)
            continue;
        tensor->type_name = element_types[i].name;
        tensor->is_float = element_types[i].is_float;
        tensor->type = element_types[i].type;
        tensor->bytes = tensor->element_bytes = element_types[i].bytes;
        return true;
    }
    return fail(error, ERROR_INVALID, "the dtype %s is not supported", name ? name : "(none)");
}

static bool parse_shape(const json_t *shape, StoredTensor *tensor, Error *error) {
    if (!json_is_array(shape))
        return fail(error, ERROR_INVALID, "it has no shape");
    tensor->dimensions = (int)json_array_size(shape);
    tensor->rows = tensor->columns = 1;
    for (int i = 0; i < tensor->dimensions; i++) {
        int64_t size = size_at(shape, i);
        if (size < 0 || __builtin_mul_overflow(tensor->bytes, size, &tensor->bytes) ||
            __builtin_mul_overflow(tensor->rows, tensor->columns, &tensor->rows))
            return fail(error, ERROR_INVALID, "its shape is impossible");
        tensor->columns = size;
    }
    return true;
}

static bool parse_tensor(const json_t *entry, int64_t data_start, StoredTensor *tensor, Error *error) {
    if (!parse_type(json_member_string(entry, "dtype"), tensor, error) ||
        !parse_shape(json_member(entry, "shape"), tensor, error))
        return false;
    const json_t *offsets = json_member(entry, "data_offsets");
    int64_t begin = size_at(offsets, 0), end = size_at(offsets, 1);
    if (json_array_size(offsets) != 2 || begin < 0 || end < begin || end > INT64_MAX - data_start)
        return fail(error, ERROR_INVALID, "its data_offsets are impossible");
    if (end - begin != tensor->bytes)
        return fail(error, ERROR_INVALID, "its shape needs %" PRId64 " bytes, but it has %" PRId64,
                    tensor->bytes, end - begin);
    tensor->offset = data_start + begin;
    return true;
}

static int compare_offsets(const void *left, const void *right) {
    const StoredTensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static int compare_names(const void *left, const void *right) {
    return strcmp(((const StoredTensor *)left)->name, ((const StoredTensor *)right)->name);
}

/* The tensors must cover the rest of the file exactly. */
static bool check_coverage(TensorFile *file, int64_t data_start, int64_t file_bytes, Error *error) {
    qsort(file->tensors, file->tensor_count, sizeof *file->tensors, compare_offsets);
    int64_t end = data_start;
    for (size_t i = 0; i < file->tensor_count; i++) {
        const StoredTensor *tensor = &file->tensors[i];
        if (tensor->offset != end)
            return fail(error, ERROR_INVALID, "%s is damaged: tensor %s %s", file->path, tensor->name,
                        tensor->offset < end ? "overlaps another" : "follows a gap");
        end += tensor->bytes;
    }
    if (end != file_bytes)
        return fail(error, ERROR_INVALID,
                    "%s is %s: it has %" PRId64 " bytes and should have %" PRId64 "; download it again",
                    file->path, file_bytes < end ? "cut off" : "too long", file_bytes, end);
    return true;
}

static bool parse_header(TensorFile *file, const char *text, size_t length, Error *error) {
    json_auto_t *header = json_parse(text, length, (JsonLimits){.max_depth = 8, .max_nodes = 4000000}, error);
    if (!header)
        return fail_in(error, "%s has a damaged header", file->path);
    if (!json_is_object(header))
        return fail(error, ERROR_INVALID, "%s has a damaged header: it is no JSON object", file->path);

    file->tensors = allocate(json_object_size(header), sizeof *file->tensors);
    const char *name;
    const json_t *entry;
    json_object_foreach (header, name, entry) {
        if (strcmp(name, "__metadata__") == 0)
            continue;
        StoredTensor *tensor = &file->tensors[file->tensor_count++];
        *tensor = (StoredTensor){.file = file, .name = string_copy(name)};
        if (!parse_tensor(entry, LENGTH_BYTES + (int64_t)length, tensor, error))
            return fail_in(error, "%s: tensor %s", file->path, name);
    }
    return true;
}

static bool read_header(TensorFile *file, Error *error) {
    struct stat status;
    if (file->descriptor < 0 || fstat(file->descriptor, &status) < 0)
        return fail(error, ERROR_INVALID, "cannot open %s: %m", file->path);
    if (!S_ISREG(status.st_mode))
        return fail(error, ERROR_INVALID, "%s is not a regular file", file->path);

    uint64_t length;
    if (!safetensors_read(file, &length, LENGTH_BYTES, 0, error))
        return false;
    if (memcmp(&length, "version ", LENGTH_BYTES) == 0)
        return fail(error, ERROR_INVALID, "%s is a Git LFS pointer, not weights; run \"git lfs pull\"",
                    file->path);
    length = le64toh(length);
    if (length == 0 || length > MAX_HEADER_BYTES)
        return fail(error, ERROR_INVALID, "%s is not a safetensors file; download it again", file->path);

    AUTO_FREE char *text = allocate(length, 1);
    if (!safetensors_read(file, text, length, LENGTH_BYTES, error) ||
        !parse_header(file, text, length, error) ||
        !check_coverage(file, LENGTH_BYTES + (int64_t)length, status.st_size, error))
        return false;
    qsort(file->tensors, file->tensor_count, sizeof *file->tensors, compare_names);
    return true;
}

TensorFile *safetensors_open(const char *path, Error *error) {
    TensorFile *file = allocate(1, sizeof *file);
    file->path = string_copy(path);
    file->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not hang the start */
    if (read_header(file, error))
        return file;
    safetensors_close(file);
    return NULL;
}

void safetensors_close(TensorFile *file) {
    for (size_t i = 0; i < file->tensor_count; i++)
        free(file->tensors[i].name);
    descriptor_close(&file->descriptor);
    free(file->tensors);
    free(file->path);
    free(file);
}

/* ---- Tensors */

const StoredTensor *safetensors_find(const TensorFile *file, const char *name) {
    StoredTensor key = {.name = (char *)name};
    return bsearch(&key, file->tensors, file->tensor_count, sizeof key, compare_names);
}

DataType checkpoint_tensor_type(const StoredTensor *tensor) {
    return tensor->type;
}

const char *checkpoint_tensor_name(const StoredTensor *tensor) {
    return tensor->name;
}

bool checkpoint_read(const StoredTensor *tensor, IndexRange rows, IndexRange columns, void *destination,
                     size_t stride, Error *error) {
    return checkpoint_read_as(tensor, tensor->columns, rows, columns, destination, stride, error);
}

bool checkpoint_read_as(const StoredTensor *tensor, int64_t width, IndexRange rows, IndexRange columns,
                        void *destination, size_t stride, Error *error) {
    enum {
        SHORT_ROW_BYTES = 1 << 10 /* whole ones are read many at a time: a call costs more than a row */
    };
    char stored[16 * SHORT_ROW_BYTES];
    size_t element = tensor->element_bytes, row_bytes = width * element, wanted = columns.count * element;
    bool are_whole = columns.count == width, contiguous = are_whole && stride == (size_t)columns.count;
    bool gathers = are_whole && !contiguous && row_bytes > 0 && row_bytes <= SHORT_ROW_BYTES;
    int most = contiguous ? rows.count : gathers ? (int)(sizeof stored / row_bytes) : 1;
    for (int row = 0; row < rows.count; row += most) {
        size_t count = MIN(most, rows.count - row);
        int64_t first = (rows.first + row) * width + columns.first;
        char *target = (char *)destination + row * stride * element;
        if (!safetensors_read(tensor->file, gathers ? stored : target, (count - 1) * row_bytes + wanted,
                              tensor->offset + first * (int64_t)element, error))
            return false;
        for (size_t i = 0; gathers && i < count; i++)
            memcpy(target + i * stride * element, stored + i * row_bytes, wanted);
    }
    return true;
}
