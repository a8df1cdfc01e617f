/* Strict tools among free text.
 *
 * A call's header is the text that names the function and announces its arguments. Wherever the model writes
 * that of a strict tool, the grammar goes on with valid arguments; and the parser takes a call of such a tool
 * only after that header. So the two need not agree on where calls may stand. */
#pragma once

#include "text/answer/format.h"

typedef struct StrictTool {
    const char *name;
    Rule arguments;
} StrictTool;

/* The function asks for it, and the rules do not hold every call to its schema anyway. */
bool strict_applies(const AnswerRules *rules, const json_t *function);
/* Any text in which each header of these tools is followed by its arguments. */
Rule strict_text(Grammar *grammar, const AnswerRules *rules, const StrictTool *tools, size_t count);
/* For a call whose arguments are JSON: whether its `text` so far ends with the header. */
bool strict_has_header(const Format *format, Span text, Span name);
