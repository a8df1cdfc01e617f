/* The drafter without weights: it expects what followed the longest earlier match of a text's end. */
#pragma once

#include "tpd/base.h"

enum {
    SHORTEST_MATCH = 3,
    LONGEST_MATCH = 32, /* a search tells no longer ones apart */
};

/* An index of one text, which may only grow. All zeroes is that of no text. */
typedef struct Lookup {
    int length;       /* of the text, as far as it is indexed */
    int match;        /* so many of its last tokens came before; 0 if fewer than SHORTEST_MATCH did */
    int source;       /* the position of what followed them then */
    int capacity;     /* a power of two */
    int32_t *latest;  /* [capacity], by the hash of SHORTEST_MATCH tokens: the position after them, or 0 */
    int32_t *earlier; /* [capacity], by such a position: the one before it with that hash, or 0 */
} Lookup;

/* Indexes the text up to `length`, and finds the match there. */
void lookup_extend(Lookup *lookup, const int32_t *text, int length);
/* Where there is a match: the token expected `ahead` positions after the next. */
int32_t lookup_expect(const Lookup *lookup, const int32_t *text, int ahead);
void lookup_clear(Lookup *lookup);
