/* Deterministic automata over Unicode characters: the strings, numbers and free text of a grammar. */
#pragma once

#include "text/grammar/interner.h"
#include "text/utf8.h"

enum {
    LAST_CHARACTER = 0x10FFFF,
    FIRST_SURROGATE = 0xD800,
    FIRST_LOW_SURROGATE = 0xDC00,
    LAST_SURROGATE = 0xDFFF,
    UNBOUNDED = INT32_MAX,
    MAX_AUTOMATON_NODES = 32768,
    NO_NODE = -1,
};

/* The work that building may still do, in steps of some nanoseconds. Once it is spent, what is built is
 * well formed but meaningless, so the builder need check only at its end. */
typedef struct Budget {
    int64_t left;
} Budget;

static inline bool budget_spend(Budget *budget, size_t steps) {
    budget->left -= (int64_t)steps;
    return budget->left >= 0;
}

static inline bool budget_is_spent(const Budget *budget) {
    return budget->left < 0;
}

/* Both ends are included. */
typedef struct Range {
    int32_t low;
    int32_t high;
} Range;

/* Moves the ends off the surrogates, which are not characters. The result may be empty. */
Range range_trim(Range range);
int32_t range_size(Range range); /* without the surrogates; 0 for an empty one */
/* Plain characters stand for themselves in a JSON string, and do not end a line. */
bool character_is_plain(int32_t character);

typedef struct Edge {
    Range range;
    int32_t target;
} Edge;

typedef struct Node {
    int32_t first_edge; /* a node's edges are in order, and do not overlap */
    int32_t edge_count;
    int32_t distance; /* the fewest characters to an accepted text; no edge leads to an UNBOUNDED node */
    int32_t is_open;  /* every text of plain characters can be read from here */
} Node;

/* Node 0 is the start. */
typedef struct Automaton {
    Node *nodes;
    size_t node_count;
    size_t node_capacity;
    Edge *edges;
    size_t edge_count;
    size_t edge_capacity;
} Automaton;

void automaton_free(Automaton *automaton);
#define AUTO_AUTOMATON CLEANUP(automaton_free) Automaton

/* Passes it on to a function that frees it, and leaves it empty. */
static inline Automaton automaton_take(Automaton *automaton) {
    Automaton taken = *automaton;
    *automaton = (Automaton){0};
    return taken;
}

void automaton_add_node(Automaton *automaton, Node node);
void automaton_add_edge(Automaton *automaton, Edge edge);
/* Copies `other` behind the nodes that are there, and returns its start. */
int32_t automaton_append(Automaton *automaton, const Automaton *other);
/* The node's first edge that ends at or after `character`; one past its last if there is none. */
const Edge *automaton_seek(const Automaton *automaton, int32_t node, int32_t character);
int32_t automaton_next(const Automaton *automaton, int32_t node, int32_t character); /* or NO_NODE */
bool automaton_accepts(const Automaton *automaton, Span text);
/* How many texts of at most `room` characters are accepted from the node, counting only up to `enough`. */
int32_t automaton_count(const Automaton *automaton, int32_t node, int32_t room, int32_t enough,
                        uint64_t *work);

static inline const Edge *automaton_edges_end(const Automaton *automaton, int32_t node) {
    return automaton->edges + automaton->nodes[node].first_edge + automaton->nodes[node].edge_count;
}

/* ---- Exploring: builds an automaton whose nodes are named by keys, each a list of integers.
 *
 *     Explorer explorer = explorer_start(…);
 *     while (explorer_next(&explorer))
 *         … explorer_accept() and explorer_edge(), for the node that explorer.key names …
 *     return explorer_finish(&explorer);
 */

typedef struct Explorer {
    IntList key;
    Automaton automaton;
    Interner keys;
    Budget *budget;
} Explorer;

Explorer explorer_start(const void *key, size_t size, Budget *budget);
bool explorer_next(Explorer *explorer);
void explorer_accept(Explorer *explorer, bool accepts);
void explorer_edge(Explorer *explorer, Range range, const void *key, size_t size); /* in rising order */
Automaton explorer_finish(Explorer *explorer);

/* ---- Languages */

Automaton automaton_of_length(int32_t minimum, Budget *budget);
Automaton automaton_of_words(Span *words, size_t count, Budget *budget); /* sorts them */
/* Texts that end with the first `terminator`. Node n has seen its first n bytes. */
Automaton automaton_until(Span terminator, Budget *budget);
void automaton_complement(Automaton *automaton, Budget *budget);
/* These three free `other`. */
void automaton_intersect(Automaton *automaton, Automaton other, Budget *budget);
void automaton_subtract(Automaton *automaton, Automaton other, Budget *budget);
void automaton_unite(Automaton *automaton, Automaton other, Budget *budget);

/* The texts in which an ECMA-262 regular expression finds a match, or with `is_whole` matches all. */
bool automaton_of_regex(Span text, bool is_whole, Automaton *automaton, Budget *budget, Error *error);
/* The first of these, for an expression that is part of the program. */
Automaton automaton_of_known_regex(const char *regex, Budget *budget);

typedef struct NumberBound {
    long double value; /* wide enough for any JSON integer; infinite for no bound */
    bool exclusive;
} NumberBound;

typedef struct NumberLimits {
    bool integer;
    NumberBound minimum;
    NumberBound maximum;
    double multiple; /* or 0 */
} NumberLimits;

/* JSON numbers that are within the limits, also after rounding to a double. */
Automaton automaton_of_numbers(NumberLimits limits, Budget *budget);
