/* Blocks, from an answer's deltas. */
#include "api/dialects/block.h"

Block block_piece(const Answer *answer, size_t delta) {
    const AnswerDelta *step = &answer->deltas[delta];
    Block block = {.index = step->block, .text = ""};
    if (step->kind == DELTA_REASONING || step->kind == DELTA_CONTENT) {
        block.kind = step->kind == DELTA_REASONING ? BLOCK_REASONING : BLOCK_CONTENT;
    } else {
        block.kind = BLOCK_CALL;
        block.call = &answer->calls[step->call];
    }
    if (step->kind != DELTA_CALL_BEGIN && step->kind != DELTA_CALL_END)
        block.text = answer_delta_text(answer, step, &block.length);
    return block;
}

size_t block_first_delta(const Answer *answer, size_t delta) {
    while (!block_begins_at(answer, delta))
        delta--;
    return delta;
}

Block block_whole(const Answer *answer, size_t delta) {
    size_t first = block_first_delta(answer, delta);
    Block block = block_piece(answer, first);
    if (block.kind == BLOCK_CALL) {
        block.text = buffer_string(&block.call->arguments);
        block.length = block.call->arguments.length;
    } else {
        block.length = answer->deltas[delta].end - answer->deltas[first].start;
    }
    return block;
}

bool block_begins_at(const Answer *answer, size_t delta) {
    return delta == 0 || answer->deltas[delta - 1].block != answer->deltas[delta].block;
}

bool block_ends_at(const Answer *answer, size_t delta) {
    return delta + 1 == answer->delta_count || block_begins_at(answer, delta + 1);
}

bool block_text_is_open(const Answer *answer, size_t delta_count) {
    return delta_count > 0 && block_piece(answer, delta_count - 1).kind != BLOCK_CALL;
}
