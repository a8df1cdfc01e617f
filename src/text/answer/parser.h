/* The parser's state, and what its stages share.
 *
 * A stage looks at the front of `rest`, and takes some of it or hands over to another stage. It never decides
 * on less text than the decision needs, which is why cuts do not matter. It never looks further ahead than
 * a few tags, and no byte is taken more than twice, which is why time is linear. */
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

/* What is known of the XML value being read. */
typedef struct ValueNotes {
    bool has_text;
    bool is_inline; /* it began on the line of its tag */
    bool is_streaming;
    bool has_tags; /* it quotes a closing tag or a call */
    bool is_in_quoted_call;
} ValueNotes;

typedef struct Draft {
    CallPhase phase;
    Buffer text; /* as the model wrote it, in case it is malformed */
    Buffer name;
    Buffer word;      /* the key or value being read */
    Buffer arguments; /* JSON: those that had to be read whole */
    Scanner scanner;
    Member member;

    /* XML */
    const json_t *schema; /* of the function's parameters, or NULL */
    bool is_constrained;
    bool lacks_a_tag; /* some value had no proper closing tag */
    json_t *given;    /* the keys so far, as a set */
    Buffer key;
    ValueForm form;
    ValueNotes value;
} Draft;

typedef enum DoubtKind {
    DOUBT_REASONING,
    DOUBT_CODE, /* in a fenced block, or after a backtick */
    DOUBT_UNOPENED,
} DoubtKind;

typedef struct Doubt {
    DoubtKind kind;
    AnswerParser *trial; /* NULL while nothing is in doubt */
    Buffer text;
} Doubt;

/* Where the next byte stands in the text outside calls. All zeroes is the start. */
typedef struct Place {
    bool is_mid_line; /* after something other than blanks */
    bool follows_backtick;
    bool is_fenced;
    int backticks; /* with which the line begins, while it has nothing else */
} Place;

struct AnswerParser {
    AnswerRules rules;
    const Format *format;
    const Thought *thought;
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
    bool is_cut_off;
    bool is_trial; /* it tries the text of another parser's Doubt */

    Buffer gap;         /* blanks that are passed on only if more of the same text follows */
    bool follows_block; /* the last thing read was reasoning or a call */
    Place place;
    Buffer header; /* Harmony's, while it is being read */
    Draft draft;
    Doubt doubt;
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

void parser_add_text(AnswerParser *parser, DeltaKind kind, Span text); /* reasoning or content */
/* Markers are then part of a string. */
bool parser_is_in_constrained_content(const AnswerParser *parser);
void parser_hold_call(AnswerParser *parser); /* begins a new draft */
/* `draft.name` is a name, and not one that the rules keep from being called. */
bool parser_has_name(const AnswerParser *parser);
bool parser_is_strict(const AnswerParser *parser); /* the function `draft.name` */
void parser_begin_call(AnswerParser *parser);      /* named `draft.name` */
void parser_add_arguments(AnswerParser *parser, Span json);
void parser_complete_call(AnswerParser *parser);

/* One that reads the same calls, and knows no doubt. */
AnswerParser *parser_new_trial(const AnswerParser *parser);

bool parser_leave_reasoning(AnswerParser *parser);
Stage parser_read_reasoning;
Stage parser_read_content;
Stage parser_read_after_call;
/* The first stage of each CallBody. */
Stage parser_read_object_call;
Stage parser_read_named_call;
Stage parser_read_xml_call;
Stage parser_read_gemma_call;
Stage parser_read_json_arguments; /* of `draft.name` */

/* ---- harmony.c, whose stages take the place of the outer ones */

Stage parser_read_harmony_header;
Stage parser_read_harmony_reasoning;
Stage parser_read_harmony_content;
void parser_end_harmony_header(AnswerParser *parser); /* at the end of the text */

/* ---- doubt.c */

bool parser_doubt(AnswerParser *parser, DoubtKind kind); /* about the text from here on */
void parser_settle_doubt(AnswerParser *parser);          /* at the end of the text */
void parser_forget_doubt(AnswerParser *parser);

/* ---- xml_call.c and xml_value_end.c */

/* At the end of the text, completes a call that lacks only the tags after its last parameter. */
void parser_end_xml_call(AnswerParser *parser);

typedef struct ValueEnd {
    enum {
        VALUE_GOES_ON,
        VALUE_UNDECIDED,
        VALUE_ENDS,
        VALUE_AMBIGUOUS,
    } kind;
    size_t length; /* of what closes it */
} ValueEnd;

/* Whether the value ends at the front of `rest`. */
ValueEnd parser_find_value_end(AnswerParser *parser);
