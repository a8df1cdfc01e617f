/* Constrained sequences beside others, and min_tokens. A job with a bias is constrained here. */
#include "sched/world.h"

static World *mask_world(bool has_states, int mask_time) {
    SchedulerLimits limits = roomy;
    limits.layout.has_states = has_states;
    World *world = world_new(limits, 1);
    world->shortest_mask = world->longest_mask = mask_time;
    return world;
}

static void a_quick_constraint_has_a_row_in_every_step_with_two_in_flight(void **state) {
    for (int has_states = 0; has_states <= 1; has_states++) {
        World *world = mask_world(has_states, 0);
        submit(world, (Job){.token_count = 5, .max_length = 105, .bias_count = 1});
        assert_true(plan(world));
        for (int i = 1; i < 100; i++)
            take_step(world);
        assert_int_equal(steps_taken(world), 0);
        world_free(world);
    }
}

static void a_slow_constraint_sits_out_and_costs_others_no_step(void **state) {
    for (int has_states = 0; has_states <= 1; has_states++) {
        World *world = mask_world(has_states, 10);
        Client *slow = submit(world, (Job){.token_count = 5, .max_length = 105, .bias_count = 1});
        Client *plain = submit(world, (Job){.token_count = 5, .max_length = 105});
        int slow_rows = 0;
        assert_true(plan(world));
        for (int i = 1; i < 100; i++) {
            take_step(world);
            assert_int_equal(rows_of(world, plain), 1);
            slow_rows += rows_of(world, slow) > 0;
        }
        assert_in_range(slow->length - 5, 7, 10);
        assert_in_range(slow_rows, 7, 20); /* a token takes two at most */
        run_to_the_end(world);
        world_free(world);
    }
}

/* For 280 tokens. Without drafts its masks are in time, and it takes a step for each. */
static int steps_with_drafts(DraftPolicy policy, int drafts_in_tick) {
    SchedulerLimits limits = roomy;
    limits.tokens = limits.samples = 32;
    limits.edit_words = 4000;
    limits.drafts = policy;
    World *world = world_new(limits, 1);
    world->drafts_in_tick = drafts_in_tick;
    Client *client = submit(world, (Job){.token_count = 5, .max_length = 285, .bias_count = 1});
    while (!client->over)
        if (!plan(world))
            finish(world);
    int steps = world->planned;
    run_to_the_end(world);
    world_free(world);
    return steps;
}

static void drafts_whose_masks_are_late_become_fewer(void **state) {
    const DraftPolicy policies[] = {{.max_tokens = MAX_DRAFTS}, {.max_tokens = 3, .has_weights = true}};
    for (size_t i = 0; i < COUNT_OF(policies); i++) {
        assert_in_range(steps_with_drafts(policies[i], 0), 1, 180);
        assert_in_range(steps_with_drafts(policies[i], 3), 1, 220);
        assert_in_range(steps_with_drafts(policies[i], 1), 280, 295); /* no draft's is in time */
    }
}

/* The mask of the next draw, as one number; all ones without any. */
static uint64_t next_mask(World *world) {
    take_step(world);
    int32_t at = world->edits->rows[0].mask;
    return at == NO_MASK ? UINT64_MAX : world->edits->words[at] | (uint64_t)world->edits->words[at + 1] << 32;
}

static void the_end_token_is_masked_until_min_tokens_counting_those_from_before_a_restart(void **state) {
    World *world = mask_world(false, 0);
    submit(
        world,
        (Job){
            .token_count = 5, .generated_count = 2, .max_length = 50, .min_tokens = 4, .end_token_count = 1});
    for (int i = 0; i < 2; i++)
        assert_int_equal(next_mask(world), (1ull << VOCABULARY) - 1 - (1 << END_TOKEN));
    assert_int_equal(next_mask(world), UINT64_MAX);
    assert_int_equal(world->step->edited_count, 0);
    world_free(world);
}

static void a_constraint_that_allows_only_the_end_token_overrides_min_tokens(void **state) {
    World *world = mask_world(false, 0);
    submit(world, (Job){.token_count = 10,
                        .generated_count = END_TOKEN,
                        .max_length = 50,
                        .min_tokens = 30,
                        .end_token_count = 1,
                        .bias_count = 1});
    assert_int_equal(next_mask(world), 1 << END_TOKEN);
    world_free(world);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_quick_constraint_has_a_row_in_every_step_with_two_in_flight),
        cmocka_unit_test(a_slow_constraint_sits_out_and_costs_others_no_step),
        cmocka_unit_test(drafts_whose_masks_are_late_become_fewer),
        cmocka_unit_test(the_end_token_is_masked_until_min_tokens_counting_those_from_before_a_restart),
        cmocka_unit_test(a_constraint_that_allows_only_the_end_token_overrides_min_tokens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
