/* Which sequences speculate in the next step. Drafts take only what is spare: they displace no stream, cause
 * no preemption, and leave half of the other rows to prompts. */
#include "scheduler.h"

enum {
    /* The state of recurrent layers is known only where a step ends. So a round stops short of every so many
     * positions, where the answer then leaves its snapshot. */
    SNAPSHOT_INTERVAL = 16 * PAGE_TOKENS
};

/* What the step still has for rounds. */
typedef struct Spare {
    int rounds;
    int rows;       /* for drafts, each with its sample */
    int round_rows; /* of STEP_MAX_ROUND_ROWS */
    int pass_rows;  /* of the drafter's own pass */
} Spare;

static bool is_generating(const Sequence *sequence) {
    return sequence->state == SEQUENCE_RUNNING && !sequence->awaits_mask &&
           sequence->computed >= sequence->job.token_count &&
           sequence->computed + 1 == sequence_goal(sequence);
}

/* Where the rows of its next round must end at the latest. The row after them is planned before anyone knows
 * how many drafts stood, so there must be room for it. */
static int latest_end(const Scheduler *scheduler, const Sequence *sequence) {
    int barrier = sequence->job.max_length - 1;
    if (scheduler->cache.states && scheduler->cache.enabled)
        barrier = MIN(barrier, (int)round_up(sequence->computed + 1, SNAPSHOT_INTERVAL));
    return barrier - 1;
}

static Allowance allowance_for(const Scheduler *scheduler, const Sequence *sequence, Spare spare,
                               int streams) {
    const DraftPolicy *policy = &scheduler->limits.drafts;
    int end = sequence->computed + sequence_slack(sequence) + 1;
    int most = MIN(policy->max_tokens, STEP_MAX_ROUND_ROWS / MIN(streams, STEP_MAX_ROUNDS) - 1);
    /* A window has pages for one step's rows. */
    int room = MIN(sequence->job.max_length - 1, sequence->computed + scheduler->limits.tokens) - end;

    int drafts = MIN(MIN(most, spare.rows), MIN(spare.round_rows - 1, room));
    drafts = MAX(MIN(drafts, latest_end(scheduler, sequence) - end), 0);
    /* The masks of drafts are made together with the draw's own, when the draw before it is delivered. */
    if (logit_processor_is_constrained(sequence->processor) && sequence->undelivered == 0)
        drafts = 0;
    room -= MIN(drafts, sequence->drafts.proposed);
    room = MIN(room, spare.pass_rows);
    int proposals = room >= policy->block ? MAX(MIN(most, room), 0) : 0;
    return (Allowance){drafts, proposals, streams, .may_retry = scheduler->planned % RETRY_INTERVAL == 0};
}

static void plan_round(Scheduler *scheduler, Sequence *sequence, Spare *spare, int streams) {
    Round *round = &sequence->drafts.next;
    *round = drafts_choose(&sequence->drafts, &scheduler->limits.drafts, &sequence->tokens,
                           sequence->undelivered, allowance_for(scheduler, sequence, *spare, streams));
    Demand demand = cache_demand(&scheduler->cache, sequence);
    if (!pool_fits(scheduler->cache.pool, &demand))
        *round = (Round){0};
    if (round->count + round->proposal_count == 0)
        return;
    cache_supply(&scheduler->cache, sequence, demand);
    spare->rounds -= sequence_slack(sequence) == 0;
    spare->rows -= round->count;
    spare->pass_rows -= round->reach;
    spare->round_rows -= round->count > 0 ? round->count + 1 : 0;
}

void plan_rounds(Scheduler *scheduler) {
    const SchedulerLimits *limits = &scheduler->limits;
    if (limits->drafts.max_tokens == 0)
        return;
    Spare spare = {STEP_MAX_ROUNDS, limits->samples - running_count(scheduler), STEP_MAX_ROUND_ROWS,
                   limits->samples};
    int streams = 0;
    Sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->queue, link) {
        streams += is_generating(sequence);
        spare.rounds -= sequence_slack(sequence) > 0; /* its rows may slip, with drafts or without */
    }
    if (streams == 0)
        return;
    if (streams < scheduler->queue_length)
        spare.rows = MIN(spare.rows - 1, (limits->tokens - running_count(scheduler)) / 2);

    TAILQ_FOREACH (sequence, &scheduler->queue, link)
        if (is_generating(sequence) && !sequence->shuns_cache &&
            (spare.rounds > 0 || sequence_slack(sequence) > 0))
            plan_round(scheduler, sequence, &spare, streams);
}
