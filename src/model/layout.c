/* The table of weights, and the memory plan that follows from it. */
#include <stdlib.h>

#include "model/layout.h"

typedef enum Presence {
    ALWAYS,
    IF_QKV_BIAS,
    IF_OUTPUT_BIAS,
    IF_HEAD_NORMS,
    IF_UNTIED,
} Presence;

/* A stored tensor. Consecutive sources of one weight are stacked. Vectors become f32. */
typedef struct Source {
    const char *name;
    Weight weight;
    Axis rows;
    Axis columns;
    Presence presence;
} Source;

static const Source layer_sources[] = {
    {"input_layernorm.weight", WEIGHT_ATTENTION_NORM, AXIS_ONE, AXIS_HIDDEN, ALWAYS},
    {"self_attn.q_proj.weight", WEIGHT_QKV, AXIS_QUERIES, AXIS_HIDDEN, ALWAYS},
    {"self_attn.k_proj.weight", WEIGHT_QKV, AXIS_KEYS, AXIS_HIDDEN, ALWAYS},
    {"self_attn.v_proj.weight", WEIGHT_QKV, AXIS_KEYS, AXIS_HIDDEN, ALWAYS},
    {"self_attn.q_proj.bias", WEIGHT_QKV_BIAS, AXIS_ONE, AXIS_QUERIES, IF_QKV_BIAS},
    {"self_attn.k_proj.bias", WEIGHT_QKV_BIAS, AXIS_ONE, AXIS_KEYS, IF_QKV_BIAS},
    {"self_attn.v_proj.bias", WEIGHT_QKV_BIAS, AXIS_ONE, AXIS_KEYS, IF_QKV_BIAS},
    {"self_attn.q_norm.weight", WEIGHT_QUERY_NORM, AXIS_ONE, AXIS_HEAD, IF_HEAD_NORMS},
    {"self_attn.k_norm.weight", WEIGHT_KEY_NORM, AXIS_ONE, AXIS_HEAD, IF_HEAD_NORMS},
    {"self_attn.o_proj.weight", WEIGHT_OUTPUT, AXIS_HIDDEN, AXIS_QUERIES, ALWAYS},
    {"self_attn.o_proj.bias", WEIGHT_OUTPUT_BIAS, AXIS_ONE, AXIS_HIDDEN, IF_OUTPUT_BIAS},
    {"post_attention_layernorm.weight", WEIGHT_FEED_FORWARD_NORM, AXIS_ONE, AXIS_HIDDEN, ALWAYS},
    {"mlp.gate_proj.weight", WEIGHT_GATE_UP, AXIS_FEED_FORWARD, AXIS_HIDDEN, ALWAYS},
    {"mlp.up_proj.weight", WEIGHT_GATE_UP, AXIS_FEED_FORWARD, AXIS_HIDDEN, ALWAYS},
    {"mlp.down_proj.weight", WEIGHT_DOWN, AXIS_HIDDEN, AXIS_FEED_FORWARD, ALWAYS},
};

static const Source model_sources[] = {
    {EMBEDDING_TENSOR, WEIGHT_EMBEDDING, AXIS_VOCABULARY, AXIS_HIDDEN, ALWAYS},
    {"model.norm.weight", WEIGHT_FINAL_NORM, AXIS_ONE, AXIS_HIDDEN, ALWAYS},
    {HEAD_TENSOR, WEIGHT_HEAD, AXIS_VOCABULARY, AXIS_HIDDEN, IF_UNTIED},
};

static bool is_present(const Architecture *architecture, Presence presence) {
    const bool present[] = {
        [ALWAYS] = true,
        [IF_QKV_BIAS] = architecture->qkv_bias,
        [IF_OUTPUT_BIAS] = architecture->output_bias,
        [IF_HEAD_NORMS] = architecture->normalizes_heads,
        [IF_UNTIED] = !architecture->tied,
    };
    return present[presence];
}

static size_t matrix_bytes(DataType type, int rows, int columns) {
    return type_size(type) * rows * columns;
}

/* Appends a matrix to the block that has `*block_bytes` so far. */
static Placement place(size_t *block_bytes, DataType type, int rows, int columns) {
    size_t offset = round_up((int64_t)*block_bytes, TENSOR_ALIGNMENT);
    *block_bytes = offset + matrix_bytes(type, rows, columns);
    return (Placement){.offset = offset, .type = type, .rows = rows, .columns = columns};
}

static bool add_source(Model *model, const Checkpoint *checkpoint, const Source *source, const char *name,
                       int layer, Error *error) {
    if (!is_present(model->architecture, source->presence))
        return true;
    Share rows = model->shares[source->rows], columns = model->shares[source->columns];
    const StoredTensor *tensor = checkpoint_tensor(checkpoint, name, rows.total, columns.total, error);
    if (!tensor)
        return false;

    bool is_vector = source->rows == AXIS_ONE;
    DataType type = is_vector ? TYPE_F32 : model->device->weight_type;
    size_t bytes = matrix_bytes(type, rows.padded, columns.padded);
    Placement *weight = &model->weights[layer][source->weight];
    if (weight->rows == 0) {
        *weight = place(&model->memory.weights, type, rows.padded, columns.padded);
    } else {
        model->memory.weights += bytes;
        weight->rows += is_vector ? 0 : rows.padded;
        weight->columns += is_vector ? columns.padded : 0;
    }
    model->slices[model->slice_count++] = (Slice){
        .tensor = tensor,
        .rows = rows,
        .columns = columns,
        .offset = model->memory.weights - bytes,
        .type = type,
    };
    return true;
}

static bool place_weights(Model *model, const Checkpoint *checkpoint, Error *error) {
    const Architecture *architecture = model->architecture;
    Placement *own = model->weights[0];
    own[WEIGHT_FREQUENCIES] = place(&model->memory.weights, TYPE_F32, 1, architecture->head_size / 2);
    for (size_t i = 0; i < COUNT_OF(model_sources); i++)
        if (!add_source(model, checkpoint, &model_sources[i], model_sources[i].name, 0, error))
            return false;
    if (architecture->tied)
        own[WEIGHT_HEAD] = own[WEIGHT_EMBEDDING];

    for (int layer = 0; layer < architecture->layers; layer++) {
        for (size_t i = 0; i < COUNT_OF(layer_sources); i++) {
            AUTO_FREE char *name = string_format("model.layers.%d.%s", layer, layer_sources[i].name);
            if (!add_source(model, checkpoint, &layer_sources[i], name, layer, error))
                return false;
        }
    }
    model->memory.weights = round_up((int64_t)model->memory.weights, TENSOR_ALIGNMENT);
    return true;
}

static void place_activations(Model *model) {
    const DeviceLimits *limits = &model->limits;
    DataType type = model->device->activation_type;
    int qkv = (limits->heads + 2 * limits->kv_heads) * limits->head_size;
    size_t *bytes = &model->memory.activations;
    Placement *placed = model->activations;

    placed[ACTIVATION_RESIDUAL] = place(bytes, TYPE_F32, limits->tokens, limits->hidden);
    placed[ACTIVATION_INNER_RESIDUAL] = place(bytes, TYPE_F32, limits->tokens, limits->hidden);
    placed[ACTIVATION_NORMED] = place(bytes, type, limits->tokens, limits->hidden);
    placed[ACTIVATION_QKV] = place(bytes, type, limits->tokens, qkv);
    placed[ACTIVATION_ATTENDED] = place(bytes, type, limits->tokens, limits->heads * limits->head_size);
    placed[ACTIVATION_GATED] = place(bytes, type, limits->tokens, limits->feed_forward);
    placed[ACTIVATION_PARTIAL] = place(bytes, type, limits->tokens, limits->hidden);
    placed[ACTIVATION_SELECTED] = place(bytes, type, limits->samples, limits->hidden);
    placed[ACTIVATION_LOGITS] = place(bytes, TYPE_F32, limits->samples, limits->vocabulary_rows);

    size_t layer_page = matrix_bytes(type, limits->kv_heads * 2 * PAGE_TOKENS, limits->head_size);
    model->memory.page = model->architecture->layers * layer_page;
}

Model *model_new(const Checkpoint *checkpoint, Device *device, int rank, int rank_count,
                 const DeviceLimits *limits, Error *error) {
    const Architecture *architecture = checkpoint_architecture(checkpoint);
    if (!model_can_split(architecture, rank_count, error))
        return NULL;
    Model *model = allocate(1, sizeof *model);
    *model = (Model){
        .architecture = architecture,
        .device = device,
        .limits = *limits,
        .rank = rank,
        .weights = allocate(architecture->layers, sizeof *model->weights),
        .slices =
            allocate(COUNT_OF(model_sources) + architecture->layers * COUNT_OF(layer_sources), sizeof(Slice)),
    };
    for (Axis axis = 0; axis < AXIS_COUNT; axis++)
        model->shares[axis] = share_of(architecture, axis, rank, rank_count);
    place_activations(model);
    if (place_weights(model, checkpoint, error))
        return model;
    model_free(model);
    return NULL;
}

void model_free(Model *model) {
    if (!model)
        return;
    free(model->weights);
    free(model->slices);
    free(model);
}

ModelMemory model_memory(const Model *model) {
    return model->memory;
}

void model_place(Model *model, ModelBlocks blocks) {
    model->weight_block = blocks.weights;
    model->activation_block = blocks.activations;
    model->cache_block = blocks.cache;
    model->layer_cache_bytes = model->memory.page / model->architecture->layers * blocks.page_count;
}
