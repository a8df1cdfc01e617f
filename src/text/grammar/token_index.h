/* The vocabulary, arranged so that a mask takes few steps. Only `matchers` changes once it is built. */
#pragma once

#include <sys/queue.h>

#include "text/grammar/interner.h"
#include "text/utf8.h"
#include "tpd/grammar.h"

enum {
    MAX_TOKEN_BYTES = 1024, /* a longer token is never allowed */
    MAX_PLAIN_LENGTH = 32,
};

typedef enum TokenKind {
    TOKEN_UNUSED,
    TOKEN_TEXT,
    TOKEN_SPECIAL,
    TOKEN_END,
} TokenKind;

typedef struct TrieEntry {
    uint8_t byte;
    uint8_t ends_token; /* 0 or 1 */
    uint16_t depth;     /* the bytes before this one */
    int32_t token;
    uint32_t after; /* the first entry that is not below this one */
} TrieEntry;

/* In depth-first order. Tokens with the same bytes end in sibling entries. */
typedef struct Trie {
    TrieEntry *entries;
    size_t count;
    size_t capacity;
} Trie;

struct TokenIndex {
    int32_t vocabulary_size;
    size_t mask_words;
    uint8_t *kinds;   /* [vocabulary_size] of TokenKind */
    uint32_t *starts; /* [vocabulary_size + 1], into `bytes` */
    Buffer bytes;
    int32_t longest; /* in bytes */
    IntList special_tokens;
    IntList end_tokens;
    Trie all; /* every TOKEN_TEXT */

    /* Nearly all tokens are a few plain characters, which most strings take or leave by their number alone.
     */
    uint32_t *plain_masks; /* [MAX_PLAIN_LENGTH + 1][mask_words]: those of at most so many characters */
    Trie others;

    atomic_size_t cache_bytes;                 /* what all matchers have grown by */
    pthread_mutex_t mutex;                     /* guards the list, and the `references` of its members */
    TAILQ_HEAD(MatcherList, Matcher) matchers; /* the most recently used is first */
};

static inline Span token_index_bytes(const TokenIndex *index, int32_t token) {
    return (Span){index->bytes.data + index->starts[token], index->starts[token + 1] - index->starts[token]};
}

static inline void mask_allow(uint32_t *mask, int32_t token) {
    mask[token / 32] |= 1U << token % 32;
}

/* In matcher.c: frees those that the index has kept for later requests. */
void matchers_free(TokenIndex *index);
