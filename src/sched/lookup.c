/* Chains of equal hashes, as in a compressor. A search takes bounded time, whatever the text is. */
#include "lookup.h"

#include <stdlib.h>

enum {
    LEAST_CAPACITY = 1024,
    MAX_CANDIDATES = 32, /* the latest ones */
};

static int32_t *chain_of(const Lookup *lookup, const int32_t *text, int end) {
    uint64_t hash = 0;
    for (int i = end - SHORTEST_MATCH; i < end; i++)
        hash = (hash + (uint32_t)text[i]) * 0x9E3779B97F4A7C15u;
    return &lookup->latest[(hash >> 32) & (uint32_t)(lookup->capacity - 1)];
}

static void link_positions(Lookup *lookup, const int32_t *text, int first, int end) {
    for (int position = MAX(first, SHORTEST_MATCH); position < end; position++) {
        int32_t *chain = chain_of(lookup, text, position);
        lookup->earlier[position] = *chain;
        *chain = position;
    }
}

static void grow(Lookup *lookup, const int32_t *text, int length) {
    free(lookup->latest);
    free(lookup->earlier);
    for (lookup->capacity = LEAST_CAPACITY; lookup->capacity < length;)
        lookup->capacity *= 2;
    lookup->latest = allocate(lookup->capacity, sizeof *lookup->latest);
    lookup->earlier = allocate(lookup->capacity, sizeof *lookup->earlier);
    link_positions(lookup, text, 0, lookup->length);
}

static int match_before(const int32_t *text, int source, int end) {
    int match = 0;
    while (match < MIN(source, LONGEST_MATCH) && text[source - 1 - match] == text[end - 1 - match])
        match++;
    return match;
}

void lookup_extend(Lookup *lookup, const int32_t *text, int length) {
    if (length > lookup->capacity)
        grow(lookup, text, length);
    link_positions(lookup, text, lookup->length, length);

    /* A copy that is under way goes on from the same place, even if the text has the same lines elsewhere. */
    int best = 0;
    if (lookup->match > 0) {
        lookup->source += length - lookup->length;
        best = match_before(text, lookup->source, length);
    }
    int candidate = length > SHORTEST_MATCH ? *chain_of(lookup, text, length) : 0;
    for (int i = 0; i < MAX_CANDIDATES && candidate > 0 && best < LONGEST_MATCH; i++) {
        int match = match_before(text, candidate, length);
        if (match > best) {
            best = match;
            lookup->source = candidate;
        }
        candidate = lookup->earlier[candidate];
    }
    lookup->match = best >= SHORTEST_MATCH ? best : 0;
    lookup->length = length;
}

/* A copy that runs into its own beginning repeats. */
int32_t lookup_expect(const Lookup *lookup, const int32_t *text, int ahead) {
    return text[lookup->source + ahead % (lookup->length - lookup->source)];
}

void lookup_clear(Lookup *lookup) {
    free(lookup->latest);
    free(lookup->earlier);
    *lookup = (Lookup){0};
}
