/* Brings the ranks up, one chore at a time.
 *
 * Each chore is a barrier. That matters on GPUs: allocating memory or loading a kernel on one thread can
 * deadlock with a collective that another thread has running, so no chore does both. */
#include <sched.h>
#include <string.h>

#include "team.h"

static int threads_per_rank(const Team *team) {
    int threads = team->options.config->cpu_threads;
    cpu_set_t cores;
    if (threads == 0 && sched_getaffinity(0, sizeof cores, &cores) == 0)
        threads = CPU_COUNT(&cores);
    return MAX(threads / team->devices.count, 1);
}

static bool open_device(Rank *rank, Error *error) {
    const Team *team = rank->team;
    const DeviceOptions options = {
        .name = team->devices.names[rank->index],
        .stored_type = checkpoint_architecture(team->options.checkpoint)->stored_type,
        .limits = team->limits,
        .threads = threads_per_rank(team),
        .comm = rank->comm,
        .peer_all_reduce = team->options.config->peer_all_reduce,
        .progress = rank->progress,
        .fault = team->fault,
    };
    if (!rank->device)
        rank->device = team->backend->open(&options, error);
    return rank->device != NULL;
}

static bool lay_out_model(Rank *rank, Error *error) {
    const Team *team = rank->team;
    rank->model = model_new(team->options.checkpoint, rank->device, rank->number, team_group_size(team),
                            &team->limits, error);
    return rank->model && probe_prepare(rank, error);
}

static bool connect_rank(Rank *rank, Error *error) {
    return comm_connect(rank->comm, error);
}

static bool measure_memory(Rank *rank, Error *error) {
    rank->memory = rank->device->ops->memory(rank->device);
    return rank_device_ok(rank, error);
}

static bool place_model(Rank *rank, Error *error) {
    if (!weights_allocate(rank, error))
        return false;
    Device *device = rank->device;
    ModelMemory needs = model_memory(rank->model);
    ModelBlocks blocks = {.weights = rank->weights, .page_count = rank->team->page_count + 1};
    blocks.activations = device->ops->allocate(device, needs.activations);
    blocks.cache = device->ops->allocate(device, needs.page * blocks.page_count);
    if (needs.state > 0) {
        blocks.state_count = rank->team->state_count + 1;
        blocks.states = device->ops->allocate(device, needs.state * blocks.state_count);
    }
    model_place(rank->model, blocks);
    return rank_device_ok(rank, error);
}

static bool capture_graphs(Rank *rank, Error *error) {
    graphs_capture(rank);
    return rank_device_ok(rank, error);
}

static bool stage(Team *team, const char *status, Chore *chore, Error *error) {
    if (atomic_load(&team->stopping))
        return fail(error, ERROR_UNAVAILABLE, "asked to stop while starting");
    supervisor_set_status(team->options.supervisor, "%s", status);
    return team_do(team, chore, NULL, error);
}

/* Under systemd, a driver that is late or a GPU that is still occupied must not use up the start limit.
 * Pauses, and says whether to try again. */
static bool wait_for_gpu(Team *team, double deadline, const Error *error) {
    bool on_cpu = team->devices.count > 0 && team->devices.names[0].kind == DEVICE_CPU;
    if (error->kind != ERROR_UNAVAILABLE || on_cpu || !team->options.store || !supervisor_under_systemd() ||
        clock_seconds() >= deadline + team->forming_s || atomic_load(&team->stopping))
        return false;
    if (!team->has_waited)
        log_warning("waiting up to %g s for a GPU: %s", team->options.config->device_wait_s, error->message);
    team->has_waited = true;
    supervisor_set_status(team->options.supervisor, "Waiting for a GPU: %s", error->message);
    progress_tick(supervisor_engine_progress(team->options.supervisor));
    sleep_seconds(0.25);
    return true;
}

static bool start_ranks(Team *team, double deadline, Error *error) {
    while (!plan_devices(team, error))
        if (!wait_for_gpu(team, deadline, error))
            return false;
    if (!plan_limits(team, error))
        return false;
    team->group = team->backend->new_group(team->options.config, team_group_size(team), &team->limits, error);
    DeviceList all = team->devices;
    if (!team->group || !hosts_form(team, &all, error))
        return false;

    supervisor_note_version(team->options.supervisor, "transport", comm_group_version(team->group));
    if (team->backend->version)
        supervisor_note_version(team->options.supervisor, "cuda", team->backend->version);
    if (!team_start_ranks(team, &all, error))
        return false;
    while (!stage(team, "Opening devices", open_device, error))
        if (!wait_for_gpu(team, deadline, error))
            return false;
    return true;
}

static bool connect_ranks(Team *team, Error *error) {
    if (team->options.config->cluster.hosts > 1 && !team->options.cluster)
        return true; /* a check, without the other hosts */
    if (!hosts_introduce(team, error) || !stage(team, "Connecting ranks", connect_rank, error) ||
        !hosts_meet(team, error))
        return false;
    double start = clock_seconds();
    bool right = stage(team, "Testing an all-reduce", probe_collective, error);
    team->probe_seconds = clock_seconds() - start;
    return right;
}

/* systemd lets go of them in its own time. Until it has, their memory would be missing from the KV cache. */
static bool drop_stale_weights(Team *team, Error *error) {
    bool dropped = team->options.store && store_drop_unclaimed(team->options.store, "weights-");
    for (int i = 0; i < team->rank_count; i++)
        dropped |= team->ranks[i].weights_refused;
    if (!dropped || team->devices.names[0].kind == DEVICE_CPU)
        return true;
    for (size_t before = 0, now = 1; now > before;) {
        sleep_seconds(0.25);
        if (!team_do(team, measure_memory, NULL, error))
            return false;
        before = now;
        now = 0;
        for (int i = 0; i < team->rank_count; i++)
            now += team->ranks[i].memory.free;
    }
    return true;
}

static bool divide_memory(Team *team, double deadline, Error *error) {
    if (!stage(team, "Verifying kept weights", weights_adopt, error) || !drop_stale_weights(team, error))
        return false;
    for (bool occupied = false; team_do(team, measure_memory, NULL, error); occupied = false) {
        if (plan_memory(team, &occupied, error))
            return true;
        if (!occupied || !wait_for_gpu(team, deadline, error))
            break;
    }
    return false;
}

bool startup_prepare(Team *team, Error *error) {
    double deadline = clock_seconds() + team->options.config->device_wait_s;
    return start_ranks(team, deadline, error) && stage(team, "Checking the model", lay_out_model, error) &&
           connect_ranks(team, error) && peers_choose(team, error) && divide_memory(team, deadline, error);
}

static void log_plan(const Team *team) {
    AUTO_BUFFER report = {0};
    plan_describe(team, &report);
    char *rest = NULL;
    for (char *line = strtok_r(report.data, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        log_info("%s", line);
}

bool startup_run(Team *team, Error *error) {
    double start = clock_seconds();
    if (!startup_prepare(team, error) || !hosts_meet(team, error))
        return false;
    log_plan(team);
    double prepared = clock_seconds();
    if (!stage(team, "Allocating memory", place_model, error) ||
        !stage(team, "Loading weights", weights_load, error))
        return false;
    double loaded = clock_seconds();
    if (!hosts_meet(team, error) || !stage(team, "Capturing graphs", capture_graphs, error) ||
        !hosts_meet(team, error) || !stage(team, "Warming up", probe_forward, error) ||
        !hosts_meet(team, error))
        return false;
    log_info("devices took %.2f s, weights %.2f s and warming up %.2f s", prepared - start, loaded - prepared,
             clock_seconds() - loaded);
    return true;
}
