/* The watchdog's verdict, in simulated time. */
#include "unit.h"

#include "supervise/verdict.h"

static const double stall_s = 3, start_s = 120, look_s = 0.05;

typedef struct World {
    Watch watch;
    Snapshot now;
    double time;
    Verdict verdict;
} World;

static World new_world(Stage stage, int rank_count) {
    return (World){
        .watch = {.start_timeout_s = start_s, .stall_timeout_s = stall_s, .time = 1000},
        .now = {.stage = stage, .was_ready = stage == STAGE_SERVING, .rank_count = rank_count},
        .time = 1000,
    };
}

static Condition look_after(World *world, double seconds) {
    world->time += seconds;
    world->verdict = verdict_next(&world->watch, &world->now, world->time);
    return world->verdict.condition;
}

/* Looks regularly, bumping `moving` each time. Returns when the first fault came, or -1. */
static double watch_for(World *world, double seconds, uint64_t *moving) {
    for (int looks = 1; looks * look_s <= seconds; looks++) {
        if (moving)
            ++*moving;
        if (look_after(world, look_s) == CONDITION_FAULT)
            return looks * look_s;
    }
    return -1;
}

static void assert_fault_at(World *world, double timeout_s, FaultCause cause, uint64_t *moving) {
    double time = watch_for(world, 1000, moving);
    assert_true(time > timeout_s - 1e-6 && time <= timeout_s + 3 * look_s);
    assert_int_equal(world->verdict.cause, cause);
}

static void an_idle_daemon_is_sound(void **state) {
    World world = new_world(STAGE_SERVING, 2);
    assert_true(watch_for(&world, 3600, NULL) < 0);
    assert_int_equal(world.verdict.condition, CONDITION_SOUND);
}

static void a_slow_step_is_no_stall_while_any_rank_moves(void **state) {
    World world = new_world(STAGE_SERVING, 2);
    world.now.engine.begun = world.now.ranks[0].begun = world.now.ranks[1].begun = 1;
    assert_true(watch_for(&world, 600, &world.now.ranks[1].ticks) < 0);
    assert_true(watch_for(&world, 600, &world.now.ranks[0].entered) < 0);
    assert_true(watch_for(&world, 600, &world.now.ranks[0].left) < 0);
    assert_fault_at(&world, stall_s, FAULT_STALL, NULL);
}

static void a_busy_loop_or_more_work_does_not_hide_a_stall(void **state) {
    World world = new_world(STAGE_SERVING, 2);
    world.now.ranks[0].begun = 1;
    assert_fault_at(&world, stall_s, FAULT_STALL, &world.now.loop.ticks);
    world = new_world(STAGE_SERVING, 2);
    assert_fault_at(&world, stall_s, FAULT_STALL, &world.now.ranks[0].begun);
}

static void idle_time_does_not_count_against_new_work(void **state) {
    World world = new_world(STAGE_SERVING, 1);
    watch_for(&world, 100, NULL);
    world.now.ranks[0].begun = 1;
    assert_fault_at(&world, stall_s, FAULT_STALL, NULL);
}

static void a_stall_is_suspect_from_half_its_timeout(void **state) {
    World world = new_world(STAGE_SERVING, 1);
    world.now.ranks[0].begun = 1;
    watch_for(&world, stall_s / 2 - 0.1, NULL);
    assert_int_equal(world.verdict.condition, CONDITION_SOUND);
    watch_for(&world, 0.3, NULL);
    assert_int_equal(world.verdict.condition, CONDITION_SUSPECT);
    world.now.ranks[0].ticks++;
    assert_int_equal(look_after(&world, look_s), CONDITION_SOUND);
}

static void being_stopped_or_starved_is_no_fault(void **state) {
    World world = new_world(STAGE_SERVING, 2);
    world.now.loop.begun = world.now.engine.begun = world.now.ranks[0].begun = 1;
    look_after(&world, look_s);
    for (int stop = 0; stop < 5; stop++)
        assert_int_equal(look_after(&world, 3600), CONDITION_SOUND);
}

static void a_starved_watchdog_still_finds_a_stall(void **state) {
    World world = new_world(STAGE_SERVING, 1);
    world.now.ranks[0].begun = 1;
    for (int look = 0; look < 25; look++)
        look_after(&world, 1);
    assert_int_equal(world.verdict.condition, CONDITION_FAULT);
}

static void the_loop_and_the_engine_are_judged_by_themselves(void **state) {
    World world = new_world(STAGE_SERVING, 1);
    world.now.loop.begun = 1;
    assert_fault_at(&world, stall_s, FAULT_LOOP_HANG, &world.now.ranks[0].ticks);
    world = new_world(STAGE_SERVING, 1);
    world.now.engine.begun = 1;
    assert_fault_at(&world, stall_s, FAULT_ENGINE_HANG, &world.now.loop.ticks);
    assert_int_equal(world.verdict.rank, NO_RANK);
}

static void start_up_has_its_own_timeout_which_progress_renews(void **state) {
    World world = new_world(STAGE_STARTING, 2);
    world.now.ranks[0].begun = 1;
    assert_true(watch_for(&world, 3600, &world.now.ranks[0].ticks) < 0);
    assert_true(world.verdict.has_advanced);
    assert_fault_at(&world, start_s, FAULT_STALL, NULL);
    assert_false(world.verdict.has_advanced);
}

static void a_start_in_which_nobody_has_work_is_bounded_too(void **state) {
    World world = new_world(STAGE_STARTING, 0);
    assert_fault_at(&world, start_s, FAULT_ENGINE_HANG, &world.now.loop.finished);
}

static void a_quiet_spell_before_ready_is_forgiven_after_it(void **state) {
    World world = new_world(STAGE_STARTING, 1);
    world.now.ranks[0].begun = 1;
    watch_for(&world, 60, NULL);
    world.now.stage = STAGE_SERVING;
    world.now.was_ready = true;
    assert_fault_at(&world, stall_s, FAULT_STALL, NULL);
}

static void a_shutdown_may_wait_but_its_ranks_may_not_stall(void **state) {
    World world = new_world(STAGE_SERVING, 1);
    world.now.stage = STAGE_STOPPING;
    world.now.loop.begun = world.now.engine.begun = 1;
    assert_true(watch_for(&world, 600, NULL) < 0);
    world.now.ranks[0].begun = 1;
    assert_fault_at(&world, stall_s, FAULT_STALL, NULL);
}

static void blame_goes_to_the_rank_that_fell_behind(void **state) {
    static const struct {
        Stage stage;
        Counters ranks[3]; /* begun, finished, ticks, entered, left */
        int blamed;
        const char *words;
    } cases[] = {
        {STAGE_SERVING,
         {{5, 4, 0, 41, 40}, {5, 4, 0, 41, 40}, {5, 4, 0, 40, 40}},
         2,
         "rank 2 has not entered collective 41"},
        {STAGE_SERVING,
         {{5, 4, 0, 40, 40}, {5, 4, 0, 41, 40}, {5, 4, 0, 41, 40}},
         0,
         "rank 0 has not entered"},
        {STAGE_SERVING,
         {{5, 4, 0, 41, 40}, {5, 5, 0, 40, 40}, {5, 4, 0, 41, 40}},
         1,
         "rank 1 has not entered"},
        {STAGE_SERVING,
         {{5, 5, 0, 50, 50}, {5, 4, 0, 50, 50}, {5, 5, 0, 50, 50}},
         1,
         "rank 1 has not finished"},
        {STAGE_SERVING,
         {{6, 5, 0, 50, 50}, {6, 5, 0, 50, 50}, {6, 4, 0, 50, 50}},
         2,
         "rank 2 has not finished"},
        {STAGE_SERVING, {{5, 4, 0, 50, 50}, {5, 4, 0, 50, 49}, {5, 4, 0, 50, 50}}, 1, "rank 1"},
        {STAGE_SERVING,
         {{5, 4, 0, 41, 40}, {5, 4, 0, 41, 40}, {5, 4, 0, 41, 40}},
         NO_RANK,
         "level, at collective 41"},
        {STAGE_STARTING, {{1, 1, 0, 0, 0}, {1, 0, 0, 1, 1}, {1, 1, 0, 0, 0}}, 1, "during start-up"},
        {STAGE_STARTING, {{1, 0, 0, 1, 0}, {1, 0, 0, 1, 0}, {1, 0, 0, 1, 0}}, NO_RANK, "NCCL_P2P_DISABLE=1"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        World world = new_world(cases[i].stage, 3);
        memcpy(world.now.ranks, cases[i].ranks, sizeof cases[i].ranks);
        watch_for(&world, 1000, NULL);
        assert_int_equal(world.verdict.rank, cases[i].blamed);
        assert_contains(world.verdict.message, cases[i].words);
    }
}

static void while_loading_the_rank_that_fell_silent_first_is_blamed(void **state) {
    World world = new_world(STAGE_STARTING, 2);
    world.now.ranks[0].begun = world.now.ranks[1].begun = 1;
    watch_for(&world, 5, &world.now.ranks[1].ticks);
    watch_for(&world, 5, &world.now.ranks[0].ticks);
    assert_fault_at(&world, start_s, FAULT_STALL, NULL);
    assert_int_equal(world.verdict.rank, 1);
    assert_null(strstr(world.verdict.message, "NCCL_P2P_DISABLE"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_idle_daemon_is_sound),
        cmocka_unit_test(a_slow_step_is_no_stall_while_any_rank_moves),
        cmocka_unit_test(a_busy_loop_or_more_work_does_not_hide_a_stall),
        cmocka_unit_test(idle_time_does_not_count_against_new_work),
        cmocka_unit_test(a_stall_is_suspect_from_half_its_timeout),
        cmocka_unit_test(being_stopped_or_starved_is_no_fault),
        cmocka_unit_test(a_starved_watchdog_still_finds_a_stall),
        cmocka_unit_test(the_loop_and_the_engine_are_judged_by_themselves),
        cmocka_unit_test(start_up_has_its_own_timeout_which_progress_renews),
        cmocka_unit_test(a_start_in_which_nobody_has_work_is_bounded_too),
        cmocka_unit_test(a_quiet_spell_before_ready_is_forgiven_after_it),
        cmocka_unit_test(a_shutdown_may_wait_but_its_ranks_may_not_stall),
        cmocka_unit_test(blame_goes_to_the_rank_that_fell_behind),
        cmocka_unit_test(while_loading_the_rank_that_fell_silent_first_is_blamed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
