/* Gemma 4 31B's cache at its real size, with no device: what a long stream holds, and what it leaves of
 * others'.
 */
#include <stdlib.h>

#include "model/cache_groups.h"
#include "tpd/sched.h"
#include "unit.h"

enum {
    WINDOW = 1024,
    STEP_TOKENS = 2048,
    LONGEST = 102400,
    WINDOWED_TOKEN_BYTES = 800 << 10,
    GLOBAL_TOKEN_BYTES = 80 << 10,
    ANSWER_TOKEN = 5,
};

typedef struct Rig {
    Scheduler *scheduler;
    size_t block_bytes;
    Step *step;
    uint64_t jobs;
    int32_t tokens[LONGEST];
} Rig;

static int open_rig(void **state) {
    static const AttentionSpec windowed = {.heads = 32, .kv_heads = 16, .head_size = 256, .window = WINDOW};
    static const AttentionSpec global = {.heads = 32, .kv_heads = 4, .head_size = 512};
    AUTO_FREE Architecture *model = allocate(1, sizeof *model);
    for (model->layer_count = 0; model->layer_count < 60; model->layer_count++)
        model->layers[model->layer_count].attention = model->layer_count % 6 < 5 ? windowed : global;
    ModelMemory memory = {0};
    free(map_cache(model, 1, TYPE_BF16, &memory).places);

    int blocks = (int)(((size_t)20 << 30) / memory.block); /* less than a quarter of 100,000 whole tokens */
    const SchedulerLimits limits = {
        .tokens = STEP_TOKENS,
        .samples = 1,
        .sequences = 1,
        .layout = memory.layout,
        .blocks = blocks,
        .idle_blocks = blocks,
        .prefix_cache = true,
        .vocabulary = 10,
    };
    Rig *rig = *state = allocate(1, sizeof *rig);
    rig->scheduler = scheduler_new(limits, NULL);
    rig->block_bytes = memory.block;
    rig->step = allocate(1, step_size((size_t)MAX_PAGE_GROUPS * LONGEST / PAGE_TOKENS));
    return 0;
}

static int close_rig(void **state) {
    Rig *rig = *state;
    scheduler_free(rig->scheduler);
    free(rig->step);
    free(rig);
    return 0;
}

static void check_held(const Rig *rig, int prompt) {
    const StepSequence *sequence = &rig->step->sequences[0];
    double held = scheduler_load(rig->scheduler).blocks_used * (double)rig->block_bytes;
    double windowed =
        held - (double)round_up(MAX(sequence->length, prompt), PAGE_TOKENS) * GLOBAL_TOKEN_BYTES;
    int rows = sequence->length > prompt ? 1 : STEP_TOKENS;
    assert_in_range(windowed / WINDOWED_TOKEN_BYTES + 0.5, MIN(WINDOW, sequence->length),
                    WINDOW + rows + 2 * PAGE_TOKENS);
}

/* Runs a prompt of `common` zeroes and then `own` tokens. Returns how much of it was cached. */
static int run(Rig *rig, int common, int32_t own, int prompt, int answer) {
    for (int i = 0; i < prompt; i++)
        rig->tokens[i] = i < common ? 0 : own;
    const Job job = {.id = rig->jobs++,
                     .tokens = rig->tokens,
                     .token_count = prompt,
                     .max_length = prompt + answer,
                     .score_from = prompt};
    scheduler_add(rig->scheduler, job_copy(&job));
    EventList list = {0};
    for (uint64_t id; scheduler_plan(rig->scheduler, rig->step, &id);) {
        check_held(rig, prompt);
        scheduler_finish(rig->scheduler, &(Sampled){.token.id = ANSWER_TOKEN}, &list);
    }
    AUTO_FREE Event *events = list.events;
    assert_int_equal(list.count, answer);
    assert_int_equal(scheduler_load(rig->scheduler).preemptions, 0);
    return events[0].cached_tokens;
}

static void a_stream_of_100000_tokens_holds_only_its_window_in_the_windowed_layers(void **state) {
    assert_int_equal(run(*state, 0, 1, 100000, 100), 0);
}

static void a_long_prompt_leaves_the_next_turn_of_another_conversation_its_hit(void **state) {
    run(*state, 0, 1, 40000, 2000); /* its next turn drops this reasoning */
    run(*state, 0, 2, 100000, 1);
    assert_int_equal(run(*state, 0, 1, 41000, 1), 40000);
    assert_int_equal(run(*state, 0, 2, 101000, 1), 100000);
}

static void the_window_at_the_end_of_a_shared_system_prompt_stays_once_it_was_missed(void **state) {
    run(*state, 32000, 1, 60000, 1);
    assert_in_range(run(*state, 32000, 2, 60000, 1), 0, 31000);
    assert_int_equal(run(*state, 32000, 3, 60000, 1), 32000);
    assert_int_equal(run(*state, 32000, 4, 60000, 1), 32000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(
            a_stream_of_100000_tokens_holds_only_its_window_in_the_windowed_layers, open_rig, close_rig),
        cmocka_unit_test_setup_teardown(a_long_prompt_leaves_the_next_turn_of_another_conversation_its_hit,
                                        open_rig, close_rig),
        cmocka_unit_test_setup_teardown(
            the_window_at_the_end_of_a_shared_system_prompt_stays_once_it_was_missed, open_rig, close_rig),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
