/* The prefix cache's keys. A key covers the job's salt and every token and image before a page boundary, and
 * depends on nothing that is cached, so a page is found even after those before it have gone. */
#pragma once

#include "sequence.h"

typedef struct PrefixHasher PrefixHasher;

PrefixHasher *prefix_hasher_new(void);
void prefix_hasher_free(PrefixHasher *hasher);

/* The key of the sequence's first `pages` pages: one at least, and the host knows their tokens. */
PrefixKey prefix_key(PrefixHasher *hasher, Sequence *sequence, int pages);
