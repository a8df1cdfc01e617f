/* Gets the KV cache's memory, and the leader's page log: from the process before, or else new.
 *
 * A rank's cache sits in systemd's store under a name that says what it is good for. A host takes over the
 * caches of all its ranks or of none. What they hold counts for nothing until the engine has checked it
 * against the page log (engine/stamps.c). */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "engine/start/arithmetic.h"
#include "engine/start/stages.h"
#include "tpd/page_log.h"

/* Releases that keep no cache drop whatever they do not know under this prefix, so going back to one frees
 * the memory. */
#define CACHE_PREFIX WEIGHTS_PREFIX "cache-"
#define LOG_NAME CACHE_PREFIX "log"

static const char *const AFTER_DOUBT = "a device fault or a bad result casts doubt on it";

static bool keeps_cache(const RankPool *pool) {
    const Config *config = pool->options.config;
    return pool->options.store && config->restart.keep_cache && config->prefix_cache &&
           supervisor_under_systemd();
}

static void say_why(const char *reason) {
    log_warning("the kept KV cache is computed again: %s", reason);
}

/* ---- Names: CACHE_PREFIX, the rank, these hashes, and the number of blocks */

enum {
    HASH_COUNT = 3,
    HASH_LENGTH = 17, /* with its hyphen */
};

static const char *const CHANGES[HASH_COUNT] = {
    "a file of the model has changed",
    "the devices, or a setting that shapes the cache, have changed",
    "the arithmetic has changed",
};

/* Any other key may change what the cache holds or how large it is, so a new key is safe from the start. The
 * model and the devices are known by what they are, not by their names. */
static const char *const HARMLESS_KEYS[] = {
    "model",           "devices",         "require_gpu",
    "served_name",     "chat_template",   "defaults",
    "listen",          "max_queue",       "request_memory_mib",
    "peer_all_reduce", "cpu_threads",     "cors_origins",
    "api_key_file",    "require_api_key", "admin_key_file",
    "request_log",     "state_dir",       "drain_timeout_s",
    "device_wait_s",   "nccl.",           "watchdog.",
    "restart.",        "cluster.",        NULL,
};

static uint64_t layout_of(const Rank *rank) {
    const RankPool *pool = rank->pool;
    ModelMemory needs = model_memory(rank->model);
    const uint64_t facts[] = {
        rank_pool_group_size(pool), pool->devices.count,
        rank->device->identity,     needs.weights,
        needs.activations,          needs.block,
        pool->limits.context,       pool->limits.sequences,
        pool->limits.tokens,        config_digest(pool->options.config, HARMLESS_KEYS),
    };
    return XXH3_64bits(facts, sizeof facts);
}

static char *prefix_of(const Rank *rank) {
    return string_format(CACHE_PREFIX "%d-", rank->number);
}

static char *name_of(const Rank *rank, int blocks) {
    AUTO_FREE char *prefix = prefix_of(rank);
    return string_format("%s%016" PRIx64 "-%016" PRIx64 "-%016" PRIx64 "-%d", prefix,
                         checkpoint_fingerprint(rank->pool->options.checkpoint), layout_of(rank),
                         arithmetic_of(rank->device), blocks);
}

/* Why a cache of that name is of no use to the rank, or NULL. */
static const char *read_name(const Rank *rank, const char *name, int *blocks) {
    AUTO_FREE char *prefix = prefix_of(rank);
    AUTO_FREE char *own = name_of(rank, 0);
    size_t length = strlen(prefix);
    for (int part = 0; part < HASH_COUNT; part++)
        if (strncmp(name, own, length += HASH_LENGTH) != 0)
            return CHANGES[part];
    *blocks = (int)strtol(name + length, NULL, 10);
    return NULL;
}

/* ---- A rank's memory: the blocks with the known-good step's, and then a stamp for each unit */

static size_t blocks_bytes(const Rank *rank, int blocks) {
    return model_memory(rank->model).block * ((size_t)blocks + 1);
}

static size_t kept_bytes(const Rank *rank, int blocks) {
    ModelMemory needs = model_memory(rank->model);
    return blocks_bytes(rank, blocks) +
           units_before(&needs.layout, blocks + 1, GROUP_COUNT) * sizeof(uint64_t);
}

static bool map_cache(Rank *rank, void *context, Error *error) {
    Startup *startup = context;
    RankStartup *own = &startup->ranks[rank->index];
    own->cache = rank->device->ops->keep_adopt(rank->device, KEPT_CACHE,
                                               kept_bytes(rank, startup->kept_blocks), own->cache_descriptor);
    return rank_device_ok(rank, error);
}

static bool unmap_cache(Rank *rank, void *context, Error *error) {
    ((Startup *)context)->ranks[rank->index].cache = NULL;
    rank->device->ops->keep_release(rank->device, KEPT_CACHE);
    return rank_device_ok(rank, error);
}

static char *make_kept_cache(Rank *rank, int blocks) {
    Device *device = rank->device;
    AUTO_CLOSE int descriptor = -1;
    char *cache = device->ops->keep_new(device, KEPT_CACHE, kept_bytes(rank, blocks), &descriptor);
    AUTO_FREE char *name = name_of(rank, blocks);
    if (!cache)
        log_warning("%s cannot export memory, so a restart will compute the KV cache again",
                    device->description);
    else if (!store_put(rank->pool->options.store, name, descriptor))
        log_warning("systemd's descriptor store has no room, so a restart will compute the KV cache again");
    return cache;
}

void cache_allocate(Rank *rank, Startup *startup, ModelBuffers *buffers) {
    Device *device = rank->device;
    int blocks = startup->kept_blocks ?: startup->plan.blocks; /* another host may have room for fewer */
    char *kept = startup->ranks[rank->index].cache;
    if (!kept && keeps_cache(rank->pool) && device->can_keep)
        kept = make_kept_cache(rank, blocks);
    buffers->block_count = blocks + 1;
    buffers->cache = kept ?: device->ops->allocate(device, blocks_bytes(rank, blocks));
    if (kept)
        rank->kept_cache = (KeptCache){
            .data = kept,
            .block_count = buffers->block_count,
            .stamps = (uint64_t *)(kept + blocks_bytes(rank, blocks)),
            .matches = device->ops->allocate(device, MAX_STAMPS),
            .extents = allocate(MAX_STAMPS, sizeof(UnitExtent)),
        };
}

/* ---- Taking over */

void cache_drop_if_doubtful(Startup *startup) {
    const EngineOptions *options = &startup->pool->options;
    bool is_doubtful = supervisor_previous_ending(options->supervisor) == ENDING_DEVICE_FAULT;
    if (!options->store || (keeps_cache(startup->pool) && !is_doubtful))
        return;
    startup->has_dropped = store_drop_unclaimed(options->store, CACHE_PREFIX);
    if (startup->has_dropped)
        say_why(is_doubtful ? AFTER_DOUBT : "restart.keep_cache or prefix_cache is off");
}

bool cache_give_up(Startup *startup, const char *reason, Error *error) {
    RankPool *pool = startup->pool;
    say_why(reason);
    for (RankStartup *own = startup->ranks; own < startup->ranks + pool->rank_count; own++)
        store_remove(pool->options.store, buffer_string(&own->cache_name));
    startup->kept_blocks = 0;
    startup->has_dropped = true;
    return rank_pool_call(pool, unmap_cache, startup, NULL, error);
}

/* Sets `kept_blocks`, or says why not. */
static const char *read_names(Startup *startup) {
    RankPool *pool = startup->pool;
    for (int i = 0; i < pool->rank_count; i++) {
        const RankStartup *own = &startup->ranks[i];
        int blocks = 0;
        const char *change =
            own->cache_descriptor >= 0 ? read_name(&pool->ranks[i], own->cache_name.data, &blocks) : NULL;
        if (change)
            return change;
        if (blocks <= 0 || (i > 0 && blocks != startup->kept_blocks))
            return "not every rank has kept its part";
        startup->kept_blocks = blocks;
    }
    return NULL;
}

bool cache_adopt(Startup *startup, Error *error) {
    RankPool *pool = startup->pool;
    if (!keeps_cache(pool))
        return true;
    if (pool->options.config->cluster.host == 0)
        startup->log_descriptor = store_claim(pool->options.store, LOG_NAME, NULL);
    bool has_any = false;
    for (int i = 0; i < pool->rank_count; i++) {
        RankStartup *own = &startup->ranks[i];
        AUTO_FREE char *prefix = prefix_of(&pool->ranks[i]);
        own->cache_descriptor = store_claim(pool->options.store, prefix, &own->cache_name);
        has_any |= own->cache_descriptor >= 0;
    }
    if (!has_any)
        return true;

    const char *obstacle = read_names(startup);
    if (!obstacle && !rank_pool_call(pool, map_cache, startup, NULL, error))
        return false;
    for (RankStartup *own = startup->ranks; own < startup->ranks + pool->rank_count; own++) {
        descriptor_close(&own->cache_descriptor);
        if (!obstacle && !own->cache)
            obstacle = "its memory cannot be mapped";
    }
    return !obstacle || cache_give_up(startup, obstacle, error);
}

/* ---- The page log */

static void *map_log(int descriptor, size_t bytes) {
    struct stat status;
    if (fstat(descriptor, &status) < 0 || (size_t)status.st_size != bytes)
        return NULL;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

/* The last process's, if every host has the cache that it describes. */
static void *adopt_log(Startup *startup) {
    if (!startup->has_cache) {
        if (startup->kept_blocks > 0)
            say_why("another host has not kept its part");
        return NULL;
    }
    void *memory = map_log(startup->log_descriptor, startup->log_bytes);
    if (memory && !page_log_is_doubted(memory))
        return memory;
    say_why(memory ? AFTER_DOUBT : "its page log is missing or damaged");
    if (memory)
        munmap(memory, startup->log_bytes);
    return NULL;
}

static void *make_log(Store *store, size_t bytes) {
    store_remove(store, LOG_NAME);
    AUTO_CLOSE int descriptor = memfd_create("tpd-page-log", MFD_CLOEXEC);
    bool is_stored =
        descriptor >= 0 && ftruncate(descriptor, (off_t)bytes) == 0 && store_put(store, LOG_NAME, descriptor);
    void *memory = is_stored ? map_log(descriptor, bytes) : NULL;
    if (!memory)
        log_warning("the page log cannot be stored, so a restart will compute the KV cache again");
    return memory;
}

void cache_open_log(Startup *startup) {
    RankPool *pool = startup->pool;
    if (keeps_cache(pool) && pool->options.config->cluster.host == 0) {
        ModelMemory needs = model_memory(pool->ranks[0].model);
        startup->log_bytes = page_log_size(&needs.layout, startup->plan.blocks);
        atomic_store(&pool->page_log,
                     adopt_log(startup) ?: make_log(pool->options.store, startup->log_bytes));
    }
    descriptor_close(&startup->log_descriptor);
}

void cache_close_log(Startup *startup) {
    void *memory = atomic_load(&startup->pool->page_log);
    if (memory)
        munmap(memory, startup->log_bytes);
    descriptor_close(&startup->log_descriptor);
}
