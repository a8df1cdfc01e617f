/* Sampling on the shards of the vocabulary, on CPU ranks. test_sample.c has the rule itself. */
#include "device/ranks.h"

static void check_draws(int rank_count, int vocabulary) {
    Draws *draws = draw_on((TestGroup){.kind = DEVICE_CPU, .count = rank_count}, MOST_DRAWS, vocabulary);
    assert_drawn_as_by_one(draws, rank_count);
    draws_free(draws);
}

static void any_number_of_ranks_draws_the_tokens_of_one(void **state) {
    check_draws(2, 2001);
    check_draws(3, 1000);
    check_draws(8, 4096);
}

static void a_shard_may_be_empty_or_shorter_than_the_list_of_alternatives(void **state) {
    check_draws(8, 131);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_number_of_ranks_draws_the_tokens_of_one),
        cmocka_unit_test(a_shard_may_be_empty_or_shorter_than_the_list_of_alternatives),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
