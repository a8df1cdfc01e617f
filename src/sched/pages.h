/* The KV pages, and the prefix cache that lives in them.
 *
 * A full page can be published under its tokens and the page before it. Other sequences with the same
 * beginning then share it. When nobody holds it, it stays as it is until its room is needed, the longest
 * unused first. */
#pragma once

#include "tpd/sched.h"

typedef struct Pages Pages;

/* Names a run of published pages from position 0. Names are never used twice. */
typedef uint64_t Prefix;
enum {
    EMPTY_PREFIX = 0,
    NO_PAGE = -1
};

/* Once `max_idle` published pages are held by nobody, they are reused before any untouched one. */
Pages *pages_new(int count, int max_idle);
void pages_free(Pages *pages);

int pages_available(const Pages *pages); /* held by nobody */
int32_t pages_take(Pages *pages);        /* one must be available */
void pages_release(Pages *pages, int32_t number);

/* Holds and returns the page that continues `*prefix` with these PAGE_TOKENS tokens, and moves `*prefix` past
 * it; or returns NO_PAGE. */
int32_t pages_share(Pages *pages, Prefix *prefix, const int32_t *tokens);
/* Says that a held page continues `*prefix` with these tokens, and moves `*prefix` past it. */
void pages_publish(Pages *pages, int32_t number, Prefix *prefix, const int32_t *tokens);
/* Takes back a held page whose contents are in doubt. */
void pages_withdraw(Pages *pages, int32_t page);
