/* The CPU backend's mixture of experts against its definition in double precision. */
#include "device/rig.h"

enum {
    ROWS = 100,
    HIDDEN = 96,
    WIDTH = 64,
    EXPERTS = 11,
    SCORES = 16, /* with the shared expert's, and padding */
};

typedef struct Mixture {
    Experts experts;
    Tensor in;
    Tensor scores;
    Tensor shared;
} Mixture;

/* Expert 4 gets every row, which is more than one block of a product, and expert 5 gets none. Scores tie. */
static Mixture mixture_new(Rig *rig, DataType type, Experts experts) {
    experts.count = EXPERTS;
    if (type_is_quantised(type)) {
        experts.gate_up = rig_quantised(rig, type, EXPERTS * 2 * WIDTH, HIDDEN, 32);
        experts.down = rig_quantised(rig, type, EXPERTS * HIDDEN, WIDTH, WIDTH);
    } else {
        experts.gate_up = rig_tensor(rig, type, EXPERTS * 2 * WIDTH, HIDDEN);
        experts.down = rig_tensor(rig, type, EXPERTS * HIDDEN, WIDTH);
    }
    Mixture mixture = {experts, rig_tensor(rig, TYPE_F32, ROWS, HIDDEN),
                       rig_tensor(rig, TYPE_F32, ROWS, SCORES), rig_tensor(rig, TYPE_F32, ROWS, HIDDEN)};
    for (int i = 0; i < ROWS * SCORES; i++) {
        float *score = (float *)mixture.scores.data + i;
        int expert = i % SCORES;
        *score = expert == 4 ? 2.5f : expert == 5 ? -3 : roundf(*score * 4) / 2;
        if (expert >= EXPERTS + experts.has_shared)
            *score = NAN;
    }
    return mixture;
}

static Tensor mix(Rig *rig, const Mixture *mixture) {
    Tensor out = rig_copy(rig, mixture->shared);
    if (!mixture->experts.has_shared)
        memset(out.data, 0xFF, sizeof(float) * out.rows * HIDDEN); /* NaN */
    rig->ops->moe(rig->device, out, mixture->in, mixture->scores, &mixture->experts);
    return out;
}

static bool is_chosen(const Mixture *mixture, int row, int expert) {
    int better = 0;
    for (int other = 0; other < EXPERTS; other++) {
        double lead = element(mixture->scores, row, other) - element(mixture->scores, row, expert);
        better += lead > 0 || (lead == 0 && other < expert);
    }
    return better < mixture->experts.chosen;
}

static void add_expert(double *sums, const Mixture *mixture, int row, int expert, double weight) {
    for (int i = 0; i < WIDTH; i++) {
        double gate = dot(mixture->in, row, mixture->experts.gate_up, expert * 2 * WIDTH + i);
        double up = dot(mixture->in, row, mixture->experts.gate_up, (expert * 2 + 1) * WIDTH + i);
        double gated = gate * logistic(gate) * up;
        for (int column = 0; column < HIDDEN; column++)
            sums[column] += weight * gated * element(mixture->experts.down, expert * HIDDEN + column, i);
    }
}

static void check_row(const Mixture *mixture, Tensor out, int row) {
    double sums[HIDDEN] = {0}, total = 0;
    for (int expert = 0; expert < EXPERTS; expert++)
        if (!mixture->experts.renormalizes || is_chosen(mixture, row, expert))
            total += exp(element(mixture->scores, row, expert));
    for (int expert = 0; expert < EXPERTS; expert++)
        if (is_chosen(mixture, row, expert))
            add_expert(sums, mixture, row, expert, exp(element(mixture->scores, row, expert)) / total);
    for (int i = 0; i < HIDDEN; i++) {
        if (mixture->experts.has_shared)
            sums[i] += logistic(element(mixture->scores, row, EXPERTS)) * element(mixture->shared, row, i);
        assert_near(element(out, row, i), sums[i], 5e-5); /* results reach 100 */
    }
}

static void check_mixture(Rig *rig, DataType type, Experts experts) {
    Mixture mixture = mixture_new(rig, type, experts);
    Tensor out = mix(rig, &mixture);
    for (int row = 0; row < ROWS; row += 11)
        check_row(&mixture, out, row);
}

static void rows_get_the_weighted_sum_of_their_experts(void **kernels) {
    Rig *rig = rig_open(*kernels, 3);
    check_mixture(rig, TYPE_BF16, (Experts){.chosen = 4, .renormalizes = true});
    check_mixture(rig, TYPE_F32, (Experts){.chosen = 1});
    check_mixture(rig, TYPE_FP8, (Experts){.chosen = 3, .has_shared = true});
    check_mixture(rig, TYPE_INT4, (Experts){.chosen = 2, .renormalizes = true, .has_shared = true});
    rig_close(rig);
}

static Tensor one_row(Tensor tensor, size_t row) {
    return tensor_of((float *)tensor.data + row * tensor.columns, TYPE_F32, 1, tensor.columns);
}

static void a_row_does_not_depend_on_its_batch(void **kernels) {
    Rig *rig = rig_open(*kernels, 3);
    Mixture all = mixture_new(rig, TYPE_INT4, (Experts){.chosen = 3, .has_shared = true});
    Tensor batched = mix(rig, &all);
    for (int row = 0; row < ROWS; row++) {
        Mixture alone = {all.experts, one_row(all.in, row), one_row(all.scores, row),
                         one_row(all.shared, row)};
        assert_memory_equal(mix(rig, &alone).data, one_row(batched, row).data, HIDDEN * sizeof(float));
    }
    rig_close(rig);
}

static void scores_that_are_not_finite_spoil_their_row_and_no_other(void **state) {
    const float bad[] = {NAN, INFINITY, -INFINITY};
    Rig *rig = rig_open("", 3);
    Mixture mixture =
        mixture_new(rig, TYPE_BF16, (Experts){.chosen = 4, .renormalizes = true, .has_shared = true});
    Tensor sound = mix(rig, &mixture);
    int spoilt = 0;
    for (size_t i = 0; i < COUNT_OF(bad); i++, spoilt++) {
        for (int expert = 0; expert <= EXPERTS; expert++) /* in a row of its own, and in one with all */
            ((float *)one_row(mixture.scores, spoilt++).data)[expert] = bad[i];
        for (int expert = 0; expert <= EXPERTS; expert++)
            ((float *)one_row(mixture.scores, spoilt).data)[expert] = bad[i];
    }
    Tensor out = mix(rig, &mixture);
    for (int i = 0; i < spoilt * HIDDEN; i++)
        assert_false(isfinite(((float *)out.data)[i]));
    assert_memory_equal(one_row(out, spoilt).data, one_row(sound, spoilt).data,
                        sizeof(float) * (ROWS - spoilt) * HIDDEN);
    rig_close(rig);
}

static void mixing_ticks_until_a_fault(void **state) {
    Rig *rig = rig_open("", 2);
    Mixture mixture = mixture_new(rig, TYPE_BF16, (Experts){.chosen = 2, .has_shared = true});
    mix(rig, &mixture);
    assert_true(rig->progress.ticks >= ROWS);
    fault_raise(&rig->fault, FAULT_STALL, NO_RANK, "elsewhere");
    assert_memory_equal(mix(rig, &mixture).data, mixture.shared.data, sizeof(float) * ROWS * HIDDEN);
    assert_true(rig->device->failed);
    rig_close(rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_BOTH_KERNELS(rows_get_the_weighted_sum_of_their_experts),
        WITH_BOTH_KERNELS(a_row_does_not_depend_on_its_batch),
        cmocka_unit_test(scores_that_are_not_finite_spoil_their_row_and_no_other),
        cmocka_unit_test(mixing_ticks_until_a_fault),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
