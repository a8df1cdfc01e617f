/* Where sequences with recurrent layers leave snapshots: what later ones find, and what it costs in steps. */
#include "sched/world.h"

static World *hybrid_world(int step_tokens, int states) {
    SchedulerLimits limits = roomy;
    limits.tokens = step_tokens;
    limits.idle_pages = MAX_PAGES;
    limits.states = states;
    return world_new(limits, 1);
}

/* A prompt of `count` tokens that leaves `earlier` after exactly `common` of them. */
static Client *submit_after(World *world, const Client *earlier, int common, int count, int answer) {
    int32_t tokens[MAX_LENGTH];
    for (int i = 0; i < count; i++)
        tokens[i] = i < common ? earlier->tokens[i] : choose(world, 0, OVERFLOWING - 1);
    if (earlier && common < count)
        tokens[common] = (earlier->tokens[common] + world->client_count) % OVERFLOWING;
    return submit(world, (Job){.tokens = tokens, .token_count = count, .max_length = count + answer});
}

/* Runs everything, and returns the steps that it took. */
static int steps_taken(World *world) {
    int before = world->planned;
    run_to_the_end(world);
    return world->planned - before;
}

static void a_prompt_costs_one_more_step_and_hits_from_then_on(void **state) {
    World *world = hybrid_world(512, 2);
    Client *first = submit_after(world, NULL, 0, 200, 40);
    assert_int_equal(steps_taken(world), 41);
    for (int i = 0; i < 3; i++) {
        Client *again = submit_after(world, first, 200, 200, 40);
        assert_int_equal(steps_taken(world), 40);
        assert_int_equal(again->cached, 176);
    }
    world_free(world);
}

static void without_the_cache_no_step_is_added(void **state) {
    SchedulerLimits limits = roomy;
    limits.tokens = 512;
    limits.states = 4;
    limits.prefix_cache = false;
    World *world = world_new(limits, 1);
    Client *first = submit_after(world, NULL, 0, 200, 5), *again = submit_after(world, first, 200, 200, 5);
    assert_int_equal(steps_taken(world), 5);
    assert_int_equal(again->cached, 0);
    world_free(world);
}

static void a_turn_that_drops_the_answer_and_the_end_of_the_prompt_hits(void **state) {
    World *world = hybrid_world(512, 4);
    Client *turn = submit_after(world, NULL, 0, 40, 50);
    run_to_the_end(world);
    for (int i = 0; i < PAGE_TOKENS; i++) { /* every alignment */
        int prompt = turn->job.token_count;
        turn = submit_after(world, turn, prompt - 1 - i, prompt + 17, 50);
        assert_int_equal(steps_taken(world), 51);
        assert_in_range(turn->cached, prompt - 2 * PAGE_TOKENS + 1, prompt);
    }
    world_free(world);
}

static void a_turn_that_repeats_the_answer_hits_at_its_last_page(void **state) {
    World *world = hybrid_world(512, 4);
    Client *first = submit_after(world, NULL, 0, 40, 300);
    run_to_the_end(world);
    Client *second = submit_after(world, first, 340, 360, 1);
    Client *again = submit_after(world, first, 40, 40, 1);
    run_to_the_end(world);
    assert_int_equal(second->cached, 336);
    assert_int_equal(again->cached, 16); /* the answer's snapshots replaced each other, and no other */
    world_free(world);
}

static void finished_answers_leave_their_share_of_the_states_to_later_ones(void **state) {
    World *world = hybrid_world(512, 4);
    Client *last = NULL;
    for (int i = 0; i < 5; i++) {
        last = submit_after(world, NULL, 0, 10, 60);
        run_to_the_end(world);
    }
    assert_int_equal(cached_of(world, last->tokens, 70), 64);
    world_free(world);
}

static void a_shared_system_prompt_hits_in_part_and_then_in_full(void **state) {
    World *world = hybrid_world(100, 8);
    Client *first = submit_after(world, NULL, 0, 450, 1);
    assert_int_equal(steps_taken(world), 6);
    Client *second = submit_after(world, first, 330, 400, 1);
    run_to_the_end(world);
    assert_int_equal(second->cached, 192);
    for (int i = 0; i < 20; i++) {
        Client *later = submit_after(world, first, 330, 400, 40);
        run_to_the_end(world);
        assert_int_equal(later->cached, 320);
    }
    world_free(world);
}

static void jobs_that_arrive_together_wait_for_a_snapshot_that_is_being_written(void **state) {
    World *world = hybrid_world(512, 12);
    Client *first = submit_after(world, NULL, 0, 200, 1);
    for (int i = 0; i < 7; i++)
        submit_after(world, first, 200, 200, 1);
    assert_int_equal(steps_taken(world), 2);
    for (int i = 1; i <= 7; i++)
        assert_int_equal(world->clients[i].cached, 176);
    world_free(world);
}

static void many_streams_do_not_push_out_a_prompts_snapshot(void **state) {
    World *world = hybrid_world(512, 11);
    Client *first = submit_after(world, NULL, 0, 100, 1);
    run_to_the_end(world);
    for (int i = 0; i < 8; i++)
        submit_after(world, NULL, 0, 3 + i, 100);
    run_to_the_end(world);
    assert_int_equal(cached_of(world, first->tokens, 100), 80);
    world_free(world);
}

static void no_more_run_than_there_are_states_and_each_has_a_row_in_every_step(void **state) {
    World *world = hybrid_world(512, 3);
    for (int i = 0; i < 5; i++)
        submit_after(world, NULL, 0, 60, 50);
    for (int i = 0; i < 51; i++) {
        assert_true(plan(world));
        assert_int_equal(world->step->sequence_count, 3);
        assert_int_equal(scheduler_load(world->scheduler).waiting, 2);
        assert_true(finish(world));
    }
    run_to_the_end(world);
    world_free(world);
}

static void a_preempted_sequence_goes_on_from_a_snapshot(void **state) {
    SchedulerLimits limits = roomy;
    limits.tokens = 512;
    limits.pages = 20;
    limits.states = 8;
    World *world = world_new(limits, 1);
    submit_after(world, NULL, 0, 100, 70);
    Client *young = submit_after(world, NULL, 0, 140, 100);
    while (scheduler_load(world->scheduler).preemptions == 0)
        assert_true(plan(world) || finish(world));
    while (!plan(world) || world->ids[0] != young->job.id)
        assert_true(finish(world));
    assert_in_range(world->step->tokens[0].position, 112, young->length);
    run_to_the_end(world);
    world_free(world);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_prompt_costs_one_more_step_and_hits_from_then_on),
        cmocka_unit_test(without_the_cache_no_step_is_added),
        cmocka_unit_test(a_turn_that_drops_the_answer_and_the_end_of_the_prompt_hits),
        cmocka_unit_test(a_turn_that_repeats_the_answer_hits_at_its_last_page),
        cmocka_unit_test(finished_answers_leave_their_share_of_the_states_to_later_ones),
        cmocka_unit_test(a_shared_system_prompt_hits_in_part_and_then_in_full),
        cmocka_unit_test(jobs_that_arrive_together_wait_for_a_snapshot_that_is_being_written),
        cmocka_unit_test(many_streams_do_not_push_out_a_prompts_snapshot),
        cmocka_unit_test(no_more_run_than_there_are_states_and_each_has_a_row_in_every_step),
        cmocka_unit_test(a_preempted_sequence_goes_on_from_a_snapshot),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
