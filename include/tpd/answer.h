/* What a chat model's answer is made of: reasoning, content and tool calls. Part of `text`.
 *
 * An AnswerParser belongs to one reply. Its state follows from the request and the tokens alone, so replaying
 * them rebuilds it. Any one thread at a time. */
#pragma once

#include "tpd/grammar.h"
#include "tpd/text.h"

/* ---- How a model writes */

typedef enum CallFormat {
    CALLS_UNKNOWN,
    CALLS_QWEN_XML,      /* <tool_call><function=NAME><parameter=KEY>VALUE</parameter>... */
    CALLS_HERMES,        /* <tool_call>{"name": ..., "arguments": ...}</tool_call> */
    CALLS_MISTRAL_NAMED, /* [TOOL_CALLS]NAME[ARGS]{...} */
    CALLS_MISTRAL_LIST,  /* [TOOL_CALLS][{"name": ..., "arguments": ...}] */
    CALLS_LLAMA,         /* {"name": ..., "parameters": ...}, perhaps after <|python_tag|> */
    CALLS_GEMMA,         /* <|tool_call>call:NAME{KEY:VALUE}<tool_call|> */
    CALLS_HARMONY,       /* a message to=functions.NAME; reasoning and content are messages too */
    CALL_FORMAT_COUNT,
} CallFormat;

/* What stands around reasoning, except in Harmony. */
typedef enum ThoughtFormat {
    THOUGHT_TAGS,    /* <think> and </think> */
    THOUGHT_MISTRAL, /* [THINK] and [/THINK] */
    THOUGHT_GEMMA,   /* <|channel>thought and <channel|> */
    THOUGHT_FORMAT_COUNT,
} ThoughtFormat;

typedef struct AnswerStyle {
    CallFormat calls;
    bool reasons;
    ThoughtFormat thought;
} AnswerStyle;

AnswerStyle answer_style_of(const ChatTemplate *chat);
const char *answer_format_name(CallFormat format);

enum {
    MAX_FORMAT_END_TOKENS = 2
};

/* The format's own tokens that end a turn, which generation_config.json may lack. Returns their number. */
int answer_end_tokens(AnswerStyle style, const Tokenizer *tokenizer, int32_t ids[MAX_FORMAT_END_TOKENS]);

/* ---- What a request asks for */

typedef enum ToolChoice {
    TOOLS_AUTO,
    TOOLS_NONE,
    TOOLS_REQUIRED,
    TOOLS_NAMED,
} ToolChoice;

/* Everything is borrowed, and outlives the parser. With all zeroes, the whole answer is content. */
typedef struct AnswerRules {
    AnswerStyle style;
    const json_t *tools; /* [{"type": "function", "function": {"name", "parameters", "strict"}}], or NULL */
    ToolChoice choice;
    const char *function;  /* for TOOLS_NAMED */
    const json_t *allowed; /* NULL, or an object whose keys name the only tools that may be called */
    bool single_call;
    const json_t *schema; /* what the content must match, or NULL */
    const char *pattern;  /* or a regular expression that all of it must match, or NULL */
    bool is_hurried;      /* answer_constraints() gives up soon, with ERROR_UNAVAILABLE */
    /* Version 0.1.0 has streamed a part of this answer. Each token must release just what it did then, or
     * some text would be sent twice. So calls are read only where and when that version read them. */
    bool has_first_rules;
} AnswerRules;

/* The functions below take only rules that have passed. The message starts with the parameter at fault. */
bool answer_rules_check(const AnswerRules *rules, Error *error);

/* The rules force a call, or have a schema, a pattern or a strict tool, so generation needs
 * answer_constraint(). */
bool answer_is_constrained(const AnswerRules *rules);
/* Allows reasoning, if the model and the prompt do, and then only valid calls or content. */
Constraint *answer_constraint(const AnswerRules *rules, const Tokenizer *tokenizer, const TokenList *prompt,
                              TokenIndex *index, Error *error);
/* So many of them, from one compilation. The caller frees those that were made, even after a failure. */
bool answer_constraints(const AnswerRules *rules, const Tokenizer *tokenizer, const TokenList *prompt,
                        TokenIndex *index, Constraint **constraints, size_t count, Error *error);

/* ---- The answer so far. It only grows, and is the same however the text was cut. */

enum {
    CALL_ID_LENGTH = 9 /* letters and digits, which is all that Mistral's templates take */
};

typedef enum CallState {
    CALL_OPEN,
    CALL_COMPLETE, /* the arguments are a JSON object */
    CALL_BROKEN,   /* malformed or cut off: the arguments are not JSON, and its text is in the content */
} CallState;

typedef struct AnswerCall {
    char id[CALL_ID_LENGTH + 1];
    Buffer name;
    Buffer arguments;
    CallState state;
} AnswerCall;

typedef enum DeltaKind {
    DELTA_REASONING,
    DELTA_CONTENT,
    DELTA_CALL_BEGIN, /* its text is the name */
    DELTA_ARGUMENTS,
    DELTA_CALL_END, /* no text; nothing else comes between a call's begin and its end */
} DeltaKind;

/* One step of a stream. Later text never changes it. */
typedef struct AnswerDelta {
    DeltaKind kind;
    uint32_t block; /* counts from 0: each call is one, and so is each stretch of reasoning or content */
    uint32_t call;  /* how many calls came before its block, which is a call's own index */
    uint32_t start;
    uint32_t end;
} AnswerDelta;

typedef struct Answer {
    Buffer reasoning;
    Buffer content;
    AnswerCall *calls;
    size_t call_count;
    size_t complete_count; /* of the calls */
    AnswerDelta *deltas;
    size_t delta_count;
    bool is_over; /* the single call allowed is complete; further text is ignored, so generation may stop */
} Answer;

/* Valid UTF-8, until the parser's next push. */
const char *answer_delta_text(const Answer *answer, const AnswerDelta *delta, size_t *length);

/* ---- Stop strings, which apply to the answer and not to the reasoning before it. They come before the
 * parser.
 * The marker that closes the reasoning, as a stop string, ends the text with the reasoning. */

enum {
    NO_STOP = -1
};

typedef struct AnswerStops AnswerStops;

/* With a style of all zeroes, the whole text is the answer. */
AnswerStops *answer_stops_new(const StopStrings *strings, AnswerStyle style, const Tokenizer *tokenizer,
                              const TokenList *prompt);
void answer_stops_free(AnswerStops *stops);
/* The text so far does not end inside the reasoning. */
bool answer_stops_apply(const AnswerStops *stops);
/* As stop_matcher_push(), but returns the index of the string that matched, or NO_STOP. Text passes unmatched
 * until the first call with `may_stop`. */
int answer_stops_push(AnswerStops *stops, const char *text, size_t length, bool may_stop, Buffer *released);
void answer_stops_flush(AnswerStops *stops, Buffer *released);

/* ---- Parsing
 *
 * Each token goes through the detokenizer and the stop strings, and what they release is pushed. A special
 * token must not be skipped on the way if answer_parser_needs() it. */

typedef struct AnswerParser AnswerParser;

/* The prompt's end tells whether reasoning is already open, or over. Call ids come from `seed`, which should
 * differ between the turns of a conversation. */
AnswerParser *answer_parser_new(const AnswerRules *rules, const Tokenizer *tokenizer, const TokenList *prompt,
                                uint64_t seed);
void answer_parser_free(AnswerParser *parser);
const Answer *answer_parser_result(const AnswerParser *parser);

/* The token is one of the format's markers, such as [TOOL_CALLS]. */
bool answer_parser_needs(const AnswerParser *parser, int32_t token);
/* Takes whole UTF-8 characters, and adds any number of deltas. */
void answer_parser_push(AnswerParser *parser, const char *text, size_t length);
/* Ends the text: releases what was held back, and ends an open call. A text that `is_cut_off`, and not ended
 * by the model, may have been about to go on, so what is unfinished or doubtful at its end is no call. */
void answer_parser_finish(AnswerParser *parser, bool is_cut_off);
