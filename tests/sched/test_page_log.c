/* The page log: schedulers that are killed at any moment, and their successors, on one simulated cache. */
#include <xxhash.h>

#include "sched/world.h"
#include "tpd/page_log.h"

enum {
    LONGEST = 150,
    STEP_TOKENS = 64,
};

/* A world with what outlives its scheduler. */
typedef struct Life {
    World *world;
    void *memory;
    size_t memory_bytes;
    uint64_t stamps[GROUP_COUNT][MAX_BLOCKS * MAX_PAGES_IN_BLOCK];
    PageLog *log;
    UnitList lists[STEPS_IN_FLIGHT];
    int restored;
    int refused;
} Life;

static Life *life_new(SchedulerLimits limits, unsigned seed) {
    Life *life = allocate(1, sizeof *life);
    life->world = world_new(limits, seed);
    life->memory_bytes = page_log_size(&limits.layout, limits.blocks);
    life->memory = allocate(1, life->memory_bytes);
    life->log = page_log_open(life->world->scheduler, life->memory);
    return life;
}

static void life_free(Life *life) {
    world_free(life->world);
    page_log_free(life->log);
    free(life->memory);
    free(life);
}

static uint64_t checksum(const Life *life, KeyedUnit unit) {
    const SimulatedCache *cache = &life->world->cache;
    int per_block = MAX(units_per_block(&cache->limits.layout, unit.group), 1);
    int block = unit.number / per_block;
    const Entry *entries = &cache->entries[block][(size_t)(unit.number % per_block) * PAGE_TOKENS];
    uint64_t sum = unit.seed + cache->owners[block];
    for (int i = 0; i < (unit.group == STATE_GROUP ? 1 : PAGE_TOKENS); i++)
        sum = XXH3_64bits_withSeed(&entries[i], offsetof(Entry, is_spoilt), sum);
    return sum;
}

static void stamp(Life *life, const UnitList *list) {
    for (const KeyedUnit *unit = list->units; unit < list->units + list->count; unit++)
        life->stamps[unit->group][unit->number] = checksum(life, *unit);
}

/* ---- The engine's part */

static bool begin_step(Life *life) {
    UnitList *list = &life->lists[life->world->planned % STEPS_IN_FLIGHT];
    if (!plan(life->world))
        return false;
    page_log_take_due(life->log, list);
    stamp(life, list);
    return true;
}

static bool end_step(Life *life) {
    const UnitList *list = &life->lists[life->world->finished % STEPS_IN_FLIGHT];
    if (!finish(life->world))
        return false;
    page_log_confirm(life->log, list);
    return true;
}

static void run_until_idle(Life *life) {
    while (begin_step(life) || end_step(life) || life->world->clock < life->world->last_mask_at)
        assert_in_range(life->world->planned, 0, 100000);
    page_log_take_due(life->log, life->lists);
    stamp(life, life->lists);
    page_log_confirm(life->log, life->lists);
}

/* ---- Restarts */

/* The steps in flight have computed rubbish, as after an abort, and have stamped it like anything else. */
static void abort_steps(Life *life) {
    World *world = life->world;
    for (int number = world->finished; number < world->planned; number++) {
        const Step *step = world->steps[number % STEPS_IN_FLIGHT];
        for (int row = 0; row < step->token_count; row++)
            for (int group = 0; group < world->limits.layout.page_group_count; group++)
                entry_at(&world->cache, group, step->tokens[row].kv_index[group], true)->hash++;
        for (int i = 0; i < step->sequence_count && world->limits.layout.has_states; i++)
            if (step->sequences[i].state_after != NO_STATE)
                entry_at(&world->cache, STATES, step->sequences[i].state_after, true)->hash++;
        stamp(life, &life->lists[number % STEPS_IN_FLIGHT]);
    }
}

static void resume(World *world, Client *client) {
    Job *job = &client->job;
    job->generated_count += client->length - job->token_count;
    job->score_from = job->token_count = client->scored = client->length;
    job->resumed = true;
    scheduler_add(world->scheduler, job_copy(job));
}

static void restart(Life *life) {
    World *world = life->world;
    /* A process that is killed releases nothing. */
    AUTO_FREE void *left = duplicate(life->memory, 1, life->memory_bytes);
    scheduler_free(world->scheduler);
    page_log_free(life->log);
    memcpy(life->memory, left, life->memory_bytes);

    world->scheduler = scheduler_new(world->limits, &world->masks);
    world->planned = world->edited = world->finished = 0;
    life->log = page_log_open(world->scheduler, life->memory);
    size_t count;
    AUTO_FREE KeyedUnit *units = page_log_read(life->log, &count);
    for (const KeyedUnit *unit = units; unit < units + count; unit++) {
        bool is_intact = life->stamps[unit->group][unit->number] == checksum(life, *unit);
        ++*(page_log_restore(life->log, *unit, is_intact) ? &life->restored : &life->refused);
    }
    for (Client *client = world->clients; client < world->clients + world->client_count; client++)
        if (!client->over)
            resume(world, client);
}

/* ---- At random. The world checks every position that a step reads, and every token. */

typedef enum Harm {
    HARM_KILL,
    HARM_ABORT,
    HARM_FLIP, /* bits of the log and of the cache */
} Harm;

static void flip_bits(Life *life) {
    World *world = life->world;
    for (int i = 0; i < 3; i++) {
        ((char *)life->memory)[choose(world, 0, (int)life->memory_bytes - 1)] ^= 1 << choose(world, 0, 7);
        world->cache.entries[choose(world, 0, world->limits.blocks - 1)][choose(world, 0, 1) * 20].hash ^= 4;
    }
}

static void submit_at_random(World *world) {
    int count = choose(world, 1, LONGEST - 1), length = choose(world, count + 1, LONGEST);
    const Client *earlier = &world->clients[choose(world, 0, world->client_count)];
    if (earlier->length > 0 && choose(world, 0, 1))
        submit_after(world, earlier, MIN(earlier->length, count), count, length - count);
    else
        submit(world, (Job){.token_count = count,
                            .max_length = length,
                            .bias_count = choose(world, 0, 3) == 0,
                            .cache_salt.bytes[31] = choose(world, 0, 3) == 0});
}

static SchedulerLimits cramped(int seed) {
    PageGroup full = {.pages_per_block = 1 + seed % 7}, window = {2 + seed * 7 % 70, 1 + seed % 3};
    const CacheLayout layouts[] = {
        roomy.layout,      {1, {window}, false},      {2, {window, full}, false},
        {1, {full}, true}, {2, {full, window}, true},
    };
    const DraftPolicy drafts[] = {{0}, {0}, {.max_tokens = 5}, {.max_tokens = 3, .has_weights = true}};
    SchedulerLimits limits = roomy;
    limits.layout = layouts[seed % COUNT_OF(layouts)];
    limits.drafts = drafts[seed % COUNT_OF(drafts)];
    limits.samples = 24;
    limits.tokens = 24 + seed % 3 * 20;
    limits.edit_words = 9000;
    limits.blocks = 2 + seed % 11;
    for (int i = 0; i < limits.layout.page_group_count; i++)
        limits.blocks += (int)divide_up(most_pages_held(limits.layout.page_groups[i], LONGEST, limits.tokens),
                                        limits.layout.page_groups[i].pages_per_block);
    return limits;
}

typedef struct Totals {
    int restarts, restored, refused;
    uint64_t preemptions;
} Totals;

static Totals run_lives(Harm harm) {
    Totals totals = {0};
    for (int seed = 0; seed < 40; seed++) {
        Life *life = life_new(cramped(seed), seed + 100 * harm);
        World *world = life->world;
        world->longest_mask = seed % 3;
        while (world->client_count < MAX_JOBS) {
            int action = choose(world, 0, 99);
            if (action < 2) {
                submit_at_random(world);
            } else if (action == 2) {
                if (harm == HARM_ABORT)
                    abort_steps(life);
                if (harm == HARM_FLIP)
                    flip_bits(life);
                totals.preemptions += scheduler_load(world->scheduler).preemptions;
                totals.restarts++;
                restart(life);
            } else if (action % 2) {
                begin_step(life);
            } else {
                end_step(life);
            }
        }
        run_until_idle(life);
        run_to_the_end(world);
        totals.restored += life->restored;
        totals.refused += life->refused;
        life_free(life);
    }
    assert_true(totals.restarts > 500 && totals.restored > 5000 && totals.preemptions > 30);
    return totals;
}

static void whatever_the_log_names_after_a_kill_is_intact(void **state) {
    assert_int_equal(run_lives(HARM_KILL).refused, 0);
}

/* Nor does any step write to what is logged. */
static void nothing_of_an_aborted_step_is_used(void **state) {
    assert_int_equal(run_lives(HARM_ABORT).refused, 0);
}

static void flipped_bits_cost_only_their_entries(void **state) {
    Totals totals = run_lives(HARM_FLIP);
    assert_in_range(totals.refused, 500, totals.restored / 2);
}

/* ---- What is left to compute again */

/* The cache is full of other text, as it is after an hour's work, so whatever gives way is soon written over.
 */
static int lost_by_kill(CacheLayout layout, int prompt, int steps) {
    SchedulerLimits limits = roomy;
    limits.layout = layout;
    limits.tokens = STEP_TOKENS;
    limits.blocks = limits.idle_blocks = 24;
    Life *life = life_new(limits, 1);
    for (int i = 0; i < 16; i++)
        submit_after(life->world, NULL, 0, 65, 1);
    run_until_idle(life);

    Client *client = submit_after(life->world, NULL, 0, prompt, prompt < 100 ? 160 : 1);
    for (int end = life->world->planned + steps; life->world->planned < end;)
        assert_true(begin_step(life) || end_step(life));
    int length = client->length;
    restart(life);
    run_until_idle(life);
    int lost = length - client->cached;
    life_free(life);
    return lost;
}

static void a_stream_loses_only_its_last_pages_whenever_it_is_killed(void **state) {
    const CacheLayout layouts[] = {
        roomy.layout, {1, {{0, 1}}, true}, {1, {{40, 1}}, false}, {2, {{40, 2}, {0, 3}}, false}};
    for (size_t i = 0; i < COUNT_OF(layouts); i++)
        for (int steps = 120; steps < 120 + 2 * PAGE_TOKENS; steps++)
            assert_in_range(lost_by_kill(layouts[i], 70, steps), 1, PAGE_TOKENS + STEPS_IN_FLIGHT + 1);
}

static void a_prompt_loses_only_the_steps_in_flight_even_behind_a_window(void **state) {
    const CacheLayout layout = {1, {{40, 1}}, false};
    for (int steps = 3; steps < 8; steps++)
        assert_int_equal(lost_by_kill(layout, 500, steps), 500 - (steps - STEPS_IN_FLIGHT) * STEP_TOKENS);
}

static int cached_after_restart(Life *life, const Client *client) {
    restart(life);
    Client *next = submit_after(life->world, client, client->length, client->length + 1, 1);
    run_until_idle(life);
    return next->cached;
}

static void a_finished_answer_is_kept_to_its_last_page(void **state) {
    for (int has_states = 0; has_states < 2; has_states++) {
        SchedulerLimits limits = roomy;
        limits.layout.has_states = has_states;
        Life *life = life_new(limits, 1);
        Client *client = submit(life->world, (Job){.token_count = 40, .max_length = 81});
        run_until_idle(life);
        restart(life);
        assert_int_equal(cached_after_restart(life, client), 80);
        life_free(life);
    }
}

static void the_longest_unused_still_gives_way_first_and_from_its_end(void **state) {
    SchedulerLimits limits = roomy;
    limits.blocks = limits.idle_blocks = 12;
    Life *life = life_new(limits, 1);
    Client *clients[3];
    for (int i = 0; i < 2; i++) {
        clients[i] = submit_after(life->world, NULL, 0, 4 * PAGE_TOKENS, 1);
        run_until_idle(life);
    }
    assert_int_equal(cached_after_restart(life, clients[0]), 4 * PAGE_TOKENS);

    restart(life);
    clients[2] = submit_after(life->world, NULL, 0, 5 * PAGE_TOKENS, 1); /* one more than is free */
    run_until_idle(life);
    assert_int_equal(cached_after_restart(life, clients[0]), 4 * PAGE_TOKENS);
    assert_int_equal(cached_after_restart(life, clients[1]),
                     2 * PAGE_TOKENS); /* and one for that next turn */
    life_free(life);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(whatever_the_log_names_after_a_kill_is_intact),
        cmocka_unit_test(nothing_of_an_aborted_step_is_used),
        cmocka_unit_test(flipped_bits_cost_only_their_entries),
        cmocka_unit_test(a_stream_loses_only_its_last_pages_whenever_it_is_killed),
        cmocka_unit_test(a_prompt_loses_only_the_steps_in_flight_even_behind_a_window),
        cmocka_unit_test(a_finished_answer_is_kept_to_its_last_page),
        cmocka_unit_test(the_longest_unused_still_gives_way_first_and_from_its_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
