/* The forward pass, for every family and every backend. */
#include "model/layout.h"

static Tensor weight(const Model *model, int layer, Weight which) {
    Placement placed = model->weights[layer][which];
    return (Tensor){.data = model->weight_block + placed.offset,
                    .type = placed.type,
                    .rows = placed.rows,
                    .columns = placed.columns};
}

/* NULL where the model has none. */
static const float *vector(const Model *model, int layer, Weight which) {
    Tensor tensor = weight(model, layer, which);
    return tensor.rows > 0 ? tensor.data : NULL;
}

static Tensor activation(const Model *model, Activation which, int rows) {
    Placement placed = model->activations[which];
    return (Tensor){.data = model->activation_block + placed.offset,
                    .type = placed.type,
                    .rows = rows,
                    .columns = placed.columns};
}

/* The junction that ends in this norm. */
static Junction junction(const Model *model, int rows, int layer, Weight norm) {
    bool inner = norm == WEIGHT_FEED_FORWARD_NORM;
    return (Junction){
        .partial = activation(model, ACTIVATION_PARTIAL, rows),
        .before = activation(model, inner ? ACTIVATION_RESIDUAL : ACTIVATION_INNER_RESIDUAL, rows),
        .after = activation(model, inner ? ACTIVATION_INNER_RESIDUAL : ACTIVATION_RESIDUAL, rows),
        .normed = activation(model, ACTIVATION_NORMED, rows),
        .norm = {.weight = vector(model, layer, norm), .epsilon = model->architecture->epsilon},
        .mode = layer == 0 && norm == WEIGHT_ATTENTION_NORM ? RESIDUAL_START : RESIDUAL_ADD,
    };
}

static Attention attention_of(const Model *model, int layer) {
    return (Attention){
        .heads = model->limits.heads,
        .kv_heads = model->limits.kv_heads,
        .head_size = model->limits.head_size,
        .window = model->architecture->windows[layer],
        .rotary = model->limits.head_size,
        .amplitude = 1,
        .frequencies = vector(model, 0, WEIGHT_FREQUENCIES),
        .normalizes = model->architecture->normalizes_heads,
        .query_norm = vector(model, layer, WEIGHT_QUERY_NORM),
        .key_norm = vector(model, layer, WEIGHT_KEY_NORM),
        .epsilon = model->architecture->epsilon,
        .cache = model->cache_block + layer * model->layer_cache_bytes,
    };
}

void model_run_layers(Model *model, int rows, StepKind kind) {
    Device *device = model->device;
    const DeviceOps *ops = device->ops;
    Tensor qkv = activation(model, ACTIVATION_QKV, rows);           /* [rows][queries, keys, values] */
    Tensor attended = activation(model, ACTIVATION_ATTENDED, rows); /* [rows][heads][head_size] */
    Tensor gated = activation(model, ACTIVATION_GATED, rows);       /* [rows][feed_forward] */
    Tensor partial = activation(model, ACTIVATION_PARTIAL, rows);   /* [rows][hidden] */

    ops->gather(device, partial, weight(model, 0, WEIGHT_EMBEDDING),
                model->shares[AXIS_VOCABULARY].own.first);
    for (int layer = 0; layer < model->architecture->layers; layer++) {
        Attention attention = attention_of(model, layer);
        /* The ranks' outputs are summed, so only one of them adds the bias. */
        const float *output_bias = model->rank == 0 ? vector(model, layer, WEIGHT_OUTPUT_BIAS) : NULL;

        Junction into = junction(model, rows, layer, WEIGHT_ATTENTION_NORM);
        ops->enter_attention(device, qkv, &into, weight(model, layer, WEIGHT_QKV),
                             vector(model, layer, WEIGHT_QKV_BIAS), &attention);
        ops->attend(device, attended, qkv, &attention, kind);
        ops->matmul(device, partial, attended, weight(model, layer, WEIGHT_OUTPUT), output_bias);

        into = junction(model, rows, layer, WEIGHT_FEED_FORWARD_NORM);
        ops->enter_feed_forward(device, gated, &into, weight(model, layer, WEIGHT_GATE_UP));
        ops->matmul(device, partial, gated, weight(model, layer, WEIGHT_DOWN), NULL);
    }
    Junction last = junction(model, rows, 0, WEIGHT_FINAL_NORM);
    ops->reduce_norm(device, &last);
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
