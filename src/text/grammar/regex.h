/* The syntax tree of a regular expression. */
#pragma once

#include "text/grammar/automaton.h"

enum {
    MAX_REGEX_BYTES = 4096 /* of a request's expression, which bounds the depth of its tree */
};

typedef enum TermKind {
    TERM_EMPTY,
    TERM_SET,    /* one character in the ranges from `first` up to `second` */
    TERM_BOTH,   /* the term `first`, then the term `second` */
    TERM_EITHER, /* one of them */
    TERM_REPEAT, /* the term `first`, `times` times */
    TERM_BEGIN,
    TERM_END,
    TERM_AHEAD, /* the term `first` matches from here, or with `second` does not */
} TermKind;

typedef struct Term {
    TermKind kind;
    int32_t first;
    int32_t second;
    Range times;
} Term;

typedef struct Regex {
    Term *terms;
    size_t term_count;
    size_t term_capacity;
    Range *ranges; /* those of one set are in order, and do not touch */
    size_t range_count;
    size_t range_capacity;
    int32_t root;
} Regex;

/* `regex` starts as all zeroes, and must be freed after a failure too. With `is_whole`, a $ follows it. */
bool regex_parse(Span text, bool is_whole, Regex *regex, Error *error);
void regex_free(Regex *regex);
