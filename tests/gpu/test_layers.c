/* The CUDA backend against its CPU twin, for attention, recurrent layers and experts. An argument runs only
 * the tests that match it. */
#include <math.h>
#include <stdlib.h>

#include "operands.h"

static const DeviceLimits usual = {
    .tokens = 512,
    .sequences = 16,
    .samples = 16,
    .context = 4096,
    .hidden = 4224,
    .heads = 4,
    .kv_heads = 2,
    .head_size = 64,
    .vocabulary_rows = 64,
};

/* ---- Attention */

static const float wanted; /* make_attentions() puts real sinks in its place */

static const struct {
    DataType type;
    Attention attention;
} attentions[] = {
    {TYPE_BF16,
     {.heads = 12,
      .kv_heads = 2,
      .head_size = 256,
      .rotary = 64,
      .amplitude = 1,
      .gated = true,
      .normalizes = true}},
    {TYPE_F16, {.heads = 2, .kv_heads = 1, .head_size = 256, .rotary = 256, .amplitude = 1, .window = 37}},
    {TYPE_F16, {.heads = 18, .kv_heads = 1, .head_size = 32, .rotary = 8, .amplitude = 1.2f, .gated = true}},
    {TYPE_BF16,
     {.heads = 4, .kv_heads = 2, .head_size = 128, .rotary = 128, .amplitude = 1.14f, .normalizes = true}},
    {TYPE_BF16, {.heads = 2, .kv_heads = 2, .head_size = 64, .rotary = 18, .amplitude = 1, .gated = true}},
    {TYPE_BF16,
     {.heads = 8, .kv_heads = 2, .head_size = 128, .rotary = 128, .amplitude = 1, .normalizes = true}},
    {TYPE_F16, {.heads = 9, .kv_heads = 3, .head_size = 64, .rotary = 64, .amplitude = 1}},
    {TYPE_BF16,
     {.heads = 20, .kv_heads = 1, .head_size = 32, .rotary = 32, .amplitude = 1, .normalizes = true}},
    {TYPE_F16, {.heads = 2, .kv_heads = 2, .head_size = 96, .rotary = 96, .amplitude = 1, .window = 37}},
    {TYPE_BF16,
     {.heads = 7,
      .kv_heads = 1,
      .head_size = 64,
      .rotary = 64,
      .amplitude = 1,
      .window = 300,
      .normalizes = true}},
    {TYPE_F16, {.heads = 4, .kv_heads = 1, .head_size = 128, .rotary = 128, .amplitude = 1, .window = 1}},
    {TYPE_BF16,
     {.heads = 8, .kv_heads = 2, .head_size = 128, .rotary = 128, .amplitude = 1, .has_fp8_cache = true}},
    {TYPE_F16,
     {.heads = 2,
      .kv_heads = 1,
      .head_size = 256,
      .rotary = 64,
      .amplitude = 1,
      .window = 300,
      .has_fp8_cache = true}},
    {TYPE_BF16,
     {.heads = 8,
      .kv_heads = 1,
      .head_size = 64,
      .rotary = 64,
      .amplitude = 1,
      .window = 128,
      .sinks = &wanted,
      .has_fp8_cache = true}},
    {TYPE_BF16,
     {.heads = 2,
      .kv_heads = 1,
      .head_size = 512,
      .rotary = 512,
      .amplitude = 1,
      .normalizes = true,
      .score_scale = 0.03f,
      .normalizes_values = true,
      .values_are_keys = true}},
    {TYPE_F16,
     {.heads = 2, .kv_heads = 1, .head_size = 512, .rotary = 512, .amplitude = 1, .has_fp8_cache = true}},
    {TYPE_BF16,
     {.heads = 2,
      .kv_heads = 1,
      .head_size = 128,
      .rotary = 128,
      .amplitude = 1,
      .query_growth = 0.1f,
      .growth_period = 100}},
    {TYPE_BF16,
     {.heads = 2, .kv_heads = 1, .head_size = 256, .rotary = 256, .amplitude = 1, .has_fp8_cache = true}},
};

/* Single rows, then chunks: at the start of a sequence, deep inside one, and short ones. */
static const Extent extents[] = {{1, 1},     {1, 16},    {1, 17}, {1, 3000}, {1, 200},
                                 {150, 150}, {70, 1111}, {1, 40}, {2, 2},    {7, 700}};
enum {
    DECODE_COUNT = 5
};

/* Returns the result. */
static Pair attend(Twins *twins, const Attentions *made, StepKind kind, Pair *qkv) {
    int rows = twins->step->token_count;
    Pair out = pair_random(twins, ROLE_ACTIVATION, rows + SPARE_ROWS, made->query_columns, NAN);
    *qkv = pair_random(twins, ROLE_ACTIVATION, rows + SPARE_ROWS, made->qkv_columns, NAN);
    pair_refill(twins, *qkv, rows, 3);
    qkv->on[SIDE_CPU].rows = out.on[SIDE_CPU].rows = rows;
    twins_begin_step(twins);
    ON_BOTH(twins, attend, out.on[side], qkv->on[side], &made->on[side], kind);
    twins_finish_step(twins);
    return out;
}

static void attention_agrees(void **state) {
    size_t a = (size_t)*state;
    Attention attention = attentions[a].attention;
    Twins *twins = twins_open(attentions[a].type, limits_for(usual, attention));

    Pair qkv;
    Attentions made = make_attentions(twins, attention, extents, COUNT_OF(extents), DECODE_COUNT, 0);
    attend(twins, &made, STEP_MIXED, &qkv);
    expect_stored_alike(twins, &made, qkv, 1.01f, "RoPE", a);

    /* Where nothing turns, both sides attend with the same queries and keys. Stale slots hold NaNs. */
    attention.normalizes = attention.normalizes_values = false;
    attention.query_growth = 0;
    for (StepKind kind = STEP_DECODE; kind <= STEP_MIXED; kind++) {
        made = make_attentions(twins, attention, extents,
                               kind == STEP_MIXED ? COUNT_OF(extents) : DECODE_COUNT, DECODE_COUNT, NAN);
        EACH_SIDE (side)
            made.on[side].rotary = 0;
        Pair out = attend(twins, &made, kind, &qkv);
        expect_twins_agree(twins, out, twins->step->token_count, made.query_columns, 3, "attention %zu, %s",
                           a, kind == STEP_MIXED ? "mixed" : "decode");
    }
    twins_close(twins);
}

/* ---- Experts. The GPU runs each layer as a graph, for steps of different sizes. */

static const struct {
    DataType type;
    Format format;
    int count, chosen, hidden, width;
    bool renormalizes, has_shared;
    int first, elsewhere;
} mixtures[] = {
    {TYPE_BF16, {TYPE_F32, 0}, 40, 8, 136, 24, true, true, 0, 0},
    {TYPE_F16, {TYPE_F32, 0}, 3, 2, 1064, 72, false, false, 0, 0},
    {TYPE_BF16, {TYPE_FP8, 32}, 5, 2, 160, 96, false, true, 0, 0},
    {TYPE_F16, {TYPE_INT4, 32}, 256, 3, 64, 32, true, false, 0, 0},
    {TYPE_BF16, {TYPE_NVFP4, 0}, 5, 2, 160, 96, true, false, 0, 0},
    {TYPE_BF16, {TYPE_MXFP4, 0}, 6, 2, 192, 160, true, false, 0, 0},
    {TYPE_BF16, {TYPE_F32, 0}, 16, 3, 136, 72, true, true, 4, 12},
    {TYPE_F16, {TYPE_INT4, 32}, 8, 2, 64, 64, false, false, 7, 7}, /* most rows find nothing here */
};

/* Some are equal, so that the rule for ties shows. */
static void refill_scores(Twins *twins, Pair scores, int rows) {
    Tensor shape = scores.on[SIDE_GPU];
    size_t count = (size_t)shape.rows * shape.columns;
    AUTO_FREE float *values = allocate(count, sizeof(float));
    for (size_t i = 0; i < count; i++)
        values[i] = i < (size_t)rows * shape.columns ? roundf(random_value() * 8) / 4 : NAN;
    EACH_SIDE (side)
        device_upload(twins->devices[side], scores.on[side].data, values, count * sizeof(float));
}

static Tensor first_rows(Tensor tensor, int rows) {
    return rows_of(tensor, 0, rows);
}

static void check_mixture(Twins *twins, const Experts *experts, int graph_rows, size_t m) {
    Device *cpu = twins->devices[SIDE_CPU], *gpu = twins->devices[SIDE_GPU];
    int hidden = mixtures[m].hidden;
    Pair in = pair_random(twins, ROLE_ACTIVATION, graph_rows, hidden, NAN);
    Pair out = pair_random(twins, ROLE_ACTIVATION, graph_rows, hidden, NAN);
    Pair scores = pair_random(twins, ROLE_F32, graph_rows, (int)round_up(experts->count + 1, 8), NAN);
    gpu->ops->capture_begin(gpu);
    gpu->ops->moe(gpu, out.on[SIDE_GPU], in.on[SIDE_GPU], scores.on[SIDE_GPU], &experts[SIDE_GPU]);
    int graph = gpu->ops->capture_end(gpu);

    const int counts[] = {graph_rows, graph_rows / 3 + 1};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        int rows = counts[i];
        write_step(twins->step, &(Extent){rows, rows}, 1, 0);
        pair_refill(twins, in, rows, 2);
        pair_refill(twins, out, experts->has_shared ? rows : 0, 1);
        refill_scores(twins, scores, rows);
        twins_begin_step(twins);
        cpu->ops->moe(cpu, first_rows(out.on[SIDE_CPU], rows), first_rows(in.on[SIDE_CPU], rows),
                      first_rows(scores.on[SIDE_CPU], rows), &experts[SIDE_CPU]);
        gpu->ops->replay(gpu, graph);
        twins_finish_step(twins);
        expect_twins_agree(twins, out, rows, hidden, 6, "experts %zu, %d rows of %d", m, rows, graph_rows);
    }
}

static void experts_agree(void **state) {
    size_t m = (size_t)*state;
    DeviceLimits limits = usual;
    int count = limits.experts = mixtures[m].count, held = count - mixtures[m].elsewhere;
    limits.chosen_experts = mixtures[m].chosen;
    limits.expert_width = mixtures[m].width;
    limits.hidden = mixtures[m].hidden;
    Twins *twins = twins_open(mixtures[m].type, limits);
    Pair gate_up = make_weights(twins, mixtures[m].format, held * 2 * limits.expert_width, limits.hidden);
    Pair down = make_weights(twins, mixtures[m].format, held * limits.hidden, limits.expert_width);
    Experts experts[SIDE_COUNT];
    EACH_SIDE (side)
        experts[side] = (Experts){count,
                                  limits.chosen_experts,
                                  mixtures[m].renormalizes,
                                  mixtures[m].has_shared,
                                  gate_up.on[side],
                                  .down = down.on[side],
                                  .first = mixtures[m].first,
                                  .elsewhere = mixtures[m].elsewhere};
    static const int graph_rows[] = {1, 8, 9, 24, 170, 300};
    for (size_t i = 0; i < COUNT_OF(graph_rows); i++)
        check_mixture(twins, experts, graph_rows[i], m);
    twins_close(twins);
}

/* ---- Recurrent layers. The backends order a state differently, so it is judged by the steps that follow. */

static const struct {
    DataType type;
    Recurrence sizes;
} recurrences[] = {
    {TYPE_BF16, {.key_heads = 2, .value_heads = 6, .key_size = 128, .value_size = 128, .taps = 4}},
    {TYPE_F16, {.key_heads = 1, .value_heads = 2, .key_size = 16, .value_size = 40, .taps = 4}},
    {TYPE_BF16, {.key_heads = 3, .value_heads = 3, .key_size = 72, .value_size = 16, .taps = 2}},
};

enum {
    STATES = 7, /* no step names the last */
    RECURRENT_ROWS = 96,
    TURN_SEQUENCES = 4
};

/* Starts, short chunks, snapshots that are taken and used, and single rows. */
static const struct {
    int decode_count;
    struct {
        int rows, before, after;
    } sequences[TURN_SEQUENCES];
} turns[] = {
    {1, {{1, NO_STATE, 3}, {73, NO_STATE, 0}, {2, NO_STATE, 1}, {16, NO_STATE, 2}}},
    {2, {{1, 0, 4}, {1, 3, 3}, {2, 1, 1}, {9, 2, 5}}},
    {0, {{3, 0, 0}, {1, 5, 5}, {20, 1, 1}}},
    {4, {{1, 4, 4}, {1, 1, 1}, {1, 3, 3}, {1, 5, 5}}},
    {2, {{1, 2, 2}, {1, 0, 0}}},
};

static void write_turn(Step *step, size_t turn) {
    Extent lengths[TURN_SEQUENCES];
    int count = 0;
    for (; count < TURN_SEQUENCES && turns[turn].sequences[count].rows > 0; count++)
        lengths[count] = (Extent){turns[turn].sequences[count].rows, 64};
    write_step(step, lengths, count, turns[turn].decode_count);
    for (int i = 0; i < count; i++) {
        step->sequences[i].state_before = turns[turn].sequences[i].before;
        step->sequences[i].state_after = turns[turn].sequences[i].after;
    }
}

/* Decay is slow, so that the early tokens still count in the last step. */
static Pair make_recurrences(Twins *twins, Recurrence layers[SIDE_COUNT]) {
    static const float logs[] = {-4, -2, -5, -3, 1, -6}, biases[] = {0.5f, -1, 22, 0, -3, 1};
    Recurrence layer = twins->limits.recurrence;
    Pair convolution = pair_random(twins, ROLE_F32, recurrence_channels(&layer), layer.taps, 1);
    Pair decay_logs = pair_from(twins, ROLE_F32, 1, layer.value_heads, logs);
    Pair decay_biases = pair_from(twins, ROLE_F32, 1, layer.value_heads, biases);
    Pair norm = pair_random(twins, ROLE_F32, 1, layer.value_size, 2);
    Pair states = pair_random(twins, ROLE_F32, STATES, (int)recurrence_state_floats(&layer), 100);
    EACH_SIDE (side) {
        layer.convolution = convolution.on[side].data;
        layer.decay_logs = decay_logs.on[side].data;
        layer.decay_biases = decay_biases.on[side].data;
        layer.norm = (Norm){norm.on[side].data, 1e-4f};
        layer.states = states.on[side].data;
        layer.state_stride = recurrence_state_floats(&layer) * sizeof(float);
        layers[side] = layer;
    }
    return states;
}

static void recurrence_agrees_from_step_to_step(void **state) {
    size_t r = (size_t)*state;
    DeviceLimits limits = usual;
    limits.recurrence = recurrences[r].sizes;
    Twins *twins = twins_open(recurrences[r].type, limits);
    Device *cpu = twins->devices[SIDE_CPU], *gpu = twins->devices[SIDE_GPU];
    Recurrence layers[SIDE_COUNT];
    Pair states = make_recurrences(twins, layers);
    int values = layers->value_heads * layers->value_size;
    Pair in = pair_random(twins, ROLE_ACTIVATION, RECURRENT_ROWS, recurrence_channels(layers) + values, NAN);
    Pair rates = pair_random(twins, ROLE_F32, RECURRENT_ROWS, 16, NAN);
    Pair out = pair_random(twins, ROLE_ACTIVATION, RECURRENT_ROWS, values, NAN);
    int graphs[2];
    for (StepKind kind = STEP_DECODE; kind <= STEP_MIXED; kind++) {
        int rows = kind == STEP_MIXED ? RECURRENT_ROWS : TURN_SEQUENCES;
        gpu->ops->capture_begin(gpu);
        gpu->ops->delta_net(gpu, first_rows(out.on[SIDE_GPU], rows), first_rows(in.on[SIDE_GPU], rows),
                            first_rows(rates.on[SIDE_GPU], rows), &layers[SIDE_GPU], kind);
        graphs[kind] = gpu->ops->capture_end(gpu);
    }

    for (size_t turn = 0; turn < COUNT_OF(turns); turn++) {
        write_turn(twins->step, turn);
        int rows = twins->step->token_count;
        StepKind kind = rows == turns[turn].decode_count ? STEP_DECODE : STEP_MIXED;
        pair_refill(twins, in, rows, 2);
        pair_refill(twins, rates, rows, 2);
        twins_begin_step(twins);
        cpu->ops->delta_net(cpu, first_rows(out.on[SIDE_CPU], rows), first_rows(in.on[SIDE_CPU], rows),
                            first_rows(rates.on[SIDE_CPU], rows), &layers[SIDE_CPU], kind);
        gpu->ops->replay(gpu, graphs[kind]);
        twins_finish_step(twins);
        expect_twins_agree(twins, out, rows, values, 6, "recurrence %zu, step %zu", r, turn);
    }
    EACH_SIDE (side) {
        states.on[side].data = layers[side].states + (STATES - 1) * recurrence_state_floats(layers);
        states.on[side].rows = 1;
    }
    expect_twins_agree(twins, states, 1, states.on[SIDE_GPU].columns, 0, "recurrence %zu, the unused state",
                       r);
    twins_close(twins);
}

static void shapes_beyond_the_kernels_are_refused_by_name(void **state) {
    Error error;
    const Backend *backend = backend_load(DEVICE_CUDA, &error);
    assert_succeeds(backend && backend->count(&error) > 0, error);
    DeviceOptions options = {.name = {DEVICE_CUDA}, .stored_type = TYPE_BF16, .limits = usual};
    options.limits.recurrence.key_size = 256;
    assert_null(backend->open(&options, &error));
    assert_contains(error.message,
                    "key size in recurrent layers is 256, and the GPU kernels take at most 128");
    options.limits = usual;
    options.limits.expert_width = 12;
    assert_null(backend->open(&options, &error));
    assert_contains(error.message, "width of an expert on one rank is 12");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        CASE(attention_agrees, 0),
        CASE(attention_agrees, 1),
        CASE(attention_agrees, 2),
        CASE(attention_agrees, 3),
        CASE(attention_agrees, 4),
        CASE(attention_agrees, 5),
        CASE(attention_agrees, 6),
        CASE(attention_agrees, 7),
        CASE(attention_agrees, 8),
        CASE(attention_agrees, 9),
        CASE(attention_agrees, 10),
        CASE(attention_agrees, 11),
        CASE(attention_agrees, 12),
        CASE(attention_agrees, 13),
        CASE(attention_agrees, 14),
        CASE(attention_agrees, 15),
        CASE(attention_agrees, 16),
        CASE(attention_agrees, 17),
        CASE(recurrence_agrees_from_step_to_step, 0),
        CASE(recurrence_agrees_from_step_to_step, 1),
        CASE(recurrence_agrees_from_step_to_step, 2),
        CASE(experts_agree, 0),
        CASE(experts_agree, 1),
        CASE(experts_agree, 2),
        CASE(experts_agree, 3),
        CASE(experts_agree, 4),
        CASE(experts_agree, 5),
        CASE(experts_agree, 6),
        CASE(experts_agree, 7),
        cmocka_unit_test(shapes_beyond_the_kernels_are_refused_by_name),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
