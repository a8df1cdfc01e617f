/* Speculation: the rules of device/rounds.h, and the operations that only drafters need. */
#include <string.h>

#include "device/cpu/internal.h"

/* The step as the device may change it. */
static Step *own_step(Cpu *cpu) {
    if (cpu->step != cpu->rounds.step)
        cpu->step = memcpy(cpu->rounds.step, cpu->step, step_size(cpu->step->page_count));
    return cpu->rounds.step;
}

static Sampled *step_results(Cpu *cpu) {
    return cpu->results[cpu->steps_ended % STEPS_IN_FLIGHT].samples;
}

void cpu_begin_pass(Device *device, const Step *step) {
    Cpu *cpu = cpu_of(device);
    cpu->step = step;
    for (int i = 0; i < step->round_count; i++)
        round_resolve(own_step(cpu), i, cpu->rounds.cursors, cpu->options.limits.page_groups);
}

void cpu_accept_drafts(Device *device) {
    Cpu *cpu = cpu_of(device);
    for (int i = 0; cpu_is_working(cpu) && i < cpu->step->round_count; i++)
        round_accept(own_step(cpu), i, step_results(cpu), cpu->rounds.cursors, cpu->last_tokens);
}

void cpu_shift_tokens(Device *device) {
    Cpu *cpu = cpu_of(device);
    Step *step = own_step(cpu);
    for (int row = 0; row < step->token_count; row++)
        shift_known_token(step, row);
    for (int sample = 0; sample < step->sample_count; sample++)
        shift_drawn_token(step, sample, step_results(cpu));
}

/* ---- Rows */

void cpu_join(Device *device, Tensor out, Tensor in, int first_column, Norm norm) {
    Cpu *cpu = cpu_of(device);
    int begin = MAX(first_column, 0), end = MIN(first_column + in.columns, out.columns);
    for (int row = 0; cpu_is_working(cpu) && begin < end && row < in.rows; row++) {
        const float *values = row_of(in, row);
        if (norm.weight) {
            cpu_normalize(cpu_scratch(cpu, 0), values, in.columns, norm);
            values = cpu_scratch(cpu, 0);
        }
        memcpy(row_of(out, row) + begin, values + (begin - first_column), (end - begin) * sizeof(float));
    }
}

/* The last row goes first, since each reads those before it. */
void cpu_convolve_blocks(Device *device, Tensor values, const BlockConvolution *convolution) {
    Cpu *cpu = cpu_of(device);
    int groups = values.columns / convolution->group;
    for (int row = cpu->step->token_count - 1; cpu_is_working(cpu) && row >= 0; row--) {
        const float *varying = row_of(convolution->varying, row) + convolution->first_varying;
        int taps = MIN(convolution->taps, row % convolution->block + 1);
        for (int column = 0; column < values.columns; column++) {
            float sum = 0;
            for (int tap = 0; tap < taps; tap++)
                sum += (convolution->fixed[tap * values.columns + column] +
                        varying[tap * groups + column / convolution->group]) *
                       row_of(values, row - tap)[column];
            row_of(values, row)[column] = sum;
        }
    }
}

/* ---- Proposals */

static int32_t select_candidate(const Cpu *cpu, const Selector *selector, int sample, int32_t predecessor) {
    const Sampled *candidates = &cpu->rounds.drawn[sample];
    const float *before = selector->predecessors + (size_t)predecessor * selector->rank;
    float scores[MAX_TOP_LOGPROBS] = {0};
    for (int next = 0; next < candidates->top_count; next++) {
        ScoredToken token = candidates->top[next];
        const float *after = selector->successors + (size_t)token.id * selector->rank;
        float affinity = 0;
        for (int i = 0; i < selector->rank; i++)
            affinity += before[i] * row_of(selector->contexts, sample)[i] * after[i];
        scores[next] = candidate_score(&cpu->step->samples[sample], token.id, token.logprob + affinity);
    }
    return best_candidate(candidates, scores);
}

static void select_path(Cpu *cpu, const Selector *selector, int index) {
    Step *pass = own_step(cpu);
    const StepRound *round = &pass->rounds[index];
    int32_t id = cpu->last_tokens[round_rows(pass, index)->slot];
    for (int sample = round->first_sample; sample < round->first_sample + round->proposal_count; sample++)
        id = cpu->rounds.drawn[sample].token.id = select_candidate(cpu, selector, sample, id);
}

void cpu_propose(Device *device, Tensor logits, int vocabulary, const Selector *selector) {
    Cpu *cpu = cpu_of(device);
    cpu_sample_into(cpu, logits, vocabulary, cpu->rounds.drawn);
    for (int i = 0; cpu_is_working(cpu) && i < cpu->step->round_count; i++) {
        if (selector->rank > 0)
            select_path(cpu, selector, i);
        round_propose(own_step(cpu), i, cpu->rounds.drawn, cpu->rounds.cursors,
                      cpu->options.limits.page_groups, step_results(cpu));
    }
}
