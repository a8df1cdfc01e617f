/* The matrices that a config.json implies, for planning memory before the weights are downloaded. */
#pragma once

#include "tpd/checkpoint.h"

typedef struct Assumptions Assumptions;

/* Sets the architecture's `stored_type`. The architecture must outlive the result. */
Assumptions *assumptions_new(const json_t *config, Architecture *architecture, Error *error);
void assumptions_free(Assumptions *assumptions);
/* It has a type and blocks, but no tensors. */
StoredMatrix assumed_matrix(const Assumptions *assumptions, const char *name, MatrixShape shape);
/* Shuffles the columns among the blocks, the same way each time. */
void assume_order(const StoredMatrix *matrix, int32_t *blocks);
