/* Building automata by exploring their nodes, removing dead ends, and the simple languages. */
#include "text/grammar/automaton.h"

#include <stdlib.h>

enum {
    NODE_COST = 24,
    EDGE_COST = 8,
};

static const Range everything = {0, LAST_CHARACTER};
static const Range plain_ranges[] = {
    {' ', '!'},
    {'#', '['},
    {']', 0x2027},
    {0x202A, FIRST_SURROGATE - 1},
    {LAST_SURROGATE + 1, LAST_CHARACTER},
};

Range range_trim(Range range) {
    if (range.low >= FIRST_SURROGATE && range.low <= LAST_SURROGATE)
        range.low = LAST_SURROGATE + 1;
    if (range.high >= FIRST_SURROGATE && range.high <= LAST_SURROGATE)
        range.high = FIRST_SURROGATE - 1;
    return range;
}

int32_t range_size(Range range) {
    int32_t surrogates = MIN(range.high, LAST_SURROGATE) - MAX(range.low, FIRST_SURROGATE) + 1;
    return MAX(range.high - range.low + 1, 0) - MAX(surrogates, 0);
}

bool character_is_plain(int32_t character) {
    for (size_t i = 0; i < COUNT_OF(plain_ranges); i++)
        if (character <= plain_ranges[i].high)
            return character >= plain_ranges[i].low;
    return false;
}

void automaton_free(Automaton *automaton) {
    free(automaton->nodes);
    free(automaton->edges);
    *automaton = (Automaton){0};
}

void automaton_add_node(Automaton *automaton, Node node) {
    automaton->nodes =
        array_reserve(automaton->nodes, &automaton->node_capacity, automaton->node_count + 1, sizeof node);
    automaton->nodes[automaton->node_count++] = node;
    /* Even a node without edges points into the array. */
    automaton->edges = array_reserve(automaton->edges, &automaton->edge_capacity, 1, sizeof(Edge));
}

void automaton_add_edge(Automaton *automaton, Edge edge) {
    automaton->edges =
        array_reserve(automaton->edges, &automaton->edge_capacity, automaton->edge_count + 1, sizeof edge);
    automaton->edges[automaton->edge_count++] = edge;
}

int32_t automaton_append(Automaton *automaton, const Automaton *other) {
    int32_t start = automaton->node_count;
    for (size_t i = 0; i < other->node_count; i++) {
        Node node = other->nodes[i];
        node.first_edge += automaton->edge_count;
        automaton_add_node(automaton, node);
    }
    for (size_t i = 0; i < other->edge_count; i++)
        automaton_add_edge(automaton, (Edge){other->edges[i].range, other->edges[i].target + start});
    return start;
}

const Edge *automaton_seek(const Automaton *automaton, int32_t node, int32_t character) {
    const Edge *first = automaton->edges + automaton->nodes[node].first_edge;
    const Edge *end = automaton_edges_end(automaton, node);
    while (first < end) {
        const Edge *middle = first + (end - first) / 2;
        if (middle->range.high < character)
            first = middle + 1;
        else
            end = middle;
    }
    return first;
}

int32_t automaton_next(const Automaton *automaton, int32_t node, int32_t character) {
    const Edge *edge = automaton_seek(automaton, node, character);
    return edge < automaton_edges_end(automaton, node) && edge->range.low <= character ? edge->target
                                                                                       : NO_NODE;
}

bool automaton_accepts(const Automaton *automaton, Span text) {
    int32_t node = 0;
    for (size_t at = 0; at < text.length && node != NO_NODE;)
        node = automaton_next(automaton, node, utf8_next(text, &at));
    return node != NO_NODE && automaton->nodes[node].distance == 0;
}

int32_t automaton_count(const Automaton *automaton, int32_t node, int32_t room, int32_t enough,
                        uint64_t *work) {
    int32_t distance = automaton->nodes[node].distance;
    if (distance == UNBOUNDED || distance > room)
        return 0;
    /* Each entry is a node, its room, and the number of texts that lead there. Every one of those can be
     * completed, so `count` includes it once from the start. */
    AUTO_INTS stack = {0};
    int_list_extend(&stack, (int32_t[]){node, room, 1}, 3);
    int64_t count = 1;
    while (stack.count > 0) {
        stack.count -= 3;
        int32_t from = stack.items[stack.count], left = stack.items[stack.count + 1];
        int64_t ways = stack.items[stack.count + 2];
        count -= automaton->nodes[from].distance == 0 ? 0 : ways;
        for (const Edge *edge = automaton_seek(automaton, from, 0);
             edge < automaton_edges_end(automaton, from); edge++) {
            ++*work;
            if (automaton->nodes[edge->target].distance >= left)
                continue;
            int64_t more = ways * range_size(edge->range);
            count += more;
            if (count >= enough)
                return enough;
            int_list_extend(&stack, (int32_t[]){edge->target, left - (left != UNBOUNDED), (int32_t)more}, 3);
        }
    }
    return (int32_t)MIN(count, enough);
}

/* ---- What follows from the edges: distances, dead ends and open nodes */

/* The edges that enter each node, as linked lists. */
typedef struct Entries {
    int32_t *first;  /* [nodes]: an edge plus one, or 0 */
    int32_t *next;   /* [edges]: the same */
    int32_t *source; /* [edges] */
} Entries;

static Entries entries_make(const Automaton *automaton) {
    Entries entries = {allocate(automaton->node_count, sizeof(int32_t)),
                       allocate(automaton->edge_count, sizeof(int32_t)),
                       allocate(automaton->edge_count, sizeof(int32_t))};
    for (size_t source = 0; source < automaton->node_count; source++) {
        const Node *node = &automaton->nodes[source];
        for (int32_t edge = node->first_edge; edge < node->first_edge + node->edge_count; edge++) {
            int32_t *first = &entries.first[automaton->edges[edge].target];
            entries.source[edge] = source;
            entries.next[edge] = *first;
            *first = edge + 1;
        }
    }
    return entries;
}

static void entries_free(Entries *entries) {
    free(entries->first);
    free(entries->next);
    free(entries->source);
}

static void measure_distances(Automaton *automaton) {
    CLEANUP(entries_free) Entries entries = entries_make(automaton);
    AUTO_INTS queue = {0};
    for (size_t node = 0; node < automaton->node_count; node++)
        if (automaton->nodes[node].distance == 0)
            int_list_append(&queue, node);
    for (size_t i = 0; i < queue.count; i++) {
        for (int32_t entry = entries.first[queue.items[i]]; entry; entry = entries.next[entry - 1]) {
            Node *source = &automaton->nodes[entries.source[entry - 1]];
            if (source->distance == UNBOUNDED) {
                source->distance = automaton->nodes[queue.items[i]].distance + 1;
                int_list_append(&queue, entries.source[entry - 1]);
            }
        }
    }
}

static void remove_dead_ends(Automaton *automaton) {
    automaton->edge_count = 0;
    for (Node *node = automaton->nodes; node < automaton->nodes + automaton->node_count; node++) {
        const Edge *edges = automaton->edges + node->first_edge;
        node->first_edge = automaton->edge_count;
        for (int32_t i = 0; i < node->edge_count; i++)
            if (automaton->nodes[edges[i].target].distance != UNBOUNDED)
                automaton->edges[automaton->edge_count++] = edges[i];
        node->edge_count = automaton->edge_count - node->first_edge;
    }
}

static bool reads_every_plain_character(const Automaton *automaton, int32_t node) {
    for (size_t i = 0; i < COUNT_OF(plain_ranges); i++) {
        int32_t character = plain_ranges[i].low;
        for (const Edge *edge = automaton_seek(automaton, node, character); character <= plain_ranges[i].high;
             edge++) {
            if (edge == automaton_edges_end(automaton, node) || edge->range.low > character)
                return false;
            character = edge->range.high + 1;
        }
    }
    return true;
}

static void find_open_nodes(Automaton *automaton) {
    CLEANUP(entries_free) Entries entries = entries_make(automaton);
    AUTO_INTS closed = {0};
    for (size_t node = 0; node < automaton->node_count; node++) {
        automaton->nodes[node].is_open = reads_every_plain_character(automaton, node);
        if (!automaton->nodes[node].is_open)
            int_list_append(&closed, node);
    }
    for (size_t i = 0; i < closed.count; i++) {
        for (int32_t entry = entries.first[closed.items[i]]; entry; entry = entries.next[entry - 1]) {
            Node *source = &automaton->nodes[entries.source[entry - 1]];
            if (source->is_open) {
                source->is_open = false;
                int_list_append(&closed, entries.source[entry - 1]);
            }
        }
    }
}

/* ---- Exploring */

Explorer explorer_start(const void *key, size_t size, Budget *budget) {
    Explorer explorer = {.budget = budget};
    interner_add(&explorer.keys, key, size);
    return explorer;
}

bool explorer_next(Explorer *explorer) {
    Automaton *automaton = &explorer->automaton;
    if (interner_count(&explorer->keys) > MAX_AUTOMATON_NODES)
        explorer->budget->left = -1;
    if (automaton->node_count == interner_count(&explorer->keys) ||
        !budget_spend(explorer->budget, NODE_COST))
        return false;

    size_t size;
    const int32_t *key = interner_key(&explorer->keys, automaton->node_count, &size);
    explorer->key.count = 0;
    for (size_t i = 0; i < size / sizeof *key; i++)
        int_list_append(&explorer->key, key[i]);
    automaton_add_node(automaton, (Node){.first_edge = automaton->edge_count, .distance = UNBOUNDED});
    return true;
}

void explorer_accept(Explorer *explorer, bool accepts) {
    explorer->automaton.nodes[explorer->automaton.node_count - 1].distance = accepts ? 0 : UNBOUNDED;
}

void explorer_edge(Explorer *explorer, Range range, const void *key, size_t size) {
    Edge edge = {.range = range_trim(range)};
    if (edge.range.low > edge.range.high || !budget_spend(explorer->budget, EDGE_COST))
        return;
    edge.target = interner_add(&explorer->keys, key, size);

    Automaton *automaton = &explorer->automaton;
    Node *node = &automaton->nodes[automaton->node_count - 1];
    Edge *last = node->edge_count > 0 ? &automaton->edges[automaton->edge_count - 1] : NULL;
    if (last && last->target == edge.target && last->range.high + 1 == edge.range.low) {
        last->range.high = edge.range.high;
    } else {
        automaton_add_edge(automaton, edge);
        node->edge_count++;
    }
}

Automaton explorer_finish(Explorer *explorer) {
    Automaton *automaton = &explorer->automaton;
    if (budget_is_spent(explorer->budget)) {
        automaton_free(automaton);
        automaton_add_node(automaton, (Node){.distance = UNBOUNDED});
    }
    measure_distances(automaton);
    remove_dead_ends(automaton);
    find_open_nodes(automaton);
    interner_free(&explorer->keys);
    int_list_free(&explorer->key);
    return *automaton;
}

/* ---- Languages */

Automaton automaton_of_length(int32_t minimum, Budget *budget) {
    Explorer explorer = explorer_start(&minimum, sizeof minimum, budget);
    while (explorer_next(&explorer)) {
        int32_t missing = MAX(explorer.key.items[0] - 1, 0);
        explorer_accept(&explorer, explorer.key.items[0] == 0);
        explorer_edge(&explorer, everything, &missing, sizeof missing);
    }
    return explorer_finish(&explorer);
}

static int compare_words(const void *left, const void *right) {
    const Span *a = left, *b = right;
    int order = memcmp(a->data, b->data, MIN(a->length, b->length));
    return order ? order : (a->length > b->length) - (a->length < b->length);
}

Automaton automaton_of_words(Span *words, size_t count, Budget *budget) {
    qsort(words, count, sizeof *words, compare_words);
    /* A node is a run of words, and the length of the prefix that they share. */
    Explorer explorer = explorer_start((int32_t[]){0, count, 0}, 3 * sizeof(int32_t), budget);
    while (explorer_next(&explorer)) {
        int32_t first = explorer.key.items[0], end = explorer.key.items[1];
        size_t shared = explorer.key.items[2];
        budget_spend(budget, end - first);
        for (; first < end && words[first].length == shared; first++)
            explorer_accept(&explorer, true);
        while (first < end) {
            size_t length = shared;
            int32_t character = utf8_next(words[first], &length), start = first;
            Span spelling = span_slice(words[first], shared, length);
            while (first < end &&
                   span_starts_with(span_slice(words[first], shared, words[first].length), spelling))
                first++;
            int32_t key[] = {start, first, length};
            explorer_edge(&explorer, (Range){character, character}, key, sizeof key);
        }
    }
    return explorer_finish(&explorer);
}

/* The longest start of `terminator` that ends its first `seen` bytes followed by `next`. */
static int32_t overlap(Span terminator, int32_t seen, int32_t next) {
    for (int32_t length = seen; length >= 0; length--)
        if (terminator.data[length] == next &&
            memcmp(terminator.data, terminator.data + seen - length, length) == 0)
            return length + 1;
    return 0;
}

Automaton automaton_until(Span terminator, Budget *budget) {
    const int32_t nothing = 0;
    Explorer explorer = explorer_start(&nothing, sizeof nothing, budget);
    while (explorer_next(&explorer)) {
        int32_t seen = explorer.key.items[0];
        if ((size_t)seen == terminator.length) {
            explorer_accept(&explorer, true);
            continue;
        }
        for (int32_t character = 0; character < 0x80; character++) {
            int32_t next = overlap(terminator, seen, character);
            explorer_edge(&explorer, (Range){character, character}, &next, sizeof next);
        }
        explorer_edge(&explorer, (Range){0x80, LAST_CHARACTER}, &nothing, sizeof nothing);
    }
    return explorer_finish(&explorer);
}

static Automaton complement_of(const Automaton *automaton, Budget *budget) {
    const int32_t start = 0, outside = NO_NODE;
    Explorer explorer = explorer_start(&start, sizeof start, budget);
    while (explorer_next(&explorer)) {
        int32_t node = explorer.key.items[0], gap = 0;
        explorer_accept(&explorer, node == outside || automaton->nodes[node].distance != 0);
        for (int32_t i = 0; node != outside && i < automaton->nodes[node].edge_count; i++) {
            const Edge *edge = &automaton->edges[automaton->nodes[node].first_edge + i];
            explorer_edge(&explorer, (Range){gap, edge->range.low - 1}, &outside, sizeof outside);
            explorer_edge(&explorer, edge->range, &edge->target, sizeof edge->target);
            gap = edge->range.high + 1;
        }
        explorer_edge(&explorer, (Range){gap, LAST_CHARACTER}, &outside, sizeof outside);
    }
    return explorer_finish(&explorer);
}

void automaton_complement(Automaton *automaton, Budget *budget) {
    Automaton complement = complement_of(automaton, budget);
    automaton_free(automaton);
    *automaton = complement;
}

void automaton_intersect(Automaton *automaton, Automaton other, Budget *budget) {
    Explorer explorer = explorer_start((int32_t[]){0, 0}, 2 * sizeof(int32_t), budget);
    while (explorer_next(&explorer)) {
        int32_t left = explorer.key.items[0], right = explorer.key.items[1];
        explorer_accept(&explorer, automaton->nodes[left].distance == 0 && other.nodes[right].distance == 0);
        const Edge *a = automaton_seek(automaton, left, 0), *b = automaton_seek(&other, right, 0);
        while (a < automaton_edges_end(automaton, left) && b < automaton_edges_end(&other, right) &&
               budget_spend(budget, 1)) {
            int32_t key[] = {a->target, b->target};
            Range both = {MAX(a->range.low, b->range.low), MIN(a->range.high, b->range.high)};
            explorer_edge(&explorer, both, key, sizeof key);
            if (a->range.high < b->range.high)
                a++;
            else
                b++;
        }
    }
    automaton_free(&other);
    automaton_free(automaton);
    *automaton = explorer_finish(&explorer);
}

void automaton_subtract(Automaton *automaton, Automaton other, Budget *budget) {
    automaton_complement(&other, budget);
    automaton_intersect(automaton, other, budget);
}

void automaton_unite(Automaton *automaton, Automaton other, Budget *budget) {
    AUTO_AUTOMATON neither = complement_of(automaton, budget);
    automaton_subtract(&neither, other, budget);
    automaton_free(automaton);
    *automaton = complement_of(&neither, budget);
}
