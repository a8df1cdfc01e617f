/* Ids to text: what is known of one token, and a stream of them as valid UTF-8. */
#include "text/tokenizer/tokenizer.h"

int32_t tokenizer_size(const Tokenizer *tokenizer) {
    return tokenizer->vocabulary.size;
}

int32_t tokenizer_end_token(const Tokenizer *tokenizer) {
    return tokenizer->end_token;
}

static bool is_known(const Tokenizer *tokenizer, int32_t id) {
    return id >= 0 && id < tokenizer->vocabulary.size;
}

bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id) {
    return is_known(tokenizer, id) && tokenizer->special[id];
}

const char *tokenizer_token_bytes(const Tokenizer *tokenizer, int32_t id, size_t *length) {
    Extent extent = is_known(tokenizer, id) ? tokenizer->decoder.extents[id] : (Extent){0};
    *length = extent.length;
    return buffer_string(&tokenizer->decoder.bytes) + extent.start;
}

static void append_first_token(LeadingSpace leading_space, Span token, Buffer *bytes) {
    for (size_t at = 0; at < token.length; at++) {
        bool drops =
            leading_space == LEADING_SPACE_DROP_ALL || (leading_space == LEADING_SPACE_DROP_ONE && at == 0);
        if (!drops || token.data[at] != ' ')
            buffer_append_byte(bytes, token.data[at]);
    }
}

void detokenizer_push(Detokenizer *detokenizer, int32_t id, Buffer *text) {
    const Tokenizer *tokenizer = detokenizer->tokenizer;
    Span token;
    token.data = tokenizer_token_bytes(tokenizer, id, &token.length);
    if (token.length == 0 || (detokenizer->skip_special && tokenizer_is_special(tokenizer, id)))
        return;

    AUTO_BUFFER bytes = {0};
    buffer_append(&bytes, detokenizer->held, detokenizer->held_length);
    if (detokenizer->at_start)
        append_first_token(tokenizer->decoder.leading_space, token, &bytes);
    else
        buffer_append_span(&bytes, token);
    detokenizer->at_start = false;

    detokenizer->held_length = utf8_unfinished_length(span_of_buffer(&bytes));
    size_t finished = bytes.length - detokenizer->held_length;
    memcpy(detokenizer->held, bytes.data + finished, detokenizer->held_length);
    buffer_append_utf8(text, bytes.data, finished);
}

void detokenizer_flush(Detokenizer *detokenizer, Buffer *text) {
    buffer_append_utf8(text, detokenizer->held, detokenizer->held_length);
    detokenizer->held_length = 0;
}
