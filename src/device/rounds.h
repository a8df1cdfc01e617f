/* What a device does with a step's rounds, shared by every backend. Each function takes one round and touches
 * nothing of another's, so a GPU gives each a thread. They change the device's own copy of the step.
 *
 * The host plans a round before it knows how many drafts of the one before stood, and assumes that all did.
 * The slot's cursor says where the sequence really is. */
#pragma once

#include "device/sampling.h"

#ifdef __CUDACC__
#define ROUND_FUNCTION static inline __device__
#else
#define ROUND_FUNCTION static inline
#endif

/* One for each slot. */
typedef struct DraftCursor {
    int32_t position; /* of the token that the slot's latest round drew last */
    int32_t row;      /* that drew it, in that step */
    int32_t proposals[MAX_DRAFTS];
} DraftCursor;

/* One that exists, even where the logits were not finite. */
ROUND_FUNCTION int32_t token_drawn(const Sampled *sampled) {
    return sampled->token.id == NO_TOKEN ? 0 : sampled->token.id;
}

/* Puts a row at a position of its sequence. */
ROUND_FUNCTION void round_place_row(const Step *step, const StepSequence *sequence, int page_groups,
                                    int32_t position, StepToken *token) {
    token->position = position;
    for (int group = 0; group < page_groups; group++)
        token->kv_index[group] =
            step->pages[sequence->first_page[group] + position / PAGE_TOKENS] * PAGE_TOKENS +
            position % PAGE_TOKENS;
}

ROUND_FUNCTION StepToken *round_rows(Step *step, int index) {
    return &step->tokens[step->sequences[step->rounds[index].sequence].first_row];
}

/* Puts a round's rows at the positions from `first` on. */
ROUND_FUNCTION void round_move(Step *step, int index, int page_groups, int32_t first) {
    StepSequence *sequence = &step->sequences[step->rounds[index].sequence];
    for (int row = 0; row < sequence->row_count; row++)
        round_place_row(step, sequence, page_groups, first + row, &round_rows(step, index)[row]);
    sequence->length = first + sequence->row_count;
}

/* Before a step or a pass runs: moves the rows back over the drafts that fell. Every sample gets the position
 * that it is for, so a drafter draws with the same noise as the model will. */
ROUND_FUNCTION void round_resolve(Step *step, int index, const DraftCursor *cursors, int page_groups) {
    const StepRound *round = &step->rounds[index];
    StepToken *rows = round_rows(step, index);
    StepSample *samples = &step->samples[round->first_sample];
    const DraftCursor *cursor = &cursors[rows->slot];
    int32_t first = round->may_slip ? cursor->position : rows->position;
    int sample_count = 0;
    switch (step->pass) {
    case PASS_MODEL:
        round_move(step, index, page_groups, first);
        for (int row = 1; row <= round->draft_count; row++)
            if (rows[row].id == NO_TOKEN)
                rows[row].id = cursor->proposals[row - 1];
        sample_count = round->draft_count + 1;
        break;
    case PASS_CHAIN: /* its first turn samples a row of the step before */
        samples->row = cursor->row;
        sample_count = 1;
        break;
    case PASS_STILL: /* likewise; its token is not in the cache, so it sees what that row saw */
        round_move(step, index, page_groups, first - 1);
        rows->position = first;
        samples->row = cursor->row;
        sample_count = 1;
        break;
    case PASS_BLOCK:
        round_move(step, index, page_groups, first);
        sample_count = round->proposal_count;
        break;
    }
    for (int i = 0; i < sample_count; i++)
        samples[i].position = first + i + 1;
}

/* After the draws: a draft stands while it equals what was drawn for its position. */
ROUND_FUNCTION void round_accept(Step *step, int index, const Sampled *results, DraftCursor *cursors,
                                 int32_t *last_tokens) {
    StepRound *round = &step->rounds[index];
    const StepToken *tokens = round_rows(step, index);
    const Sampled *drawn = &results[round->first_sample];
    int accepted = 0;
    while (accepted < round->draft_count && drawn[accepted].token.id == tokens[accepted + 1].id)
        accepted++;
    round->accepted = accepted;
    cursors[tokens->slot].position = tokens[accepted].position + 1;
    cursors[tokens->slot].row = step->samples[round->first_sample + accepted].row;
    last_tokens[tokens->slot] = token_drawn(&drawn[accepted]);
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

/* ---- A drafter's passes. `results` are those of the step, and `drawn` those of the pass. */

/* Gives a row the token that follows it. The two touch different rows. */
ROUND_FUNCTION void shift_known_token(Step *step, int row) {
    if (step->tokens[row].next_id != NO_TOKEN)
        step->tokens[row].id = step->tokens[row].next_id;
}

ROUND_FUNCTION void shift_drawn_token(Step *step, int sample, const Sampled *results) {
    if (step->samples[sample].given == NO_TOKEN)
        step->tokens[step->samples[sample].row].id = token_drawn(&results[sample]);
}

ROUND_FUNCTION void round_note_proposal(Step *pass, int index, int32_t id, DraftCursor *cursors,
                                        Sampled *results) {
    StepRound *round = &pass->rounds[index];
    cursors[round_rows(pass, index)->slot].proposals[round->proposed] = id;
    results[round->result].top[round->proposed++].id = id;
}

/* Takes what the pass drew. A chain moves on to the row that reads it, unless it has all its drafts. */
ROUND_FUNCTION void round_propose(Step *pass, int index, const Sampled *drawn, DraftCursor *cursors,
                                  int page_groups, Sampled *results) {
    const StepRound *round = &pass->rounds[index];
    drawn += round->first_sample;
    for (int i = 0; pass->pass == PASS_BLOCK && i < round->proposal_count; i++)
        round_note_proposal(pass, index, token_drawn(&drawn[i]), cursors, results);
    if (round->proposed == round->proposal_count)
        return;

    StepSample *sample = &pass->samples[round->first_sample];
    round_note_proposal(pass, index, token_drawn(drawn), cursors, results);
    if (pass->pass == PASS_CHAIN)
        round_move(pass, index, page_groups, sample->position - 1);
    round_rows(pass, index)->id = token_drawn(drawn);
    sample->row = pass->sequences[round->sequence].first_row;
    sample->position++;
}

/* A selector takes the candidate that scores highest. `logit` includes what its predecessor adds. */
ROUND_FUNCTION float candidate_score(const StepSample *sample, int32_t id, float logit) {
    if (sampling_is_greedy(&sample->sampling))
        return logit;
    return logit / sample->sampling.temperature +
           sampling_noise(sampling_stream(sample->sampling.seed, sample->position), id);
}

/* `scores` has one for each of the alternatives. */
ROUND_FUNCTION int32_t best_candidate(const Sampled *candidates, const float *scores) {
    int best = 0;
    for (int i = 1; i < candidates->top_count; i++)
        if (scores[i] > scores[best])
            best = i;
    return candidates->top_count > 0 ? candidates->top[best].id : 0;
}
