/* The first decisions of start-up: which devices, and how large a step. */
#include "team.h"

enum {
    MIN_SAMPLES = 64 /* scoring a prompt advances by at most this many tokens a step */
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
    int hosts = team->options.config->cluster.hosts;
    int found = count_devices(team, DEVICE_CUDA, error), count = 0;
    for (int i = 0; i < found && count < MAX_RANKS / hosts; i++)
        if (team->backend->is_usable(i, error))
            devices->names[count++] = (DeviceName){DEVICE_CUDA, i};
    if (count == 0 && team->options.config->require_gpu)
        return fail_in(error, "no GPU can be used (set \"devices\": [\"cpu\"] to serve without one)");
    if (count == 0) {
        log_warning("using the CPU, because no GPU can be used: %s", error->message);
        *devices = (DeviceList){.count = 1, .names = {{.kind = DEVICE_CPU}}};
        return count_devices(team, DEVICE_CPU, error) > 0;
    }

    while (count > 1 && !model_can_split(architecture_of(team), count * hosts, error))
        count--;
    log_info("using %d of %d GPUs", count, found);
    devices->count = count;
    return true;
}

static bool can_split(const Team *team, Error *error) {
    int hosts = team->options.config->cluster.hosts;
    if (model_can_split(architecture_of(team), team_group_size(team), error))
        return true;
    return hosts > 1 && fail_in(error, "%d hosts with %d device%s each", hosts, team->devices.count,
                                team->devices.count == 1 ? "" : "s");
}

bool plan_devices(Team *team, Error *error) {
    const DeviceList *asked = &team->options.config->devices;
    if (asked->count == 0)
        return choose_automatically(team, error) && can_split(team, error);
    team->devices = *asked;
    if (!can_split(team, error))
        return false;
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
    model_limits(architecture, team_group_size(team), limits);
    limits->tokens = config->max_step_tokens > 0
                         ? config->max_step_tokens
                         : MAX(team->backend->default_step_tokens, config->max_sequences);
    limits->sequences = MIN(config->max_sequences, limits->tokens);
    limits->samples = MIN(MAX(limits->sequences, MIN_SAMPLES), limits->tokens);
    limits->context = config->max_context > 0 ? config->max_context : architecture->max_positions;
    return true;
}
