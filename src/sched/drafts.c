/* A round has the number of drafts that gives the most tokens for its time, if every stream did the same.
 * So the number falls with acceptance, and with load. Without trials the odds drift back to their priors,
 * and drafts are tried again. */
#include "drafts.h"

#include <string.h>

static const float MATCH_PRIORS[ODDS_CLASSES] = {0.3f, 0.5f, 0.7f, 0.88f, 0.96f};
static const float PROPOSAL_PRIOR =
    0.7f; /* of a round's first; each later one's is the chance of the one before */
static const float DOUBTFUL = 0.4f;
static const float PRIOR_TRIALS = 2;
static const float FADING = 0.995f; /* with each round */

static float chance_of(Odds odds, float prior) {
    return (odds.hits + prior * PRIOR_TRIALS) / (odds.trials + PRIOR_TRIALS);
}

static void note(Odds *odds, bool is_hit) {
    odds->hits += (float)is_hit;
    odds->trials++;
}

/* chances[i] is that of drafts 0 to i all being accepted. */
static int best_count(const DraftPolicy *policy, const float *chances, int most, int streams) {
    float crowding = MAX((float)streams / STEP_MAX_ROUNDS, 1); /* only so many share what a round costs */
    float tokens = 1, time = 1 + policy->row_cost * (float)(streams - 1), best_rate = tokens / time;
    int best = 0;
    time += policy->round_cost * crowding;
    for (int count = 1; count <= most; count++) {
        tokens += chances[count - 1];
        time += policy->row_cost * (float)streams + policy->proposal_cost * crowding;
        if (tokens / time > best_rate) {
            best_rate = tokens / time;
            best = count;
        }
    }
    return policy->is_forced ? most : best;
}

/* ---- Lookup. Its guesses are checked against every token, whether or not a step tried them. */

/* Up to 4 tokens, 8, 16, 31, and more. */
static int class_of_match(int match) {
    return (match > 4) + (match > 8) + (match > 16) + (match >= LONGEST_MATCH);
}

static void follow_text(Drafts *drafts, const TokenList *tokens) {
    Lookup *lookup = &drafts->lookup;
    if (lookup->length == 0)
        lookup_extend(lookup, tokens->ids, (int)tokens->count);
    while (lookup->length < (int)tokens->count) {
        if (lookup->match > 0)
            note(&drafts->odds[class_of_match(lookup->match)],
                 lookup_expect(lookup, tokens->ids, 0) == tokens->ids[lookup->length]);
        lookup_extend(lookup, tokens->ids, lookup->length + 1);
    }
}

/* The drafts follow the tokens that the draw in flight gives if the match goes on. */
static Round look_up(Drafts *drafts, const DraftPolicy *policy, const TokenList *tokens, int undelivered,
                     Allowance allowance) {
    const Lookup *lookup = &drafts->lookup;
    Round round = {0};
    follow_text(drafts, tokens);
    if (lookup->match == 0)
        return round;

    int skipped = 0;
    if (undelivered > 0) {
        const Round *earlier = &drafts->in_flight[0];
        while (skipped < earlier->count &&
               earlier->ids[skipped] == lookup_expect(lookup, tokens->ids, skipped))
            skipped++;
        skipped++;
    }
    float chances[MAX_DRAFTS] = {0}, chance = 1;
    for (int ahead = 0; ahead < skipped + allowance.drafts; ahead++) {
        int class = class_of_match(lookup->match + ahead);
        chance *= chance_of(drafts->odds[class], MATCH_PRIORS[class]);
        if (ahead >= skipped) {
            chances[ahead - skipped] = chance;
            round.ids[ahead - skipped] = lookup_expect(lookup, tokens->ids, ahead);
        }
    }
    round.count = best_count(policy, chances, allowance.drafts, allowance.streams);
    return round;
}

/* ---- A drafter with weights. It proposes at the end of one step what the next one tries. */

static int class_of_place(int place) {
    return MIN(place, ODDS_CLASSES - 1);
}

static Round take_proposals(const Drafts *drafts, const DraftPolicy *policy, int undelivered,
                            Allowance allowance) {
    Round round = {.count = MIN(drafts->proposed, allowance.drafts)};
    for (int i = 0; i < round.count; i++)
        round.ids[i] = undelivered > 0 ? NO_TOKEN : drafts->proposals[i];

    /* A drafter's pass costs much the same for one stream as for all, so those that gave up try again
     * together. */
    bool has_given_up = drafts->proposed == 0 && chance_of(drafts->odds[0], PROPOSAL_PRIOR) < DOUBTFUL;
    if (has_given_up && !allowance.may_retry && !policy->is_forced)
        return round;

    float chances[MAX_DRAFTS] = {0}, all = 1, each = PROPOSAL_PRIOR;
    for (int place = 0; place < allowance.proposals; place++) {
        each = chance_of(drafts->odds[class_of_place(place)], each);
        chances[place] = all *= each;
    }
    round.proposal_count = best_count(policy, chances, allowance.proposals, allowance.streams);
    round.reach = round.proposal_count > 0 ? MAX(round.proposal_count, policy->block) : 0;
    return round;
}

Round drafts_choose(Drafts *drafts, const DraftPolicy *policy, const TokenList *tokens, int undelivered,
                    Allowance allowance) {
    if (!policy->is_forced) {
        allowance.drafts = MIN(allowance.drafts, MAX_DRAFTS - drafts->withheld);
        allowance.proposals = MIN(allowance.proposals, MAX_DRAFTS - drafts->withheld);
    }
    return policy->has_weights ? take_proposals(drafts, policy, undelivered, allowance)
                               : look_up(drafts, policy, tokens, undelivered, allowance);
}

void drafts_learn(Drafts *drafts, const DraftPolicy *policy, const Round *round, int accepted,
                  const Sampled *proposals, int undelivered) {
    for (Odds *odds = drafts->odds; odds < drafts->odds + ODDS_CLASSES; odds++)
        *odds = (Odds){odds->hits * FADING, odds->trials * FADING};
    if (drafts->withheld > 0 && ++drafts->timely % RETRY_INTERVAL == 0)
        drafts->withheld--;
    if (!policy->has_weights)
        return;
    for (int place = 0; place < MIN(accepted + 1, round->count); place++)
        note(&drafts->odds[class_of_place(place)], place < accepted);
    for (int i = 0; i < round->proposal_count; i++)
        drafts->proposals[i] = proposals[round->index].top[i].id;
    if (undelivered > 0)
        memcpy(drafts->in_flight[0].ids, drafts->proposals, sizeof drafts->proposals);
}

/* Each draft needs a mask of its own, so half as many may be in time. */
void drafts_learn_of_late_masks(Drafts *drafts) {
    int count = drafts->in_flight[0].count;
    if (count > 0) {
        drafts->withheld = MAX_DRAFTS - count / 2;
        drafts->timely = 0;
    }
    drafts->proposed = 0;
}

void drafts_release(Drafts *drafts) {
    drafts->proposed = 0;
    drafts->next = (Round){0};
    lookup_clear(&drafts->lookup);
}
