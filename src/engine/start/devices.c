/* The first decision of start-up: which devices. */
#include "engine/start/stages.h"

static const Architecture *architecture_of(const RankPool *pool) {
    return checkpoint_architecture(pool->options.checkpoint);
}

static int count_devices(Startup *startup, DeviceKind kind, Error *error) {
    startup->backend = backend_load(kind, error);
    return startup->backend ? startup->backend->count(error) : 0;
}

static int devices_that_split(const Architecture *architecture, int count, int hosts) {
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

bool devices_pick(const Backend *backend, int found, const Architecture *architecture, int hosts,
                  DeviceList *picked, Error *error) {
    AUTO_FREE Card *cards = allocate(found, sizeof *cards);
    for (int i = 0; i < found; i++)
        if (!backend->describe(i, &cards[i], error))
            cards[i] = (Card){0};
    *picked = (DeviceList){0};
    size_t most_bytes = 0;
    for (int first = 0; first < found; first++) {
        DeviceList alike = {0};
        for (int i = first; i < found && alike.count < MAX_RANKS / hosts; i++)
            if (cards_are_alike(&cards[i], &cards[first]))
                alike.names[alike.count++] = (DeviceName){DEVICE_CUDA, i};
        alike.count = devices_that_split(architecture, alike.count, hosts);
        size_t bytes = alike.count * round_up((int64_t)cards[first].bytes, 1 << 30);
        if (bytes > most_bytes) {
            most_bytes = bytes;
            *picked = alike;
        }
    }
    return picked->count > 0;
}

static bool choose_automatically(Startup *startup, Error *error) {
    RankPool *pool = startup->pool;
    DeviceList *devices = &pool->devices;
    int found = count_devices(startup, DEVICE_CUDA, error);
    if (devices_pick(startup->backend, found, architecture_of(pool), pool->options.config->cluster.hosts,
                     devices, error)) {
        log_info("using %d of %d GPUs", devices->count, found);
        return true;
    }
    /* A damaged installation is not a machine without GPUs. */
    if (!startup->backend && error->kind == ERROR_INVALID)
        return false;
    if (pool->options.config->require_gpu)
        return fail_in(error, "no GPU can be used (set \"devices\": [\"cpu\"] to serve without one)");
    log_warning("using the CPU, because no GPU can be used: %s", error->message);
    *devices = (DeviceList){.count = 1, .names = {{.kind = DEVICE_CPU}}};
    return count_devices(startup, DEVICE_CPU, error) > 0;
}

static bool describe_cards(Startup *startup, Error *error) {
    RankPool *pool = startup->pool;
    int unlike = 0;
    for (int i = 0; startup->backend->describe && i < pool->devices.count; i++) {
        if (!startup->backend->describe(pool->devices.names[i].index, &pool->cards[i], error))
            return false;
        unlike = cards_are_alike(&pool->cards[i], &pool->cards[0]) ? unlike : i;
        bool is_same = i == 0 || pool->cards[i].capability == startup->capability;
        startup->capability = is_same ? pool->cards[i].capability : MIXED_CAPABILITIES;
    }
    if (unlike > 0)
        log_warning("the GPUs are unlike: %s is %s and %s is %s; all go at the pace of the slowest%s",
                    device_label(pool->devices.names[0]).text, pool->cards[0].name,
                    device_label(pool->devices.names[unlike]).text, pool->cards[unlike].name,
                    startup->capability == MIXED_CAPABILITIES ? ", with the kernels that every card has"
                                                              : "");
    return true;
}

bool devices_suit_group(const RankPool *pool, Error *error) {
    for (int i = 0; i < pool->devices.count; i++)
        if (!comm_group_supports(pool->group, pool->cards[i].capability, error))
            return fail_in(error, "%s (%s)", device_label(pool->devices.names[i]).text, pool->cards[i].name);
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
        return choose_automatically(startup, error) && can_split(pool, error) &&
               describe_cards(startup, error);
    pool->devices = *asked;
    if (!can_split(pool, error))
        return false;
    int count = count_devices(startup, asked->names[0].kind, error);
    return count > 0 && devices_are_present(asked, count, error) && describe_cards(startup, error);
}
