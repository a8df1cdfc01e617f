/* The "model" section: byte-pair encoding. A word starts as one symbol for each character. The adjacent pair
 * that comes first in the list of merges becomes one symbol, the leftmost among equals, until no pair is on
 * the list. A heap of pairs makes that O(n log n). */
#include <stdio.h>
#include <stdlib.h>

#include "text/tokenizer/tokenizer.h"

typedef struct Merge {
    int32_t left;
    int32_t right;
    int32_t result;
    uint32_t rank; /* its place in the list, from 1; 0 marks an empty slot */
} Merge;

enum {
    NO_SYMBOL = -1
};

/* A link in the word. One that was merged into its predecessor keeps its place in the array. */
typedef struct Symbol {
    int32_t id;
    int32_t previous;
    int32_t next;
    const Merge *merge; /* with the next symbol, or NULL */
} Symbol;

/* The slot that holds this pair's merge, or the empty one where it belongs. */
static Merge *slot_for(const Bpe *bpe, int32_t left, int32_t right) {
    uint64_t pair = (uint64_t)left << 32 | (uint32_t)right;
    /* Fibonacci hashing: the upper half of the product depends on every bit that ids use. */
    for (size_t at = (pair ^ pair >> 21) * 0x9E3779B97F4A7C15 >> 32;; at++) {
        Merge *slot = &bpe->merges[at & bpe->merge_mask];
        if (slot->rank == 0 || (slot->left == left && slot->right == right))
            return slot;
    }
}

static uint8_t first_byte(const Bpe *bpe, int32_t id) {
    return (uint8_t)vocabulary_spelling(bpe->vocabulary, id).data[0];
}

static uint8_t last_byte(const Bpe *bpe, int32_t id) {
    Span spelling = vocabulary_spelling(bpe->vocabulary, id);
    return (uint8_t)spelling.data[spelling.length - 1];
}

/* ---- Loading */

/* Files write a merge as ["a", "b"] or, if they are older, as "a b". */
static bool read_pair(const json_t *entry, Span *left, Span *right) {
    Span text = span_of_json(entry);
    const char *space = memchr(text.data, ' ', text.length);
    *left = space ? span_slice(text, 0, space - text.data) : span_of_json(json_array_get(entry, 0));
    *right = space ? span_slice(text, left->length + 1, text.length) : span_of_json(json_array_get(entry, 1));
    return left->length > 0 && right->length > 0;
}

static bool add_merge(Bpe *bpe, const json_t *entry, uint32_t rank, Buffer *joined, Error *error) {
    Span left, right;
    if (!read_pair(entry, &left, &right))
        return fail(error, ERROR_INVALID, "merge %u is not a pair of tokens", rank);
    buffer_truncate(joined, 0);
    buffer_append_span(joined, left);
    buffer_append_span(joined, right);
    Merge merge = {
        .left = vocabulary_find(bpe->vocabulary, left),
        .right = vocabulary_find(bpe->vocabulary, right),
        .result = vocabulary_find(bpe->vocabulary, span_of_buffer(joined)),
        .rank = rank,
    };
    if (merge.left == NO_TOKEN || merge.right == NO_TOKEN || merge.result == NO_TOKEN)
        return fail(error, ERROR_INVALID, "merge %u, into \"%.64s\", needs a token that is not in \"vocab\"",
                    rank, joined->data);
    *slot_for(bpe, merge.left, merge.right) = merge;
    bpe->joinable[last_byte(bpe, merge.left)][first_byte(bpe, merge.right)] = true;
    return true;
}

static bool load_merges(Bpe *bpe, const json_t *merges, Error *error) {
    if (!json_is_array(merges))
        return fail(error, ERROR_INVALID, "\"merges\" must be a list");
    size_t slot_count = 1;
    while (slot_count < 2 * json_array_size(merges))
        slot_count *= 2;
    bpe->merges = allocate(slot_count, sizeof(Merge));
    bpe->merge_mask = slot_count - 1;

    AUTO_BUFFER joined = {0};
    for (uint32_t i = 0; i < json_array_size(merges); i++)
        if (!add_merge(bpe, json_array_get(merges, i), i + 1, &joined, error))
            return false;
    return true;
}

static bool check_supported(const json_t *model, Error *error) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    const char *type = json_member_string(model, "type"); /* the oldest files have none */
    if (type && strcmp(type, "BPE") != 0)
        return fail(error, ERROR_INVALID, "\"%s\" is not supported; tpd reads BPE", type);
    if (json_number_value(json_member(model, "dropout")) != 0)
        return fail(error, ERROR_INVALID, "\"dropout\" is not supported");
    for (size_t i = 0; i < COUNT_OF(affixes); i++)
        if (json_string_length(json_member(model, affixes[i])) > 0)
            return fail(error, ERROR_INVALID, "\"%s\" is not supported", affixes[i]);
    return true;
}

bool bpe_load(Bpe *bpe, Vocabulary *vocabulary, const json_t *model, Error *error) {
    if (!check_supported(model, error) || !vocabulary_load(vocabulary, json_member(model, "vocab"), error))
        return false;
    bpe->vocabulary = vocabulary;
    bpe->fuse_unknown = section_flag(model, "fuse_unk", false);
    bpe->ignore_merges = section_flag(model, "ignore_merges", false);

    Span unknown = span_of_json(json_member(model, "unk_token"));
    bpe->unknown_token = unknown.length > 0 ? vocabulary_find(vocabulary, unknown) : NO_TOKEN;
    bool byte_fallback = section_flag(model, "byte_fallback", false);
    for (unsigned byte = 0; byte < COUNT_OF(bpe->byte_tokens); byte++) {
        char name[sizeof "<0xFF>"];
        snprintf(name, sizeof name, "<0x%02X>", byte);
        bpe->byte_tokens[byte] = byte_fallback ? vocabulary_find(vocabulary, span_of_string(name)) : NO_TOKEN;
    }
    return load_merges(bpe, json_member(model, "merges"), error);
}

void bpe_free(Bpe *bpe) {
    free(bpe->merges);
}

/* ---- The heap. An entry is a rank above the position of the pair's left symbol, so the least goes first. */

static void heap_push(BpeScratch *scratch, uint64_t entry) {
    scratch->heap =
        array_reserve(scratch->heap, &scratch->heap_capacity, scratch->heap_count + 1, sizeof entry);
    size_t at = scratch->heap_count++;
    for (; at > 0 && scratch->heap[(at - 1) / 2] > entry; at = (at - 1) / 2)
        scratch->heap[at] = scratch->heap[(at - 1) / 2];
    scratch->heap[at] = entry;
}

static uint64_t heap_pop(BpeScratch *scratch) {
    uint64_t *heap = scratch->heap;
    uint64_t least = heap[0], last = heap[--scratch->heap_count];
    size_t at = 0;
    for (size_t child = 1; child < scratch->heap_count; at = child, child = 2 * child + 1) {
        child += child + 1 < scratch->heap_count && heap[child + 1] < heap[child];
        if (last <= heap[child])
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return least;
}

/* ---- Encoding */

/* Looks again at the pair that starts at `position`. An older entry for it stays in the heap. */
static void offer_pair(const Bpe *bpe, BpeScratch *scratch, int32_t position) {
    Symbol *left = &scratch->symbols[position];
    left->merge = NULL;
    if (left->next == NO_SYMBOL)
        return;
    const Merge *merge = slot_for(bpe, left->id, scratch->symbols[left->next].id);
    if (merge->rank != 0) {
        left->merge = merge;
        heap_push(scratch, (uint64_t)merge->rank << 32 | (uint32_t)position);
    }
}

static void merge_pair(const Bpe *bpe, BpeScratch *scratch, int32_t position) {
    Symbol *left = &scratch->symbols[position];
    Symbol *right = &scratch->symbols[left->next];
    left->id = left->merge->result;
    left->next = right->next;
    right->merge = NULL;
    if (left->next != NO_SYMBOL)
        scratch->symbols[left->next].previous = position;
    if (left->previous != NO_SYMBOL)
        offer_pair(bpe, scratch, left->previous);
    offer_pair(bpe, scratch, position);
}

/* Merges the symbols gathered so far, and moves them to `tokens`. */
static void flush_symbols(const Bpe *bpe, BpeScratch *scratch, TokenList *tokens) {
    if (scratch->symbol_count == 0)
        return;
    while (scratch->heap_count > 0) {
        uint64_t entry = heap_pop(scratch);
        int32_t position = (int32_t)(entry & UINT32_MAX);
        const Merge *current = scratch->symbols[position].merge;
        if (current && current->rank == entry >> 32)
            merge_pair(bpe, scratch, position);
    }
    for (int32_t at = 0; at != NO_SYMBOL; at = scratch->symbols[at].next)
        token_list_append(tokens, scratch->symbols[at].id);
    scratch->symbol_count = 0;
}

static void add_symbol(const Bpe *bpe, BpeScratch *scratch, int32_t id, TokenList *tokens) {
    /* SentencePiece makes a whole prompt one word. Cutting it where no merge can cross keeps the heap small.
     */
    size_t count = scratch->symbol_count;
    if (count > 0 && !bpe->joinable[last_byte(bpe, scratch->symbols[count - 1].id)][first_byte(bpe, id)])
        flush_symbols(bpe, scratch, tokens);

    int32_t position = (int32_t)scratch->symbol_count++;
    scratch->symbols =
        array_reserve(scratch->symbols, &scratch->symbol_capacity, scratch->symbol_count, sizeof(Symbol));
    scratch->symbols[position] = (Symbol){.id = id, .previous = position - 1, .next = NO_SYMBOL};
    if (position > 0) {
        scratch->symbols[position - 1].next = position;
        offer_pair(bpe, scratch, position - 1);
    }
}

/* Adds the character's own token, or else its bytes'. False when the vocabulary has neither. */
static bool add_character(const Bpe *bpe, BpeScratch *scratch, Span character, TokenList *tokens) {
    int32_t id = vocabulary_find(bpe->vocabulary, character);
    if (id != NO_TOKEN) {
        add_symbol(bpe, scratch, id, tokens);
        return true;
    }
    for (size_t i = 0; i < character.length; i++)
        if (bpe->byte_tokens[(uint8_t)character.data[i]] == NO_TOKEN)
            return false;
    for (size_t i = 0; i < character.length; i++)
        add_symbol(bpe, scratch, bpe->byte_tokens[(uint8_t)character.data[i]], tokens);
    return true;
}

void bpe_encode(const Bpe *bpe, BpeScratch *scratch, Span word, TokenList *tokens) {
    int32_t whole = bpe->ignore_merges ? vocabulary_find(bpe->vocabulary, word) : NO_TOKEN;
    if (whole != NO_TOKEN) {
        token_list_append(tokens, whole);
        return;
    }
    bool follows_unknown = false;
    for (size_t at = 0; at < word.length;) {
        Span character = {word.data + at, utf8_length(word.data[at])};
        bool unknown = !add_character(bpe, scratch, character, tokens);
        if (unknown && bpe->unknown_token != NO_TOKEN && !(bpe->fuse_unknown && follows_unknown))
            add_symbol(bpe, scratch, bpe->unknown_token, tokens);
        follows_unknown = unknown;
        at += character.length;
    }
    flush_symbols(bpe, scratch, tokens);
}

void bpe_scratch_free(BpeScratch *scratch) {
    free(scratch->symbols);
    free(scratch->heap);
}
