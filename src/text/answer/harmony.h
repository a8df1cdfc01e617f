/* Harmony, the format of gpt-oss. An answer is a run of messages, each a header and a text:
 *
 *   <|channel|>analysis<|message|>REASONING<|end|>
 *   <|start|>assistant<|channel|>final<|message|>CONTENT
 *   <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS
 *
 * The prompt has begun the first header. The recipient may also stand before the channel. A token that ends
 * generation follows the content or a call, so an answer has one call at most. */
#pragma once

#include "text/answer/format.h"

#define HARMONY_START "<|start|>"
#define HARMONY_CHANNEL "<|channel|>"
#define HARMONY_CONSTRAIN "<|constrain|>"
#define HARMONY_MESSAGE "<|message|>"
#define HARMONY_END "<|end|>"
#define HARMONY_CALL "<|call|>"
#define HARMONY_RETURN "<|return|>"

#define HARMONY_TURN HARMONY_START "assistant"
#define HARMONY_ANALYSIS HARMONY_CHANNEL "analysis"
#define HARMONY_RECIPIENT "to="
#define HARMONY_FUNCTIONS "functions."

typedef enum HeaderState {
    HEADER_UNFINISHED,
    HEADER_WHOLE,
    HEADER_NONE, /* the text is no header */
} HeaderState;

/* To be asked after each byte, until it is no longer unfinished. */
HeaderState harmony_header_state(Span text);
bool harmony_is_reasoning(Span header);
/* The function that the message is for; empty if there is none. */
Span harmony_callee(Span header);
