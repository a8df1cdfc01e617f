/* Products of many rows with quantised weights or with experts, on the tensor cores.
 *
 * A block multiplies TILE_ROWS rows by TILE_WEIGHT_ROWS weight rows. Both pass through shared memory as they
 * are stored, and each warp widens its own quarter of the weights. With experts, a tile's rows are choices of
 * one expert, wherever they lie; a row's result does not depend on its place in the tile. Where the tiles are
 * too few to fill the GPU, blocks split the columns, and the last to arrive adds their sums in order. */
#include "weights.cuh"

namespace {

constexpr int THREADS = 4 * WARP;
constexpr int PAIRS = TILE_WEIGHT_ROWS / 2;
constexpr int PIECE_COLUMNS = GROUP_MULTIPLE; /* which share a scale */
constexpr int STAGE_COLUMNS = 2 * PIECE_COLUMNS;
constexpr int MOST_SPLITS = 8;
constexpr int LEAST_STAGES = 4; /* that are worth a split */

template <int BITS> constexpr int STAGES = BITS == 16 ? 3 : 4;

/* Two pieces of each row. Some rows swap theirs, so that a warp's read of one piece meets no bank conflict.
 */
template <int ROWS, int BITS> struct alignas(16) Pieces {
    Stored<BITS> packs[ROWS][8];

    __device__ Stored<BITS> &at(int row, int pack) {
        return packs[row][pack ^ row * BITS / 16 % 2 * 4];
    }
};

/* Of the weight rows, the first PAIRS are the upper ones of their pairs, and the others the lower ones. */
template <int BITS> struct Stage {
    Pieces<TILE_ROWS, 16> in;
    Pieces<TILE_WEIGHT_ROWS, BITS> weights;
    float scales[TILE_WEIGHT_ROWS][2];
};

template <int BITS> struct Shared {
    union {
        Stage<BITS> stages[STAGES<BITS>];
        float sums[TILE_ROWS][TILE_WEIGHT_ROWS + 4];
    };
    int out_rows[TILE_ROWS];
};

extern __shared__ uint4 shared_memory[];

/* Rows of the product, or places in one expert's list. */
struct Tile {
    int expert, first, count;
};

/* Tiles are numbered expert by expert, so those that read the same weights run together. Each warp looks for
 * itself. The count is 0 beyond the last tile. */
__device__ Tile find_tile(const Grouping &grouping, int index) {
    int lane = threadIdx.x % WARP;
    for (int first = 0; first < grouping.experts; first += WARP) {
        int count = first + lane < grouping.experts ? grouping.routes.counts[first + lane] : 0;
        int tiles = blocks_for(count, TILE_ROWS), end = warp_running_sum(tiles);
        if (unsigned reaching = __ballot_sync(ALL_LANES, index < end)) {
            int owner = __ffs(reaching) - 1;
            int skipped = (index - __shfl_sync(ALL_LANES, end - tiles, owner)) * TILE_ROWS;
            return {first + owner, skipped,
                    min(__shfl_sync(ALL_LANES, count, owner) - skipped, (int)TILE_ROWS)};
        }
        index -= __shfl_sync(ALL_LANES, end, WARP - 1);
    }
    return {};
}

/* A stage takes only part of a line of the cache from each row, so this has the rest of the line fetched. */
__device__ void copy_weights(void *shared, const void *global, bool real) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(real ? 16 : 0)
                 : "memory");
}

/* A thread's part in filling the stages. Columns beyond the last become zeroes, and so do missing rows of
 * activations; missing weight rows repeat the last. */
template <int BITS> struct Loader {
    static constexpr int IN_COPIES = TILE_ROWS * 8 / THREADS;
    static constexpr int ROW_COPIES = BITS / 2; /* of 16 bytes, for one weight row; a thread makes as many */

    Matrix<BITS> matrix;
    const uint4 *in[IN_COPIES];
    const Stored<BITS> *weights[ROW_COPIES];
    const float *scales[2];
    int row_count;

    __device__ Loader(const Thin &thin, const int *out_rows, int sharing, Tile tile, int distance)
        : matrix{thin.weight}, row_count(tile.count) {
        auto weight_row = [&](int index) {
            int row = upper_row(blockIdx.x * PAIRS + index % PAIRS, distance) + index / PAIRS * distance;
            return tile.expert * thin.weight.rows + min(row, thin.weight.rows - 1);
        };
#pragma unroll
        for (int i = 0; i < IN_COPIES; i++)
            in[i] = static_cast<const uint4 *>(thin.in.data) +
                    (size_t)(out_rows[(i * THREADS + threadIdx.x) / 8] / sharing) * (thin.in.columns / PACK);
#pragma unroll
        for (int i = 0; i < ROW_COPIES; i++)
            weights[i] = matrix.elements(weight_row((i * THREADS + threadIdx.x) / ROW_COPIES));
#pragma unroll
        for (int i = 0; i < 2; i++)
            scales[i] = matrix.scales(weight_row((i * THREADS + threadIdx.x) / 2));
    }

    __device__ void fetch(Stage<BITS> &stage, int first_column) const {
        int first = first_column / PACK, packs = matrix.tensor.columns / PACK;
#pragma unroll
        for (int i = 0; i < IN_COPIES; i++) {
            int row = (i * THREADS + threadIdx.x) / 8, pack = threadIdx.x % 8;
            bool real = first + pack < packs && row < row_count;
            copy_async(&stage.in.at(row, pack), in[i] + (real ? first + pack : 0), real);
        }
#pragma unroll
        for (int i = 0; i < ROW_COPIES; i++) {
            int row = (i * THREADS + threadIdx.x) / ROW_COPIES, pack = threadIdx.x % ROW_COPIES * (16 / BITS);
            bool real = first + pack < packs;
            copy_weights(&stage.weights.at(row, pack), weights[i] + (real ? first + pack : 0), real);
        }
        int piece = threadIdx.x % 2,
            column = min(first_column + piece * PIECE_COLUMNS, matrix.tensor.columns - 1);
#pragma unroll
        for (int i = 0; BITS < 16 && i < 2; i++)
            copy_word(&stage.scales[(i * THREADS + threadIdx.x) / 2][piece],
                      scales[i] + matrix.group_of(column / PIECE_COLUMNS * PIECE_COLUMNS));
    }
};

/* A warp's sums: for 2 times 8 pairs of weight rows, and each 8 rows of activations. */
using Sums = float[2][TILE_ROWS / 8][4];

__device__ int pair_of(int half) {
    return threadIdx.x / WARP * 16 + half * 8 + threadIdx.x % WARP / 4;
}

/* Takes the first ROWS rows of activations. */
template <typename T, int ROWS, int BITS> __device__ void multiply_stage(Sums &sums, Stage<BITS> &stage) {
#pragma unroll
    for (int piece = 0; piece < 2; piece++) {
        int pack = piece * 4 + threadIdx.x % 4;
        uint4 weights[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = pair_of(i / 2) + i % 2 * PAIRS;
            weights[i] =
                Widener<T, BITS>(BITS < 16 ? stage.scales[row][piece] : 1)(stage.weights.at(row, pack));
        }
#pragma unroll
        for (int rows = 0; rows < ROWS / 8; rows++) {
            uint4 in = Widener<T, 16>(1)(stage.in.at(rows * 8 + threadIdx.x % WARP / 4, pack));
            multiply_packs<T>(sums[0][rows], weights[0], weights[1], in);
            multiply_packs<T>(sums[1][rows], weights[2], weights[3], in);
        }
    }
}

/* Leaves the sums over this block's share of the columns in shared memory. */
template <typename T, int BITS>
__device__ void multiply_tile(Shared<BITS> &shared, const Loader<BITS> &loader) {
    int stage_count = blocks_for(loader.matrix.tensor.columns, STAGE_COLUMNS);
    int begin = stage_count * blockIdx.z / gridDim.z, end = stage_count * (blockIdx.z + 1) / gridDim.z;
    auto fetch = [&](int index) {
        if (index < end)
            loader.fetch(shared.stages[index % STAGES<BITS>], index * STAGE_COLUMNS);
        commit_copies();
    };
#pragma unroll 1
    for (int ahead = 0; ahead < STAGES<BITS> - 1; ahead++)
        fetch(begin + ahead);

    Sums sums = {};
#pragma unroll 1
    for (int index = begin; index < end; index++) {
        await_copies<STAGES<BITS> - 2>();
        __syncthreads(); /* this stage is in, and everyone is done with the one before it */
        fetch(index + STAGES<BITS> - 1);
        Stage<BITS> &stage = shared.stages[index % STAGES<BITS>];
        if (loader.row_count <= 16)
            multiply_stage<T, 16>(sums, stage);
        else if (loader.row_count <= 32)
            multiply_stage<T, 32>(sums, stage);
        else
            multiply_stage<T, TILE_ROWS>(sums, stage);
    }
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
        for (int rows = 0; rows < TILE_ROWS / 8; rows++)
#pragma unroll
            for (int i = 0; i < 4; i++)
                shared.sums[rows * 8 + threadIdx.x % 4 * 2 + i % 2][pair_of(half) + i / 2 * PAIRS] =
                    sums[half][rows][i];
    __syncthreads();
}

/* True in the one block that goes on, whose sums are then those over all columns. */
template <int BITS> __device__ bool merge_splits(Shared<BITS> &shared, int row_count, SplitScratch scratch) {
    constexpr int ROW_QUADS = TILE_WEIGHT_ROWS / 4, QUADS = TILE_ROWS * ROW_QUADS;
    int tile = blockIdx.y * gridDim.x + blockIdx.x;
    float4 *splits = reinterpret_cast<float4 *>(scratch.partials) + (size_t)tile * gridDim.z * QUADS;
    auto own = [&](int quad) -> float4 & {
        return reinterpret_cast<float4 *>(shared.sums[quad / ROW_QUADS])[quad % ROW_QUADS];
    };
    for (int quad = threadIdx.x; quad < row_count * ROW_QUADS; quad += THREADS)
        splits[blockIdx.z * QUADS + quad] = own(quad);
    if (!arrives_last(scratch.arrivals + tile, gridDim.z))
        return false;

#pragma unroll 2
    for (int quad = threadIdx.x; quad < row_count * ROW_QUADS; quad += THREADS) {
        float4 total = {};
#pragma unroll
        for (unsigned split = 0; split < MOST_SPLITS; split++) {
            float4 part = split < gridDim.z ? __ldcg(splits + split * QUADS + quad) : float4{};
            total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
        }
        own(quad) = total;
    }
    __syncthreads();
    return true;
}

template <typename T> __device__ void store_four(const Thin &thin, int row, int column, float4 values) {
    if (column >= thin.out.columns)
        return;
    if (const float *bias = thin.bias)
        values = {values.x + bias[column], values.y + bias[column + 1], values.z + bias[column + 2],
                  values.w + bias[column + 3]};
    size_t index = ((size_t)row * thin.out.columns + column) / 4;
    if (thin.out.type == TYPE_F32)
        static_cast<float4 *>(thin.out.data)[index] = values;
    else
        static_cast<uint2 *>(thin.out.data)[index] = {make_pair<T>(values.x, values.y),
                                                      make_pair<T>(values.z, values.w)};
}

/* A thread ends four neighbouring pairs of some rows. */
template <typename T, int BITS>
__device__ void finish(const Thin &thin, const Shared<BITS> &shared, int row_count, int distance) {
    constexpr int ROW_THREADS = PAIRS / 4;
    int pair = threadIdx.x % ROW_THREADS * 4, column = upper_row(blockIdx.x * PAIRS + pair, distance);
    for (int row = threadIdx.x / ROW_THREADS; row < row_count; row += THREADS / ROW_THREADS) {
        float4 upper = reinterpret_cast<const float4 &>(shared.sums[row][pair]);
        float4 lower = reinterpret_cast<const float4 &>(shared.sums[row][pair + PAIRS]);
        if (thin.ending == ENDING_WITH_GATE)
            upper = {silu(upper.x) * lower.x, silu(upper.y) * lower.y, silu(upper.z) * lower.z,
                     silu(upper.w) * lower.w};
        else
            store_four<T>(thin, shared.out_rows[row], column + distance, lower);
        store_four<T>(thin, shared.out_rows[row], column, upper);
    }
}

/* The grid is (tiles of weight rows, tiles of rows, splits of the columns). */
template <typename T, int BITS>
__global__ void __launch_bounds__(THREADS, 3)
    tiled_product(const __grid_constant__ Thin thin, const __grid_constant__ Grouping grouping, int distance,
                  SplitScratch scratch) {
    Shared<BITS> &shared = reinterpret_cast<Shared<BITS> &>(shared_memory);
    wait_for_previous();
    bool has_experts = grouping.experts > 0;
    int first = blockIdx.y * TILE_ROWS;
    Tile tile = has_experts ? find_tile(grouping, blockIdx.y)
                            : Tile{0, first, min(thin.out.rows - first, (int)TILE_ROWS)};
    if (tile.count == 0)
        return;
    if (threadIdx.x < TILE_ROWS) {
        int place = tile.first + min((int)threadIdx.x, tile.count - 1);
        shared.out_rows[threadIdx.x] =
            has_experts ? grouping.routes.lists[tile.expert * grouping.routes.list_capacity + place] : place;
    }
    __syncthreads();

    multiply_tile<T>(shared,
                     Loader<BITS>(thin, shared.out_rows, has_experts ? grouping.sharing : 1, tile, distance));
    let_next_start();
    if (gridDim.z == 1 || merge_splits(shared, tile.count, scratch))
        finish<T>(thin, shared, tile.count, distance);
}

} // namespace

cudaError_t prepare_tiled(DataType type) {
    return with_type(type, [](auto element) {
        using T = decltype(element);
        cudaError_t status = allow_shared(tiled_product<T, 16>, sizeof(Shared<16>));
        status = status ?: allow_shared(tiled_product<T, 8>, sizeof(Shared<8>));
        return status ?: allow_shared(tiled_product<T, 4>, sizeof(Shared<4>));
    });
}

cudaError_t launch_tiled(Launch launch, Thin thin, Grouping grouping, SplitScratch scratch) {
    dim3 grid(blocks_for(pair_count(thin), PAIRS), blocks_for(thin.out.rows, TILE_ROWS));
    if (grouping.experts > 0) {
        grid.y += min(grouping.experts, thin.out.rows); /* each expert's last tile may be almost empty */
    } else {
        int room = TILED_BLOCKS_EACH * launch.hardware.multiprocessors / (int)(grid.x * grid.y);
        grid.z = max(min(min(room, MOST_SPLITS), thin.weight.columns / STAGE_COLUMNS / LEAST_STAGES), 1);
    }
    return with_weights(thin.in.type, thin.weight.type, [&](auto element, auto bits) {
        constexpr int BITS = decltype(bits)::value;
        return enqueue(launch, {grid, THREADS, sizeof(Shared<BITS>)}, tiled_product<decltype(element), BITS>,
                       thin, grouping, pair_distance(thin), scratch);
    });
}
