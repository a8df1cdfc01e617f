/* The division of a GPU's memory. */
#include "engine/start/memory_plan.h"
#include "unit.h"

enum {
    BLOCK = 1 << 20,
    GIB_IN_BLOCKS = 1 << 10,
    WEIGHTS = 10, /* GiB */
};

/* One rank on a GPU of 80 GiB, of which tpd's share is 60. */
static HostSizes host_with(const Config *config, size_t free_gibibytes) {
    HostSizes host = {
        .config = config, .limits = {.tokens = 512, .sequences = 8, .context = 1 << 20}, .rank_count = 1};
    host.ranks[0] = (RankSizes){
        .device = {DEVICE_CUDA, 0},
        .memory = {.free = free_gibibytes << 30, .total = (size_t)80 << 30},
        .needs = {.weights = (size_t)WEIGHTS << 30,
                  .layout = {1, {{0, 1}}, false},
                  .block = BLOCK,
                  .page = BLOCK},
    };
    return host;
}

static MemoryPlan plan_for(const HostSizes *host) {
    MemoryPlan plan;
    bool occupied = false;
    Error error;
    assert_succeeds(plan_memory(host, &plan, &occupied, &error), error);
    return plan;
}

static void another_process_takes_nothing_from_the_share_while_both_fit(void **state) {
    const Config config = {.gpu_memory_fraction = 0.75};
    /* The share less the weights and the 2 GiB that a rank is taken to use already. */
    const int expected = (60 - WEIGHTS - 2) * GIB_IN_BLOCKS - 1;
    for (size_t free_gibibytes = 78; free_gibibytes >= 59; free_gibibytes--) {
        HostSizes host = host_with(&config, free_gibibytes);
        assert_int_equal(plan_for(&host).blocks, expected);
    }
}

static void a_predecessors_memory_is_reported_as_occupied(void **state) {
    const Config config = {.gpu_memory_fraction = 0.75};
    HostSizes host = host_with(&config, 20);
    MemoryPlan plan;
    bool occupied = false;
    Error error;
    assert_false(plan_memory(&host, &plan, &occupied, &error));
    assert_true(occupied);
}

static void an_idle_gpu_is_never_reported_as_occupied(void **state) {
    const Config config = {.gpu_memory_fraction = 0.75};
    HostSizes host = host_with(&config, 0);
    int refusals = 0;
    for (size_t mebibytes = 8 << 10; mebibytes < 20 << 10; mebibytes += 64) {
        host.ranks[0].memory = plan_idle_gpu(mebibytes << 20);
        bool occupied = false;
        refusals += !plan_memory(&host, &(MemoryPlan){0}, &occupied, &(Error){0});
        assert_false(occupied);
    }
    assert_in_range(refusals, 1, 191); /* the sizes cross the edge */
}

static void the_context_is_what_fits_beside_two_states_or_behind_windows(void **state) {
    const Config config = {.gpu_memory_fraction = 0.75};
    HostSizes host = host_with(&config, 78);
    int blocks = plan_for(&host).blocks;
    assert_int_equal(plan_for(&host).context, blocks * PAGE_TOKENS);
    host.ranks[0].needs.layout.has_states = true;
    assert_int_equal(plan_for(&host).context, (blocks - 2) * PAGE_TOKENS);
    /* A window and a step are 1,536 positions: 96 pages, and one more where they start within a page. */
    host.ranks[0].needs.layout = (CacheLayout){2, {{0, 1}, {1024, 1}}, false};
    assert_int_equal(plan_for(&host).context, (blocks - 97) * PAGE_TOKENS);
}

static void a_kept_cache_keeps_its_size_while_the_rest_fits_beside_it(void **state) {
    const Config config = {.gpu_memory_fraction = 0.75};
    HostSizes host = host_with(&config, 78);
    MemoryPlan first = plan_for(&host), next;
    host = host_with(&config, WEIGHTS + 1); /* the cache is missing from what is free */
    assert_true(plan_around_cache(&host, first.blocks, &next));
    assert_memory_equal(&next, &first, sizeof first);
    host = host_with(&config, WEIGHTS);
    assert_false(plan_around_cache(&host, first.blocks, &next));
    host.ranks[0].has_weights = true;
    assert_true(plan_around_cache(&host, first.blocks, &next));
}

static void a_tower_may_shrink_the_cache_but_not_the_context(void **state) {
    Config config = {.gpu_memory_fraction = 0.75};
    HostSizes host = host_with(&config, 78);
    const MemoryPlan bare = plan_for(&host);
    MemoryPlan plan = bare;
    Error error;
    host.ranks[0].tower = (size_t)1 << 30;
    assert_false(plan_with_tower(&host, false, &plan, &error));
    assert_contains(error.message, "would shorten the context");
    assert_true(plan.blocks == bare.blocks && plan.context == bare.context);

    config.images = SWITCH_ON;
    assert_succeeds(plan_with_tower(&host, false, &plan, &error), error);
    assert_int_equal(plan.blocks, bare.blocks - GIB_IN_BLOCKS);

    config.images = SWITCH_AUTO;
    host.limits.context = plan.context;
    assert_succeeds(plan_with_tower(&host, false, &plan, &error), error);
    host.ranks[0].tower = (size_t)50 << 30;
    assert_false(plan_with_tower(&host, false, &plan, &error));
    assert_contains(error.message, "no room");
}

static void a_restart_does_not_put_a_tower_in_the_reserve(void **state) {
    const Config config = {.gpu_memory_fraction = 0.75};
    HostSizes host = host_with(&config, 78);
    MemoryPlan plan = plan_for(&host);
    host.ranks[0].memory.free -= (size_t)plan.blocks * BLOCK;
    host.ranks[0].tower = (size_t)1 << 30;
    assert_false(plan_with_tower(&host, true, &plan, &(Error){0}));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_tower_may_shrink_the_cache_but_not_the_context),
        cmocka_unit_test(a_restart_does_not_put_a_tower_in_the_reserve),
        cmocka_unit_test(another_process_takes_nothing_from_the_share_while_both_fit),
        cmocka_unit_test(a_predecessors_memory_is_reported_as_occupied),
        cmocka_unit_test(an_idle_gpu_is_never_reported_as_occupied),
        cmocka_unit_test(the_context_is_what_fits_beside_two_states_or_behind_windows),
        cmocka_unit_test(a_kept_cache_keeps_its_size_while_the_rest_fits_beside_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
