/* Runs the forward pass for a step: directly, or by replaying the smallest captured graph that holds it. */
#include "engine/rank_pool.h"

/* Larger decode steps use the mixed graphs. That costs them little, and every graph lengthens a
 * restart. */
enum {
    SHARED_FROM = 64
};

typedef void Part(Model *model, int rows);

static void run_decode(Model *model, int rows) {
    model_run_layers(model, rows, STEP_DECODE);
}

static void run_mixed(Model *model, int rows) {
    model_run_layers(model, rows, STEP_MIXED);
}

/* Up to 64 rows, reading the weights is all the cost and padding is free. Beyond, it is at most a third. */
static int next_size(int size) {
    bool power_of_two = (size & (size - 1)) == 0;
    if (size < 64)
        return size * 2;
    return power_of_two ? size / 2 * 3 : size / 3 * 4;
}

static void capture(Rank *rank, GraphSet *set, Part *part, int smallest, int largest) {
    Device *device = rank->device;
    for (int size = smallest; !device->failed; size = next_size(size)) {
        device->ops->capture_begin(device);
        part(rank->model, MIN(size, largest));
        set->graphs[set->count] = device->ops->capture_end(device);
        set->sizes[set->count++] = MIN(size, largest);
        progress_tick(rank->progress);
        if (size >= largest)
            return;
    }
}

void graphs_capture(Rank *rank) {
    if (!rank->device->has_graphs)
        return;
    const DeviceLimits *limits = &rank->pool->limits;
    capture(rank, &rank->decode, run_decode, 1, MIN(limits->sequences, SHARED_FROM));
    capture(rank, &rank->mixed, run_mixed, SHARED_FROM, limits->tokens);
    capture(rank, &rank->heads, model_run_head, 1, limits->samples);
}

static void run(Rank *rank, const GraphSet *set, Part *part, int rows) {
    if (!rank->device->has_graphs) {
        part(rank->model, rows);
        return;
    }
    int fitting = 0;
    while (set->sizes[fitting] < rows)
        fitting++;
    rank->device->ops->replay(rank->device, set->graphs[fitting]);
}

void graphs_begin_step(Rank *rank, const Step *step) {
    rank->device->ops->begin_step(rank->device, step);
    if (step->decode_count == step->sequence_count && step->token_count <= SHARED_FROM)
        run(rank, &rank->decode, run_decode, step->token_count);
    else
        run(rank, &rank->mixed, run_mixed, step->token_count);
}

void graphs_end_step(Rank *rank, const Step *step, const LogitEdits *edits) {
    if (step->edited_count > 0)
        rank->device->ops->edit_logits(rank->device, edits);
    if (step->sample_count > 0)
        run(rank, &rank->heads, model_run_head, step->sample_count);
    rank->device->ops->end_step(rank->device);
}
