/* Reads bytes by a grammar, as a deterministic automaton that is built as far as it is used.
 *
 * A state is a list of threads: the ways in which the text so far can be read. A thread is a stack of frames,
 * each a place in a rule. Frames and states are interned, so each is a number. Only productive rules are
 * entered, and so every state but DEAD_STATE can be completed.
 */
#pragma once

#include "text/grammar/rules.h"
#include "text/grammar/words.h"

typedef int32_t State;

enum {
    DEAD_STATE = 0,
    UNKNOWN_STATE = -1,
    /* Past this many readings of one text, the later ones are dropped. What remains is still valid. */
    MAX_THREADS = 1024,
    COST_UNIT = 8,
};

/* What each byte does to one state. */
typedef struct Steps {
    State next[256];    /* UNKNOWN_STATE until parser_step() is asked */
    uint16_t cost[256]; /* of finding that out, in units of COST_UNIT; the same whatever else is known */
} Steps;

typedef struct Parser {
    const Grammar *grammar;
    Interner frames;
    Interner states;
    Words words;
    Steps *steps; /* [states] */
    size_t step_capacity;
    uint64_t work; /* done so far, in steps of some nanoseconds */

    /* The state being made */
    IntList pending;
    IntList threads;
    IntList visits; /* [frames]: the last `visit` that came to each */
    int32_t visit;
} Parser;

Parser parser_make(const Grammar *grammar);
void parser_free(Parser *parser);
size_t parser_bytes(const Parser *parser);
/* Forgets all but these states, and gives them their new numbers. */
void parser_keep_only(Parser *parser, State *states, size_t count);

State parser_start(Parser *parser, Rule rule);
State parser_step(Parser *parser, State state, uint8_t byte);
/* Whether parser_step() would lead anywhere; much cheaper than finding out where. */
bool parser_can_step(Parser *parser, State state, uint8_t byte);
State parser_read(Parser *parser, State state, Span text);
/* Reads the text of a special token, only where the grammar allows one. */
State parser_read_special(Parser *parser, State state, Span text);
bool parser_may_read_special(const Parser *parser, State state);
bool parser_is_complete(const Parser *parser, State state);

/* A state that agrees with `state` on every text of up to `horizon` bytes. Far from its greatest length, a
 * string then has one state, and not one for each length. An item that must be unique forgets its text, so
 * from this state a text that ends the item cannot go on into the next. */
State parser_simplify(Parser *parser, State state, int32_t horizon);
/* N, when a text of up to `limit` plain characters can be read exactly if it has at most N; otherwise -1. */
int32_t parser_plain_room(const Parser *parser, State state, int32_t limit);
