/* Loading a tokenizer, encoding and decoding. Input: tokenizer.json, a NUL, and a text. */
#include "fuzz.h"

#define FOLDER "scratch-tokenizer"

static Tokenizer *load(Span json) {
    static bool is_linked;
    const char *file = scratch_file(json);
    Error error;
    if (!is_linked) {
        REQUIRE(directory_create(FOLDER, &error));
        unlink(FOLDER "/tokenizer.json");
        REQUIRE(symlink(file, FOLDER "/tokenizer.json") == 0);
        is_linked = true;
    }
    return tokenizer_load(FOLDER, &error);
}

static bool encode_and_decode(const Tokenizer *tokenizer, Span text, Buffer *decoded) {
    AUTO_TOKENS tokens = {0};
    Error error;
    if (!tokenizer_encode(tokenizer, text.data, text.length, true, &tokens, &error))
        return false;
    Detokenizer detokenizer = {.tokenizer = tokenizer, .at_start = true};
    for (size_t i = 0; i < tokens.count; i++) {
        REQUIRE(tokens.ids[i] >= 0 && tokens.ids[i] < tokenizer_size(tokenizer));
        detokenizer_push(&detokenizer, tokens.ids[i], decoded);
    }
    detokenizer_flush(&detokenizer, decoded);
    REQUIRE(is_utf8(decoded));
    return true;
}

/* Byte-level BPE loses nothing. */
static void check_round_trip(Span text) {
    AUTO_BUFFER expected = {0};
    AUTO_BUFFER decoded = {0};
    buffer_append_utf8(&expected, text.data, text.length);
    REQUIRE(encode_and_decode(model_tokenizer(), text, &decoded));
    REQUIRE(decoded.length == expected.length &&
            span_starts_with(span_of_buffer(&decoded), span_of_buffer(&expected)));
}

int LLVMFuzzerTestOneInput(const char *data, size_t size) {
    Span input = {data, size};
    Tokenizer *tokenizer = load(take_part(&input));
    check_round_trip(input);
    if (!tokenizer)
        return 0;
    AUTO_BUFFER decoded = {0};
    encode_and_decode(tokenizer, input, &decoded);
    /* A model may draw any ids, in any order. */
    Detokenizer detokenizer = {.tokenizer = tokenizer, .skip_special = true};
    while (input.length > 0)
        detokenizer_push(&detokenizer, take_byte(&input) % (tokenizer_size(tokenizer) + 1), &decoded);
    REQUIRE(is_utf8(&decoded));
    tokenizer_free(tokenizer);
    return 0;
}
