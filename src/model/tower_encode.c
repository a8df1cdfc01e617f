/* The vision tower's forward pass, for every family and every backend. */
#include <math.h>

#include "model/tower.h"

/* One stage's view of the tile. */
typedef struct Stage {
    const Tower *tower;
    Device *device;
    const TowerOps *ops;
    const TowerPartWeights *parts; /* [PART_COUNT] */
    PatchGrid grid;
    Tensor residual; /* [patches][hidden] */
    Tensor normed;   /* likewise */
} Stage;

static Tensor buffer(const Tower *tower, TowerBuffer which, int rows, int columns) {
    return tensor_of(tower->activations + tower->buffers[which], tower->device->activation_type, rows,
                     columns);
}

static Tensor floats(const Tower *tower, TowerBuffer which, int rows, int columns) {
    return tensor_of(tower->activations + tower->buffers[which], TYPE_F32, rows, columns);
}

/* Activations have no scales, so this is less than rows_of() does. */
static Tensor some_rows(Tensor tensor, int first, int count) {
    char *data = (char *)tensor.data + elements_size(tensor.type, (size_t)first * tensor.columns);
    return tensor_of(data, tensor.type, count, tensor.columns);
}

/* NULL where the tower has none. */
static const float *vector(const Stage *stage, TowerWeight weight) {
    return weight.tensors > 0 ? (const float *)(stage->tower->weights + weight.offset) : NULL;
}

static TowerNorm norm_of(const Stage *stage, TowerPart part) {
    const TowerSpec *spec = stage->tower->spec;
    return (TowerNorm){spec->norm, spec->epsilon, vector(stage, stage->parts[part].weight),
                       vector(stage, stage->parts[part].bias)};
}

/* A device's products take at most a step's rows. */
static void multiply(const Stage *stage, Tensor out, Tensor in, TowerPart part) {
    const DeviceOps *ops = stage->device->ops;
    Tensor matrix = tower_matrix(stage->tower, stage->parts[part].weight);
    for (int first = 0; first < in.rows; first += stage->tower->step_tokens) {
        int count = MIN(stage->tower->step_tokens, in.rows - first);
        if (part == PART_UP && stage->tower->spec->is_gated)
            ops->matmul_glu(stage->device, some_rows(out, first, count), some_rows(in, first, count), matrix,
                            (Glu){.kind = GLU_GELU});
        else
            ops->matmul(stage->device, some_rows(out, first, count), some_rows(in, first, count), matrix,
                        vector(stage, stage->parts[part].bias));
    }
}

static Tensor project(const Stage *stage, TowerBuffer into, Tensor in, TowerPart part) {
    TowerWeight weight = stage->parts[part].weight;
    int columns = weight.padded_rows * (part == PART_UP ? 1 : weight.tensors);
    Tensor out = buffer(stage->tower, into, in.rows, columns);
    multiply(stage, out, in, part);
    return out;
}

static void normalize(const Stage *stage, Tensor out, Tensor in, TowerNorm norm) {
    stage->ops->add_norm(stage->device, &(TowerAddNorm){.residual = in, .normed = out, .norm = norm});
}

/* ---- The stages */

static void embed_patches(const Stage *stage, const uint8_t *pixels, size_t bytes) {
    const Tower *tower = stage->tower;
    const TowerSpec *spec = tower->spec;
    uint8_t *uploaded = (uint8_t *)tower->activations + tower->buffers[BUFFER_PIXELS];
    Tensor patches =
        buffer(tower, BUFFER_WIDE, stage->residual.rows, stage->parts[PART_PATCHES].weight.padded_columns);
    PositionTable table = {spec->positions, spec->position_side,
                           vector(stage, stage->parts[PART_POSITIONS].weight)};

    device_upload(stage->device, uploaded, pixels, bytes);
    stage->ops->cut_patches(stage->device, patches, uploaded, stage->grid, &spec->patches);
    multiply(stage, stage->residual, patches, PART_PATCHES);
    stage->ops->add_positions(stage->device, stage->residual, table, stage->grid);
}

static void run_block(const Stage *stage) {
    const Tower *tower = stage->tower;
    const TowerSpec *spec = tower->spec;
    const TowerAttention attention = {
        .grid = stage->grid,
        .heads = spec->heads,
        .head_size = spec->head_size,
        .score_scale = spec->score_scale,
        .rope = spec->rope,
        .frequencies = (const float *)(tower->weights + tower->frequencies),
        .query_norm = vector(stage, stage->parts[PART_QUERY_NORM].weight),
        .key_norm = vector(stage, stage->parts[PART_KEY_NORM].weight),
        .epsilon = spec->epsilon,
    };
    Tensor attended = buffer(tower, BUFFER_NARROW, stage->residual.rows, spec->heads * spec->head_size);

    normalize(stage, stage->normed, stage->residual, norm_of(stage, PART_ATTENTION_NORM));
    Tensor qkv = project(stage, BUFFER_WIDE, stage->normed, PART_QKV); /* [patches][3][heads][head_size] */
    stage->ops->attend(stage->device, attended, qkv, &attention);
    const TowerAddNorm after_attention = {
        .addend = project(stage, BUFFER_WIDE, attended, PART_OUTPUT),
        .addend_norm = norm_of(stage, PART_OUTPUT_NORM),
        .residual = stage->residual,
        .normed = stage->normed,
        .norm = norm_of(stage, PART_MLP_NORM),
    };
    stage->ops->add_norm(stage->device, &after_attention);

    Tensor inner = project(stage, BUFFER_WIDE, stage->normed, PART_UP); /* [patches][feed_forward, padding] */
    if (!spec->is_gated)
        stage->ops->gelu(stage->device, inner, GELU_TANH);
    const TowerAddNorm after_mlp = {
        .addend = project(stage, BUFFER_NARROW, inner, PART_DOWN),
        .addend_norm = norm_of(stage, PART_DOWN_NORM),
        .residual = stage->residual,
    };
    stage->ops->add_norm(stage->device, &after_mlp);
}

static Tensor join_patches(const Stage *stage, int tokens) {
    const Tower *tower = stage->tower;
    normalize(stage, stage->normed, stage->residual, norm_of(stage, PART_MERGER_NORM));
    return buffer(tower, BUFFER_NORMED, tokens, tower_patches(tower->spec, 1) * tower->spec->hidden);
}

static Tensor pool_patches(const Stage *stage, int tokens) {
    const TowerSpec *spec = stage->tower->spec;
    TowerNorm standard = norm_of(stage, PART_MERGER_NORM);
    Tensor pooled = floats(stage->tower, BUFFER_WIDE, tokens, spec->hidden);
    Tensor normed = some_rows(stage->normed, 0, tokens);
    stage->ops->pool(stage->device, pooled, stage->residual,
                     (Pooling){sqrtf((float)spec->hidden), standard.bias, standard.weight});
    normalize(stage, normed, pooled, (TowerNorm){.kind = NORM_RMS, .epsilon = spec->epsilon});
    return normed;
}

static void merge(const Stage *stage) {
    const TowerSpec *spec = stage->tower->spec;
    int tokens = stage->residual.rows / tower_patches(spec, 1);
    Tensor merged = spec->merger == MERGER_POOL ? pool_patches(stage, tokens) : join_patches(stage, tokens);
    if (spec->merger == MERGER_MLP) {
        merged = project(stage, BUFFER_WIDE, merged, PART_MERGER_INNER);
        stage->ops->gelu(stage->device, merged, GELU_EXACT);
    }
    project(stage, BUFFER_FEATURES, merged, PART_MERGER_OUTPUT);
}

void tower_encode(Tower *tower, const Step *step) {
    const TowerSpec *spec = tower->spec;
    StepEncoding tile = step->encoding;
    PatchGrid grid = {tile.width / spec->patches.side, tile.height / spec->patches.side, spec->patches.merge};
    for (int number = tile.first_stage; number < tile.first_stage + tile.stage_count; number++) {
        bool is_block = number > 0 && number <= spec->blocks;
        const Stage stage = {
            .tower = tower,
            .device = tower->device,
            .ops = tower->device->ops->tower,
            .parts = tower->parts[is_block ? number - 1 : 0],
            .grid = grid,
            .residual = floats(tower, BUFFER_RESIDUAL, grid.across * grid.down, spec->hidden),
            .normed = buffer(tower, BUFFER_NORMED, grid.across * grid.down, spec->hidden),
        };
        if (is_block)
            run_block(&stage);
        else if (number == 0)
            embed_patches(&stage, (const uint8_t *)(step->pages + step->page_count),
                          (size_t)tile.width * tile.height * IMAGE_CHANNELS);
        else
            merge(&stage);
    }
}

const void *tower_features(const Tower *tower) {
    return tower->activations + tower->buffers[BUFFER_FEATURES];
}
