/* The CUDA backend against its CPU twin, for products with quantised weights. An argument runs only the tests
 * that match it. */
#include <math.h>
#include <stdlib.h>

#include "operands.h"

static const DataType types[] = {TYPE_BF16, TYPE_F16};
static const DeviceLimits usual = {
    .tokens = 1032,
    .sequences = 16,
    .samples = 16,
    .context = 1024,
    .hidden = 8224,
    .feed_forward = 6408,
    .heads = 4,
    .kv_heads = 2,
    .head_size = 64,
    .vocabulary_rows = 64,
};

/* A case's number says both: the even ones are in bf16. */
static DataType activations_of(void **state) {
    return types[(size_t)*state % 2];
}

static DataType weights_of(void **state) {
    return TYPE_FP8 + (size_t)*state / 2;
}

#define ALL_TYPES(test)                                                                                      \
    CASE(test, 0), CASE(test, 1), CASE(test, 2), CASE(test, 3), CASE(test, 4), CASE(test, 5), CASE(test, 6), \
        CASE(test, 7), CASE(test, 8), CASE(test, 9)

/* Rows of the identity pick single weights out, and scales that are powers of two leave nothing to round. */
static void check_every_element(Twins *twins, DataType type) {
    enum {
        OUTPUTS = 32,
        DEPTH = 256,
        MOST_ROWS = 264
    };
    static const int counts[] = {1, 8, DEPTH, MOST_ROWS};
    static uint8_t elements[OUTPUTS * DEPTH];
    static float scales[OUTPUTS * DEPTH / GROUP_MULTIPLE], row_scales[OUTPUTS], identity[MOST_ROWS][DEPTH];
    for (int i = 0; i < OUTPUTS * DEPTH; i++) {
        elements[i] = (uint8_t)(i + i / DEPTH * 8);
        elements[i] -= type == TYPE_FP8 && (elements[i] & 0x7F) == 0x7F;
    }
    for (int i = 0; i < OUTPUTS; i++) {
        row_scales[i] = ldexpf(i % 2 ? 1 : -1, -i % 5);
        scales[i] = with_zero_point(row_scales[i], type == TYPE_INT4   ? i
                                                   : type == TYPE_INT8 ? i * 255 / (OUTPUTS - 1)
                                                                       : 0);
    }
    for (int i = 0; type_is_fp4(type) && i < OUTPUTS * DEPTH / fp4_block(type); i++)
        ((uint8_t *)scales)[i] =
            type == TYPE_NVFP4 ? i % 0x7F : 112 + i % 27; /* every e4m3; what f16 holds */
    for (int i = 0; i < MOST_ROWS; i++)
        identity[i][i % DEPTH] = 1;
    Pair weight = make_quantised(twins, (Format){type, 0}, OUTPUTS, DEPTH, elements, scales, row_scales);
    for (size_t i = 0; i < 2 * COUNT_OF(counts); i++) {
        int rows = counts[i / 2];
        Pair in = pair_from(twins, ROLE_ACTIVATION, rows, DEPTH, identity[0]);
        Pair out = pair_random(twins, i % 2 ? ROLE_F32 : ROLE_ACTIVATION, rows, OUTPUTS, NAN);
        ON_BOTH(twins, matmul, out.on[side], in.on[side], weight.on[side], NULL);
        expect_twins_agree(twins, out, rows, OUTPUTS, 0, "%s, every element, %d rows", type_name(type), rows);
    }
}

typedef struct Product {
    int rows, outputs, depth, group;
} Product;

static void check_products(Twins *twins, DataType type, const Product *products, size_t count) {
    for (size_t p = 0; p < count; p++) {
        int rows = products[p].rows, outputs = products[p].outputs, depth = products[p].depth;
        if (is_left_out(rows, outputs, depth))
            continue;
        Format format = {type, products[p].group};
        Pair in = pair_random(twins, ROLE_ACTIVATION, rows, depth, 2);
        Pair weight = make_weights(twins, format, outputs, depth);
        Pair both = make_weights(twins, format, 2 * outputs, depth);
        Pair bias = pair_random(twins, ROLE_F32, 1, outputs, 1);
        Pair biased = pair_random(twins, ROLE_ACTIVATION, rows, outputs, NAN);
        Pair gated = pair_random(twins, ROLE_ACTIVATION, rows, outputs, NAN);
        ON_BOTH(twins, matmul, biased.on[side], in.on[side], weight.on[side], bias.on[side].data);
        ON_BOTH(twins, matmul_glu, gated.on[side], in.on[side], both.on[side], (Glu){0});
        expect_twins_agree(twins, biased, rows, outputs, 3, "%s product %zu", type_name(type), p);
        expect_twins_agree(twins, gated, rows, outputs, 6, "%s gated product %zu", type_name(type), p);
    }
}

static void check_fused_products(Twins *twins, DataType type, int rows, int width, int outputs) {
    Pair weight = make_weights(twins, (Format){type, 32}, outputs, width);
    Pair bias = pair_random(twins, ROLE_F32, 1, outputs, 1);
    Pair biased = pair_random(twins, ROLE_ACTIVATION, rows, outputs, NAN);
    Pair gated = pair_random(twins, ROLE_ACTIVATION, rows, outputs / 2, NAN);
    AddNorms first = make_add_norms(twins, rows, width, RESIDUAL_START);
    AddNorms second = make_add_norms(twins, rows, width, RESIDUAL_ADD);
    uint64_t left = twins->progress[SIDE_GPU]->left;
    ON_BOTH(twins, norm_matmul, biased.on[side], &first.on[side], weight.on[side], bias.on[side].data);
    ON_BOTH(twins, norm_glu, gated.on[side], &second.on[side], weight.on[side], (Glu){0});
    expect_twins_agree(twins, biased, rows, outputs, 4, "%s after a norm, %d rows", type_name(type), rows);
    expect_twins_agree(twins, gated, rows, outputs / 2, 6, "%s GLU after a norm, %d rows", type_name(type),
                       rows);
    expect_twins_agree(twins, first.normed, rows, width, 1.01f, "its norm");
    expect_twins_agree(twins, first.after, rows, width, 0, "first residual");
    expect_twins_agree(twins, second.after, rows, width, 0, "second residual");
    ON_BOTH(twins, reduce_add_norm, &second.on[side]); /* which reports all three */
    expect_twins_agree(twins, second.normed, rows, width, 1.01f, "a norm by itself");
    assert_int_equal(twins->progress[SIDE_GPU]->left, left + 3);
}

static void check_reordering(Twins *twins, int rows, int in_columns, int out_columns) {
    AUTO_FREE int32_t *order = allocate(out_columns, sizeof *order);
    for (int i = 0; i < out_columns; i++)
        order[i] = i % 7 == 3 ? -1 : i * 37 % in_columns;
    Pair held = pair_random(twins, ROLE_F32, 1, out_columns, NAN);
    Pair in = pair_random(twins, ROLE_ACTIVATION, rows, in_columns, 2);
    Pair out = pair_random(twins, ROLE_ACTIVATION, rows, out_columns, NAN);
    EACH_SIDE (side)
        device_upload(twins->devices[side], held.on[side].data, order, out_columns * sizeof *order);
    ON_BOTH(twins, reorder, out.on[side], in.on[side], held.on[side].data);
    expect_twins_agree(twins, out, rows, out_columns, 0, "reordering %d columns into %d", in_columns,
                       out_columns);
}

/* So many tiles that Hopper's blocks form clusters and take several each. */
static void prompt_products_agree(void **state) {
    static const Product products[] = {{500, 6408, 192, 64}, {1030, 4104, 480, 96}};
    Twins *twins = twins_open(activations_of(state), usual);
    check_products(twins, weights_of(state), products, COUNT_OF(products));
    twins_close(twins);
}

static void quantised_products_agree(void **state) {
    /* Rows on both sides of each kernel's limit; sizes that leave tiles partly empty, that split columns, and
     * that give a block several tiles. */
    static const Product products[] = {{1, 72, 4224, 128},    {1, 24, 16480, 32},  {1, 24, 32, 0},
                                       {1, 16904, 96, 32},    {1, 136, 8320, 640}, {2, 4264, 64, 32},
                                       {3, 40, 1056, 96},     {8, 136, 640, 0},    {9, 136, 2208, 32},
                                       {17, 56, 96, 0},       {64, 72, 640, 128},  {150, 264, 576, 64},
                                       {250, 520, 3968, 128}, {257, 136, 192, 96}};
    Twins *twins = twins_open(activations_of(state), usual);
    DataType type = weights_of(state);
    check_products(twins, type, products, COUNT_OF(products));
    check_fused_products(twins, type, 1, 2080, 512);
    check_fused_products(twins, type, 1, 8192, 512);
    check_fused_products(twins, type, 1, 8224, 512);
    check_fused_products(twins, type, 2, 96, 512);
    twins_close(twins);
}

/* With 4 bits, more warps multiply than make the rows, and the last product has four chains for three. */
static void products_of_many_warps_agree(void **state) {
    static const Product products[] = {{1, 18000, 1152, 128}, {9, 18000, 96, 32}, {1, 5120, 2048, 128}};
    Twins *twins = twins_open(activations_of(state), usual);
    check_fused_products(twins, weights_of(state), 1, 96, 36000);
    check_fused_products(twins, weights_of(state), 2, 96, 36000);
    check_products(twins, weights_of(state), products, COUNT_OF(products));
    twins_close(twins);
}

/* That the norm inside a GEMV changes nothing is for test_bits.c: here it would round some inputs the other
 * way. */
static void products_of_fp8_activations_agree(void **state) {
    static const Product products[] = {{1, 72, 4224, 128}, {1, 16904, 96, 0},   {2, 136, 8192, 256},
                                       {2, 4264, 960, 0},  {3, 40, 1056, 0},    {8, 136, 640, 128},
                                       {9, 520, 2208, 0},  {16, 56, 96, 0},     {17, 56, 1664, 128},
                                       {64, 72, 640, 128}, {150, 264, 2112, 0}, {600, 1032, 256, 128}};
    DeviceLimits limits = usual;
    limits.fp8_activations = SWITCH_ON;
    skip_without_fp8_units();
    Twins *twins = twins_open(activations_of(state), limits);
    check_products(twins, TYPE_FP8, products, COUNT_OF(products));
    twins_close(twins);
}

static void every_element_is_exact(void **state) {
    Twins *twins = twins_open(activations_of(state), usual);
    check_every_element(twins, weights_of(state));
    twins_close(twins);
}

static void reordering_agrees(void **state) {
    Twins *twins = twins_open(activations_of(state), usual);
    check_reordering(twins, 5, 520, 608);
    check_reordering(twins, 3, 200, 32);
    twins_close(twins);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        ALL_TYPES(every_element_is_exact),
        ALL_TYPES(quantised_products_agree),
        CASE(products_of_many_warps_agree, 2),
        CASE(products_of_many_warps_agree, 7),
        CASE(products_of_many_warps_agree, 8),
        ALL_TYPES(prompt_products_agree),
        CASE(reordering_agrees, 0),
        CASE(reordering_agrees, 1),
        CASE(products_of_fp8_activations_agree, 0),
        CASE(products_of_fp8_activations_agree, 1),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
