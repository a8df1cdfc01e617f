/* Speculation: the rules of device/rounds.h, and the operations that only drafters need. */
#pragma once

#include "attention/attention.h"
#include "device/rounds.h"

/* What the kernels that change the step work on. Others read the step before their PDL wait, so the kernel
 * after one of these must not start early. */
typedef struct Rounds {
    Step *step;
    AttentionWork *work; /* all lists; their copies of the sequences follow the step's */
    int work_count;
    int page_groups;
    DraftCursor *cursors; /* [slots] */
    int32_t *last_tokens;
    Sampled *results; /* of the step */
    Sampled *drawn;   /* by a drafter's pass */
} Rounds;

LAUNCHER cudaError_t prepare_rounds(void);
LAUNCHER cudaError_t launch_resolve(Launch launch, Rounds rounds);
LAUNCHER cudaError_t launch_accept(Launch launch, Rounds rounds);
LAUNCHER cudaError_t launch_shift_tokens(Launch launch, Rounds rounds);
LAUNCHER cudaError_t launch_propose(Launch launch, Rounds rounds, Selector selector);

LAUNCHER cudaError_t launch_join(Launch launch, Tensor out, Tensor in, int first_column, Norm norm);
LAUNCHER cudaError_t launch_convolve_blocks(Launch launch, Tensor values, BlockConvolution convolution);
