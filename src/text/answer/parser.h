/* The parser's state, and what its stages share.
 *
 * A stage looks at the front of `rest`, and takes some of it or hands over to another stage. It never decides
 * on less text than the decision needs, which is why cuts do not matter. It never looks further ahead than
 * a few markers, and no byte is taken twice, which is why time is linear. */
#pragma once

#include "text/answer/format.h"
#include "text/answer/scanner.h"
#include "text/answer/values.h"

/* Runs with at least one byte in `rest`. Returns false to wait for more. */
typedef bool Stage(AnswerParser *parser);

typedef enum Member {
    MEMBER_NAME,
    MEMBER_ARGUMENTS,
    MEMBER_OTHER,
} Member;

/* Where the parser is, in relation to the call whose text it is reading. */
typedef enum CallPhase {
    PHASE_OUTSIDE,
    PHASE_HELD,     /* the text may still turn out to be content, and nobody has been told of a call */
    PHASE_BEGUN,    /* it is the answer's last call, and open */
    PHASE_COMPLETE, /* only its wrapping is left */
} CallPhase;

typedef struct Draft {
    CallPhase phase;
    Buffer text; /* as the model wrote it, in case it is malformed */
    Buffer name;
    Buffer word;      /* the key or value being read */
    Buffer arguments; /* JSON: those that had to be read whole */
    Scanner scanner;
    Member member;
    ValueForm form; /* XML: of the value being read */
    bool is_streaming_value;
} Draft;

struct AnswerParser {
    AnswerRules rules;
    const Format *format;
    const Tokenizer *tokenizer;
    json_t *functions; /* by name */
    uint64_t seed;

    Answer answer;
    size_t call_capacity;
    size_t delta_capacity;
    size_t published; /* deltas that the caller may have seen, which must not grow */

    Stage *stage;
    Buffer pending; /* pushed and not yet taken */
    Span rest;      /* of `pending`, while stages run */
    bool is_finishing;

    Buffer gap;         /* blanks that are passed on only if more of the same text follows */
    bool follows_block; /* the last thing read was reasoning or a call */
    Draft draft;
};

typedef enum Match {
    MATCH_NO,
    MATCH_PERHAPS, /* the text so far is a prefix, and more may come */
    MATCH_YES,
} Match;

Match parser_match_at(const AnswerParser *parser, size_t offset, const char *marker);
/* Takes the marker if it is next. */
Match parser_accept(AnswerParser *parser, const char *marker);
Span parser_take(AnswerParser *parser, size_t length);

/* These return true, as the last act of a stage. */
bool parser_go(AnswerParser *parser, Stage *stage);
bool parser_skip(AnswerParser *parser); /* one byte */
/* The text is no call after all, and becomes content. The byte at fault is read again. */
bool parser_abandon_call(AnswerParser *parser);

void parser_begin_call(AnswerParser *parser); /* named `draft.name` */
void parser_add_arguments(AnswerParser *parser, Span json);
void parser_complete_call(AnswerParser *parser);

Stage parser_read_after_call;
/* The first stage of each CallBody. */
Stage parser_read_object_call;
Stage parser_read_named_call;
Stage parser_read_xml_call;
