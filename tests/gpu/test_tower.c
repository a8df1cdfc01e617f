/* The CUDA backend against its CPU twin, for a vision tower's operations. */
#include <math.h>

#include "operands.h"

static const DeviceLimits usual = {.tokens = 16,
                                   .sequences = 4,
                                   .samples = 4,
                                   .context = 256,
                                   .hidden = 2056,
                                   .heads = 1,
                                   .kv_heads = 1,
                                   .head_size = 64,
                                   .vocabulary_rows = 64};

#define TOWER_ON_BOTH(twins, operation, ...)                                                                 \
    EACH_SIDE (side)                                                                                         \
    (twins)->devices[side]->ops->tower->operation((twins)->devices[side], __VA_ARGS__)

static Twins *open_case(void **state) {
    Twins *twins = twins_open(*state ? TYPE_F16 : TYPE_BF16, usual);
    Device *gpu = twins->devices[SIDE_GPU];
    assert_non_null(gpu->ops->tower->refuse(gpu, 1024, 128));
    assert_null(gpu->ops->tower->refuse(gpu, 1152, 72));
    return twins;
}

static void patches_and_positions_agree(void **state) {
    enum {
        SIDE = 4,
        ACROSS = 6,
        DOWN = 9,
        HIDDEN = 264,
    };
    Twins *twins = open_case(state);
    const PatchGrid grid = {ACROSS, DOWN, 3};
    uint8_t pixels[DOWN * SIDE * ACROSS * SIDE * 3], *uploaded[SIDE_COUNT];
    for (size_t i = 0; i < sizeof pixels; i++)
        pixels[i] = (uint8_t)(128 + 127 * random_value());
    EACH_SIDE (side) {
        uploaded[side] = twins->devices[side]->ops->allocate(twins->devices[side], sizeof pixels);
        device_upload(twins->devices[side], uploaded[side], pixels, sizeof pixels);
    }
    for (int frames = 1; frames <= 2; frames++) {
        const PatchFormat format = {SIDE, 3, frames, frames == 1, {0.01f, 0.02f, 0.03f}, {-1, -2, -3}};
        Pair patches = pair_random(twins, ROLE_ACTIVATION, ACROSS * DOWN, 128, NAN);
        TOWER_ON_BOTH(twins, cut_patches, patches.on[side], uploaded[side], grid, &format);
        assert_twins_agree(twins, patches, ACROSS * DOWN, 1.01f);
    }
    for (TowerPositions kind = POSITIONS_SQUARE; kind <= POSITIONS_AXES; kind++) {
        Pair table = pair_random(twins, ROLE_F32, 100, HIDDEN, 1);
        Pair residual = pair_random(twins, ROLE_F32, ACROSS * DOWN, HIDDEN, 1);
        TOWER_ON_BOTH(twins, add_positions, residual.on[side], (PositionTable){kind, 10, table.on[side].data},
                      grid);
        assert_twins_agree(twins, residual, ACROSS * DOWN, 0);

        Pair pooled = pair_random(twins, ROLE_F32, ACROSS * DOWN / 9, HIDDEN, NAN);
        TOWER_ON_BOTH(twins, pool, pooled.on[side], residual.on[side],
                      (Pooling){3, kind ? table.on[side].data : NULL, kind ? residual.on[side].data : NULL});
        assert_twins_agree(twins, pooled, ACROSS * DOWN / 9, 0);
    }
    twins_close(twins);
}

static void norms_and_gelus_agree(void **state) {
    enum {
        ROWS = 11,
        HIDDEN = 1160,
    };
    Twins *twins = open_case(state);
    Pair weight = pair_random(twins, ROLE_F32, 1, HIDDEN, 2),
         bias = pair_random(twins, ROLE_F32, 1, HIDDEN, 1);
    for (int variant = 0; variant < 4; variant++) {
        NormKind kind = variant % 2 ? NORM_RMS : NORM_LAYER;
        Pair addend = pair_random(twins, ROLE_ACTIVATION, ROWS, HIDDEN, 3);
        Pair residual = pair_random(twins, ROLE_F32, ROWS, HIDDEN, 2);
        Pair normed = pair_random(twins, ROLE_ACTIVATION, ROWS, HIDDEN, NAN);
        EACH_SIDE (side) {
            const TowerAddNorm work = {
                .addend = variant < 2 ? addend.on[side] : (Tensor){0},
                .addend_norm = {kind, 1e-6f, kind == NORM_RMS ? bias.on[side].data : NULL, NULL},
                .residual = residual.on[side],
                .normed = normed.on[side],
                .norm = {kind, 1e-6f, variant < 3 ? weight.on[side].data : NULL,
                         kind == NORM_LAYER ? bias.on[side].data : NULL},
            };
            twins->devices[side]->ops->tower->add_norm(twins->devices[side], &work);
        }
        assert_twins_agree(twins, residual, ROWS, 0.01f);
        assert_twins_agree(twins, normed, ROWS, 1.01f);
    }
    for (GeluKind kind = GELU_TANH; kind <= GELU_EXACT; kind++) {
        Pair values = pair_random(twins, ROLE_ACTIVATION, ROWS, HIDDEN, 4);
        TOWER_ON_BOTH(twins, gelu, values.on[side], kind);
        assert_twins_agree(twins, values, ROWS, 1.01f);
    }
    twins_close(twins);
}

/* Tiles that leave a block of queries and one of keys partly empty, or fill them. */
static void attention_agrees(void **state) {
    static const struct {
        PatchGrid grid;
        int heads, head_size;
        TowerRope rope;
    } cases[] = {{{14, 10, 2}, 5, 72, TOWER_ROPE_SPLIT},
                 {{9, 9, 3}, 3, 72, TOWER_ROPE_HALVES},
                 {{16, 16, 4}, 2, 64, TOWER_ROPE_NONE},
                 {{2, 2, 2}, 1, 16, TOWER_ROPE_SPLIT}};
    Twins *twins = open_case(state);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        int rows = cases[i].grid.across * cases[i].grid.down, size = cases[i].head_size;
        int width = cases[i].heads * size;
        bool normalizes = cases[i].rope == TOWER_ROPE_HALVES;
        Pair qkv = pair_random(twins, ROLE_ACTIVATION, rows, 3 * width, 2);
        Pair out = pair_random(twins, ROLE_ACTIVATION, rows, width, NAN);
        Pair frequencies = pair_random(twins, ROLE_F32, 1, size / 4, 1);
        Pair query_norm = pair_random(twins, ROLE_F32, 1, size, 1),
             key_norm = pair_random(twins, ROLE_F32, 1, size, 0.5f);
        EACH_SIDE (side) {
            const TowerAttention attention = {
                .grid = cases[i].grid,
                .heads = cases[i].heads,
                .head_size = size,
                .score_scale = normalizes ? 1 : 1 / sqrtf((float)size),
                .rope = cases[i].rope,
                .frequencies = frequencies.on[side].data,
                .query_norm = normalizes ? query_norm.on[side].data : NULL,
                .key_norm = normalizes ? key_norm.on[side].data : NULL,
                .epsilon = 1e-6f,
            };
            twins->devices[side]->ops->tower->attend(twins->devices[side], out.on[side], qkv.on[side],
                                                     &attention);
        }
        expect_twins_agree(twins, qkv, rows, 3 * width, 1.01f, "RoPE in case %zu", i);
        expect_twins_agree(twins, out, rows, width, 4, "attention in case %zu", i);
    }
    twins_close(twins);
}

static void features_replace_only_the_rows_of_images(void **state) {
    Twins *twins = open_case(state);
    twins->step->token_count = 5;
    twins->step->tokens[1].image.feature = 3;
    twins->step->tokens[4].image.feature = 1;
    twins->step->tokens[5].image.feature = 2; /* beyond the step */
    Pair features = pair_random(twins, ROLE_ACTIVATION, 3, usual.hidden, 1);
    twins_begin_step(twins);
    for (int rank = 0; rank < 2; rank++) {
        Pair rows = pair_random(twins, ROLE_ACTIVATION, 8, usual.hidden, 1);
        TOWER_ON_BOTH(twins, place_features, rows.on[side], rank == 0 ? features.on[side].data : NULL);
        assert_twins_agree(twins, rows, 8, 0);
    }
    twins_finish_step(twins);
    twins_close(twins);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        CASE(patches_and_positions_agree, 0),
        CASE(patches_and_positions_agree, 1),
        CASE(norms_and_gelus_agree, 0),
        CASE(norms_and_gelus_agree, 1),
        CASE(attention_agrees, 0),
        CASE(attention_agrees, 1),
        CASE(features_replace_only_the_rows_of_images, 0),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
