/* The formats of tool calls and reasoning, and what a request's rules mean for them. */
#pragma once

#include "text/grammar/rules.h"
#include "tpd/answer.h"

#define XML_FUNCTION_OPEN "<function="
#define XML_FUNCTION_CLOSE "</function>"
#define XML_PARAMETER_OPEN "<parameter="
#define XML_PARAMETER_CLOSE "</parameter>"

#define MISTRAL_CALL_ID "[CALL_ID]"
#define MISTRAL_ARGUMENTS "[ARGS]"

#define GEMMA_CALL "call:"

enum {
    MAX_NAME_BYTES = 256 /* of a function or an XML parameter */
};

/* What stands between a format's opener and closer. */
typedef enum CallBody {
    BODY_OBJECT, /* JSON objects with a name and arguments */
    BODY_NAMED,  /* a bare name, a marker, and the arguments in JSON */
    BODY_XML,
    BODY_GEMMA,
    BODY_HARMONY, /* has no opener: see harmony.h */
} CallBody;

typedef struct Format {
    const char *name;
    const char *signs[2];    /* a template of this format has both in its source */
    const char *countersign; /* and lacks this, if there is one */

    CallBody body;
    const char *opener;
    const char *closer; /* or NULL */
    bool is_bare;       /* at the start of the content, a call needs no opener */
    /* For a format whose models quote, misplace and forget its markers: how a call without the opener begins.
     */
    const char *unopened;

    /* What the model was trained to write around its calls, which is what a forced call follows. */
    const char *before_first; /* not for a bare format */
    const char *between;      /* NULL where an answer has one call at most */
    const char *after_last;
    const char *arguments_key; /* BODY_OBJECT */

    const char *end_tokens[MAX_FORMAT_END_TOKENS]; /* or NULL */

    bool needs_short_ids;
    bool needs_one_call_a_message;
    bool needs_content_apart; /* its template would put a message's content after the results of its calls */
} Format;

const Format *answer_format(CallFormat format);

typedef struct Thought {
    const char *open;
    const char *open_token; /* with which that begins */
    const char *close;      /* its first byte occurs in it only once */
    const char *after_close;
    bool may_reopen; /* anywhere in the content, even where the prompt has closed it */
} Thought;

const Thought *answer_thought(AnswerStyle style);

/* In Harmony, these are the inside of the content, of a header, and of the reasoning. */
typedef enum Reasoning {
    REASONING_NONE, /* the model has none, or the prompt has closed it */
    REASONING_OPTIONAL,
    REASONING_OPEN,
} Reasoning;

Reasoning answer_reasoning_after(AnswerStyle style, const Tokenizer *tokenizer, const TokenList *prompt);

bool answer_allows_calls(const AnswerRules *rules);
bool answer_forces_call(const AnswerRules *rules);
bool answer_constrains_content(const AnswerRules *rules);
/* Apart from the reasoning, a grammar allows nothing but valid calls and content. */
bool answer_is_wholly_constrained(const AnswerRules *rules);

typedef struct Markers {
    const char *texts[8]; /* ends in NULL */
} Markers;

/* Those that the parser looks for under these rules. */
Markers answer_markers(const AnswerRules *rules);

/* A function's name has nothing that any format would have to escape. */
bool answer_is_name_byte(char byte);
bool answer_is_name(Span name);
void answer_write_call_id(Span source, uint64_t seed, char id[CALL_ID_LENGTH + 1]);

static inline bool is_blank(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

static inline bool span_is(Span text, const char *word) {
    return text.length == strlen(word) && memcmp(text.data, word, text.length) == 0;
}

static inline bool span_ends_with(Span text, const char *word) {
    size_t length = strlen(word);
    return text.length >= length && span_is(span_slice(text, text.length - length, text.length), word);
}

static inline Span span_without_blanks(Span text) {
    while (text.length > 0 && is_blank(text.data[0]))
        text = span_slice(text, 1, text.length);
    while (text.length > 0 && is_blank(text.data[text.length - 1]))
        text.length--;
    return text;
}
