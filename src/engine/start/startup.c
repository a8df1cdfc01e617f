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
    for (int i = 0; i < MAX_RANKS; i++) {
        buffer_free(&startup->ranks[i].weights_name);
        buffer_free(&startup->ranks[i].cache_name);
    }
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

bool startup_lay_out_model(Rank *rank, void *context, Error *error) {
    (void)context;
    const RankPool *pool = rank->pool;
    model_free(rank->model);
    free(rank->pass);
    rank->pass = NULL;
    rank->model = model_new(pool->options.checkpoint, rank->device, rank->number, rank_pool_group_size(pool),
                            &pool->limits, error);
    if (checkpoint_architecture(pool->options.checkpoint)->drafter.kind != DRAFTER_NONE)
        rank->pass = allocate(1, step_size(max_step_pages(&pool->limits)));
    return rank->model != NULL;
}

static bool lay_out(Rank *rank, void *context, Error *error) {
    return startup_lay_out_model(rank, context, error) && known_sums_prepare(rank, error) &&
           tower_lay_out(rank, context, error);
}

static bool connect_rank(Rank *rank, void *context, Error *error) {
    (void)context;
    return comm_connect(rank->comm, error);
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

bool startup_stage(Startup *startup, const char *status, RankCall *call, Error *error) {
    RankPool *pool = startup->pool;
    if (atomic_load(&pool->stopping))
        return fail(error, ERROR_UNAVAILABLE, "asked to stop while starting");
    supervisor_set_status(pool->options.supervisor, "%s", status);
    return rank_pool_call(pool, call, startup, NULL, error);
}

/* Under systemd, a driver that is late or a GPU that is still occupied must not use up the start limit. */
bool startup_wait_for_gpu(Startup *startup, double deadline, const Error *error) {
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
        if (!startup_wait_for_gpu(startup, deadline, error))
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
    while (!startup_stage(startup, "Opening devices", open_device, error))
        if (!startup_wait_for_gpu(startup, deadline, error))
            return false;
    return true;
}

static bool connect_ranks(Startup *startup, Error *error) {
    RankPool *pool = startup->pool;
    if (pool->options.config->cluster.hosts > 1 && !pool->options.cluster)
        return true; /* a check, without the other hosts */
    if (!hosts_introduce(startup, error) ||
        !startup_stage(startup, "Connecting ranks", connect_rank, error) || !hosts_meet(startup, error) ||
        !peers_choose(startup, error))
        return false;
    double start = clock_seconds();
    bool right = startup_stage(startup, "Testing sums", probe_all_sums, error);
    startup->probe_seconds = clock_seconds() - start;
    return right;
}

HostSizes startup_sizes(const Startup *startup) {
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
    host.ranks[0].tower = tower_to_allocate(startup, host.ranks[0].has_weights);
    return host;
}

static bool prepare(Startup *startup, Error *error) {
    double deadline = clock_seconds() + startup->pool->options.config->device_wait_s;
    return start_ranks(startup, deadline, error) && memory_fit_drafter(startup, error) &&
           startup_stage(startup, "Checking the model", lay_out, error) && connect_ranks(startup, error) &&
           memory_divide(startup, deadline, error) && tower_fit(startup, error);
}

static void describe(const Startup *startup, Buffer *report) {
    HostSizes host = startup_sizes(startup);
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
    return startup_stage(startup, "Checking the model", lay_out, error) &&
           startup_stage(startup, "Connecting ranks", connect_rank, error) && links_test(startup, out, error);
}

static void log_plan(const Startup *startup) {
    AUTO_BUFFER report = {0};
    describe(startup, &report);
    char *rest = NULL;
    for (char *line = strtok_r(report.data, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        log_info("%s", line);
}

static Capacity capacity_of(const Startup *startup) {
    HostSizes host = startup_sizes(startup);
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
    if (!startup_stage(startup, "Warming up", probe_forward, error) ||
        (tries_largest && !startup_stage(startup, "Warming up", probe_largest, error)))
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
    if (!startup_stage(startup, "Allocating memory", place_model, error) ||
        !startup_stage(startup, "Loading weights", weights_load, error))
        return false;
    double loaded = clock_seconds();
    if (!hosts_meet(startup, error) || !startup_stage(startup, "Capturing graphs", capture_graphs, error) ||
        !hosts_meet(startup, error) || !warm_up(startup, error) || !hosts_meet(startup, error))
        return false;
    log_info("devices took %.2f s, weights %.2f s and warming up %.2f s", prepared - start, loaded - prepared,
             clock_seconds() - loaded);
    *capacity = capacity_of(startup);
    tower_offer(startup, capacity);
    return true;
}
