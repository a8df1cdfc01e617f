/* How ranks that each have a shard of a row's logits draw the token of sampling.h's rule. They exchange a few
 * small messages, and every rank ends with the same answer.
 *
 *  1. Each summarises its shard. That settles every score, and the token unless it is drawn at random.
 *  2. top_k and top_p each add up two histograms. They are of integers, so no cut depends on the sharding.
 *  3. Each offers its best kept token, and the best of those wins. */
#pragma once

#include "device/sampling.h"

typedef struct Candidate {
    float value;
    int32_t id;
} Candidate;

SAMPLING_FUNCTION Candidate no_candidate(void) {
    Candidate none = {-INFINITY, INT32_MAX};
    return none;
}

SAMPLING_FUNCTION bool candidate_beats(Candidate one, Candidate other) {
    return one.value > other.value || (one.value == other.value && one.id < other.id);
}

/* Messages are whole multiples of 16 bytes. */
typedef struct __attribute__((aligned(16))) ShardChoice {
    Candidate best;
    float logit; /* of that token, before any edit */
} ShardChoice;

typedef struct ShardSummary {
    ShardChoice choice;  /* the largest logit after the edits, or the given token where the shard has it */
    Candidate likeliest; /* before them; infinite if any logit is not finite */
    float mass;          /* the sum of exp(logit - likeliest.value) */
    Candidate top[MAX_TOP_LOGPROBS]; /* as many as were asked for; no_candidate() once the shard runs out */
} ShardSummary;

/* The ids that a rank's `columns` logits stand for. The last shards may be short, or empty. */
typedef struct ShardIds {
    int first;
    int count;
} ShardIds;

static inline ShardIds shard_ids(int rank, int columns, int vocabulary) {
    int left = vocabulary - rank * columns;
    ShardIds ids = {rank * columns, left < 0 ? 0 : left < columns ? left : columns};
    return ids;
}

SAMPLING_FUNCTION bool sample_is_drawn(const StepSample *sample) {
    return sample->given == NO_TOKEN && !sampling_is_greedy(&sample->sampling);
}

SAMPLING_FUNCTION ShardChoice better_choice(ShardChoice one, ShardChoice other) {
    return candidate_beats(other.best, one.best) ? other : one;
}

/* What the shards' summaries say of the whole row. */
typedef struct RowSummary {
    ShardChoice choice;
    float largest;
    float log_mass;
} RowSummary;

/* Each rank's summary is `apart` summaries after the one before. */
SAMPLING_FUNCTION RowSummary shards_merge(const ShardSummary *shards, int apart, int ranks) {
    RowSummary row = {shards->choice, -INFINITY, 0};
    for (int at = 0; at < ranks * apart; at += apart) {
        row.choice = better_choice(row.choice, shards[at].choice);
        row.largest = fmaxf(row.largest, shards[at].likeliest.value);
    }
    float mass = 0;
    for (int at = 0; at < ranks * apart; at += apart)
        mass += shards[at].mass * expf(shards[at].likeliest.value - row.largest);
    row.log_mass = logf(mass);
    return row;
}

SAMPLING_FUNCTION ScoredToken row_score(const RowSummary *row, int32_t id, float logit) {
    ScoredToken token = {id, logit - row->largest - row->log_mass};
    return token;
}

SAMPLING_FUNCTION int sample_top_count(const StepSample *sample, int vocabulary) {
    int most = vocabulary < MAX_TOP_LOGPROBS ? vocabulary : MAX_TOP_LOGPROBS;
    return sample->top_count < most ? sample->top_count : most;
}

/* `row->choice` is the token by now. */
SAMPLING_FUNCTION void shards_answer(const RowSummary *row, const ShardSummary *shards, int apart, int ranks,
                                     int top_count, Sampled *result) {
    const ScoredToken none = {NO_TOKEN, 0};
    bool is_finite = row->largest < INFINITY;
    result->token = is_finite ? row_score(row, row->choice.best.id, row->choice.logit) : none;
    result->top_count = is_finite ? top_count : 0;

    uint8_t taken[MAX_RANKS] = {0};
    for (int place = 0; is_finite && place < top_count; place++) {
        Candidate best = no_candidate();
        int owner = 0;
        for (int rank = 0; rank < ranks; rank++) {
            Candidate next = shards[(size_t)rank * apart].top[taken[rank]];
            if (candidate_beats(next, best)) {
                best = next;
                owner = rank;
            }
        }
        taken[owner]++;
        result->top[place] = row_score(row, best.id, best.value);
    }
}
