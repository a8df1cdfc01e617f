/* A round's bookkeeping is a few dozen integers, which one thread of the round's block does. Nothing that a
 * drafter computes reaches an answer, so its sums need only be the same on every rank. */
#include "math/activation.cuh"
#include "rounds.h"

namespace {

constexpr int THREADS = 8 * WARP, JOIN_THREADS = 1024;

/* After the first thread has moved the block's round. */
__device__ void follow_length(const Rounds &rounds) {
    __syncthreads();
    int sequence = rounds.step->rounds[blockIdx.x].sequence, length = rounds.step->sequences[sequence].length;
    for (int i = threadIdx.x; i < rounds.work_count; i += THREADS)
        if (rounds.work[i].query_count > 0 && rounds.work[i].sequence_index == sequence)
            rounds.work[i].sequence.length = length;
}

__global__ void __launch_bounds__(THREADS) resolve(const __grid_constant__ Rounds rounds) {
    wait_for_previous();
    if ((int)blockIdx.x >= rounds.step->round_count)
        return;
    if (threadIdx.x == 0)
        round_resolve(rounds.step, blockIdx.x, rounds.cursors, rounds.page_groups);
    follow_length(rounds);
}

__global__ void accept(const __grid_constant__ Rounds rounds) {
    wait_for_previous();
    if ((int)threadIdx.x < rounds.step->round_count)
        round_accept(rounds.step, threadIdx.x, rounds.results, rounds.cursors, rounds.last_tokens);
}

__global__ void __launch_bounds__(THREADS) shift_tokens(const __grid_constant__ Rounds rounds) {
    wait_for_previous();
    for (int row = threadIdx.x; row < rounds.step->token_count; row += THREADS)
        shift_known_token(rounds.step, row);
    for (int sample = threadIdx.x; sample < rounds.step->sample_count; sample += THREADS)
        shift_drawn_token(rounds.step, sample, rounds.results);
}

/* ---- Proposals */

/* A warp scores one candidate at a time, and every thread returns the best. */
__device__ int32_t select_candidate(const Rounds &rounds, const Selector &selector, int sample,
                                    int32_t predecessor) {
    __shared__ float scores[MAX_TOP_LOGPROBS];
    const Sampled &candidates = rounds.drawn[sample];
    const float *before = selector.predecessors + (size_t)predecessor * selector.rank;
    const float *context =
        static_cast<const float *>(selector.contexts.data) + sample * selector.contexts.columns;
    for (int next = threadIdx.x / WARP; next < candidates.top_count; next += THREADS / WARP) {
        ScoredToken token = candidates.top[next];
        const float *after = selector.successors + (size_t)token.id * selector.rank;
        float affinity = 0;
        for (int i = threadIdx.x % WARP; i < selector.rank; i += WARP)
            affinity = fmaf(before[i] * context[i], after[i], affinity);
        affinity = warp_sum(affinity);
        if (threadIdx.x % WARP == 0)
            scores[next] = candidate_score(&rounds.step->samples[sample], token.id, token.logprob + affinity);
    }
    __syncthreads();
    int32_t chosen = best_candidate(&candidates, scores);
    __syncthreads();
    return chosen;
}

__global__ void __launch_bounds__(THREADS)
    propose(const __grid_constant__ Rounds rounds, const __grid_constant__ Selector selector) {
    wait_for_previous();
    if ((int)blockIdx.x >= rounds.step->round_count)
        return;
    const StepRound &round = rounds.step->rounds[blockIdx.x];
    int32_t id = rounds.last_tokens[round_rows(rounds.step, blockIdx.x)->slot];
    for (int i = 0; selector.rank > 0 && i < round.proposal_count; i++) {
        id = select_candidate(rounds, selector, round.first_sample + i, id);
        if (threadIdx.x == 0)
            rounds.drawn[round.first_sample + i].token.id = id;
    }
    if (threadIdx.x == 0)
        round_propose(rounds.step, blockIdx.x, rounds.drawn, rounds.cursors, rounds.page_groups,
                      rounds.results);
    follow_length(rounds);
}

/* ---- Rows */

/* A block takes a row. */
template <typename T, typename In>
__global__ void __launch_bounds__(JOIN_THREADS)
    join(T *__restrict__ out, int out_columns, const In *in, int in_columns, int first_column, Norm norm) {
    __shared__ float sums[JOIN_THREADS / WARP];
    let_next_start();
    wait_for_previous();
    in += (size_t)blockIdx.x * in_columns;
    float scale = 1;
    if (norm.weight) {
        float squares = 0;
#pragma unroll 5
        for (int i = threadIdx.x; i < in_columns; i += JOIN_THREADS)
            squares = fmaf(float(in[i]), float(in[i]), squares);
        squares = warp_sum(squares);
        if (threadIdx.x % WARP == 0)
            sums[threadIdx.x / WARP] = squares;
        __syncthreads();
        squares = 0;
        for (float sum : sums)
            squares += sum;
        scale = inverse_rms(squares, in_columns, norm.epsilon);
    }
    int end = min(in_columns, out_columns - first_column);
#pragma unroll 5
    for (int i = max(-first_column, 0) + threadIdx.x; i < end; i += JOIN_THREADS)
        out[(size_t)blockIdx.x * out_columns + first_column + i] =
            T(float(in[i]) * scale * (norm.weight ? norm.weight[i] : 1));
}

/* A thread takes one column of one block of rows, the last row first. */
template <typename T>
__global__ void __launch_bounds__(THREADS)
    convolve_blocks(T *values, int columns, const __grid_constant__ BlockConvolution convolution,
                    const Step *step) {
    let_next_start();
    wait_for_previous();
    int column = blockIdx.x * THREADS + threadIdx.x, first = blockIdx.y * convolution.block;
    if (column >= columns || first >= step->token_count)
        return;
    int groups = columns / convolution.group;
    for (int row = first + convolution.block - 1; row >= first; row--) {
        const float *varying = static_cast<const float *>(convolution.varying.data) +
                               row * convolution.varying.columns + convolution.first_varying;
        float sum = 0;
        for (int tap = 0; tap < min(convolution.taps, row - first + 1); tap++)
            sum = fmaf(convolution.fixed[tap * columns + column] +
                           varying[tap * groups + column / convolution.group],
                       float(values[(size_t)(row - tap) * columns + column]), sum);
        values[(size_t)row * columns + column] = T(sum);
    }
}

} // namespace

cudaError_t prepare_rounds(void) {
    return load_now(resolve);
}

cudaError_t launch_resolve(Launch launch, Rounds rounds) {
    return enqueue(launch, {dim3(STEP_MAX_ROUNDS), THREADS}, resolve, rounds);
}

cudaError_t launch_accept(Launch launch, Rounds rounds) {
    static_assert(STEP_MAX_ROUNDS <= WARP);
    return enqueue(launch, {dim3(1), WARP}, accept, rounds);
}

cudaError_t launch_shift_tokens(Launch launch, Rounds rounds) {
    return enqueue(launch, {dim3(1), THREADS}, shift_tokens, rounds);
}

cudaError_t launch_propose(Launch launch, Rounds rounds, Selector selector) {
    return enqueue(launch, {dim3(STEP_MAX_ROUNDS), THREADS}, propose, rounds, selector);
}

cudaError_t launch_join(Launch launch, Tensor out, Tensor in, int first_column, Norm norm) {
    return with_type(out.type, [&](auto element) {
        using T = decltype(element);
        auto from = [&](auto *rows) {
            return enqueue(launch, {dim3(in.rows), JOIN_THREADS}, join<T, std::decay_t<decltype(*rows)>>,
                           (T *)out.data, out.columns, rows, in.columns, first_column, norm);
        };
        return in.type == TYPE_F32 ? from((const float *)in.data) : from((const T *)in.data);
    });
}

cudaError_t launch_convolve_blocks(Launch launch, Tensor values, BlockConvolution convolution) {
    dim3 grid(blocks_for(values.columns, THREADS), blocks_for(values.rows, convolution.block));
    return with_type(values.type, [&](auto element) {
        using T = decltype(element);
        return enqueue(launch, {grid, THREADS}, convolve_blocks<T>, (T *)values.data, values.columns,
                       convolution, launch.step);
    });
}
