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

constexpr int COPYING_WARPS = 4; /* feeders, without TMA */
constexpr int MOST_THREADS = NORM_THREADS + COPYING_WARPS * WARP;

/* Each begins at a multiple of 128 bytes: this, the slots, activations that the block makes, and the chains'
 * sums. */
struct alignas(128) Header {
    Barrier filled[MOST_SLOTS], emptied[MOST_SLOTS];
    float squares[GEMV_NORM_MAX_ROWS][CONSUMER_WARPS];
};

struct Plan : GemvPlan {
    bool uses_tma;
    int first_feeder; /* thread */
    int pitch;        /* of a row of activations; padded against bank conflicts */
};

/* ---- The feeders */

template <int BITS> class Feeder {
  public:
    __device__ Feeder(const Gemm &operands, const Plan &laid_out, Header &shared)
        : gemm(operands), plan(laid_out), header(shared) {
    }

    /* Activations must wait for the previous kernel, so the first slots get theirs after their weights. */
    __device__ void run() {
        int early = 0;
        for_each_stage([&](const Job &job, int column, int) {
            if (gemm.normalizes && early >= FIRST_SLOTS)
                header.filled[early - FIRST_SLOTS].await(0);
            fetch_weights(job, column, early);
            return ++early < plan.slots;
        });

        Cursor at;
        bool has_waited = gemm.normalizes; /* then the consumers do */
        for_each_stage([&](const Job &job, int column, int source) {
            if (early > 0) {
                early--;
            } else {
                header.emptied[at.slot].await(at.phase - 1);
                fetch_weights(job, column, at.slot);
            }
            if (!has_waited)
                wait_for_previous();
            has_waited = true;
            if (!gemm.normalizes)
                fetch_rows(job, column, source, at.slot);
            at.advance(plan.slots);
            return true;
        });
        if (!has_waited)
            wait_for_previous();
        /* A thread that ended would take its arrivals with it. */
        commit_copies();
        await_copies<0>();
    }

  private:
    const Gemm &gemm;
    const Plan &plan;
    Header &header;
    const int own = threadIdx.x - plan.first_feeder;

    /* Until `visit` returns false. Lane i tells it where the group's i-th row of activations is. */
    template <typename Visit> __device__ void for_each_stage(Visit visit) {
        for (int index = blockIdx.x;; index += gridDim.x) {
            Job job(gemm, plan, index);
            if (job.group.count == 0)
                return;
            int source = source_row(gemm, job.group.first + min(own % WARP, job.group.count - 1));
            for (int column = 0; column < gemm.in.columns; column += plan.stage_columns)
                if (!visit(job, column, source))
                    return;
        }
    }

    __device__ uint32_t address_of(int slot) const {
        return shared_address(&header + 1) + slot * plan.slot_bytes;
    }

    __device__ int row_bytes(int column) const {
        return min(plan.stage_columns, gemm.in.columns - column) * sizeof(uint16_t);
    }

    __device__ void fetch_weights(const Job &job, int column, int slot) {
        int upper = band_of(gemm, job.group.expert, job.first_tile, 0);
        int lower = band_of(gemm, job.group.expert, job.first_tile, 1);
        if (!plan.uses_tma) {
            plan.boxes.copy<BITS>(address_of(slot), upper, lower, job.tiles, column, own / WARP,
                                  COPYING_WARPS);
            if (gemm.normalizes)
                header.filled[slot].arrive_after_copies();
        } else if (own == 0) {
            int rows = gemm.normalizes ? 0 : job.group.count;
            arrive_expecting(header.filled[slot], plan.boxes.bytes(job.tiles) + rows * row_bytes(column));
            plan.boxes.tma<BITS>(plan.maps[plan.tiles - job.tiles], address_of(slot), upper, lower, column,
                                 header.filled[slot], cache_policy(true));
        }
        __syncwarp();
    }

    __device__ void fetch_rows(const Job &job, int column, int source, int slot) {
        uint32_t target = address_of(slot) + plan.boxes.size();
        const uint16_t *in = static_cast<const uint16_t *>(gemm.in.data) + column;
        if (plan.uses_tma) {
            if (own < job.group.count)
                tma_load(target + own * plan.pitch, in + (size_t)source * gemm.in.columns, row_bytes(column),
                         header.filled[slot]);
            return;
        }
        for (int row = own / WARP; row < job.group.count; row += COPYING_WARPS) {
            const uint16_t *first = in + (size_t)__shfl_sync(ALL_LANES, source, row) * gemm.in.columns;
            for (int at = own % WARP * PACK; at < plan.stage_columns; at += WARP * PACK) {
                bool is_real = column + at < gemm.in.columns;
                copy_async(target + row * plan.pitch + at * sizeof(uint16_t), first + (is_real ? at : 0),
                           is_real);
            }
        }
        header.filled[slot].arrive_after_copies();
    }
};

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
    for (row = 0; row < gemm.in.rows; row++)
        norm.run(
            row, writes_norm(), header.squares[row], [&](int pack) { return norm.partial(row, pack); },
            [&](int pack, Pack<T> normed) { made(row, pack) = normed; });
    meet(NORM_THREADS);
    mark_norm(gemm);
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
    Cursor at;
    for (int index = blockIdx.x;; index += gridDim.x) {
        Job job(gemm, plan, index);
        if (job.group.count == 0)
            return;
        LaneEpilogue epilogue(gemm, job.group.expert, job.first_tile + tile);
        RowFactors<T, W> factors(gemm, job.group.expert, job.first_tile + tile);
        uint32_t rows[N]; /* missing rows repeat the last */
#pragma unroll
        for (int n = 0; n < N; n++)
            rows[n] = first_row + min(8 * n + lane % 8, job.group.count - 1) * plan.pitch +
                      lane / 8 * sizeof(uint4);

        float sums[N][4] = {};
#pragma unroll 1
        for (int first = 0; first < gemm.in.columns; first += plan.stage_columns, at.advance(plan.slots)) {
            uint32_t offset = at.slot * plan.slot_bytes,
                     rows_offset = gemm.normalizes ? first * sizeof(T) : offset;
            int end = tile < job.tiles ? min(plan.stage_columns, gemm.in.columns - first) : 0;
            header.filled[at.slot].await(at.phase);
#pragma unroll 1
            for (int column = chain * CHUNK_COLUMNS; column < end; column += plan.chains * CHUNK_COLUMNS)
                multiply_chunk<HAS_ONE_SCALE>(sums, reader, offset, first, column, rows,
                                              rows_offset + column * sizeof(T));
            header.emptied[at.slot].arrive_as_warp();
        }
        if (plan.chains > 1)
            add_chains(sums, plan, header, warp, tile);
        factors.apply(sums);
        if (chain == 0 && tile < job.tiles)
            epilogue.store<T>(gemm, sums, job.group.first, job.group.first + job.group.count);
        if (plan.chains > 1 && index + (int)gridDim.x < plan.jobs)
            meet(plan.chains * WARP, 2 + tile); /* the sums have been read */
    }
}

/* The bound is for more threads than it has, which leaves registers for the kernel beside it. */
template <typename T, DataType W, int N>
__global__ void __launch_bounds__(N == 1 ? 1024 : MOST_THREADS, 1)
    gemv(const __grid_constant__ Plan plan, const __grid_constant__ Gemm gemm) {
    constexpr int BITS = BITS_IN<W>;
    Header &header = shared_as<Header>();
    int warp = warp_index(), warps = plan.tiles * plan.chains;
    if (threadIdx.x < MOST_SLOTS) {
        header.filled[threadIdx.x].init(plan.uses_tma ? 1 : COPYING_WARPS * WARP);
        header.emptied[threadIdx.x].init(warps);
        if (plan.uses_tma)
            publish_barriers();
    } else if ((int)threadIdx.x == plan.first_feeder && plan.uses_tma) {
        for (const WeightMaps &maps : plan.maps) {
            prefetch_map(maps.elements);
            if (BITS < 16)
                prefetch_map(maps.scales);
        }
    }
    __syncthreads();
    /* The experts' first GEMM lets the second start only after this, so both find the routes made. */
    if (gemm.reads_sources)
        wait_for_previous();
    let_next_start();

    int tile = warp / plan.chains;
    TileReader<T, W> reader(plan.boxes, shared_address(&header + 1), tile);
    asm volatile("" : "+r"(tile));
    reader.pin();
    bool is_feeder = warp * WARP >= plan.first_feeder;
    if (gemm.normalizes && !is_feeder)
        make_rows<T>(gemm, plan, header);
    if (is_feeder)
        Feeder<BITS>(gemm, plan, header).run();
    else if (warp < warps && !IS_FP4<W> && (BITS == 16 || gemm.weight.group % CHUNK_COLUMNS == 0))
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

/* A stage has so many chunks for each chain. */
void plan_stage(Plan &plan, const Gemm &gemm, int chunks, int room) {
    plan.stage_columns = chunks * plan.chains * CHUNK_COLUMNS;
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
    return gemm.fills_gap ? 98 << 10 : type_bits(gemm.weight.type) == 4 ? 128 << 10 : USUAL_PART;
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
    int most_warps = min(CONSUMER_WARPS, max(stage_bytes / chunk_bytes, plan.chains));
    plan_jobs(plan, tiles, groups, gemm.experts > 0 ? gemm.routes.likely_groups : groups,
              most_warps / plan.chains, hardware.multiprocessors);
    int warps = plan.tiles * plan.chains;
    plan.first_feeder = gemm.normalizes ? NORM_THREADS : warps * WARP;
    int sums_bytes = plan.chains > 1 ? warps * WARP * blocks_for(plan.rows, 8) * sizeof(float4) : 0;
    int fixed_bytes = sizeof(Header) + made_bytes + sums_bytes;

    /* The largest stage that leaves enough slots, and then stages of one size. */
    int each = max(min(stage_bytes / warps, 2 * BOX_BYTES / plan.chains) / chunk_bytes, 1);
    while (plan_stage(plan, gemm, each, part - fixed_bytes), plan.slots < LEAST_SLOTS && each > 1)
        each--;
    int chain_chunks = blocks_for(chunks, plan.chains), stages = blocks_for(chain_chunks, each);
    plan_stage(plan, gemm, blocks_for(chain_chunks, stages), part - fixed_bytes);
    if (plan.slots < LEAST_SLOTS) /* more than its part, at the price of a later start */
        plan.slots = min((hardware.max_shared_bytes - fixed_bytes) / plan.slot_bytes, LEAST_SLOTS);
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
        return allow_most_shared(gemv<T, W, 1>, hardware) ?: allow_most_shared(gemv<T, W, 2>, hardware);
    });
}

cudaError_t launch_gemv(Launch launch, Gemm gemm) {
    const Hardware &hardware = launch.hardware;
    Plan plan = {};
    /* A run of bytes is not filled up with zeroes, as a ragged chunk of activations must be. */
    plan.uses_tma = hardware.is_hopper && gemm.in.columns % CHUNK_COLUMNS == 0;
    plan.rows = gemm.experts > 0 ? gemm.routes.group_rows : gemm.out.rows;
    plan.chains = chain_count(gemm);
    size_t shared_bytes = lay_out(plan, gemm, hardware);
    if (plan.slots == 0 || (plan.uses_tma && !plan.map_weights(hardware)))
        return cudaErrorInvalidValue;
    Shape shape = {dim3(min(plan.jobs, hardware.multiprocessors)),
                   plan.first_feeder + (plan.uses_tma ? 1 : COPYING_WARPS) * WARP, shared_bytes};
    return with_kernel(gemm.in.type, gemm.weight.type, plan.rows,
                       [&](auto kernel) { return enqueue(launch, shape, kernel, plan, gemm); });
}
