/* GEMMs of many rows on mma.sync, for GPUs without wgmma.
 *
 * A block multiplies 8 tiles by one group of 64 or 128 rows. Both pass through shared memory a slab at a
 * time, and each warp takes two of the tiles with 64 of the rows. The grid is (groups, tiles / 8, chains):
 * where that leaves enough blocks, the last is 1, and a block walks all the chains. */
#include "operands.cuh"

namespace {

constexpr int TILES = 8;
constexpr int WARP_ROWS = 64;
constexpr int SLOTS = 3;
constexpr int ROW_BYTES = SLAB_COLUMNS * sizeof(uint16_t), ROW_PACKS = SLAB_COLUMNS / PACK;
constexpr int BLOCKS_EACH = 2; /* for each multiprocessor, at most, in split-K */

template <int ROWS> constexpr int THREADS = ROWS / WARP_ROWS *TILES / 2 * WARP;

/* A slot has the rows of activations, then the weights. Each row has its own order, against bank conflicts.
 */
__device__ uint32_t pack_offset(int row, int pack) {
    return row * ROW_BYTES + (pack ^ row % 8) * sizeof(uint4);
}

/* Where a block is in its chains. */
struct Walk {
    int chain, column = chain * CHUNK_COLUMNS;

    /* True if that was the chain's last slab. */
    __device__ bool advance(int chains, int columns) {
        column += SLAB_COLUMNS;
        if (column % CHUNK_COLUMNS == 0)
            column += (chains - 1) * CHUNK_COLUMNS;
        if (column < columns)
            return false;
        column = ++chain * CHUNK_COLUMNS;
        return true;
    }
};

template <typename T, DataType W>
__device__ void multiply_slab(float (&sums)[2][WARP_ROWS / 8][4], const TileReader<T, W> (&readers)[2],
                              uint32_t rows, uint32_t offset, int column, int row_count) {
    int lane = threadIdx.x % WARP;
    uint4 weights[2][SLAB_STEPS];
#pragma unroll
    for (int tile = 0; tile < 2; tile++) {
        Slab<T, W> slab;
        readers[tile].load(slab, offset, column, 0);
#pragma unroll
        for (int step = 0; step < SLAB_STEPS; step++)
            weights[tile][step] = slab.step(step);
    }
#pragma unroll
    for (int half = 0; half < WARP_ROWS; half += WARP_ROWS / 2) {
        if (half >= row_count)
            break;
#pragma unroll
        for (int step = 0; step < SLAB_STEPS; step += 2) {
#pragma unroll
            for (int row = half; row < half + WARP_ROWS / 2; row += 8) {
                uint4 in = load_matrices(rows + offset + pack_offset(row + lane % 8, 2 * step + lane / 8));
#pragma unroll
                for (int tile = 0; tile < 2; tile++) {
                    multiply_add<T>(sums[tile][row / 8], weights[tile][step], in.x, in.y);
                    multiply_add<T>(sums[tile][row / 8], weights[tile][step + 1], in.z, in.w);
                }
            }
        }
    }
}

template <typename T, DataType W, int ROWS>
__global__ void __launch_bounds__(THREADS<ROWS>)
    gemm_mma(const __grid_constant__ WeightBoxes boxes, const __grid_constant__ Gemm gemm, int chains,
             SplitScratch scratch) {
    constexpr int ROWS_APART = THREADS<ROWS> / ROW_PACKS, COPIES = ROWS / ROWS_APART, N = WARP_ROWS / 8;
    wait_for_previous();
    const RowGroup group = row_group(gemm, blockIdx.x, ROWS);
    if (group.count == 0)
        return;
    int warp = warp_index(), first_tile = blockIdx.y * TILES, own_tile = warp % (TILES / 2) * 2;
    int own_row = warp / (TILES / 2) * WARP_ROWS, slot_bytes = ROWS * ROW_BYTES + boxes.size();
    int end_chain = gridDim.z > 1 ? blockIdx.z + 1 : chains, packs = gemm.in.columns / PACK;
    uint32_t slots = shared_address(&shared_as<char>());

    int sources[COPIES]; /* missing rows repeat the last */
#pragma unroll
    for (int i = 0; i < COPIES; i++)
        sources[i] = packs * source_row(gemm, group.first + min(i * ROWS_APART + (int)threadIdx.x / ROW_PACKS,
                                                                group.count - 1));
    Walk fetched = {(int)blockIdx.z}, walk = fetched;
    auto fetch = [&](int slot) {
        if (fetched.chain < end_chain) {
            uint32_t target = slots + slot * slot_bytes;
            int pack = threadIdx.x % ROW_PACKS, along = fetched.column / PACK + pack;
#pragma unroll
            for (int i = 0; i < COPIES; i++)
                copy_async(target + pack_offset(i * ROWS_APART + threadIdx.x / ROW_PACKS, pack),
                           static_cast<const uint4 *>(gemm.in.data) + sources[i] + min(along, packs - 1),
                           along < packs);
            boxes.copy<BITS_IN<W>>(target + ROWS * ROW_BYTES, band_of(gemm, group.expert, first_tile, 0),
                                   band_of(gemm, group.expert, first_tile, 1), TILES, fetched.column, warp,
                                   THREADS<ROWS> / WARP);
            fetched.advance(chains, gemm.in.columns);
        }
        commit_copies();
    };
#pragma unroll 1
    for (int slot = 0; slot < SLOTS - 1; slot++)
        fetch(slot);

    const TileReader<T, W> readers[2] = {{boxes, slots + ROWS * ROW_BYTES, own_tile},
                                         {boxes, slots + ROWS * ROW_BYTES, own_tile + 1}};
    float sums[2][N][4] = {}, totals[2 * N][4] = {};
#pragma unroll 1
    for (int slot = 0; walk.chain < end_chain; slot = (slot + 1) % SLOTS) {
        await_copies<SLOTS - 2>();
        __syncthreads(); /* this slot is filled, and everyone is done with the one before it */
        fetch((slot + SLOTS - 1) % SLOTS);
        multiply_slab(sums, readers, slots + own_row * ROW_BYTES, slot * slot_bytes, walk.column,
                      group.count - own_row);
        if (walk.advance(chains, gemm.in.columns)) {
            add_chain(totals, reinterpret_cast<float(&)[2 * N][4]>(sums));
            clear(reinterpret_cast<float(&)[2 * N][4]>(sums));
        }
    }
    let_next_start();

    int index = blockIdx.y * gridDim.x + blockIdx.x;
    if (gridDim.z > 1)
        store_chain<THREADS<ROWS>>(totals, scratch, index, blockIdx.z, chains);
    if (gridDim.z > 1 && !merge_chains<THREADS<ROWS>>(totals, scratch, index, 1, chains))
        return;
#pragma unroll
    for (int tile = 0; tile < 2; tile++) {
        auto &own = reinterpret_cast<float(&)[N][4]>(totals[tile * N]);
        RowFactors<T, W>(gemm, group.expert, first_tile + own_tile + tile).apply(own);
        LaneEpilogue(gemm, group.expert, first_tile + own_tile + tile)
            .store<T>(gemm, own, group.first + own_row, group.first + group.count);
    }
}

} // namespace

cudaError_t prepare_gemm_mma(DataType type, DataType weight_type, Hardware hardware) {
    return with_weights(type, weight_type, [&](auto element, auto weights) {
        using T = decltype(element);
        constexpr DataType W = decltype(weights)::value;
        return allow_shared(gemm_mma<T, W, 64>, hardware.max_shared_bytes)
                   ?: allow_shared(gemm_mma<T, W, 128>, hardware.max_shared_bytes);
    });
}

cudaError_t launch_gemm_mma(Launch launch, Gemm gemm) {
    int rows = gemm.experts > 0 ? gemm.routes.group_rows : gemm.out.rows > 64 ? 128 : 64;
    int chains = chain_count(gemm);
    dim3 grid(group_count(gemm, rows), blocks_for(tile_count(gemm), TILES));
    int split_blocks = grid.x * grid.y * chains;
    if (split_blocks <= BLOCKS_EACH * launch.hardware.multiprocessors &&
        (size_t)split_blocks * rows * TILES * 2 * BAND_ROWS * sizeof(float) <= SPLIT_SCRATCH_BYTES)
        grid.z = chains;
    WeightBoxes boxes(gemm, TILES, SLAB_COLUMNS);
    Shape shape = {grid, rows == 64 ? THREADS<64> : THREADS<128>,
                   (size_t)SLOTS * (rows * ROW_BYTES + boxes.size())};
    return with_weights(gemm.in.type, gemm.weight.type, [&](auto element, auto weights) {
        using T = decltype(element);
        constexpr DataType W = decltype(weights)::value;
        return enqueue(launch, shape, rows == 64 ? gemm_mma<T, W, 64> : gemm_mma<T, W, 128>, boxes, gemm,
                       chains, launch.scratch);
    });
}
