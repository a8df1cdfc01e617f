/* Mixture of experts (MoE): what comes before and after the experts' GEMMs.
 *
 * Each row makes `chosen` choices, and choice c belongs to row c / chosen. Routing sorts the choices by
 * expert, which gives each a place: its row in the experts' results. */
#pragma once

#include "device/cuda/kernels/launch.h"

enum {
    GPU_MAX_EXPERTS = 512,
    GPU_MAX_CHOSEN_EXPERTS = 32,
    ELSEWHERE = -1,
};

typedef struct Choice {
    int32_t expert; /* counted from the first that this rank holds */
    int32_t place;  /* ELSEWHERE, like the expert, if another rank holds that */
    float weight;
} Choice;

/* Neighbouring rows of a GEMM that read the same weights. */
typedef struct __align__(16) RowGroup {
    int32_t expert;
    int32_t first;
    int32_t count; /* 0 once there are no more groups */
}
RowGroup;

typedef struct Routes {
    Choice *choices;  /* [rows][chosen] */
    int32_t *counts;  /* [experts]: zeroes between kernels */
    int32_t *sources; /* [places]: the row that chose it */
    RowGroup *groups; /* [group_count] */
    int chosen;
    int group_rows; /* at most */
    int group_count;
    int likely_groups; /* fewer, where other ranks hold some of the experts */
} Routes;

/* The most that so many choices can need: each expert's last group may be almost empty. */
static inline int route_group_count(int choices, int experts, int group_rows) {
    int used = choices < experts ? choices : experts;
    return used + (choices - used) / group_rows;
}

LAUNCHER cudaError_t launch_route(Launch launch, Tensor scores, Experts experts, Routes routes);
/* `results` has a row for each place. */
LAUNCHER cudaError_t launch_combine(Launch launch, Tensor out, Tensor results, Tensor scores, Experts experts,
                                    Routes routes);
