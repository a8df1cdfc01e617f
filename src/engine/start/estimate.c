/* Plans memory for GPUs that this host need not have. */
#include "engine/start/speculation.h"
#include "tpd/engine.h"

static bool estimate(const Config *config, const Checkpoint *checkpoint, DeviceList devices, size_t gpu_bytes,
                     Buffer *report, Error *error) {
    int group_size = devices.count * config->cluster.hosts;
    HostSizes host = {.config = config, .rank_count = devices.count};
    for (int i = 0; i < devices.count; i++)
        host.ranks[i] = (RankSizes){
            .number = devices.count * config->cluster.host + i,
            .device = devices.names[i],
            .description = "assumed",
            .memory = plan_idle_gpu(gpu_bytes),
        };
    checkpoint = speculation_fit(host, checkpoint);
    const Architecture *architecture = checkpoint_architecture(checkpoint);
    if (!plan_limits(config, architecture, group_size, GPU_STEP_TOKENS, &host.limits, error))
        return false;

    DataType type = gpu_type_for(architecture->stored_type);
    Error no_tower;
    bool is_tower_read = config->images == SWITCH_OFF || config->cluster.host > 0 ||
                         plan_absent_tower(&host, checkpoint, type, false, &no_tower);
    if (!is_tower_read && config->images == SWITCH_ON) {
        *error = no_tower;
        return false;
    }
    DraftingPlan plan = {.checkpoint = checkpoint, .host = host};
    if (!speculation_plan(&plan, &(Device){.weight_type = type, .activation_type = type}, error))
        return false;
    if (plan.yields > 0)
        speculation_warn_of_yield(&plan.host.limits, NO_ROOM_TO_DRAFT);
    if (!is_tower_read ||
        (host.ranks[0].tower > 0 && !plan_with_tower(&plan.host, false, &plan.memory, &no_tower)))
        buffer_printf(report, "images are off: %s\n", no_tower.message);
    plan_warn_of_short_context(&plan.host, plan.memory);
    plan_describe(&plan.host, plan.memory, report);
    speculation_describe(checkpoint_architecture(plan.checkpoint), plan.host.limits.drafts, report);
    return true;
}

bool engine_estimate(const Config *config, const Checkpoint *checkpoint, size_t gpu_bytes, Buffer *report,
                     Error *error) {
    const Architecture *architecture = checkpoint_architecture(checkpoint);
    DeviceList devices = config->devices;
    int hosts = config->cluster.hosts;
    if (devices.count > 0 && devices.names[0].kind != DEVICE_CUDA)
        return fail(error, ERROR_USAGE, "--gpu-memory plans for GPUs, but the devices are CPUs");
    if (devices.count > 0)
        return model_can_split(architecture, devices.count * hosts, error) &&
               estimate(config, checkpoint, devices, gpu_bytes, report, error);

    bool has_split = false;
    while (devices.count < MAX_RANKS / hosts) {
        devices.names[devices.count] = (DeviceName){DEVICE_CUDA, devices.count};
        Error ignored;
        if (!model_can_split(architecture, ++devices.count * hosts, has_split ? &ignored : error))
            continue;
        has_split = true;
        if (estimate(config, checkpoint, devices, gpu_bytes, report, error))
            return true;
        if (error->kind != ERROR_UNAVAILABLE)
            return false;
    }
    return fail_in(error, "no number of such GPUs holds the model");
}
