/* One sequence's way through its positions: which rows and samples it adds to a step, and what their results
 * mean. The row at position p gives the logits for the token at p + 1. */
#include "sequence.h"

#include <stdlib.h>
#include <string.h>

Job job_copy(const Job *job) {
    Job copy = *job;
    copy.tokens = duplicate(job->tokens, job->token_count, sizeof *job->tokens);
    copy.biases = duplicate(job->biases, job->bias_count, sizeof *job->biases);
    copy.end_tokens = duplicate(job->end_tokens, job->end_token_count, sizeof *job->end_tokens);
    copy.images = image_spans_copy(&job->images);
    return copy;
}

void job_free(Job *copy) {
    free((void *)copy->tokens);
    free((void *)copy->biases);
    free((void *)copy->end_tokens);
    image_spans_free(&copy->images);
    if (copy->constraint)
        copy->constraint->free(copy->constraint);
}

Sequence *sequence_new(Job copy, MaskMaker *masks) {
    Sequence *sequence = allocate(1, sizeof *sequence);
    sequence->job = copy;
    sequence->processor = logit_processor_new(&sequence->job, masks);
    sequence->tokens = (TokenList){(int32_t *)copy.tokens, copy.token_count, copy.token_count};
    sequence->job.tokens = NULL;
    sequence->cursor = NO_STATE_CURSOR;
    sequence->next_score = copy.score_from;
    sequence->scores_left = copy.token_count - copy.score_from;
    return sequence;
}

void sequence_free(Sequence *sequence) {
    logit_processor_free(sequence->processor);
    job_free(&sequence->job);
    token_list_free(&sequence->tokens);
    for (int group = 0; group < MAX_PAGE_GROUPS; group++)
        token_list_free(&sequence->tables[group].pages);
    drafts_release(&sequence->drafts);
    free(sequence->prefixes.keys);
    free(sequence);
}

static int drawn_length(const Sequence *sequence) {
    return (int)sequence->tokens.count + sequence->undelivered;
}

int sequence_goal(const Sequence *sequence) {
    return MIN(drawn_length(sequence), sequence->job.max_length - 1);
}

int sequence_slack(const Sequence *sequence) {
    int slack = 0;
    for (int i = 0; i < sequence->undelivered; i++)
        slack += sequence->drafts.in_flight[i].count;
    return slack;
}

int sequence_overhang(const Sequence *sequence) {
    return sequence_slack(sequence) + sequence->drafts.next.count + sequence->drafts.next.reach;
}

static void add_row(const Sequence *sequence, int position, int32_t id, int page_groups, Step *step) {
    StepToken *token = &step->tokens[step->token_count++];
    *token = (StepToken){
        .id = id,
        .slot = sequence->slot,
        .position = position,
        .image = image_spans_row(&sequence->job.images, position),
        .next_id =
            (size_t)position + 1 < sequence->tokens.count ? sequence->tokens.ids[position + 1] : NO_TOKEN,
    };
    for (int group = 0; group < page_groups; group++)
        token->kv_index[group] =
            sequence->tables[group].pages.ids[position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
}

/* Asks for the logits of the row just added. */
static void add_sample(const Sequence *sequence, int32_t given, bool is_edited, Step *step) {
    step->samples[step->sample_count++] = (StepSample){
        .sampling = sequence->job.sampling,
        .row = step->token_count - 1,
        .slot = sequence->slot,
        .position = step->tokens[step->token_count - 1].position + 1,
        .given = given,
        .top_count = sequence->job.top_count,
        .edited = is_edited,
    };
    step->edited_count += is_edited;
}

/* Samples the row just added, if the token at `position` is to be scored or drawn. */
static void plan_sample(Sequence *sequence, Step *step, int position, bool is_edited) {
    if (position == sequence->next_score && position < sequence->job.token_count) {
        add_sample(sequence, sequence->tokens.ids[position], false, step);
        sequence->next_score++;
    } else if (position == drawn_length(sequence)) {
        add_sample(sequence, NO_TOKEN, is_edited, step);
        sequence->drafts.in_flight[sequence->undelivered++] = sequence->drafts.next;
        sequence->drafts.proposed = sequence->drafts.next.proposal_count;
    } else {
        return;
    }
    sequence->samples_in_flight++;
}

/* Follows the row of a draw with its drafts. */
static void plan_round(Sequence *sequence, Chunk *chunk, bool may_slip, int page_groups, Step *step) {
    const Round *round = &sequence->drafts.next;
    sequence->drafts.in_flight[sequence->undelivered - 1].index = step->round_count;
    step->rounds[step->round_count++] = (StepRound){
        .sequence = step->sequence_count,
        .first_sample = step->sample_count - 1,
        .draft_count = round->count,
        .may_slip = may_slip,
        .proposal_count = round->proposal_count,
        .state_after = chunk->state_after,
        .first_record = step->record_count,
        .reach = round->reach,
    };
    for (int i = 0; i < round->count; i++) {
        add_row(sequence, step->tokens[step->token_count - 1].position + 1, round->ids[i], page_groups, step);
        add_sample(sequence, NO_TOKEN, chunk->is_edited, step);
    }
    if (round->count > 0) {
        step->record_count += round->count + 1;
        chunk->state_after = NO_STATE;
    }
}

/* Lists the pages that the rows just added read, and those up to `end`. */
static void plan_pages(const Sequence *sequence, int group, int end, Step *step) {
    const PageTable *table = &sequence->tables[group];
    int count = (int)divide_up(end, PAGE_TOKENS) - table->first;
    step->sequences[step->sequence_count].first_page[group] = step->page_count - table->first;
    memcpy(step->pages + step->page_count, table->pages.ids + table->first, count * sizeof *step->pages);
    step->page_count += count;
}

void sequence_plan(Sequence *sequence, Chunk chunk, int page_groups, Step *step) {
    int first_row = step->token_count, slack = sequence_slack(sequence);
    int overhang = sequence_overhang(sequence);
    while (sequence->computed < chunk.end && step->sample_count < chunk.sample_limit) {
        int position = sequence->computed++;
        int32_t id = (size_t)position < sequence->tokens.count ? sequence->tokens.ids[position] : NO_TOKEN;
        add_row(sequence, position + slack, id, page_groups, step);
        plan_sample(sequence, step, position + 1, chunk.is_edited);
    }
    if (overhang > 0)
        plan_round(sequence, &chunk, slack > 0, page_groups, step);

    step->sequences[step->sequence_count] = (StepSequence){
        .first_row = first_row,
        .row_count = step->token_count - first_row,
        .length = step->tokens[step->token_count - 1].position + 1,
        .state_before = chunk.state_before,
        .state_after = chunk.state_after,
    };
    for (int group = 0; group < page_groups; group++)
        plan_pages(sequence, group, sequence->computed + overhang, step);
    step->sequence_count++;
}

Round sequence_deliver(Sequence *sequence) {
    Round *in_flight = sequence->drafts.in_flight, oldest = in_flight[0];
    memmove(in_flight, in_flight + 1, --sequence->undelivered * sizeof *in_flight);
    return oldest;
}

static bool is_end_token(const Job *job, int32_t id) {
    for (int i = 0; i < job->end_token_count; i++)
        if (job->end_tokens[i] == id)
            return true;
    return false;
}

Event sequence_advance(Sequence *sequence, const Sampled *sampled) {
    Event event = {.id = sequence->job.id,
                   .cached_tokens = sequence->cached_tokens,
                   .admitted = sequence->admitted,
                   .drafted = sequence->drafts.drafted,
                   .accepted = sequence->drafts.accepted,
                   .sampled = *sampled};
    if (sequence->scores_left > 0) {
        event.kind = EVENT_SCORE;
        sequence->scores_left--;
    } else {
        event.kind = EVENT_TOKEN;
        token_list_append(&sequence->tokens, sampled->token.id);
        sequence->job.alone &= (int)sequence->tokens.count < sequence->job.token_count + SUSPECT_TOKENS;
    }

    if (sampled->token.id == NO_TOKEN)
        event.finish = FINISH_NOT_FINITE;
    else if (event.kind == EVENT_TOKEN && is_end_token(&sequence->job, sampled->token.id))
        event.finish = FINISH_END_TOKEN;
    else if (sequence->scores_left == 0 && (int)sequence->tokens.count == sequence->job.max_length)
        event.finish = FINISH_LENGTH;
    else if (event.kind == EVENT_TOKEN)
        logit_processor_note_generated(sequence->processor, sampled->token.id);
    return event;
}
