/* Finds a state's mask by walking the vocabulary's trie, and stores it. */
#include "text/grammar/masks.h"

#include <stdlib.h>

enum {
    /* Past this, a mask takes no new steps, except to find the tokens of one byte. It then allows fewer
     * tokens than it could, but the same texts. Only schemas with hundreds of overlapping alternatives get
     * here. */
    MAX_MASK_WORK = 500000,
    STATE_COST = 128,
};

/* The steps that one mask has taken. It pays for each of them once, whether or not the parser knew it
 * already, so what the limit leaves out does not depend on earlier masks. Its own number for a state is a
 * row. */
typedef struct Walk {
    Parser *parser;
    Interner states;      /* by row; DEAD_STATE is also a row */
    int32_t (*next)[256]; /* [rows]; UNKNOWN_STATE until the step is taken */
    size_t capacity;
    uint64_t work;
} Walk;

static void walk_free(Walk *walk) {
    interner_free(&walk->states);
    free(walk->next);
}

static int32_t row_of(Walk *walk, State state) {
    size_t known = interner_count(&walk->states);
    int32_t row = interner_add(&walk->states, &state, sizeof state);
    if ((size_t)row == known) {
        walk->next = array_reserve(walk->next, &walk->capacity, known + 1, sizeof *walk->next);
        memset(walk->next[row], 0xFF, sizeof *walk->next); /* UNKNOWN_STATE */
        walk->work += STATE_COST;
    }
    return row;
}

static int32_t take_step(Walk *walk, int32_t row, uint8_t byte) {
    size_t size;
    State state = *(const State *)interner_key(&walk->states, row, &size);
    State next = parser_step(walk->parser, state, byte);
    walk->work += (uint64_t)walk->parser->steps[state].cost[byte] * COST_UNIT;
    int32_t next_row = next == DEAD_STATE ? DEAD_STATE : row_of(walk, next);
    walk->next[row][byte] = next_row;
    return next_row;
}

static void walk_trie(const Trie *trie, Parser *parser, State state, uint32_t *allowed) {
    CLEANUP(walk_free) Walk walk = {.parser = parser};
    row_of(&walk, DEAD_STATE);
    int32_t path[MAX_TOKEN_BYTES + 1] = {row_of(&walk, state)};
    const TrieEntry *entries = trie->entries;
    for (size_t at = 0, count = trie->count; at < count;) {
        TrieEntry entry = entries[at];
        int32_t next = walk.next[path[entry.depth]][entry.byte];
        if (next == UNKNOWN_STATE && walk.work < MAX_MASK_WORK) {
            next = take_step(&walk, path[entry.depth], entry.byte);
        } else if (next == UNKNOWN_STATE) {
            if (entry.depth == 0 && entry.ends_token && parser_can_step(parser, state, entry.byte))
                mask_allow(allowed, entry.token);
            next = DEAD_STATE;
        }
        if (next == DEAD_STATE) {
            at = entry.after;
            continue;
        }
        path[entry.depth + 1] = next;
        allowed[(uint32_t)entry.token / 32] |= (uint32_t)entry.ends_token << (uint32_t)entry.token % 32;
        at++;
    }
}

static size_t count_used_words(const TokenIndex *index, const uint32_t *allowed) {
    size_t count = 0;
    for (size_t word = 0; word < index->mask_words; word++)
        count += allowed[word] != 0;
    return count;
}

static void compute(const TokenIndex *index, Parser *parser, State state, uint32_t *allowed) {
    int32_t room = parser_plain_room(parser, state, MAX_PLAIN_LENGTH);
    memcpy(allowed, index->plain_masks + MAX(room, 0) * index->mask_words,
           index->mask_words * sizeof *allowed);
    walk_trie(room >= 0 ? &index->others : &index->all, parser, state, allowed);

    size_t special_count = parser_may_read_special(parser, state) ? index->special_tokens.count : 0;
    for (size_t i = 0; i < special_count; i++) {
        int32_t token = index->special_tokens.items[i];
        if (parser_read_special(parser, state, token_index_bytes(index, token)) != DEAD_STATE)
            mask_allow(allowed, token);
    }
    /* A vocabulary that lacks some byte may have no way on. The text then ends, as if it were cut off. */
    if (parser_is_complete(parser, state) || count_used_words(index, allowed) == 0)
        for (size_t i = 0; i < index->end_tokens.count; i++)
            mask_allow(allowed, index->end_tokens.items[i]);
}

/* A mask is stored whole, or if that is shorter, as the place and the value of each word that is not zero. */
static IntList pack(const TokenIndex *index, const uint32_t *allowed) {
    size_t words = index->mask_words;
    if (2 * count_used_words(index, allowed) >= words)
        return (IntList){duplicate(allowed, words, sizeof *allowed), words, words};
    IntList pairs = {0};
    for (size_t word = 0; word < words; word++) {
        if (allowed[word] != 0) {
            int_list_append(&pairs, word);
            int_list_append(&pairs, (int32_t)allowed[word]);
        }
    }
    return pairs;
}

static void unpack(const TokenIndex *index, const IntList *mask, uint32_t *allowed) {
    if (mask->count == index->mask_words) {
        memcpy(allowed, mask->items, index->mask_words * sizeof *allowed);
        return;
    }
    memset(allowed, 0, index->mask_words * sizeof *allowed);
    for (size_t i = 0; i < mask->count; i += 2)
        allowed[mask->items[i]] = mask->items[i + 1];
}

void mask_cache_write(MaskCache *cache, const TokenIndex *index, Parser *parser, State state,
                      uint32_t *allowed) {
    state = parser_simplify(parser, state, index->longest);
    cache->masks = array_reserve(cache->masks, &cache->capacity, state + 1, sizeof *cache->masks);
    while (cache->count <= (size_t)state)
        cache->masks[cache->count++] = (IntList){0};

    IntList *mask = &cache->masks[state];
    if (mask->count > 0) {
        unpack(index, mask, allowed);
        return;
    }
    compute(index, parser, state, allowed);
    *mask = pack(index, allowed);
    cache->bytes += mask->capacity * sizeof *mask->items;
}

void mask_cache_clear(MaskCache *cache) {
    for (size_t state = 0; state < cache->count; state++)
        int_list_free(&cache->masks[state]);
    free(cache->masks);
    *cache = (MaskCache){0};
}
