/* The matrices that a config.json implies, for planning memory before the weights are downloaded. */
#pragma once

#include "tpd/checkpoint.h"

typedef struct ImpliedTensors ImpliedTensors;

/* Sets the architecture's `stored_type`. The architecture must outlive the result. */
ImpliedTensors *implied_tensors_new(const json_t *config, Architecture *architecture, Error *error);
void implied_tensors_free(ImpliedTensors *implied);
/* It has a type and blocks, but no tensors. */
StoredMatrix implied_matrix(const ImpliedTensors *implied, const char *name, MatrixShape shape);
/* Shuffles the columns among the blocks, the same way each time. */
void implied_order(const StoredMatrix *matrix, int32_t *blocks);
