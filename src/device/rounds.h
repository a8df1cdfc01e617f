/* What a device does with a step's rounds, shared by every backend. Each function takes one round and touches
 * nothing of another's, so a GPU gives each a thread. They change the device's own copy of the step.
 *
 * The host plans a round before it knows how many drafts of the one before stood, and assumes that all did.
 * The slot's cursor says where the sequence really is. */
#pragma once

#include "tpd/step.h"

#ifdef __CUDACC__
#define ROUND_FUNCTION static inline __device__
#else
#define ROUND_FUNCTION static inline
#endif

/* One for each slot. */
typedef struct DraftCursor {
    int32_t position; /* of the token that the slot's latest round drew last */
    int32_t proposals[MAX_DRAFTS];
} DraftCursor;

/* Puts a row at a position of its sequence. */
ROUND_FUNCTION void round_place_row(const Step *step, const StepSequence *sequence, int page_groups,
                                    int32_t position, StepToken *token) {
    token->position = position;
    for (int group = 0; group < page_groups; group++)
        token->kv_index[group] =
            step->pages[sequence->first_page[group] + position / PAGE_TOKENS] * PAGE_TOKENS +
            position % PAGE_TOKENS;
}

/* Before the layers: moves the rows back over the drafts that fell, and fills in the proposed ones. */
ROUND_FUNCTION void round_resolve(Step *step, int index, const DraftCursor *cursors, int page_groups) {
    const StepRound *round = &step->rounds[index];
    StepSequence *sequence = &step->sequences[round->sequence];
    StepToken *tokens = &step->tokens[sequence->first_row];
    const DraftCursor *cursor = &cursors[tokens->slot];
    int32_t first = round->may_slip ? cursor->position : tokens->position;
    for (int row = 0; row < sequence->row_count; row++) {
        round_place_row(step, sequence, page_groups, first + row, &tokens[row]);
        step->samples[round->first_sample + row].position = first + row + 1;
        if (row > 0 && tokens[row].id == NO_TOKEN)
            tokens[row].id = cursor->proposals[row - 1];
    }
    sequence->length = first + sequence->row_count;
}

/* After the draws: a draft stands while it equals what was drawn for its position. */
ROUND_FUNCTION void round_accept(Step *step, int index, const Sampled *results, DraftCursor *cursors,
                                 int32_t *last_tokens) {
    StepRound *round = &step->rounds[index];
    const StepToken *tokens = &step->tokens[step->sequences[round->sequence].first_row];
    const Sampled *drawn = &results[round->first_sample];
    int accepted = 0;
    while (accepted < round->draft_count && drawn[accepted].token.id == tokens[accepted + 1].id)
        accepted++;
    round->accepted = accepted;
    cursors[tokens->slot].position = tokens[accepted].position + 1;
    last_tokens[tokens->slot] = drawn[accepted].token.id == NO_TOKEN ? 0 : drawn[accepted].token.id;
}

/* Once accepted: the rows that recurrent layers take into the state, as rows of their records. */
ROUND_FUNCTION StepSequence round_to_commit(const Step *step, int index) {
    const StepRound *round = &step->rounds[index];
    StepSequence sequence = step->sequences[round->sequence];
    sequence.first_row = round->first_record;
    sequence.row_count = round->accepted + 1;
    sequence.state_after = round->state_after;
    return sequence;
}
