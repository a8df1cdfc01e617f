/* The forward pass, for every family and every backend. */
#include "model/forward.h"

#include <math.h>

const float *vector(const Model *model, int layer, Weight which) {
    Tensor tensor = model_weight(model, layer, which);
    return tensor.rows > 0 ? tensor.data : NULL;
}

Tensor activation(const Model *model, Activation which, int rows) {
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

static bool is_drafters(const Model *model, int layer) {
    return layer >= own_layer_count(model->architecture);
}

static float epsilon_of(const Model *model, int layer) {
    return is_drafters(model, layer) ? model->architecture->drafter.epsilon : model->architecture->epsilon;
}

Norm norm_of(const Model *model, int layer, Weight which) {
    return (Norm){vector(model, layer, which), epsilon_of(model, layer)};
}

/* The ranks' outputs are summed, so only one of them adds a bias. */
static const float *summed_bias(const Model *model, int layer, Weight which) {
    return model->rank == 0 ? vector(model, layer, which) : NULL;
}

/* The residual sum that ends in this norm. It begins with what is left of the half before. */
AddNorm add_norm_of(const Model *model, int rows, int layer, Weight norm) {
    bool inner = norm == WEIGHT_FEED_FORWARD_NORM;
    /* The model's layers are one stack, and a drafter's another. */
    int own = own_layer_count(model->architecture);
    int first = layer < own ? 0 : own, last = (layer < own ? own : model->architecture->layer_count) - 1;
    int ended = norm == WEIGHT_FINAL_NORM ? last : layer - 1;
    AddNorm sum = {
        .partial = activation(model, ACTIVATION_PARTIAL, rows),
        .before = activation(model, inner ? ACTIVATION_RESIDUAL : ACTIVATION_INNER_RESIDUAL, rows),
        .after = activation(model, inner ? ACTIVATION_INNER_RESIDUAL : ACTIVATION_RESIDUAL, rows),
        .normed = activation(model, ACTIVATION_NORMED, rows),
        .norm = norm_of(model, layer, norm),
        .mode = inner || ended >= first ? RESIDUAL_ADD : RESIDUAL_START,
    };
    if (inner) {
        sum.post_norm = norm_of(model, layer, WEIGHT_ATTENTION_POST_NORM);
    } else if (ended >= first) {
        sum.branch_norm = norm_of(model, ended, WEIGHT_EXPERTS_BRANCH_NORM);
        sum.beside = activation(model, ACTIVATION_BRANCH, rows);
        sum.post_norm = norm_of(model, ended, WEIGHT_FEED_FORWARD_POST_NORM);
        sum.scale = vector(model, ended, WEIGHT_LAYER_SCALE);
    }
    return sum;
}

/* ---- Products */

static void project_fused(Device *device, Tensor out, Tensor matrix, const Projection *projection) {
    if (projection->glu)
        device->ops->norm_glu(device, out, projection->add_norm, matrix, *projection->glu);
    else
        device->ops->norm_matmul(device, out, projection->add_norm, matrix, projection->bias);
}

/* A matrix in activation order has had its columns sorted, so its input is sorted too, and nothing can be
 * fused with it. */
Tensor project(const Model *model, int layer, Projection projection) {
    Device *device = model->device;
    const Placement *placed = &model->weights[layer][projection.weight];
    Tensor matrix = model_weight(model, layer, projection.weight);
    if (projection.rows.count > 0)
        matrix = rows_of(matrix, projection.rows.first, projection.rows.count);
    Tensor in = projection.add_norm ? projection.add_norm->normed : projection.in;
    Tensor out = activation_of_width(model, projection.out, in.rows, matrix.rows / (projection.glu ? 2 : 1));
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
    if (projection.glu)
        device->ops->matmul_glu(device, out, in, matrix, *projection.glu);
    else
        device->ops->matmul(device, out, in, matrix, projection.bias);
    return out;
}

/* Each half of a layer ends in this rank's term of its result. */
void project_to_partial(const Model *model, int layer, Tensor in, Weight which, const float *bias) {
    project(model, layer, (Projection){.in = in, .weight = which, .bias = bias, .out = ACTIVATION_PARTIAL});
}

/* ---- The first half of a layer */

static Attention attention_of(const Model *model, int layer) {
    const Architecture *architecture = model->architecture;
    AttentionSpec spec = attention_of_rank(architecture->layers[layer].attention, model->rank_count);
    return (Attention){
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
        .epsilon = epsilon_of(model, layer),
        .sees_block = spec.sees_block,
        .only_reads = spec.only_reads,
        .group = model->cache_map.places[layer].group,
        .cache = cache_of(model, layer),
        .has_fp8_cache = model->limits.has_fp8_cache,
        .page_stride = model->cache_map.places[layer].stride,
        .score_scale = spec.score_scale,
        .normalizes_values = spec.normalizes_values,
        .values_are_keys = spec.values_are_keys,
        .sinks = vector(model, layer, WEIGHT_SINKS),
        .query_growth = architecture->ropes[spec.rope].query_growth,
        .growth_period = architecture->ropes[spec.rope].growth_period,
        .axis_pairs = {architecture->ropes[spec.rope].axis_pairs[0],
                       architecture->ropes[spec.rope].axis_pairs[1]},
    };
}

static Tensor run_heads(const Model *model, int layer, Projection from, const Attention *attention,
                        StepKind kind) {
    from.weight = WEIGHT_QKV;
    from.bias = vector(model, layer, WEIGHT_QKV_BIAS);
    if (from.bias)
        from.bias += from.rows.first;
    from.out = ACTIVATION_QKV;
    Tensor qkv = project(model, layer, from); /* [rows][queries, keys, values, gates] */
    Tensor attended =
        activation_of_width(model, ACTIVATION_ATTENDED, qkv.rows, attention->heads * attention->head_size);
    model->device->ops->attend(model->device, attended, qkv, attention, kind);
    return attended;
}

/* By the whole product, since a part of it would be summed in another order. */
static void store_heads(const Model *model, int layer, Projection from) {
    Attention attention = attention_of(model, layer);
    attention.only_stores = true;
    run_heads(model, layer, from, &attention, STEP_MIXED);
}

void store_drafter_heads(const Model *model, int layer, Projection from) {
    Attention attention = attention_of(model, layer);
    from.rows =
        (IndexRange){attention.heads * attention.head_size, 2 * attention.kv_heads * attention.head_size};
    attention.heads = 0;
    attention.gated = false;
    attention.only_stores = true;
    run_heads(model, layer, from, &attention, STEP_MIXED);
}

static void run_attention(const Model *model, int layer, int rows, StepKind kind) {
    const Attention attention = attention_of(model, layer);
    AddNorm into = add_norm_of(model, rows, layer, WEIGHT_ATTENTION_NORM);
    Tensor attended =
        run_heads(model, layer, drafter_open_half(model, layer, HALF_MIXER, &into), &attention, kind);
    project_to_partial(model, layer, attended, WEIGHT_OUTPUT, summed_bias(model, layer, WEIGHT_OUTPUT_BIAS));
    drafter_close_half(model, layer, HALF_MIXER, rows);
}

static Recurrence recurrence_of(const Model *model, int layer) {
    Recurrence recurrence =
        recurrence_of_rank(model->architecture->layers[layer].recurrence, model->rank_count);
    Tensor records = activation(model, ACTIVATION_RECORDS, 0);
    size_t ordinal = model->limits.drafts > 0 ? recurrent_layers_before(model->architecture, layer) : 0;
    recurrence.records = (float *)records.data + ordinal * records.columns;
    recurrence.convolution = vector(model, layer, WEIGHT_CONVOLUTION);
    recurrence.decay_logs = vector(model, layer, WEIGHT_DECAY_LOGS);
    recurrence.decay_biases = vector(model, layer, WEIGHT_DECAY_BIASES);
    recurrence.norm = norm_of(model, layer, WEIGHT_VALUE_NORM);
    recurrence.states = cache_of(model, layer);
    recurrence.state_stride = model->cache_map.places[layer].stride;
    return recurrence;
}

static void run_delta_net(const Model *model, int layer, int rows, StepKind kind) {
    const Recurrence recurrence = recurrence_of(model, layer);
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
    from.glu = &model->architecture->layers[layer].glu;
    from.out = ACTIVATION_GATED;
    project_to_partial(model, layer, project(model, layer, from), WEIGHT_DOWN, NULL);
}

/* `from` says only what its input is. Gives [rows][experts, the shared one, padding]. */
static Tensor run_router(const Model *model, int layer, Projection from) {
    from.weight = WEIGHT_ROUTER;
    from.bias = vector(model, layer, WEIGHT_ROUTER_BIAS);
    from.out = ACTIVATION_SCORES;
    return project(model, layer, from);
}

static void run_experts(const Model *model, int layer, Tensor in, Tensor scores) {
    const ExpertSpec *spec = &model->architecture->layers[layer].experts;
    const ExpertShare own = model_experts(model, layer);
    const Experts experts = {
        .count = spec->count,
        .chosen = spec->chosen,
        .renormalizes = spec->renormalizes,
        .has_shared = spec->has_shared,
        .gate_up = model_weight(model, layer, WEIGHT_EXPERTS_GATE_UP),
        .down = model_weight(model, layer, WEIGHT_EXPERTS_DOWN),
        .glu = model->architecture->layers[layer].glu,
        .gate_up_bias = vector(model, layer, WEIGHT_EXPERTS_GATE_UP_BIAS),
        .down_bias = own.slice == 0 ? vector(model, layer, WEIGHT_EXPERTS_DOWN_BIAS) : NULL,
        .scales = vector(model, layer, WEIGHT_EXPERT_SCALES),
        .first = own.held.first,
        .elsewhere = spec->count - own.held.count,
    };
    model->device->ops->moe(model->device, activation(model, ACTIVATION_PARTIAL, in.rows), in, scores,
                            &experts);
}

static void run_moe(const Model *model, int layer, const AddNorm *into) {
    Tensor scores = run_router(model, layer, (Projection){.add_norm = into});
    if (model->architecture->layers[layer].experts.has_shared)
        run_mlp(model, layer, (Projection){.in = into->normed});
    run_experts(model, layer, into->normed, scores);
}

/* The MLP, the router and the experts each read the residual through a norm of their own. The two results
 * have norms too, so the ranks sum them apart: the MLP's here, and the experts' in the next residual sum. */
static void run_mlp_and_moe(const Model *model, int layer, const AddNorm *into) {
    Device *device = model->device;
    const AddNorm branch = {
        .partial = into->partial,
        .after = into->before, /* which is free by now */
        .normed = activation(model, ACTIVATION_BRANCH, into->normed.rows),
        .norm = norm_of(model, layer, WEIGHT_MLP_BRANCH_NORM),
        .mode = RESIDUAL_START,
    };
    run_mlp(model, layer, (Projection){.add_norm = into});
    device->ops->reduce_add_norm(device, &branch);

    device->ops->normalize(device, into->normed, into->after, norm_of(model, layer, WEIGHT_ROUTER_NORM),
                           1 / sqrtf((float)model->architecture->hidden));
    Tensor scores = run_router(model, layer, (Projection){.in = into->normed});
    device->ops->normalize(device, into->normed, into->after, norm_of(model, layer, WEIGHT_EXPERTS_NORM), 1);
    run_experts(model, layer, into->normed, scores);
}

/* ---- The pass */

void run_layer(const Model *model, int layer, int rows, StepKind kind) {
    const LayerSpec *spec = &model->architecture->layers[layer];
    switch (spec->mixer) {
    case MIXER_ATTENTION:
        run_attention(model, layer, rows, kind);
        break;
    case MIXER_DELTA_NET:
        run_delta_net(model, layer, rows, kind);
        break;
    }
    drafter_tap(model, layer - 1, rows);
    AddNorm into = add_norm_of(model, rows, layer, WEIGHT_FEED_FORWARD_NORM);
    if (spec->experts.beside_mlp)
        run_mlp_and_moe(model, layer, &into);
    else if (spec->experts.count > 0)
        run_moe(model, layer, &into);
    else
        run_mlp(model, layer, drafter_open_half(model, layer, HALF_FEED_FORWARD, &into));
    drafter_close_half(model, layer, HALF_FEED_FORWARD, rows);
}

/* Rounded to the weights' type, as it was in training: 73.5 where the root is 73.32. */
static float embedding_scale(const Architecture *architecture) {
    float scale = architecture->scales_embedding ? sqrtf((float)architecture->hidden) : 1, rounded;
    convert_elements(&rounded, architecture->stored_type, &scale, TYPE_F32, 1);
    convert_elements(&scale, TYPE_F32, &rounded, architecture->stored_type, 1);
    return scale;
}

void run_embedding(const Model *model, int rows) {
    Device *device = model->device;
    device->ops->embed(
        device, activation(model, ACTIVATION_PARTIAL, rows), model_weight(model, 0, WEIGHT_EMBEDDING),
        model_share(model, 0, AXIS_VOCABULARY).own.first, embedding_scale(model->architecture));
}

static void run_first_layers(const Model *model, int count, int rows, StepKind kind) {
    run_embedding(model, rows);
    if (model->uses_features)
        model->device->ops->tower->place_features(model->device, activation(model, ACTIVATION_PARTIAL, rows),
                                                  model->features);
    for (int layer = 0; layer < count; layer++)
        run_layer(model, layer, rows, kind);
}

/* A wrong sum in any layer stays in that rank's residual. */
static void hash_residual(const Model *model, int rows) {
    if (model->rank_count > 1)
        model->device->ops->hash_rows(model->device, activation(model, ACTIVATION_RESIDUAL, rows));
}

void model_run_layers(Model *model, int rows, StepKind kind) {
    run_first_layers(model, own_layer_count(model->architecture), rows, kind);
    AddNorm last = add_norm_of(model, rows, 0, WEIGHT_FINAL_NORM);
    model->device->ops->reduce_add_norm(model->device, &last);
    hash_residual(model, rows);
}

void model_fill_cache(Model *model, int rows) {
    int last = own_layer_count(model->architecture) - 1;
    run_first_layers(model, last, rows, STEP_MIXED);
    AddNorm into = add_norm_of(model, rows, last, WEIGHT_ATTENTION_NORM);
    if (model->architecture->layers[last].mixer == MIXER_ATTENTION)
        store_heads(model, last, (Projection){.add_norm = &into});
    else
        run_delta_net(model, last, rows, STEP_MIXED);
    hash_residual(model, rows);
}

Tensor run_logits(const Model *model, Tensor head, int samples) {
    Device *device = model->device;
    const DeviceOps *ops = device->ops;
    Tensor selected = activation(model, ACTIVATION_SELECTED, samples); /* [samples][hidden] */
    Tensor logits = activation(model, ACTIVATION_LOGITS, samples);     /* [samples][vocabulary_rows] */

    ops->select(device, selected, activation(model, ACTIVATION_NORMED, model->limits.tokens));
    ops->matmul(device, logits, selected, head, NULL);
    if (model->architecture->logit_cap > 0)
        ops->soft_cap(device, logits, model->architecture->logit_cap);
    return logits;
}

void model_run_head(Model *model, int samples) {
    run_logits(model, model_weight(model, 0, WEIGHT_HEAD), samples);
}

void model_run_sampler(Model *model, int samples) {
    model->device->ops->sample(model->device, activation(model, ACTIVATION_LOGITS, samples),
                               model->architecture->vocabulary);
}

void model_settle_rounds(Model *model) {
    Device *device = model->device;
    device->ops->accept_drafts(device);
    for (int layer = 0; layer < model->architecture->layer_count; layer++) {
        if (model->architecture->layers[layer].mixer != MIXER_DELTA_NET)
            continue;
        const Recurrence recurrence = recurrence_of(model, layer);
        device->ops->delta_commit(device, &recurrence);
    }
}
