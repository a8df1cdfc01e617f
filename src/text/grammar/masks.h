/* The tokens that each state of a parser allows, worked out when first needed. */
#pragma once

#include "text/grammar/parser.h"
#include "text/grammar/token_index.h"

/* All zeroes is an empty cache. */
typedef struct MaskCache {
    IntList *masks; /* [count], by state; empty until known */
    size_t count;
    size_t capacity;
    size_t bytes;
} MaskCache;

void mask_cache_write(MaskCache *cache, const TokenIndex *index, Parser *parser, State state,
                      uint32_t *allowed);
void mask_cache_clear(MaskCache *cache);
