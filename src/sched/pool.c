/* A group that needs room takes a blank unit in one of its held blocks, or else a block that nobody holds, or
 * an idle unit in a held block. Between the last two it goes by what was unused for longer. But one held page
 * keeps a whole block from states and other groups, so it fills its held blocks once few others are left.
 *
 * Nothing is written to a block's records before its first use, so they cost no memory until then. */
#include "pool.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "page_log_hooks.h"

enum {
    MAX_BLOCKS_SEARCHED = 64, /* for the stalest unit */
    SCARCE_SHARE = 4,         /* unheld blocks are few when they are one in so many */
};

typedef struct Unit {
    int holders;
    bool is_published;
    uint64_t released_at; /* 0 if it is spare */
    PrefixKey key;
    LIST_ENTRY(Unit) in_bucket;
    TAILQ_ENTRY(Unit) in_block;
} Unit;

LIST_HEAD(Bucket, Unit);
TAILQ_HEAD(UnitQueue, Unit);

typedef struct BlockQueue {
    TAILQ_HEAD(, Block) blocks;
    int count;
} BlockQueue;

typedef struct Block {
    int group;
    int held;
    int idle;                /* units that are published, and held by nobody */
    uint64_t released_at;    /* the latest of its published units'; 0 if all were spare */
    struct UnitQueue unheld; /* the blank units, then the idle ones, the longest unused first */
    BlockQueue *queue;       /* NULL if every unit is held */
    TAILQ_ENTRY(Block) in_queue;
} Block;

typedef struct Group {
    int per_block; /* 0 if the model lacks the group */
    Unit *units;
    struct Bucket *buckets; /* one for each unit */
    int held_units;
    int held_blocks;
    BlockQueue with_blanks; /* these two have its held blocks that are not wholly held */
    BlockQueue with_idle;
} Group;

struct Pool {
    Block *blocks;
    int count;
    int touched; /* blocks from here on were never taken, so a lazily mapped cache has not paid for them */
    BlockQueue empty;
    BlockQueue idle; /* held by nobody, but not empty: the longest unused first */
    int max_idle;
    Group groups[GROUP_COUNT];
    uint64_t releases; /* the clock */
    PageLog *log;      /* or NULL */
};

Pool *pool_new(const CacheLayout *layout, int blocks, int max_idle) {
    Pool *pool = allocate(1, sizeof *pool);
    pool->blocks = allocate(blocks, sizeof *pool->blocks);
    pool->count = blocks;
    pool->max_idle = max_idle;
    TAILQ_INIT(&pool->empty.blocks);
    TAILQ_INIT(&pool->idle.blocks);
    for (Group *group = pool->groups; group < pool->groups + GROUP_COUNT; group++) {
        group->per_block = units_per_block(layout, (int)(group - pool->groups));
        group->units = allocate((size_t)blocks * group->per_block, sizeof *group->units);
        group->buckets = allocate((size_t)blocks * group->per_block, sizeof *group->buckets);
        TAILQ_INIT(&group->with_blanks.blocks);
        TAILQ_INIT(&group->with_idle.blocks);
    }
    return pool;
}

void pool_free(Pool *pool) {
    for (Group *group = pool->groups; group < pool->groups + GROUP_COUNT; group++) {
        free(group->units);
        free(group->buckets);
    }
    free(pool->blocks);
    free(pool);
}

/* ---- Blocks and their queues */

static Block *block_of(const Pool *pool, int group, int32_t number) {
    return &pool->blocks[number / pool->groups[group].per_block];
}

static BlockQueue *queue_for(Pool *pool, const Block *block) {
    Group *group = &pool->groups[block->group];
    if (block->held == 0)
        return block->idle > 0 ? &pool->idle : &pool->empty;
    if (block->held + block->idle < group->per_block)
        return &group->with_blanks;
    return block->idle > 0 ? &group->with_idle : NULL;
}

/* After its counts have changed. */
static void requeue(Pool *pool, Block *block) {
    BlockQueue *queue = queue_for(pool, block);
    if (queue == block->queue)
        return;
    if (block->queue) {
        TAILQ_REMOVE(&block->queue->blocks, block, in_queue);
        block->queue->count--;
    }
    block->queue = queue;
    if (!queue)
        return;
    if (queue == &pool->idle && block->released_at == 0)
        TAILQ_INSERT_HEAD(&queue->blocks, block, in_queue);
    else
        TAILQ_INSERT_TAIL(&queue->blocks, block, in_queue);
    queue->count++;
}

/* ---- Holding */

void pool_hold(Pool *pool, int group, int32_t number) {
    Unit *unit = &pool->groups[group].units[number];
    if (unit->holders++ > 0)
        return;
    Block *block = block_of(pool, group, number);
    TAILQ_REMOVE(&block->unheld, unit, in_block);
    block->idle -= unit->is_published;
    if (pool->log && unit->is_published)
        page_log_used(pool->log, group, number, USE_HELD);
    pool->groups[group].held_units++;
    pool->groups[group].held_blocks += block->held++ == 0;
    requeue(pool, block);
}

static void enter_idle(Block *block, Unit *unit, bool is_spare) {
    Unit *next = is_spare ? TAILQ_FIRST(&block->unheld) : NULL;
    while (next && !next->is_published)
        next = TAILQ_NEXT(next, in_block);
    if (next)
        TAILQ_INSERT_BEFORE(next, unit, in_block);
    else
        TAILQ_INSERT_TAIL(&block->unheld, unit, in_block);
}

static void release(Pool *pool, int group, int32_t number, bool is_spare) {
    Unit *unit = &pool->groups[group].units[number];
    if (--unit->holders > 0)
        return;
    Block *block = block_of(pool, group, number);
    if (unit->is_published) {
        enter_idle(block, unit, is_spare);
        block->idle++;
        unit->released_at = is_spare ? 0 : ++pool->releases;
        block->released_at = TAILQ_LAST(&block->unheld, UnitQueue)->released_at;
        if (pool->log)
            page_log_used(pool->log, group, number, is_spare ? USE_SPARE : USE_RELEASED);
    } else {
        TAILQ_INSERT_HEAD(&block->unheld, unit, in_block);
    }
    pool->groups[group].held_units--;
    pool->groups[group].held_blocks -= --block->held == 0;
    requeue(pool, block);
}

void pool_release(Pool *pool, int group, int32_t number) {
    release(pool, group, number, false);
}

void pool_release_spare(Pool *pool, int group, int32_t number) {
    release(pool, group, number, true);
}

int pool_holders(const Pool *pool, int group, int32_t number) {
    return pool->groups[group].units[number].holders;
}

int pool_unheld_blocks(const Pool *pool) {
    return pool->count - pool->touched + pool->empty.count + pool->idle.count;
}

double pool_blocks_used(const Pool *pool) {
    double used = 0;
    for (const Group *group = pool->groups; group < pool->groups + GROUP_COUNT; group++)
        used += (double)group->held_units / MAX(group->per_block, 1);
    return used;
}

/* ---- The prefix cache */

static struct Bucket *bucket_of(const Pool *pool, int group, const PrefixKey *key) {
    uint64_t hash;
    memcpy(&hash, key->bytes, sizeof hash);
    return &pool->groups[group].buckets[hash % ((size_t)pool->count * pool->groups[group].per_block)];
}

int32_t pool_find(const Pool *pool, int group, const PrefixKey *key) {
    const Unit *unit;
    LIST_FOREACH (unit, bucket_of(pool, group, key), in_bucket)
        if (memcmp(&unit->key, key, sizeof *key) == 0)
            return (int32_t)(unit - pool->groups[group].units);
    return NO_UNIT;
}

bool pool_is_published(const Pool *pool, int group, int32_t number) {
    return pool->groups[group].units[number].is_published;
}

void pool_withdraw(Pool *pool, int group, int32_t number) {
    if (number == NO_UNIT || !pool_is_published(pool, group, number))
        return;
    Unit *unit = &pool->groups[group].units[number];
    LIST_REMOVE(unit, in_bucket);
    unit->is_published = false;
    if (pool->log)
        page_log_withdrawn(pool->log, group, number);
    if (unit->holders > 0)
        return;
    Block *block = block_of(pool, group, number);
    TAILQ_REMOVE(&block->unheld, unit, in_block);
    TAILQ_INSERT_HEAD(&block->unheld, unit, in_block);
    block->idle--;
    requeue(pool, block);
}

static void enter(Pool *pool, int group, int32_t number, const PrefixKey *key) {
    Unit *unit = &pool->groups[group].units[number];
    unit->key = *key;
    unit->is_published = true;
    LIST_INSERT_HEAD(bucket_of(pool, group, key), unit, in_bucket);
}

bool pool_publish(Pool *pool, int group, int32_t number, const PrefixKey *key) {
    int32_t earlier = pool_find(pool, group, key);
    if (earlier != NO_UNIT && pool_holders(pool, group, earlier) > 0)
        return false;
    pool_withdraw(pool, group, earlier);
    enter(pool, group, number, key);
    if (pool->log)
        page_log_published(pool->log, group, number, key);
    return true;
}

/* ---- Taking */

/* Beyond what the group's held blocks have room for. */
static int blocks_needed(const Pool *pool, int index, const Demand *demand) {
    const Group *group = &pool->groups[index];
    int missing = demand->units[index] - (group->held_blocks * group->per_block - group->held_units);
    return missing > 0 ? (int)divide_up(missing, group->per_block) : 0;
}

static int blocks_to_spare(const Pool *pool, const Demand *demand) {
    int spare = pool_unheld_blocks(pool);
    for (int group = 0; group < GROUP_COUNT; group++)
        spare -= blocks_needed(pool, group, demand);
    return spare;
}

bool pool_fits(const Pool *pool, const Demand *demand) {
    return blocks_to_spare(pool, demand) >= 0;
}

/* Empties a block that nobody holds, and gives it to the group. */
static Block *assign(Pool *pool, Block *block, int group) {
    int32_t index = (int32_t)(block - pool->blocks);
    for (int i = 0; block->idle > 0; i++)
        pool_withdraw(pool, block->group, index * pool->groups[block->group].per_block + i);
    block->group = group;
    TAILQ_INIT(&block->unheld);
    size_t per_block = pool->groups[group].per_block;
    for (size_t i = 0; i < per_block; i++)
        TAILQ_INSERT_TAIL(&block->unheld, &pool->groups[group].units[index * per_block + i], in_block);
    return block;
}

static uint64_t unused_since(const Block *block) {
    return TAILQ_FIRST(&block->unheld)->released_at;
}

/* The held block whose idle unit was unused for longest, or NULL. */
static Block *find_stalest(const Group *group) {
    Block *stalest = TAILQ_FIRST(&group->with_idle.blocks), *block = stalest;
    for (int i = 0; block && i < MAX_BLOCKS_SEARCHED; i++, block = TAILQ_NEXT(block, in_queue))
        if (unused_since(block) < unused_since(stalest))
            stalest = block;
    return stalest;
}

/* The block whose first unheld unit the group is to take. */
static Block *choose_block(Pool *pool, int index, const Demand *demand) {
    const Group *group = &pool->groups[index];
    if (group->with_blanks.count > 0)
        return TAILQ_FIRST(&group->with_blanks.blocks);
    Block *held = find_stalest(group), *oldest = TAILQ_FIRST(&pool->idle.blocks);
    bool may_touch = pool->touched < pool->count && pool->idle.count <= pool->max_idle;
    bool is_scarce = blocks_to_spare(pool, demand) <= divide_up(pool->count, SCARCE_SHARE);
    /* An empty block is no reason to spare a stale unit: the next state would then cost a fresher snapshot.
     */
    if (held && (is_scarce || (!may_touch && oldest && unused_since(held) < oldest->released_at)))
        return held;
    if (pool->empty.count > 0)
        return assign(pool, TAILQ_FIRST(&pool->empty.blocks), index);
    return assign(pool, may_touch ? &pool->blocks[pool->touched++] : oldest, index);
}

int32_t pool_take(Pool *pool, int group, Demand *demand) {
    Block *block = choose_block(pool, group, demand);
    int32_t number = (int32_t)(TAILQ_FIRST(&block->unheld) - pool->groups[group].units);
    pool_hold(pool, group, number);
    pool_withdraw(pool, group, number);
    demand->units[group]--;
    return number;
}

/* ---- After a restart */

void pool_keep_log(Pool *pool, PageLog *log) {
    pool->log = log;
}

bool pool_restore(Pool *pool, int group, int32_t number, const PrefixKey *key) {
    Block *block = block_of(pool, group, number);
    if (pool_find(pool, group, key) != NO_UNIT || (block->idle > 0 && block->group != group))
        return false;
    while (pool->blocks + pool->touched <= block)
        requeue(pool, &pool->blocks[pool->touched++]);
    if (block->idle == 0)
        assign(pool, block, group);
    pool_hold(pool, group, number);
    enter(pool, group, number, key);
    pool_release(pool, group, number);
    return true;
}
