/* The CPU backend's operations against their definitions in double precision, and its behaviour in a fault.
 */
#include "device/rig.h"

static void check_products(Rig *rig, DataType type, int rows, int outputs, int depth) {
    Tensor in = rig_tensor(rig, TYPE_F32, rows, depth), weight = rig_tensor(rig, type, 2 * outputs, depth);
    Tensor plain = rig_tensor(rig, TYPE_F32, rows, 2 * outputs),
           gated = rig_tensor(rig, TYPE_F32, rows, outputs);
    Tensor bias = rig_tensor(rig, TYPE_F32, 1, 2 * outputs);
    rig->ops->matmul(rig->device, plain, in, weight, bias.data);
    rig->ops->matmul_glu(rig->device, gated, in, weight, (Glu){0});
    for (int row = 0; row < rows; row++) {
        for (int i = 0; i < outputs; i++) {
            double gate = dot(in, row, weight, i), up = dot(in, row, weight, outputs + i);
            double expected = gate / (1 + exp(-gate)) * up;
            assert_near(element(plain, row, i), gate + element(bias, 0, i), 1e-5);
            assert_near(element(plain, row, outputs + i), up + element(bias, 0, outputs + i), 1e-5);
            assert_near(element(gated, row, i), expected, fabs(expected) * 1e-6);
        }
    }
}

static void products_are_right_for_every_type_and_ragged_shape(void **kernels) {
    Rig *rig = rig_open(*kernels, 3);
    for (DataType type = TYPE_F32; type <= TYPE_BF16; type++) {
        check_products(rig, type, 1, 37, 64);
        check_products(rig, type, 50, 33, 8);
        check_products(rig, type, 3, 5, 520);
        check_products(rig, type, 4, 6, 13);
    }
    rig_close(rig);
}

/* The identity's product with a matrix shows each of its weights. */
static void check_weights(Rig *rig, Tensor weight) {
    int depth = weight.columns;
    Tensor identity = rig_tensor(rig, TYPE_F32, depth, depth),
           out = rig_tensor(rig, TYPE_F32, depth, weight.rows);
    for (int i = 0; i < depth * depth; i++)
        ((float *)identity.data)[i] = (float)(i / depth == i % depth);
    rig->ops->matmul(rig->device, out, identity, weight, NULL);
    for (int output = 0; output < weight.rows; output++)
        for (int i = 0; i < depth; i++)
            assert_near(element(out, i, output), element(weight, output, i), 0);
}

static void quantised_weights_are_exact_for_any_size_of_group(void **kernels) {
    Rig *rig = rig_open(*kernels, 3);
    for (DataType type = TYPE_FP8; type <= TYPE_MXFP4; type++) {
        check_weights(rig, rig_quantised(rig, type, 37, 128, 32));
        check_weights(rig, rig_quantised(rig, type, 9, 576, 96));
        check_weights(rig, rig_quantised(rig, type, 3, 544, 544));
    }
    rig_close(rig);
}

static void fp8_has_its_published_values(void **kernels) {
    const uint8_t codes[] = {0x00, 0x01, 0x07, 0x08, 0x38, 0xB8, 0x78, 0x7E, 0xFE, 0x7F, 0xFF};
    const float values[] = {0, 0x1p-9f, 0x7p-9f, 0x1p-6f, 1, -1, 256, 448, -448, NAN, NAN};
    Rig *rig = rig_open(*kernels, 1);
    Tensor weight = rig_quantised(rig, TYPE_FP8, 1, 32, 32), out = rig_tensor(rig, TYPE_F32, 1, 1);
    weight.scales = (float[]){1};
    for (size_t i = 0; i < COUNT_OF(codes); i++) {
        *(uint8_t *)weight.data = codes[i];
        rig->ops->matmul(rig->device, out, tensor_of((float[32]){1}, TYPE_F32, 1, 32), weight, NULL);
        assert_true(isnan(values[i]) ? isnan(element(out, 0, 0)) : element(out, 0, 0) == values[i]);
    }
    rig_close(rig);
}

static void check_rows_alone(Rig *rig, Tensor weight) {
    int depth = weight.columns;
    Tensor in = rig_tensor(rig, TYPE_F32, 53, depth);
    Tensor batched = rig_tensor(rig, TYPE_F32, 53, 35), alone = rig_tensor(rig, TYPE_F32, 1, 35);
    float *values = in.data;
    for (int i = 0; i < 53 * depth; i++)
        values[i] /= 3; /* so that sums round */
    rig->ops->matmul_glu(rig->device, batched, in, weight, (Glu){0});
    for (size_t row = 0; row < 53; row++) {
        rig->ops->matmul_glu(rig->device, alone, tensor_of(values + row * depth, TYPE_F32, 1, depth), weight,
                             (Glu){0});
        assert_memory_equal(alone.data, (float *)batched.data + row * 35, 35 * sizeof(float));
    }
}

static void a_row_of_a_product_does_not_depend_on_its_batch(void **kernels) {
    Rig *rig = rig_open(*kernels, 3);
    check_rows_alone(rig, rig_tensor(rig, TYPE_BF16, 70, 72));
    check_rows_alone(rig, rig_quantised(rig, TYPE_FP8, 70, 640, 128));
    check_rows_alone(rig, rig_quantised(rig, TYPE_INT4, 70, 640, 32));
    check_rows_alone(rig, rig_quantised(rig, TYPE_NVFP4, 70, 608, 0));
    rig_close(rig);
}

enum {
    HEADS = 6,
    KV_HEADS = 2,
    LARGEST_HEAD = 72,
    LENGTH = 37,
    PAGES = 4,
};

/* What one head of one row should give, from queries and keys that have been turned. */
static void check_head(Tensor out, Tensor qkv, const Attention *attention, int row, int head) {
    int size = attention->head_size;
    int key = (HEADS + head / (HEADS / KV_HEADS)) * size, value = key + KV_HEADS * size;
    double sums[LARGEST_HEAD] = {0}, total = 0;
    for (int seen = attention->window ? MAX(row + 1 - attention->window, 0) : 0; seen <= row; seen++) {
        double score = 0;
        for (int i = 0; i < size; i++)
            score += element(qkv, row, head * size + i) * element(qkv, seen, key + i);
        double weight = exp(score / sqrt(size));
        total += weight;
        for (int i = 0; i < size; i++)
            sums[i] += weight * element(qkv, seen, value + i);
    }
    for (int i = 0; i < size; i++) {
        double gate =
            attention->gated ? logistic(element(qkv, row, (HEADS + 2 * KV_HEADS + head) * size + i)) : 1;
        assert_near(element(out, row, head * size + i), sums[i] / total * gate, 1e-6);
    }
}

/* A row's number is its position. */
static void check_turned(Tensor after, Tensor before, const Attention *attention, int row) {
    int half = attention->rotary / 2;
    for (int column = 0; column < before.columns; column++) {
        int i = column % attention->head_size;
        double expected = element(before, row, column);
        if (column / attention->head_size < HEADS + KV_HEADS && i < attention->rotary) {
            double angle = (double)row * attention->frequencies[i % half];
            double other =
                i < half ? -element(before, row, column + half) : element(before, row, column - half);
            expected = attention->amplitude * (expected * cos(angle) + other * sin(angle));
        }
        assert_near(element(after, row, column), expected, 1e-6);
    }
}

static void check_attention(Rig *rig, Attention attention) {
    int size = attention.head_size;
    Tensor qkv = rig_tensor(rig, TYPE_F32, LENGTH, ((1 + attention.gated) * HEADS + 2 * KV_HEADS) * size);
    Tensor before = rig_copy(rig, qkv);
    Tensor out = rig_tensor(rig, TYPE_F32, LENGTH, HEADS * size);
    Tensor cache = rig_tensor(rig, TYPE_F32, PAGES * KV_HEADS * 2 * PAGE_TOKENS, size);
    memset(cache.data, 0xFF, sizeof(float) * cache.rows * size); /* NaN */
    attention.heads = HEADS;
    attention.kv_heads = KV_HEADS;
    attention.frequencies = rig_tensor(rig, TYPE_F32, 1, attention.rotary / 2).data;
    attention.cache = cache.data;
    attention.page_stride = sizeof(float) * attention.kv_heads * 2 * PAGE_TOKENS * attention.head_size;
    Step *step = rig->step;
    memcpy(step->pages, (int32_t[]){1, 3, 0, 2}, PAGES * sizeof(int32_t));
    step->token_count = LENGTH;
    step->sequence_count = 1;
    step->sequences[0] = (StepSequence){.row_count = LENGTH, .length = LENGTH, .first_page = {1}};
    for (int at = 0; at < LENGTH; at++) {
        int page = step->pages[1 + at / PAGE_TOKENS];
        step->tokens[at] = (StepToken){.position = at, .kv_index = {page * PAGE_TOKENS + at % PAGE_TOKENS}};
    }

    rig->ops->begin_step(rig->device, step);
    rig->ops->attend(rig->device, out, qkv, &attention, STEP_MIXED);
    rig->ops->end_step(rig->device);
    assert_int_equal(rig->ops->poll_step(rig->device, NULL), STEP_DONE);
    for (int row = 0; row < LENGTH; row++) {
        check_turned(qkv, before, &attention, row);
        for (int head = 0; head < HEADS; head++)
            check_head(out, qkv, &attention, row, head);
    }
}

static void attention_follows_the_page_table_and_never_reads_unused_slots(void **kernels) {
    Rig *rig = rig_open(*kernels, 2);
    check_attention(rig, (Attention){.head_size = LARGEST_HEAD, .rotary = LARGEST_HEAD, .amplitude = 1});
    check_attention(rig, (Attention){.head_size = 16, .window = 19, .rotary = 16, .amplitude = 1});
    check_attention(rig, (Attention){.head_size = 10, .window = 1, .rotary = 10, .amplitude = 1});
    rig_close(rig);
}

static void attention_may_be_gated_and_turn_only_part_of_a_head(void **kernels) {
    Rig *rig = rig_open(*kernels, 2);
    check_attention(rig, (Attention){.head_size = 32, .rotary = 8, .amplitude = 1.25f, .gated = true});
    rig_close(rig);
}

static void collectives_and_ticks_are_counted_even_with_one_rank(void **state) {
    Rig *rig = rig_open("", 2);
    Tensor rows = rig_tensor(rig, TYPE_F32, 4, 16), residual = rig_tensor(rig, TYPE_F32, 4, 16);
    Norm norm = {.weight = rig_tensor(rig, TYPE_F32, 1, 16).data};
    AddNorm add_norm = {
        rows, residual, residual, rig_tensor(rig, TYPE_F32, 4, 16), norm, .mode = RESIDUAL_START};
    rig->ops->reduce_add_norm(rig->device, &add_norm);
    assert_int_equal(rig->progress.entered, 1);
    assert_int_equal(rig->progress.left, 1);

    rig->progress.ticks = 0;
    rig->ops->matmul(rig->device, rig_tensor(rig, TYPE_F32, 4, 1024), rows,
                     rig_tensor(rig, TYPE_F16, 1024, 16), NULL);
    assert_true(rig->progress.ticks >= 16);
    rig_close(rig);
}

static void reordering_picks_columns_and_pads_with_zeroes(void **state) {
    Rig *rig = rig_open("", 1);
    Tensor in = rig_tensor(rig, TYPE_F32, 3, 24), out = rig_tensor(rig, TYPE_F32, 3, GROUP_MULTIPLE);
    int32_t order[GROUP_MULTIPLE];
    for (int i = 0; i < out.columns; i++)
        order[i] = i % 4 == 1 ? -1 : i * 7 % in.columns;
    rig->ops->reorder(rig->device, out, in, order);
    for (int row = 0; row < out.rows; row++) {
        const float *from = (float *)in.data + row * in.columns, *to = (float *)out.data + row * out.columns;
        for (int i = 0; i < out.columns; i++)
            assert_true(to[i] == (i % 4 == 1 ? 0 : from[order[i]]));
    }
    rig_close(rig);
}

static void check_that_nothing_runs(Rig *rig, const char *cause) {
    Tensor in = rig_tensor(rig, TYPE_F32, 8, 8), out = rig_tensor(rig, TYPE_F32, 8, 8);
    AUTO_FREE float *before = duplicate(out.data, 64, sizeof(float));
    rig->ops->begin_step(rig->device, rig->step);
    rig->ops->matmul(rig->device, out, in, in, NULL);
    rig->ops->reduce_add_norm(rig->device, &(AddNorm){.partial = in, .after = out, .normed = out});
    rig->ops->end_step(rig->device);
    assert_int_equal(rig->ops->poll_step(rig->device, NULL), STEP_FAILED);
    assert_memory_equal(out.data, before, 64 * sizeof(float));
    assert_false(rig->ops->download(rig->device, before, out.data, sizeof(float)));
    assert_int_equal(rig->progress.entered, 0);
    assert_int_equal(rig->device->error.kind, ERROR_FAULT);
    assert_contains(rig->device->error.message, cause);
    rig_close(rig);
}

static void a_fault_or_a_sticky_error_stops_all_work(void **state) {
    Rig *rig = rig_open("", 2);
    fault_raise(&rig->fault, FAULT_STALL, NO_RANK, "elsewhere");
    check_that_nothing_runs(rig, "after a fault");
    rig = rig_open("", 2);
    rig->ops->sabotage(rig->device);
    check_that_nothing_runs(rig, "drill");
}

static void memory_that_cannot_be_had_is_an_error(void **state) {
    Rig *rig = rig_open("", 1);
    assert_null(rig->ops->allocate(rig->device, (size_t)1 << 60));
    assert_int_equal(rig->device->error.kind, ERROR_UNAVAILABLE);
    rig_close(rig);
}

static void a_kept_block_starts_on_a_huge_page_and_is_adopted_whole(void **state) {
    const size_t sizes[] = {100, 2 << 20, (5 << 20) + 3};
    Rig *rig = rig_open("", 1);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        AUTO_CLOSE int descriptor = -1;
        uint64_t written, adopted;
        char *block = rig->ops->keep_new(rig->device, KEPT_WEIGHTS, sizes[i], &descriptor);
        assert_non_null(block);
        memset(block, 7, sizes[i]);
        assert_true(rig->ops->keep_seal(rig->device, &written));
        rig->ops->keep_release(rig->device, KEPT_WEIGHTS);

        block = rig->ops->keep_adopt(rig->device, KEPT_WEIGHTS, sizes[i], descriptor);
        assert_non_null(block);
        assert_int_equal((uintptr_t)block % (2 << 20), 0);
        assert_int_equal(block[sizes[i] - 1], 7);
        assert_true(rig->ops->keep_seal(rig->device, &adopted));
        assert_int_equal(adopted, written);
        rig->ops->keep_release(rig->device, KEPT_WEIGHTS);
    }
    rig_close(rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_BOTH_KERNELS(products_are_right_for_every_type_and_ragged_shape),
        WITH_BOTH_KERNELS(quantised_weights_are_exact_for_any_size_of_group),
        WITH_BOTH_KERNELS(fp8_has_its_published_values),
        WITH_BOTH_KERNELS(a_row_of_a_product_does_not_depend_on_its_batch),
        WITH_BOTH_KERNELS(attention_follows_the_page_table_and_never_reads_unused_slots),
        WITH_BOTH_KERNELS(attention_may_be_gated_and_turn_only_part_of_a_head),
        cmocka_unit_test(reordering_picks_columns_and_pads_with_zeroes),
        cmocka_unit_test(collectives_and_ticks_are_counted_even_with_one_rank),
        cmocka_unit_test(a_fault_or_a_sticky_error_stops_all_work),
        cmocka_unit_test(memory_that_cannot_be_had_is_an_error),
        cmocka_unit_test(a_kept_block_starts_on_a_huge_page_and_is_adopted_whole),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
