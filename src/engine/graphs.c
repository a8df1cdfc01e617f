/* Runs the forward pass for a step: directly, or by replaying the smallest captured graph that holds it.
 *
 * A first start captures every graph. A process that takes over a cache has streams waiting, so it captures a
 * graph when a step first needs it, and the others while it is idle. A capture allocates memory and loads
 * kernels, which can deadlock with a collective that another rank of the process has running. So no rank
 * begins one until all have finished their steps, and none goes on until all have captured. Every rank has
 * the same graphs and the same steps, so all stop at the same one. */
#include "engine/stamps.h"

enum {
    SMALLEST_CHUNK = 64, /* of the mixed graphs, */
    SMALLEST_ROUND = 4,  /* unless rounds with drafts use them too */
    NOT_CAPTURED = -1,
};

static void run_decode(Model *model, int rows) {
    model_run_layers(model, rows, STEP_DECODE);
}

static void run_mixed(Model *model, int rows) {
    model_run_layers(model, rows, STEP_MIXED);
}

static void settle_rounds(Model *model, int rows) {
    (void)rows;
    model_settle_rounds(model);
}

static void (*const parts[GRAPH_PART_COUNT])(Model *model, int rows) = {
    [GRAPH_MIXED] = run_mixed,           [GRAPH_DECODE] = run_decode,
    [GRAPH_FILL] = model_fill_cache,     [GRAPH_HEAD] = model_run_head,
    [GRAPH_SAMPLER] = model_run_sampler, [GRAPH_ROUNDS] = settle_rounds,
    [GRAPH_CONTEXT] = model_run_context, [GRAPH_FIRST_TURN] = model_run_first_turn,
    [GRAPH_DRAFTER] = model_run_drafter, [GRAPH_PROPOSALS] = model_run_proposals,
};

static bool drafts_from_step(const Rank *rank, const Step *step) {
    PassShape shape = model_pass_shape(rank->model, step);
    return shape.turns > 0 && !shape.begins_with_layers;
}

/* How many rows the step gives each part; 0 where it does not run. */
static int rows_for(const Rank *rank, const Step *step, GraphPart part) {
    bool only_decodes = step->decode_count == step->sequence_count;
    bool only_fills = !only_decodes && step->token_count == rank->pool->limits.tokens &&
                      step->sample_count == 0 && !model_has_context(rank->model);
    switch (part) {
    case GRAPH_MIXED:
        return only_decodes || only_fills ? 0 : step->token_count;
    case GRAPH_FILL:
        return only_fills ? step->token_count : 0;
    case GRAPH_DECODE:
        return only_decodes ? step->token_count : 0;
    case GRAPH_HEAD:
    case GRAPH_SAMPLER:
        return step->sample_count;
    case GRAPH_ROUNDS:
        return step->record_count > 0 || model_pass_shape(rank->model, step).rows > 0;
    case GRAPH_CONTEXT:
        return model_has_context(rank->model) && !drafts_from_step(rank, step) ? step->token_count : 0;
    case GRAPH_FIRST_TURN:
        return drafts_from_step(rank, step) ? step->token_count : 0;
    case GRAPH_DRAFTER:
        return model_pass_shape(rank->model, step).rows;
    case GRAPH_PROPOSALS:
        return model_pass_shape(rank->model, step).samples;
    case GRAPH_PART_COUNT:
        break;
    }
    __builtin_trap();
}

/* ---- Sizes */

/* Up to 64 rows, reading the weights is all the cost and padding is free. Beyond, it is at most a third. */
static int next_size(int size) {
    bool power_of_two = (size & (size - 1)) == 0;
    if (size < 64)
        return size * 2;
    return power_of_two ? size / 2 * 3 : size / 3 * 4;
}

static GraphSet sizes_between(int smallest, int largest) {
    GraphSet set = {0};
    for (int size = smallest; set.count == 0 || set.sizes[set.count - 1] < largest; size = next_size(size)) {
        set.graphs[set.count] = NOT_CAPTURED;
        set.sizes[set.count++] = MIN(size, largest);
    }
    return set;
}

void graphs_choose_sizes(Rank *rank) {
    if (!rank->device->has_graphs)
        return;
    const DeviceLimits *limits = &rank->pool->limits;
    rank->graphs[GRAPH_MIXED] =
        sizes_between(limits->drafts > 0 ? SMALLEST_ROUND : SMALLEST_CHUNK, limits->tokens);
    rank->graphs[GRAPH_DECODE] = sizes_between(1, limits->sequences);
    if (!model_has_context(rank->model))
        rank->graphs[GRAPH_FILL] = sizes_between(limits->tokens, limits->tokens);
    rank->graphs[GRAPH_HEAD] = rank->graphs[GRAPH_SAMPLER] = sizes_between(1, limits->samples);
    if (limits->drafts > 0)
        rank->graphs[GRAPH_ROUNDS] = sizes_between(1, 1);
    if (!rank->pass)
        return;
    const DrafterSpec *drafter = &checkpoint_architecture(rank->pool->options.checkpoint)->drafter;
    int block = drafter->block;
    if (model_has_context(rank->model))
        rank->graphs[GRAPH_CONTEXT] = sizes_between(SMALLEST_ROUND, limits->tokens);
    if (drafter->kind == DRAFTER_MTP)
        rank->graphs[GRAPH_FIRST_TURN] = rank->graphs[GRAPH_CONTEXT];
    rank->graphs[GRAPH_DRAFTER] = sizes_between(1, MIN(STEP_MAX_ROUNDS * MAX(block, 1), limits->samples));
    rank->graphs[GRAPH_PROPOSALS] =
        sizes_between(1, MIN(block > 0 ? STEP_MAX_ROUND_ROWS : STEP_MAX_ROUNDS, limits->samples));
}

/* The index of the smallest that holds so many rows. */
static int fitting(const GraphSet *set, int rows) {
    int index = 0;
    while (set->sizes[index] < rows)
        index++;
    return index;
}

/* ---- Capturing */

static void capture(Rank *rank, GraphPart part, int index) {
    Device *device = rank->device;
    GraphSet *set = &rank->graphs[part];
    if (device->failed || fault_is_raised(rank->pool->fault))
        return;
    device->ops->capture_begin(device);
    parts[part](rank->model, set->sizes[index]);
    set->graphs[index] = device->ops->capture_end(device);
    progress_tick(rank->progress);
}

/* The smallest first, since short turns and few streams are the most usual. */
static bool find_missing(const Rank *rank, GraphPart *part, int *index) {
    for (*index = 0; *index < (int)COUNT_OF(rank->graphs->graphs); ++*index)
        for (*part = 0; *part < GRAPH_PART_COUNT; ++*part)
            if (*index < rank->graphs[*part].count && rank->graphs[*part].graphs[*index] == NOT_CAPTURED)
                return true;
    return false;
}

bool graphs_are_complete(const Rank *rank) {
    return !find_missing(rank, &(GraphPart){0}, &(int){0});
}

bool graphs_capture_one(Rank *rank, void *context, Error *error) {
    (void)context;
    GraphPart part;
    int index;
    if (find_missing(rank, &part, &index))
        capture(rank, part, index);
    return rank_device_ok(rank, error);
}

bool graphs_capture_all(Rank *rank, void *context, Error *error) {
    while (!graphs_are_complete(rank) && !fault_is_raised(rank->pool->fault))
        if (!graphs_capture_one(rank, context, error))
            return false;
    return true;
}

static bool lacks(const Rank *rank, const Step *step, GraphPart part) {
    const GraphSet *set = &rank->graphs[part];
    int rows = rows_for(rank, step, part);
    return set->count > 0 && rows > 0 && set->graphs[fitting(set, rows)] == NOT_CAPTURED;
}

bool graphs_suffice(const Rank *rank, const Step *step) {
    for (GraphPart part = 0; part < GRAPH_PART_COUNT; part++)
        if (lacks(rank, step, part))
            return false;
    return true;
}

/* A barrier for this host's ranks. Those of other hosts are in other processes, and cannot block this one. */
static void meet_ranks(Rank *rank) {
    RankPool *pool = rank->pool;
    uint64_t count = pool->devices.count, all = (atomic_fetch_add(&pool->arrivals, 1) / count + 1) * count;
    unsigned attempts = 0;
    while (atomic_load(&pool->arrivals) < all && !fault_is_raised(pool->fault))
        back_off(&attempts);
}

void graphs_prepare(Rank *rank, const Step *step) {
    if (graphs_suffice(rank, step))
        return;
    meet_ranks(rank);
    for (GraphPart part = 0; part < GRAPH_PART_COUNT; part++)
        if (lacks(rank, step, part))
            capture(rank, part, fitting(&rank->graphs[part], rows_for(rank, step, part)));
    meet_ranks(rank);
}

/* ---- Running */

static void run(Rank *rank, const Step *step, GraphPart part) {
    const GraphSet *set = &rank->graphs[part];
    int rows = rows_for(rank, step, part);
    if (rows == 0 || lacks(rank, step, part)) /* only a failure leaves it lacking */
        return;
    if (rank->device->has_graphs)
        rank->device->ops->replay(rank->device, set->graphs[fitting(set, rows)]);
    else
        parts[part](rank->model, rows);
}

void graphs_begin_step(Rank *rank, const Step *step) {
    rank->device->ops->begin_step(rank->device, step);
    if (rank->tower)
        tower_encode(rank->tower, step);
    run(rank, step, GRAPH_DECODE);
    run(rank, step, GRAPH_MIXED);
    run(rank, step, GRAPH_FILL);
    run(rank, step, GRAPH_HEAD);
}

static void run_drafter(Rank *rank, const Step *step) {
    PassShape shape = model_pass_shape(rank->model, step);
    run(rank, step, GRAPH_CONTEXT);
    run(rank, step, GRAPH_FIRST_TURN);
    if (shape.turns == 0)
        return;
    model_plan_pass(rank->model, step, rank->pass);
    rank->device->ops->begin_pass(rank->device, rank->pass);
    for (int turn = 0; turn < shape.turns; turn++) {
        if (turn > 0 || shape.begins_with_layers)
            run(rank, step, GRAPH_DRAFTER);
        run(rank, step, GRAPH_PROPOSALS);
    }
}

void graphs_end_step(Rank *rank, const Step *step, const LogitEdits *edits, const UnitList *finished) {
    if (step->edited_count > 0)
        rank->device->ops->edit_logits(rank->device, edits);
    run(rank, step, GRAPH_SAMPLER);
    run(rank, step, GRAPH_ROUNDS);
    run_drafter(rank, step);
    if (finished)
        stamps_write(rank, finished);
    rank->device->ops->end_step(rank->device);
}

void graphs_run_largest(Rank *rank, const Step *step) {
    Device *device = rank->device;
    static const GraphPart largest[] = {GRAPH_MIXED, GRAPH_HEAD, GRAPH_SAMPLER};
    device->ops->begin_step(device, step);
    for (size_t i = 0; i < COUNT_OF(largest); i++) {
        const GraphSet *set = &rank->graphs[largest[i]];
        device->ops->replay(device, set->graphs[set->count - 1]);
    }
    device->ops->end_step(device);
}
