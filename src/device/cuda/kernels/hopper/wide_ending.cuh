/* How a tile of wide.cu ends: its splits are added, and its results go through shared memory to the writers,
 * who apply the gate or RoPE while the multipliers are at work on the next tile. */
#pragma once

#include "wide.cuh"

/* True in the one block that goes on, whose sums are then those over all columns, added in order. */
template <int COUNT>
__device__ bool merge_splits(float (&sums)[COUNT], const Share &share, int splits, SplitScratch scratch) {
    constexpr int QUADS = COUNT / 4 * MULTIPLIERS;
    float4 *parts =
        reinterpret_cast<float4 *>(scratch.partials) + (size_t)share.tile * splits * QUADS + threadIdx.x;
#pragma unroll
    for (int i = 0; i < COUNT; i += 4)
        parts[share.split * QUADS + i / 4 * MULTIPLIERS] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    meet(MULTIPLIERS);
    if (!meet_any(MULTIPLIERS, threadIdx.x == 0 && count_arrival(scratch.arrivals + share.tile, splits)))
        return false;

    for (float &sum : sums)
        sum = 0;
#pragma unroll(COUNT <= 16 ? 4 : COUNT <= 64 ? 2 : 1)
    for (int split = 0; split < splits; split++) {
#pragma unroll
        for (int i = 0; i < COUNT; i += 4) {
            float4 part = __ldcg(parts + split * QUADS + i / 4 * MULTIPLIERS);
            sums[i] += part.x;
            sums[i + 1] += part.y;
            sums[i + 2] += part.z;
            sums[i + 3] += part.w;
        }
    }
    return true;
}

/* A lane holds parts of two columns of the results, so they turn on their way. As with cuBLASLt, they are
 * rounded before the gate or RoPE. */
template <typename T, int ROWS>
__device__ void hand_over(const Thin &thin, const Share &share, float (&sums)[ROWS / 2],
                          Results<ROWS> &results) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        if (thin.bias) {
            float bias = thin.bias[min(share.upper + half * PAIRS + own_pair(), thin.out.columns - 1)];
#pragma unroll
            for (int i = 0; i < ROWS / 4; i++)
                sums[i / 2 * 4 + 2 * half + i % 2] += bias;
        }
#pragma unroll
        for (int row = 0; row < ROWS; row += WARP) {
            auto pair = [&](int i) {
                return make_pair<T>(sums[row / 2 + 2 * half + i], sums[row / 2 + 2 * half + i + 1]);
            };
            store_matrices_transposed(&results.at(row + threadIdx.x % WARP, half, threadIdx.x / WARP),
                                      {pair(0), pair(4), pair(8), pair(12)});
        }
    }
}

/* A pack of a row's upper columns, and the same pack of its lower ones. Eight neighbouring lanes have a row.
 */
template <typename T> struct Halves {
    Pack<T> upper, lower;

    __device__ void gate() {
        for (int i = 0; i < PACK; i++)
            upper.at[i] = T(silu(float(upper.at[i])) * float(lower.at[i]));
    }

    /* Of a query or a key. `weights` are those of its norm, or NULL. */
    __device__ void turn(const Attention &attention, const float *weights, int first, int position) {
        float scale = weights ? rsqrtf(row_squares() / (2 * PAIRS) + attention.epsilon) : 1;
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            float2 pair = {float(upper.at[i]), float(lower.at[i])};
            if (weights)
                pair = {pair.x * scale * weights[first + i], pair.y * scale * weights[first + i + PAIRS]};
            pair = rotate(pair, turn_of((float)position * attention.frequencies[first + i]));
            upper.at[i] = T(pair.x);
            lower.at[i] = T(pair.y);
        }
    }

  private:
    __device__ float row_squares() const {
        float sum = 0;
        for (int i = 0; i < PACK; i++)
            sum += float(upper.at[i]) * float(upper.at[i]) + float(lower.at[i]) * float(lower.at[i]);
        for (int distance = 1; distance < 8; distance *= 2)
            sum += __shfl_xor_sync(0xFFu << (threadIdx.x % WARP & ~7), sum, distance);
        return sum;
    }
};

/* With RoPE a tile is one head. */
template <typename T>
__device__ void store_head(const Thin &thin, const Step *step, int row, int head, int pack,
                           Halves<T> halves) {
    const Attention &attention = thin.attention;
    StepToken token = step->tokens[row];
    const float *weights = head < attention.heads ? attention.query_norm : attention.key_norm;
    if (head < attention.heads + attention.kv_heads)
        halves.turn(attention, attention.normalizes ? weights : nullptr, pack * PACK, token.position);
    auto target =
        reinterpret_cast<Pack<T> *>(head_target(attention, (T *)thin.out.data, row, head, token.kv_index[0]));
    target[pack] = halves.upper;
    target[pack + PAIRS / PACK] = halves.lower;
}

/* As thread `worker` of `workers`, once the results have been handed over. */
template <typename T, int ROWS>
__device__ void write_results(const Thin &thin, const Step *step, const Share &share, Results<ROWS> &results,
                              int worker, int workers) {
    constexpr int ROW_PACKS = PAIRS / PACK;
    int pack = worker % ROW_PACKS, packs = thin.out.columns / PACK, column = share.upper / PACK + pack;
    int rows = thin.ending == ENDING_WITH_ROPE ? min(thin.out.rows, step->token_count) : thin.out.rows;
    if (!results.exist || column >= packs)
        return;
#pragma unroll 1
    for (int row = worker / ROW_PACKS; row < min(rows - share.first_row, ROWS); row += workers / ROW_PACKS) {
        Halves<T> halves = {reinterpret_cast<Pack<T> &>(results.at(row, 0, pack)),
                            reinterpret_cast<Pack<T> &>(results.at(row, 1, pack))};
        Pack<T> *out =
            static_cast<Pack<T> *>(thin.out.data) + (size_t)(share.first_row + row) * packs + column;
        if (thin.ending == ENDING_WITH_ROPE) {
            store_head(thin, step, share.first_row + row, share.upper / (2 * PAIRS), pack, halves);
            continue;
        }
        if (thin.ending == ENDING_WITH_GATE)
            halves.gate();
        else if (column + ROW_PACKS < packs)
            out[ROW_PACKS] = halves.lower;
        out[0] = halves.upper;
    }
}
