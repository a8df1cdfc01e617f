/* Brings the ranks up, one call at a time.
 *
 * Each call is a barrier. That matters on GPUs: allocating memory or loading a kernel on one thread can
 * deadlock with a collective that another thread has running, so no call does both. */
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "engine/start/speculation.h"
#include "engine/start/stages.h"

Startup *startup_new(RankPool *pool) {
    Startup *startup = allocate(1, sizeof *startup);
    startup->pool = pool;
    for (int i = 0; i < MAX_RANKS; i++)
        startup->ranks[i].weights_descriptor = startup->ranks[i].cache_descriptor = -1;
    startup->log_descriptor = -1;
    return startup;
}

void startup_free(Startup *startup) {
    cache_close_log(startup);
    tower_free(startup->tower);
    for (int i = 0; i < MAX_RANKS; i++)
        buffer_free(&startup->ranks[i].cache_name);
    free(startup);
}

static int threads_per_rank(const RankPool *pool) {
    int threads = pool->options.config->cpu_threads;
    cpu_set_t cores;
    if (threads == 0 && sched_getaffinity(0, sizeof cores, &cores) == 0)
        threads = CPU_COUNT(&cores);
    return MAX(threads / pool->devices.count, 1);
}

static bool open_device(Rank *rank, void *context, Error *error) {
    Startup *startup = context;
    const RankPool *pool = rank->pool;
    const DeviceOptions options = {
        .name = pool->devices.names[rank->index],
        .stored_type = checkpoint_architecture(pool->options.checkpoint)->stored_type,
        .limits = pool->limits,
        .threads = threads_per_rank(pool),
        .comm = rank->comm,
        .peer_all_reduce = !peers_obstacle(startup),
        .has_unlike_peers = startup->capability == MIXED_CAPABILITIES,
        .progress = rank->progress,
        .fault = pool->fault,
    };
    if (startup->backend->describe)
        card_bind_thread(&pool->cards[rank->index], "");
    if (!rank->device)
        rank->device = startup->backend->open(&options, error);
    return rank->device != NULL;
}

static bool lay_out_model(Rank *rank, void *context, Error *error) {
    const RankPool *pool = rank->pool;
    rank->model = model_new(pool->options.checkpoint, rank->device, rank->number, rank_pool_group_size(pool),
                            &pool->limits, error);
    if (checkpoint_architecture(pool->options.checkpoint)->drafter.kind != DRAFTER_NONE)
        rank->pass = allocate(1, step_size(max_step_pages(&pool->limits)));
    return rank->model && known_sums_prepare(rank, error) && tower_lay_out(rank, context, error);
}

static bool connect_rank(Rank *rank, void *context, Error *error) {
    (void)context;
    return comm_connect(rank->comm, error);
}

static bool measure_memory(Rank *rank, void *context, Error *error) {
    Startup *startup = context;
    DeviceMemory *memory = &startup->ranks[rank->index].memory;
    *memory = rank->device->ops->memory(rank->device);
    /* The driver counts the page cache as taken, although it gives way. */
    if (rank->pool->cards[rank->index].is_unified)
        memory->free = MIN(device_host_memory().free, memory->total);
    return rank_device_ok(rank, error);
}

static bool place_model(Rank *rank, void *context, Error *error) {
    Startup *startup = context;
    if (!weights_allocate(rank, startup, error))
        return false;
    Device *device = rank->device;
    ModelMemory needs = model_memory(rank->model);
    rank->probe_block = startup->plan.blocks;
    ModelBuffers buffers = {.weights = startup->ranks[rank->index].weights};
    buffers.activations = device->ops->allocate(device, needs.activations);
    cache_allocate(rank, startup, &buffers);
    model_place(rank->model, buffers);
    return rank_device_ok(rank, error) && tower_allocate(rank, startup, error);
}

/* Streams that go on from a kept cache need only a few graphs, and should not wait for the others. */
static bool capture_graphs(Rank *rank, void *context, Error *error) {
    const Startup *startup = context;
    graphs_choose_sizes(rank);
    return startup->has_cache || graphs_capture_all(rank, NULL, error);
}

static bool stage(Startup *startup, const char *status, RankCall *call, Error *error) {
    RankPool *pool = startup->pool;
    if (atomic_load(&pool->stopping))
        return fail(error, ERROR_UNAVAILABLE, "asked to stop while starting");
    supervisor_set_status(pool->options.supervisor, "%s", status);
    return rank_pool_call(pool, call, startup, NULL, error);
}

/* Under systemd, a driver that is late or a GPU that is still occupied must not use up the start limit.
 * Pauses, and says whether to try again. */
static bool wait_for_gpu(Startup *startup, double deadline, const Error *error) {
    RankPool *pool = startup->pool;
    bool on_cpu = pool->devices.count > 0 && pool->devices.names[0].kind == DEVICE_CPU;
    if (error->kind != ERROR_UNAVAILABLE || on_cpu || !pool->options.store || !supervisor_under_systemd() ||
        clock_seconds() >= deadline + startup->forming_s || atomic_load(&pool->stopping))
        return false;
    if (!startup->has_waited)
        log_warning("waiting up to %g s for a GPU: %s", pool->options.config->device_wait_s, error->message);
    startup->has_waited = true;
    supervisor_set_status(pool->options.supervisor, "Waiting for a GPU: %s", error->message);
    progress_tick(supervisor_engine_progress(pool->options.supervisor));
    sleep_seconds(0.25);
    return true;
}

static bool start_ranks(Startup *startup, double deadline, Error *error) {
    RankPool *pool = startup->pool;
    while (!devices_choose(startup, error))
        if (!wait_for_gpu(startup, deadline, error))
            return false;
    int step_tokens = startup->backend->default_step_tokens;
    if (!tower_describe(startup, &step_tokens, error) ||
        !plan_limits(pool->options.config, checkpoint_architecture(pool->options.checkpoint),
                     rank_pool_group_size(pool), step_tokens, &pool->limits, error))
        return false;
    pool->group =
        startup->backend->new_group(pool->options.config, rank_pool_group_size(pool), &pool->limits, error);
    DeviceList all = pool->devices;
    if (!pool->group || !devices_suit_group(pool, error) || !hosts_form(startup, &all, error))
        return false;

    supervisor_note_version(pool->options.supervisor, "transport", comm_group_version(pool->group));
    if (startup->backend->version)
        supervisor_note_version(pool->options.supervisor, "cuda", startup->backend->version);
    if (!rank_pool_start(pool, &all, error) || !hosts_compare_cards(startup, error))
        return false;
    while (!stage(startup, "Opening devices", open_device, error))
        if (!wait_for_gpu(startup, deadline, error))
            return false;
    return true;
}

static bool connect_ranks(Startup *startup, Error *error) {
    RankPool *pool = startup->pool;
    if (pool->options.config->cluster.hosts > 1 && !pool->options.cluster)
        return true; /* a check, without the other hosts */
    if (!hosts_introduce(startup, error) || !stage(startup, "Connecting ranks", connect_rank, error) ||
        !hosts_meet(startup, error) || !peers_choose(startup, error))
        return false;
    double start = clock_seconds();
    bool right = stage(startup, "Testing sums", probe_all_sums, error);
    startup->probe_seconds = clock_seconds() - start;
    return right;
}

/* Waits until the GPUs' free memory has stopped growing. */
static bool await_freed_memory(Startup *startup, Error *error) {
    RankPool *pool = startup->pool;
    if (pool->devices.names[0].kind == DEVICE_CPU)
        return true;
    for (size_t before = 0, now = 1; now > before;) {
        sleep_seconds(0.25);
        if (!rank_pool_call(pool, measure_memory, startup, NULL, error))
            return false;
        before = now;
        now = 0;
        for (int i = 0; i < pool->rank_count; i++)
            now += startup->ranks[i].memory.free;
    }
    return true;
}

/* systemd lets go of it in its own time. Until it has, that memory would be missing from the KV cache. */
static bool drop_stale_memory(Startup *startup, Error *error) {
    RankPool *pool = startup->pool;
    bool dropped = pool->options.store && store_drop_unclaimed(pool->options.store, WEIGHTS_PREFIX);
    dropped |= startup->has_dropped;
    for (int i = 0; i < pool->rank_count; i++)
        dropped |= startup->ranks[i].weights_refused;
    /* A new cache is sized by what is free. A kept one has its size, and waits only if that proves too
     * little. */
    return !dropped || startup->kept_blocks > 0 || await_freed_memory(startup, error);
}

static HostSizes sizes_of(const Startup *startup) {
    const RankPool *pool = startup->pool;
    HostSizes host = {.config = pool->options.config, .limits = pool->limits, .rank_count = pool->rank_count};
    for (int i = 0; i < pool->rank_count; i++)
        host.ranks[i] = (RankSizes){
            .number = pool->ranks[i].number,
            .device = pool->devices.names[i],
            .description = pool->ranks[i].device->description,
            .memory = startup->ranks[i].memory,
            .needs = model_memory(pool->ranks[i].model),
            .has_weights = startup->ranks[i].weights_adopted,
        };
    return host;
}

/* A cache that was taken over keeps its size, if all else still fits beside it. */
static bool fit_kept_cache(Startup *startup, Error *error) {
    if (startup->kept_blocks == 0)
        return true;
    for (int attempt = 0; attempt < 2; attempt++) {
        /* The last process's memory, or its weights', may still be on its way back. */
        if ((attempt > 0 && !await_freed_memory(startup, error)) ||
            !rank_pool_call(startup->pool, measure_memory, startup, NULL, error))
            return false;
        HostSizes host = sizes_of(startup);
        startup->has_cache = plan_around_cache(&host, startup->kept_blocks, &startup->plan);
        if (startup->has_cache) {
            plan_warn_of_short_context(&host, startup->plan);
            return true;
        }
    }
    return cache_give_up(startup, "too little memory is left beside it", error) &&
           await_freed_memory(startup, error);
}

static bool divide_memory(Startup *startup, double deadline, Error *error) {
    RankPool *pool = startup->pool;
    if (!stage(startup, "Verifying kept weights", weights_adopt, error) || !cache_adopt(startup, error) ||
        !drop_stale_memory(startup, error) || !fit_kept_cache(startup, error))
        return false;
    if (startup->has_cache)
        return true;
    for (bool occupied = false; rank_pool_call(pool, measure_memory, startup, NULL, error);
         occupied = false) {
        HostSizes host = sizes_of(startup);
        if (plan_memory(&host, &startup->plan, &occupied, error)) {
            plan_warn_of_short_context(&host, startup->plan);
            return true;
        }
        if (!occupied || !wait_for_gpu(startup, deadline, error))
            break;
    }
    return false;
}

/* Its devices were opened for the model with its head, which asks no less of them. */
static bool fit_drafter(Startup *startup, Error *error) {
    RankPool *pool = startup->pool;
    const Config *config = pool->options.config;
    if (speculation_least(config, pool->options.checkpoint) == pool->options.checkpoint)
        return true;
    if (!rank_pool_call(pool, measure_memory, startup, NULL, error))
        return false;
    HostSizes host = {.config = config, .rank_count = pool->rank_count};
    for (int i = 0; i < pool->rank_count; i++)
        host.ranks[i] =
            (RankSizes){.number = i, .device = pool->devices.names[i], .memory = startup->ranks[i].memory};
    pool->options.checkpoint = speculation_fit(host, pool->options.checkpoint);
    return plan_limits(config, checkpoint_architecture(pool->options.checkpoint), pool->rank_count,
                       startup->backend->default_step_tokens, &pool->limits, error);
}

static bool prepare(Startup *startup, Error *error) {
    double deadline = clock_seconds() + startup->pool->options.config->device_wait_s;
    return start_ranks(startup, deadline, error) && fit_drafter(startup, error) &&
           stage(startup, "Checking the model", lay_out_model, error) && connect_ranks(startup, error) &&
           divide_memory(startup, deadline, error) && tower_fit(startup, sizes_of(startup), error);
}

static void describe(const Startup *startup, Buffer *report) {
    HostSizes host = sizes_of(startup);
    plan_describe(&host, startup->plan, report);
    speculation_describe(checkpoint_architecture(startup->pool->options.checkpoint), host.limits.drafts,
                         report);
    if (rank_pool_group_size(startup->pool) > 1 && startup->probe_seconds > 0)
        buffer_printf(report, "test all-reduces of 1 to %d rows over %s%s were right, in %.1f ms\n",
                      startup->pool->limits.tokens,
                      startup->pool->ranks[0].device->peer_rows > 0 ? "peer memory and " : "",
                      comm_group_version(startup->pool->group), startup->probe_seconds * 1e3);
}

bool startup_check(Startup *startup, Buffer *report, Error *error) {
    if (!prepare(startup, error))
        return false;
    describe(startup, report);
    return true;
}

bool startup_check_links(Startup *startup, FILE *out, Error *error) {
    if (!start_ranks(startup, 0, error))
        return false;
    links_show_cards(startup, out);
    return stage(startup, "Checking the model", lay_out_model, error) &&
           stage(startup, "Connecting ranks", connect_rank, error) && links_test(startup, out, error);
}

static void log_plan(const Startup *startup) {
    AUTO_BUFFER report = {0};
    describe(startup, &report);
    char *rest = NULL;
    for (char *line = strtok_r(report.data, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        log_info("%s", line);
}

static Capacity capacity_of(const Startup *startup) {
    HostSizes host = sizes_of(startup);
    int vocabulary = checkpoint_architecture(startup->pool->options.checkpoint)->vocabulary;
    size_t device_bytes = 0;
    for (int i = 0; i < host.rank_count; i++)
        device_bytes = MAX(device_bytes, host.ranks[i].memory.total);
    Capacity capacity = {
        .device_bytes = device_bytes,
        .scheduler = plan_scheduler(&host, startup->plan, vocabulary, startup->backend->idle_cache_bytes),
        .context = startup->plan.context,
        .pages_per_block = (double)host.ranks[0].needs.block / (double)host.ranks[0].needs.page,
    };
    capacity.scheduler.drafts = speculation_policy(checkpoint_architecture(startup->pool->options.checkpoint),
                                                   host.limits.drafts, startup->backend);
    return capacity;
}

/* The largest graph has collectives that no smaller one has, and must not first run for a user. Where a cache
 * was kept, the process that made it has run that graph. */
static bool warm_up(Startup *startup, Error *error) {
    RankPool *pool = startup->pool;
    bool tries_largest = rank_pool_group_size(pool) > 1 && !startup->has_cache;
    if (!stage(startup, "Warming up", probe_forward, error) ||
        (tries_largest && !stage(startup, "Warming up", probe_largest, error)))
        return false;
    uint64_t hashes[MAX_RANKS] = {0};
    for (int i = 0; i < pool->rank_count; i++)
        hashes[i] = pool->ranks[i].device->rows_hash;
    return rank_pool_rows_agree(pool, hashes) || fail(error, ERROR_FAULT, "%s", pool->fault->message);
}

bool startup_run(Startup *startup, Capacity *capacity, Error *error) {
    double start = clock_seconds();
    cache_drop_if_doubtful(startup);
    if (!prepare(startup, error) || !hosts_meet(startup, error))
        return false;
    cache_open_log(startup);
    log_plan(startup);
    double prepared = clock_seconds();
    if (!stage(startup, "Allocating memory", place_model, error) ||
        !stage(startup, "Loading weights", weights_load, error))
        return false;
    double loaded = clock_seconds();
    if (!hosts_meet(startup, error) || !stage(startup, "Capturing graphs", capture_graphs, error) ||
        !hosts_meet(startup, error) || !warm_up(startup, error) || !hosts_meet(startup, error))
        return false;
    log_info("devices took %.2f s, weights %.2f s and warming up %.2f s", prepared - start, loaded - prepared,
             clock_seconds() - loaded);
    *capacity = capacity_of(startup);
    tower_offer(startup, capacity);
    return true;
}
