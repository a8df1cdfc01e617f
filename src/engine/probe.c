/* Work with a known answer, which shows that a rank's device and communicator still function. */
#include <math.h>
#include <stdlib.h>

#include "engine/rank_pool.h"

enum {
    MOST_IDLE_DOUBLINGS = 5 /* of one row: enough for a peer sum in two shots */
};

static bool interrupted(const Rank *rank, Error *error) {
    return rank_device_ok(rank, error) && fail(error, ERROR_FAULT, "a fault interrupted the probe");
}

/* From here on, only the watchdog bounds the wait for a peer. */
static bool check_sum(Rank *rank, int rows, SumPath path, Error *error) {
    const RankPool *pool = rank->pool;
    SumCheck check = known_sum_check(rank, (KnownSum){rows, path, INFINITY});
    if (check.outcome == SUM_WRONG)
        fault_raise(pool->fault, FAULT_BAD_RESULT, rank->number,
                    "a test sum of %d row%s through %s gave rank %d %g instead of %g; %s", rows,
                    rows == 1 ? "" : "s",
                    path == PATH_PEERS ? "peer memory" : comm_group_version(pool->group), rank->number,
                    check.found, check.expected, cards_advise_on_peers(pool->cards, pool->devices.count, ""));
    return check.outcome == SUM_RIGHT || interrupted(rank, error);
}

bool probe_all_sums(Rank *rank, void *context, Error *error) {
    (void)context;
    for (int rows = 1; rows > 0; rows = next_sum_size(rows, 2, rank->known_sum.after.rows))
        if (!check_sum(rank, rows, rows <= rank->device->peer_rows ? PATH_PEERS : PATH_COMM, error))
            return false;
    return true;
}

bool probe_collective(Rank *rank, void *context, Error *error) {
    (void)context;
    int rows = 1 << atomic_load(&rank->progress->finished) % (MOST_IDLE_DOUBLINGS + 1);
    int peer_rows = MIN(rows, rank->device->peer_rows);
    return check_sum(rank, MIN(rows, rank->known_sum.after.rows), PATH_COMM, error) &&
           (peer_rows == 0 || check_sum(rank, peer_rows, PATH_PEERS, error));
}

static void run_smallest_graphs(Rank *rank, const Step *step) {
    graphs_prepare(rank, step);
    graphs_begin_step(rank, step);
    graphs_end_step(rank, step, NULL, NULL);
}

static bool run_known_step(Rank *rank, void (*run)(Rank *rank, const Step *step), StepSample sample,
                           Error *error) {
    /* Its one token is 0. No layer reads anything in the cache but what it has just written, so all the
     * groups can use one block. */
    CacheLayout layout = model_memory(rank->model).layout;
    AUTO_FREE Step *step = allocate(1, step_size(MAX_PAGE_GROUPS));
    step->token_count = step->sequence_count = step->decode_count = step->sample_count = 1;
    step->sequences[0] = (StepSequence){
        .row_count = 1, .length = 1, .state_before = NO_STATE, .state_after = rank->probe_block};
    step->samples[0] = sample;
    for (int group = 0; group < layout.page_group_count; group++) {
        int page = rank->probe_block * layout.page_groups[group].pages_per_block;
        step->tokens[0].kv_index[group] = page * PAGE_TOKENS;
        step->sequences[0].first_page[group] = step->page_count;
        step->pages[step->page_count++] = page;
    }
    run(rank, step);

    Sampled result;
    StepState state;
    unsigned attempts = 0;
    while ((state = rank->device->ops->poll_step(rank->device, &result)) == STEP_RUNNING &&
           !fault_is_raised(rank->pool->fault))
        back_off(&attempts);
    if (state != STEP_DONE)
        return interrupted(rank, error);
    if (result.token.id == NO_TOKEN)
        return fail(error, ERROR_INVALID, "the model gives logits that are not finite for a one-token test");
    return true;
}

bool probe_forward(Rank *rank, void *context, Error *error) {
    (void)context;
    /* Scoring draws nothing, so it disturbs no slot. */
    return run_known_step(rank, run_smallest_graphs, (StepSample){.position = 1, .given = 0}, error);
}

bool probe_largest(Rank *rank, void *context, Error *error) {
    (void)context;
    /* This draw takes every exchange that the sampler has. */
    const StepSample draw = {
        {.temperature = 1, .top_p = 0.5f, .top_k = 40}, .position = 1, .given = NO_TOKEN};
    return !rank->device->has_graphs || run_known_step(rank, graphs_run_largest, draw, error);
}
