/* Text to ids. Everything that changes during a call is in its Encoder, so threads share only the tables. */
#include "text/tokenizer/tokenizer.h"

enum {
    MAX_TEXT_BYTES = 64 << 20 /* keeps positions within 32 bits, however the text expands */
};

typedef struct Encoder {
    const Tokenizer *tokenizer;
    Searcher searcher;
    BpeScratch scratch;
    TokenList *tokens;
    Error *error;
} Encoder;

/* Encodes text that lies between added tokens. `at_start` tells whether it begins the whole input. */
typedef bool EncodeBetween(Encoder *encoder, Span text, bool at_start);

static bool encode_around(Encoder *encoder, const AddedTokens *added, Span text, bool at_start,
                          EncodeBetween *encode_between) {
    Match match;
    for (size_t at = 0; at < text.length; at = match.end) {
        int32_t id = added_tokens_find(added, text, at, &match);
        if (match.start > at &&
            !encode_between(encoder, span_slice(text, at, match.start), at_start && at == 0))
            return false;
        if (match.found)
            token_list_append(encoder->tokens, id);
    }
    return true;
}

static void encode_word(void *context, Span word) {
    Encoder *encoder = context;
    bpe_encode(&encoder->tokenizer->bpe, &encoder->scratch, word, encoder->tokens);
}

static bool encode_normalized(Encoder *encoder, Span text, bool at_start) {
    return pretokenizer_split(&encoder->tokenizer->pretokenizer, &encoder->searcher, text, at_start,
                              (WordSink){encode_word, encoder}, encoder->error);
}

static bool encode_raw(Encoder *encoder, Span text, bool at_start) {
    const Tokenizer *tokenizer = encoder->tokenizer;
    AUTO_BUFFER normalized = {0};
    buffer_append_span(&normalized, text);
    return normalizer_apply(&tokenizer->normalizer, &encoder->searcher, &normalized, encoder->error) &&
           encode_around(encoder, &tokenizer->normalized_added, span_of_buffer(&normalized), at_start,
                         encode_normalized);
}

static void append_all(TokenList *tokens, const TokenList *more) {
    for (size_t i = 0; i < more->count; i++)
        token_list_append(tokens, more->ids[i]);
}

bool tokenizer_encode(const Tokenizer *tokenizer, const char *text, size_t length, bool add_special,
                      TokenList *tokens, Error *error) {
    if (length > MAX_TEXT_BYTES)
        return fail(error, ERROR_INVALID, "the text has %zu bytes; at most %d can be tokenized", length,
                    MAX_TEXT_BYTES);
    /* Every later stage relies on valid UTF-8, and none checks it. */
    AUTO_BUFFER valid = {0};
    buffer_append_utf8(&valid, text, length);

    Encoder encoder = {.tokenizer = tokenizer, .searcher = searcher_make(), .tokens = tokens, .error = error};
    if (add_special)
        append_all(tokens, &tokenizer->before);
    bool succeeded = encode_around(&encoder, &tokenizer->raw_added, span_of_buffer(&valid), true, encode_raw);
    if (add_special)
        append_all(tokens, &tokenizer->after);
    searcher_free(&encoder.searcher);
    bpe_scratch_free(&encoder.scratch);
    return succeeded;
}
