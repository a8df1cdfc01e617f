/* Token spellings, by id and by hash. */
#include <stdlib.h>
#include <xxhash.h>

#include "text/tokenizer/tokenizer.h"

enum {
    MAX_TOKEN_ID = (1 << 22) - 1 /* tables are indexed by id, so a stray one must not size them */
};

bool vocabulary_read_id(const json_t *value, int32_t *id, Error *error) {
    json_int_t number = json_integer_value(value);
    if (!json_is_integer(value) || number < 0 || number > MAX_TOKEN_ID)
        return fail(error, ERROR_INVALID, "a token's id must be a whole number from 0 to %d", MAX_TOKEN_ID);
    *id = (int32_t)number;
    return true;
}

void vocabulary_set(Vocabulary *vocabulary, int32_t id, Span spelling) {
    vocabulary->extents =
        array_reserve(vocabulary->extents, &vocabulary->extent_capacity, (size_t)id + 1, sizeof(Extent));
    while (vocabulary->size <= id)
        vocabulary->extents[vocabulary->size++] = (Extent){0};
    vocabulary->extents[id] = (Extent){(uint32_t)vocabulary->spellings.length, (uint32_t)spelling.length};
    buffer_append_span(&vocabulary->spellings, spelling);
}

Span vocabulary_spelling(const Vocabulary *vocabulary, int32_t id) {
    Extent extent = id < vocabulary->size ? vocabulary->extents[id] : (Extent){0};
    return (Span){buffer_string(&vocabulary->spellings) + extent.start, extent.length};
}

/* The slot that holds this spelling's id, or the empty one where it belongs. */
static int32_t *slot_for(const Vocabulary *vocabulary, Span spelling) {
    for (size_t at = XXH3_64bits(spelling.data, spelling.length);; at++) {
        int32_t *slot = &vocabulary->slots[at & vocabulary->slot_mask];
        if (*slot == NO_TOKEN)
            return slot;
        Span candidate = vocabulary_spelling(vocabulary, *slot);
        if (candidate.length == spelling.length && span_starts_with(candidate, spelling))
            return slot;
    }
}

int32_t vocabulary_find(const Vocabulary *vocabulary, Span spelling) {
    return *slot_for(vocabulary, spelling);
}

bool vocabulary_load(Vocabulary *vocabulary, json_t *vocab, Error *error) {
    if (json_object_size(vocab) == 0)
        return fail(error, ERROR_INVALID, "\"vocab\" must be an object that maps tokens to ids");
    size_t slot_count = 1;
    while (slot_count < 2 * json_object_size(vocab))
        slot_count *= 2;
    vocabulary->slot_mask = slot_count - 1;
    vocabulary->slots = allocate(slot_count, sizeof *vocabulary->slots);
    for (size_t i = 0; i < slot_count; i++)
        vocabulary->slots[i] = NO_TOKEN;

    const char *key;
    json_t *value;
    json_object_foreach (vocab, key, value) {
        int32_t id;
        if (!vocabulary_read_id(value, &id, error))
            return fail_in(error, "\"%.64s\"", key);
        if (vocabulary_spelling(vocabulary, id).length > 0)
            return fail(error, ERROR_INVALID, "two tokens have the id %d", id);
        Span spelling = span_of_string(key);
        vocabulary_set(vocabulary, id, spelling);
        *slot_for(vocabulary, spelling) = id;
    }
    return true;
}

void vocabulary_free(Vocabulary *vocabulary) {
    buffer_free(&vocabulary->spellings);
    free(vocabulary->extents);
    free(vocabulary->slots);
}
