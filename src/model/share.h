/* Tensor parallelism as a slicing rule: which part of each dimension a rank holds. */
#pragma once

#include "tpd/model.h"

enum {
    SCORE_MULTIPLE = 16 /* of the rows of a matrix that gives a few f32 numbers for each token */
};

/* What a dimension of a weight runs over. */
typedef enum Axis {
    AXIS_ONE,
    AXIS_HIDDEN,
    AXIS_HEAD,
    AXIS_VOCABULARY,
    AXIS_FEED_FORWARD,
    /* Attention */
    AXIS_ATTENDED,
    AXIS_QUERIES, /* of the query projection, which also has any gates */
    AXIS_GATES,
    AXIS_KEYS,
    AXIS_OWN_VALUES, /* which a layer lacks whose values are its keys */
    AXIS_HEADS,
    /* Recurrence */
    AXIS_QUERY_CHANNELS, /* these three lie one after another in the same tensors */
    AXIS_KEY_CHANNELS,
    AXIS_VALUE_CHANNELS,
    AXIS_VALUES,
    AXIS_VALUE_HEADS,
    AXIS_VALUE_HEAD,
    AXIS_TAPS,
    /* Experts */
    AXIS_EXPERTS,
    AXIS_SCORES, /* the experts, and padding */
    AXIS_SHARED_EXPERT,
    AXIS_EXPERT_WIDTH,
    AXIS_ALL_GATES_AND_UPS, /* of tensors that stack all the experts */
    AXIS_ALL_DOWNS,
    /* A drafter */
    AXIS_JOINED,
    AXIS_MODEL_HIDDEN,
    AXIS_BLOCK_TAPS,   /* of the convolutions before and after half a layer */
    AXIS_VARYING_TAPS, /* those, for each group of columns */
    AXIS_SELECTOR,
    AXIS_ALL_TOKENS,
    AXIS_COUNT,
} Axis;

/* One rank's part of an axis: a run of it, or several at equal distances. */
typedef struct Share {
    int total;      /* the whole axis, as stored */
    IndexRange own; /* the first run; may be empty */
    int padded;     /* own.count, then zeroes; the same on every rank */
    int runs;       /* 0 if the model lacks the axis */
    int stride;
} Share;

int64_t greatest_common_divisor(int64_t a, int64_t b);

/* The rank count has passed model_can_split(). */
Share share_of(const Architecture *architecture, int layer, Axis axis, int rank, int rank_count);

/* A rank has the same slice, one of `slices`, of the width of each expert that it holds. */
typedef struct ExpertShare {
    IndexRange held;
    int slice;
    int slices;
} ExpertShare;

ExpertShare experts_of_rank(ExpertSpec experts, int rank, int rank_count);

/* The heads that each rank has of a mixer. */
AttentionSpec attention_of_rank(AttentionSpec attention, int rank_count);
Recurrence recurrence_of_rank(RecurrenceSpec recurrence, int rank_count); /* its sizes alone */
