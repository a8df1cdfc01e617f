/* A path through a constraint, steered by the fuzzer's input. */
#pragma once

#include "fuzz.h"
#include "tpd/grammar.h"

static inline TokenIndex *model_index(void) {
    static TokenIndex *index;
    int32_t end = tokenizer_end_token(model_tokenizer());
    if (!index)
        index = token_index_new(model_tokenizer(), tokenizer_size(model_tokenizer()), &end, 1);
    return index;
}

/* Takes each byte of `wishes` if it is allowed, and otherwise the next token that is. Frees the constraint.
 * Returns whether `text` may end there. */
static inline bool walk(Constraint *constraint, Span wishes, Buffer *text) {
    const Tokenizer *tokenizer = model_tokenizer();
    int32_t size = tokenizer_size(tokenizer), end = tokenizer_end_token(tokenizer);
    AUTO_FREE uint32_t *allowed = allocate(divide_up(size, 32), sizeof *allowed);
    constraint->write_mask(constraint, allowed);
    while (wishes.length > 0) {
        int32_t id = take_byte(&wishes);
        for (int32_t tried = 1; !(allowed[id / 32] >> id % 32 & 1); tried++, id = (id + 1) % size)
            REQUIRE(tried < size);
        if (id == end)
            break;
        Span token;
        token.data = tokenizer_token_bytes(tokenizer, id, &token.length);
        buffer_append_span(text, token);
        constraint->advance(constraint, id);
        constraint->write_mask(constraint, allowed);
    }
    constraint->free(constraint);
    return allowed[end / 32] >> end % 32 & 1;
}
