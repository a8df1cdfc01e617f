/* The passes of a drafter with weights. Its layers follow the model's, have their keys and values in the same
 * cache, and use the model's embedding and head. At the end of each step it first reads the step's rows, so
 * that its cache covers what the model's does. Then a pass of its own proposes the next round's drafts.
 *
 * MTP     Position t joins the embedding of token t + 1 and the model's last hidden row at t, and gives token
 *         t + 2. A further draft takes the head's own hidden row instead. So a shared prefix's last entry may
 *         stem from another request's next token. That can only cost a draft.
 * DFlash  Position t joins the residuals after some of the model's layers, and each of the drafter's layers
 *         makes its key and value straight from that. One pass over the last token and a block of masks then
 *         gives all drafts.
 *
 * Gemma 4's assistant is narrower than its model, has a head of its own, and stores nothing: its layers read
 * the model's keys and values. It joins the last token's embedding and the hidden row that drew it. A further
 * draft joins the draft before and the assistant's own result, at the same position. */
#include <string.h>

#include "model/forward.h"

/* A drafter's own weights are kept with those of its first layer. */
static int first_layer(const Model *model) {
    return own_layer_count(model->architecture);
}

/* ---- Joined rows. Each rank has some of their columns, so their product is a term of the next sum. */

static void join(const Model *model, int part, Tensor in, Norm norm) {
    Share share = model_share(model, first_layer(model), AXIS_JOINED);
    model->device->ops->join(model->device, activation(model, ACTIVATION_JOINED, in.rows), in,
                             part * model->architecture->hidden - share.own.first, norm);
}

static void project_joined(const Model *model, int rows) {
    project_to_partial(model, first_layer(model), activation(model, ACTIVATION_JOINED, rows), WEIGHT_JOIN,
                       NULL);
}

/* Sums the ranks' terms into a norm, with no residual. */
static Tensor sum_and_normalize(const Model *model, int rows, Weight norm) {
    AddNorm sum = add_norm_of(model, rows, first_layer(model), WEIGHT_ATTENTION_NORM);
    sum.norm = norm_of(model, first_layer(model), norm);
    model->device->ops->reduce_add_norm(model->device, &sum);
    return sum.normed;
}

void drafter_tap(const Model *model, int layer, int rows) {
    const DrafterSpec *spec = &model->architecture->drafter;
    for (int part = 0; spec->kind == DRAFTER_DFLASH && part < spec->joined; part++)
        if (spec->taps[part] == layer)
            join(model, part, activation(model, ACTIVATION_RESIDUAL, rows), (Norm){0});
}

static Tensor run_own_layers(const Model *model, int rows, StepKind kind, Activation result) {
    for (int layer = first_layer(model); layer < model->architecture->layer_count; layer++)
        run_layer(model, layer, rows, kind);
    AddNorm last = add_norm_of(model, rows, first_layer(model), WEIGHT_FINAL_NORM);
    last.normed = activation(model, result, rows);
    model->device->ops->reduce_add_norm(model->device, &last);
    return last.normed;
}

/* ---- The passes */

static void join_for_mtp(const Model *model, Tensor hidden) {
    join(model, 1, hidden, norm_of(model, first_layer(model), WEIGHT_HIDDEN_NORM));
    run_embedding(model, hidden.rows);
    join(model, 0, sum_and_normalize(model, hidden.rows, WEIGHT_EMBEDDING_NORM), (Norm){0});
    project_joined(model, hidden.rows);
}

/* The same model, whose rows between layers are as wide as the assistant's. */
static Model narrowed(const Model *model) {
    static const Activation rows[] = {ACTIVATION_RESIDUAL, ACTIVATION_INNER_RESIDUAL, ACTIVATION_NORMED,
                                      ACTIVATION_PARTIAL, ACTIVATION_SELECTED};
    Model narrow = *model;
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        narrow.activations[rows[i]].columns = model->architecture->drafter.hidden;
    return narrow;
}

/* Each row has one sample. A turn finds its hidden row in ACTIVATION_NORMED, and leaves the next there. */
static void run_assistant(const Model *model, int rows) {
    Device *device = model->device;
    Tensor hidden = activation(model, ACTIVATION_SELECTED, rows);
    device->ops->select(device, hidden, activation(model, ACTIVATION_NORMED, model->limits.tokens));
    join(model, 1, hidden, (Norm){0});

    AddNorm embedded = add_norm_of(model, rows, 0, WEIGHT_ATTENTION_NORM); /* only its sum is wanted */
    run_embedding(model, rows);
    device->ops->reduce_add_norm(device, &embedded);
    join(model, 0, embedded.after, (Norm){0});

    const Model narrow = narrowed(model);
    project_joined(&narrow, rows);
    Tensor result = run_own_layers(&narrow, rows, STEP_DECODE, ACTIVATION_SELECTED);
    project(model, first_layer(model),
            (Projection){.in = result, .weight = WEIGHT_WIDEN, .out = ACTIVATION_NORMED});
}

static Tensor run_assistant_logits(const Model *model, int samples) {
    const Model narrow = narrowed(model);
    const Projection to_logits = {.in = activation(&narrow, ACTIVATION_SELECTED, samples),
                                  .weight = WEIGHT_HEAD,
                                  .out = ACTIVATION_LOGITS};
    return project(model, first_layer(model), to_logits);
}

static void store_context(const Model *model, int rows) {
    project_joined(model, rows);
    Tensor context = sum_and_normalize(model, rows, WEIGHT_HIDDEN_NORM);
    for (int layer = first_layer(model); layer < model->architecture->layer_count; layer++)
        store_drafter_heads(model, layer, (Projection){.in = context});
}

static void join_step_for_mtp(const Model *model, int rows) {
    model->device->ops->shift_tokens(model->device);
    join_for_mtp(model, activation(model, ACTIVATION_NORMED, rows));
}

/* The head has one layer. */
static void store_mtp_context(const Model *model, int rows) {
    AddNorm into = add_norm_of(model, rows, first_layer(model), WEIGHT_ATTENTION_NORM);
    join_step_for_mtp(model, rows);
    store_drafter_heads(model, first_layer(model), (Projection){.add_norm = &into});
}

void model_run_first_turn(Model *model, int rows) {
    join_step_for_mtp(model, rows);
    run_own_layers(model, rows, STEP_MIXED, ACTIVATION_NORMED);
}

bool model_has_context(const Model *model) {
    return model->architecture->drafter.kind != DRAFTER_NONE &&
           model->architecture->drafter.kind != DRAFTER_ASSISTANT;
}

void model_run_context(Model *model, int rows) {
    switch (model->architecture->drafter.kind) {
    case DRAFTER_MTP:
        store_mtp_context(model, rows);
        break;
    case DRAFTER_DFLASH:
        store_context(model, rows);
        break;
    case DRAFTER_ASSISTANT:
    case DRAFTER_NONE:
        break;
    }
}

void model_run_drafter(Model *model, int rows) {
    switch (model->architecture->drafter.kind) {
    case DRAFTER_MTP:
        join_for_mtp(model, activation(model, ACTIVATION_SELECTED, rows));
        run_own_layers(model, rows, STEP_DECODE, ACTIVATION_NORMED);
        break;
    case DRAFTER_DFLASH:
        run_embedding(model, rows);
        run_own_layers(model, rows, STEP_MIXED, ACTIVATION_NORMED);
        break;
    case DRAFTER_ASSISTANT:
        run_assistant(model, rows);
        break;
    case DRAFTER_NONE:
        break;
    }
}

void model_run_proposals(Model *model, int samples) {
    const DrafterSpec *spec = &model->architecture->drafter;
    bool has_head = model->weights[first_layer(model)][WEIGHT_HEAD].rows > 0;
    Tensor logits =
        spec->kind == DRAFTER_ASSISTANT
            ? run_assistant_logits(model, samples)
            : run_logits(model, model_weight(model, has_head ? first_layer(model) : 0, WEIGHT_HEAD), samples);
    Selector selector = {.rank = spec->selector_rank};
    if (selector.rank > 0) {
        const Projection to_context = {.in = activation(model, ACTIVATION_SELECTED, samples),
                                       .weight = WEIGHT_SELECTOR,
                                       .out = ACTIVATION_SELECTOR};
        selector.contexts = project(model, first_layer(model), to_context);
        selector.predecessors = vector(model, first_layer(model), WEIGHT_PREDECESSORS);
        selector.successors = vector(model, first_layer(model), WEIGHT_SUCCESSORS);
    }
    model->device->ops->propose(model->device, logits, model->architecture->vocabulary, &selector);
}

/* ---- DFlash2's convolutions around each half of a layer. They are linear, so each rank convolves its term.
 */

static void convolve(const Model *model, int layer, Half half, int side, Tensor values) {
    const DrafterSpec *spec = &model->architecture->drafter;
    Weight fixed = half == HALF_MIXER ? WEIGHT_MIXER_TAPS : WEIGHT_FEED_FORWARD_TAPS;
    const BlockConvolution convolution = {
        .block = spec->block,
        .taps = spec->convolution_taps,
        .group = spec->convolution_group,
        .fixed = vector(model, layer, fixed) + (size_t)side * spec->convolution_taps * values.columns,
        .varying = activation(model, ACTIVATION_TAPS, values.rows),
        .first_varying = side * spec->convolution_taps * (values.columns / spec->convolution_group),
    };
    model->device->ops->convolve_blocks(model->device, values, &convolution);
}

static bool convolves(const Model *model, int layer) {
    return layer >= first_layer(model) && model->architecture->drafter.convolution_taps > 0;
}

Projection drafter_open_half(const Model *model, int layer, Half half, const AddNorm *into) {
    if (!convolves(model, layer))
        return (Projection){.add_norm = into};
    Weight varying = half == HALF_MIXER ? WEIGHT_MIXER_TAP_PROJECTION : WEIGHT_FEED_FORWARD_TAP_PROJECTION;
    model->device->ops->reduce_add_norm(model->device, into);
    project(model, layer, (Projection){.in = into->normed, .weight = varying, .out = ACTIVATION_TAPS});
    convolve(model, layer, half, 0, into->normed);
    return (Projection){.in = into->normed};
}

void drafter_close_half(const Model *model, int layer, Half half, int rows) {
    if (convolves(model, layer))
        convolve(model, layer, half, 1, activation(model, ACTIVATION_PARTIAL, rows));
}

/* ---- A pass as a step. Its positions are bounds, as if every draft of the step stood. */

PassShape model_pass_shape(const Model *model, const Step *step) {
    const DrafterSpec *spec = &model->architecture->drafter;
    PassShape shape = {0};
    for (const StepRound *round = step->rounds; round < step->rounds + step->round_count; round++) {
        if (round->proposal_count == 0)
            continue;
        shape.rows += MAX(spec->block, 1);
        shape.samples += spec->block > 0 ? round->proposal_count : 1;
        shape.turns = MAX(shape.turns, spec->block > 0 ? 1 : round->proposal_count);
    }
    shape.begins_with_layers = spec->kind != DRAFTER_MTP;
    return shape;
}

static void plan_proposer(const Model *model, const Step *step, int index, Step *pass) {
    const DrafterSpec *spec = &model->architecture->drafter;
    const StepRound *round = &step->rounds[index];
    StepSequence sequence = step->sequences[round->sequence];
    StepToken token = step->tokens[sequence.first_row];
    StepSample sample = {.sampling = step->samples[round->first_sample].sampling,
                         .slot = model->limits.sequences,
                         .given = spec->candidates > 0 ? 0 : NO_TOKEN, /* a selector draws for itself */
                         .top_count = spec->candidates};
    pass->rounds[pass->round_count++] = (StepRound){.sequence = pass->sequence_count,
                                                    .first_sample = pass->sample_count,
                                                    .may_slip = true,
                                                    .proposal_count = round->proposal_count,
                                                    .result = step->sample_count + index};
    sequence.first_row = pass->token_count;
    sequence.row_count = MAX(spec->block, 1);
    if (pass->pass != PASS_STILL)
        sequence.length += spec->block > 0 ? spec->block : round->proposal_count;
    pass->sequences[pass->sequence_count++] = sequence;

    for (int row = 0; row < sequence.row_count; row++) {
        token.id = row == 0 ? NO_TOKEN : spec->mask_token;
        sample.row = pass->token_count;
        pass->tokens[pass->token_count++] = token;
        if (spec->block == 0 || (row > 0 && row <= round->proposal_count))
            pass->samples[pass->sample_count++] = sample;
    }
}

void model_plan_pass(const Model *model, const Step *step, Step *pass) {
    memset(pass, 0, offsetof(Step, sequences));
    static const StepPass passes[] = {
        [DRAFTER_MTP] = PASS_CHAIN, [DRAFTER_DFLASH] = PASS_BLOCK, [DRAFTER_ASSISTANT] = PASS_STILL};
    pass->pass = passes[model->architecture->drafter.kind];
    for (int i = 0; i < step->round_count; i++)
        if (step->rounds[i].proposal_count > 0)
            plan_proposer(model, step, i, pass);
    pass->decode_count = pass->pass == PASS_BLOCK ? 0 : pass->sequence_count;
    pass->page_count = step->page_count;
    memcpy(pass->pages, step->pages, step->page_count * sizeof *step->pages);
}
