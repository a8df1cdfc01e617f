/* Products of a few rows with quantised weights or with experts, where reading the weights is the whole cost.
 *
 * A block takes a tile of 8 pairs of weight rows at a time, and its warps share out the columns. Weights go
 * straight to registers, a round of them at once; the first round is asked for before the previous kernel has
 * ended. Even a lone row goes through the tensor cores: with 4 bits for each weight, the ordinary units could
 * not keep up with memory. */
#include "weights.cuh"

namespace {

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int BLOCKS_EACH = 2; /* that fit on a multiprocessor */
constexpr int SLOTS = 4;       /* each is 16 bytes in flight from both of a lane's weight rows */

extern __shared__ uint4 shared_memory[]; /* a lone row's activations */

/* A lane's share of its two weight rows. Two slots of four lanes cover one line of the cache. */
template <typename T, int BITS> struct Stream {
    static constexpr int PACKS = 16 / BITS;      /* in 16 bytes */
    static constexpr int COLUMNS = PACKS * PACK; /* likewise */
    static constexpr int ROUND_COLUMNS = SLOTS * WARPS * 4 * COLUMNS;

    Matrix<BITS> matrix;
    uint64_t policy = streaming_policy();
    const uint4 *row_weights[2] = {}; /* what fetch() reads from */
    const float *row_scales[2] = {};
    uint4 weights[SLOTS][2] = {};
    float scales[SLOTS][2] = {};

    __device__ static int column_of(int slot, int lane) {
        return ((slot / 2 * WARPS + threadIdx.x / WARP) * 8 + slot % 2 * 4 + lane % 4) * COLUMNS;
    }

    /* `first` is the first row of the expert, or 0. */
    __device__ void aim(int first, int tile, int distance) {
        int upper = upper_row(tile * 8, distance) + threadIdx.x % WARP / 4;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int row = first + min(upper + i * distance, matrix.tensor.rows - 1);
            row_weights[i] = reinterpret_cast<const uint4 *>(matrix.elements(row));
            row_scales[i] = matrix.scales(row);
        }
    }

    __device__ void fetch(int slot, unsigned first_column) {
        unsigned column = first_column + column_of(slot, threadIdx.x);
        bool real = column < (unsigned)matrix.tensor.columns;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            weights[slot][i] = stream_in(row_weights[i] + column / COLUMNS, real, policy);
            if (BITS < 16)
                scales[slot][i] = real ? __ldg(row_scales[i] + matrix.group_of(column)) : 0;
        }
    }

    /* `in` is the lane's row of activations. Beyond its end the weights are zeroes, so any column will do. */
    __device__ void multiply(float (&sums)[4], int slot, int first_column, const uint4 *in) const {
        in += (unsigned)min(first_column + column_of(slot, threadIdx.x), matrix.tensor.columns - COLUMNS) /
              PACK;
        Widener<T, BITS> upper(scales[slot][0]), lower(scales[slot][1]);
#pragma unroll
        for (int pack = 0; pack < PACKS; pack++)
            multiply_packs<T>(sums, upper(pack_in<BITS>(weights[slot][0], pack)),
                              lower(pack_in<BITS>(weights[slot][1], pack)), in[pack]);
    }
};

/* Every block works the norm out for itself. The row is read twice, since the weights fill the registers. */
template <typename T> __device__ void stage_normed(const AddNorm &add_norm, Pack<T> *staged) {
    int packs = add_norm.partial.columns / PACK;
    auto residual = [&](int index) {
        Pack<float> values = residual_before(add_norm, index);
        return add(values, static_cast<const Pack<T> *>(add_norm.partial.data)[index]);
    };
    float squares = 0;
#pragma unroll 2
    for (int index = threadIdx.x; index < packs; index += THREADS)
        squares += square_sum(residual(index));
    float scale = rsqrtf(block_sum(squares) / (float)add_norm.partial.columns + add_norm.norm.epsilon);
#pragma unroll 1
    for (int index = threadIdx.x; index < packs; index += THREADS) {
        Pack<float> values = residual(index);
        staged[index] =
            normalize<T>(values, scale, reinterpret_cast<const Pack<float> *>(add_norm.norm.weight)[index]);
        if (blockIdx.x == 0)
            static_cast<Pack<float> *>(add_norm.after.data)[index] = values;
    }
}

/* The lane's row of activations. Lanes beyond the last row repeat it, and their sums are dropped. */
template <typename T>
__device__ const uint4 *activations(const Thin &thin, int first_row, int rows, bool staged) {
    int packs = thin.in.columns / PACK;
    const uint4 *in = static_cast<const uint4 *>(thin.in.data) + (size_t)first_row * packs;
    if (!staged)
        return in + min((int)threadIdx.x % WARP / 4, rows - 1) * packs;
    if (thin.normalizes)
        stage_normed(thin.add_norm, (Pack<T> *)shared_memory);
#pragma unroll 4
    for (int index = threadIdx.x; !thin.normalizes && index < packs; index += THREADS)
        shared_memory[index] = in[index];
    __syncthreads();
    return shared_memory;
}

/* Adds up the warps' sums; thread 8r + p then ends pair p of row r. Two buffers take turns. */
template <typename T>
__device__ void finish(const Thin &thin, const float (&sums)[4], int rows, int upper, int distance, int turn,
                       const Rotation *rotations) {
    __shared__ float2 buffers[2][WARPS][NARROW_MAX_ROWS][8];
    auto &partials = buffers[turn % 2];
    int lane = threadIdx.x % WARP, row = threadIdx.x / 8, pair = threadIdx.x % 8;
    partials[threadIdx.x / WARP][lane % 4 * 2][lane / 4] = {sums[0], sums[2]};
    partials[threadIdx.x / WARP][lane % 4 * 2 + 1][lane / 4] = {sums[1], sums[3]};
    __syncthreads();
    if (row >= rows)
        return;
    float2 total = {};
    for (const auto &warp : partials)
        total = {total.x + warp[row][pair].x, total.y + warp[row][pair].y};
    end_pair<T>(thin, blockIdx.y + row, upper + pair, distance, total, rotations[pair]);
}

/* The grid is (blocks that take the tiles in turn, choices of experts or 1). With RoPE each has one tile. */
template <typename T, int BITS>
__global__ void __launch_bounds__(THREADS, BLOCKS_EACH)
    narrow_product(const __grid_constant__ Thin thin, const __grid_constant__ Grouping grouping, int distance,
                   bool staged, const Step *step) {
    int rows = thin.out.rows, in_row = 0, first_weight = 0;
    if (grouping.experts > 0) {
        /* The experts' first product lets the second start only after this, so both find the choices made. */
        if (thin.ending == ENDING_WITH_GATE)
            wait_for_previous();
        if ((int)blockIdx.y >= step->token_count * grouping.chosen)
            return wait_for_previous();
        rows = 1;
        in_row = blockIdx.y / grouping.sharing;
        first_weight = __ldcg(&grouping.routes.choices[blockIdx.y].expert) * thin.weight.rows;
    }
    Stream<T, BITS> stream = {{thin.weight}};
    stream.aim(first_weight, blockIdx.x, distance);
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot++)
        stream.fetch(slot, 0);
    let_next_start();
    __shared__ Rotation rotations[8];
    if (thin.ending == ENDING_WITH_ROPE && threadIdx.x < 8)
        rotations[threadIdx.x] =
            rotation_of(thin.attention, step, 0, blockIdx.x * 8 % distance + threadIdx.x);
    wait_for_previous();
    if (thin.normalizes && is_first_thread())
        cross(thin.counters, thin.mark);

    const uint4 *in = activations<T>(thin, in_row, rows, staged);
    int tiles = pair_count(thin) / 8, depth = thin.weight.columns;
    for (int tile = blockIdx.x, turn = 0; tile < tiles; tile += gridDim.x, turn++) {
        float sums[4] = {};
#pragma unroll 1
        for (int column = 0; column < depth; column += stream.ROUND_COLUMNS) {
            int next = column + stream.ROUND_COLUMNS;
            if (next >= depth && tile + (int)gridDim.x < tiles) {
                stream.aim(first_weight, tile + gridDim.x, distance);
                next = 0;
            }
#pragma unroll
            for (int slot = 0; slot < SLOTS; slot++) {
                if (column + stream.column_of(slot, 0) < depth)
                    stream.multiply(sums, slot, column, in);
                stream.fetch(slot, next);
            }
        }
        finish<T>(thin, sums, rows, upper_row(tile * 8, distance), distance, turn, rotations);
    }
}

/* A block takes a row. It does not let the next kernel start early: that one is not
 * ours, and may take its weights for constants. */
template <typename T, int BITS> __global__ void expand(uint4 *out, const __grid_constant__ Tensor weight) {
    wait_for_previous();
    Matrix<BITS> matrix = {weight};
    int packs = weight.columns / PACK;
#pragma unroll 4
    for (int pack = threadIdx.x; pack < packs; pack += THREADS) {
        Widener<T, BITS> widen(matrix.scales(blockIdx.x)[matrix.group_of(pack * PACK)]);
        out[(size_t)blockIdx.x * packs + pack] = widen(matrix.elements(blockIdx.x)[pack]);
    }
}

} // namespace

cudaError_t launch_narrow(Launch launch, Thin thin, Grouping grouping) {
    bool has_experts = grouping.experts > 0;
    bool staged = (has_experts || thin.in.rows == 1) && thin.in.columns <= NARROW_MAX_STAGED_COLUMNS;
    Shape shape = {dim3(pair_count(thin) / 8, has_experts ? thin.out.rows : 1), THREADS,
                   staged ? thin.in.columns * type_size(thin.in.type) : 0};
    /* Where tiles are many, blocks stay, which spares them the start and keeps their loads in flight. */
    unsigned room = BLOCKS_EACH * launch.hardware.multiprocessors;
    if (shape.grid.x * shape.grid.y > 2 * room && thin.ending != ENDING_WITH_ROPE)
        shape.grid.x = max(room / shape.grid.y, 1u);
    return with_weights(thin.in.type, thin.weight.type, [&](auto element, auto bits) {
        return enqueue(launch, shape, narrow_product<decltype(element), decltype(bits)::value>, thin,
                       grouping, pair_distance(thin), staged, launch.step);
    });
}

cudaError_t launch_expand(Launch launch, Tensor out, Tensor weight) {
    return with_type(out.type, [&](auto element) {
        using T = decltype(element);
        return enqueue(launch, {dim3(weight.rows), THREADS},
                       weight.type == TYPE_FP8 ? expand<T, 8> : expand<T, 4>, (uint4 *)out.data, weight);
    });
}
