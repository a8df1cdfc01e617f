/* What a sequence takes from the prefix cache, and what it leaves there. */
#pragma once

#include "sequence.h"
#include "states.h"

typedef struct Cache {
    Pages *pages;
    States *states; /* NULL without recurrent layers */
    bool enabled;   /* else nothing is published, and these only hand out room */
} Cache;

/* For a waiting sequence: takes all that the cache has of what it need not compute itself. False if it had
 * better wait a step, for a snapshot. Either way it may hold something. */
bool cache_share(const Cache *cache, Sequence *sequence);
/* Says where the sequence's rows end in a step that has `room` for so many, and which states they use. False
 * if it must sit this step out. */
bool cache_begin_chunk(const Cache *cache, Sequence *sequence, int room, Chunk *chunk);
/* Offers what planned steps compute. Even the same step may share the pages: each layer stores all its keys
 * before it attends. */
void cache_publish(const Cache *cache, Sequence *sequence);
void cache_release(const Cache *cache, Sequence *sequence);
/* Takes back whatever is cached of the sequence's tokens, whether or not it still holds that. */
void cache_withdraw(const Cache *cache, const Sequence *sequence);
