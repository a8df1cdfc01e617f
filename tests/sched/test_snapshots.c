/* Where sequences with recurrent layers leave snapshots: what later ones find, and what it costs in steps. */
#include "sched/world.h"

/* A state weighs as much as 128 tokens. */
static SchedulerLimits hybrid(int step_tokens, int blocks) {
    SchedulerLimits limits = roomy;
    limits.tokens = step_tokens;
    limits.layout.page_groups[0].pages_per_block = 8;
    limits.layout.has_states = true;
    limits.blocks = limits.idle_blocks = blocks;
    return limits;
}

static World *hybrid_world(int step_tokens, int blocks) {
    return world_new(hybrid(step_tokens, blocks), 1);
}

static void a_prompt_costs_one_more_step_and_hits_from_then_on(void **state) {
    World *world = hybrid_world(512, 4);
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
    SchedulerLimits limits = hybrid(512, 8);
    limits.prefix_cache = false;
    World *world = world_new(limits, 1);
    Client *first = submit_after(world, NULL, 0, 200, 5), *again = submit_after(world, first, 200, 200, 5);
    assert_int_equal(steps_taken(world), 5);
    assert_int_equal(again->cached, 0);
    world_free(world);
}

static void a_turn_that_drops_the_answer_and_the_end_of_the_prompt_hits(void **state) {
    World *world = hybrid_world(512, 8);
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
    World *world = hybrid_world(512, 8);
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
    World *world = hybrid_world(512, 5);
    Client *last = NULL;
    for (int i = 0; i < 5; i++) {
        last = submit_after(world, NULL, 0, 10, 60);
        run_to_the_end(world);
    }
    assert_int_equal(cached_of(world, last->tokens, 70), 64);
    world_free(world);
}

static void a_shared_system_prompt_hits_in_part_and_then_in_full(void **state) {
    World *world = hybrid_world(100, 12);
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
    World *world = hybrid_world(512, 16);
    Client *first = submit_after(world, NULL, 0, 200, 1);
    for (int i = 0; i < 7; i++)
        submit_after(world, first, 200, 200, 1);
    assert_int_equal(steps_taken(world), 2);
    for (int i = 1; i <= 7; i++)
        assert_int_equal(world->clients[i].cached, 176);
    world_free(world);
}

static void many_streams_do_not_push_out_a_prompts_snapshot(void **state) {
    World *world = hybrid_world(512, 24);
    Client *first = submit_after(world, NULL, 0, 100, 1);
    run_to_the_end(world);
    for (int i = 0; i < 8; i++)
        submit_after(world, NULL, 0, 3 + i, 100);
    run_to_the_end(world);
    assert_int_equal(cached_of(world, first->tokens, 100), 80);
    world_free(world);
}

static void states_and_pages_take_the_same_memory_in_turn(void **state) {
    World *world = hybrid_world(512, 6);
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < 7; i++)
            submit_after(world, NULL, 0, 3 + i, 6);
        take_step(world);
        assert_int_equal(world->step->sequence_count, 4); /* a fifth would leave none of them a spare page */
        run_to_the_end(world);

        submit_after(world, NULL, 0, 590, 10); /* five blocks of pages, and a state */
        run_to_the_end(world);
        assert_int_equal(scheduler_load(world->scheduler).preemptions, 0);
    }
    world_free(world);
}

static void a_preempted_sequence_goes_on_from_a_snapshot(void **state) {
    SchedulerLimits limits = hybrid(512, 27);
    limits.layout.page_groups[0].pages_per_block = 1;
    World *world = world_new(limits, 1);
    submit_after(world, NULL, 0, 100, 75);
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
        cmocka_unit_test(states_and_pages_take_the_same_memory_in_turn),
        cmocka_unit_test(a_preempted_sequence_goes_on_from_a_snapshot),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
