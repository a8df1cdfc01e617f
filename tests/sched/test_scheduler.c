/* The scheduler: that every job gets its own text whatever happens around it. */
#include "sched/world.h"

enum {
    LONGEST = 150
};

/* Goes on from some of an earlier job's text, or from all of it, as a conversation does. A few overflow. */
static void follow_another(World *world, int32_t *tokens, int count, bool may_overflow) {
    const Client *earlier = &world->clients[choose(world, 0, world->client_count - 1)];
    int common = choose(world, 0, 1) ? earlier->length : choose(world, 0, earlier->length);
    for (int i = 0; i < count; i++)
        tokens[i] = i < common ? earlier->tokens[i] : choose(world, 0, OVERFLOWING - 1);
    if (may_overflow && choose(world, 0, 3) == 0)
        tokens[choose(world, count / 2, count - 1)] = OVERFLOWING;
}

static void submit_at_random(World *world, bool may_overflow) {
    int32_t tokens[LONGEST];
    int count = choose(world, 1, LONGEST - 1);
    int score_from = choose(world, 0, 3) ? count : choose(world, 1, count);
    bool follows = world->client_count > 0 && choose(world, 0, 1);
    if (follows)
        follow_another(world, tokens, count, may_overflow);
    submit(world, (Job){.tokens = follows ? tokens : NULL,
                        .token_count = count,
                        .max_length = choose(world, score_from < count ? count : count + 1, LONGEST),
                        .score_from = score_from,
                        .generated_count = choose(world, 0, count - 1) / 2,
                        .bias_count = choose(world, 0, 1),
                        .end_token_count = choose(world, 0, 1),
                        .cache_salt.bytes[31] = choose(world, 0, 7) == 0,
                        .priority = choose(world, 0, 7) == 0 ? choose(world, -1, 1) : 0,
                        .resumed = choose(world, 0, 15) == 0,
                        .alone = choose(world, 0, 9) == 0});
}

/* The lower the pace, the more jobs pile up. */
static void act_at_random(World *world, int pace, bool may_overflow) {
    int action = choose(world, 0, pace);
    if (action < 3) {
        submit_at_random(world, may_overflow);
    } else if (action == 3 && world->client_count > 0) {
        Client *client = &world->clients[choose(world, 0, world->client_count - 1)];
        scheduler_cancel(world->scheduler, client->job.id);
        client->over = true;
    } else if (action % 2) {
        plan(world);
    } else {
        finish(world);
    }
}

typedef struct Totals {
    uint64_t preemptions;
    uint64_t hits;
    int failures;
    int late_masks;
    uint64_t accepted;
    int slips;
} Totals;

typedef enum Shape {
    DENSE,
    WINDOWED,
    MIXED,
    HYBRID,
    MIXED_HYBRID,
    SHAPE_COUNT,
} Shape;

static CacheLayout layout_of(Shape shape, int seed) {
    PageGroup full = {.pages_per_block = 1 + seed % 8}, window = {2 + seed * 7 % 70, 1 + seed % 3};
    const CacheLayout layouts[] = {
        [DENSE] = roomy.layout,
        [WINDOWED] = {1, {{window.window, 1}}, false},
        [MIXED] = {2, {window, full}, false},
        [HYBRID] = {1, {full}, true},
        [MIXED_HYBRID] = {2, {full, window}, true},
    };
    return layouts[shape];
}

/* What the longest job needs when it is alone. */
static int fewest_blocks(CacheLayout layout, int step_tokens) {
    int64_t blocks = layout.has_states;
    for (int i = 0; i < layout.page_group_count; i++)
        blocks += divide_up(most_pages_held(layout.page_groups[i], LONGEST, step_tokens),
                            layout.page_groups[i].pages_per_block);
    return (int)blocks;
}

static Totals run_worlds(Shape shape, bool may_overflow, DraftPolicy drafts) {
    Totals totals = {0};
    for (int seed = 0; seed < 48; seed += drafts.max_tokens ? 5 : 1) {
        int sequences = 1 + seed % 23,
            samples = sequences + seed % 5 + (drafts.max_tokens ? seed % 4 * 20 : 0);
        SchedulerLimits limits = {
            .tokens = samples + seed % 7 * 20,
            .samples = samples,
            .sequences = sequences,
            .layout = layout_of(shape, seed),
            .idle_blocks = seed % 30,
            .prefix_cache = seed % 3 > 0,
            .vocabulary = VOCABULARY,
            .edit_words = 160 + seed % 5 * (drafts.max_tokens ? 900 : 200),
            .drafts = drafts,
        };
        limits.blocks = fewest_blocks(limits.layout, limits.tokens) + seed / 3 % 4 * (seed % 11);
        World *world = world_new(limits, seed);
        world->longest_mask = seed / 2 % 2 * (seed % 7);
        while (world->client_count < MAX_JOBS)
            act_at_random(world, seed % 13 < 9 ? 29 : 299, may_overflow);
        run_to_the_end(world);
        totals.preemptions += scheduler_load(world->scheduler).preemptions;
        totals.hits += scheduler_load(world->scheduler).prefix_hits;
        totals.late_masks += world->late_masks;
        totals.accepted += scheduler_load(world->scheduler).accepted;
        totals.slips += world->slips;
        for (int i = 0; i < MAX_JOBS; i++)
            totals.failures += world->clients[i].failed;
        world_free(world);
    }
    return totals;
}

static void every_job_gets_its_own_text_under_any_pressure(void **state) {
    for (Shape shape = 0; shape < SHAPE_COUNT; shape++) {
        Totals totals = run_worlds(shape, false, (DraftPolicy){0});
        assert_true(totals.preemptions > 100 && totals.hits > 3000 && totals.late_masks > 3000);
    }
}

static void an_overflow_fails_no_job_but_its_own(void **state) {
    for (Shape shape = 0; shape < SHAPE_COUNT; shape++)
        assert_true(run_worlds(shape, true, (DraftPolicy){0}).failures > 40);
}

static void drafts_change_no_text_under_any_pressure(void **state) {
    const DraftPolicy policies[] = {{.max_tokens = MAX_DRAFTS},
                                    {.max_tokens = 3, .has_weights = true},
                                    {.max_tokens = 7, .has_weights = true, .block = 8}};
    for (Shape shape = 0; shape < SHAPE_COUNT; shape++) {
        for (size_t i = 0; i < COUNT_OF(policies); i++) {
            Totals totals = run_worlds(shape, (shape + i) % 2, policies[i]);
            assert_true(totals.preemptions > 0 && totals.late_masks > 100);
            assert_true(totals.accepted > 500 && totals.slips > 100);
        }
    }
}

static void a_long_prompt_goes_in_chunks_beside_the_streams(void **state) {
    World *world = world_new(roomy, 1);
    Client *stream = submit(world, (Job){.token_count = 1, .max_length = 100});
    assert_true(plan(world) && finish(world));
    Client *prompt = submit(world, (Job){.token_count = 140, .max_length = 141});
    while (!prompt->over) {
        int before = stream->length;
        assert_true(plan(world) && finish(world));
        assert_int_equal(stream->length, before + 1);
    }
    assert_int_equal(world->planned, 1 + divide_up(140, roomy.tokens - 1));
    world_free(world);
}

static void the_next_step_is_planned_before_its_token_is_known(void **state) {
    World *world = world_new(roomy, 1);
    submit(world, (Job){.token_count = 3, .max_length = 10});
    assert_true(plan(world) && plan(world));
    assert_int_equal(world->step->tokens[0].id, NO_TOKEN);
    world_free(world);
}

static void a_suspect_shares_no_step_until_it_has_decoded(void **state) {
    World *world = world_new(roomy, 1);
    submit(world, (Job){.token_count = 5, .max_length = 50});
    Client *suspect = submit(world, (Job){.token_count = 40, .max_length = 50, .alone = true});
    while (suspect->length < 40 + SUSPECT_TOKENS) {
        while (plan(world)) {
            assert_int_equal(world->step->sequence_count, 1);
            assert_int_equal(world->ids[0], suspect->job.id);
        }
        assert_true(finish(world));
    }
    assert_true(plan(world));
    assert_int_equal(world->step->sequence_count, 2);
    run_to_the_end(world);
    world_free(world);
}

static void whole_pages_of_an_earlier_conversation_are_reused(void **state) {
    World *world = world_new(roomy, 1);
    int32_t prompt[MAX_LENGTH] = {1, 2, 3};
    assert_int_equal(cached_of(world, prompt, 64), 0);
    assert_int_equal(cached_of(world, prompt, 64), 48); /* the last row must run, for its logits */
    assert_int_equal(cached_of(world, world->clients[0].tokens, 84), 80);
    prompt[20] = 9;
    assert_int_equal(cached_of(world, prompt, 64), 16);
    for (prompt[0] = 10; prompt[0] < 14; prompt[0]++)
        assert_int_equal(cached_of(world, prompt, 100), 0);
    assert_int_equal(cached_of(world, world->clients[0].tokens, 84), 0); /* pushed out by now */
    world_free(world);
}

static void only_jobs_with_the_same_salt_share_pages(void **state) {
    World *world = world_new(roomy, 1);
    int32_t prompt[MAX_LENGTH] = {1, 2, 3};
    const int salts[] = {0, 1, 1, 2, 0}, cached[] = {0, 0, 32, 0, 32};
    for (size_t i = 0; i < COUNT_OF(salts); i++) {
        Client *client = submit(
            world,
            (Job){.tokens = prompt, .token_count = 40, .max_length = 41, .cache_salt.bytes[0] = salts[i]});
        run_to_the_end(world);
        assert_int_equal(client->cached, cached[i]);
    }
    world_free(world);
}

static void check_that_an_overflow_leaves_nothing(bool has_states, bool cancelled) {
    SchedulerLimits limits = roomy;
    limits.layout.has_states = has_states;
    World *world = world_new(limits, 1);
    int32_t prompt[MAX_LENGTH] = {1, 2, 3, [59] = OVERFLOWING};
    Client *broken = submit(world, (Job){.tokens = prompt, .token_count = 60, .max_length = 70});
    while (plan(world) && world->step->sample_count == 0)
        finish(world);
    if (cancelled) {
        scheduler_cancel(world->scheduler, broken->job.id);
        broken->over = true;
    }
    run_to_the_end(world);
    assert_int_equal(broken->failed, !cancelled);
    assert_int_equal(cached_of(world, prompt, 58), 0);
    assert_int_not_equal(cached_of(world, prompt, 58), 0);
    world_free(world);
}

static void what_gave_a_nan_is_not_reused_even_if_its_job_was_cancelled(void **state) {
    for (int has_states = 0; has_states <= 1; has_states++) {
        check_that_an_overflow_leaves_nothing(has_states, false);
        check_that_an_overflow_leaves_nothing(has_states, true);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_job_gets_its_own_text_under_any_pressure),
        cmocka_unit_test(an_overflow_fails_no_job_but_its_own),
        cmocka_unit_test(drafts_change_no_text_under_any_pressure),
        cmocka_unit_test(a_long_prompt_goes_in_chunks_beside_the_streams),
        cmocka_unit_test(the_next_step_is_planned_before_its_token_is_known),
        cmocka_unit_test(a_suspect_shares_no_step_until_it_has_decoded),
        cmocka_unit_test(whole_pages_of_an_earlier_conversation_are_reused),
        cmocka_unit_test(only_jobs_with_the_same_salt_share_pages),
        cmocka_unit_test(what_gave_a_nan_is_not_reused_even_if_its_job_was_cancelled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
