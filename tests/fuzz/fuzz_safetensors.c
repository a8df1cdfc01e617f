/* A safetensors file. Input: its header, a NUL and its tensors; or, if that starts with no brace, all of it.
 */
#include <endian.h>

#include "checkpoint/safetensors.h"
#include "fuzz.h"

static void check_tensor(const TensorFile *file, const StoredTensor *tensor, size_t file_bytes) {
    REQUIRE(safetensors_find(file, tensor->name) == tensor);
    REQUIRE(tensor->offset >= 0 && tensor->bytes >= 0 &&
            (size_t)(tensor->offset + tensor->bytes) <= file_bytes);
    if (tensor->bytes == 0)
        return;
    AUTO_FREE char *values = allocate(tensor->bytes, 1);
    IndexRange rows = {.count = (int)tensor->rows}, columns = {.count = (int)tensor->columns};
    Error error;
    REQUIRE(checkpoint_read(tensor, rows, columns, values, tensor->columns, &error));
}

int LLVMFuzzerTestOneInput(const char *data, size_t size) {
    Span input = {data, size};
    AUTO_BUFFER contents = {0};
    if (span_starts_with(input, span_of_string("{"))) {
        Span header = take_part(&input);
        buffer_append(&contents, &(uint64_t){htole64(header.length)}, sizeof(uint64_t));
        buffer_append_span(&contents, header);
    }
    buffer_append_span(&contents, input);

    Error error;
    TensorFile *file = safetensors_open(scratch_file(span_of_buffer(&contents)), &error);
    if (!file)
        return 0;
    for (size_t i = 0; i < file->tensor_count; i++)
        check_tensor(file, &file->tensors[i], contents.length);
    safetensors_close(file);
    return 0;
}
