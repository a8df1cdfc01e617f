/* Clients choose the tokens, and a hit compares only keys. So the hash must be one whose collisions nobody
 * can find. */
#include "prefix.h"

#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

struct PrefixHasher {
    EVP_MD_CTX *context;
};

typedef struct Link {
    PrefixKey before; /* or the salt */
    int32_t page;     /* so that no salt can pass for the key of some prefix */
    int32_t tokens[PAGE_TOKENS];
} Link;

_Static_assert(sizeof(CacheSalt) == sizeof(PrefixKey), "a salt stands for the key of no pages");

/* Like any allocation for bookkeeping, these calls fail only on a host without memory. */
static void insist(bool succeeded) {
    if (succeeded)
        return;
    log_error("OpenSSL cannot compute SHA-256");
    abort();
}

PrefixHasher *prefix_hasher_new(void) {
    PrefixHasher *hasher = allocate(1, sizeof *hasher);
    hasher->context = EVP_MD_CTX_new();
    insist(hasher->context && EVP_DigestInit_ex(hasher->context, EVP_sha256(), NULL));
    return hasher;
}

void prefix_hasher_free(PrefixHasher *hasher) {
    EVP_MD_CTX_free(hasher->context);
    free(hasher);
}

/* All images have the same token, so a page's key covers the tiles that begin in it. */
static void add_tiles(PrefixHasher *hasher, const ImageSpans *images, int begin) {
    for (size_t i = image_spans_find(images, begin);
         i < images->count && images->spans[i].first < begin + PAGE_TOKENS; i++) {
        const ImageSpan *span = &images->spans[i];
        const int32_t place[] = {span->first, span->tile};
        insist(span->first < begin ||
               (EVP_DigestUpdate(hasher->context, place, sizeof place) &&
                EVP_DigestUpdate(hasher->context, &span->picture->digest, sizeof(ImageDigest))));
    }
}

PrefixKey prefix_key(PrefixHasher *hasher, Sequence *sequence, int pages) {
    PrefixKeys *known = &sequence->prefixes;
    known->keys = array_reserve(known->keys, &known->capacity, pages, sizeof *known->keys);
    for (size_t page = known->count; page < (size_t)pages; page = ++known->count) {
        Link link = {.page = (int32_t)page};
        memcpy(&link.before, page > 0 ? known->keys[page - 1].bytes : sequence->job.cache_salt.bytes,
               sizeof link.before);
        memcpy(link.tokens, sequence->tokens.ids + page * PAGE_TOKENS, sizeof link.tokens);
        insist(EVP_DigestInit_ex(hasher->context, NULL, NULL) &&
               EVP_DigestUpdate(hasher->context, &link, sizeof link));
        add_tiles(hasher, &sequence->job.images, (int)page * PAGE_TOKENS);
        insist(EVP_DigestFinal_ex(hasher->context, known->keys[page].bytes, NULL));
    }
    return known->keys[pages - 1];
}
