/* What a grammar is made of. The arrays hold no pointers and no padding, so equal grammars have equal bytes.
 */
#pragma once

#include "text/grammar/automaton.h"
#include "tpd/grammar.h"

typedef enum RuleKind {
    RULE_CHOICE,
    RULE_SEQUENCE,
    RULE_REPEAT,   /* of its one part */
    RULE_DISTINCT, /* of the parts below: items that all differ, each after its opener or a separator */
    RULE_BYTES,    /* exactly these */
    RULE_LITERAL,  /* the same, but special tokens may spell them */
    RULE_TEXT,     /* what the automaton accepts, in UTF-8 */
    RULE_UNTIL,    /* the same, but a special token may end it; the bytes are the terminator */
    RULE_MARKED,   /* the same, but the special tokens that the bytes list, a line each, may be part of it */
    RULE_STRING,   /* what the automaton accepts, with JSON's escapes, and then the closing quote */
} RuleKind;

enum {
    DISTINCT_ITEM,
    DISTINCT_OPENER,
    DISTINCT_SEPARATOR,
    MAX_DISTINCT_ITEMS = 1000,
};

typedef struct Definition {
    RuleKind kind;
    int32_t first; /* of its parts, or of its bytes */
    int32_t count;
    int32_t minimum;        /* repeats */
    int32_t maximum;        /* repeats, or the characters of a text; perhaps UNBOUNDED */
    int32_t start;          /* the automaton's first node */
    int32_t farthest;       /* the largest distance among its nodes */
    int32_t any_characters; /* it limits nothing but the length */
    int32_t productive;     /* some text matches the rule */
} Definition;

/* Rules that are made once, when first needed. */
typedef enum CommonRule {
    COMMON_SPACE,
    COMMON_COLON,
    COMMON_NEXT_KEY,
    COMMON_OBJECT_END,
    COMMON_VALUE,
    COMMON_XML_TEXT,
    COMMON_COUNT,
} CommonRule;

enum {
    NEVER = 0,   /* the rule that no text matches */
    NOTHING = 1, /* the rule of the empty text */
};

#define GEMMA_QUOTE "<|\"|>"

typedef enum Notation {
    NOTATION_JSON,
    NOTATION_GEMMA,
} Notation;

struct Grammar {
    Definition *definitions;
    size_t rule_count;
    size_t rule_capacity;
    IntList parts;
    Buffer bytes;
    Automaton texts; /* every automaton, one after another */
    Budget budget;
    Rule common[COMMON_COUNT]; /* NEVER until made */
    Notation notation;
    Rule other_common[COMMON_COUNT]; /* those of the notation that is not in use */
};

/* For the values of the schemas that are compiled from now on. */
void grammar_set_notation(Grammar *grammar, Notation notation);

Grammar *grammar_copy(const Grammar *grammar);
size_t grammar_memory(const Grammar *grammar); /* of a copy, in bytes */
bool grammar_equals(const Grammar *left, const Grammar *right);

static inline Span grammar_bytes_of(const Grammar *grammar, const Definition *definition) {
    return (Span){buffer_string(&grammar->bytes) + definition->first, definition->count};
}

Rule grammar_bytes(Grammar *grammar, const char *text);
Rule grammar_counted(Grammar *grammar, Rule rule, Range times);
/* `item` has at least `times.high` texts, and `times.low` is not 0. */
Rule grammar_distinct(Grammar *grammar, Rule item, Rule opener, Rule separator, Range times);
Rule grammar_text(Grammar *grammar, const Automaton *automaton);
/* Special tokens with these texts may spell parts of it. The list ends in NULL. */
Rule grammar_marked_text(Grammar *grammar, const Automaton *automaton, const char *const *markers);
/* A RULE_TEXT or a RULE_STRING of at most so many characters. */
Rule grammar_bounded_text(Grammar *grammar, RuleKind kind, const Automaton *automaton, int32_t max_length,
                          bool any_characters);

/* Recursion: a rule that stands for one to be made later. Once all of them are defined, grammar_settle()
 * finds which of the rules from `first` on are productive. */
Rule grammar_forward(Grammar *grammar);
void grammar_define(Grammar *grammar, Rule forward, Rule rule);
void grammar_settle(Grammar *grammar, Rule first);

/* ---- The shapes of JSON */

/* A member of an object, from inside the quote of its key, with the space after it. */
Rule grammar_member(Grammar *grammar, Rule key_rest, Rule value);

/* What may follow at some point of an object. */
typedef struct ObjectRest {
    Rule members; /* from inside the quote of the next key to the end of the object */
    bool may_end;
} ObjectRest;

/* The `members` of a rest that begins with `member`. */
Rule grammar_member_before(Grammar *grammar, Rule member, ObjectRest rest);
/* Those of a rest that has nothing but up to `most` of this member. */
Rule grammar_last_members(Grammar *grammar, Rule member, int32_t most);
Rule grammar_object(Grammar *grammar, ObjectRest whole);
/* The items of `prefix`, then any of `rest`. */
Rule grammar_array(Grammar *grammar, const IntList *prefix, Rule rest, Range length);
/* An array of different texts of `item`, which is the rest of a string, or a list of spellings. */
Rule grammar_distinct_array(Grammar *grammar, Rule item, Range length);
Rule grammar_any_value(Grammar *grammar);
