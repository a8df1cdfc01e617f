/* A vision tower's operations. */
#include "kernels/tower/tower.h"
#include "gpu.h"

static const char *refuse(Device *device, int hidden, int head_size) {
    if (hidden % 8 != 0 || head_size % 8 != 0 || head_size > TOWER_MAX_HEAD_SIZE)
        return "the GPU kernels take a vision tower whose widths are multiples of 8, with heads of at most "
               "80";
    DataType type = device->activation_type;
    gpu_check(gpu_of(device), prepare_tower_patches(type) ?: prepare_tower_attention(type),
              "loading kernels");
    return NULL;
}

static void cut_patches(Device *device, Tensor out, const uint8_t *pixels, PatchGrid grid,
                        const PatchFormat *format) {
    LAUNCH(gpu_of(device), cut_patches, out, pixels, grid, *format);
}

static void add_positions(Device *device, Tensor residual, PositionTable table, PatchGrid grid) {
    LAUNCH(gpu_of(device), add_positions, residual, table, grid);
}

static void add_norm(Device *device, const TowerAddNorm *work) {
    LAUNCH(gpu_of(device), tower_add_norm, *work, device->activation_type);
}

static void attend(Device *device, Tensor out, Tensor qkv, const TowerAttention *attention) {
    if (attention->rope != TOWER_ROPE_NONE)
        LAUNCH(gpu_of(device), tower_rope, qkv, *attention);
    LAUNCH(gpu_of(device), tower_attention, out, qkv, *attention);
}

static void gelu(Device *device, Tensor values, GeluKind kind) {
    LAUNCH(gpu_of(device), gelu, values, kind);
}

static void pool(Device *device, Tensor out, Tensor residual, Pooling pooling) {
    LAUNCH(gpu_of(device), pool, out, residual, pooling);
}

static void place_features(Device *device, Tensor out, const void *features) {
    LAUNCH(gpu_of(device), place_features, out, features);
}

const TowerOps gpu_tower_operations = {
    .refuse = refuse,
    .cut_patches = cut_patches,
    .add_positions = add_positions,
    .add_norm = add_norm,
    .attend = attend,
    .gelu = gelu,
    .pool = pool,
    .place_features = place_features,
};
