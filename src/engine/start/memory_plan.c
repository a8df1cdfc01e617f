#include "engine/start/memory_plan.h"

#include "tpd/model_tower.h"

enum {
    MIN_SAMPLES = 64,            /* scoring a prompt advances by at most this many tokens a step */
    MIN_CONTEXT = 2048,          /* memory may shorten the context to this, unless max_context is set */
    MIN_GPU_RESERVE = 512 << 20, /* graphs and kernels arrive after the plan is made */
    MIN_STATES = 2,              /* a running sequence, and a snapshot */
    MIN_SNAPSHOTS = 16,          /* where memory is not what limits the cache */
};

/* More than a GPU's context, NCCL's buffers and the kernels' scratch take. */
static const int64_t rank_overhead = (int64_t)2 << 30;

static int most_drafts(const Config *config, const Architecture *architecture) {
    const DrafterSpec *drafter = &architecture->drafter;
    if (config->speculation.method == SPECULATION_OFF)
        return 0;
    int wanted = config->speculation.max_tokens ?: drafter->usual_drafts ?: MAX_DRAFTS;
    return drafter->block > 0 ? MIN(wanted, drafter->block - 1) : wanted;
}

bool plan_limits(const Config *config, const Architecture *architecture, int rank_count,
                 int default_step_tokens, DeviceLimits *limits, Error *error) {
    if (config->max_context > architecture->max_positions)
        return fail(error, ERROR_INVALID, "max_context is %d, but the model has only %d positions",
                    config->max_context, architecture->max_positions);

    model_limits(architecture, rank_count, limits);
    limits->has_fp8_cache = config->kv_cache_type == CACHE_TYPE_FP8;
    const Quantisation *quantisation = &architecture->quantisation;
    bool is_possible = config->quantised_activations == SWITCH_ON ? quantisation->types >> TYPE_FP8 & 1
                                                                  : quantisation->has_fp8_activations;
    limits->fp8_activations = is_possible ? config->quantised_activations : SWITCH_OFF;
    limits->tokens = config->max_step_tokens > 0 ? config->max_step_tokens
                                                 : MAX(default_step_tokens, config->max_sequences);
    limits->sequences = MIN(config->max_sequences, limits->tokens);
    limits->samples = MIN(MAX(limits->sequences, MIN_SAMPLES), limits->tokens);
    limits->context = config->max_context > 0 ? config->max_context : architecture->max_positions;
    limits->drafts = most_drafts(config, architecture);
    return true;
}

/* ---- What a device has */

DeviceMemory plan_idle_gpu(size_t bytes) {
    size_t missing = (size_t)1 << 30; /* stands for its context, NCCL's buffers and kernels' scratch */
    return (DeviceMemory){.free = bytes - MIN(missing, bytes), .total = bytes};
}

/* One device's memory, and the claims on it of all the ranks that use it. In bytes. */
typedef struct Budget {
    int64_t free;
    int64_t total;
    int64_t reserve;
    int64_t fixed; /* weights and activations that are not there yet */
    int64_t block;
} Budget;

/* How much of a GPU's free memory to leave alone. gpu_memory_fraction is tpd's share of the whole. The driver
 * does not say which part of the memory in use is ours, so `own` is an upper bound on that. */
static int64_t gpu_reserve(Budget budget, int64_t own, double fraction) {
    int64_t share = (int64_t)((double)budget.total * fraction);
    int64_t outside_share = MAX(budget.total - share, MIN_GPU_RESERVE);
    int64_t free_beyond_share = budget.free - (share - own);

    /* Nobody else uses the GPU: all that lies outside the share is free, and stays so. */
    if (free_beyond_share >= outside_share)
        return outside_share;
    /* Others use some of what lies outside the share. That takes nothing from the share. */
    if (free_beyond_share >= MIN_GPU_RESERVE)
        return free_beyond_share;
    /* Not even the share is free, so all that is in use counts as ours. A start that meets its predecessor's
     * memory then falls short and waits, instead of settling for a small cache. */
    return outside_share;
}

static Budget budget_of(const HostSizes *host, const RankSizes *rank) {
    Budget budget = {.free = (int64_t)rank->memory.free, .total = (int64_t)rank->memory.total};
    int64_t own = 0;
    for (const RankSizes *other = host->ranks; other < host->ranks + host->rank_count; other++) {
        if (other->device.index != rank->device.index)
            continue;
        budget.fixed += (int64_t)(other->needs.activations + (other->has_weights ? 0 : other->needs.weights));
        budget.fixed += (int64_t)other->tower;
        own += rank_overhead + (int64_t)(other->has_weights ? other->needs.weights : 0);
        budget.block += (int64_t)other->needs.block;
    }

    if (rank->device.kind == DEVICE_CUDA)
        budget.reserve = gpu_reserve(budget, own, host->config->gpu_memory_fraction);
    else if (host->config->kv_cache_tokens == 0)
        budget.reserve = MAX(budget.free - budget.fixed, 0) / 2; /* the host has other uses */
    return budget;
}

/* What `bytes` leave for sequences. One block is the known-good step's. */
static int64_t blocks_within(Budget budget, int64_t bytes) {
    return (bytes - budget.reserve - budget.fixed) / MAX(budget.block, 1) - 1;
}

/* ---- What sequences need */

static int64_t states_at_least(const CacheLayout *layout) {
    return layout->has_states ? MIN_STATES : 0;
}

/* The blocks that hold so many positions of every layer that attends. */
static int64_t blocks_for_tokens(const CacheLayout *layout, int64_t tokens) {
    int64_t blocks = 0;
    for (int i = 0; i < layout->page_group_count; i++)
        blocks += divide_up(divide_up(tokens, PAGE_TOKENS), layout->page_groups[i].pages_per_block);
    return blocks;
}

static int64_t blocks_for_sequence(const CacheLayout *layout, int length, int step_tokens) {
    int64_t blocks = states_at_least(layout);
    for (const PageGroup *group = layout->page_groups; group < layout->page_groups + layout->page_group_count;
         group++) {
        /* A window that has moved on starts anywhere within a block. */
        int64_t pages = most_pages_held(*group, length, step_tokens) + group->pages_per_block - 1;
        blocks += divide_up(MIN(pages, divide_up(length, PAGE_TOKENS)), group->pages_per_block);
    }
    return blocks;
}

static int longest_sequence(const CacheLayout *layout, const DeviceLimits *limits, int64_t blocks) {
    int fits = 0;
    for (int stride = 1 << 30; stride > 0; stride /= 2)
        if (stride <= limits->context - fits &&
            blocks_for_sequence(layout, fits + stride, limits->tokens) <= blocks)
            fits += stride;
    return fits;
}

/* The cache is no larger than this, even where the devices have `room` for more. */
static int64_t blocks_wanted(const HostSizes *host, int64_t room) {
    const CacheLayout *layout = &host->ranks[0].needs.layout;
    int64_t sequences = host->limits.sequences, states = 0;
    if (host->config->kv_cache_tokens > 0) {
        if (layout->has_states)
            states = MAX(MIN(sequences, room / 2), MIN_STATES);
        return blocks_for_tokens(layout, host->config->kv_cache_tokens) + states;
    }
    if (layout->has_states)
        states = sequences + MAX(sequences, MIN_SNAPSHOTS);
    return sequences * blocks_for_tokens(layout, host->limits.context) + states;
}

/* A kv_index has 32 bits. */
static int64_t most_blocks(const CacheLayout *layout) {
    int per_block = 1;
    for (int i = 0; i < layout->page_group_count; i++)
        per_block = MAX(per_block, layout->page_groups[i].pages_per_block);
    return INT32_MAX / PAGE_TOKENS / per_block - 1;
}

/* ---- The plan */

static double gibibytes(int64_t bytes) {
    return (double)bytes / (1 << 30);
}

/* What even an idle GPU lacks is ours, however little more would do. */
static bool is_held_by_another(Budget budget, int64_t blocks) {
    return budget.free < (int64_t)plan_idle_gpu(budget.total).free &&
           blocks_within(budget, budget.total - MIN_GPU_RESERVE) >= blocks;
}

static const char *remedy_for(const RankSizes *rank, Budget budget, int64_t blocks) {
    budget.reserve = MIN_GPU_RESERVE;
    return rank->device.kind == DEVICE_CUDA && blocks_within(budget, budget.free) >= blocks
               ? "raise gpu_memory_fraction, or lower max_context or kv_cache_tokens"
               : "lower max_context or kv_cache_tokens, or add devices";
}

static bool report_shortage(const HostSizes *host, const RankSizes *rank, int64_t blocks, int tokens,
                            bool *occupied, Error *error) {
    Budget budget = budget_of(host, rank);
    *occupied = is_held_by_another(budget, blocks);
    return fail(
        error, ERROR_UNAVAILABLE,
        "%s has %.2f of %.2f GiB free, but needs %.2f for weights and activations, %.2f for a KV cache "
        "of %lld tokens and %.2f in reserve; %s",
        device_label(rank->device).text, gibibytes(budget.free), gibibytes(budget.total),
        gibibytes(budget.fixed), gibibytes(blocks * budget.block), (long long)round_up(tokens, PAGE_TOKENS),
        gibibytes(budget.reserve),
        *occupied ? "another process holds the rest" : remedy_for(rank, budget, blocks));
}

bool plan_memory(const HostSizes *host, MemoryPlan *plan, bool *occupied, Error *error) {
    const Config *config = host->config;
    const CacheLayout *layout = &host->ranks[0].needs.layout;
    int tokens = config->max_context ?: MIN(host->limits.context, MIN_CONTEXT);
    int64_t least = blocks_for_sequence(layout, tokens, host->limits.tokens);
    if (config->kv_cache_tokens > 0) {
        int64_t asked = blocks_for_tokens(layout, config->kv_cache_tokens) + states_at_least(layout);
        if (config->max_context > 0 && asked < least)
            return fail(error, ERROR_INVALID, "kv_cache_tokens is %d, too few for max_context, which is %d",
                        config->kv_cache_tokens, config->max_context);
        tokens = config->kv_cache_tokens;
        least = asked;
    }

    int64_t room = most_blocks(layout);
    for (const RankSizes *rank = host->ranks; rank < host->ranks + host->rank_count; rank++) {
        Budget budget = budget_of(host, rank);
        room = MIN(room, blocks_within(budget, budget.free));
        if (room < least)
            return report_shortage(host, rank, least, tokens, occupied, error);
    }
    *plan = (MemoryPlan){.blocks = (int)MIN(room, blocks_wanted(host, room))};
    plan->context = longest_sequence(layout, &host->limits, plan->blocks);
    return true;
}

bool plan_around_cache(const HostSizes *host, int blocks, MemoryPlan *plan) {
    for (const RankSizes *rank = host->ranks; rank < host->ranks + host->rank_count; rank++) {
        Budget budget = budget_of(host, rank);
        /* The first plan may have left no more than the least reserve, and a context's size varies a little.
         */
        if (budget.free - budget.fixed < (rank->device.kind == DEVICE_CUDA ? MIN_GPU_RESERVE / 2 : 0))
            return false;
    }
    *plan = (MemoryPlan){.blocks = blocks,
                         .context = longest_sequence(&host->ranks[0].needs.layout, &host->limits, blocks)};
    return true;
}

bool plan_with_tower(const HostSizes *host, bool has_cache, MemoryPlan *plan, Error *error) {
    /* A restart decides as the first start did. */
    HostSizes bare = *host;
    for (RankSizes *rank = bare.ranks; has_cache && rank < bare.ranks + bare.rank_count; rank++)
        rank->memory.free += budget_of(host, &host->ranks[rank - bare.ranks]).block * plan->blocks;
    MemoryPlan smaller = {0};
    size_t bytes = host->ranks[0].tower;
    if (!plan_memory(&bare, &smaller, &(bool){false}, error) ||
        (has_cache && !plan_around_cache(host, plan->blocks, &(MemoryPlan){0})))
        return fail(error, ERROR_UNAVAILABLE, "%s has no room for the vision tower's %.2f GiB",
                    device_label(host->ranks[0].device).text, gibibytes((int64_t)bytes));
    if (smaller.context < plan->context && host->config->images != SWITCH_ON)
        return fail(error, ERROR_UNAVAILABLE,
                    "the vision tower's %.2f GiB would shorten the context from %d to %d tokens; to accept "
                    "that, set \"images\" to true",
                    gibibytes((int64_t)bytes), plan->context, smaller.context);
    if (!has_cache)
        *plan = smaller;
    plan->tower = bytes;
    return true;
}

bool plan_required(const HostSizes *host, MemoryPlan *plan, bool *occupied, Error *error) {
    HostSizes bare = *host;
    bare.ranks[0].tower = 0;
    *occupied = false;
    if (!plan_memory(&bare, plan, occupied, error))
        return false;
    return host->ranks[0].tower == 0 || host->config->images != SWITCH_ON ||
           plan_with_tower(host, false, plan, error) || fail_in(error, "\"images\" is true");
}

bool plan_absent_tower(HostSizes *host, const Checkpoint *checkpoint, DataType type, bool has_weights,
                       Error *error) {
    TowerSpec spec;
    if (!checkpoint_tower(checkpoint, host->config->max_image_tokens, &spec, error))
        return false;
    if (spec.blocks == 0)
        return host->config->images != SWITCH_ON || fail(error, ERROR_INVALID, NO_TOWER_MESSAGE);
    Device absent = {.weight_type = type, .activation_type = type};
    Tower *tower = tower_new(&spec, &absent, host->limits.tokens);
    host->ranks[0].tower = tower_memory(tower).weights + tower_memory(tower).activations;
    bool is_whole = !has_weights || tower_check(tower, checkpoint, error);
    tower_free(tower);
    return is_whole;
}

SchedulerLimits plan_scheduler(const HostSizes *host, MemoryPlan plan, int vocabulary,
                               size_t idle_cache_bytes) {
    const CacheLayout *layout = &host->ranks[0].needs.layout;
    int64_t idle_blocks = plan.blocks;
    if (idle_cache_bytes > 0 && host->config->kv_cache_tokens == 0)
        idle_blocks = (int64_t)idle_cache_bytes / MAX(budget_of(host, host->ranks).block, 1) +
                      (layout->has_states ? MIN_SNAPSHOTS : 0);
    return (SchedulerLimits){
        .tokens = host->limits.tokens,
        .samples = host->limits.samples,
        .sequences = host->limits.sequences,
        .layout = *layout,
        .blocks = plan.blocks,
        .idle_blocks = (int)idle_blocks,
        .prefix_cache = host->config->prefix_cache,
        .vocabulary = vocabulary,
        .edit_words = logit_edits_capacity(host->limits.samples, vocabulary),
    };
}

size_t plan_cache_tokens(const ModelMemory *needs, int blocks) {
    return blocks * needs->block / needs->page * PAGE_TOKENS;
}

void plan_warn_of_short_context(const HostSizes *host, MemoryPlan plan) {
    if (plan.context < host->limits.context)
        log_warning("the KV cache shortens the context from %d to %d tokens", host->limits.context,
                    plan.context);
}

/* The cache's size in tokens counts every layer, which says too little of a model with windows. */
static void describe_windows(const HostSizes *host, MemoryPlan plan, Buffer *report) {
    const ModelMemory *needs = &host->ranks[0].needs;
    int window = 0;
    for (int i = 0; i < needs->layout.page_group_count; i++)
        window = MAX(window, needs->layout.page_groups[i].window);
    if (window == 0 || window >= plan.context)
        return;
    int64_t blocks = blocks_for_sequence(&needs->layout, plan.context, host->limits.tokens);
    buffer_printf(report,
                  "windowed layers hold only the last %d tokens, so the whole context takes %.2f GiB of each "
                  "rank's cache\n",
                  window, gibibytes(blocks * (int64_t)needs->block));
}

void plan_describe(const HostSizes *host, MemoryPlan plan, Buffer *report) {
    for (const RankSizes *rank = host->ranks; rank < host->ranks + host->rank_count; rank++) {
        buffer_printf(
            report, "rank %d on %s (%s): weights %.2f GiB%s, activations %.2f GiB, KV cache %.2f GiB",
            rank->number, device_label(rank->device).text, rank->description,
            gibibytes((int64_t)rank->needs.weights), rank->has_weights ? " (kept and verified)" : "",
            gibibytes((int64_t)rank->needs.activations), gibibytes((int64_t)rank->needs.block * plan.blocks));
        if (rank->needs.layout.has_states)
            buffer_printf(report, ", shared with recurrent states of %.1f MiB each",
                          (double)rank->needs.block / (1 << 20));
        buffer_printf(report, "\n");
    }
    if (plan.tower > 0)
        buffer_printf(report, "the vision tower takes %.2f GiB more on rank 0\n",
                      gibibytes((int64_t)plan.tower));
    buffer_printf(report, "context of %d tokens, KV cache of %zu tokens, %d sequences, %d tokens a step\n",
                  plan.context, plan_cache_tokens(&host->ranks[0].needs, plan.blocks), host->limits.sequences,
                  host->limits.tokens);
    describe_windows(host, plan, report);
}
