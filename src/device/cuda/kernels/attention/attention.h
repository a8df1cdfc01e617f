/* Paged attention. A query is one head of one row. Those that share a KV head are served together, so that
 * each page is read once for them: query q of a sequence is its row q / group, and head q % group of that
 * group.
 *
 * A sequence with few queries goes to the decode kernel, whose blocks split its context. One with many goes
 * to a prefill kernel, whose blocks each take some queries through all of it. */
#pragma once

#include "device/cuda/kernels/launch.h"

enum {
    DECODE_QUERIES = 16 /* in one block */
};

/* In one block. Two sets of warps share the columns of the largest heads. */
NUMERICS_FUNCTION int prefill_queries(int head_size) {
    return head_size > 128 ? 64 : 128;
}

/* What one segment gives one query: its weighted values, then its largest score and its weights' total. */
NUMERICS_FUNCTION int partial_floats(int head_size) {
    return head_size + 4;
}

/* One block's work, for each KV head. The host lays these out for each step. */
typedef struct __align__(16) AttentionWork {
    StepSequence sequence;
    int32_t first_query;
    int32_t query_count; /* 0 where there is no work */
    int32_t part;        /* of the context; the parts are neighbours in the list */
    int32_t part_count;
    int32_t first_partial; /* with several parts: each KV head has [segments][query_count] partials */
}
AttentionWork;

typedef struct Attend {
    Tensor out;
    Tensor qkv;
    Attention attention;
    const AttentionWork *work;
    int work_count;
    /* Only in launch_attend_decode(), if every sequence has one row: it does launch_rope_store()'s work too.
     */
    bool stores;
} Attend;

/* Turns the queries in place, stores the keys and values, and clears the values after each sequence's last.
 */
LAUNCHER cudaError_t launch_rope_store(Launch launch, Tensor qkv, Attention attention);

/* cudaErrorNotSupported if there is no kernel for such heads. */
LAUNCHER cudaError_t prepare_attention_mma(DataType type, int head_size);
LAUNCHER cudaError_t launch_attend_decode(Launch launch, Attend attend);
LAUNCHER cudaError_t launch_attend_prefill_mma(Launch launch, Attend attend);

static inline bool attention_has_wgmma(Hardware hardware, int head_size) {
    return hardware.is_hopper && head_size % 128 == 0;
}

LAUNCHER cudaError_t prepare_attention_wgmma(DataType type, int head_size);
LAUNCHER cudaError_t launch_attend_prefill_wgmma(Launch launch, Attend attend);
