/* Measures the devices' memory and divides it.
 *
 * What is only on by default never stops a start. A kept cache, kept weights with a tower in them, and the
 * drafter of "auto" each give way to what the configuration requires. A tower gets what is left (tower.c). */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <xxhash.h>

#include "engine/start/speculation.h"
#include "engine/start/stages.h"

static bool measure_memory(Rank *rank, void *context, Error *error) {
    Startup *startup = context;
    DeviceMemory *memory = &startup->ranks[rank->index].memory;
    *memory = rank->device->ops->memory(rank->device);
    /* The driver counts the page cache as taken, although it gives way. */
    if (rank->pool->cards[rank->index].is_unified)
        memory->free = MIN(device_host_memory().free, memory->total);
    return rank_device_ok(rank, error);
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

/* A cache that was taken over keeps its size, if all that is required still fits beside it. */
static bool fit_kept_cache(Startup *startup, Error *error) {
    if (startup->kept_blocks == 0)
        return true;
    for (int attempt = 0; attempt < 2; attempt++) {
        /* The last process's memory, or its weights', may still be on its way back. */
        if ((attempt > 0 && !await_freed_memory(startup, error)) ||
            !rank_pool_call(startup->pool, measure_memory, startup, NULL, error))
            return false;
        HostSizes host = startup_sizes(startup), bare = host;
        bare.ranks[0].tower = 0;
        startup->has_cache = plan_around_cache(&bare, startup->kept_blocks, &startup->plan);
        if (startup->has_cache && startup->tower && host.config->images == SWITCH_ON)
            startup->has_cache = plan_with_tower(&host, true, &startup->plan, &(Error){0});
        if (startup->has_cache) {
            plan_warn_of_short_context(&host, startup->plan);
            return true;
        }
    }
    return cache_give_up(startup, "too little memory is left beside it", error) &&
           await_freed_memory(startup, error);
}

/* ---- Yielding
 *
 * A restart cannot tell from the free memory what the first start found, and must choose alike to have any
 * use for what was kept. So a name in systemd's store says how far this model and configuration had to yield.
 */

static char *yields_prefix(const EngineOptions *options) {
    const uint64_t facts[] = {checkpoint_fingerprint(checkpoint_without_mtp(options->checkpoint)),
                              config_digest(options->config, (const char *const[]){NULL})};
    return string_format(WEIGHTS_PREFIX "yields-%016" PRIx64 "-", XXH3_64bits(facts, sizeof facts));
}

static char *yields_name(const EngineOptions *options, int yields) {
    AUTO_FREE char *prefix = yields_prefix(options);
    return string_format("%s%d", prefix, yields);
}

static int recall_yields(const EngineOptions *options) {
    AUTO_FREE char *prefix = yields_prefix(options);
    AUTO_BUFFER name = {0};
    AUTO_CLOSE int descriptor = options->store ? store_claim(options->store, prefix, &name) : -1;
    return descriptor < 0 ? 0 : (int)strtol(name.data + strlen(prefix), NULL, 10);
}

static void remember_yields(const EngineOptions *options, int before, int now) {
    if (!options->store || !supervisor_under_systemd())
        return;
    AUTO_FREE char *old_name = yields_name(options, before), *name = yields_name(options, now);
    AUTO_CLOSE int descriptor = memfd_create("tpd-yields", MFD_CLOEXEC);
    if (before > 0)
        store_remove(options->store, old_name);
    if (descriptor >= 0)
        (void)store_put(options->store, name, descriptor); /* or else a restart loads the weights again */
}

static void yield(Startup *startup, int times, const char *reason) {
    RankPool *pool = startup->pool;
    for (int i = 0; i < times; i++)
        startup->yields += speculation_yield(pool->options.config, &pool->options.checkpoint,
                                             rank_pool_group_size(pool), &pool->limits);
    if (times > 0)
        speculation_warn_of_yield(&pool->limits, reason);
}

/* Its devices were opened for the model with its head, which asks no less of them. */
bool memory_fit_drafter(Startup *startup, Error *error) {
    RankPool *pool = startup->pool;
    if (!rank_pool_call(pool, measure_memory, startup, NULL, error))
        return false;
    HostSizes host = {.config = pool->options.config, .rank_count = pool->rank_count};
    for (int i = 0; i < pool->rank_count; i++)
        host.ranks[i] =
            (RankSizes){.number = i, .device = pool->devices.names[i], .memory = startup->ranks[i].memory};
    if (speculation_fit(host, pool->options.checkpoint) != pool->options.checkpoint)
        speculation_yield(host.config, &pool->options.checkpoint, pool->rank_count, &pool->limits);
    yield(startup, recall_yields(&pool->options),
          "too little memory was free before the restart; stop and start the service to choose again");
    return true;
}

/* What a start would find if nothing had been kept. */
static HostSizes sizes_afresh(const Startup *startup) {
    HostSizes host = startup_sizes(startup);
    for (int i = 0; i < host.rank_count; i++) {
        RankSizes *keeper = &host.ranks[i];
        for (int j = 0; keeper->has_weights && j < host.rank_count; j++)
            if (host.ranks[j].device.index == keeper->device.index)
                host.ranks[j].memory.free += keeper->needs.weights + startup->ranks[i].tower_bytes;
        keeper->has_weights = false;
    }
    host.ranks[0].tower = tower_to_allocate(startup, false);
    return host;
}

static bool make_room(Startup *startup, int yields, Error *error) {
    RankPool *pool = startup->pool;
    if (yields > 0)
        remember_yields(&pool->options, startup->yields, startup->yields + yields);
    else
        log_warning("loading the weights afresh: the vision tower that was kept with them leaves no room");
    const Checkpoint *before = pool->options.checkpoint;
    yield(startup, yields, NO_ROOM_TO_DRAFT);
    bool keeps_weights = yields > 0 && pool->options.checkpoint == before; /* lookup has none */
    return (keeps_weights || rank_pool_call(pool, weights_give_up, startup, NULL, error)) &&
           rank_pool_call(pool, startup_lay_out_model, startup, NULL, error) &&
           await_freed_memory(startup, error);
}

/* ---- A new cache */

static bool plan_new_cache(Startup *startup, double deadline, Error *error) {
    RankPool *pool = startup->pool;
    for (bool has_settled = false; rank_pool_call(pool, measure_memory, startup, NULL, error);) {
        HostSizes host = startup_sizes(startup);
        if (plan_required(&host, &startup->plan, &(bool){false}, error)) {
            plan_warn_of_short_context(&host, startup->plan);
            return true;
        }
        DraftingPlan less = {.checkpoint = pool->options.checkpoint, .host = sizes_afresh(startup)};
        if (!speculation_plan(&less, pool->ranks[0].device, error)) {
            if (!less.occupied || !startup_wait_for_gpu(startup, deadline, error))
                return false;
            has_settled = false;
            continue;
        }
        /* Nothing is given up for a predecessor's memory that is on its way back. */
        if (!(has_settled ? make_room(startup, less.yields, error) : await_freed_memory(startup, error)))
            return false;
        has_settled = true;
    }
    return false;
}

bool memory_divide(Startup *startup, double deadline, Error *error) {
    return startup_stage(startup, "Verifying kept weights", weights_adopt, error) &&
           cache_adopt(startup, error) && drop_stale_memory(startup, error) &&
           fit_kept_cache(startup, error) && (startup->has_cache || plan_new_cache(startup, deadline, error));
}
