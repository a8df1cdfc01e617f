/* The cache's memory: the pages and states of every group, and the prefix cache that lives in them.
 *
 * A page or a state is a unit. A held unit can be published under a key, by which others find and share it.
 * When nobody holds it, it stays as it is until its room is needed, the longest unused first. A block in
 * which no unit is held may pass to any group. */
#pragma once

#include "tpd/page_log.h"

enum {
    NO_UNIT = NO_STATE
};

/* A SHA-256 of all that shaped a sequence up to a page boundary. */
typedef struct PrefixKey {
    uint8_t bytes[32];
} PrefixKey;

/* How many more units of each group somebody needs. */
typedef struct Demand {
    int units[GROUP_COUNT];
} Demand;

typedef struct Pool Pool;

/* Once `max_idle` blocks hold only unused entries of the prefix cache, they are reused before any untouched
 * one. */
Pool *pool_new(const CacheLayout *layout, int blocks, int max_idle);
void pool_free(Pool *pool);

bool pool_fits(const Pool *pool, const Demand *demand);
/* Holds and returns an unpublished unit, and takes it off a demand that fits. The rest still fits. */
int32_t pool_take(Pool *pool, int group, Demand *demand);
void pool_hold(Pool *pool, int group, int32_t number); /* one that is held or published */
void pool_release(Pool *pool, int group, int32_t number);
/* Likewise, for a unit that nobody is expected to ask for: it gives way before all others, the latest first.
 */
void pool_release_spare(Pool *pool, int group, int32_t number);

int pool_holders(const Pool *pool, int group, int32_t number);
int pool_unheld_blocks(const Pool *pool);
double pool_blocks_used(const Pool *pool); /* each held unit counts as its share of a block */

/* Offers a held, unpublished unit. It replaces an unheld one of that key; false if the key's unit is held. */
bool pool_publish(Pool *pool, int group, int32_t number, const PrefixKey *key);
bool pool_is_published(const Pool *pool, int group, int32_t number);
int32_t pool_find(const Pool *pool, int group, const PrefixKey *key); /* or NO_UNIT */
void pool_withdraw(Pool *pool, int group, int32_t number);            /* NO_UNIT is fine */

/* From now on the log hears of every unit that is published, used or withdrawn. */
void pool_keep_log(Pool *pool, PageLog *log);
/* Before anything is held: publishes a unit that an earlier process finished, as the one used last. False if
 * its key is taken, or its block is another group's. */
bool pool_restore(Pool *pool, int group, int32_t number, const PrefixKey *key);
