/* One safetensors file: its validated header, and the descriptor through which its tensors are read. */
#pragma once

#include "tpd/checkpoint.h"

typedef struct TensorFile TensorFile;

struct StoredTensor {
    const TensorFile *file;
    char *name;
    const char *type_name; /* as the format spells it */
    bool is_float;         /* of a type that DataType has */
    DataType type;
    int element_bytes;
    int dimensions;
    int64_t rows; /* the product of all dimensions but the last */
    int64_t columns;
    int64_t offset; /* in the file */
    int64_t bytes;
};

struct TensorFile {
    char *path;
    int descriptor;
    StoredTensor *tensors; /* sorted by name */
    size_t tensor_count;
};

TensorFile *safetensors_open(const char *path, Error *error);
void safetensors_close(TensorFile *file);
const StoredTensor *safetensors_find(const TensorFile *file, const char *name); /* or NULL */
bool safetensors_read(const TensorFile *file, void *destination, size_t bytes, int64_t offset, Error *error);
