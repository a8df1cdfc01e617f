/* What a vision tower needs of a device, besides matmul() and matmul_glu(). Part of `device`; kernels include
 * it too.
 *
 * All but place_features() see one tile alone, and read nothing of the step. Their shapes differ from tile to
 * tile, so they are never part of a graph. Pointers are to device memory. */
#pragma once

#include "tpd/tensor.h"
#include "tpd/tower_kinds.h"

/* A tile, in patches. Each is a row of the activations. */
typedef struct PatchGrid {
    int across;
    int down;
    int merge;
} PatchGrid;

typedef struct PatchPlace {
    int x;
    int y;
} PatchPlace;

HOST_AND_DEVICE PatchPlace patch_place(PatchGrid grid, int row) {
    int token = row / (grid.merge * grid.merge), inner = row % (grid.merge * grid.merge);
    int tokens_across = grid.across / grid.merge;
    PatchPlace place = {token % tokens_across * grid.merge + inner % grid.merge,
                        token / tokens_across * grid.merge + inner / grid.merge};
    return place;
}

HOST_AND_DEVICE int patch_elements(const PatchFormat *format) {
    return 3 * format->frames * format->side * format->side;
}

/* One element of a patch's row. `pixels` is the tile: [height][width][3]. */
HOST_AND_DEVICE float patch_element(const uint8_t *pixels, PatchGrid grid, const PatchFormat *format,
                                    PatchPlace place, int column) {
    int side = format->side, area = side * side;
    int channel = format->channels_last ? column % 3 : column / (area * format->frames);
    int pixel = format->channels_last ? column / 3 : column % area;
    size_t y = place.y * side + pixel / side, x = place.x * side + pixel % side;
    return (float)pixels[(y * grid.across * side + x) * 3 + channel] * format->scales[channel] +
           format->shifts[channel];
}

typedef struct PositionTable {
    TowerPositions kind;
    int side;
    const float *rows; /* [side * side][hidden], or [2][side][hidden] */
} PositionTable;

/* A patch's position is the weighted sum of these rows of the table. */
typedef struct PositionTaps {
    int rows[4];
    float weights[4];
} PositionTaps;

HOST_AND_DEVICE PositionTaps position_taps(PositionTable table, PatchGrid grid, PatchPlace place) {
    int side = table.side;
    if (table.kind == POSITIONS_AXES) {
        PositionTaps two = {{place.x, side + place.y, 0, 0}, {1, 1, 0, 0}};
        return two;
    }
    float x = (float)(place.x * (side - 1)) / (float)(grid.across > 1 ? grid.across - 1 : 1);
    float y = (float)(place.y * (side - 1)) / (float)(grid.down > 1 ? grid.down - 1 : 1);
    int left = (int)x, top = (int)y, right = left + (left + 1 < side), bottom = top + (top + 1 < side);
    x -= (float)left;
    y -= (float)top;
    PositionTaps four = {{top * side + left, top * side + right, bottom * side + left, bottom * side + right},
                         {(1 - y) * (1 - x), (1 - y) * x, y * (1 - x), y * x}};
    return four;
}

typedef struct TowerNorm {
    NormKind kind;
    float epsilon;
    const float *weight; /* either may be NULL */
    const float *bias;
} TowerNorm;

/* residual += addend, and then normed = norm(residual). A tensor without data is left out. */
typedef struct TowerAddNorm {
    Tensor addend;
    TowerNorm addend_norm; /* is applied first, if it has a weight */
    Tensor residual;       /* f32 */
    Tensor normed;
    TowerNorm norm;
} TowerAddNorm;

typedef struct TowerAttention {
    PatchGrid grid;
    int heads;
    int head_size;
    float score_scale;
    TowerRope rope;
    const float *frequencies; /* [head_size / 4] */
    /* With RoPE and these, each [head_size], RMSNorm comes first; and the values get one without weights. */
    const float *query_norm;
    const float *key_norm;
    float epsilon;
} TowerAttention;

/* Two elements of a head that turn together. */
typedef struct TowerPair {
    int first;
    int second;
    float angle;
} TowerPair;

/* `pair` is below head_size / 2. */
HOST_AND_DEVICE TowerPair tower_pair(const TowerAttention *attention, PatchPlace place, int pair) {
    int quarter = attention->head_size / 4, is_later = pair >= quarter;
    int is_split = attention->rope == TOWER_ROPE_SPLIT;
    int first = is_split ? pair : pair + is_later * quarter;
    int position = is_later == is_split ? place.x : place.y;
    TowerPair result = {first, first + (is_split ? 2 : 1) * quarter,
                        (float)position * attention->frequencies[pair - is_later * quarter]};
    return result;
}

typedef enum GeluKind {
    GELU_TANH, /* as in glu.h */
    GELU_EXACT,
} GeluKind;

/* out[token] = (the mean of its patches * scale - subtracted) * factors. */
typedef struct Pooling {
    float scale;
    const float *subtracted; /* both [hidden], or both NULL */
    const float *factors;
} Pooling;

/* `rows` are one token's patches: [count][hidden]. */
HOST_AND_DEVICE float pooled_element(const float *rows, int hidden, int count, Pooling pooling, int i) {
    float sum = 0;
    for (int patch = 0; patch < count; patch++)
        sum += rows[(size_t)patch * hidden + i];
    float value = sum / (float)count * pooling.scale;
    return pooling.factors ? (value - pooling.subtracted[i]) * pooling.factors[i] : value;
}

struct Device;

typedef struct TowerOps {
    /* Why a tower of this shape cannot run here, or NULL. May load kernels. */
    const char *(*refuse)(struct Device *device, int hidden, int head_size);
    /* Each row of `out` is patch_elements() wide, and then zeroes. */
    void (*cut_patches)(struct Device *device, Tensor out, const uint8_t *pixels, PatchGrid grid,
                        const PatchFormat *format);
    void (*add_positions)(struct Device *device, Tensor residual, PositionTable table, PatchGrid grid);
    void (*add_norm)(struct Device *device, const TowerAddNorm *add_norm);
    /* Every patch attends to all. qkv is [patches][3][heads][head_size], and is spoilt. */
    void (*attend)(struct Device *device, Tensor out, Tensor qkv, const TowerAttention *attention);
    void (*gelu)(struct Device *device, Tensor values, GeluKind kind);
    /* Both are f32. */
    void (*pool)(struct Device *device, Tensor out, Tensor residual, Pooling pooling);
    /* After embed(): overwrites the step's rows that have a feature, with zeroes if `features` is NULL.
     * That is [tokens][out.columns], of activations. */
    void (*place_features)(struct Device *device, Tensor out, const void *features);
} TowerOps;
