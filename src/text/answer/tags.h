/* Recognises the tags of Qwen's calls in the parser's `rest`, also when they are misspelt. */
#pragma once

#include "text/answer/parser.h"

typedef enum TagKind {
    TAG_NONE,
    TAG_UNDECIDED, /* more text is needed */
    TAG_END,       /* the model has ended its text here */
    TAG_OPEN_CALL,
    TAG_OPEN_FUNCTION,
    TAG_OPEN_PARAMETER,
    TAG_CLOSE_PARAMETER,
    TAG_CLOSE_FUNCTION,
    TAG_CLOSE_CALL,
    TAG_CLOSE_OTHER,
} TagKind;

typedef struct Tag {
    TagKind kind;
    bool is_exact;  /* it is spelt as the template spells it */
    bool is_broken; /* an opening tag without its ">" */
    Span word;      /* a parameter's key, or the name in a closing tag */
    size_t end;     /* the offset after it */
} Tag;

Tag tag_at(const AnswerParser *parser, size_t offset);
Tag tag_after_blanks(const AnswerParser *parser, size_t offset);

static inline bool tag_is_exactly(Tag tag, TagKind kind) {
    return tag.kind == kind && tag.is_exact;
}

/* One that may stand for </function> or </tool_call>. */
static inline bool tag_may_close_call(Tag tag) {
    return tag.kind == TAG_CLOSE_FUNCTION || tag.kind == TAG_CLOSE_CALL || tag.kind == TAG_CLOSE_OTHER;
}

/* Nothing more of the current call can come. */
static inline bool tag_is_beyond_call(Tag tag) {
    return tag.kind == TAG_END || tag.kind == TAG_OPEN_CALL || tag.kind == TAG_OPEN_FUNCTION;
}
