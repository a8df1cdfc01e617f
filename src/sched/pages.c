#include "pages.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <xxhash.h>

typedef struct Key {
    Prefix before;
    int32_t tokens[PAGE_TOKENS];
} Key;

typedef struct Page {
    int holders;
    Prefix name; /* of the prefix that ends with it; EMPTY_PREFIX unless it is published */
    Key key;
    LIST_ENTRY(Page) in_bucket;
    TAILQ_ENTRY(Page) in_queue;
} Page;

LIST_HEAD(Bucket, Page);
TAILQ_HEAD(PageQueue, Page);

struct Pages {
    Page *all;
    int count;
    int touched; /* pages from here on were never taken, so a lazily mapped cache has not paid for them */
    int held;
    struct PageQueue blank; /* held by nobody, and not published */
    struct PageQueue idle;  /* held by nobody, and published: the longest unused first */
    int idle_count;
    int max_idle;
    struct Bucket *buckets; /* [count] */
    Prefix last_name;
};

Pages *pages_new(int count, int max_idle) {
    Pages *pages = allocate(1, sizeof *pages);
    pages->all = allocate(count, sizeof *pages->all);
    pages->buckets = allocate(count, sizeof *pages->buckets);
    pages->count = count;
    pages->max_idle = max_idle;
    TAILQ_INIT(&pages->blank);
    TAILQ_INIT(&pages->idle);
    return pages;
}

void pages_free(Pages *pages) {
    free(pages->all);
    free(pages->buckets);
    free(pages);
}

int pages_available(const Pages *pages) {
    return pages->count - pages->held;
}

static int32_t hold(Pages *pages, Page *page) {
    if (page->holders++ == 0) {
        pages->held++;
        if (page->name != EMPTY_PREFIX) {
            TAILQ_REMOVE(&pages->idle, page, in_queue);
            pages->idle_count--;
        }
    }
    return (int32_t)(page - pages->all);
}

void pages_withdraw(Pages *pages, int32_t page) {
    if (pages->all[page].name != EMPTY_PREFIX)
        LIST_REMOVE(&pages->all[page], in_bucket);
    pages->all[page].name = EMPTY_PREFIX;
}

int32_t pages_take(Pages *pages) {
    Page *page = TAILQ_FIRST(&pages->blank);
    if (page)
        TAILQ_REMOVE(&pages->blank, page, in_queue);
    else if (pages->touched < pages->count && pages->idle_count <= pages->max_idle)
        page = &pages->all[pages->touched++];
    else
        page = TAILQ_FIRST(&pages->idle);
    int32_t number = hold(pages, page);
    pages_withdraw(pages, number);
    return number;
}

void pages_release(Pages *pages, int32_t number) {
    Page *page = &pages->all[number];
    if (--page->holders > 0)
        return;
    pages->held--;
    if (page->name == EMPTY_PREFIX) {
        TAILQ_INSERT_HEAD(&pages->blank, page, in_queue);
    } else {
        TAILQ_INSERT_TAIL(&pages->idle, page, in_queue);
        pages->idle_count++;
    }
}

static Key key_of(Prefix before, const int32_t *tokens) {
    Key key = {.before = before};
    memcpy(key.tokens, tokens, sizeof key.tokens);
    return key;
}

static struct Bucket *bucket_of(const Pages *pages, const Key *key) {
    return &pages->buckets[XXH3_64bits(key, sizeof *key) % pages->count];
}

/* The hash only picks the bucket. A hit compares the tokens, so a collision cannot hand out another's text.
 */
static Page *find(const Pages *pages, const Key *key) {
    Page *page;
    LIST_FOREACH (page, bucket_of(pages, key), in_bucket)
        if (memcmp(&page->key, key, sizeof *key) == 0)
            return page;
    return NULL;
}

int32_t pages_share(Pages *pages, Prefix *prefix, const int32_t *tokens) {
    Key key = key_of(*prefix, tokens);
    Page *page = find(pages, &key);
    if (!page)
        return NO_PAGE;
    *prefix = page->name;
    return hold(pages, page);
}

void pages_publish(Pages *pages, int32_t number, Prefix *prefix, const int32_t *tokens) {
    Key key = key_of(*prefix, tokens);
    Page *page = find(pages, &key);
    if (!page) {
        page = &pages->all[number];
        page->key = key;
        page->name = ++pages->last_name;
        LIST_INSERT_HEAD(bucket_of(pages, &key), page, in_bucket);
    }
    *prefix = page->name;
}
