/* One choice of an answer as a list of events, whichever wire format will carry it. It follows from the
 * request and the engine's events alone, so pushing the same events again rebuilds it. Any one thread at a
 * time. */
#pragma once

#include "api/custom_input.h"
#include "api/request.h"

typedef enum ReplyEventKind {
    REPLY_TEXT,  /* text alone: an echoed prompt */
    REPLY_FIRST, /* a prompt's first token, which has no log-probability */
    REPLY_TOKEN, /* a later token of the prompt, or a generated one */
} ReplyEventKind;

typedef struct ReplyEvent {
    ReplyEventKind kind;
    ScoredToken token;
    uint32_t silent_bytes; /* of the token's own, which the text leaves out from the front */
    uint32_t offset;       /* where the token starts in the text, in characters */
    uint32_t text_end;     /* the event releases Reply.text from the previous event's end to here */
    uint32_t top_end;      /* likewise for its alternatives in Reply.top */
    uint32_t delta_end;    /* likewise for its deltas in Reply.answer */
    uint32_t generated;    /* tokens up to and including this event */
    uint32_t reasoning;    /* of those, the ones up to the last that added reasoning */
} ReplyEvent;

typedef enum ReplyEnd {
    END_NONE,
    END_TOKEN,
    END_STOP_STRING,
    END_LENGTH,
    END_CALLS, /* it has complete tool calls, and was not cut off by the length */
} ReplyEnd;

typedef struct Reply {
    const Request *request;
    const ServedModel *model;
    uint64_t id; /* the request's */
    int64_t created;
    size_t choice; /* its index: those of the first prompt come first */
    const TokenList *prompt;

    ReplyEvent *events;
    size_t event_count;
    size_t event_capacity;
    Buffer text;          /* as the model wrote it */
    const Answer *answer; /* a chat's text as reasoning, content and calls */
    ScoredToken *top;
    size_t top_count;
    size_t top_capacity;
    CustomInputs inputs; /* only if the request has tool_origins */
    /* For `prompt_logprobs`: [prompt's tokens][1 + prompt_top_count], each token before its alternatives. */
    ScoredToken *prompt_scores;
    TokenList generated;
    size_t reasoning_tokens;
    size_t scored;        /* tokens of the prompt that have been scored, if it is */
    size_t cached_tokens; /* of the prompt; known from the engine's first event */
    ReplyEnd end;         /* comes with the last event */
    size_t keep_alives;   /* that its stream had before the first event */
    int stop;             /* for END_STOP_STRING: which of the request's */

    Detokenizer detokenizer;
    AnswerStops *stops;
    AnswerParser *parser;
    bool has_heard_engine;
    uint32_t characters; /* decoded so far, released or not */
} Reply;

/* The request and the model outlive the reply. It may be complete at once. */
void reply_init(Reply *reply, const Request *request, const ServedModel *model, uint64_t id, int64_t created,
                size_t choice);
void reply_free(Reply *reply);
/* Adds one event, or none for a token of a prompt that is not echoed. Not for FINISH_NOT_FINITE, nor once the
 * reply has ended. */
void reply_push(Reply *reply, const Event *event);
/* Only a reply's first event counts: after a restart, the engine's count is of a longer job. */
size_t reply_cached_tokens(const Event *first, size_t prompt_length);

/* The events from `first` up to `end`: one for a chunk of a stream, all for a whole answer. */
typedef struct ReplySpan {
    size_t first;
    size_t end;
} ReplySpan;

const char *reply_text(const Reply *reply, ReplySpan span, size_t *length);
/* A chat's. */
const AnswerDelta *reply_deltas(const Reply *reply, ReplySpan span, size_t *count);
const ScoredToken *reply_alternatives(const Reply *reply, size_t index, size_t *count);
