/* Plans memory for GPUs that this host need not have: the real planner, given ranks without devices. */
#include <stdlib.h>

#include "team.h"

/* Stands for what a real start finds missing from a GPU: its context, NCCL's buffers and kernels' scratch. */
static const size_t unmeasured_bytes = (size_t)1 << 30;

static const Backend absent_backend = {.default_step_tokens = GPU_STEP_TOKENS};

static bool imagine_ranks(Team *team, Device *device, size_t gpu_bytes, Error *error) {
    /* Except on Hopper, a product of many rows multiplies its quantised matrix out first. */
    size_t taken = unmeasured_bytes + team->limits.quantised_matrix * type_size(device->activation_type);
    for (int i = 0; i < team->devices.count; i++) {
        int number = team_rank_number(team, i);
        Model *model =
            model_new(team->options.checkpoint, device, number, team_group_size(team), &team->limits, error);
        if (!model)
            return false;
        Rank *rank = &team->ranks[team->rank_count++];
        rank->index = i;
        rank->number = number;
        rank->device = device;
        rank->model = model;
        rank->memory = (DeviceMemory){.free = gpu_bytes - MIN(taken, gpu_bytes), .total = gpu_bytes};
    }
    return true;
}

static bool estimate(const EngineOptions *options, DeviceList devices, size_t gpu_bytes, Buffer *report,
                     Error *error) {
    DataType type = gpu_type_for(checkpoint_architecture(options->checkpoint)->stored_type);
    Device device = {.description = "assumed", .weight_type = type, .activation_type = type};
    AUTO_FREE Team *team = allocate(1, sizeof *team);
    team->options = *options;
    team->backend = &absent_backend;
    team->devices = devices;

    bool occupied = false;
    bool fits = plan_limits(team, error) && imagine_ranks(team, &device, gpu_bytes, error) &&
                plan_memory(team, &occupied, error);
    if (fits)
        plan_describe(team, report);
    for (int i = 0; i < team->rank_count; i++)
        model_free(team->ranks[i].model);
    return fits;
}

bool engine_estimate(const Config *config, const Checkpoint *checkpoint, size_t gpu_bytes, Buffer *report,
                     Error *error) {
    const EngineOptions options = {.config = config, .checkpoint = checkpoint};
    const Architecture *architecture = checkpoint_architecture(checkpoint);
    DeviceList devices = config->devices;
    int hosts = config->cluster.hosts;
    if (devices.count > 0 && devices.names[0].kind != DEVICE_CUDA)
        return fail(error, ERROR_USAGE, "--gpu-memory plans for GPUs, but the devices are CPUs");
    if (devices.count > 0)
        return model_can_split(architecture, devices.count * hosts, error) &&
               estimate(&options, devices, gpu_bytes, report, error);

    bool has_split = false;
    while (devices.count < MAX_RANKS / hosts) {
        devices.names[devices.count] = (DeviceName){DEVICE_CUDA, devices.count};
        Error ignored;
        if (!model_can_split(architecture, ++devices.count * hosts, has_split ? &ignored : error))
            continue;
        has_split = true;
        if (estimate(&options, devices, gpu_bytes, report, error))
            return true;
        if (error->kind != ERROR_UNAVAILABLE)
            return false;
    }
    return fail_in(error, "no number of such GPUs holds the model");
}
