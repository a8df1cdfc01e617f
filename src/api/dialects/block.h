/* An answer as a row of blocks, each a stretch of reasoning, a stretch of content or one call. These are
 * Anthropic's content blocks, and the output items of a Response. Any thread. */
#pragma once

#include "tpd/answer.h"

typedef enum BlockKind {
    BLOCK_REASONING,
    BLOCK_CONTENT,
    BLOCK_CALL,
} BlockKind;

/* A block, or a piece of one. */
typedef struct Block {
    BlockKind kind;
    uint32_t index;
    const AnswerCall *call; /* for BLOCK_CALL */
    const char *text;       /* a call's is its arguments */
    size_t length;
} Block;

/* What this delta adds to its block. */
Block block_piece(const Answer *answer, size_t delta);
/* The whole block that this delta is the last of. */
Block block_whole(const Answer *answer, size_t delta);
size_t block_first_delta(const Answer *answer, size_t delta);
bool block_begins_at(const Answer *answer, size_t delta);
/* Only for a complete answer. */
bool block_ends_at(const Answer *answer, size_t delta);
/* Reasoning or content is open after this many deltas. Unlike a call, it ends only with what follows it. */
bool block_text_is_open(const Answer *answer, size_t delta_count);
