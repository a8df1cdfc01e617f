/* The forward pass, for every family and every backend. */
#include "model/layout.h"

/* NULL where the model has none. */
static const float *vector(const Model *model, int layer, Weight which) {
    Tensor tensor = model_weight(model, layer, which);
    return tensor.rows > 0 ? tensor.data : NULL;
}

static Tensor activation(const Model *model, Activation which, int rows) {
    Placement placed = model->activations[which];
    return tensor_of(model->buffers.activations + placed.offset, placed.type, rows, placed.columns);
}

/* Layers differ in their widths, so these buffers are as wide as the widest. */
static Tensor activation_of_width(const Model *model, Activation which, int rows, int columns) {
    Tensor tensor = activation(model, which, rows);
    tensor.columns = columns;
    return tensor;
}

/* The layer's part of page 0, or of state 0. */
static void *cache_of(const Model *model, int layer) {
    const CachePlace *place = &model->cache_map.places[layer];
    return model->buffers.cache + place->plane * model->cache_map.slice * model->buffers.block_count +
           place->offset;
}

/* The residual sum that ends in this norm. */
static AddNorm add_norm_of(const Model *model, int rows, int layer, Weight norm) {
    bool inner = norm == WEIGHT_FEED_FORWARD_NORM;
    return (AddNorm){
        .partial = activation(model, ACTIVATION_PARTIAL, rows),
        .before = activation(model, inner ? ACTIVATION_RESIDUAL : ACTIVATION_INNER_RESIDUAL, rows),
        .after = activation(model, inner ? ACTIVATION_INNER_RESIDUAL : ACTIVATION_RESIDUAL, rows),
        .normed = activation(model, ACTIVATION_NORMED, rows),
        .norm = {.weight = vector(model, layer, norm), .epsilon = model->architecture->epsilon},
        .mode = layer == 0 && norm == WEIGHT_ATTENTION_NORM ? RESIDUAL_START : RESIDUAL_ADD,
    };
}

/* ---- Products */

/* A product with one of a layer's weights, and the work beside it that a backend may fuse with it. */
typedef struct Projection {
    const AddNorm *add_norm; /* gives the input; without it, `in` does */
    Tensor in;
    Weight weight;
    const float *bias;
    bool is_glu;
    Activation out;
} Projection;

static void project_fused(Device *device, Tensor out, Tensor matrix, const Projection *projection) {
    if (projection->is_glu)
        device->ops->norm_glu(device, out, projection->add_norm, matrix);
    else
        device->ops->norm_matmul(device, out, projection->add_norm, matrix, projection->bias);
}

/* A matrix in activation order has had its columns sorted, so its input is sorted too, and nothing can be
 * fused with it. */
static Tensor project(const Model *model, int layer, Projection projection) {
    Device *device = model->device;
    const Placement *placed = &model->weights[layer][projection.weight];
    Tensor matrix = model_weight(model, layer, projection.weight);
    Tensor in = projection.add_norm ? projection.add_norm->normed : projection.in;
    Tensor out =
        activation_of_width(model, projection.out, in.rows, matrix.rows / (projection.is_glu ? 2 : 1));
    if (projection.add_norm && !placed->order) {
        project_fused(device, out, matrix, &projection);
        return out;
    }

    if (projection.add_norm)
        device->ops->reduce_add_norm(device, projection.add_norm);
    if (placed->order) {
        Tensor sorted = activation_of_width(model, ACTIVATION_REORDERED, in.rows, matrix.columns);
        device->ops->reorder(device, sorted, in,
                             (const int32_t *)(model->buffers.weights + placed->order_offset));
        in = sorted;
    }
    if (projection.is_glu)
        device->ops->matmul_glu(device, out, in, matrix);
    else
        device->ops->matmul(device, out, in, matrix, projection.bias);
    return out;
}

/* Each half of a layer ends in this rank's term of its result. */
static void project_to_partial(const Model *model, int layer, Tensor in, Weight which, const float *bias) {
    project(model, layer, (Projection){.in = in, .weight = which, .bias = bias, .out = ACTIVATION_PARTIAL});
}

/* ---- The first half of a layer */

static void run_attention(const Model *model, int layer, int rows, StepKind kind) {
    const Architecture *architecture = model->architecture;
    AttentionSpec spec = attention_of_rank(architecture->layers[layer].attention, model->rank_count);
    const Attention attention = {
        .heads = spec.heads,
        .kv_heads = spec.kv_heads,
        .head_size = spec.head_size,
        .window = spec.window,
        .rotary = architecture->ropes[spec.rope].rotary,
        .frequencies = (const float *)(model->buffers.weights + model->ropes[spec.rope].offset),
        .amplitude = architecture->ropes[spec.rope].amplitude,
        .gated = spec.gated,
        .normalizes = spec.normalizes_heads,
        .query_norm = vector(model, layer, WEIGHT_QUERY_NORM),
        .key_norm = vector(model, layer, WEIGHT_KEY_NORM),
        .epsilon = architecture->epsilon,
        .group = model->cache_map.places[layer].group,
        .cache = cache_of(model, layer),
        .page_stride = model->cache_map.places[layer].stride,
    };
    AddNorm into = add_norm_of(model, rows, layer, WEIGHT_ATTENTION_NORM);
    const Projection to_qkv = {
        .add_norm = &into,
        .weight = WEIGHT_QKV,
        .bias = vector(model, layer, WEIGHT_QKV_BIAS),
        .out = ACTIVATION_QKV,
    };
    Tensor attended = activation_of_width(model, ACTIVATION_ATTENDED, rows, spec.heads * spec.head_size);
    /* The ranks' outputs are summed, so only one of them adds the bias. */
    const float *output_bias = model->rank == 0 ? vector(model, layer, WEIGHT_OUTPUT_BIAS) : NULL;

    Tensor qkv = project(model, layer, to_qkv); /* [rows][queries, keys, values, gates] */
    model->device->ops->attend(model->device, attended, qkv, &attention, kind);
    project_to_partial(model, layer, attended, WEIGHT_OUTPUT, output_bias);
}

static void run_delta_net(const Model *model, int layer, int rows, StepKind kind) {
    Recurrence recurrence =
        recurrence_of_rank(model->architecture->layers[layer].recurrence, model->rank_count);
    recurrence.convolution = vector(model, layer, WEIGHT_CONVOLUTION);
    recurrence.decay_logs = vector(model, layer, WEIGHT_DECAY_LOGS);
    recurrence.decay_biases = vector(model, layer, WEIGHT_DECAY_BIASES);
    recurrence.norm = (Norm){vector(model, layer, WEIGHT_VALUE_NORM), model->architecture->epsilon};
    recurrence.states = cache_of(model, layer);
    recurrence.state_stride = model->cache_map.places[layer].stride;
    AddNorm into = add_norm_of(model, rows, layer, WEIGHT_ATTENTION_NORM);
    const Projection to_channels = {.add_norm = &into, .weight = WEIGHT_CHANNELS, .out = ACTIVATION_CHANNELS};
    const Projection to_rates = {.in = into.normed, .weight = WEIGHT_RATES, .out = ACTIVATION_RATES};
    Tensor recurred =
        activation_of_width(model, ACTIVATION_RECURRED, rows, recurrence.value_heads * recurrence.value_size);

    Tensor channels = project(model, layer, to_channels); /* [rows][queries, keys, values, gates] */
    Tensor rates = project(model, layer, to_rates);       /* [rows][b, a, padding] */
    model->device->ops->delta_net(model->device, recurred, channels, rates, &recurrence, kind);
    project_to_partial(model, layer, recurred, WEIGHT_OUTPUT, NULL);
}

/* ---- The second half */

/* `from` says only what its input is. */
static void run_mlp(const Model *model, int layer, Projection from) {
    from.weight = WEIGHT_GATE_UP;
    from.is_glu = true;
    from.out = ACTIVATION_GATED;
    project_to_partial(model, layer, project(model, layer, from), WEIGHT_DOWN, NULL);
}

static void run_moe(const Model *model, int layer, const AddNorm *into) {
    const ExpertSpec *spec = &model->architecture->layers[layer].experts;
    const Experts experts = {
        .count = spec->count,
        .chosen = spec->chosen,
        .renormalizes = spec->renormalizes,
        .has_shared = spec->has_shared,
        .gate_up = model_weight(model, layer, WEIGHT_EXPERTS_GATE_UP),
        .down = model_weight(model, layer, WEIGHT_EXPERTS_DOWN),
    };
    const Projection to_scores = {.add_norm = into, .weight = WEIGHT_ROUTER, .out = ACTIVATION_SCORES};

    Tensor scores = project(model, layer, to_scores); /* [rows][experts, the shared one, padding] */
    if (experts.has_shared)
        run_mlp(model, layer, (Projection){.in = into->normed});
    model->device->ops->moe(model->device, into->partial, into->normed, scores, &experts);
}

/* ---- The pass */

static void run_layer(const Model *model, int layer, int rows, StepKind kind) {
    const LayerSpec *spec = &model->architecture->layers[layer];
    switch (spec->mixer) {
    case MIXER_ATTENTION:
        run_attention(model, layer, rows, kind);
        break;
    case MIXER_DELTA_NET:
        run_delta_net(model, layer, rows, kind);
        break;
    }
    AddNorm into = add_norm_of(model, rows, layer, WEIGHT_FEED_FORWARD_NORM);
    if (spec->experts.count > 0)
        run_moe(model, layer, &into);
    else
        run_mlp(model, layer, (Projection){.add_norm = &into});
}

void model_run_layers(Model *model, int rows, StepKind kind) {
    Device *device = model->device;
    device->ops->embed(device, activation(model, ACTIVATION_PARTIAL, rows),
                       model_weight(model, 0, WEIGHT_EMBEDDING),
                       model_share(model, 0, AXIS_VOCABULARY).own.first);
    for (int layer = 0; layer < model->architecture->layer_count; layer++)
        run_layer(model, layer, rows, kind);
    AddNorm last = add_norm_of(model, rows, 0, WEIGHT_FINAL_NORM);
    device->ops->reduce_add_norm(device, &last);
}

void model_run_head(Model *model, int samples) {
    Device *device = model->device;
    const DeviceOps *ops = device->ops;
    Tensor selected = activation(model, ACTIVATION_SELECTED, samples); /* [samples][hidden] */
    Tensor logits = activation(model, ACTIVATION_LOGITS, samples);     /* [samples][vocabulary_rows] */

    ops->select(device, selected, activation(model, ACTIVATION_NORMED, model->limits.tokens));
    ops->matmul(device, logits, selected, model_weight(model, 0, WEIGHT_HEAD), NULL);
    ops->sample(device, logits, model->architecture->vocabulary);
}
