/* The decisions of start-up: which devices, how large a step, and how memory is divided. */
#include "team.h"

enum {
    MIN_SAMPLES = 64,            /* scoring a prompt advances by at most this many tokens a step */
    MIN_CONTEXT = 2048,          /* memory may shorten the context to this, unless max_context is set */
    MIN_GPU_RESERVE = 512 << 20, /* graphs and cuBLAS's kernels arrive after the plan is made */
};

static const Architecture *architecture_of(const Team *team) {
    return checkpoint_architecture(team->options.checkpoint);
}

static int count_devices(Team *team, DeviceKind kind, Error *error) {
    team->backend = backend_load(kind, error);
    return team->backend ? team->backend->count(error) : 0;
}

static bool choose_automatically(Team *team, Error *error) {
    DeviceList *devices = &team->devices;
    int found = count_devices(team, DEVICE_CUDA, error), count = 0;
    for (int i = 0; i < found && count < MAX_RANKS; i++)
        if (team->backend->is_usable(i, error))
            devices->names[count++] = (DeviceName){DEVICE_CUDA, i};
    if (count == 0 && team->options.config->require_gpu)
        return fail_in(error, "no GPU can be used (set \"devices\": [\"cpu\"] to serve without one)");
    if (count == 0) {
        log_warning("using the CPU, because no GPU can be used: %s", error->message);
        *devices = (DeviceList){.count = 1, .names = {{.kind = DEVICE_CPU}}};
        return count_devices(team, DEVICE_CPU, error) > 0;
    }

    while (count > 1 && !model_can_split(architecture_of(team), count, error))
        count--;
    log_info("using %d of %d GPUs", count, found);
    devices->count = count;
    return true;
}

bool plan_devices(Team *team, Error *error) {
    const DeviceList *asked = &team->options.config->devices;
    if (asked->count == 0)
        return choose_automatically(team, error);
    if (!model_can_split(architecture_of(team), asked->count, error))
        return false;

    team->devices = *asked;
    int count = count_devices(team, asked->names[0].kind, error);
    if (count == 0)
        return false;
    for (int i = 0; i < asked->count; i++)
        if (asked->names[i].index >= count)
            return fail(error, ERROR_UNAVAILABLE, "there is no %s: CUDA sees %d GPU%s",
                        device_label(asked->names[i]).text, count, count == 1 ? "" : "s");
    return true;
}

bool plan_limits(Team *team, Error *error) {
    const Config *config = team->options.config;
    const Architecture *architecture = architecture_of(team);
    if (config->max_context > architecture->max_positions)
        return fail(error, ERROR_INVALID, "max_context is %d, but the model has only %d positions",
                    config->max_context, architecture->max_positions);

    DeviceLimits *limits = &team->limits;
    model_limits(architecture, team->devices.count, limits);
    limits->tokens = config->max_step_tokens > 0
                         ? config->max_step_tokens
                         : MAX(team->backend->default_step_tokens, config->max_sequences);
    limits->sequences = MIN(config->max_sequences, limits->tokens);
    limits->samples = MIN(MAX(limits->sequences, MIN_SAMPLES), limits->tokens);
    limits->context = config->max_context > 0 ? config->max_context : architecture->max_positions;
    return true;
}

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
} Budget;

static Budget budget_of(const Team *team, int rank) {
    DeviceMemory memory = team->ranks[rank].memory;
    Budget budget = {.free = (int64_t)memory.free, .total = (int64_t)memory.total};
    for (int other = 0; other < team->rank_count; other++) {
        if (!share_memory(team, rank, other))
            continue;
        ModelMemory needs = model_memory(team->ranks[other].model);
        budget.fixed +=
            (int64_t)(needs.activations + (team->ranks[other].weights_adopted ? 0 : needs.weights));
        budget.page += (int64_t)needs.page;
    }

    const Config *config = team->options.config;
    if (team->devices.names[rank].kind == DEVICE_CUDA)
        budget.reserve =
            MAX((int64_t)((double)budget.total * (1 - config->gpu_memory_fraction)), MIN_GPU_RESERVE);
    else if (config->kv_cache_tokens == 0)
        budget.reserve = MAX(budget.free - budget.fixed, 0) / 2; /* the host has other uses */
    return budget;
}

static int64_t pages_within(Budget budget, int64_t bytes) {
    return (bytes - budget.reserve - budget.fixed) / budget.page - 1; /* one is the probe's */
}

static bool report_shortage(const Team *team, int rank, int64_t pages, bool *occupied, Error *error) {
    Budget budget = budget_of(team, rank);
    *occupied = pages_within(budget, budget.total - MIN_GPU_RESERVE) >= pages;
    return fail(
        error, ERROR_UNAVAILABLE,
        "%s has %.2f of %.2f GiB free, but needs %.2f for weights and activations, %.2f for a KV cache "
        "of %lld tokens and %.2f in reserve; %s",
        device_label(team->devices.names[rank]).text, gibibytes(budget.free), gibibytes(budget.total),
        gibibytes(budget.fixed), gibibytes(pages * budget.page), (long long)pages * PAGE_TOKENS,
        gibibytes(budget.reserve),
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

    for (int rank = 0; rank < team->rank_count; rank++) {
        Budget budget = budget_of(team, rank);
        pages = MIN(pages, pages_within(budget, budget.free));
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
        .vocabulary = architecture_of(team)->vocabulary,
        .steering_words = steering_capacity(team->limits.samples, architecture_of(team)->vocabulary),
    };
}

void plan_describe(const Team *team, Buffer *report) {
    for (const Rank *rank = team->ranks; rank < team->ranks + team->rank_count; rank++) {
        ModelMemory needs = model_memory(rank->model);
        buffer_printf(
            report, "rank %d on %s (%s): weights %.2f GiB%s, activations %.2f GiB, KV cache %.2f GiB\n",
            rank->index, device_label(team->devices.names[rank->index]).text, rank->device->description,
            gibibytes((int64_t)needs.weights), rank->weights_adopted ? " (kept and verified)" : "",
            gibibytes((int64_t)needs.activations), gibibytes((int64_t)needs.page * team->page_count));
    }
    buffer_printf(report, "context of %d tokens, KV cache of %d tokens, %d sequences, %d tokens a step\n",
                  team->context, team->page_count * PAGE_TOKENS, team->limits.sequences, team->limits.tokens);
    if (team->rank_count > 1)
        buffer_printf(report, "a test all-reduce over %s was right, in %.1f ms\n",
                      comm_group_version(team->group), team->probe_seconds * 1e3);
}
