/* Who gets a step's rows. */
#include "sched/world.h"

enum {
    STEP = 32
};

static World *policy_world(int sequences, int blocks) {
    SchedulerLimits limits = roomy;
    limits.tokens = STEP;
    limits.sequences = sequences;
    limits.blocks = limits.idle_blocks = blocks;
    return world_new(limits, 1);
}

/* One that shares nothing with any other. */
static Client *submit_prompt(World *world, int count, Job job) {
    job.token_count = count;
    job.max_length = job.max_length ?: count + 1;
    job.cache_salt.bytes[0] = 1 + world->client_count;
    return submit(world, job);
}

static int steps_until_over(World *world, const Client *client) {
    int steps = 0;
    for (; !client->over; steps++)
        take_step(world);
    return steps;
}

static void a_short_prompt_starts_at_once_behind_long_ones(void **state) {
    World *world = policy_world(8, MAX_BLOCKS);
    for (int i = 0; i < 3; i++)
        submit_prompt(world, 500, (Job){0});
    take_step(world);
    assert_int_equal(steps_until_over(world, submit_prompt(world, 10, (Job){0})), 1);
    assert_int_equal(steps_until_over(world, submit_prompt(world, 40, (Job){0})), 3);
    run_to_the_end(world);
    assert_int_equal(world->planned, divide_up(3 * 500 + 10 + 40, STEP)); /* no row was wasted */
    world_free(world);
}

static void a_prompt_that_is_mostly_cached_counts_as_short(void **state) {
    World *world = policy_world(8, MAX_BLOCKS);
    Client *turn = submit_after(world, NULL, 0, 480, 1);
    run_to_the_end(world);
    submit_prompt(world, 500, (Job){0});
    take_step(world);
    assert_int_equal(steps_until_over(world, submit_after(world, turn, 481, 490, 1)), 1);
    world_free(world);
}

static void a_long_prompt_keeps_half_of_every_step_in_a_flood_of_short_ones(void **state) {
    World *world = policy_world(8, MAX_BLOCKS);
    Client *long_one = submit_prompt(world, 20 * STEP / 2, (Job){0});
    take_step(world);
    while (!long_one->over) {
        for (int i = 0; i < 3; i++)
            submit_prompt(world, 8, (Job){0});
        take_step(world);
        assert_int_equal(world->step->token_count, STEP);
        assert_true(rows_of(world, long_one) >= STEP / 2);
    }
    world_free(world);
}

/* Streams with drafts take most of a step's places for sequences of several rows. */
static void a_long_prompt_keeps_its_place_among_rounds_and_short_ones(void **state) {
    SchedulerLimits limits = roomy;
    limits.tokens = limits.samples = 128;
    limits.sequences = 32;
    limits.drafts = (DraftPolicy){.max_tokens = 1, .has_weights = true, .is_forced = true};
    World *world = world_new(limits, 1);
    for (int i = 0; i < STEP_MAX_ROUNDS; i++)
        submit_prompt(world, 2, (Job){.max_length = 30});
    take_step(world);
    Client *long_one = submit_prompt(world, 500, (Job){0});
    take_step(world);
    for (int i = 0; i < STEP_MAX_PREFILLS; i++)
        submit_prompt(world, 2, (Job){0});
    take_step(world);
    assert_int_equal(world->step->record_count, 2 * STEP_MAX_ROUNDS);
    assert_true(rows_of(world, long_one) > 0);
    world_free(world);
}

static void long_prompts_finish_one_after_another(void **state) {
    World *world = policy_world(8, MAX_BLOCKS);
    Client *first = submit_prompt(world, 10 * STEP, (Job){0}),
           *second = submit_prompt(world, 9 * STEP, (Job){0});
    assert_int_equal(steps_until_over(world, first), 10);
    assert_int_equal(steps_until_over(world, second), 9);
    world_free(world);
}

static void a_shorter_prompt_waits_for_pages_that_the_long_one_is_computing(void **state) {
    World *world = policy_world(8, MAX_BLOCKS);
    Client *long_one = submit_after(world, NULL, 0, 590, 1);
    Client *twin = submit_after(world, long_one, 160, 165, 1);
    assert_in_range(steps_until_over(world, twin), 5, 14);
    assert_int_equal(twin->cached, 160);
    world_free(world);
}

static void short_prompts_pass_one_that_lacks_memory_only_while_it_waits_for_older_ones(void **state) {
    World *world = policy_world(8, 20);
    Client *stream = submit_prompt(world, 100, (Job){.max_length = 120});
    Client *large = submit_prompt(world, 300, (Job){0});
    while (stream->length == 100)
        take_step(world);
    assert_int_equal(steps_until_over(world, submit_prompt(world, 5, (Job){0})), 1);
    while (large->length == 300) { /* streams that overlap, so that one is always running */
        if (world->planned % 4 == 0)
            submit_prompt(world, 5, (Job){.max_length = 15});
        take_step(world);
        assert_in_range(world->planned, 0, 60);
    }
    world_free(world);
}

static void resumed_jobs_go_first_then_by_priority_then_by_arrival(void **state) {
    World *world = policy_world(1, MAX_BLOCKS);
    const Job jobs[] = {{.priority = 1}, {0}, {.resumed = true}, {.priority = -5}, {0}, {.resumed = true},
                        {.priority = 1}};
    const int order[] = {2, 5, 3, 1, 4, 0, 6};
    for (size_t i = 0; i < COUNT_OF(jobs); i++)
        submit_prompt(world, 20, jobs[i]);
    for (size_t i = 0; i < COUNT_OF(order); i++)
        assert_int_equal(steps_until_over(world, &world->clients[order[i]]), 1);
    world_free(world);
}

static void a_higher_priority_takes_every_row_of_prompts(void **state) {
    World *world = policy_world(8, MAX_BLOCKS);
    submit_prompt(world, 100, (Job){0});
    take_step(world);
    Client *urgent = submit_prompt(world, 10 * STEP, (Job){.priority = -1});
    submit_prompt(world, 2, (Job){0});
    assert_int_equal(steps_until_over(world, urgent), 10);
    world_free(world);
}

static void the_lowest_priority_is_preempted_even_if_it_is_the_oldest(void **state) {
    World *world = policy_world(8, 10);
    Client *old = submit_prompt(world, 5, (Job){.max_length = 150, .priority = 1});
    take_step(world);
    Client *urgent = submit_prompt(world, 5, (Job){.max_length = 150});
    assert_int_equal(steps_until_over(world, urgent), 145);
    assert_true(!old->over && scheduler_load(world->scheduler).preemptions > 0);
    world_free(world);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_short_prompt_starts_at_once_behind_long_ones),
        cmocka_unit_test(a_prompt_that_is_mostly_cached_counts_as_short),
        cmocka_unit_test(a_long_prompt_keeps_half_of_every_step_in_a_flood_of_short_ones),
        cmocka_unit_test(a_long_prompt_keeps_its_place_among_rounds_and_short_ones),
        cmocka_unit_test(long_prompts_finish_one_after_another),
        cmocka_unit_test(a_shorter_prompt_waits_for_pages_that_the_long_one_is_computing),
        cmocka_unit_test(short_prompts_pass_one_that_lacks_memory_only_while_it_waits_for_older_ones),
        cmocka_unit_test(resumed_jobs_go_first_then_by_priority_then_by_arrival),
        cmocka_unit_test(a_higher_priority_takes_every_row_of_prompts),
        cmocka_unit_test(the_lowest_priority_is_preempted_even_if_it_is_the_oldest),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
