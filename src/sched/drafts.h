/* What one sequence expects to draw, and how much of that is worth trying. */
#pragma once

#include "lookup.h"
#include "tpd/sched.h"

enum {
    ODDS_CLASSES = 5,
    RETRY_INTERVAL = 32,
};

/* What goes with one draw. All zeroes is nothing. */
typedef struct Round {
    int count;
    int32_t ids[MAX_DRAFTS]; /* NO_TOKEN while only the device knows what its drafter proposed */
    int proposal_count;      /* that drafter makes so many for the next round */
    int reach;               /* and writes so many positions beyond the round's rows */
    int index;               /* among its step's rounds */
} Round;

/* How often a kind of draft was right, given that those before it were. Old trials fade. */
typedef struct Odds {
    float hits;
    float trials;
} Odds;

typedef struct Drafts {
    Round in_flight[STEPS_IN_FLIGHT]; /* one for each undelivered draw, the oldest first */
    Round next;                       /* for the step being planned */
    int proposed;                     /* by the latest planned step, for the next */
    int32_t proposals[MAX_DRAFTS];    /* the latest that reached the host */
    Lookup lookup;
    Odds odds[ODDS_CLASSES]; /* by the length of a match, or by a proposal's place in its round */
    int withheld;            /* of MAX_DRAFTS, since the masks of more were late */
    int timely;              /* draws since then */
    int drafted;
    int accepted;
} Drafts;

/* What a sequence may have of the step being planned. */
typedef struct Allowance {
    int drafts;
    int proposals;
    int streams;    /* sequences that generate in that step */
    bool may_retry; /* true in one step of RETRY_INTERVAL */
} Allowance;

/* The next round of a sequence that has these tokens, and `undelivered` draws in flight. */
Round drafts_choose(Drafts *drafts, const DraftPolicy *policy, const TokenList *tokens, int undelivered,
                    Allowance allowance);
/* Takes the outcome of a round, and what its step proposed. `undelivered` draws are still in flight. */
void drafts_learn(Drafts *drafts, const DraftPolicy *policy, const Round *round, int accepted,
                  const Sampled *proposals, int undelivered);
/* The masks of the oldest round in flight came too late, so its step was lost to the sequence. */
void drafts_learn_of_late_masks(Drafts *drafts);
/* Forgets all that went with the sequence's slot. */
void drafts_release(Drafts *drafts);
