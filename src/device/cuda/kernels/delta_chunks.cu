/* The delta rule for chunks of prompts, a run of RUN_TOKENS at a time on the tensor cores.
 *
 * With S the state before a run, and d(i, j) the decay after token j up to token i, token i adds k[i] u[i] to
 * the state and gives o[i]:
 *
 *     u[i] = strength[i] (v[i] - d(i, start) S k[i] - the sum over j < i of d(i, j) (k[i] . k[j]) u[j])
 *     o[i] = d(i, start) S q[i] + the sum over j <= i of d(i, j) (q[i] . k[j]) u[j]
 *
 * The first is a triangular system that does not depend on S, so one kernel inverts it for all runs at once.
 * The other then takes each state through its runs. The state stays in f32; its products are in 16 bits. */
#include "delta.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;

/* Where a chunk's runs begin in the scratch. */
__device__ int first_run(const Step *step, int sequence) {
    return step->sequences[sequence].first_row / RUN_TOKENS + sequence - step->decode_count;
}

/* A lane's share of a 16 by 16 matrix of sums, as common.cuh lays it out. */
struct Square {
    float halves[2][4] = {};

    __device__ float &operator[](int i) {
        return halves[i / 4][i % 4];
    }

    __device__ static int row_of(int i) {
        return threadIdx.x % WARP / 4 + i % 4 / 2 * 8;
    }

    __device__ static int column_of(int i) {
        return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    }

    /* As the left side of a product. */
    template <typename T> __device__ uint4 rounded() const {
        return {make_pair<T>(halves[0][0], halves[0][1]), make_pair<T>(halves[0][2], halves[0][3]),
                make_pair<T>(halves[1][0], halves[1][1]), make_pair<T>(halves[1][2], halves[1][3])};
    }

    template <typename T> __device__ void add_product(uint4 left, uint4 right) {
        multiply_add<T>(halves[0], left, right.x, right.y);
        multiply_add<T>(halves[1], left, right.z, right.w);
    }

    __device__ void scale_columns(const float *factors) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            (*this)[i] *= factors[column_of(i)];
    }
};

/* ---- Solving. The grid is (runs, value heads / WARPS). Tokens beyond the chunk are zeroes, and change
 * nothing. */

/* The products of the run's keys and of its queries with its keys. */
template <typename T>
__device__ void compare_tokens(const DeltaHead<T> &head, int start, Square &keys, Square &queries) {
#pragma unroll
    for (int first = 0; first < MAX_RECURRENT_SIZE; first += 4 * PACK) {
        uint4 key[2] = {}, query[2] = {};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int token = start + threadIdx.x % WARP / 4 + 8 * i, column = first + threadIdx.x % 4 * PACK;
            if (token < head.sequence.row_count && column < head.layer.key_size) {
                key[i] = *reinterpret_cast<const uint4 *>(head.key(token) + column);
                query[i] = *reinterpret_cast<const uint4 *>(head.query(token) + column);
            }
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            multiply_packs<T>(keys.halves[i], key[0], key[1], key[i]);
            multiply_packs<T>(queries.halves[i], query[0], query[1], key[i]);
        }
    }
}

/* One column of the inverse of the identity plus what lies below the diagonal of `system`, times `factor`. */
template <typename T>
__device__ void invert_column(const float (&system)[RUN_TOKENS][RUN_TOKENS], int column, float factor,
                              T *inverse) {
    float solved[RUN_TOKENS];
#pragma unroll
    for (int i = 0; i < RUN_TOKENS; i++) {
        solved[i] = i == column ? factor : 0;
#pragma unroll
        for (int j = 0; j < i; j++)
            solved[i] -= system[i][j] * solved[j];
        inverse[i * RUN_TOKENS + column] = T(solved[i]);
    }
}

template <typename T>
__global__ void __launch_bounds__(THREADS)
    solve_runs(const __grid_constant__ Delta delta, const __grid_constant__ DeltaSizes sizes,
               const Step *step) {
    __shared__ float systems[WARPS][RUN_TOKENS][RUN_TOKENS];
    let_next_start();
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, index = step->sequence_count - 1;
    while (index >= step->decode_count && first_run(step, index) > (int)blockIdx.x)
        index--;
    wait_for_previous();
    if (index < step->decode_count)
        return;
    DeltaHead<T> head = {delta, sizes, step->sequences[index], (int)blockIdx.y * WARPS + warp};
    int start = (blockIdx.x - first_run(step, index)) * RUN_TOKENS;
    if (start >= head.sequence.row_count || head.head >= delta.layer.value_heads)
        return;

    /* Lane i has token i. */
    DeltaRates rates = start + lane < min(head.sequence.row_count, start + RUN_TOKENS)
                           ? head.rates(start + lane)
                           : DeltaRates{};
    Square keys, queries;
    compare_tokens(head, start, keys, queries);
    float logs = warp_running_sum(rates.log_decay), all_logs = __shfl_sync(ALL_LANES, logs, RUN_TOKENS - 1);
    DeltaRun &run = delta.runs[blockIdx.x * delta.layer.value_heads + head.head];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        int row = Square::row_of(i), column = Square::column_of(i);
        float between = __shfl_sync(ALL_LANES, logs, row) - __shfl_sync(ALL_LANES, logs, column);
        float decay = column <= row ? __expf(between) : 0;
        systems[warp][row][column] = keys[i] * decay * __shfl_sync(ALL_LANES, rates.strength, row);
        reinterpret_cast<T *>(run.results[row])[column] = T(queries[i] * decay);
    }
    __syncwarp();
    if (lane >= RUN_TOKENS)
        return;
    invert_column(systems[warp], lane, rates.strength, reinterpret_cast<T *>(run.updates));
    run.decays_until[lane] = __expf(logs);
    run.decays_after[lane] = __expf(all_logs - logs);
}

/* ---- The rule. The grid is (value_size / BLOCK_VALUES, value heads, chunks). The elements of a value do not
 * depend on one another, and a warp has 16: they are the rows of all its squares. */

constexpr int BLOCK_VALUES = 16 * WARPS;
constexpr int KEY_SQUARES = MAX_RECURRENT_SIZE / 16;
constexpr int STAGES = 3;

/* What a block needs of one run. Rows are padded against bank conflicts; what does not exist is zeroes. */
template <typename T> struct alignas(16) Stage {
    T queries[RUN_TOKENS][MAX_RECURRENT_SIZE + PACK];
    T keys[RUN_TOKENS][MAX_RECURRENT_SIZE + PACK];
    T values[RUN_TOKENS][BLOCK_VALUES + PACK];
    DeltaRun run;

    /* Eight threads copy each token. */
    __device__ void fetch(const DeltaHead<T> &head, int start, const DeltaRun *solved) {
        int row = threadIdx.x / 8, column = threadIdx.x % 8 * PACK,
            token = min(start + row, head.sequence.row_count - 1);
        auto copy = [&](T *target, const T *vector, int first, int size) {
            copy_async(target, vector + min(first, size - PACK), token == start + row && first < size);
        };
#pragma unroll
        for (int first = 0; first < MAX_RECURRENT_SIZE; first += 8 * PACK) {
            copy(&queries[row][first + column], head.query(token), first + column, head.layer.key_size);
            copy(&keys[row][first + column], head.key(token), first + column, head.layer.key_size);
        }
        copy(&values[row][column], head.value(token), blockIdx.x * BLOCK_VALUES + column,
             head.layer.value_size);
        if (threadIdx.x < sizeof run / 16)
            copy_async(reinterpret_cast<uint4 *>(&run) + threadIdx.x,
                       reinterpret_cast<const uint4 *>(solved) + threadIdx.x, true);
    }
};

/* 16 columns of 16 rows, as the right side of a product: summed over its columns, or over its rows. */
template <typename Row> __device__ uint4 over_columns(const Row *rows, int first) {
    int lane = threadIdx.x % WARP;
    return load_matrices(&rows[lane % 8 + lane / 16 * 8][first + lane / 8 % 2 * 8]);
}

template <typename Row> __device__ uint4 over_rows(const Row *rows, int first) {
    int lane = threadIdx.x % WARP;
    return load_matrices_transposed(&rows[lane % 16][first + lane / 16 * 8]);
}

/* Takes the state through one run. The result has a column for each token. */
template <typename T> __device__ Square advance(Square (&state)[KEY_SQUARES], const Stage<T> &stage) {
    Square errors, results, updates;
#pragma unroll
    for (int i = 0; i < KEY_SQUARES; i++) {
        uint4 rounded = state[i].rounded<T>();
        errors.add_product<T>(rounded, over_columns(stage.keys, 16 * i));
        results.add_product<T>(rounded, over_columns(stage.queries, 16 * i));
    }
    errors.scale_columns(stage.run.decays_until);
    results.scale_columns(stage.run.decays_until);
#pragma unroll
    for (int i = 0; i < 8; i++)
        errors[i] = float(stage.values[Square::column_of(i)][threadIdx.x / WARP * 16 + Square::row_of(i)]) -
                    errors[i];
    updates.add_product<T>(errors.rounded<T>(), over_columns(stage.run.updates, 0));
    results.add_product<T>(updates.rounded<T>(), over_columns(stage.run.results, 0));

    updates.scale_columns(stage.run.decays_after);
    float decay = stage.run.decays_until[RUN_TOKENS - 1];
#pragma unroll
    for (int i = 0; i < KEY_SQUARES; i++) {
#pragma unroll
        for (int j = 0; j < 8; j++)
            state[i][j] *= decay;
        state[i].add_product<T>(updates.rounded<T>(), over_rows(stage.keys, 16 * i));
    }
    return results;
}

template <typename T>
__global__ void __launch_bounds__(THREADS)
    delta_chunks(const __grid_constant__ Delta delta, const __grid_constant__ DeltaSizes sizes,
                 const Step *step) {
    __shared__ Stage<T> stages[STAGES];
    int index = step->decode_count + blockIdx.z, own = blockIdx.x * BLOCK_VALUES + threadIdx.x / WARP * 16;
    wait_for_previous();
    if (index >= step->sequence_count)
        return;
    DeltaHead<T> head = {delta, sizes, step->sequences[index], (int)blockIdx.y};
    int run_count = blocks_for(head.sequence.row_count, RUN_TOKENS), heads = delta.layer.value_heads;
    const DeltaRun *runs = delta.runs + first_run(step, index) * heads + head.head;
    auto fetch = [&](int run) {
        if (run < run_count)
            stages[run % STAGES].fetch(head, run * RUN_TOKENS, runs + run * heads);
        commit_copies();
    };
    Square state[KEY_SQUARES];
    auto each_element = [&](int of_state, auto visit) {
#pragma unroll
        for (int i = 0; i < KEY_SQUARES * 8; i++)
            if (float *stored = head.element(of_state, own + Square::row_of(i % 8),
                                             i / 8 * 16 + Square::column_of(i % 8)))
                visit(state[i / 8][i % 8], *stored);
    };
    for (int run = 0; run < STAGES - 1; run++)
        fetch(run);
    each_element(head.sequence.state_before, [](float &held, float &stored) { held = stored; });

    for (int run = 0; run < run_count; run++) {
        await_copies<STAGES - 2>();
        __syncthreads(); /* this run is in, and everyone is done with the one before it */
        fetch(run + STAGES - 1);
        Square results = advance(state, stages[run % STAGES]);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int token = run * RUN_TOKENS + Square::column_of(i), element = own + Square::row_of(i);
            if (token < head.sequence.row_count && element < delta.layer.value_size)
                head.value(token)[element] = T(results[i]);
        }
    }
    each_element(head.sequence.state_after, [](float &held, float &stored) { stored = held; });
}

} // namespace

cudaError_t launch_solve_runs(Launch launch, Delta delta) {
    dim3 grid(delta_run_count(delta.out.rows), blocks_for(delta.layer.value_heads, WARPS));
    return with_type(delta.in.type, [&](auto element) {
        return enqueue(launch, {grid, THREADS}, solve_runs<decltype(element)>, delta, sizes_of(delta.layer),
                       launch.step);
    });
}

cudaError_t launch_delta_chunks(Launch launch, Delta delta) {
    dim3 grid(blocks_for(delta.layer.value_size, BLOCK_VALUES), delta.layer.value_heads, STEP_MAX_PREFILLS);
    return with_type(delta.in.type, [&](auto element) {
        return enqueue(launch, {grid, THREADS}, delta_chunks<decltype(element)>, delta, sizes_of(delta.layer),
                       launch.step);
    });
}
