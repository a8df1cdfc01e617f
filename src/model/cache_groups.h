/* Sorts a model's layers into cache groups, and finds each layer its place in the cache's memory. */
#pragma once

#include "model/share.h"

/* A layer's part of page or state n is at plane * (the bytes of a plane) + offset + n * stride. */
typedef struct CachePlace {
    int group; /* where it attends */
    int plane;
    size_t offset;
    size_t stride;
} CachePlace;

typedef struct CacheMap {
    size_t slice;       /* the bytes that a block has in each plane */
    CachePlace *places; /* [layers]; the caller frees it */
} CacheMap;

int count_page_groups(const Architecture *architecture);
/* For a model with at most MAX_PAGE_GROUPS, and keys and values of this type. Also fills in the cache's part
 * of `memory`. */
CacheMap map_cache(const Architecture *architecture, int rank_count, DataType type, ModelMemory *memory);
