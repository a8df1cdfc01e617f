/* The GEMV and skinny GEMMs with FP8 activations, and the kernel that quantises rows for any GEMM.
 *
 * It works as ../gemv.cu does, but on wgmma, since mma.sync rounds FP8 sums in another way. The warps of a
 * warpgroup share their activations, so they have the same chain of four tiles. A block quantises a row or
 * two by itself; more come by TMA. */
#include "device/cuda/kernels/gemm/gemv.cuh"
#include "device/cuda/kernels/math/quantise.cuh"
#include "fp8_chunk.cuh"

namespace {

constexpr int WARPGROUPS = NORM_THREADS / WARPGROUP, GROUP_TILES = WARPGROUP / WARP;
static_assert(FP8_MAX_CHAINS <= WARPGROUPS);
static_assert(GEMV_NORM_MAX_ROWS == 2, "the kernel with N = 1 makes one row or two");

/* It is followed by the slots, each of activations and then weights, by made rows, and by the chains' sums.
 */
struct alignas(ATOM_BYTES) Header {
    Pipeline pipeline;
    WarpSquares squares[GEMV_NORM_MAX_ROWS];
    uint32_t maxima[GEMV_NORM_MAX_ROWS][CONSUMER_WARPS];
    float scales[GEMV_NORM_MAX_ROWS];
};

struct Plan : GemvPlan {
    CUtensorMap in; /* a box is a stage, as an atom for each chunk and 8 rows */
    int warps;      /* that multiply */
    int rows_bytes; /* of a slot; 0 where the block makes its rows */
};

__device__ void feed_rows(const Gemm &gemm, const Plan &plan, Header &header) {
    header.pipeline.feed_rows(gemm, plan, [&](const Job &, int column, int slot, int) {
        arrive_expecting(header.pipeline.has_rows[slot], plan.rows_bytes);
        tma_load(shared_address(&header + 1) + slot * plan.slot_bytes, plan.in, {0, column / CHUNK_COLUMNS},
                 header.pipeline.has_rows[slot], cache_policy(false));
    });
}

/* Made rows lie as [16 columns][rows][16 bytes]. wgmma takes the bytes after them for six or seven more rows,
 * whose results nobody reads. */
template <typename T> __device__ void make_rows(const Gemm &gemm, const Plan &plan, Header &header) {
    constexpr int CHUNK_PACKS = CHUNK_COLUMNS / PACK;
    static_assert(GEMV_NORM_MAX_COLUMNS == 2 * PACK * NORM_THREADS);
    const int packs = gemm.in.columns / PACK;
    uint2 *made = reinterpret_cast<uint2 *>(reinterpret_cast<char *>(&header) + plan.made_offset);
    auto take_for = [&](int row) {
        return
            [=, &plan](int pack, uint2 bytes) { made[(pack / 2 * plan.rows + row) * 2 + pack % 2] = bytes; };
    };
    auto end_row = [&](int row, float scale) {
        if (int pack = packs + threadIdx.x; pack < blocks_for(packs, CHUNK_PACKS) * CHUNK_PACKS)
            take_for(row)(pack, {});
        if (threadIdx.x == 0)
            header.scales[row] = scale;
    };
    if (gemm.normalizes) {
        const RowNorm<T, 2> norm(gemm.add_norm);
        wait_for_previous();
#pragma unroll 1
        for (int row = 0; row < plan.rows; row++) {
            const auto normed = norm.run(row, writes_norm(), header.squares[row]);
            auto each = [&](auto visit) { norm.each(normed.packs, visit); };
            end_row(row, quantise_row<T>(header.maxima[row], each, take_for(row)));
        }
    } else {
        wait_for_previous();
#pragma unroll 1
        for (int row = 0; row < plan.rows; row++)
            end_row(row, quantise_row<T>(header.maxima[row], StoredRow<T>(gemm.in, row), take_for(row)));
    }
    publish_to_wgmma();
    meet(NORM_THREADS);
    if (gemm.normalizes)
        mark_norm(gemm);
}

/* The warps of chain 0 get the totals. */
template <int N>
__device__ void add_chains(float (&sums)[N][4], const Plan &plan, Header &header, int chain) {
    LaneSums<N> *own = own_sums<N>(plan, &header);
    *own = reinterpret_cast<LaneSums<N> &>(sums);
    meet(plan.warps * WARP, 2);
    for (int other = 1; chain == 0 && other < plan.chains; other++)
        add_chain(sums, own[other * WARPGROUP].of);
    meet(plan.warps * WARP, 2); /* the next job may overwrite them */
}

/* MADE is the number of rows that the block has made, if it has. */
template <typename T, int N, int MADE>
__device__ void consume(const Gemm &gemm, const Plan &plan, Header &header, int warp) {
    const int chain = warp / GROUP_TILES % plan.chains;
    const int tile = warp / GROUP_TILES / plan.chains * GROUP_TILES + warp % GROUP_TILES;
    const uint32_t slots = shared_address(&header + 1);
    const TileReader<T, TYPE_FP8> reader(plan.boxes, slots + plan.rows_bytes, min(tile, plan.tiles - 1));
    const uint64_t rows = MADE ? describe_cores(shared_address(&header) + plan.made_offset, 16 * MADE)
                               : describe(slots, ATOM_BYTES);
    const Strides strides(gemm, plan);
    Cursor at;
    for (int index = blockIdx.x; index < plan.jobs; index += gridDim.x) {
        const Job job(gemm, plan, index);
        float sums[N][4] = {}, products[N][4] = {};
        const int refilled_end = strides.refilled_end(index + (int)gridDim.x >= plan.jobs);
#pragma unroll 1
        for (int first = 0; first < strides.columns; first += strides.stage, at.advance(strides.slots)) {
            uint32_t offset = at.slot * strides.slot_bytes;
            int end = min(strides.stage, strides.columns - first);
            header.pipeline.await(at, !MADE);
#pragma unroll 1
            for (int column = chain * CHUNK_COLUMNS; column < end; column += strides.chain) {
                Fp8Chunk<T> chunk;
                chunk.load(reader, offset, first, column);
                uint32_t along = MADE ? (first + column) * MADE : offset + column * 8 * N;
                chunk.multiply(products, moved(rows, along), MADE ? 32 * MADE : 32);
                chunk.add(sums, products);
            }
            header.pipeline.release(at, first < refilled_end);
        }
        if (plan.chains > 1)
            add_chains(sums, plan, header, chain);
        if (chain == 0 && tile < job.tiles) {
            scale_rows(sums, MADE ? header.scales : gemm.fp8.scales, plan.rows);
            LaneEpilogue(gemm, 0, job.first_tile + tile).store<T>(gemm, sums, 0, plan.rows);
        }
    }
}

/* The bound is for more threads than it has, which leaves registers for a block of attention beside it. */
template <typename T, int N>
__global__ void __launch_bounds__(1024, 1)
    gemv_fp8(const __grid_constant__ Plan plan, const __grid_constant__ Gemm gemm) {
    Header &header = shared_as<Header>();
    header.pipeline.init(1, plan.warps, true);
    if (threadIdx.x == NORM_THREADS)
        plan.prefetch_maps<8>();
    else if (threadIdx.x == NORM_THREADS + WARP)
        prefetch_map(plan.in);
    __syncthreads();
    let_next_start();
    const int warp = warp_index();
    if (threadIdx.x == NORM_THREADS)
        header.pipeline.feed_weights_by_tma<8>(gemm, plan, shared_address(&header + 1) + plan.rows_bytes);
    else if (threadIdx.x == NORM_THREADS + WARP)
        feed_rows(gemm, plan, header);
    if (N == 1 && warp < CONSUMER_WARPS && plan.rows_bytes == 0)
        make_rows<T>(gemm, plan, header);
    if (warp >= plan.warps)
        return;
    if (N > 1 || plan.rows_bytes > 0)
        consume<T, N, 0>(gemm, plan, header, warp);
    else if (plan.rows == 1)
        consume<T, N, 1>(gemm, plan, header, warp);
    else
        consume<T, N, GEMV_NORM_MAX_ROWS>(gemm, plan, header, warp);
}

template <typename T>
__global__ void __launch_bounds__(NORM_THREADS) quantise(const __grid_constant__ Tensor in, Fp8Rows fp8) {
    let_next_start();
    wait_for_previous();
    quantise_into<T>(fp8, in.columns, StoredRow<T>(in, blockIdx.x));
}

/* Returns the size of a block's shared memory. */
int lay_out(Plan &plan, const Gemm &gemm, const Hardware &hardware) {
    plan.rows = gemm.in.rows;
    plan.chains = chain_count(gemm);
    plan_jobs(plan, tile_count(gemm), 1, 1, WARPGROUPS / plan.chains * GROUP_TILES, hardware.multiprocessors);
    plan.warps = blocks_for(plan.tiles, GROUP_TILES) * GROUP_TILES * plan.chains;
    const bool makes_rows = gemv_fp8_makes_rows(gemm.in);
    const int eights = blocks_for(plan.rows, 8), chunk_rows_bytes = makes_rows ? 0 : eights * ATOM_BYTES;
    const int made_bytes = makes_rows ? plan.rows * fp8_pitch(gemm.in.columns) + CORE_BYTES : 0;
    const int sums_bytes = plan.chains > 1 ? plan.warps * WARP * eights * sizeof(float4) : 0;
    const int fixed_bytes = sizeof(Header) + made_bytes + sums_bytes, room = USUAL_PART - fixed_bytes;

    /* The largest stage that leaves a slot to spare, unless that is a lone chunk, and then stages of one
     * size. */
    int chunk_bytes = plan.tiles * 2 * (band_bytes(8, CHUNK_COLUMNS) + BAND_SCALE_BYTES) + chunk_rows_bytes;
    int most = min(max(room / (LEAST_SLOTS + 1) / chunk_bytes, min(room / LEAST_SLOTS / chunk_bytes, 2)),
                   BOX_BYTES / band_bytes(8, CHUNK_COLUMNS));
    int chain_chunks = blocks_for(blocks_for(gemm.in.columns, CHUNK_COLUMNS), plan.chains);
    int chunks = plan.chains * blocks_for(chain_chunks, blocks_for(chain_chunks, max(most / plan.chains, 1)));
    plan.stage_columns = chunks * CHUNK_COLUMNS;
    plan.boxes = WeightBoxes(gemm, plan.tiles, plan.stage_columns);
    plan.rows_bytes = chunks * chunk_rows_bytes;
    plan.slot_bytes = blocks_for(plan.rows_bytes + plan.boxes.size(), ATOM_BYTES) * ATOM_BYTES;
    plan.slots = min(max(room / plan.slot_bytes, LEAST_SLOTS), MOST_SLOTS);
    plan.pace = pace_for(plan, gemm, makes_rows);
    plan.made_offset = sizeof(Header) + plan.slots * plan.slot_bytes;
    plan.sums_offset = plan.made_offset + made_bytes;
    return max(plan.sums_offset + sums_bytes, HALF);
}

} // namespace

cudaError_t prepare_gemv_fp8(DataType type, DataType, Hardware hardware) {
    return with_type(type, [&](auto element) {
        using T = decltype(element);
        return allow_shared(gemv_fp8<T, 1>, hardware.max_shared_bytes) ?: allow_shared(gemv_fp8<T, 2>, hardware.max_shared_bytes) ?: load_now(quantise<T>);
    });
}

cudaError_t launch_gemv_fp8(Launch launch, Gemm gemm) {
    const Hardware &hardware = launch.hardware;
    Plan plan = {};
    size_t shared_bytes = lay_out(plan, gemm, hardware), pitch = fp8_pitch(gemm.in.columns);
    if (!plan.map_weights(hardware) ||
        !map_tensor(hardware, &plan.in, gemm.fp8.elements,
                    {{CHUNK_COLUMNS, 1, CHUNK_COLUMNS},
                     {(size_t)plan.rows, pitch, blocks_for(plan.rows, 8) * 8},
                     {pitch / CHUNK_COLUMNS, CHUNK_COLUMNS, plan.stage_columns / CHUNK_COLUMNS}},
                    true))
        return cudaErrorInvalidValue;
    Shape shape = {dim3(min(plan.jobs, hardware.multiprocessors)),
                   NORM_THREADS + (plan.rows_bytes > 0 ? 2 : 1) * WARP, shared_bytes};
    return with_type(gemm.in.type, [&](auto element) {
        using T = decltype(element);
        return enqueue(launch, shape, plan.rows > 8 ? gemv_fp8<T, 2> : gemv_fp8<T, 1>, plan, gemm);
    });
}

cudaError_t launch_quantise(Launch launch, Tensor in, Fp8Rows fp8) {
    return with_type(in.type, [&](auto element) {
        return enqueue(launch, {dim3(in.rows), NORM_THREADS}, quantise<decltype(element)>, in, fp8);
    });
}
