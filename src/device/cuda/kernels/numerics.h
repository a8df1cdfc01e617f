/* The one arithmetic of the GPU kernels. A row's bits depend on its tokens, the model, the rank count and the
 * kind of GPU: not on the rows beside it, nor on which kernel their number chose. These rules make it so.
 *
 *  1. Each formula has one definition, in math/. The compiler fuses nothing (--fmad=false), and
 *     flushes nothing to zero: attention over an FP8 cache counts on subnormal numbers.
 *  2. The tensor cores take 16 columns at a time, in their order. mma.sync and wgmma then give equal bits,
 *     and columns of zeroes change nothing. In FP8 they differ, so there every kernel uses wgmma.
 *  3. A GEMM deals the chunks of its columns out to chains, like cards; their number depends only on the
 *     matrix. Each chain is summed from zero in rising order, and then the chains are added in rising order.
 *  4. Attention cuts a sequence into segments at fixed positions. Each starts a fresh softmax, which takes in
 *     key_block() keys at a time. The segments are then folded in rising order.
 *  5. The delta rule takes one token at a time, in prompts too.
 *  6. The ranks' terms are added in f32 in rank order, and rounded once.
 *  7. The sampler's sums are of integers.
 *
 * Chains and segments let many blocks share the work of few rows. A kernel for many rows walks them in turn.
 */
#pragma once

#ifdef __CUDACC__
#define NUMERICS_FUNCTION static inline constexpr __host__ __device__
#else
#define NUMERICS_FUNCTION static inline
#endif

enum {
    CHUNK_COLUMNS = 128,
    MAX_CHAINS = 8,
    FP8_MAX_CHAINS = 4, /* with FP8 activations */
    CHAIN_LEAST_COLUMNS = 512,
    GEMV_LEAST_WARPS = 7, /* each has one chain of 16 weight rows, and waits for its own instructions */
    CHAINED_WEIGHT_ROWS = 132 * 128, /* 128 for each multiprocessor of an H100 */
};

/* As many as it takes to give a GPU enough work. The experts' GEMMs have one chain, since experts are many.
 */
NUMERICS_FUNCTION int gemm_chains(int weight_rows, int columns) {
    int wanted = CHAINED_WEIGHT_ROWS / weight_rows, possible = columns / CHAIN_LEAST_COLUMNS;
    int gemv_tiles =
        (8 * weight_rows + CHAINED_WEIGHT_ROWS - 1) / CHAINED_WEIGHT_ROWS; /* for each multiprocessor */
    if (wanted * gemv_tiles < GEMV_LEAST_WARPS)
        wanted *= 2;
    int chains = wanted < possible ? wanted : possible;
    return chains < 1 ? 1 : chains > MAX_CHAINS ? MAX_CHAINS : chains;
}

NUMERICS_FUNCTION int key_block(int head_size) {
    return head_size > 128 ? 64 : 128;
}

/* Short segments spread a short context over many blocks, and long ones leave a long context few to fold.
 * Before position 1,024 they are the shortest; from there to 8,192, each doubling of the position has four.
 */
enum {
    SHORTEST_SEGMENT = 128,
    LONGEST_SEGMENT = 1024,
    SEGMENTS_IN_DOUBLING = 4,
};

typedef struct Segment {
    int index;
    int begin; /* positions */
    int end;
} Segment;

NUMERICS_FUNCTION Segment segment_at(int position) {
    int length = SHORTEST_SEGMENT, shift = 0;
    for (; length < LONGEST_SEGMENT && position >= 2 * SEGMENTS_IN_DOUBLING * length; shift++)
        length *= 2;
    int begin = position & -length;
    Segment segment = {shift * SEGMENTS_IN_DOUBLING + (position >> shift) / SHORTEST_SEGMENT, begin,
                       begin + length};
    return segment;
}
