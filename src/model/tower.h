/* The inside of a Tower. tower_load.c lays it out and fills it, and tower_encode.c runs it. */
#pragma once

#include "tpd/model_tower.h"

/* A matrix, or a vector as one row, within the weights' buffer. One that the tower lacks has no rows. */
typedef struct TowerWeight {
    size_t offset;
    DataType type;
    int tensors; /* stacked in it. A vector's follow each other in its row. */
    int rows;    /* of each as stored, and with the zeroes that follow */
    int padded_rows;
    int columns; /* likewise */
    int padded_columns;
} TowerWeight;

typedef struct TowerPartWeights {
    TowerWeight weight;
    TowerWeight bias;
} TowerPartWeights;

typedef enum TowerBuffer {
    BUFFER_PIXELS,
    BUFFER_RESIDUAL, /* f32; all that passes from one stage to the next */
    BUFFER_NORMED,
    BUFFER_WIDE,
    BUFFER_NARROW,
    BUFFER_FEATURES,
    BUFFER_COUNT,
} TowerBuffer;

struct Tower {
    const TowerSpec *spec;
    Device *device;
    int step_tokens;
    TowerPartWeights (*parts)[PART_COUNT]; /* [blocks]; the tower's own are with block 0's */
    size_t frequencies;                    /* offsets */
    size_t buffers[BUFFER_COUNT];
    TowerMemory memory;

    /* From tower_place(). */
    char *weights;
    char *activations;
};

static inline Tensor tower_matrix(const Tower *tower, TowerWeight weight) {
    return tensor_of(tower->weights + weight.offset, weight.type, weight.tensors * weight.padded_rows,
                     weight.padded_columns);
}
