/* How bytes spell one character: in UTF-8, and with the escapes of a JSON string. */
#pragma once

#include "text/grammar/automaton.h"

enum {
    MAX_SPELLING = 12 /* a pair of \u escapes */
};

/* What the first bytes of a character may turn out to be. */
typedef struct Candidates {
    Range ranges[2];
    int count;     /* 0 when they are malformed */
    bool complete; /* they are all of its bytes, and ranges[0] is the character */
    int owed;      /* if not 0: any so many continuation bytes complete it, to something in ranges[0] */
} Candidates;

Candidates spelling_read_utf8(Span bytes);
Candidates spelling_read_json(Span bytes);
