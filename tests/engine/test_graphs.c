/* Real rank threads on devices that only keep count: which graphs are captured, and never beside a step. */
#include <sched.h>
#include <stdlib.h>

#include "engine/rank_pool.h"
#include "unit.h"

enum {
    RANKS = 3,
    MAX_GRAPHS = 64
};

typedef struct Counting {
    Device device; /* first, so that each points to the other */
    int slowness;  /* in polls and in turns of the scheduler */
    int polls;
    int step_rows;
    int graph_count;
    int graph_rows[MAX_GRAPHS];
} Counting;

static atomic_int running_steps, running_captures, mistakes;
static _Thread_local int recorded_rows;

/* NOLINTBEGIN: the linker chooses the names */
void __wrap_model_run_layers(Model *model, int rows, StepKind kind);
void __wrap_model_run_layers(Model *model, int rows, StepKind kind) {
    recorded_rows = rows;
}

void __wrap_model_fill_cache(Model *model, int rows);
void __wrap_model_fill_cache(Model *model, int rows) {
    recorded_rows = rows;
}

void __wrap_model_run_head(Model *model, int samples);
void __wrap_model_run_head(Model *model, int samples) {
    recorded_rows = STEP_MAX_TOKENS; /* so that it holds any step */
}

void __wrap_model_run_sampler(Model *model, int samples);
void __wrap_model_run_sampler(Model *model, int samples) {
    __wrap_model_run_head(model, samples);
}

PassShape __wrap_model_pass_shape(const Model *model, const Step *step);
PassShape __wrap_model_pass_shape(const Model *model, const Step *step) {
    return (PassShape){0};
}

bool __wrap_model_has_context(const Model *model);
bool __wrap_model_has_context(const Model *model) {
    return false;
}
/* NOLINTEND */

static void begin_step(Device *device, const Step *step) {
    running_steps++;
    mistakes += running_captures > 0;
    ((Counting *)device)->step_rows = step->token_count;
}

static StepState poll_step(Device *device, Sampled *results) {
    Counting *counting = (Counting *)device;
    if (++counting->polls % counting->slowness > 0)
        return STEP_RUNNING;
    running_steps--;
    return STEP_DONE;
}

static void capture_begin(Device *device) {
    running_captures++;
    mistakes += running_steps > 0;
}

static int capture_end(Device *device) {
    Counting *counting = (Counting *)device;
    for (int i = 0; i < counting->slowness; i++)
        sched_yield();
    running_captures--;
    counting->graph_rows[counting->graph_count] = recorded_rows;
    return counting->graph_count++;
}

static void replay(Device *device, int graph) {
    const Counting *counting = (Counting *)device;
    mistakes += graph < 0 || counting->graph_rows[graph] < counting->step_rows;
}

static void do_nothing(Device *device) {
}

static const DeviceOps operations = {
    .begin_step = begin_step,
    .end_step = do_nothing,
    .poll_step = poll_step,
    .capture_begin = capture_begin,
    .capture_end = capture_end,
    .replay = replay,
    .close = do_nothing,
};

typedef struct Rig {
    RankPool pool;
    Fault fault;
    Progress progress[RANKS];
    Counting devices[RANKS];
} Rig;

static Rig *rig_new(void) {
    Rig *rig = allocate(1, sizeof *rig);
    RankPool *pool = &rig->pool;
    pool->fault = &rig->fault;
    pool->limits = (DeviceLimits){.tokens = 256, .sequences = 16, .samples = 16};
    pool->rank_count = pool->devices.count = RANKS;
    doorbell_init(&pool->doorbell);
    for (int i = 0; i < MAX_RANKS; i++)
        doorbell_init(&pool->ranks[i].doorbell);
    for (int i = 0; i < TASK_SLOTS; i++)
        pool->tasks[i].step = allocate(1, sizeof(Step));
    for (int i = 0; i < RANKS; i++) {
        Rank *rank = &pool->ranks[i];
        rig->devices[i] = (Counting){{.ops = &operations, .has_graphs = true}, .slowness = 1 + 10 * i};
        rank->pool = pool;
        rank->index = rank->number = i;
        rank->progress = &rig->progress[i];
        rank->device = &rig->devices[i].device;
        graphs_choose_sizes(rank);
        Error error;
        assert_succeeds(thread_start(&rank->thread, "rank", rank_run, rank, &error), error);
    }
    return rig;
}

static void wait_for_ranks(RankPool *pool, uint64_t most_in_flight) {
    while (pool->posted - rank_pool_finished(pool) > most_in_flight)
        doorbell_wait(&pool->doorbell, 1);
}

static void rig_free(Rig *rig) {
    rank_pool_post(&rig->pool, TASK_EXIT, NULL);
    for (int i = 0; i < RANKS; i++)
        pthread_join(rig->pool.ranks[i].thread, NULL);
    for (int i = 0; i < TASK_SLOTS; i++)
        free(rig->pool.tasks[i].step);
    free(rig);
    assert_int_equal(mistakes, 0);
}

/* Behind the step before, as the engine does. The sequences decode if each has one row, and none stands for
 * one that samples nothing. */
static void post_step(RankPool *pool, int sequences, int rows) {
    wait_for_ranks(pool, STEPS_IN_FLIGHT - 1);
    Step *step = rank_pool_task(pool, pool->posted)->step;
    step->token_count = rows;
    step->sequence_count = MAX(sequences, 1);
    step->sample_count = sequences;
    step->decode_count = rows == sequences ? sequences : 0;
    rank_pool_post(pool, TASK_STEP, NULL);
}

static int graphs_captured(Rig *rig) {
    wait_for_ranks(&rig->pool, 0);
    for (int i = 1; i < RANKS; i++)
        assert_int_equal(rig->devices[i].graph_count, rig->devices[0].graph_count);
    return rig->devices[0].graph_count;
}

static void resumed_streams_wait_only_for_their_own_graphs(void **state) {
    Rig *rig = rig_new();
    post_step(&rig->pool, 8, 90);
    for (int i = 0; i < 20; i++)
        post_step(&rig->pool, 8 - i % 3, 8 - i % 3);
    assert_int_equal(graphs_captured(rig), 4); /* for 96 rows, for 8, the head and the sampler */
    rig_free(rig);
}

static void no_rank_captures_while_another_runs_a_step(void **state) {
    Rig *rig = rig_new();
    for (int i = 0; i < 64; i++)
        post_step(&rig->pool, 1 + i / 4, i % 2 ? 1 + i / 4 : 4 + 4 * i);
    post_step(&rig->pool, 0, 256);
    assert_int_equal(graphs_captured(rig), 21); /* five sizes of each part, and the one that only fills */
    assert_true(graphs_are_complete(&rig->pool.ranks[0]));
    rig_free(rig);
}

static void the_other_graphs_are_captured_one_at_a_time(void **state) {
    Rig *rig = rig_new();
    RankPool *pool = &rig->pool;
    post_step(pool, 3, 3);
    int count = graphs_captured(rig);
    while (!graphs_are_complete(&pool->ranks[0])) {
        rank_pool_task(pool, pool->posted)->call = graphs_capture_one;
        rank_pool_post(pool, TASK_CALL, NULL);
        assert_int_equal(graphs_captured(rig), ++count);
    }
    post_step(pool, 16, 256);
    assert_int_equal(graphs_captured(rig), count);
    rig_free(rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(resumed_streams_wait_only_for_their_own_graphs),
        cmocka_unit_test(no_rank_captures_while_another_runs_a_step),
        cmocka_unit_test(the_other_graphs_are_captured_one_at_a_time),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
