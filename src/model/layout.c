/* The plan of a rank's memory. */
#include <stdlib.h>

#include "model/layout.h"

Placement place(size_t *buffer_bytes, DataType type, int rows, int columns) {
    size_t offset = round_up((int64_t)*buffer_bytes, TENSOR_ALIGNMENT);
    *buffer_bytes = offset + elements_size(type, (size_t)rows * columns);
    return (Placement){.offset = offset, .type = type, .rows = rows, .columns = columns};
}

/* What the product with this weight gives in the layer where it is widest. */
static int widest_output(const Model *model, Weight which) {
    int widest = 0;
    for (int layer = 0; layer < model->architecture->layer_count; layer++)
        widest = MAX(widest, model->weights[layer][which].rows);
    return widest;
}

static void place_activations(Model *model) {
    const DeviceLimits *limits = &model->limits;
    DataType type = model->device->activation_type;
    int values = limits->recurrence.value_heads * limits->recurrence.value_size;
    size_t *bytes = &model->memory.activations;
    Placement *placed = model->activations;

    placed[ACTIVATION_RESIDUAL] = place(bytes, TYPE_F32, limits->tokens, limits->hidden);
    placed[ACTIVATION_INNER_RESIDUAL] = place(bytes, TYPE_F32, limits->tokens, limits->hidden);
    placed[ACTIVATION_NORMED] = place(bytes, type, limits->tokens, limits->hidden);
    placed[ACTIVATION_QKV] = place(bytes, type, limits->tokens, widest_output(model, WEIGHT_QKV));
    placed[ACTIVATION_ATTENDED] = place(bytes, type, limits->tokens, limits->heads * limits->head_size);
    placed[ACTIVATION_CHANNELS] = place(bytes, type, limits->tokens, widest_output(model, WEIGHT_CHANNELS));
    placed[ACTIVATION_RATES] = place(bytes, TYPE_F32, limits->tokens, widest_output(model, WEIGHT_RATES));
    placed[ACTIVATION_RECURRED] = place(bytes, type, limits->tokens, values);
    placed[ACTIVATION_SCORES] = place(bytes, TYPE_F32, limits->tokens, widest_output(model, WEIGHT_ROUTER));
    placed[ACTIVATION_GATED] = place(bytes, type, limits->tokens, limits->feed_forward);
    placed[ACTIVATION_REORDERED] = place(bytes, type, limits->tokens, limits->reordered);
    placed[ACTIVATION_PARTIAL] = place(bytes, type, limits->tokens, limits->hidden);
    placed[ACTIVATION_BRANCH] = place(bytes, type, limits->tokens,
                                      widest_output(model, WEIGHT_MLP_BRANCH_NORM) > 0 ? limits->hidden : 0);
    placed[ACTIVATION_SELECTED] = place(bytes, type, limits->samples, limits->hidden);
    placed[ACTIVATION_LOGITS] = place(bytes, TYPE_F32, limits->samples, limits->vocabulary_rows);
}

static size_t bytes_of(Placement placed) {
    size_t scales =
        type_is_quantised(placed.type) ? placed.rows * divide_up(placed.columns, placed.group) : 0;
    return elements_size(placed.type, (size_t)placed.rows * placed.columns) + scales * sizeof(float);
}

/* A token reads one row of the embedding, and only the experts that it chose. */
static size_t bytes_read_for_token(const Model *model) {
    size_t bytes = 0;
    for (int layer = 0; layer < model->architecture->layer_count; layer++) {
        const ExpertSpec *experts = &model->architecture->layers[layer].experts;
        for (Weight which = 0; which < WEIGHT_COUNT; which++) {
            size_t all = which == WEIGHT_EMBEDDING ? 0 : bytes_of(model->weights[layer][which]);
            bool is_routed = all > 0 && (which == WEIGHT_EXPERTS_GATE_UP || which == WEIGHT_EXPERTS_DOWN);
            bytes += is_routed ? all * experts->chosen / experts->count : all;
        }
    }
    return bytes;
}

static void place_speculation(Model *model) {
    const Architecture *architecture = model->architecture;
    const DeviceLimits *limits = &model->limits;
    int joined = model_share(model, 0, AXIS_JOINED).padded;
    size_t *bytes = &model->memory.activations;
    Placement *placed = model->activations;

    placed[ACTIVATION_RECORDS] =
        place(bytes, TYPE_F32,
              limits->drafts > 0 ? recurrent_layers_before(architecture, architecture->layer_count) : 0,
              (int)round_up((int64_t)recurrence_record_floats(&limits->recurrence), TENSOR_ALIGNMENT));
    placed[ACTIVATION_JOINED] = place(bytes, model->device->activation_type, limits->tokens, joined);
    placed[ACTIVATION_TAPS] =
        place(bytes, TYPE_F32, limits->samples, widest_output(model, WEIGHT_MIXER_TAP_PROJECTION));
    placed[ACTIVATION_SELECTOR] =
        place(bytes, TYPE_F32, limits->samples, widest_output(model, WEIGHT_SELECTOR));
}

Model *model_new(const Checkpoint *checkpoint, Device *device, int rank, int rank_count,
                 const DeviceLimits *limits, Error *error) {
    const Architecture *architecture = checkpoint_architecture(checkpoint);
    if (!model_can_split(architecture, rank_count, error))
        return NULL;
    if (limits->page_groups > MAX_PAGE_GROUPS) {
        error_set(error, ERROR_INVALID,
                  "the model has %d kinds of attention layer, but tpd can cache only %d", limits->page_groups,
                  MAX_PAGE_GROUPS);
        return NULL;
    }
    Model *model = allocate(1, sizeof *model);
    *model = (Model){
        .architecture = architecture,
        .device = device,
        .limits = *limits,
        .rank = rank,
        .rank_count = rank_count,
        .weights = allocate(architecture->layer_count, sizeof *model->weights),
    };
    if (!place_weights(model, checkpoint, error)) {
        model_free(model);
        return NULL;
    }
    model->memory.read_for_token = bytes_read_for_token(model);
    place_activations(model);
    place_speculation(model);
    model->cache_map = map_cache(architecture, rank_count,
                                 limits->has_fp8_cache ? TYPE_FP8 : device->activation_type, &model->memory);
    return model;
}

void model_free(Model *model) {
    if (!model)
        return;
    for (int layer = 0; layer < model->architecture->layer_count; layer++)
        for (Weight which = 0; which < WEIGHT_COUNT; which++)
            order_free(model->weights[layer][which].order);
    free(model->weights);
    free(model->slices);
    free(model->cache_map.places);
    free(model);
}

ModelMemory model_memory(const Model *model) {
    return model->memory;
}

bool model_estimate(const Checkpoint *checkpoint, DataType type, int rank, int rank_count,
                    const DeviceLimits *limits, ModelMemory *memory, Error *error) {
    Device absent = {.weight_type = type, .activation_type = type}; /* a layout asks nothing else of it */
    Model *model = model_new(checkpoint, &absent, rank, rank_count, limits, error);
    if (!model)
        return false;
    *memory = model->memory;
    model_free(model);
    return true;
}

void model_place(Model *model, ModelBuffers buffers) {
    model->buffers = buffers;
}

void model_use_features(Model *model, const void *features) {
    model->uses_features = true;
    model->features = features;
}

/* Experts, routers and the head keep their inputs as they are. */
static bool may_take_fp8(Weight which, const Placement *placed) {
    bool is_dense = which == WEIGHT_QKV || which == WEIGHT_OUTPUT || which == WEIGHT_GATE_UP ||
                    which == WEIGHT_DOWN || which == WEIGHT_CHANNELS;
    return is_dense && placed->type == TYPE_FP8 &&
           (placed->group % FP8_GROUP_MULTIPLE == 0 || placed->group == placed->columns);
}

Tensor model_weight(const Model *model, int layer, Weight which) {
    Placement placed = model->weights[layer][which];
    Tensor tensor =
        tensor_of(model->buffers.weights + placed.offset, placed.type, placed.rows, placed.columns);
    if (type_is_quantised(placed.type)) {
        tensor.group = placed.group;
        tensor.scales = (const float *)(model->buffers.weights + placed.scales_offset);
    }
    tensor.takes_fp8 = model->device->has_fp8_activations && may_take_fp8(which, &placed);
    if (placed.type == TYPE_NVFP4)
        tensor.row_scales = (const float *)(model->buffers.weights + placed.row_scales_offset);
    return tensor;
}
