/* Divides the devices' memory among weights, KV pages and recurrent states, and describes the result. */
#include "team.h"

enum {
    MIN_CONTEXT = 2048,          /* memory may shorten the context to this, unless max_context is set */
    MIN_GPU_RESERVE = 512 << 20, /* graphs and cuBLAS's kernels arrive after the plan is made */
    MIN_STATES = 2,              /* a running sequence, and a snapshot */
    MIN_SNAPSHOTS = 16,          /* where memory allows */
};

/* More than a GPU's context, NCCL's buffers and the kernels' scratch take. */
static const int64_t rank_overhead = (int64_t)2 << 30;

static double gibibytes(int64_t bytes) {
    return (double)bytes / (1 << 30);
}

static bool share_memory(const Team *team, int rank, int other) {
    return team->devices.names[rank].index == team->devices.names[other].index;
}

/* One device's memory, and the claims on it of all the ranks that use it. In bytes. */
typedef struct Budget {
    int64_t free;
    int64_t total;
    int64_t reserve;
    int64_t fixed; /* weights and activations that are not there yet */
    int64_t page;
    int64_t state;
} Budget;

/* What gpu_memory_fraction leaves alone includes what other processes hold. The driver does not say which
 * part of the memory in use is ours, so `own` is an upper bound. Where the whole share is not free, all of it
 * counts as ours: a start that meets its predecessor's memory should wait, not settle for a small cache. */
static int64_t gpu_reserve(Budget budget, int64_t own, double fraction) {
    int64_t share = (int64_t)((double)budget.total * fraction), beyond_share = budget.free - (share - own);
    int64_t reserve = MAX(budget.total - share, MIN_GPU_RESERVE);
    return beyond_share >= MIN_GPU_RESERVE ? MIN(reserve, beyond_share) : reserve;
}

static Budget budget_of(const Team *team, int rank) {
    DeviceMemory memory = team->ranks[rank].memory;
    Budget budget = {.free = (int64_t)memory.free, .total = (int64_t)memory.total};
    int64_t own = 0;
    for (int other = 0; other < team->rank_count; other++) {
        if (!share_memory(team, rank, other))
            continue;
        ModelMemory needs = model_memory(team->ranks[other].model);
        budget.fixed +=
            (int64_t)(needs.activations + (team->ranks[other].weights_adopted ? 0 : needs.weights));
        own += rank_overhead + (int64_t)(team->ranks[other].weights_adopted ? needs.weights : 0);
        budget.page += (int64_t)needs.page;
        budget.state += (int64_t)needs.state;
    }

    const Config *config = team->options.config;
    if (team->devices.names[rank].kind == DEVICE_CUDA)
        budget.reserve = gpu_reserve(budget, own, config->gpu_memory_fraction);
    else if (config->kv_cache_tokens == 0)
        budget.reserve = MAX(budget.free - budget.fixed, 0) / 2; /* the host has other uses */
    return budget;
}

/* What `bytes` leave for sequences. One page and one state are the probe's. */
static int64_t spare_within(Budget budget, int64_t bytes) {
    return bytes - budget.reserve - budget.fixed - budget.page - budget.state;
}

static int64_t pages_within(Budget budget, int64_t bytes, int64_t states) {
    return (spare_within(budget, bytes) - states * budget.state) / budget.page;
}

/* A state for each sequence and as many snapshots, but in no more than half of the spare memory: a state can
 * weigh as much as thousands of tokens of KV cache. */
static int count_states(const Team *team, int64_t least_pages) {
    int sequences = team->limits.sequences;
    int64_t states = sequences + MAX(sequences, MIN_SNAPSHOTS);
    for (int rank = 0; rank < team->rank_count; rank++) {
        Budget budget = budget_of(team, rank);
        if (budget.state == 0)
            return 0;
        int64_t spare = spare_within(budget, budget.free);
        states = MIN(states, MIN(spare / 2, spare - least_pages * budget.page) / budget.state);
    }
    return (int)MAX(states, MIN_STATES);
}

static bool report_shortage(const Team *team, int rank, int64_t pages, bool *occupied, Error *error) {
    Budget budget = budget_of(team, rank);
    *occupied = pages_within(budget, budget.total - MIN_GPU_RESERVE, team->state_count) >= pages;
    return fail(
        error, ERROR_UNAVAILABLE,
        "%s has %.2f of %.2f GiB free, but needs %.2f for weights and activations, %.2f for a KV cache "
        "of %lld tokens and %.2f in reserve; %s",
        device_label(team->devices.names[rank]).text, gibibytes(budget.free), gibibytes(budget.total),
        gibibytes(budget.fixed), gibibytes(pages * budget.page + team->state_count * budget.state),
        (long long)pages * PAGE_TOKENS, gibibytes(budget.reserve),
        *occupied ? "another process holds the rest"
                  : "lower max_context or kv_cache_tokens, or add devices");
}

bool plan_memory(Team *team, bool *occupied, Error *error) {
    const Config *config = team->options.config;
    int64_t pages = team->limits.sequences * divide_up(team->limits.context, PAGE_TOKENS);
    int64_t least = divide_up(config->max_context ?: MIN(team->limits.context, MIN_CONTEXT), PAGE_TOKENS);
    if (config->kv_cache_tokens > 0) {
        if (config->kv_cache_tokens < config->max_context)
            return fail(error, ERROR_INVALID, "kv_cache_tokens is %d, too few for max_context, which is %d",
                        config->kv_cache_tokens, config->max_context);
        pages = least = divide_up(config->kv_cache_tokens, PAGE_TOKENS);
    }
    pages = MIN(pages, INT32_MAX / PAGE_TOKENS - 1);
    team->state_count = count_states(team, least);

    for (int rank = 0; rank < team->rank_count; rank++) {
        Budget budget = budget_of(team, rank);
        pages = MIN(pages, pages_within(budget, budget.free, team->state_count));
        if (pages < least)
            return report_shortage(team, rank, least, occupied, error);
    }
    team->page_count = (int)pages;
    team->context = MIN(team->limits.context, team->page_count * PAGE_TOKENS);
    if (team->context < team->limits.context)
        log_warning("the KV cache shortens the context from %d to %d tokens", team->limits.context,
                    team->context);
    return true;
}

SchedulerLimits plan_scheduler(const Team *team) {
    const Config *config = team->options.config;
    int vocabulary = checkpoint_architecture(team->options.checkpoint)->vocabulary;
    size_t idle_bytes = config->kv_cache_tokens > 0 ? 0 : team->backend->idle_cache_bytes;
    return (SchedulerLimits){
        .tokens = team->limits.tokens,
        .samples = team->limits.samples,
        .sequences = team->limits.sequences,
        .pages = team->page_count,
        /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): the budget counts at least rank 0's own page */
        .idle_pages = idle_bytes > 0 ? (int)(idle_bytes / budget_of(team, 0).page) : team->page_count,
        .states = team->state_count,
        .prefix_cache = config->prefix_cache,
        .vocabulary = vocabulary,
        .edit_words = logit_edits_capacity(team->limits.samples, vocabulary),
    };
}

void plan_describe(const Team *team, Buffer *report) {
    for (const Rank *rank = team->ranks; rank < team->ranks + team->rank_count; rank++) {
        ModelMemory needs = model_memory(rank->model);
        buffer_printf(
            report, "rank %d on %s (%s): weights %.2f GiB%s, activations %.2f GiB, KV cache %.2f GiB",
            rank->number, device_label(team->devices.names[rank->index]).text, rank->device->description,
            gibibytes((int64_t)needs.weights), rank->weights_adopted ? " (kept and verified)" : "",
            gibibytes((int64_t)needs.activations), gibibytes((int64_t)needs.page * team->page_count));
        if (team->state_count > 0)
            buffer_printf(report, ", %d recurrent states %.2f GiB", team->state_count,
                          gibibytes((int64_t)needs.state * team->state_count));
        buffer_printf(report, "\n");
    }
    buffer_printf(report, "context of %d tokens, KV cache of %d tokens, %d sequences, %d tokens a step\n",
                  team->context, team->page_count * PAGE_TOKENS, team->limits.sequences, team->limits.tokens);
    if (team_group_size(team) > 1 && team->probe_seconds > 0)
        buffer_printf(report, "a test all-reduce over %s was right, in %.1f ms\n",
                      comm_group_version(team->group), team->probe_seconds * 1e3);
}
