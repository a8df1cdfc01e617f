/* Paged attention. A query is one head of one row. Those that share a KV head are served together, so that
 * each page is read once for them: query q of a sequence is its row q / group, and head q % group of that
 * group.
 *
 * A sequence with few queries goes to the decode kernel, and one with many to a prefill kernel. A block takes
 * some queries through their context, or through a part of it where the queries alone would not fill the GPU.
 */
#pragma once

#include "device/cuda/kernels/launch.h"
#include "device/cuda/kernels/math/fp8.h"

enum {
    DECODE_QUERIES = 16,                      /* in one block */
    PREFILL_THREADS = 256,                    /* that hold results */
    PREFILL_ROWS = PREFILL_THREADS / 32 * 16, /* 16 for each warp */
    MMA_PREFILL_MAX_HEAD_SIZE = 256,
};

/* The first position that one sees. */
NUMERICS_FUNCTION int first_seen(int position, int window) {
    return window > 0 && position >= window ? position + 1 - window : 0;
}

/* Of the results, in one warp. Two sets of warps share those of a larger head. */
NUMERICS_FUNCTION int prefill_columns(int head_size, bool uses_wgmma) {
    int most = uses_wgmma ? 256 : 128;
    return head_size < most ? head_size : most;
}

/* In one block. */
NUMERICS_FUNCTION int prefill_queries(int head_size, bool uses_wgmma) {
    return PREFILL_ROWS * prefill_columns(head_size, uses_wgmma) / head_size;
}

/* What one segment gives one query: its weighted values, then its largest score and its weights' total. */
NUMERICS_FUNCTION int partial_floats(int head_size) {
    return head_size + 4;
}

/* What one segment gives a block of a prefill kernel. */
NUMERICS_FUNCTION int prefill_partial_floats(int columns) {
    return PREFILL_ROWS * columns + 4 * PREFILL_THREADS;
}

/* One block's work, for each KV head. The host lays these out for each step. A device may then shorten the
 * sequence of an entry for the decode kernel. */
typedef struct __align__(16) AttentionWork {
    StepSequence sequence;
    int32_t sequence_index; /* in the step */
    int32_t first_query;
    int32_t query_count; /* 0 where there is no work */
    int32_t first_key;   /* positions between segments, or 0 and INT32_MAX */
    int32_t end_key;
    int32_t part; /* of the context; the parts are neighbours in the list */
    int32_t part_count;
    /* With several parts: */
    int32_t second_segment; /* with which the second begins */
    int32_t first_float;    /* of their partials in the scratch */
    int32_t head_floats;    /* from one KV head's to the next */
}
AttentionWork;

typedef struct Attend {
    Tensor out;
    Tensor qkv;
    Attention attention;
    const AttentionWork *work;
    int work_count;
    float score_scale; /* to units of log 2, from products with widened keys */
    float value_scale; /* widened_fp8_scale(), or 1 for a cache of 16 bits */
    /* Only in launch_attend_decode(), if every sequence has one row: it does launch_rope_store()'s work too.
     */
    bool stores;
} Attend;

/* Turns the queries in place, stores the keys and values, and clears the values after each sequence's last.
 */
LAUNCHER cudaError_t launch_rope_store(Launch launch, Tensor qkv, Attention attention);

static inline bool attention_has_wgmma(Hardware hardware, int head_size) {
    return hardware.is_hopper && head_size >= 128;
}

/* Otherwise the decode kernel takes prompts too. */
static inline bool attention_has_prefill(Hardware hardware, int head_size) {
    return head_size <= MMA_PREFILL_MAX_HEAD_SIZE || attention_has_wgmma(hardware, head_size);
}

/* cudaErrorNotSupported if there is no kernel for such heads. */
LAUNCHER cudaError_t prepare_attend_decode(DataType type, bool has_fp8_cache, int head_size);
LAUNCHER cudaError_t launch_attend_decode(Launch launch, Attend attend);

LAUNCHER cudaError_t prepare_attend_prefill_mma(DataType type, bool has_fp8_cache, int head_size);
LAUNCHER cudaError_t launch_attend_prefill_mma(Launch launch, Attend attend);

LAUNCHER cudaError_t prepare_attend_prefill_wgmma(DataType type, bool has_fp8_cache, int head_size);
LAUNCHER cudaError_t launch_attend_prefill_wgmma(Launch launch, Attend attend);
