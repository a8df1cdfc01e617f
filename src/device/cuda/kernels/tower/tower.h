/* A vision tower's kernels; tpd/tower_ops.h says what they compute. A tile is always encoded whole and alone,
 * so its bits depend on nothing else. Each kernel waits for the one before it first of all: they are long,
 * and an early start would gain nothing. */
#pragma once

#include "device/cuda/kernels/launch.h"
#include "tpd/tower_ops.h"

enum {
    TOWER_MAX_HEAD_SIZE = 80
};

/* ---- patches.cu. Widths are multiples of 8. */

LAUNCHER cudaError_t prepare_tower_patches(DataType type);
LAUNCHER cudaError_t launch_cut_patches(Launch launch, Tensor out, const uint8_t *pixels, PatchGrid grid,
                                        PatchFormat format);
LAUNCHER cudaError_t launch_add_positions(Launch launch, Tensor residual, PositionTable table,
                                          PatchGrid grid);
LAUNCHER cudaError_t launch_tower_add_norm(Launch launch, TowerAddNorm add_norm, DataType type);
LAUNCHER cudaError_t launch_gelu(Launch launch, Tensor values, GeluKind kind);
LAUNCHER cudaError_t launch_pool(Launch launch, Tensor out, Tensor residual, Pooling pooling);
LAUNCHER cudaError_t launch_place_features(Launch launch, Tensor out, const void *features);

/* ---- attention.cu */

LAUNCHER cudaError_t prepare_tower_attention(DataType type);
/* The heads' norms and RoPE, in place. */
LAUNCHER cudaError_t launch_tower_rope(Launch launch, Tensor qkv, TowerAttention attention);
LAUNCHER cudaError_t launch_tower_attention(Launch launch, Tensor out, Tensor qkv, TowerAttention attention);
