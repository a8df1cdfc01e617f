/* The plan of a rank's memory. */
#include <stdlib.h>

#include "model/layout.h"

Placement place(size_t *block_bytes, DataType type, int rows, int columns) {
    size_t offset = round_up((int64_t)*block_bytes, TENSOR_ALIGNMENT);
    *block_bytes = offset + elements_size(type, (size_t)rows * columns);
    return (Placement){.offset = offset, .type = type, .rows = rows, .columns = columns};
}

static void place_activations(Model *model) {
    const DeviceLimits *limits = &model->limits;
    DataType type = model->device->activation_type;
    int qkv = qkv_width(model->architecture, limits);
    int value_heads = limits->recurrence.value_heads, values = value_heads * limits->recurrence.value_size;
    int rates = (int)round_up(2L * value_heads, SCORE_MULTIPLE);
    int scores = (int)round_up(limits->experts + model->architecture->experts.has_shared, SCORE_MULTIPLE);
    size_t *bytes = &model->memory.activations;
    Placement *placed = model->activations;

    placed[ACTIVATION_RESIDUAL] = place(bytes, TYPE_F32, limits->tokens, limits->hidden);
    placed[ACTIVATION_INNER_RESIDUAL] = place(bytes, TYPE_F32, limits->tokens, limits->hidden);
    placed[ACTIVATION_NORMED] = place(bytes, type, limits->tokens, limits->hidden);
    placed[ACTIVATION_QKV] = place(bytes, type, limits->tokens, qkv);
    placed[ACTIVATION_ATTENDED] = place(bytes, type, limits->tokens, limits->heads * limits->head_size);
    placed[ACTIVATION_CHANNELS] = place(bytes, type, limits->tokens, recurrent_width(limits));
    placed[ACTIVATION_RATES] = place(bytes, TYPE_F32, limits->tokens, rates);
    placed[ACTIVATION_RECURRED] = place(bytes, type, limits->tokens, values);
    placed[ACTIVATION_SCORES] = place(bytes, TYPE_F32, limits->tokens, scores);
    placed[ACTIVATION_GATED] = place(bytes, type, limits->tokens, limits->feed_forward);
    placed[ACTIVATION_REORDERED] = place(bytes, type, limits->tokens, limits->reordered);
    placed[ACTIVATION_PARTIAL] = place(bytes, type, limits->tokens, limits->hidden);
    placed[ACTIVATION_SELECTED] = place(bytes, type, limits->samples, limits->hidden);
    placed[ACTIVATION_LOGITS] = place(bytes, TYPE_F32, limits->samples, limits->vocabulary_rows);
}

static void size_pages_and_states(Model *model) {
    const DeviceLimits *limits = &model->limits;
    size_t page_elements = (size_t)limits->kv_heads * 2 * PAGE_TOKENS * limits->head_size;
    model->layer_page_bytes = elements_size(model->device->activation_type, page_elements);
    for (int layer = 0; layer < model->architecture->layers; layer++) {
        if (model->architecture->recurs[layer]) {
            model->layer_state_bytes = recurrence_state_floats(&limits->recurrence) * sizeof(float);
            model->memory.state += model->layer_state_bytes;
        } else {
            model->memory.page += model->layer_page_bytes;
        }
    }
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
    };
    for (Axis axis = 0; axis < AXIS_COUNT; axis++)
        model->shares[axis] = share_of(architecture, axis, rank, rank_count);
    place_activations(model);
    size_pages_and_states(model);
    if (place_weights(model, checkpoint, error))
        return model;
    model_free(model);
    return NULL;
}

void model_free(Model *model) {
    if (!model)
        return;
    for (int layer = 0; layer < model->architecture->layers; layer++)
        for (Weight which = 0; which < WEIGHT_COUNT; which++)
            order_free(model->weights[layer][which].order);
    free(model->weights);
    free(model->slices);
    free(model);
}

ModelMemory model_memory(const Model *model) {
    return model->memory;
}

void model_place(Model *model, ModelBlocks blocks) {
    model->blocks = blocks;
}
