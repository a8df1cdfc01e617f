/* The forward pass, for every family and every backend. */
#include "model/layout.h"

static Tensor weight(const Model *model, int layer, Weight which) {
    Placement placed = model->weights[layer][which];
    Tensor tensor =
        tensor_of(model->blocks.weights + placed.offset, placed.type, placed.rows, placed.columns);
    if (type_is_quantised(placed.type)) {
        tensor.group = placed.group;
        tensor.scales = (const float *)(model->blocks.weights + placed.scales_offset);
    }
    return tensor;
}

/* NULL where the model has none. */
static const float *vector(const Model *model, int layer, Weight which) {
    Tensor tensor = weight(model, layer, which);
    return tensor.rows > 0 ? tensor.data : NULL;
}

static Tensor activation(const Model *model, Activation which, int rows) {
    Placement placed = model->activations[which];
    return tensor_of(model->blocks.activations + placed.offset, placed.type, rows, placed.columns);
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

/* ---- Products. A matrix in activation order has had its columns sorted, so its input is sorted too, and
 * nothing before it can be fused with it. */

static bool is_reordered(const Model *model, int layer, Weight which) {
    return model->weights[layer][which].order != NULL;
}

static Tensor input_for(const Model *model, int layer, Weight which, Tensor in) {
    if (!is_reordered(model, layer, which))
        return in;
    Placement placed = model->weights[layer][which];
    Tensor reordered = activation(model, ACTIVATION_REORDERED, in.rows);
    reordered.columns = placed.columns;
    model->device->ops->reorder(model->device, reordered, in,
                                (const int32_t *)(model->blocks.weights + placed.order_offset));
    return reordered;
}

static void multiply(const Model *model, Tensor out, Tensor in, int layer, Weight which, const float *bias) {
    model->device->ops->matmul(model->device, out, input_for(model, layer, which, in),
                               weight(model, layer, which), bias);
}

static void multiply_gated(const Model *model, Tensor out, Tensor in, int layer) {
    model->device->ops->matmul_glu(model->device, out, input_for(model, layer, WEIGHT_GATE_UP, in),
                                   weight(model, layer, WEIGHT_GATE_UP));
}

static void join_and_multiply(const Model *model, Tensor out, const AddNorm *add_norm, int layer,
                              Weight which) {
    Device *device = model->device;
    if (is_reordered(model, layer, which)) {
        device->ops->reduce_add_norm(device, add_norm);
        multiply(model, out, add_norm->normed, layer, which, NULL);
    } else {
        device->ops->norm_matmul(device, out, add_norm, weight(model, layer, which));
    }
}

/* ---- The first half of a layer. Each half leaves this rank's term of its result in ACTIVATION_PARTIAL. */

static void run_attention(const Model *model, int layer, int rows, StepKind kind, void *cache) {
    Device *device = model->device;
    const Architecture *architecture = model->architecture;
    const Attention attention = {
        .heads = model->limits.heads,
        .kv_heads = model->limits.kv_heads,
        .head_size = model->limits.head_size,
        .window = architecture->windows[layer],
        .rotary = architecture->rotary,
        .frequencies = vector(model, 0, WEIGHT_FREQUENCIES),
        .amplitude = architecture->amplitude,
        .gated = architecture->gates_attention,
        .normalizes = architecture->normalizes_heads,
        .query_norm = vector(model, layer, WEIGHT_QUERY_NORM),
        .key_norm = vector(model, layer, WEIGHT_KEY_NORM),
        .epsilon = architecture->epsilon,
        .cache = cache,
        .page_stride = model->layer_page_bytes,
    };
    AddNorm into = add_norm_of(model, rows, layer, WEIGHT_ATTENTION_NORM);
    Tensor qkv = activation(model, ACTIVATION_QKV, rows);           /* [rows][queries, keys, values, gates] */
    Tensor attended = activation(model, ACTIVATION_ATTENDED, rows); /* [rows][heads][head_size] */
    const float *qkv_bias = vector(model, layer, WEIGHT_QKV_BIAS);
    /* The ranks' outputs are summed, so only one of them adds the bias. */
    const float *output_bias = model->rank == 0 ? vector(model, layer, WEIGHT_OUTPUT_BIAS) : NULL;

    if (is_reordered(model, layer, WEIGHT_QKV)) {
        device->ops->reduce_add_norm(device, &into);
        multiply(model, qkv, into.normed, layer, WEIGHT_QKV, qkv_bias);
        device->ops->rope_store(device, qkv, &attention);
    } else {
        device->ops->norm_qkv(device, qkv, &into, weight(model, layer, WEIGHT_QKV), qkv_bias, &attention);
    }
    device->ops->attend(device, attended, qkv, &attention, kind);
    multiply(model, into.partial, attended, layer, WEIGHT_OUTPUT, output_bias);
}

static void run_recurrence(const Model *model, int layer, int rows, StepKind kind, void *states) {
    Device *device = model->device;
    Recurrence recurrence = model->limits.recurrence;
    recurrence.convolution = vector(model, layer, WEIGHT_CONVOLUTION);
    recurrence.decay_logs = vector(model, layer, WEIGHT_DECAY_LOGS);
    recurrence.decay_biases = vector(model, layer, WEIGHT_DECAY_BIASES);
    recurrence.norm = (Norm){vector(model, layer, WEIGHT_VALUE_NORM), model->architecture->epsilon};
    recurrence.states = states;
    recurrence.state_stride = model->layer_state_bytes;
    AddNorm into = add_norm_of(model, rows, layer, WEIGHT_ATTENTION_NORM);
    Tensor channels = activation(model, ACTIVATION_CHANNELS, rows); /* [rows][queries, keys, values, gates] */
    Tensor rates = activation(model, ACTIVATION_RATES, rows);       /* [rows][b, a, padding] */
    Tensor recurred = activation(model, ACTIVATION_RECURRED, rows); /* [rows][value_heads][value_size] */

    join_and_multiply(model, channels, &into, layer, WEIGHT_CHANNELS);
    multiply(model, rates, into.normed, layer, WEIGHT_RATES, NULL);
    device->ops->delta_net(device, recurred, channels, rates, &recurrence, kind);
    multiply(model, into.partial, recurred, layer, WEIGHT_OUTPUT, NULL);
}

/* ---- The second half */

static void run_feed_forward(const Model *model, int layer, int rows) {
    Device *device = model->device;
    AddNorm into = add_norm_of(model, rows, layer, WEIGHT_FEED_FORWARD_NORM);
    Tensor gated = activation(model, ACTIVATION_GATED, rows); /* [rows][feed_forward] */

    if (is_reordered(model, layer, WEIGHT_GATE_UP)) {
        device->ops->reduce_add_norm(device, &into);
        multiply_gated(model, gated, into.normed, layer);
    } else {
        device->ops->norm_glu(device, gated, &into, weight(model, layer, WEIGHT_GATE_UP));
    }
    multiply(model, into.partial, gated, layer, WEIGHT_DOWN, NULL);
}

static void run_experts(const Model *model, int layer, int rows) {
    Device *device = model->device;
    const ExpertSizes *sizes = &model->architecture->experts;
    const Experts experts = {
        .count = sizes->count,
        .chosen = sizes->chosen,
        .renormalizes = sizes->renormalizes,
        .has_shared = sizes->has_shared,
        .gate_up = weight(model, layer, WEIGHT_EXPERTS_GATE_UP),
        .down = weight(model, layer, WEIGHT_EXPERTS_DOWN),
    };
    AddNorm into = add_norm_of(model, rows, layer, WEIGHT_FEED_FORWARD_NORM);
    Tensor scores = activation(model, ACTIVATION_SCORES, rows); /* [rows][experts, the shared one, padding] */
    Tensor gated = activation(model, ACTIVATION_GATED, rows);   /* [rows][feed_forward] */

    join_and_multiply(model, scores, &into, layer, WEIGHT_ROUTER);
    if (experts.has_shared) {
        multiply_gated(model, gated, into.normed, layer);
        multiply(model, into.partial, gated, layer, WEIGHT_DOWN, NULL);
    }
    device->ops->moe(device, into.partial, into.normed, scores, &experts);
}

/* ---- The pass */

void model_run_layers(Model *model, int rows, StepKind kind) {
    Device *device = model->device;
    const Architecture *architecture = model->architecture;
    char *cache = model->blocks.cache;   /* [layers that attend][pages] */
    char *states = model->blocks.states; /* [layers that recur][states] */

    device->ops->embed(device, activation(model, ACTIVATION_PARTIAL, rows),
                       weight(model, 0, WEIGHT_EMBEDDING), model->shares[AXIS_VOCABULARY].own.first);
    for (int layer = 0; layer < architecture->layers; layer++) {
        if (architecture->recurs[layer]) {
            run_recurrence(model, layer, rows, kind, states);
            states += model->layer_state_bytes * model->blocks.state_count;
        } else {
            run_attention(model, layer, rows, kind, cache);
            cache += model->layer_page_bytes * model->blocks.page_count;
        }
        if (architecture->has_experts[layer])
            run_experts(model, layer, rows);
        else
            run_feed_forward(model, layer, rows);
    }
    AddNorm last = add_norm_of(model, rows, 0, WEIGHT_FINAL_NORM);
    device->ops->reduce_add_norm(device, &last);
}

void model_run_head(Model *model, int samples) {
    Device *device = model->device;
    const DeviceOps *ops = device->ops;
    Tensor selected = activation(model, ACTIVATION_SELECTED, samples); /* [samples][hidden] */
    Tensor logits = activation(model, ACTIVATION_LOGITS, samples);     /* [samples][vocabulary_rows] */

    ops->select(device, selected, activation(model, ACTIVATION_NORMED, model->limits.tokens));
    ops->matmul(device, logits, selected, weight(model, 0, WEIGHT_HEAD), NULL);
    ops->sample(device, logits, model->architecture->vocabulary);
}
