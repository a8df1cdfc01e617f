/* From the name of a matrix to its tensors. Names here are as the checkpoint stores them. */
#pragma once

#include "checkpoint/safetensors.h"

const StoredTensor *checkpoint_find(const Checkpoint *checkpoint, const char *name); /* or NULL */

bool matrix_exists(const Checkpoint *checkpoint, const char *name);
bool matrix_find(const Checkpoint *checkpoint, const char *name, MatrixShape shape, StoredMatrix *matrix,
                 Error *error);
/* `blocks` is [matrix->columns]. */
bool matrix_read_order(const StoredMatrix *matrix, int32_t *blocks, Error *error);
