/* The first decision of start-up: which devices. */
#include "engine/start/stages.h"

static const Architecture *architecture_of(const RankPool *pool) {
    return checkpoint_architecture(pool->options.checkpoint);
}

static int count_devices(Startup *startup, DeviceKind kind, Error *error) {
    startup->backend = backend_load(kind, error);
    return startup->backend ? startup->backend->count(error) : 0;
}

int devices_that_split(const Architecture *architecture, int count, int hosts) {
    while (count > 1 && !model_can_split(architecture, count * hosts, &(Error){0}))
        count--;
    return count;
}

bool devices_are_present(const DeviceList *asked, int count, Error *error) {
    for (int i = 0; i < asked->count; i++)
        if (asked->names[i].index >= count)
            return fail(error, ERROR_UNAVAILABLE, "there is no %s: CUDA sees %d GPU%s",
                        device_label(asked->names[i]).text, count, count == 1 ? "" : "s");
    return true;
}

static bool choose_automatically(Startup *startup, Error *error) {
    RankPool *pool = startup->pool;
    DeviceList *devices = &pool->devices;
    int hosts = pool->options.config->cluster.hosts;
    int found = count_devices(startup, DEVICE_CUDA, error), count = 0;
    for (int i = 0; i < found && count < MAX_RANKS / hosts; i++)
        if (startup->backend->is_usable(i, error))
            devices->names[count++] = (DeviceName){DEVICE_CUDA, i};
    if (count == 0 && pool->options.config->require_gpu)
        return fail_in(error, "no GPU can be used (set \"devices\": [\"cpu\"] to serve without one)");
    if (count == 0) {
        log_warning("using the CPU, because no GPU can be used: %s", error->message);
        *devices = (DeviceList){.count = 1, .names = {{.kind = DEVICE_CPU}}};
        return count_devices(startup, DEVICE_CPU, error) > 0;
    }

    count = devices_that_split(architecture_of(pool), count, hosts);
    log_info("using %d of %d GPUs", count, found);
    devices->count = count;
    return true;
}

static bool can_split(const RankPool *pool, Error *error) {
    int hosts = pool->options.config->cluster.hosts;
    if (model_can_split(architecture_of(pool), rank_pool_group_size(pool), error))
        return true;
    return hosts > 1 && fail_in(error, "%d hosts with %d device%s each", hosts, pool->devices.count,
                                pool->devices.count == 1 ? "" : "s");
}

bool devices_choose(Startup *startup, Error *error) {
    RankPool *pool = startup->pool;
    const DeviceList *asked = &pool->options.config->devices;
    if (asked->count == 0)
        return choose_automatically(startup, error) && can_split(pool, error);
    pool->devices = *asked;
    if (!can_split(pool, error))
        return false;
    int count = count_devices(startup, asked->names[0].kind, error);
    return count > 0 && devices_are_present(asked, count, error);
}
