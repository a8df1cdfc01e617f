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
    for (RankSizes *rank = host.ranks; rank < host.ranks + devices.count; rank++)
        if (!model_estimate(checkpoint, type, rank->number, group_size, &host.limits, &rank->needs, error))
            return false;

    MemoryPlan plan;
    bool occupied = false;
    if (!plan_memory(&host, &plan, &occupied, error))
        return false;
    if (config->images != SWITCH_OFF && config->cluster.host == 0 &&
        !plan_with_absent_tower(&host, checkpoint, type, false, &plan, error)) {
        if (config->images == SWITCH_ON)
            return false;
        buffer_printf(report, "images are off: %s\n", error->message);
    }
    plan_warn_of_short_context(&host, plan);
    plan_describe(&host, plan, report);
    speculation_describe(architecture, host.limits.drafts, report);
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
