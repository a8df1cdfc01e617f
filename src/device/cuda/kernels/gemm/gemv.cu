/* The GEMV, and skinny GEMMs of up to 16 rows: the steps of a few streams, where reading weights is the cost.
 *
 * There is one block for each multiprocessor, and the blocks take jobs in turn: some neighbouring tiles, with
 * one group of rows. Each consumer warp has one chain of one tile. Feeder warps bring weights and
 * activations, a stage at a time, into a pipeline of slots: by TMA on Hopper, and by cp.async elsewhere.
 * Instead of fetching activations, a block may make them itself from the residual.
 *
 * Weights are on their way before the previous kernel has ended, which keeps memory busy in between. */
#include "gemv.cuh"

namespace {

constexpr int COPYING_WARPS = 4; /* feeders of each kind, without TMA */
constexpr int MOST_THREADS = NORM_THREADS + 2 * COPYING_WARPS * WARP;
constexpr int DEQUANTISING_WARPS = MOST_THREADS / WARP - 2; /* with TMA's two feeders */

/* Each begins at a multiple of 128 bytes: this, the slots, activations that the block makes, and the chains'
 * sums. */
struct alignas(128) Header {
    Pipeline pipeline;
    Barrier has_made; /* its rows, for consumers that take no part in that */
    WarpSquares squares[GEMV_NORM_MAX_ROWS];
};

struct Plan : GemvPlan {
    bool uses_tma;
    int first_feeder; /* thread */
    int pitch;        /* of a row of activations; padded against bank conflicts */
};

/* ---- The feeders */

__device__ uint4 zeroes[CHUNK_COLUMNS / PACK]; /* which fill up a row's last chunk */

__device__ uint32_t slot_address(const Plan &plan, Header &header, int slot) {
    return shared_address(&header + 1) + slot * plan.slot_bytes;
}

template <int BITS> __device__ void feed_by_tma(const Gemm &gemm, const Plan &plan, Header &header) {
    Pipeline &pipeline = header.pipeline;
    const int own = threadIdx.x - plan.first_feeder;
    if (own == 0) {
        pipeline.feed_weights_by_tma<BITS>(gemm, plan, slot_address(plan, header, 0));
    } else if (own >= WARP) {
        pipeline.feed_rows(gemm, plan, [&](const Job &job, int column, int slot, int source) {
            const int row = own - WARP, columns = min(plan.stage_columns, gemm.in.columns - column);
            const int bytes = columns * sizeof(uint16_t),
                      missing = (-columns & (CHUNK_COLUMNS - 1)) * sizeof(uint16_t);
            const uint32_t target = slot_address(plan, header, slot) + plan.boxes.size() + row * plan.pitch;
            if (row == 0)
                arrive_expecting(pipeline.has_rows[slot], job.group.count * (bytes + missing));
            __syncwarp();
            if (row < job.group.count)
                tma_load(target,
                         static_cast<const uint16_t *>(gemm.in.data) + (size_t)source * gemm.in.columns +
                             column,
                         bytes, pipeline.has_rows[slot]);
            if (row < job.group.count && missing > 0)
                tma_load(target + bytes, zeroes, missing, pipeline.has_rows[slot]);
        });
    }
}

template <int BITS> __device__ void feed_by_copies(const Gemm &gemm, const Plan &plan, Header &header) {
    Pipeline &pipeline = header.pipeline;
    const int warp = (threadIdx.x - plan.first_feeder) / WARP;
    if (warp < COPYING_WARPS) {
        pipeline.feed_weights(gemm, plan, [&](const Job &job, int column, int slot) {
            plan.boxes.copy<BITS>(slot_address(plan, header, slot), job.band(gemm, 0), job.band(gemm, 1),
                                  job.tiles, column, warp, COPYING_WARPS);
            pipeline.has_weights[slot].arrive_after_copies();
        });
    } else {
        pipeline.feed_rows(gemm, plan, [&](const Job &job, int column, int slot, int source) {
            const uint32_t target = slot_address(plan, header, slot) + plan.boxes.size();
            for (int row = warp - COPYING_WARPS; row < job.group.count; row += COPYING_WARPS) {
                const uint16_t *first = static_cast<const uint16_t *>(gemm.in.data) + column +
                                        (size_t)__shfl_sync(ALL_LANES, source, row) * gemm.in.columns;
                for (int at = threadIdx.x % WARP * PACK; at < plan.stage_columns; at += WARP * PACK) {
                    bool is_real = column + at < gemm.in.columns;
                    copy_async(target + row * plan.pitch + at * sizeof(uint16_t), first + (is_real ? at : 0),
                               is_real);
                }
            }
            pipeline.has_rows[slot].arrive_after_copies();
        });
    }
    /* A thread that ended would take its arrivals with it. */
    commit_copies();
    await_copies<0>();
}

/* ---- The consumers. N is the number of 8 rows that they take. */

template <typename T> __device__ void make_rows(const Gemm &gemm, const Plan &plan, Header &header) {
    constexpr int CHUNK_PACKS = CHUNK_COLUMNS / PACK;
    auto made = [&](int row, int pack) -> Pack<T> & {
        return reinterpret_cast<Pack<T> *>(reinterpret_cast<char *>(&header) + plan.made_offset +
                                           row * plan.pitch)[pack];
    };
    RowNorm<T, GEMV_NORM_MAX_COLUMNS / PACK / NORM_THREADS> norm(gemm.add_norm);
    int row = threadIdx.x / CHUNK_PACKS, beyond = norm.packs + threadIdx.x % CHUNK_PACKS;
    if (row < gemm.in.rows && beyond < blocks_for(norm.packs, CHUNK_PACKS) * CHUNK_PACKS)
        made(row, beyond) = {}; /* the rest of the last chunk */
    wait_for_previous();
#pragma unroll 1
    for (row = 0; row < gemm.in.rows; row++) {
        const auto normed = norm.run(row, writes_norm(), header.squares[row]);
        norm.each(normed.packs, [&](int pack, const Pack<T> &values) { made(row, pack) = values; });
    }
}

/* One bar.sync of all consumers would do, but racecheck then reports hazards now and then. */
__device__ void await_made_rows(Header &header, int warp, int warps) {
    if (warp < NORM_WARPS)
        meet(NORM_THREADS);
    if (warps > NORM_WARPS) {
        if (warp < NORM_WARPS)
            header.has_made.arrive();
        else
            header.has_made.await(0);
    }
}

/* `rows` are the addresses that the lane gives ldmatrix for the chunk's first 32 columns, less `rows_offset`.
 */
template <bool HAS_ONE_SCALE, typename T, DataType W, int N>
__device__ void multiply_chunk(float (&sums)[N][4], const TileReader<T, W> &tile, uint32_t offset, int first,
                               int column, const uint32_t (&rows)[N], uint32_t rows_offset) {
    /* Loads come first, as far as there are registers for them, since few warps are there to hide their wait.
     */
    constexpr int AT_ONCE = IS_FP4<W> || (BITS_IN<W> < 16 && HAS_ONE_SCALE) ? 2 : 1;
    Slab<T, W> weights[AT_ONCE] = {};
    if (HAS_ONE_SCALE)
        tile.load_scales(weights[0].scales[0], offset, first, column);
#pragma unroll
    for (int done = 0; done < CHUNK_COLUMNS; done += AT_ONCE * SLAB_COLUMNS) {
        uint4 in[AT_ONCE * SLAB_STEPS / 2][N];
#pragma unroll
        for (int slab = 0; slab < AT_ONCE; slab++) {
            if (HAS_ONE_SCALE)
                tile.load_elements(weights[slab], offset, column + done + slab * SLAB_COLUMNS);
            else
                tile.load(weights[slab], offset, first, column + done + slab * SLAB_COLUMNS);
#pragma unroll
            for (int i = 0; HAS_ONE_SCALE && i < 4; i++)
                weights[slab].scales[i / 2][i % 2] = weights[0].scales[0][i % 2];
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE * SLAB_STEPS / 2 * N; i++)
            in[i / N][i % N] = load_matrices(rows[i % N] + rows_offset + (done + i / N * 32) * sizeof(T));
#pragma unroll
        for (int step = 0; step < AT_ONCE * SLAB_STEPS; step++) {
            uint4 operand = weights[step / SLAB_STEPS].step(step % SLAB_STEPS);
#pragma unroll
            for (int n = 0; n < N; n++)
                multiply_add<T>(sums[n], operand, step % 2 ? in[step / 2][n].z : in[step / 2][n].x,
                                step % 2 ? in[step / 2][n].w : in[step / 2][n].y);
        }
    }
}

/* The warps of a tile are neighbours. The first gets the totals. */
template <int N>
__device__ void add_chains(float (&sums)[N][4], const Plan &plan, Header &header, int warp, int tile) {
    LaneSums<N> *own = own_sums<N>(plan, &header);
    *own = reinterpret_cast<LaneSums<N> &>(sums);
    meet(plan.chains * WARP, 2 + tile);
    for (int chain = 1; warp == tile * plan.chains && chain < plan.chains; chain++)
        add_chain(sums, own[chain * WARP].of);
}

template <typename T, DataType W, int N, bool HAS_ONE_SCALE>
__device__ void consume(const Gemm &gemm, const Plan &plan, Header &header, int warp, int tile,
                        const TileReader<T, W> &reader) {
    int chain = warp - tile * plan.chains, lane = threadIdx.x % WARP;
    uint32_t slots = shared_address(&header + 1);
    uint32_t first_row =
        gemm.normalizes ? shared_address(&header) + plan.made_offset : slots + plan.boxes.size();
    const Strides strides(gemm, plan);
    const bool are_made = held(gemm.normalizes);
    Cursor at;
    for (Jobs jobs(gemm, plan); jobs.remain();) {
        const Job job = jobs.take();
        LaneEpilogue epilogue(gemm, job.group.expert, job.first_tile + tile);
        RowFactors<T, W> factors(gemm, job.group.expert, job.first_tile + tile);
        uint32_t rows[N]; /* missing rows repeat the last */
#pragma unroll
        for (int n = 0; n < N; n++)
            rows[n] = first_row + min(8 * n + lane % 8, job.group.count - 1) * plan.pitch +
                      lane / 8 * sizeof(uint4);

        float sums[N][4] = {};
        const int refilled_end = strides.refilled_end(!jobs.remain());
        /* Of the chain's next chunk, from the stage's first. */
        int column = tile < job.tiles ? chain * CHUNK_COLUMNS : gemm.in.columns;
#pragma unroll 1
        for (int first = 0; first < strides.columns; first += strides.stage, at.advance(strides.slots)) {
            uint32_t offset = at.slot * strides.slot_bytes,
                     rows_offset = are_made ? first * sizeof(T) : offset;
            int end = min(strides.stage, strides.columns - first);
            header.pipeline.await(at, !are_made);
#pragma unroll 1
            for (; column < end; column += strides.chain)
                multiply_chunk<HAS_ONE_SCALE>(sums, reader, offset, first, column, rows,
                                              rows_offset + column * sizeof(T));
            header.pipeline.release(at, first < refilled_end);
            column -= strides.stage;
        }
        if (plan.chains > 1)
            add_chains(sums, plan, header, warp, tile);
        factors.apply(sums);
        if (chain == 0 && tile < job.tiles)
            epilogue.store<T>(gemm, sums, job.group.first, job.group.first + job.group.count);
        if (plan.chains > 1 && jobs.remain())
            meet(plan.chains * WARP, 2 + tile); /* the sums have been read */
    }
}

/* The bound is for more threads than most launches have, which leaves registers for the kernel beside it. */
template <typename T, DataType W, int N>
__global__ void __launch_bounds__(N == 1 ? 1024 : MOST_THREADS, 1)
    gemv(const __grid_constant__ Plan plan, const __grid_constant__ Gemm gemm) {
    constexpr int BITS = BITS_IN<W>;
    Header &header = shared_as<Header>();
    int warp = warp_index(), warps = plan.tiles * plan.chains;
    header.pipeline.init(plan.uses_tma ? 1 : COPYING_WARPS * WARP, warps, plan.uses_tma);
    if (threadIdx.x == 2 * WARP)
        header.has_made.init(NORM_THREADS);
    if ((int)threadIdx.x == plan.first_feeder && plan.uses_tma)
        plan.prefetch_maps<BITS>();
    __syncthreads();
    /* The experts' first GEMM lets the second start only after this, so both find the routes made. */
    if (gemm.reads_sources)
        wait_for_previous();
    let_next_start();

    if (warp * WARP >= plan.first_feeder)
        return plan.uses_tma ? feed_by_tma<BITS>(gemm, plan, header)
                             : feed_by_copies<BITS>(gemm, plan, header);
    int tile = warp / plan.chains;
    TileReader<T, W> reader(plan.boxes, shared_address(&header + 1), tile);
    asm volatile("" : "+r"(tile));
    reader.pin();
    if (gemm.normalizes) {
        if (warp < NORM_WARPS)
            make_rows<T>(gemm, plan, header);
        await_made_rows(header, warp, warps);
        mark_norm(gemm);
    }
    if (warp < warps && !IS_FP4<W> && (BITS == 16 || gemm.weight.group % CHUNK_COLUMNS == 0))
        consume<T, W, N, true>(gemm, plan, header, warp, tile, reader);
    else if (warp < warps)
        consume<T, W, N, false>(gemm, plan, header, warp, tile, reader);
}

/* ---- Planning */

int pitch_for(int columns) {
    return columns * sizeof(uint16_t) + sizeof(uint4);
}

int aligned(int bytes) {
    return blocks_for(bytes, 128) * 128;
}

void plan_stage(Plan &plan, const Gemm &gemm, int chunks, int room) {
    plan.stage_columns = chunks * CHUNK_COLUMNS;
    plan.boxes = WeightBoxes(gemm, plan.tiles, plan.stage_columns);
    plan.slot_bytes = plan.boxes.size();
    if (!gemm.normalizes) {
        plan.pitch = pitch_for(plan.stage_columns);
        plan.slot_bytes += aligned(plan.rows * plan.pitch);
    }
    plan.slots = min(room / plan.slot_bytes, MOST_SLOTS);
}

/* Of shared memory. That of 4-bit weights leaves room for a GEMV in its gap. */
int part_for(const Gemm &gemm) {
    return gemm.fills_gap ? 98 << 10 : gemm.weight.type == TYPE_INT4 ? 128 << 10 : USUAL_PART;
}

/* Returns the size of a block's shared memory. */
int lay_out(Plan &plan, const Gemm &gemm, const Hardware &hardware) {
    constexpr int STAGE_BYTES = 48 << 10;
    int groups = group_count(gemm, GEMV_MAX_ROWS), tiles = tile_count(gemm);
    int chunks = blocks_for(gemm.in.columns, CHUNK_COLUMNS);
    int chunk_bytes = elements_size(gemm.weight.type, 2 * BAND_ROWS * CHUNK_COLUMNS); /* of a tile */
    plan.pitch = pitch_for(chunks * CHUNK_COLUMNS);
    int made_bytes = gemm.normalizes ? aligned(plan.rows * plan.pitch) : 0;
    int part = min(part_for(gemm), hardware.max_shared_bytes);

    int stage_bytes = min((part - made_bytes) / LEAST_SLOTS, STAGE_BYTES);
    /* Rows that each job must fetch again ask for few jobs. One made row is better off with wide stages. */
    int stage_chunks = stage_bytes / chunk_bytes;
    int most_tiles = gemm.normalizes && plan.rows == 1 ? max(stage_chunks / plan.chains, 1) : stage_chunks;
    /* 4-bit weights are bound by arithmetic, which one job of many warps overlaps better than two of few. */
    bool dequantises = plan.uses_tma && has_4_bits(gemm.weight);
    plan_jobs(plan, tiles, groups, gemm.experts > 0 ? gemm.routes.likely_groups : groups,
              min(most_tiles, (dequantises ? DEQUANTISING_WARPS : CONSUMER_WARPS) / plan.chains),
              hardware.multiprocessors);
    int warps = plan.tiles * plan.chains;
    plan.first_feeder = max(warps * WARP, gemm.normalizes ? NORM_THREADS : 0);
    int sums_bytes = plan.chains > 1 ? warps * WARP * blocks_for(plan.rows, 8) * sizeof(float4) : 0;
    int fixed_bytes = sizeof(Header) + made_bytes + sums_bytes;

    /* The largest stage that leaves enough slots, and then stages of one size. Where there is room, a stage
     * has as many chunks for each chain. */
    int each = max(min(stage_bytes / plan.tiles, 2 * BOX_BYTES) / chunk_bytes, 1);
    while (plan_stage(plan, gemm, each, part - fixed_bytes), plan.slots < LEAST_SLOTS && each > 1)
        each--;
    int unit = each >= plan.chains ? plan.chains : 1, units = blocks_for(chunks, unit);
    plan_stage(plan, gemm, unit * blocks_for(units, blocks_for(units, each / unit)), part - fixed_bytes);
    if (plan.slots < LEAST_SLOTS) /* more than its part, at the price of a later start */
        plan.slots = min((hardware.max_shared_bytes - fixed_bytes) / plan.slot_bytes, LEAST_SLOTS);
    plan.pace = pace_for(plan, gemm, gemm.normalizes);
    plan.made_offset = sizeof(Header) + plan.slots * plan.slot_bytes;
    plan.sums_offset = plan.made_offset + made_bytes;
    return max(plan.sums_offset + sums_bytes, gemm.fills_gap ? 0 : min(part, HALF));
}

template <typename Body> cudaError_t with_kernel(DataType type, DataType weight_type, int rows, Body body) {
    return with_weights(type, weight_type, [&](auto element, auto weights) {
        using T = decltype(element);
        constexpr DataType W = decltype(weights)::value;
        return body(rows > 8 ? gemv<T, W, 2> : gemv<T, W, 1>);
    });
}

} // namespace

cudaError_t prepare_gemv(DataType type, DataType weight_type, Hardware hardware) {
    return with_weights(type, weight_type, [&](auto element, auto weights) {
        using T = decltype(element);
        constexpr DataType W = decltype(weights)::value;
        return allow_shared(gemv<T, W, 1>, hardware.max_shared_bytes)
                   ?: allow_shared(gemv<T, W, 2>, hardware.max_shared_bytes);
    });
}

cudaError_t launch_gemv(Launch launch, Gemm gemm) {
    const Hardware &hardware = launch.hardware;
    Plan plan = {};
    plan.uses_tma = hardware.is_hopper;
    plan.rows = gemm.experts > 0 ? gemm.routes.group_rows : gemm.out.rows;
    plan.chains = chain_count(gemm);
    size_t shared_bytes = lay_out(plan, gemm, hardware);
    if (plan.slots == 0 || (plan.uses_tma && !plan.map_weights(hardware)))
        return cudaErrorInvalidValue;
    Shape shape = {dim3(min(plan.jobs, hardware.multiprocessors)),
                   plan.first_feeder + (gemm.normalizes ? 1 : 2) * (plan.uses_tma ? 1 : COPYING_WARPS) * WARP,
                   shared_bytes};
    return with_kernel(gemm.in.type, gemm.weight.type, plan.rows,
                       [&](auto kernel) { return enqueue(launch, shape, kernel, plan, gemm); });
}
