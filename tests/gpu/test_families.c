/* The CUDA backend against its CPU twin, for what Gemma 4 and gpt-oss add outside attention. Each result also
 * keeps its bits with fewer rows, which choose other kernels. */
#include <math.h>

#include "operands.h"

static const DeviceLimits usual = {
    .tokens = 160,
    .sequences = 4,
    .samples = 4,
    .context = 256,
    .hidden = 5376,
    .feed_forward = 256,
    .heads = 1,
    .kv_heads = 1,
    .head_size = 64,
    .experts = 6,
    .chosen_experts = 2,
    .expert_width = 96,
    .vocabulary_rows = 2112,
};
static const Glu glus[] = {{.kind = GLU_SILU}, {.kind = GLU_GELU}, {GLU_CLAMPED, 1.702f, 1.25f}};
static const int fewer_rows[] = {1, 2, 9, 17};

static Twins *open_case(void **state) {
    return twins_open((size_t)*state % 2 ? TYPE_F16 : TYPE_BF16, usual);
}

static Tensor first_rows(Tensor tensor, int rows) {
    tensor.rows = rows;
    return tensor;
}

static void assert_same_bits(Twins *twins, Pair all, Pair some) {
    AUTO_FREE float *expected = pair_download(twins, all, SIDE_GPU);
    AUTO_FREE float *found = pair_download(twins, some, SIDE_GPU);
    assert_memory_equal(expected, found, sizeof(float) * some.on[SIDE_GPU].rows * some.on[SIDE_GPU].columns);
}

static void glus_agree(void **state) {
    enum {
        ROWS = 70,
        OUTPUTS = 136,
        DEPTH = 200
    };
    Twins *twins = open_case(state);
    Device *gpu = twins->devices[SIDE_GPU];
    Glu glu = glus[(size_t)*state];
    Pair in = pair_random(twins, ROLE_ACTIVATION, ROWS, DEPTH, 2);
    Pair weight = pair_random(twins, ROLE_WEIGHT, 2 * OUTPUTS, DEPTH, 2 / sqrtf(DEPTH));
    Pair all = pair_random(twins, ROLE_ACTIVATION, ROWS, OUTPUTS, NAN);
    ON_BOTH(twins, matmul_glu, all.on[side], in.on[side], weight.on[side], glu);
    assert_twins_agree(twins, all, ROWS, 3);
    for (size_t i = 0; i < COUNT_OF(fewer_rows); i++) {
        Pair some = pair_random(twins, ROLE_ACTIVATION, fewer_rows[i], OUTPUTS, NAN);
        gpu->ops->matmul_glu(gpu, some.on[SIDE_GPU], first_rows(in.on[SIDE_GPU], fewer_rows[i]),
                             weight.on[SIDE_GPU], glu);
        assert_same_bits(twins, all, some);
    }
    twins_close(twins);
}

static Pair run_experts(Twins *twins, const Experts *experts, Pair in, Pair scores, int rows) {
    Pair out = pair_random(twins, ROLE_ACTIVATION, rows, in.on[SIDE_GPU].columns, NAN);
    write_step(twins->step, &(Extent){rows, rows}, 1, 0);
    twins_begin_step(twins);
    ON_BOTH(twins, moe, out.on[side], first_rows(in.on[side], rows), first_rows(scores.on[side], rows),
            &experts[side]);
    twins_finish_step(twins);
    return out;
}

static void experts_with_biases_and_scales_agree(void **state) {
    enum {
        HIDDEN = 160
    };
    Twins *twins = open_case(state);
    int count = usual.experts, width = usual.expert_width;
    Format format = {(size_t)*state == 2 ? TYPE_MXFP4 : TYPE_F32, 0};
    Pair gate_up = make_weights(twins, format, count * 2 * width, HIDDEN);
    Pair down = make_weights(twins, format, count * HIDDEN, width);
    Pair gate_up_bias = pair_random(twins, ROLE_F32, count, 2 * width, 1);
    Pair down_bias = pair_random(twins, ROLE_F32, count, HIDDEN, 1);
    Pair scales = pair_random(twins, ROLE_F32, 1, count, 2);
    Experts experts[SIDE_COUNT];
    EACH_SIDE (side)
        experts[side] = (Experts){
            .count = count,
            .chosen = usual.chosen_experts,
            .renormalizes = true,
            .gate_up = gate_up.on[side],
            .down = down.on[side],
            .glu = glus[(size_t)*state],
            .gate_up_bias = gate_up_bias.on[side].data,
            .down_bias = down_bias.on[side].data,
            .scales = scales.on[side].data,
        };
    Pair in = pair_random(twins, ROLE_ACTIVATION, usual.tokens, HIDDEN, 2);
    Pair scores = pair_random(twins, ROLE_F32, usual.tokens, 16, 2);
    Pair all = run_experts(twins, experts, in, scores, usual.tokens);
    assert_twins_agree(twins, all, usual.tokens, 6);
    for (size_t i = 0; i < COUNT_OF(fewer_rows); i++)
        assert_same_bits(twins, all, run_experts(twins, experts, in, scores, fewer_rows[i]));
    twins_close(twins);
}

/* The first case has a post-norm alone; the next a scale too, and the last a branch. The GPU rounds the sum
 * after each of its norms. */
static void norms_of_the_sum_agree(void **state) {
    enum {
        ROWS = 5,
        OUTPUTS = 16
    };
    size_t extras = (size_t)*state;
    Twins *twins = open_case(state);
    Device *gpu = twins->devices[SIDE_GPU];
    int width = extras == 2 ? 2816 : usual.hidden;
    AddNorms sums = make_add_norms(twins, ROWS, width, RESIDUAL_ADD);
    Pair post = pair_random(twins, ROLE_F32, 1, width, 2), branch = pair_random(twins, ROLE_F32, 1, width, 2);
    Pair beside = pair_random(twins, ROLE_ACTIVATION, ROWS, width, 1);
    Pair scale = pair_from(twins, ROLE_F32, 1, 1, &(float){0.3f});
    EACH_SIDE (side) {
        sums.on[side].post_norm = (Norm){post.on[side].data, 0.02f};
        sums.on[side].scale = extras >= 1 ? scale.on[side].data : NULL;
        sums.on[side].branch_norm = (Norm){extras >= 2 ? branch.on[side].data : NULL, 0.5f};
        sums.on[side].beside = beside.on[side];
    }
    Pair weight = pair_random(twins, ROLE_WEIGHT, OUTPUTS, width, 2 / sqrtf((float)width));
    Pair all = pair_random(twins, ROLE_F32, ROWS, OUTPUTS, NAN);
    ON_BOTH(twins, norm_matmul, all.on[side], &sums.on[side], weight.on[side], NULL);
    float rounding = twins->type == TYPE_F16 ? 32 : 256; /* of 16 bits, in the units of the f32 residual */
    assert_twins_agree(twins, sums.after, ROWS, rounding * (extras >= 2 ? 2 : 1));
    assert_twins_agree(twins, sums.normed, ROWS, extras >= 2 ? 3 : 2);

    for (int rows = 1; rows <= 2; rows++) { /* the GEMV would normalise these itself */
        Pair some = pair_random(twins, ROLE_F32, rows, OUTPUTS, NAN);
        Pair after = pair_random(twins, ROLE_F32, rows, width, NAN);
        AddNorm fused = sums.on[SIDE_GPU];
        fused.partial.rows = fused.before.rows = fused.normed.rows = rows;
        fused.after = after.on[SIDE_GPU];
        gpu->ops->norm_matmul(gpu, some.on[SIDE_GPU], &fused, weight.on[SIDE_GPU], NULL);
        assert_same_bits(twins, all, some);
        assert_same_bits(twins, sums.after, after);
    }
    twins_close(twins);
}

static void a_norm_by_itself_agrees(void **state) {
    Twins *twins = open_case(state);
    int width = (size_t)*state ? usual.hidden : 72;
    Pair in = pair_random(twins, ROLE_F32, 3, width, 5), weight = pair_random(twins, ROLE_F32, 1, width, 2);
    Pair out = pair_random(twins, ROLE_ACTIVATION, 3, width, NAN);
    ON_BOTH(twins, normalize, out.on[side], in.on[side], ((Norm){weight.on[side].data, 0.5f}), 0.25f);
    assert_twins_agree(twins, out, 3, 1.01f);
    twins_close(twins);
}

static void scaled_embeddings_agree(void **state) {
    Twins *twins = open_case(state);
    Pair table = pair_random(twins, ROLE_WEIGHT, 64, 2816, 1);
    Pair rows = pair_random(twins, ROLE_ACTIVATION, 4, 2816, NAN);
    write_step(twins->step, &(Extent){4, 4}, 1, 0);
    for (int i = 0; i < 4; i++)
        twins->step->tokens[i].id = 90 + 21 * i; /* the first is another rank's */
    twins_begin_step(twins);
    ON_BOTH(twins, embed, rows.on[side], table.on[side], 100, 53);
    twins_finish_step(twins);
    assert_twins_agree(twins, rows, 4, 1.01f);
    twins_close(twins);
}

static void the_soft_cap_agrees_and_hides_no_overflow(void **state) {
    Twins *twins = open_case(state);
    Pair logits = pair_random(twins, ROLE_F32, 3, usual.vocabulary_rows, 90);
    Pair odd = pair_from(twins, ROLE_F32, 1, 8, (float[8]){INFINITY, -INFINITY, NAN, 1e30f});
    ON_BOTH(twins, soft_cap, logits.on[side], 30);
    ON_BOTH(twins, soft_cap, odd.on[side], 30);
    assert_twins_agree(twins, logits, 3, 0);
    EACH_SIDE (side) {
        AUTO_FREE float *found = pair_download(twins, odd, side);
        assert_true(found[0] == INFINITY && found[1] == -INFINITY && isnan(found[2]) && found[3] == 30);
    }
    twins_close(twins);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        CASE(glus_agree, 1),
        CASE(glus_agree, 2),
        CASE(experts_with_biases_and_scales_agree, 0),
        CASE(experts_with_biases_and_scales_agree, 1),
        CASE(experts_with_biases_and_scales_agree, 2),
        CASE(norms_of_the_sum_agree, 0),
        CASE(norms_of_the_sum_agree, 1),
        CASE(norms_of_the_sum_agree, 2),
        CASE(a_norm_by_itself_agrees, 0),
        CASE(a_norm_by_itself_agrees, 1),
        CASE(scaled_embeddings_agree, 0),
        CASE(scaled_embeddings_agree, 1),
        CASE(the_soft_cap_agrees_and_hides_no_overflow, 0),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
