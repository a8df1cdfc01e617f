/* The parts of a tokenizer, which mirror the sections of tokenizer.json. Text passes through them in this
 * order, and is valid UTF-8 throughout:
 *
 *     added tokens -> normalizer -> normalized added tokens -> pre-tokenizer -> BPE
 *
 * Each part starts as all zeroes, may be freed half loaded, and is only read once loaded.
 */
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "text/utf8.h"
#include "tpd/step.h"
#include "tpd/text.h"

/* ---- Sections: one step, or a Sequence of them, each named by its "type". */

typedef struct StepReader {
    const char *type;
    bool (*read)(void *part, const json_t *step, Error *error); /* NULL: the step has no effect */
} StepReader;

/* Hands each step of `section` to its reader. `readers` ends with a NULL type, and `list_key` is where a
 * Sequence keeps its steps. */
bool section_read(const json_t *section, const char *list_key, const StepReader *readers, void *part,
                  Error *error);
/* The index in `names` of the member's text, or `fallback` where it is absent; -1 on error. */
int section_choice(const json_t *step, const char *key, const char *const *names, size_t count, int fallback,
                   Error *error);
bool section_flag(const json_t *step, const char *key, bool fallback);

/* ---- Patterns */

typedef struct Match {
    bool found;
    size_t start; /* both are the text's length when nothing was found */
    size_t end;
} Match;

pcre2_code *pattern_from_regex(const char *regex, Error *error); /* in Oniguruma's dialect */
pcre2_code *pattern_from_string(Span literal, Error *error);
pcre2_code *pattern_from_json(const json_t *pattern, Error *error); /* {"String": …} or {"Regex": …} */

/* Working memory for pattern_find(), for one thread. */
typedef struct Searcher {
    pcre2_match_data *match;
    pcre2_match_context *limits;
} Searcher;

Searcher searcher_make(void);
void searcher_free(Searcher *searcher);
/* The first match at or after `from`. It ends after `from`, so a loop over matches advances. */
bool pattern_find(const pcre2_code *pattern, Searcher *searcher, Span text, size_t from, Match *match,
                  Error *error);

/* ---- The byte-level alphabet, which spells each byte as one printable character. */

void alphabet_encode(Span bytes, Buffer *spelling);
/* False, with nothing appended, when a character is not in the alphabet. */
bool alphabet_decode(Span spelling, Buffer *bytes);

/* ---- Vocabulary: each token's spelling, as tokenizer.json has it. */

typedef struct Extent {
    uint32_t start;
    uint32_t length;
} Extent;

typedef struct Vocabulary {
    Buffer spellings;
    Extent *extents; /* [size], into `spellings`; empty for an id that no token has */
    size_t extent_capacity;
    int32_t size;
    int32_t *slots; /* a hash table of the BPE model's ids; added tokens are not in it */
    size_t slot_mask;
} Vocabulary;

bool vocabulary_load(Vocabulary *vocabulary, json_t *vocab, Error *error);
void vocabulary_free(Vocabulary *vocabulary);
bool vocabulary_read_id(const json_t *value, int32_t *id, Error *error);
/* Gives `id` a spelling, which vocabulary_find() does not learn. */
void vocabulary_set(Vocabulary *vocabulary, int32_t id, Span spelling);
int32_t vocabulary_find(const Vocabulary *vocabulary, Span spelling); /* or NO_TOKEN */
Span vocabulary_spelling(const Vocabulary *vocabulary, int32_t id);   /* empty if no token has the id */

/* ---- Normalizer */

typedef struct Normalizer {
    struct NormalizerStep *steps;
    size_t count;
} Normalizer;

bool normalizer_load(Normalizer *normalizer, const json_t *section, Error *error);
void normalizer_free(Normalizer *normalizer);
bool normalizer_apply(const Normalizer *normalizer, Searcher *searcher, Buffer *text, Error *error);

/* Appends a Unicode normal form: NFD, or with `compose` NFC; with `compatible`, NFKD or NFKC. */
void normal_form_append(Span text, bool compose, bool compatible, Buffer *output);

/* ---- Added tokens: found in the text as it is, and never merged. */

typedef struct AddedToken {
    int32_t id;
    bool single_word;
    bool strip_left;
    bool strip_right;
} AddedToken;

/* A trie over bytes. */
typedef struct AddedTokens {
    struct TrieNode *nodes;
    size_t count;
    size_t capacity;
    uint32_t first_nodes[256]; /* by first byte; 0 for none */
} AddedTokens;

void added_tokens_insert(AddedTokens *added, Span content, AddedToken token);
void added_tokens_free(AddedTokens *added);
/* The leftmost and then longest token at or after `from`, with the spaces that it strips; or NO_TOKEN. */
int32_t added_tokens_find(const AddedTokens *added, Span text, size_t from, Match *match);

/* ---- Pre-tokenizer: cuts text into words, which no merge crosses. */

typedef struct PreTokenizer {
    struct PreTokenizerStep *steps;
    size_t count;
} PreTokenizer;

typedef struct WordSink {
    void (*take)(void *context, Span word);
    void *context;
} WordSink;

bool pretokenizer_load(PreTokenizer *pretokenizer, const json_t *section, Error *error);
void pretokenizer_free(PreTokenizer *pretokenizer);
/* `at_start` tells whether `text` begins the whole input. */
bool pretokenizer_split(const PreTokenizer *pretokenizer, Searcher *searcher, Span text, bool at_start,
                        WordSink sink, Error *error);

/* ---- Byte-pair encoding */

typedef struct Bpe {
    const Vocabulary *vocabulary;
    struct Merge *merges; /* a hash table, by pair */
    size_t merge_mask;
    bool joinable[256][256];  /* some merge's left side ends in the first byte and its right starts with the
                                 second */
    int32_t byte_tokens[256]; /* <0x00> to <0xFF>; NO_TOKEN without byte fallback */
    int32_t unknown_token;    /* or NO_TOKEN, which drops unknown characters */
    bool fuse_unknown;
    bool ignore_merges; /* a word that is a token is taken whole */
} Bpe;

/* Working memory for bpe_encode(), for one thread. All zeroes to begin with. */
typedef struct BpeScratch {
    struct Symbol *symbols;
    size_t symbol_count;
    size_t symbol_capacity;
    uint64_t *heap;
    size_t heap_count;
    size_t heap_capacity;
} BpeScratch;

bool bpe_load(Bpe *bpe, Vocabulary *vocabulary, const json_t *model, Error *error); /* fills `vocabulary` */
void bpe_free(Bpe *bpe);
void bpe_encode(const Bpe *bpe, BpeScratch *scratch, Span word, TokenList *tokens);
void bpe_scratch_free(BpeScratch *scratch);

/* ---- Decoder: the bytes that each token stands for. */

typedef enum LeadingSpace {
    LEADING_SPACE_KEPT,
    LEADING_SPACE_DROP_ONE,
    LEADING_SPACE_DROP_ALL, /* every space in the first token */
} LeadingSpace;

typedef struct Decoder {
    Buffer bytes;
    Extent *extents; /* [vocabulary size], into `bytes` */
    LeadingSpace leading_space;
} Decoder;

/* A spelling in `respelled` replaces the vocabulary's. */
bool decoder_load(Decoder *decoder, const Vocabulary *vocabulary, const Vocabulary *respelled,
                  const json_t *section, Error *error);
void decoder_free(Decoder *decoder);

/* ---- The whole */

struct Tokenizer {
    Vocabulary vocabulary;
    AddedTokens raw_added;
    Normalizer normalizer;
    AddedTokens normalized_added;
    Vocabulary normalized_spellings; /* of those tokens: they decode to the text that they match */
    PreTokenizer pretokenizer;
    Bpe bpe;
    TokenList before; /* what the post-processor puts around a text */
    TokenList after;
    Decoder decoder;
    bool *special; /* [vocabulary size] */
    int32_t end_token;
};
