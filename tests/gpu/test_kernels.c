/* The CUDA backend against its CPU twin, for 16-bit products, norms, sampling and kept memory. */
#include <math.h>
#include <stdlib.h>

#include "operands.h"

static const DataType types[] = {TYPE_BF16, TYPE_F16};
static const DeviceLimits usual = {
    .tokens = 512,
    .sequences = 32,
    .samples = 32,
    .context = 4096,
    .hidden = 5128,
    .feed_forward = 12808,
    .heads = 8,
    .kv_heads = 2,
    .head_size = 64,
    .vocabulary_rows = 50048,
};

/* Rows on both sides of each kernel's limit; sizes that leave a block and a warp partly empty. */
static const struct {
    int rows, outputs, depth;
} products[] = {{1, 520, 2312},  {1, 24, 14344},  {1, 264, 576},    {2, 12808, 520}, {12, 12808, 72},
                {3, 8, 8},       {8, 264, 1024},  {9, 72, 1160},    {16, 256, 64},   {17, 136, 200},
                {200, 512, 576}, {40, 264, 2312}, {500, 4104, 1160}};

static void products_agree(void **state) {
    for (size_t t = 0; t < COUNT_OF(types); t++) {
        Twins *twins = twins_open(types[t], usual);
        for (size_t p = 0; p < COUNT_OF(products); p++) {
            int rows = products[p].rows, outputs = products[p].outputs, depth = products[p].depth;
            if (is_left_out(rows, outputs, depth))
                continue;
            Pair in = pair_random(twins, ROLE_ACTIVATION, rows, depth, 2);
            Pair weight = pair_random(twins, ROLE_WEIGHT, outputs, depth, 2 / sqrtf((float)depth));
            Pair both = pair_random(twins, ROLE_WEIGHT, 2 * outputs, depth, 2 / sqrtf((float)depth));
            Pair bias = pair_random(twins, ROLE_F32, 1, outputs, 1);
            Pair biased = pair_random(twins, ROLE_ACTIVATION, rows, outputs, NAN);
            Pair gated = pair_random(twins, ROLE_ACTIVATION, rows, outputs, NAN);
            Pair wide = pair_random(twins, ROLE_F32, rows, outputs, NAN);
            ON_BOTH(twins, matmul, biased.on[side], in.on[side], weight.on[side], bias.on[side].data);
            ON_BOTH(twins, matmul, wide.on[side], in.on[side], weight.on[side], bias.on[side].data);
            ON_BOTH(twins, matmul_glu, gated.on[side], in.on[side], both.on[side], (Glu){0});
            assert_twins_agree(twins, biased, rows, 2);
            assert_twins_agree(twins, wide, rows, 1);
            assert_twins_agree(twins, gated, rows, 3);
        }
        twins_close(twins);
    }
}

static void norms_agree_and_count_as_collectives(void **state) {
    static const int widths[] = {8, 576, 4096, 5128, 8200};
    for (size_t t = 0; t < COUNT_OF(types); t++) {
        for (size_t w = 0; w < COUNT_OF(widths); w++) {
            DeviceLimits limits = usual;
            limits.hidden = widths[w];
            Twins *twins = twins_open(types[t], limits);
            for (ResidualMode mode = RESIDUAL_START; mode <= RESIDUAL_ADD; mode++) {
                AddNorms add_norms = make_add_norms(twins, 5, widths[w], mode);
                ON_BOTH(twins, reduce_add_norm, &add_norms.on[side]);
                assert_twins_agree(twins, add_norms.normed, 5, 1.01f);
                assert_twins_agree(twins, add_norms.after, 5, 0);
            }
            assert_int_equal(twins->progress[SIDE_GPU]->entered, 2);
            assert_int_equal(twins->progress[SIDE_GPU]->left, 2);
            twins_close(twins);
        }
    }
}

/* The norm is rounded before the product, and the product before it is stored: a few roundings in all. */
static void fused_products_agree_with_their_parts(void **state) {
    static const struct {
        int rows, width, outputs;
    } shapes[] = {{1, 5128, 1536}, {1, 576, 960}, {3, 2056, 704},
                  {4, 4096, 576},  {2, 64, 576},  {2, 1024, 768}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        Twins *twins = twins_open(types[i % 2], usual);
        int rows = shapes[i].rows, width = shapes[i].width, outputs = shapes[i].outputs;
        Pair weight = pair_random(twins, ROLE_WEIGHT, outputs, width, 2 / sqrtf((float)width));
        Pair bias = pair_random(twins, ROLE_F32, 1, outputs, 1);
        Pair biased = pair_random(twins, ROLE_ACTIVATION, rows, outputs, NAN);
        Pair gated = pair_random(twins, ROLE_ACTIVATION, rows, outputs / 2, NAN);
        AddNorms first = make_add_norms(twins, rows, width, RESIDUAL_START);
        AddNorms second = make_add_norms(twins, rows, width, RESIDUAL_ADD);
        ON_BOTH(twins, norm_matmul, biased.on[side], &first.on[side], weight.on[side], bias.on[side].data);
        ON_BOTH(twins, norm_glu, gated.on[side], &second.on[side], weight.on[side], (Glu){0});
        assert_twins_agree(twins, first.after, rows, 0);
        assert_twins_agree(twins, second.after, rows, 0);
        assert_twins_agree(twins, biased, rows, 3);
        assert_twins_agree(twins, gated, rows, 4);
        ON_BOTH(twins, reduce_add_norm, &first.on[side]); /* which reports all three */
        assert_twins_agree(twins, first.normed, rows, 1.01f);
        assert_int_equal(twins->progress[SIDE_GPU]->left, 3);
        twins_close(twins);
    }
}

static const Sampling samplings[] = {
    {0, 0, 1, 0, 0},     {1, 1, 1, 0, 0},       {2, 0.7f, 0.9f, 0, 0},
    {3, 1, 1, 0, 40},    {4, 2, 0.5f, 0, 1000}, {5, 1.5f, 1, 0.1f, 0},
    {6, 1e-5f, 1, 0, 0}, {7, 1, 0, 0, 0},       {8, 1, 1, 0, 1 << 20},
};

enum {
    VOCABULARY = 50001,
    SAMPLES = 30,
    BROKEN_ROW = 28,
    GIVEN_ROW = 29
};

static Pair make_logits(Twins *twins) {
    int columns = twins->limits.vocabulary_rows;
    AUTO_FREE float *values = allocate((size_t)SAMPLES * columns, sizeof(float));
    for (int i = 0; i < SAMPLES * columns; i++)
        values[i] = i % columns < VOCABULARY ? (random_value() + random_value() + random_value()) * 4 : 99;
    values[40000] = values[123] = 15; /* a tie, in a greedy row */
    values[BROKEN_ROW * columns + 777] = INFINITY;
    return pair_from(twins, ROLE_F32, SAMPLES, columns, values);
}

/* Every other row has changes, and every fourth a mask too. */
static LogitEdits *make_edits(Step *step) {
    LogitEdits *edits = allocate(1, logit_edits_size(logit_edits_capacity(SAMPLES, VOCABULARY)));
    for (int i = 1; i < SAMPLES; i += 2) {
        LogitEditRow *row = &edits->rows[i];
        *row = (LogitEditRow){edits->word_count, 1500, NO_MASK};
        for (int n = 0; n < row->change_count; n++, edits->word_count += CHANGE_WORDS)
            memcpy(edits->words + edits->word_count, &(LogitChange){n * 31 + i, 1.3f, random_value() * 9},
                   sizeof(LogitChange));
        if (i % 4 == 1) {
            row->mask = edits->word_count;
            for (size_t n = 0; n < mask_words(VOCABULARY); n++)
                edits->words[edits->word_count++] = n % 5 ? 0 : (uint32_t)n * 2654435761u;
        }
        step->edited_count += step->samples[i].edited = true;
    }
    return edits;
}

static void assert_scored_alike(ScoredToken expected, ScoredToken actual) {
    assert_int_equal(actual.id, expected.id);
    assert_true(expected.id == NO_TOKEN || fabsf(actual.logprob - expected.logprob) < 1e-4f);
}

static void check_draws(int graph_rows) {
    DeviceLimits limits = usual;
    limits.samples = graph_rows;
    Twins *twins = twins_open(TYPE_BF16, limits);
    Step *step = twins->step;
    Pair logits = make_logits(twins);
    step->sample_count = SAMPLES;
    for (int i = 0; i < SAMPLES; i++)
        step->samples[i] =
            (StepSample){samplings[i % COUNT_OF(samplings)], .slot = SAMPLES - 1 - i, .position = i,
                         .given = i == GIVEN_ROW ? 31 : NO_TOKEN, .top_count = i % 3 ? 0 : i % 21 + 2};
    AUTO_FREE LogitEdits *edits = make_edits(step);
    twins_begin_step(twins);
    ON_BOTH(twins, edit_logits, edits);
    logits.on[SIDE_GPU].rows = graph_rows;
    ON_BOTH(twins, sample, logits.on[side], VOCABULARY);
    twins_finish_step(twins);
    for (int i = 0; i < SAMPLES; i++) {
        const Sampled *expected = &twins->results[SIDE_CPU][i], *actual = &twins->results[SIDE_GPU][i];
        assert_scored_alike(expected->token, actual->token);
        assert_int_equal(actual->top_count, expected->top_count);
        for (int top = 0; top < expected->top_count; top++)
            assert_scored_alike(expected->top[top], actual->top[top]);
    }
    assert_int_equal(twins->results[SIDE_GPU][0].token.id, 123);
    assert_int_equal(twins->results[SIDE_GPU][BROKEN_ROW].token.id, NO_TOKEN);

    /* This rank has only some ids; the rows of the others are zero. */
    Pair table = pair_random(twins, ROLE_WEIGHT, 30000, 64, 1);
    Pair rows = pair_random(twins, ROLE_ACTIVATION, SAMPLES, 64, NAN);
    Pair selected = pair_random(twins, ROLE_ACTIVATION, SAMPLES, 64, NAN);
    step->token_count = SAMPLES;
    for (int i = 0; i < SAMPLES; i++) {
        step->tokens[i] = (StepToken){.id = i % 4 ? NO_TOKEN : i * 1500, .slot = i};
        step->samples[i].row = i * 7 % SAMPLES;
    }
    twins_begin_step(twins);
    ON_BOTH(twins, embed, rows.on[side], table.on[side], 10000, 1);
    ON_BOTH(twins, select, selected.on[side], rows.on[side]);
    twins_finish_step(twins);
    assert_twins_agree(twins, rows, SAMPLES, 0);
    assert_twins_agree(twins, selected, SAMPLES, 0);
    twins_close(twins);
}

static void draws_agree_and_feed_the_next_step(void **state) {
    check_draws(SAMPLES);
    check_draws(256); /* so many that each row has a single block */
}

static void kept_memory_outlives_its_mapping_and_shows_any_change(void **state) {
    enum {
        BYTES = 3 << 20
    };
    Twins *twins = twins_open(TYPE_BF16, usual);
    Device *device = twins->devices[SIDE_GPU];
    uint64_t checksums[3];
    for (int changed = 0; changed < 2; changed++) {
        AUTO_CLOSE int descriptor = -1;
        char *memory = device->ops->keep_new(device, KEPT_WEIGHTS, BYTES, &descriptor), text[5];
        assert_non_null(memory);
        device_upload(device, memory + BYTES - sizeof text, changed ? "kepT" : "kept", sizeof text);
        assert_true(device->ops->keep_seal(device, &checksums[changed]));
        device->ops->keep_release(device, KEPT_WEIGHTS);

        assert_non_null(memory = device->ops->keep_adopt(device, KEPT_WEIGHTS, BYTES, descriptor));
        assert_true(device->ops->keep_seal(device, &checksums[2]));
        assert_int_equal(checksums[2], checksums[changed]);
        assert_true(device->ops->download(device, text, memory + BYTES - sizeof text, sizeof text));
        assert_string_equal(text, changed ? "kepT" : "kept");
        device->ops->keep_release(device, KEPT_WEIGHTS);
    }
    assert_int_not_equal(checksums[0], checksums[1]);
    twins_close(twins);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_agree),
        cmocka_unit_test(norms_agree_and_count_as_collectives),
        cmocka_unit_test(fused_products_agree_with_their_parts),
        cmocka_unit_test(draws_agree_and_feed_the_next_step),
        cmocka_unit_test(kept_memory_outlives_its_mapping_and_shows_any_change),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
