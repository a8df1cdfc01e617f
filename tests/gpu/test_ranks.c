/* Sums and sampling among 2, 3 and 8 GPU ranks, through NCCL and through peer memory. With fewer GPUs than
 * ranks, all share the first, which takes the environment of conftest.py. */
#include "device/ranks.h"

static const int rank_counts[] = {2, 3, 8};

/* One shot; two; more rows than there are channels; and enough for NCCL's two shots. */
static const int sizes[] = {1, 2, 23, 1, 130};

enum {
    HIDDEN = 1048, /* its packs do not divide by any of the rank counts */
    MOST_ROWS = 130,
};

typedef struct Sums {
    float after[MAX_RANKS][COUNT_OF(sizes)][MOST_ROWS * HIDDEN];
    uint64_t hashes[MAX_RANKS], collectives[MAX_RANKS];
} Sums;

/* Of many magnitudes, so that another order of adding would show. Either type holds them. */
static float term(int rank, int turn, int index) {
    uint32_t mixed = (uint32_t)(index * 131 + rank * 17 + turn + 1) * 2654435761u;
    return ldexpf((float)((int)(mixed >> 24) - 128), (int)(mixed >> 8 & 15) - 14);
}

static Tensor new_rows(Device *device, DataType type, int rows) {
    return tensor_of(device->ops->allocate(device, elements_size(type, (size_t)rows * HIDDEN)), type, rows,
                     HIDDEN);
}

/* All follow one another in one graph, as in a model. */
static void enqueue_sums(TestRank *rank, void *context) {
    const AddNorm *sums = context;
    for (size_t turn = 0; turn < COUNT_OF(sizes); turn++)
        rank->device->ops->reduce_add_norm(rank->device, &sums[turn]);
    rank->device->ops->hash_rows(rank->device, sums[COUNT_OF(sizes) - 1].after);
}

static void take_sums(TestRank *rank, void *context) {
    Sums *found = context;
    Device *device = rank->device;
    AddNorm sums[COUNT_OF(sizes)];
    AUTO_FREE float *terms = allocate((size_t)MOST_ROWS * HIDDEN, sizeof(float));
    AUTO_FREE void *narrow = allocate((size_t)MOST_ROWS * HIDDEN, 2);
    for (int turn = 0; turn < (int)COUNT_OF(sizes); turn++) {
        int count = sizes[turn] * HIDDEN;
        sums[turn] = (AddNorm){.partial = new_rows(device, device->activation_type, sizes[turn]),
                               .after = new_rows(device, TYPE_F32, sizes[turn]),
                               .normed = new_rows(device, device->activation_type, sizes[turn]),
                               .norm = {new_rows(device, TYPE_F32, 1).data, 1}};
        for (int i = 0; i < count; i++)
            terms[i] = term(rank->number, turn, i);
        convert_elements(narrow, device->activation_type, terms, TYPE_F32, count);
        device_upload(device, sums[turn].partial.data, narrow, elements_size(device->activation_type, count));
    }
    /* Only the last rank's step has the last row. */
    AUTO_FREE Step *step = allocate(1, step_size(0));
    step->token_count = MOST_ROWS - (rank->number < rank->group->count - 1);
    device->ops->begin_step(device, step);
    ranks_run(rank, enqueue_sums, sums);
    device->ops->end_step(device);
    for (unsigned attempts = 0; device->ops->poll_step(device, &(Sampled){0}) == STEP_RUNNING;)
        back_off(&attempts);
    for (size_t turn = 0; turn < COUNT_OF(sizes); turn++)
        device->ops->download(device, found->after[rank->number][turn], sums[turn].after.data,
                              sizeof(float) * sizes[turn] * HIDDEN);
    found->hashes[rank->number] = device->rows_hash;
    found->collectives[rank->number] = rank->progress.entered + rank->progress.left;
}

static float expected_sum(const TestGroup *group, int turn, int index) {
    float sum = 0, rounded;
    for (int rank = 0; rank < group->count; rank++)
        sum += term(rank, turn, index);
    convert_elements(&rounded, group->type, &sum, TYPE_F32, 1);
    convert_elements(&sum, TYPE_F32, &rounded, group->type, 1);
    return sum;
}

static void check_sums(int rank_count, bool uses_peers) {
    AUTO_FREE Sums *found = allocate(1, sizeof *found);
    const TestGroup group = {DEVICE_CUDA,
                             rank_count,
                             uses_peers,
                             rank_count == 3 ? TYPE_F16 : TYPE_BF16,
                             {.tokens = MOST_ROWS,
                              .sequences = 1,
                              .samples = 1,
                              .context = 64,
                              .hidden = HIDDEN,
                              .vocabulary_rows = 64},
                             .body = take_sums,
                             .context = found};
    run_test_group(group);
    for (int turn = 0; turn < (int)COUNT_OF(sizes); turn++)
        for (int i = 0; i < sizes[turn] * HIDDEN; i++) {
            float expected = expected_sum(&group, turn, i);
            for (int rank = 0; rank < rank_count; rank++)
                if (found->after[rank][turn][i] != expected)
                    fail_msg("rank %d of %d has %g for %g at %d of %d rows", rank, rank_count,
                             found->after[rank][turn][i], expected, i, sizes[turn]);
        }
    for (int rank = 0; rank < rank_count; rank++) {
        assert_int_equal(found->hashes[rank] == found->hashes[0], rank < rank_count - 1);
        assert_int_equal(found->collectives[rank], 2 * COUNT_OF(sizes));
    }
}

static void sums_are_taken_in_rank_order_on_both_paths(void **state) {
    for (size_t i = 0; i < COUNT_OF(rank_counts); i++) {
        check_sums(rank_counts[i], false);
        check_sums(rank_counts[i], true);
    }
}

static void check_draws(int rank_count, int count, int vocabulary) {
    Draws *by_nccl = draw_on((TestGroup){.kind = DEVICE_CUDA, .count = rank_count}, count, vocabulary);
    Draws *by_peers = draw_on((TestGroup){DEVICE_CUDA, rank_count, .uses_peers = true}, count, vocabulary);
    assert_drawn_as_by_one(by_nccl, rank_count);
    assert_drawn_as_by_one(by_peers, rank_count);
    for (int i = 0; i < count; i++)
        assert_same_answer(&by_nccl->results[0][i], &by_peers->results[0][i], 0);
    draws_free(by_nccl);
    draws_free(by_peers);
}

static void shards_give_the_tokens_of_one_rank_on_both_paths(void **state) {
    check_draws(2, 24, 20001);
    check_draws(3, 12, 1000);
    check_draws(8, 6, 131);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sums_are_taken_in_rank_order_on_both_paths),
        cmocka_unit_test(shards_give_the_tokens_of_one_rank_on_both_paths),
    };
    comm_prepare_environment(1);
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
