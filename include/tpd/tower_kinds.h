/* What a vision tower's description and the device's operations on it have in common. Part of `base`; kernels
 * include it too. */
#pragma once

#include <stdbool.h>

/* How pixels become the rows of the first projection. */
typedef struct PatchFormat {
    int side;           /* of a patch, in pixels */
    int merge;          /* of a token, in patches */
    int frames;         /* a patch is repeated, as for a film that stands still */
    bool channels_last; /* a row is [y][x][channel], and not [channel][frame][y][x] */
    float scales[3];    /* an element is sample * scale + shift */
    float shifts[3];
} PatchFormat;

typedef enum TowerPositions {
    POSITIONS_SQUARE, /* one table for a square of patches, stretched bilinearly over the tile */
    POSITIONS_AXES,   /* one for the columns, then one for the rows */
} TowerPositions;

typedef enum NormKind {
    NORM_LAYER,
    NORM_RMS,
} NormKind;

/* A quarter of a head's elements and their partners turn with the patch's row, and as many with its column.
 */
typedef enum TowerRope {
    TOWER_ROPE_NONE,
    TOWER_ROPE_SPLIT,  /* the quarters are row, column, row, column (Qwen) */
    TOWER_ROPE_HALVES, /* column, column, row, row (Gemma) */
} TowerRope;
