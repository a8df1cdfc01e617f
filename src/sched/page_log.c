/* The log has an entry for every unit of every group, so nothing is appended or compacted. A kill at any
 * instruction leaves an entry whole or absent, since `used` is written last and cleared first. */
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "page_log_hooks.h"
#include "scheduler.h"

typedef struct Entry {
    _Atomic uint64_t used; /* the next process evicts the lowest first; 0 is no entry */
    PrefixKey key;
} Entry;

typedef struct Memory {
    _Atomic uint64_t is_doubted;
    int32_t ends[GROUP_COUNT]; /* no entry was ever written from here on, so those cost no memory */
    Entry entries[];           /* group by group */
} Memory;

/* A unit on its way into the log. */
typedef struct Publication {
    int group;
    int32_t number;
    uint64_t time;
    PrefixKey key;
} Publication;

typedef struct PublicationQueue {
    Publication *items;
    size_t count;
    size_t capacity;
} PublicationQueue;

typedef struct GroupLog {
    int32_t count;
    Entry *entries;
    uint64_t *published_at; /* the time of the publication that is on its way, or 0 */
    uint64_t *used;         /* what its entry will say */
} GroupLog;

struct PageLog {
    Memory *memory;
    Pool *pool;
    GroupLog groups[GROUP_COUNT];
    PublicationQueue due;
    PublicationQueue stamping;
    uint64_t clock;
};

size_t page_log_size(const CacheLayout *layout, int blocks) {
    return sizeof(Memory) + units_before(layout, blocks, GROUP_COUNT) * sizeof(Entry);
}

void page_log_doubt(void *memory) {
    atomic_store(&((Memory *)memory)->is_doubted, true);
}

bool page_log_is_doubted(const void *memory) {
    return atomic_load(&((const Memory *)memory)->is_doubted) != 0;
}

PageLog *page_log_open(Scheduler *scheduler, void *memory) {
    PageLog *log = allocate(1, sizeof *log);
    log->memory = memory;
    log->pool = scheduler->cache.pool;
    Entry *entries = log->memory->entries;
    for (int group = 0; group < GROUP_COUNT; group++) {
        int32_t count = scheduler->limits.blocks * units_per_block(&scheduler->limits.layout, group);
        log->groups[group] =
            (GroupLog){count, entries, allocate(count, sizeof(uint64_t)), allocate(count, sizeof(uint64_t))};
        entries += count;
    }
    pool_keep_log(log->pool, log);
    return log;
}

void page_log_free(PageLog *log) {
    if (!log)
        return;
    for (GroupLog *group = log->groups; group < log->groups + GROUP_COUNT; group++) {
        free(group->published_at);
        free(group->used);
    }
    free(log->due.items);
    free(log->stamping.items);
    free(log);
}

static KeyedUnit keyed_unit(int group, int32_t number, const PrefixKey *key) {
    return (KeyedUnit){group, number, XXH3_64bits_withSeed(key, sizeof *key, (uint64_t)group << 32 | number)};
}

/* The key goes too, so that no flipped bit can bring the entry back. */
static void strike(Entry *entry) {
    if (atomic_load(&entry->used) == 0)
        return;
    atomic_store(&entry->used, 0);
    entry->key = (PrefixKey){0};
}

/* ---- What the last process left */

typedef struct Found {
    uint64_t used;
    KeyedUnit unit;
} Found;

static int by_use(const void *left, const void *right) {
    const Found *a = left, *b = right;
    return (a->used > b->used) - (a->used < b->used);
}

KeyedUnit *page_log_read(PageLog *log, size_t *count) {
    AUTO_FREE Found *found = allocate(1, sizeof *found);
    size_t capacity = 1;
    *count = 0;
    for (int group = 0; group < GROUP_COUNT; group++) {
        int32_t end = MIN(log->memory->ends[group], log->groups[group].count);
        for (int32_t number = 0; number < end; number++) {
            const Entry *entry = &log->groups[group].entries[number];
            if (atomic_load(&entry->used) == 0)
                continue;
            found = array_reserve(found, &capacity, *count + 1, sizeof *found);
            found[(*count)++] = (Found){atomic_load(&entry->used), keyed_unit(group, number, &entry->key)};
        }
    }
    qsort(found, *count, sizeof *found, by_use);
    KeyedUnit *units = allocate(*count, sizeof *units);
    for (size_t i = 0; i < *count; i++)
        units[i] = found[i].unit;
    return units;
}

bool page_log_restore(PageLog *log, KeyedUnit unit, bool is_intact) {
    Entry *entry = &log->groups[unit.group].entries[unit.number];
    PrefixKey key = entry->key;
    bool is_entered = is_intact && keyed_unit(unit.group, unit.number, &key).seed == unit.seed &&
                      pool_restore(log->pool, unit.group, unit.number, &key);
    if (!is_entered)
        strike(entry);
    return is_entered;
}

/* ---- What the pool does */

static void push(PublicationQueue *queue, Publication publication) {
    queue->items = array_reserve(queue->items, &queue->capacity, queue->count + 1, sizeof publication);
    queue->items[queue->count++] = publication;
}

static void drop_front(PublicationQueue *queue, size_t count) {
    queue->count -= count;
    if (queue->count > 0)
        memmove(queue->items, queue->items + count, queue->count * sizeof *queue->items);
}

void page_log_published(PageLog *log, int group, int32_t number, const PrefixKey *key) {
    strike(&log->groups[group].entries[number]); /* one that damage to `ends` has hidden */
    page_log_used(log, group, number, USE_HELD);
    log->groups[group].published_at[number] = log->clock;
    push(&log->due, (Publication){group, number, log->clock, *key});
}

void page_log_withdrawn(PageLog *log, int group, int32_t number) {
    log->groups[group].published_at[number] = 0;
    strike(&log->groups[group].entries[number]);
}

/* What is held outlasts all that is not. Pages are taken and published from a prefix's start, and should be
 * forgotten from its end, so among those the later goes first. */
void page_log_used(PageLog *log, int group, int32_t number, Use use) {
    log->clock++;
    const uint64_t orders[] = {
        [USE_HELD] = UINT64_MAX - log->clock, [USE_RELEASED] = log->clock, [USE_SPARE] = 1};
    uint64_t used = log->groups[group].used[number] = orders[use];
    Entry *entry = &log->groups[group].entries[number];
    if (atomic_load(&entry->used) != 0)
        atomic_store_explicit(&entry->used, used, memory_order_relaxed);
}

/* ---- Serving */

/* An equal key would not show this: a later step, which may yet be aborted, could be writing the unit again.
 */
static bool still_stands(const PageLog *log, const Publication *publication) {
    return log->groups[publication->group].published_at[publication->number] == publication->time;
}

void page_log_take_due(PageLog *log, UnitList *list) {
    size_t taken = 0;
    for (list->count = 0; taken < log->due.count && list->count < MAX_STAMPS; taken++) {
        const Publication *due = &log->due.items[taken];
        if (!still_stands(log, due))
            continue;
        list->units[list->count++] = keyed_unit(due->group, due->number, &due->key);
        push(&log->stamping, *due);
    }
    drop_front(&log->due, taken);
}

void page_log_confirm(PageLog *log, const UnitList *list) {
    for (int i = 0; i < list->count; i++) {
        const Publication *stamped = &log->stamping.items[i];
        if (!still_stands(log, stamped))
            continue;
        const GroupLog *group = &log->groups[stamped->group];
        int32_t *end = &log->memory->ends[stamped->group];
        *end = MAX(*end, stamped->number + 1);
        group->entries[stamped->number].key = stamped->key;
        atomic_store(&group->entries[stamped->number].used, group->used[stamped->number]);
    }
    drop_front(&log->stamping, list->count);
}
