/* What would stop the next process's start, as far as one that still holds the devices can tell. */
#include "engine/start/speculation.h"
#include "engine/start/stages.h"
#include "tpd/engine.h"

static const size_t unknown_bytes = (size_t)1 << 50;

/* "auto" becomes the GPUs that are there, or the CPU. */
static bool foresee_devices(const Config *config, const Architecture *architecture, DeviceList *devices,
                            Error *error) {
    *devices = config->devices;
    if (devices->count > 0 && devices->names[0].kind == DEVICE_CPU)
        return true;
    const Backend *backend = backend_load(DEVICE_CUDA, error);
    int found = backend ? backend->count(error) : 0, hosts = config->cluster.hosts;
    if (found > 0 && devices->count > 0)
        return devices_are_present(devices, found, error);
    if (devices_pick(backend, found, architecture, hosts, devices, error))
        return true;
    *devices = (DeviceList){.count = 1, .names = {{.kind = DEVICE_CPU}}};
    return (config->devices.count == 0 && !config->require_gpu) || fail_in(error, "no GPU can be used");
}

bool engine_foresee(const Config *config, const Checkpoint *checkpoint, const EngineLoad *now, Error *error) {
    const Architecture *architecture = checkpoint_architecture(checkpoint);
    DeviceList devices;
    if (!foresee_devices(config, architecture, &devices, error))
        return false;
    DeviceKind kind = devices.names[0].kind;
    int group_size = devices.count * config->cluster.hosts;
    HostSizes host = {.config = config, .rank_count = devices.count};
    if (!model_can_split(architecture, group_size, error) ||
        !plan_limits(config, architecture, group_size, backend_load(kind, error)->default_step_tokens,
                     &host.limits, error))
        return false;

    DataType type = kind == DEVICE_CUDA ? gpu_type_for(architecture->stored_type) : architecture->stored_type;
    size_t bytes = now->device_bytes > 0 && now->device_kind == kind ? now->device_bytes : unknown_bytes;
    for (int i = 0; i < devices.count; i++)
        host.ranks[i] = (RankSizes){.number = devices.count * config->cluster.host + i,
                                    .device = devices.names[i],
                                    .memory = {.free = bytes, .total = bytes}};
    bool needs_tower = config->images == SWITCH_ON && config->cluster.host == 0;
    return (!needs_tower || plan_absent_tower(&host, checkpoint, type, true, error)) &&
           speculation_plan(&(DraftingPlan){.checkpoint = checkpoint, .host = host},
                            &(Device){.weight_type = type, .activation_type = type}, error);
}
