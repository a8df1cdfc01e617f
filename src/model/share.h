/* Tensor parallelism as a slicing rule: which part of each dimension a rank holds. */
#pragma once

#include "tpd/model.h"

/* What a dimension of a weight runs over. */
typedef enum Axis {
    AXIS_ONE,
    AXIS_HIDDEN,
    AXIS_HEAD,
    AXIS_QUERIES,
    AXIS_KEYS,
    AXIS_FEED_FORWARD,
    AXIS_VOCABULARY,
    AXIS_COUNT,
} Axis;

/* One rank's part of an axis. */
typedef struct Share {
    int total;      /* the whole axis, as stored */
    IndexRange own; /* may be empty */
    int padded;     /* own.count, then zeroes; the same on every rank */
} Share;

/* The rank count has passed model_can_split(). */
Share share_of(const Architecture *architecture, Axis axis, int rank, int rank_count);
