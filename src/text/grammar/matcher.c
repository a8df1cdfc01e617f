/* Constraints, and what those of one grammar share: a matcher, with its parser and its masks. */
#include <stdlib.h>

#include "text/grammar/masks.h"

enum {
    /* A matcher starts afresh when it has grown by the first, or by the second while all have by the third.
     */
    CACHE_BYTES = 16 << 20,
    ASSURED_CACHE_BYTES = 1 << 20,
    ALL_CACHE_BYTES = 256 << 20,
    MAX_IDLE_MATCHERS = 8,
};

typedef struct Matcher Matcher;

typedef struct Cursor {
    Constraint constraint;
    Matcher *matcher;
    State state;
    LIST_ENTRY(Cursor) link;
} Cursor;

struct Matcher {
    TokenIndex *index;
    Grammar *grammar;
    size_t references;
    TAILQ_ENTRY(Matcher) link;

    pthread_mutex_t mutex; /* guards what follows, and the state of each cursor */
    Parser parser;
    MaskCache masks;
    size_t fresh_bytes; /* what it had when it last started afresh */
    size_t grown_bytes; /* since then, as counted in the index */
    LIST_HEAD(, Cursor) cursors;
};

static Matcher *matcher_new(TokenIndex *index, const Grammar *grammar) {
    Matcher *matcher = allocate(1, sizeof *matcher);
    matcher->index = index;
    matcher->grammar = grammar_copy(grammar);
    pthread_mutex_init(&matcher->mutex, NULL);
    matcher->parser = parser_make(matcher->grammar);
    return matcher;
}

/* Returns the growth of all matchers. */
static size_t count_growth(Matcher *matcher, size_t grown_bytes) {
    size_t change = grown_bytes - matcher->grown_bytes; /* wraps when it shrinks */
    matcher->grown_bytes = grown_bytes;
    return atomic_fetch_add(&matcher->index->cache_bytes, change) + change;
}

static void matcher_free(Matcher *matcher) {
    count_growth(matcher, 0);
    mask_cache_clear(&matcher->masks);
    parser_free(&matcher->parser);
    pthread_mutex_destroy(&matcher->mutex);
    grammar_free(matcher->grammar);
    free(matcher);
}

void matchers_free(TokenIndex *index) {
    for (Matcher *matcher = TAILQ_FIRST(&index->matchers), *next; matcher; matcher = next) {
        next = TAILQ_NEXT(matcher, link);
        matcher_free(matcher);
    }
}

static Matcher *matcher_acquire(TokenIndex *index, const Grammar *grammar) {
    pthread_mutex_lock(&index->mutex);
    Matcher *matcher = TAILQ_FIRST(&index->matchers);
    while (matcher && !grammar_equals(matcher->grammar, grammar))
        matcher = TAILQ_NEXT(matcher, link);
    if (matcher)
        TAILQ_REMOVE(&index->matchers, matcher, link);
    else
        matcher = matcher_new(index, grammar);
    TAILQ_INSERT_HEAD(&index->matchers, matcher, link);
    matcher->references++;
    pthread_mutex_unlock(&index->mutex);
    return matcher;
}

static void matcher_release(Matcher *released) {
    TokenIndex *index = released->index;
    pthread_mutex_lock(&index->mutex);
    released->references--;
    size_t idle = 0;
    Matcher *matcher;
    TAILQ_FOREACH (matcher, &index->matchers, link) {
        if (matcher->references == 0 && ++idle > MAX_IDLE_MATCHERS)
            break;
    }
    if (matcher)
        TAILQ_REMOVE(&index->matchers, matcher, link);
    pthread_mutex_unlock(&index->mutex);
    if (matcher)
        matcher_free(matcher);
}

/* Keeps only the states that cursors are in. */
static void start_afresh(Matcher *matcher) {
    AUTO_INTS states = {0};
    Cursor *cursor;
    LIST_FOREACH (cursor, &matcher->cursors, link) {
        int_list_append(&states, cursor->state);
    }
    parser_keep_only(&matcher->parser, states.items, states.count);
    cursor = LIST_FIRST(&matcher->cursors);
    for (size_t i = 0; i < states.count; i++, cursor = LIST_NEXT(cursor, link))
        cursor->state = states.items[i];
    mask_cache_clear(&matcher->masks);
    matcher->fresh_bytes = parser_bytes(&matcher->parser);
    count_growth(matcher, 0);
}

static void matcher_lock(Matcher *matcher) {
    pthread_mutex_lock(&matcher->mutex);
    size_t grown = parser_bytes(&matcher->parser) + matcher->masks.bytes - matcher->fresh_bytes;
    bool is_crowded = count_growth(matcher, grown) > ALL_CACHE_BYTES;
    if (grown > (is_crowded ? ASSURED_CACHE_BYTES : CACHE_BYTES))
        start_afresh(matcher);
}

/* ---- Constraints */

/* After an end token, or one that was not allowed, only end tokens are. */
static void cursor_advance(Constraint *constraint, int32_t token) {
    Cursor *cursor = (Cursor *)constraint;
    Matcher *matcher = cursor->matcher;
    const TokenIndex *index = matcher->index;
    TokenKind kind = token >= 0 && token < index->vocabulary_size ? index->kinds[token] : TOKEN_UNUSED;
    matcher_lock(matcher);
    if (kind == TOKEN_TEXT)
        cursor->state = parser_read(&matcher->parser, cursor->state, token_index_bytes(index, token));
    else if (kind == TOKEN_SPECIAL)
        cursor->state = parser_read_special(&matcher->parser, cursor->state, token_index_bytes(index, token));
    else
        cursor->state = DEAD_STATE;
    pthread_mutex_unlock(&matcher->mutex);
}

static void cursor_write_mask(Constraint *constraint, uint32_t *allowed) {
    Cursor *cursor = (Cursor *)constraint;
    Matcher *matcher = cursor->matcher;
    matcher_lock(matcher);
    mask_cache_write(&matcher->masks, matcher->index, &matcher->parser, cursor->state, allowed);
    pthread_mutex_unlock(&matcher->mutex);
}

static void cursor_free(Constraint *constraint) {
    Cursor *cursor = (Cursor *)constraint;
    pthread_mutex_lock(&cursor->matcher->mutex);
    LIST_REMOVE(cursor, link);
    pthread_mutex_unlock(&cursor->matcher->mutex);
    matcher_release(cursor->matcher);
    free(cursor);
}

static Constraint *cursor_copy(Constraint *constraint) {
    const Cursor *cursor = (Cursor *)constraint;
    Matcher *matcher = cursor->matcher;
    pthread_mutex_lock(&matcher->index->mutex);
    matcher->references++;
    pthread_mutex_unlock(&matcher->index->mutex);

    pthread_mutex_lock(&matcher->mutex);
    Cursor *copy = duplicate(cursor, 1, sizeof *cursor);
    LIST_INSERT_HEAD(&matcher->cursors, copy, link);
    pthread_mutex_unlock(&matcher->mutex);
    return &copy->constraint;
}

static bool check_usable(const Grammar *grammar, Rule rule, const TokenIndex *index, Error *error) {
    if (index->end_tokens.count == 0)
        return fail(error, ERROR_INVALID, "constrained output needs an end token, and the model has none");
    if (budget_is_spent(&grammar->budget))
        return fail(error, ERROR_INVALID, "the grammar is too large");
    return grammar->definitions[rule].productive ||
           fail(error, ERROR_INVALID, "no text satisfies the grammar");
}

Constraint *grammar_constraint(const Grammar *grammar, Rule rule, TokenIndex *index, Error *error) {
    if (!check_usable(grammar, rule, index, error))
        return NULL;
    Cursor *cursor = allocate(1, sizeof *cursor);
    cursor->constraint = (Constraint){cursor_advance, cursor_write_mask, cursor_free, cursor_copy,
                                      grammar_memory(grammar) + ASSURED_CACHE_BYTES};
    Matcher *matcher = cursor->matcher = matcher_acquire(index, grammar);
    matcher_lock(matcher);
    cursor->state = parser_start(&matcher->parser, rule);
    LIST_INSERT_HEAD(&matcher->cursors, cursor, link);
    pthread_mutex_unlock(&matcher->mutex);
    return &cursor->constraint;
}
