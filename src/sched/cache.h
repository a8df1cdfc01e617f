/* What a sequence holds of the cache's memory, what it takes from the prefix cache, and what it leaves there.
 *
 * Steps run in order, so whatever a step in flight still uses can be promised to the next one at once. */
#pragma once

#include "states.h"

typedef struct Cache {
    CacheLayout layout;
    int step_tokens;
    bool has_drafter; /* whose entry for a position may depend on the token that is drawn there */
    bool enabled;     /* else nothing is published, and the pool only hands out room */
    Pool *pool;
    PrefixHasher *hasher;
    States *states; /* NULL without recurrent layers */
} Cache;

void cache_open(Cache *cache, const SchedulerLimits *limits);
void cache_close(Cache *cache);

/* Positions, at page boundaries, up to which a waiting sequence need not compute. */
typedef struct Hit {
    int position;  /* the deepest that every group can serve */
    int pages_end; /* the deepest that every group of pages can */
    int fork;      /* the deepest up to which some group has every page */
} Hit;

Hit cache_look_up(const Cache *cache, Sequence *sequence);
/* Whether `running` has still to compute the first page that the hit of `waiting` lacks. */
bool cache_will_extend(const Cache *cache, Sequence *running, Sequence *waiting, Hit hit);
/* Holds what was found. False, with nothing held, if the sequence had better wait a step for a snapshot. */
bool cache_share(const Cache *cache, Sequence *sequence, Hit hit);

/* What the sequence lacks for its next chunk. Without a window, that covers all the way to its goal. */
Demand cache_demand(const Cache *cache, const Sequence *sequence);
void cache_supply(const Cache *cache, Sequence *sequence, Demand demand); /* which fits */

/* Chooses the chunk's states, and may end it sooner, for a snapshot. False if the sequence must sit this step
 * out. */
bool cache_begin_chunk(const Cache *cache, Sequence *sequence, bool may_undo, Chunk *chunk);
/* Offers what planned steps compute. Even the same step may share the pages: each layer stores all its keys
 * before it attends. */
void cache_publish(const Cache *cache, Sequence *sequence);
/* The row of a draft has turned out to be that of the sequence's last token. */
void cache_accept_draft(const Cache *cache, Sequence *sequence);
/* Goes back to before the last row of a chunk that allowed it, or further. */
void cache_undo(const Cache *cache, Sequence *sequence);
/* Before a step is planned: lets go of what only the last chunk needed, such as pages behind a window. */
void cache_settle(const Cache *cache, Sequence *sequence);
void cache_release(const Cache *cache, Sequence *sequence);
/* Takes back whatever is cached of the sequence's tokens, whether or not it still holds that. */
void cache_withdraw(const Cache *cache, Sequence *sequence);
