/* `tpd serve`, which also prints what its drafter proposes after each length of a text, and on the CPU some
 * of the logits. The linker sends two calls here. */
#include <stdio.h>

#include "device/cpu/internal.h"
#include "sched/sequence.h"

enum {
    LOGIT_STRIDE = 40
};

/* NOLINTBEGIN: the linker chooses the names */
__typeof__(drafts_learn) __real_drafts_learn, __wrap_drafts_learn;
__typeof__(cpu_propose) __real_cpu_propose, __wrap_cpu_propose;

void __wrap_drafts_learn(Drafts *drafts, const DraftPolicy *policy, const Round *round, int accepted,
                         const Sampled *proposals, int undelivered) {
    __real_drafts_learn(drafts, policy, round, accepted, proposals, undelivered);
    const Sequence *sequence = (Sequence *)((char *)drafts - offsetof(Sequence, drafts));
    AUTO_BUFFER line = {0};
    buffer_printf(&line, "drafts %zu:", sequence->tokens.count);
    for (int i = 0; i < round->proposal_count; i++)
        buffer_printf(&line, " %d", drafts->proposals[i]);
    fprintf(stderr, "%s\n", line.data);
}

void __wrap_cpu_propose(Device *device, Tensor logits, int vocabulary, const Selector *selector) {
    const Cpu *cpu = cpu_of(device);
    int length = cpu->rounds.cursors[cpu->step->tokens[0].slot].position + 1;
    int first_id = comm_rank(cpu->options.comm) * logits.columns;
    for (int row = 0; row < logits.rows; row++)
        for (int id = (int)round_up(first_id, LOGIT_STRIDE); id < MIN(first_id + logits.columns, vocabulary);
             id += LOGIT_STRIDE)
            fprintf(stderr, "logit %d %d %d %.9g\n", length, cpu->step->samples[row].position - length, id,
                    row_of(logits, row)[id - first_id]);
    __real_cpu_propose(device, logits, vocabulary, selector);
}
/* NOLINTEND */
