/* Each operation gives a row the same bits, whatever rows come with it and so whichever kernel runs. An
 * argument runs only the tests that match it. */
#include <math.h>
#include <stdlib.h>

#include "operands.h"

static const DataType types[] = {TYPE_BF16, TYPE_F16};
static const Format formats[] = {
    {TYPE_F32, 0}, {TYPE_FP8, 128}, {TYPE_INT4, 32}, {TYPE_NVFP4, 0}, {TYPE_MXFP4, 0}};
static const DeviceLimits usual = {
    .tokens = 2400,
    .sequences = 256,
    .samples = 256,
    .context = 9600,
    .hidden = 4224,
    .heads = 4,
    .kv_heads = 2,
    .head_size = 64,
    .vocabulary_rows = 50048,
};

/* On both sides of each kernel's limit. */
static const int row_counts[] = {1, 2, 3, 8, 9, 16, 17, 33, 64, 96, 130, 256};

static Tensor on_gpu(Pair pair, int first, int count) {
    return rows_of(pair.on[SIDE_GPU], first, count);
}

static Tensor blank_like(Device *gpu, Tensor like) {
    like.data = gpu->ops->allocate(gpu, elements_size(like.type, (size_t)like.rows * like.columns));
    return like;
}

static void *download(Device *gpu, Tensor tensor) {
    size_t bytes = elements_size(tensor.type, (size_t)tensor.rows * tensor.columns);
    void *host = allocate(bytes, 1);
    assert_succeeds(gpu->ops->download(gpu, host, tensor.data, bytes), gpu->error);
    return host;
}

static void copy_rows(Device *gpu, Tensor to, Tensor from) {
    AUTO_FREE void *host = download(gpu, from);
    device_upload(gpu, to.data, host, elements_size(from.type, (size_t)from.rows * from.columns));
}

/* A failure shows only when the twins are closed, so that one run tells of every case. */
static void expect_equal(Twins *twins, Tensor expected, Tensor actual, const char *what, int rows) {
    AUTO_FREE float *first = pair_download(twins, (Pair){.on[SIDE_GPU] = expected}, SIDE_GPU);
    AUTO_FREE float *second = pair_download(twins, (Pair){.on[SIDE_GPU] = actual}, SIDE_GPU);
    size_t count = (size_t)actual.rows * actual.columns, unequal = 0, zeroes = 0;
    for (size_t i = 0; i < count; i++) {
        unequal += first[i] != second[i];
        zeroes += first[i] == 0;
    }
    if (unequal == 0 && zeroes < count / 2)
        return;
    twins->disagreements++;
    printf("WRONG %s, %d rows: of %zu elements, %zu differ and %zu are zero\n", what, rows, count, unequal,
           zeroes);
}

static void run_step(Twins *twins) {
    Device *gpu = twins->devices[SIDE_GPU];
    gpu->ops->end_step(gpu);
    for (unsigned attempts = 0; gpu->ops->poll_step(gpu, twins->results[SIDE_GPU]) == STEP_RUNNING;)
        back_off(&attempts);
}

/* ---- Products, with the norm before them */

static void check_products(Twins *twins, Format format, int outputs, int width, int all) {
    Device *gpu = twins->devices[SIDE_GPU];
    Tensor weight = make_weights(twins, format, outputs, width).on[SIDE_GPU];
    const float *bias = pair_random(twins, ROLE_F32, 1, outputs, 1).on[SIDE_GPU].data;
    const AddNorm whole = make_add_norms(twins, all, width, RESIDUAL_ADD).on[SIDE_GPU];
    Tensor sums = blank_like(gpu, tensor_of(NULL, TYPE_F32, all, outputs)); /* in f32, every bit shows */
    Tensor gated = pair_random(twins, ROLE_ACTIVATION, all, outputs / 2, NAN).on[SIDE_GPU];
    gpu->ops->norm_matmul(gpu, sums, &whole, weight, bias);
    gpu->ops->norm_glu(gpu, gated, &whole, weight, (Glu){0});

    for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
        int rows = row_counts[i], first = all - rows - (int)i;
        AddNorm some = whole;
        some.partial = rows_of(whole.partial, first, rows);
        some.before = rows_of(whole.before, first, rows);
        some.after = rows_of(whole.after, 0, rows);
        some.normed = rows_of(whole.normed, 0, rows);
        Tensor own_sums = blank_like(gpu, rows_of(sums, 0, rows)),
               own_gated = blank_like(gpu, rows_of(gated, 0, rows));
        gpu->ops->norm_matmul(gpu, own_sums, &some, weight, bias);
        gpu->ops->norm_glu(gpu, own_gated, &some, weight, (Glu){0});
        expect_equal(twins, rows_of(sums, first, rows), own_sums, "sums", rows);
        expect_equal(twins, rows_of(gated, first, rows), own_gated, "GLU", rows);
    }
}

/* With eight chains, four, and one. */
static void products_are_the_same_for_any_number_of_rows(void **state) {
    Twins *twins = twins_open(types[(size_t)*state % 2], usual);
    check_products(twins, formats[(size_t)*state / 2], 272, 4224, 300);
    check_products(twins, formats[(size_t)*state / 2], 4096, 2176, 1100);
    check_products(twins, formats[(size_t)*state / 2], 8720, 384, 520);
    twins_close(twins);
}

static void products_of_fp8_activations_are_the_same_for_any_number_of_rows(void **state) {
    DeviceLimits limits = usual;
    limits.fp8_activations = SWITCH_ON;
    skip_without_fp8_units();
    Twins *twins = twins_open(types[(size_t)*state], limits);
    check_products(twins, (Format){TYPE_FP8, 128}, 272, 4224, 300);
    check_products(twins, (Format){TYPE_FP8, 0}, 1024, 1568, 1100);
    check_products(twins, (Format){TYPE_FP8, 128}, 8720, 384, 520);
    twins_close(twins);
}

/* A little more than one job for each of 132 multiprocessors, so that most jobs are passed on. */
static void products_by_stream_k_are_the_same(void **state) {
    DeviceLimits limits = usual;
    bool takes_fp8 = (size_t)*state > 0;
    limits.fp8_activations = takes_fp8 ? SWITCH_ON : SWITCH_OFF;
    if (takes_fp8)
        skip_without_fp8_units();
    Twins *twins = twins_open(TYPE_BF16, limits);
    check_products(twins, formats[takes_fp8], 17536, 1696 - 32 * takes_fp8, 300);
    twins_close(twins);
}

/* ---- Experts */

static Tensor run_experts(Twins *twins, const Experts *experts, Tensor in, Tensor scores) {
    Device *gpu = twins->devices[SIDE_GPU];
    Tensor out = blank_like(gpu, in);
    write_step(twins->step, &(Extent){in.rows, in.rows}, 1, 0);
    gpu->ops->begin_step(gpu, twins->step);
    gpu->ops->moe(gpu, out, in, scores, experts);
    run_step(twins);
    return out;
}

static void experts_are_the_same_for_any_number_of_rows(void **state) {
    enum {
        ROWS = 600,
        COUNT = 32
    };
    DeviceLimits limits = usual;
    limits.experts = COUNT;
    limits.chosen_experts = 4;
    limits.expert_width = 128;
    limits.hidden = 1152;
    Twins *twins = twins_open(types[(size_t)*state % 2], limits);
    Format format = formats[(size_t)*state];
    const Experts experts = {
        .count = COUNT,
        .chosen = limits.chosen_experts,
        .gate_up = make_weights(twins, format, COUNT * 2 * limits.expert_width, limits.hidden).on[SIDE_GPU],
        .down = make_weights(twins, format, COUNT * limits.hidden, limits.expert_width).on[SIDE_GPU],
    };
    Pair in = pair_random(twins, ROLE_ACTIVATION, ROWS, limits.hidden, 2),
         scores = pair_random(twins, ROLE_F32, ROWS, COUNT, 2);
    Tensor whole = run_experts(twins, &experts, in.on[SIDE_GPU], scores.on[SIDE_GPU]);
    for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
        int rows = row_counts[i], first = 7 * (int)i;
        Tensor some = run_experts(twins, &experts, on_gpu(in, first, rows), on_gpu(scores, first, rows));
        expect_equal(twins, rows_of(whole, first, rows), some, "experts", rows);
    }
    twins_close(twins);
}

/* ---- Attention and recurrence: a sequence's last rows, at once and in chunks */

enum {
    TAIL = 480
};

/* Single rows run as decode steps. They fall on both sides of the ends of pages, blocks and segments. */
static const int chunks[] = {1, 2, 5, 16, 1, 131, 1, 1, 1, 1, 1, 1, 1, 1, 1, 40, 3, 270, 1, 1};

static StepKind kind_for(int rows) {
    return rows == 1 ? STEP_DECODE : STEP_MIXED;
}

/* Makes the step's one sequence that of `rows` rows from position `first` on. `whole` is a step of its tail.
 */
static void cut_step(Step *step, const Step *whole, int first, int rows) {
    step->token_count = step->sequences[0].row_count = rows;
    step->sequences[0].length = first + rows;
    step->decode_count = rows == 1;
    memcpy(step->tokens, whole->tokens + first - whole->tokens[0].position, rows * sizeof(StepToken));
}

static const struct {
    DataType type;
    int length;
    Attention attention;
} attentions[] = {
    {TYPE_BF16, TAIL, {.heads = 8, .kv_heads = 2, .head_size = 128, .rotary = 128}},
    {TYPE_BF16, 8512, {.heads = 8, .kv_heads = 1, .head_size = 128, .rotary = 128, .normalizes = true}},
    {TYPE_F16, 1344, {.heads = 4, .kv_heads = 1, .head_size = 128, .rotary = 128, .window = 300}},
    {TYPE_BF16,
     2368,
     {.heads = 6, .kv_heads = 1, .head_size = 256, .rotary = 64, .gated = true, .normalizes = true}},
    {TYPE_F16, 1344, {.heads = 18, .kv_heads = 1, .head_size = 64, .rotary = 64}},
    {TYPE_BF16, 576, {.heads = 3, .kv_heads = 3, .head_size = 96, .rotary = 24, .window = 150}},
    {TYPE_BF16, 4400, {.heads = 4, .kv_heads = 1, .head_size = 128, .rotary = 128, .has_fp8_cache = true}},
    {TYPE_F16,
     3000,
     {.heads = 2, .kv_heads = 1, .head_size = 256, .rotary = 64, .window = 2500, .has_fp8_cache = true}},
    {TYPE_BF16,
     700,
     {.heads = 2,
      .kv_heads = 1,
      .head_size = 512,
      .rotary = 512,
      .normalizes_values = true,
      .values_are_keys = true}},
    {TYPE_BF16, 2368, {.heads = 2, .kv_heads = 1, .head_size = 512, .rotary = 512, .has_fp8_cache = true}},
};

static void attention_is_the_same_in_any_chunks(void **state) {
    size_t a = (size_t)*state;
    Attention attention = attentions[a].attention;
    attention.amplitude = 1.1f;
    Twins *twins = twins_open(attentions[a].type, limits_for(usual, attention));
    Device *gpu = twins->devices[SIDE_GPU];
    Attentions made = make_attentions(twins, attention, &(Extent){TAIL, attentions[a].length}, 1, 0, NAN);
    AUTO_FREE Step *whole = memcpy(allocate(1, sizeof *whole), twins->step, sizeof *whole);
    Pair original = pair_random(twins, ROLE_ACTIVATION, TAIL, made.qkv_columns, 3);
    Tensor qkv = blank_like(gpu, original.on[SIDE_GPU]);
    Tensor expected = pair_random(twins, ROLE_ACTIVATION, TAIL, made.query_columns, NAN).on[SIDE_GPU],
           out = blank_like(gpu, expected);

    /* The chunks go first, so that they find other keys and values in the places of their own. */
    copy_rows(gpu, qkv, original.on[SIDE_GPU]);
    for (int i = 0, done = 0; done < TAIL; done += chunks[i++]) {
        cut_step(twins->step, whole, attentions[a].length - TAIL + done, chunks[i]);
        gpu->ops->begin_step(gpu, twins->step);
        gpu->ops->attend(gpu, rows_of(out, done, chunks[i]), rows_of(qkv, done, chunks[i]),
                         &made.on[SIDE_GPU], kind_for(chunks[i]));
        run_step(twins);
    }
    copy_rows(gpu, qkv, original.on[SIDE_GPU]);
    cut_step(twins->step, whole, attentions[a].length - TAIL, TAIL);
    gpu->ops->begin_step(gpu, twins->step);
    gpu->ops->attend(gpu, expected, qkv, &made.on[SIDE_GPU], STEP_MIXED);
    run_step(twins);
    for (int i = 0, done = 0; done < TAIL; done += chunks[i++])
        expect_equal(twins, rows_of(expected, done, chunks[i]), rows_of(out, done, chunks[i]), "attention",
                     chunks[i]);
    twins_close(twins);
}

static void recurrence_is_the_same_in_any_chunks(void **state) {
    DeviceLimits limits = usual;
    Recurrence layer = limits.recurrence =
        (Recurrence){.key_heads = 2, .value_heads = 6, .key_size = 128, .value_size = 128, .taps = 4};
    Twins *twins = twins_open(TYPE_BF16, limits);
    Device *gpu = twins->devices[SIDE_GPU];
    int values = layer.value_heads * layer.value_size;
    layer.convolution = layer.decay_biases = layer.norm.weight =
        pair_random(twins, ROLE_F32, recurrence_channels(&layer), layer.taps, 1).on[SIDE_GPU].data;
    layer.decay_logs = pair_from(twins, ROLE_F32, 1, 6, (float[]){-4, -2, -5, -3, 1, -6}).on[SIDE_GPU].data;
    layer.states = gpu->ops->allocate(gpu, recurrence_state_floats(&layer) * sizeof(float));
    Pair in = pair_random(twins, ROLE_ACTIVATION, TAIL, recurrence_channels(&layer) + values, 2);
    Pair rates = pair_random(twins, ROLE_F32, TAIL, 16, 2);
    Tensor expected = blank_like(gpu, tensor_of(NULL, TYPE_BF16, TAIL, values)),
           out = blank_like(gpu, expected);

    write_step(twins->step, &(Extent){TAIL, TAIL}, 1, 0);
    AUTO_FREE Step *whole = memcpy(allocate(1, sizeof *whole), twins->step, sizeof *whole);
    gpu->ops->begin_step(gpu, twins->step);
    gpu->ops->delta_net(gpu, expected, in.on[SIDE_GPU], rates.on[SIDE_GPU], &layer, STEP_MIXED);
    run_step(twins);
    for (int i = 0, done = 0; done < TAIL; done += chunks[i++]) {
        cut_step(twins->step, whole, done, chunks[i]);
        twins->step->sequences[0].state_before = done > 0 ? 0 : NO_STATE;
        gpu->ops->begin_step(gpu, twins->step);
        gpu->ops->delta_net(gpu, rows_of(out, done, chunks[i]), on_gpu(in, done, chunks[i]),
                            on_gpu(rates, done, chunks[i]), &layer, kind_for(chunks[i]));
        run_step(twins);
    }
    expect_equal(twins, expected, out, "recurrence", TAIL);
    twins_close(twins);
}

/* ---- Sampling: the fewer rows, the more blocks share each */

static void draws_are_the_same_for_any_number_of_rows(void **state) {
    Twins *twins = twins_open(TYPE_BF16, usual);
    Device *gpu = twins->devices[SIDE_GPU];
    Pair logits = pair_random(twins, ROLE_F32, usual.samples, usual.vocabulary_rows, 9);
    Sampled alone;
    twins->step->sample_count = 1;
    twins->step->samples[0] =
        (StepSample){{7, 0.8f, 0.9f, 0, 0}, .given = NO_TOKEN, .top_count = MAX_TOP_LOGPROBS};
    for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
        gpu->ops->begin_step(gpu, twins->step);
        gpu->ops->sample(gpu, on_gpu(logits, 0, row_counts[i]), usual.vocabulary_rows - 5);
        run_step(twins);
        if (i == 0)
            alone = twins->results[SIDE_GPU][0];
        assert_int_equal(alone.top_count, MAX_TOP_LOGPROBS);
        assert_memory_equal(&twins->results[SIDE_GPU][0], &alone, sizeof alone);
    }
    twins_close(twins);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        CASE(products_are_the_same_for_any_number_of_rows, 0),
        CASE(products_are_the_same_for_any_number_of_rows, 1),
        CASE(products_are_the_same_for_any_number_of_rows, 2),
        CASE(products_are_the_same_for_any_number_of_rows, 3),
        CASE(products_are_the_same_for_any_number_of_rows, 4),
        CASE(products_are_the_same_for_any_number_of_rows, 5),
        CASE(products_are_the_same_for_any_number_of_rows, 6),
        CASE(products_are_the_same_for_any_number_of_rows, 8),
        CASE(products_of_fp8_activations_are_the_same_for_any_number_of_rows, 0),
        CASE(products_of_fp8_activations_are_the_same_for_any_number_of_rows, 1),
        CASE(products_by_stream_k_are_the_same, 0),
        CASE(products_by_stream_k_are_the_same, 1),
        CASE(experts_are_the_same_for_any_number_of_rows, 0),
        CASE(experts_are_the_same_for_any_number_of_rows, 1),
        CASE(experts_are_the_same_for_any_number_of_rows, 2),
        CASE(experts_are_the_same_for_any_number_of_rows, 3),
        CASE(experts_are_the_same_for_any_number_of_rows, 4),
        CASE(attention_is_the_same_in_any_chunks, 0),
        CASE(attention_is_the_same_in_any_chunks, 1),
        CASE(attention_is_the_same_in_any_chunks, 2),
        CASE(attention_is_the_same_in_any_chunks, 3),
        CASE(attention_is_the_same_in_any_chunks, 4),
        CASE(attention_is_the_same_in_any_chunks, 5),
        CASE(attention_is_the_same_in_any_chunks, 6),
        CASE(attention_is_the_same_in_any_chunks, 7),
        CASE(attention_is_the_same_in_any_chunks, 8),
        CASE(attention_is_the_same_in_any_chunks, 9),
        cmocka_unit_test(recurrence_is_the_same_in_any_chunks),
        cmocka_unit_test(draws_are_the_same_for_any_number_of_rows),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
