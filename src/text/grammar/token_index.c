/* Builds the tries and the plain masks of a vocabulary. */
#include "text/grammar/token_index.h"

#include <stdlib.h>

#include "text/grammar/spelling.h"

typedef struct SortedToken {
    uint64_t head; /* the first eight bytes, which decide most comparisons */
    int32_t id;
} SortedToken;

static void read_tokens(TokenIndex *index, const Tokenizer *tokenizer) {
    for (int32_t id = 0; id < index->vocabulary_size; id++) {
        Span text;
        text.data = tokenizer_token_bytes(tokenizer, id, &text.length);
        if (index->kinds[id] != TOKEN_END && text.length > 0 && text.length <= MAX_TOKEN_BYTES) {
            index->kinds[id] = tokenizer_is_special(tokenizer, id) ? TOKEN_SPECIAL : TOKEN_TEXT;
            index->longest = MAX(index->longest, (int32_t)text.length);
            buffer_append_span(&index->bytes, text);
        }
        if (index->kinds[id] == TOKEN_SPECIAL)
            int_list_append(&index->special_tokens, id);
        index->starts[id + 1] = index->bytes.length;
    }
}

static int compare_tokens(const void *left, const void *right, void *index) {
    const SortedToken *a = left, *b = right;
    if (a->head != b->head)
        return a->head < b->head ? -1 : 1;
    Span first = token_index_bytes(index, a->id), second = token_index_bytes(index, b->id);
    int order = memcmp(first.data, second.data, MIN(first.length, second.length));
    return order ? order : (int)first.length - (int)second.length;
}

static IntList sort_text_tokens(TokenIndex *index) {
    AUTO_FREE SortedToken *tokens = allocate(index->vocabulary_size, sizeof *tokens);
    size_t count = 0;
    for (int32_t id = 0; id < index->vocabulary_size; id++) {
        if (index->kinds[id] != TOKEN_TEXT)
            continue;
        Span text = token_index_bytes(index, id);
        uint64_t head = 0;
        for (size_t at = 0; at < sizeof head; at++)
            head = head << 8 | (at < text.length ? (uint8_t)text.data[at] : 0);
        tokens[count++] = (SortedToken){head, id};
    }
    qsort_r(tokens, count, sizeof *tokens, compare_tokens, index);
    IntList ids = {0};
    for (size_t i = 0; i < count; i++)
        int_list_append(&ids, tokens[i].id);
    return ids;
}

static Trie build_trie(const TokenIndex *index, const IntList *sorted) {
    Trie trie = {0};
    AUTO_INTS path = {0}; /* the entries of the previous token */
    for (size_t i = 0; i < sorted->count; i++) {
        Span text = token_index_bytes(index, sorted->items[i]);
        trie.entries =
            array_reserve(trie.entries, &trie.capacity, trie.count + text.length, sizeof(TrieEntry));
        size_t shared = 0;
        while (shared < path.count && shared + 1 < text.length &&
               trie.entries[path.items[shared]].byte == (uint8_t)text.data[shared])
            shared++;
        while (path.count > shared)
            trie.entries[path.items[--path.count]].after = trie.count;
        for (size_t depth = shared; depth < text.length; depth++) {
            int_list_append(&path, trie.count);
            trie.entries[trie.count++] = (TrieEntry){.byte = text.data[depth],
                                                     .ends_token = depth + 1 == text.length,
                                                     .depth = depth,
                                                     .token = sorted->items[i]};
        }
    }
    while (path.count > 0)
        trie.entries[path.items[--path.count]].after = trie.count;
    return trie;
}

/* The number of characters, if all are whole and plain; otherwise UNBOUNDED. */
static int32_t plain_length(Span text) {
    int32_t count = 0;
    for (size_t at = 0; at < text.length; count++) {
        size_t end = MIN(at + utf8_length(text.data[at]), text.length);
        Candidates read = spelling_read_utf8(span_slice(text, at, end));
        if (read.count == 0 || !read.complete || !character_is_plain(read.ranges[0].low))
            return UNBOUNDED;
        at = end;
    }
    return count;
}

static void split_plain_tokens(TokenIndex *index, const IntList *sorted) {
    size_t words = index->mask_words;
    index->plain_masks = allocate((MAX_PLAIN_LENGTH + 1) * words, sizeof(uint32_t));
    AUTO_INTS others = {0};
    for (size_t i = 0; i < sorted->count; i++) {
        int32_t length = plain_length(token_index_bytes(index, sorted->items[i]));
        if (length <= MAX_PLAIN_LENGTH)
            mask_allow(index->plain_masks + length * words, sorted->items[i]);
        else
            int_list_append(&others, sorted->items[i]);
    }
    for (size_t word = words; word < (MAX_PLAIN_LENGTH + 1) * words; word++)
        index->plain_masks[word] |= index->plain_masks[word - words];
    index->others = build_trie(index, &others);
}

TokenIndex *token_index_new(const Tokenizer *tokenizer, int32_t vocabulary_size, const int32_t *end_tokens,
                            size_t end_count) {
    TokenIndex *index = allocate(1, sizeof *index);
    index->vocabulary_size = vocabulary_size;
    index->mask_words = divide_up(vocabulary_size, 32);
    index->kinds = allocate(vocabulary_size, sizeof *index->kinds);
    index->starts = allocate(vocabulary_size + 1, sizeof *index->starts);
    pthread_mutex_init(&index->mutex, NULL);
    TAILQ_INIT(&index->matchers);
    for (size_t i = 0; i < end_count; i++) {
        if (end_tokens[i] >= 0 && end_tokens[i] < vocabulary_size) {
            index->kinds[end_tokens[i]] = TOKEN_END;
            int_list_append(&index->end_tokens, end_tokens[i]);
        }
    }

    read_tokens(index, tokenizer);
    AUTO_INTS sorted = sort_text_tokens(index);
    index->all = build_trie(index, &sorted);
    split_plain_tokens(index, &sorted);
    return index;
}

void token_index_free(TokenIndex *index) {
    if (!index)
        return;
    matchers_free(index);
    pthread_mutex_destroy(&index->mutex);
    free(index->kinds);
    free(index->starts);
    buffer_free(&index->bytes);
    int_list_free(&index->special_tokens);
    int_list_free(&index->end_tokens);
    free(index->all.entries);
    free(index->plain_masks);
    free(index->others.entries);
    free(index);
}
