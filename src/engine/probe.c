/* Work with a known answer, which shows that a rank's device and communicator still function. */
#include <stdlib.h>

#include "engine/rank_pool.h"

bool probe_prepare(Rank *rank, Error *error) {
    int columns = rank->pool->limits.hidden;
    void *data = rank->device->ops->allocate(rank->device, columns * sizeof(float));
    rank->probe = (Tensor){.data = data, .type = TYPE_F32, .rows = 1, .columns = columns};
    return rank_device_ok(rank, error);
}

static bool interrupted(const Rank *rank, Error *error) {
    return rank_device_ok(rank, error) && fail(error, ERROR_FAULT, "a fault interrupted the probe");
}

/* Small whole numbers, whose sums are exact in any order. They change with each task, so that what an earlier
 * probe left in a buffer does not pass. */
static float contribution(int rank, int column, uint64_t task) {
    return (float)((rank + 1) * (int)((column + task) % 251 + 1));
}

bool probe_collective(Rank *rank, void *context, Error *error) {
    (void)context;
    Device *device = rank->device;
    uint64_t task = atomic_load(&rank->progress->finished);
    size_t bytes = rank->probe.columns * sizeof(float);
    AUTO_FREE float *values = allocate(1, bytes);
    for (int column = 0; column < rank->probe.columns; column++)
        values[column] = contribution(rank->number, column, task);

    device_upload(device, rank->probe.data, values, bytes);
    device->ops->all_reduce(device, rank->probe);
    if (!device->ops->download(device, values, rank->probe.data, bytes))
        return interrupted(rank, error);

    for (int column = 0; column < rank->probe.columns; column++) {
        float expected = 0;
        for (int peer = 0; peer < rank_pool_group_size(rank->pool); peer++)
            expected += contribution(peer, column, task);
        if (values[column] != expected) {
            fault_raise(rank->pool->fault, FAULT_BAD_RESULT, rank->number,
                        "a test all-reduce gave rank %d the sum %g instead of %g; peer-to-peer transfers may "
                        "be broken by ACS or IOMMU settings, so try NCCL_P2P_DISABLE=1",
                        rank->number, values[column], expected);
            return interrupted(rank, error);
        }
    }
    return true;
}

bool probe_forward(Rank *rank, void *context, Error *error) {
    (void)context;
    /* It scores token 0 after token 0. That draws nothing, so it disturbs no slot. No layer reads anything in
     * the cache but what it has just written, so all the groups can use one block. */
    CacheLayout layout = model_memory(rank->model).layout;
    AUTO_FREE Step *step = allocate(1, step_size(MAX_PAGE_GROUPS));
    step->token_count = step->sequence_count = step->decode_count = step->sample_count = 1;
    step->sequences[0] = (StepSequence){
        .row_count = 1, .length = 1, .state_before = NO_STATE, .state_after = rank->probe_block};
    step->samples[0] = (StepSample){.position = 1, .given = 0};
    for (int group = 0; group < layout.page_group_count; group++) {
        int page = rank->probe_block * layout.page_groups[group].pages_per_block;
        step->tokens[0].kv_index[group] = page * PAGE_TOKENS;
        step->sequences[0].first_page[group] = step->page_count;
        step->pages[step->page_count++] = page;
    }
    graphs_begin_step(rank, step);
    graphs_end_step(rank, step, NULL, NULL);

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
