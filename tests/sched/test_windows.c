/* Sliding windows: the pages that a sequence holds, and what later ones find of them. */
#include "sched/world.h"

enum {
    WINDOW = 40
};

static World *window_world(int blocks, bool has_full_group) {
    SchedulerLimits limits = roomy;
    limits.layout = (CacheLayout){1 + has_full_group, {{WINDOW, 1}, {0, 2}}, false};
    limits.blocks = limits.idle_blocks = blocks;
    return world_new(limits, 1);
}

static void a_sequence_holds_little_more_than_its_window_at_any_length(void **state) {
    World *world = window_world(MAX_BLOCKS, false);
    Client *client = submit_after(world, NULL, 0, 300, 300);
    while (!client->over) {
        take_step(world);
        int rows = client->length > 301 ? 1 : roomy.tokens;
        assert_in_range(scheduler_load(world->scheduler).blocks_used * PAGE_TOKENS, 0,
                        WINDOW + rows + 2 * PAGE_TOKENS);
    }
    world_free(world);
}

static void sequences_far_longer_than_the_cache_run_side_by_side(void **state) {
    World *world = window_world(11, false);
    submit_after(world, NULL, 0, 300, 300);
    submit_after(world, NULL, 0, 300, 300);
    assert_in_range(steps_taken(world), 300, 340);
    assert_int_equal(scheduler_load(world->scheduler).preemptions, 0);
    world_free(world);
}

static void a_next_turn_hits_though_the_pages_behind_its_window_are_gone(void **state) {
    World *world = window_world(8, false);
    Client *first = submit_after(world, NULL, 0, 400, 20);
    run_to_the_end(world);
    assert_int_equal(cached_of(world, first->tokens, 420), 416);
    assert_int_equal(cached_of(world, first->tokens, 200), 0);
    world_free(world);
}

static void while_there_is_room_any_prefix_hits(void **state) {
    World *world = window_world(MAX_BLOCKS, true);
    Client *first = submit_after(world, NULL, 0, 400, 20);
    run_to_the_end(world);
    assert_int_equal(cached_of(world, first->tokens, 200), 192);
    world_free(world);
}

static void a_hit_is_the_deepest_position_that_both_groups_can_serve(void **state) {
    World *world = window_world(22, true);
    Client *first = submit_after(world, NULL, 0, 400, 1);
    run_to_the_end(world);
    assert_int_equal(cached_of(world, first->tokens, 401), 400);
    /* The full group has all its pages, but the window's early ones made room for them. */
    assert_int_equal(cached_of(world, first->tokens, 100), 0);
    world_free(world);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sequence_holds_little_more_than_its_window_at_any_length),
        cmocka_unit_test(sequences_far_longer_than_the_cache_run_side_by_side),
        cmocka_unit_test(a_next_turn_hits_though_the_pages_behind_its_window_are_gone),
        cmocka_unit_test(while_there_is_room_any_prefix_hits),
        cmocka_unit_test(a_hit_is_the_deepest_position_that_both_groups_can_serve),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
