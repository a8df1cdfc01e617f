#include "engine/stamps.h"

#include <string.h>
#include <xxhash.h>

#include "engine/relay.h"

enum {
    /* Hosts compare only digests, so finding the unit on which two differ takes a dozen halvings. Beyond so
     * many, whole lists are given up instead. */
    MAX_HALVINGS = 256
};

/* ---- A rank */

static void enqueue(Rank *rank, const UnitList *list, uint8_t *matches) {
    const KeptCache *cache = &rank->kept_cache;
    ModelMemory needs = model_memory(rank->model);
    size_t slice = needs.block / needs.planes;
    UnitExtent *extents = cache->extents;
    for (int i = 0; i < list->count; i++) {
        KeyedUnit unit = list->units[i];
        size_t bytes = slice / MAX(units_per_block(&needs.layout, unit.group), 1);
        size_t slot = units_before(&needs.layout, cache->block_count, unit.group) + unit.number;
        extents[i] = (UnitExtent){cache->data + unit.number * bytes, bytes, unit.seed, cache->stamps + slot};
    }
    Stamping how = {needs.planes, slice * cache->block_count, matches};
    rank->device->ops->stamp(rank->device, how, extents, list->count);
}

void stamps_write(Rank *rank, const UnitList *list) {
    if (list->count > 0 && rank->kept_cache.data)
        enqueue(rank, list, NULL);
}

bool stamps_write_now(Rank *rank, void *context, Error *error) {
    const Task *task = context;
    stamps_write(rank, &task->units);
    uint64_t ignored; /* a download waits for all earlier work */
    if (rank->kept_cache.data)
        rank->device->ops->download(rank->device, &ignored, rank->kept_cache.stamps, sizeof ignored);
    return rank_device_ok(rank, error);
}

bool stamps_check(Rank *rank, void *context, Error *error) {
    Task *task = context;
    uint8_t *matches = rank->kept_cache.matches;
    enqueue(rank, &task->units, matches);
    rank->device->ops->download(rank->device, task->matches[rank->index], matches, task->units.count);
    return rank_device_ok(rank, error);
}

/* ---- A host */

static bool is_intact(const RankPool *pool, const Task *task, int index) {
    for (int rank = 0; rank < pool->rank_count; rank++)
        if (!task->matches[rank][index])
            return false;
    return true;
}

uint64_t stamps_digest(const RankPool *pool, const Task *task) {
    bool verdicts[MAX_STAMPS] = {0};
    for (int i = 0; i < task->units.count; i++)
        verdicts[i] = is_intact(pool, task, i);
    return XXH3_64bits(verdicts, task->units.count * sizeof *verdicts);
}

/* ---- The engine */

/* A call fails only by a fault, after which the engine ends. */
static bool call_ranks(RankPool *pool, RankCall *call, Task *task) {
    Error error;
    if (!rank_pool_call(pool, call, task, NULL, &error))
        fault_raise(pool->fault, FAULT_DEVICE, NO_RANK, "checksumming the KV cache failed: %s",
                    error.message);
    return !fault_is_raised(pool->fault);
}

bool stamps_flush(RankPool *pool, PageLog *log) {
    Task *task = rank_pool_task(pool, pool->posted);
    page_log_take_due(log, &task->units);
    if (task->units.count > 0 && call_ranks(pool, stamps_write_now, task))
        page_log_confirm(log, &task->units);
    return task->units.count > 0;
}

void stamps_restore(RankPool *pool, PageLog *log) {
    double start = clock_seconds();
    size_t count, pages = 0, snapshots = 0, batch = MAX_STAMPS;
    AUTO_FREE KeyedUnit *units = page_log_read(log, &count);
    for (size_t done = 0, halvings = 0; done < count;) {
        Task *task = rank_pool_task(pool, pool->posted);
        batch = MIN(batch, count - done);
        task->units.count = (int32_t)batch;
        memcpy(task->units.units, units + done, batch * sizeof *units);
        if (atomic_load(&pool->stopping) || !call_ranks(pool, stamps_check, task))
            return;
        bool hosts_agree = !pool->is_relaying || relay_dissenter(pool, pool->posted - 1) == NO_RANK;
        if (!hosts_agree && batch > 1 && halvings++ < MAX_HALVINGS) {
            batch /= 2;
            continue;
        }
        for (int i = 0; i < task->units.count; i++, done++)
            if (page_log_restore(log, units[done], hosts_agree && is_intact(pool, task, i)))
                ++*(units[done].group == STATE_GROUP ? &snapshots : &pages);
        batch = MIN(2 * batch, (size_t)MAX_STAMPS);
    }
    if (pages + snapshots < count)
        log_warning("%zu of %zu entries of the kept KV cache failed their check, and will be computed again",
                    count - pages - snapshots, count);
    if (count > 0)
        log_info("the KV cache has kept %zu pages and %zu snapshots, verified in %.3f s", pages, snapshots,
                 clock_seconds() - start);
}
