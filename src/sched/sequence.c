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
    return copy;
}

void job_free(Job *copy) {
    free((void *)copy->tokens);
    free((void *)copy->biases);
    free((void *)copy->end_tokens);
    if (copy->constraint)
        copy->constraint->free(copy->constraint);
}

Sequence *sequence_new(Job copy) {
    Sequence *sequence = allocate(1, sizeof *sequence);
    sequence->job = copy;
    sequence->processor = logit_processor_new(&sequence->job);
    sequence->tokens = (TokenList){(int32_t *)copy.tokens, copy.token_count, copy.token_count};
    sequence->job.tokens = NULL;
    sequence->trail.state = NO_STATE;
    sequence->next_score = copy.score_from;
    sequence->scores_left = copy.token_count - copy.score_from;
    return sequence;
}

void sequence_free(Sequence *sequence) {
    logit_processor_free(sequence->processor);
    job_free(&sequence->job);
    token_list_free(&sequence->tokens);
    token_list_free(&sequence->pages);
    free(sequence);
}

static int drawn_length(const Sequence *sequence) {
    return (int)sequence->tokens.count + sequence->undelivered;
}

int sequence_goal(const Sequence *sequence) {
    return MIN(drawn_length(sequence), sequence->job.max_length - 1);
}

/* Asks for the logits of the row just added, if the token at `position` is to be scored or drawn. */
static void plan_sample(Sequence *sequence, Step *step, int position) {
    bool scores = position == sequence->next_score && position < sequence->job.token_count;
    bool draws = position == drawn_length(sequence);
    if (!scores && !draws)
        return;
    step->samples[step->sample_count++] = (StepSample){
        .sampling = sequence->job.sampling,
        .row = step->token_count - 1,
        .slot = sequence->slot,
        .position = position,
        .given = scores ? sequence->tokens.ids[position] : NO_TOKEN,
        .top_count = sequence->job.top_count,
        .edited = draws && sequence->processor,
    };
    step->edited_count += draws && sequence->processor;
    sequence->next_score += scores;
    sequence->undelivered += draws;
    sequence->samples_in_flight++;
}

void sequence_plan(Sequence *sequence, Chunk chunk, Step *step, const SchedulerLimits *limits) {
    int first_row = step->token_count;
    while (sequence->computed < chunk.end && step->token_count < limits->tokens &&
           step->sample_count < limits->samples) {
        int position = sequence->computed++;
        step->tokens[step->token_count++] = (StepToken){
            .id = (size_t)position < sequence->tokens.count ? sequence->tokens.ids[position] : NO_TOKEN,
            .slot = sequence->slot,
            .position = position,
            .kv_index = {sequence->pages.ids[position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS},
        };
        plan_sample(sequence, step, position + 1);
    }

    step->sequences[step->sequence_count++] = (StepSequence){
        .first_row = first_row,
        .row_count = step->token_count - first_row,
        .length = sequence->computed,
        .first_page = {step->page_count},
        .state_before = chunk.state_before,
        .state_after = chunk.state_after,
    };
    int page_count = (int)divide_up(sequence->computed, PAGE_TOKENS);
    memcpy(step->pages + step->page_count, sequence->pages.ids, page_count * sizeof *step->pages);
    step->page_count += page_count;
}

void sequence_void_samples(Sequence *sequence) {
    sequence->void_samples = sequence->samples_in_flight;
    sequence->undelivered = 0;
    sequence->next_score = sequence->job.token_count - sequence->scores_left;
}

static bool is_end_token(const Job *job, int32_t id) {
    for (int i = 0; i < job->end_token_count; i++)
        if (job->end_tokens[i] == id)
            return true;
    return false;
}

Event sequence_advance(Sequence *sequence, const Sampled *sampled) {
    Event event = {.id = sequence->job.id, .cached_tokens = sequence->cached_tokens, .sampled = *sampled};
    if (sequence->scores_left > 0) {
        event.kind = EVENT_SCORE;
        sequence->scores_left--;
    } else {
        event.kind = EVENT_TOKEN;
        token_list_append(&sequence->tokens, sampled->token.id);
        sequence->undelivered--;
        sequence->job.alone = false;
    }

    if (sampled->token.id == NO_TOKEN)
        event.finish = FINISH_NOT_FINITE;
    else if (event.kind == EVENT_TOKEN && is_end_token(&sequence->job, sampled->token.id))
        event.finish = FINISH_END_TOKEN;
    else if (sequence->scores_left == 0 && (int)sequence->tokens.count == sequence->job.max_length)
        event.finish = FINISH_LENGTH;
    else if (event.kind == EVENT_TOKEN && sequence->processor)
        logit_processor_note_generated(sequence->processor, sampled->token.id);
    return event;
}
