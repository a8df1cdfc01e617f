/* GEMMs of many rows on Hopper, up to a whole prompt.
 *
 * A block multiplies 8 tiles by one group of ROWS rows. One thread has TMA bring both into a pipeline of
 * slots. Each consumer warp takes a tile: it dequantises weights in registers while wgmma works on those
 * before, unless the rows are FP8 too. Three more warps write the results. Blocks stay, and take such jobs in
 * turn.
 *
 * Where jobs are many, two blocks form a cluster and each fetches half of the rows for both; that saves
 * power, which is the limit there. Where they are few, several jobs share out the chains (split-K).
 *
 * Where a last turn would leave blocks idle, the last two turns' chunks are shared out evenly (stream-K). One
 * block then goes on from another's sums, so their order stays what it was. */
#include "fp8_chunk.cuh"

namespace {

constexpr int TILES = CONSUMERS / WARP;
constexpr int WRITERS = WARPGROUP - WARP;
constexpr int LEAST_ROWS = 32, MOST_ROWS = 256;
/* A thread has registers for the sums of a chain and the totals of those before it only up to here. Beyond,
 * the totals wait in the scratch. */
constexpr int MOST_WALKING_ROWS = 128;
constexpr int ROW_BYTES = SLAB_COLUMNS * sizeof(uint16_t);

/* What tells one kernel from another. FP8 says that the rows are. */
template <DataType WEIGHTS, int GROUP_ROWS, bool ARE_FP8> struct Tiling {
    static constexpr DataType W = WEIGHTS;
    static constexpr int BITS = BITS_IN<W>, ROWS = GROUP_ROWS;
    static constexpr bool FP8 = ARE_FP8;
    /* In a slot. Small slabs go two at a time, or the feeder could not keep up. */
    static constexpr int SLABS = FP8 || ROWS < 128 || (ROWS == 128 && BITS < 16) ? 2 : 1;
    static constexpr int COLUMNS = SLABS * SLAB_COLUMNS;
    static constexpr int IN_BYTES = FP8 ? 1 : 2;
    static constexpr int BOXES = COLUMNS * IN_BYTES / ROW_BYTES; /* of rows */

    /* An expert's last group is often short. Then only the first half of the rows is multiplied, and a
     * cluster fetches no more. */
    static constexpr bool HALVES = ROWS == 128 && !FP8;

    __device__ static bool takes_half(const RowGroup &group) {
        return HALVES && group.count <= ROWS / 2;
    }
};

template <typename L> struct alignas(ATOM_BYTES) Slot {
    static constexpr int SCALE_BYTES = L::BITS < 16 ? L::COLUMNS / GROUP_MULTIPLE * BAND_SCALE_BYTES : 0;
    char rows[L::BOXES][L::ROWS * ROW_BYTES];
    char weights[2 * TILES * (band_bytes(L::BITS, L::COLUMNS) + SCALE_BYTES)];
};

template <typename L> struct Shared {
    static constexpr int ROWS = L::ROWS;
    /* A result is 64 columns in 16 bits, in atoms: a job's upper ones, its lower ones, or their GLU. */
    static constexpr int RESULTS = ROWS == MOST_ROWS ? 1 : 2;
    static constexpr int SLOTS = ((226 << 10) - RESULTS * ROWS * ROW_BYTES) / sizeof(Slot<L>);
    Slot<L> slots[SLOTS];
    char results[RESULTS][ROWS * ROW_BYTES];
    int3 places[RESULTS]; /* of each result: its first row, its rows (-1 after the last), its first column */
    Barrier filled[SLOTS], emptied[SLOTS], handed[RESULTS], written[RESULTS];
};

struct Plan {
    WeightMaps maps;
    CUtensorMap in;
    WeightBoxes boxes;
    int rows;         /* of a group */
    int fetched_rows; /* fewer, where that is all there are */
    int groups;
    int cluster; /* blocks, with neighbouring tiles and the same rows */
    int chains;
    int splits;      /* a divisor of those */
    int spans;       /* of a cluster's tiles */
    int jobs;        /* for all clusters */
    int whole_turns; /* before stream-K begins */
};

/* Jobs that read the same weights run together. */
struct Job {
    RowGroup group = {}; /* empty beyond the last job */
    int number;          /* the same for all splits */
    int first_tile;
    int first_chain, end_chain;
    int first_column = 0, end_column;

    __device__ Job(const Gemm &gemm, const Plan &plan, int turn) : end_column(gemm.in.columns) {
        int index = turn < plan.whole_turns ? (turn * gridDim.x + blockIdx.x) / plan.cluster
                                            : take_share(plan, turn - plan.whole_turns);
        number = index / plan.splits;
        int of_rows = gemm.experts > 0 ? number / plan.spans : number % plan.groups;
        int span = gemm.experts > 0 ? number % plan.spans : number / plan.groups;
        first_tile = (span * plan.cluster + blockIdx.x % plan.cluster) * TILES;
        first_chain = index % plan.splits * (plan.chains / plan.splits);
        end_chain = first_chain + plan.chains / plan.splits;
        if (index < plan.jobs)
            group = row_group(gemm, of_rows, plan.rows);
    }

  private:
    /* Returns the job's index. A cluster takes the pieces of its share backwards, so that the beginning of a
     * job is done long before the next cluster comes to its end. */
    __device__ int take_share(const Plan &plan, int piece) {
        const int clusters = gridDim.x / plan.cluster, own = blockIdx.x / plan.cluster;
        const int done = plan.whole_turns * clusters, chunks = blocks_for(end_column, CHUNK_COLUMNS);
        const int all = (plan.jobs - done) * chunks, begin = all * own / clusters,
                  end = all * (own + 1) / clusters;
        const int job = (end - 1) / chunks - piece;
        first_column = max(begin - job * chunks, 0) * CHUNK_COLUMNS;
        end_column = min((end - job * chunks) * CHUNK_COLUMNS, end_column);
        return job < begin / chunks ? plan.jobs : done + job;
    }
};

/* ---- The feeder */

/* Calls visit(job, column) for each slot's worth, until that returns false. */
template <int COLUMNS, typename Visit> __device__ void walk(const Gemm &gemm, const Plan &plan, Visit visit) {
    for (int turn = 0;; turn++) {
        Job job(gemm, plan, turn);
        if (job.group.count == 0)
            return;
        for (int chain = job.first_chain; chain < job.end_chain; chain++)
            for (int chunk = job.first_column + chain * CHUNK_COLUMNS; chunk < job.end_column;
                 chunk += plan.chains * CHUNK_COLUMNS)
#pragma unroll 1
                for (int column = chunk; column < chunk + CHUNK_COLUMNS; column += COLUMNS)
                    if (!visit(job, column))
                        return;
    }
}

template <typename L> __device__ void feed(const Gemm &gemm, const Plan &plan, Shared<L> &shared) {
    constexpr int ROWS = L::ROWS, SLOTS = Shared<L>::SLOTS;
    auto fetch_weights = [&](const Job &job, int column, int slot) {
        int rows = plan.cluster == 2 && L::takes_half(job.group) ? ROWS / 2 : plan.fetched_rows;
        arrive_expecting(shared.filled[slot], plan.boxes.bytes(TILES) + L::BOXES * rows * ROW_BYTES);
        plan.boxes.tma<L::BITS>(plan.maps, shared_address(shared.slots[slot].weights),
                                band_of(gemm, job.group.expert, job.first_tile, 0),
                                band_of(gemm, job.group.expert, job.first_tile, 1), column,
                                shared.filled[slot], cache_policy(plan.groups == 1));
    };
    int early = 0;
    walk<L::COLUMNS>(gemm, plan, [&](const Job &job, int column) {
        fetch_weights(job, column, early);
        return ++early < SLOTS;
    });
    wait_for_previous();

    Cursor at;
    walk<L::COLUMNS>(gemm, plan, [&](const Job &job, int column) {
        if (early > 0) {
            early--;
        } else {
            shared.emptied[at.slot].await(at.phase - 1);
            fetch_weights(job, column, at.slot);
        }
#pragma unroll
        for (int box = 0; box < L::BOXES; box++) {
            uint32_t rows = shared_address(shared.slots[at.slot].rows[box]);
            int2 corner = {column * L::IN_BYTES + box * ROW_BYTES, job.group.first};
            if (int own = blockIdx.x % 2 * ROWS / 2; plan.cluster == 1)
                tma_load(rows, plan.in, corner, shared.filled[at.slot]);
            else if (own == 0 || !L::takes_half(job.group))
                tma_load_for_both(rows + own * ROW_BYTES, plan.in, {corner.x, corner.y + own},
                                  shared.filled[at.slot]);
        }
        at.advance(SLOTS);
        return true;
    });
}

/* ---- The writers */

template <typename L> __device__ void write_results(const Tensor &out, Shared<L> &shared, int own) {
    constexpr int ROW_PACKS = SLAB_COLUMNS / PACK;
    int pack = own % ROW_PACKS, packs = out.columns / PACK;
    for (Cursor at;; at.advance(shared.RESULTS)) {
        shared.handed[at.slot].await(at.phase);
        int3 place = shared.places[at.slot];
        if (place.y < 0)
            return;
        uint4 *first = static_cast<uint4 *>(out.data) + (size_t)place.x * packs + place.z / PACK + pack;
        int rows = place.z / PACK + pack < packs ? place.y : 0;
#pragma unroll 4
        for (int row = own / ROW_PACKS; row < rows; row += WRITERS / ROW_PACKS)
            first[row * packs] = reinterpret_cast<uint4 &>(
                shared.results[at.slot][row / 8 * ATOM_BYTES + swizzled(row, pack)]);
        shared.written[at.slot].arrive();
    }
}

/* ---- The consumers */

template <typename T, typename L> class Consumer {
    static constexpr DataType W = L::W;
    static constexpr int ROWS = L::ROWS;

  public:
    __device__ Consumer(const Gemm &operands, const Plan &laid_out, Shared<L> &memory)
        : gemm(operands), plan(laid_out), shared(memory) {
    }

    __device__ void run(SplitScratch scratch) {
        for (int turn = 0;; turn++) {
            Job job(gemm, plan, turn);
            if (job.group.count == 0)
                return hand_over({0, -1, 0}, [](uint32_t) {});
            Sums totals = {}, apart = {};
            Sums &sums = ROWS > MOST_WALKING_ROWS ? totals : apart;
            if (job.first_column > 0)
                take_over(sums, scratch);
#pragma unroll 1
            for (int chain = job.first_chain; chain < job.end_chain; chain++) {
                multiply_chain(sums, job, chain);
                if (plan.splits > 1)
                    store_chain<CONSUMERS>(sums, scratch, job.number, chain, plan.chains);
                else if constexpr (ROWS > MOST_WALKING_ROWS)
                    carry(sums, {scratch, (int)blockIdx.x}, chain);
                else
                    add_chain(totals, sums);
            }
            if (job.end_column < gemm.in.columns)
                pass_on(totals, scratch);
            else if (plan.splits == 1 ||
                     merge_chains<CONSUMERS>(totals, scratch, job.number, job.end_chain - job.first_chain,
                                             plan.chains))
                finish(job, totals);
        }
    }

  private:
    using Sums = float[ROWS / 8][4];
    const Gemm &gemm;
    const Plan &plan;
    Shared<L> &shared;
    const int tile = warp_index();
    const TileReader<T, W> reader = {plan.boxes, shared_address(shared.slots[0].weights), tile};
    Cursor at, result;

    /* Makes a chain's sums the totals so far. */
    __device__ __forceinline__ void carry(Sums &sums, StoredSums<CONSUMERS, ROWS / 8> earlier, int chain) {
        if (chain > 0)
            earlier.add_to(sums);
        if (chain + 1 < plan.chains)
            earlier.store(sums);
    }

    /* To the next cluster's block. It is assumed not to start before this one: GPUs start blocks in order,
     * although CUDA does not promise it. */
    __device__ __forceinline__ void pass_on(const Sums &sums, SplitScratch scratch) {
        StoredSums<CONSUMERS, ROWS / 8>(scratch, blockIdx.x).store(sums);
        meet(CONSUMERS);
        if (threadIdx.x == 0)
            asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(scratch.arrivals + blockIdx.x), "r"(1)
                         : "memory");
    }

    /* Into zeroes. */
    __device__ __forceinline__ void take_over(Sums &sums, SplitScratch scratch) {
        unsigned *flag = scratch.arrivals + blockIdx.x - plan.cluster;
        if (threadIdx.x == 0) {
            for (unsigned seen = 0; !seen;)
                asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
            *flag = 0;
        }
        meet(CONSUMERS);
        StoredSums<CONSUMERS, ROWS / 8>(scratch, blockIdx.x - plan.cluster).add_to(sums);
    }

    /* Both blocks of a cluster write into a slot, so both hear that it is free. */
    __device__ void release(int slot) {
        __syncwarp();
        if (int block = threadIdx.x % WARP; block < plan.cluster)
            asm volatile("{ .reg .b32 twin;\n"
                         "mapa.shared::cluster.u32 twin, %0, %1;\n"
                         "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(
                             shared_address(&shared.emptied[slot])),
                         "r"(block)
                         : "memory");
    }

    /* The `slab`-th of the chunk that begins at `chunk`. It is in the cursor's slot. */
    __device__ __forceinline__ void load(Slab<T, W> &weights, int chunk, int slab) {
        int inner = slab % L::SLABS;
        if (inner == 0)
            shared.filled[at.slot].await(at.phase);
        reader.load(weights, at.slot * sizeof shared.slots[0], chunk + (slab - inner) * SLAB_COLUMNS,
                    inner * SLAB_COLUMNS);
    }

    /* Half a slab is dequantised while wgmma works on the half before. Two
     * sets of registers take turns with the weights, one for each slab of a chunk. */
    template <int N>
    __device__ __forceinline__ void dequantise_and_multiply(float (&sums)[N][4], int chunk, int end,
                                                            bool goes_on) {
        constexpr int STEPS = SLAB_STEPS / 2;
        int previous = -1; /* the slot whose last wgmmas are still running */
        Slab<T, W> weights[2];
        load(weights[0], chunk, 0);
        pin(sums);
#pragma unroll 1
        do {
            int next_chunk = chunk + plan.chains * CHUNK_COLUMNS;
#pragma unroll
            for (int slab = 0; slab < 2; slab++) {
                uint64_t rows =
                    describe(shared_address(shared.slots[at.slot].rows[slab % L::SLABS]), ATOM_BYTES);
#pragma unroll
                for (int step = 0; step < SLAB_STEPS; step += STEPS) {
                    uint4 operands[STEPS];
#pragma unroll
                    for (int i = 0; i < STEPS; i++)
                        pin(operands[i] = weights[slab].step(step + i));
                    bool adds = slab + step > 0 || previous >= 0 || goes_on;
                    if (step == SLAB_STEPS - STEPS) { /* the slab before this one is done */
                        if (slab % L::SLABS == 0 && (slab > 0 || previous >= 0))
                            release(previous);
                        if (slab % L::SLABS == L::SLABS - 1) {
                            previous = at.slot;
                            at.advance(shared.SLOTS);
                        }
                        if (slab == 0)
                            load(weights[1], chunk, 1);
                        else if (next_chunk < end)
                            load(weights[0], next_chunk, 0);
                    }
                    begin_wgmmas();
#pragma unroll
                    for (int i = 0; i < STEPS; i++)
                        wgmma<T>(sums, operands[i], rows + 2 * (step + i), adds || i > 0);
                    commit_wgmmas();
                    await_wgmmas<1>();
                }
            }
            chunk = next_chunk;
        } while (chunk < end);
        await_wgmmas<0>();
        pin(sums);
        release(previous);
    }

    /* While one warpgroup adds a chunk's products to its sums, the other has the tensor cores. */
    __device__ __forceinline__ void multiply_fp8(Sums &sums, int column, int end, bool goes_on) {
        constexpr int PIECE = ROWS < 128 ? ROWS : 128; /* rows, for which there are registers */
        float products[PIECE / 8][4] = {};
        if (!goes_on)
            clear(sums);
#pragma unroll 1
        for (; column < end; column += plan.chains * CHUNK_COLUMNS, at.advance(shared.SLOTS)) {
            uint64_t rows = describe(shared_address(shared.slots[at.slot].rows), ATOM_BYTES);
            Fp8Chunk<T> chunk;
            shared.filled[at.slot].await(at.phase);
            chunk.load(reader, at.slot * sizeof shared.slots[0], column, 0);
#pragma unroll
            for (int first = 0; first < ROWS; first += PIECE) {
                chunk.multiply(products, moved(rows, first * ROW_BYTES), 32);
                if (first + PIECE == ROWS)
                    release(at.slot);
                chunk.add(sums + first / 8, products);
            }
        }
    }

    /* The job's chunks of a chain. Unless it goes on from another block's, the sums begin at zero. */
    __device__ __forceinline__ void multiply_chain(Sums &sums, const Job &job, int chain) {
        using Half = float[L::HALVES ? ROWS / 16 : ROWS / 8][4];
        const int first = job.first_column + chain * CHUNK_COLUMNS, end = job.end_column;
        const bool goes_on = job.first_column > 0;
        if constexpr (L::FP8)
            multiply_fp8(sums, first, end, goes_on);
        else if (L::takes_half(job.group))
            dequantise_and_multiply(reinterpret_cast<Half &>(sums), first, end, goes_on);
        else
            dequantise_and_multiply(sums, first, end, goes_on);
    }

    template <typename Fill> __device__ __forceinline__ void hand_over(int3 place, Fill fill) {
        shared.written[result.slot].await(result.phase - 1);
        fill(shared_address(shared.results[result.slot]));
        if (threadIdx.x == 0)
            shared.places[result.slot] = place;
        shared.handed[result.slot].arrive();
        result.advance(shared.RESULTS);
    }

    /* A lane has parts of a column of the results, so they are transposed on their way. */
    template <Epilogue EPILOGUE>
    __device__ __forceinline__ void hand_over(const Job &job, const LaneEpilogue &epilogue,
                                              const Sums &totals, int half) {
        int lane = threadIdx.x % WARP, column = (job.first_tile + half * tile_count(gemm)) * BAND_ROWS;
        hand_over({job.group.first, job.group.count, column}, [&](uint32_t target) {
            target += lane / 8 * ATOM_BYTES + swizzled(lane, tile);
#pragma unroll
            for (int n = 0; n < ROWS / 8; n += 4) {
                auto pair = [&](int i) {
                    return make_pair<T>(epilogue.result<EPILOGUE>(totals[n + i], half, 0),
                                        epilogue.result<EPILOGUE>(totals[n + i], half, 1));
                };
                store_matrices_transposed(target + n * ATOM_BYTES, {pair(0), pair(1), pair(2), pair(3)});
            }
        });
    }

    /* Tiles beyond the upper half are bands of the lower one, whose results are then written twice, alike. */
    __device__ __forceinline__ void finish(const Job &job, Sums &totals) {
        RowFactors<T, W>(gemm, job.group.expert, job.first_tile + tile).apply(totals);
        if constexpr (L::FP8)
            scale_rows(totals, gemm.fp8.scales + job.group.first, job.group.count);
        LaneEpilogue epilogue(gemm, job.group.expert, job.first_tile + tile);
        if (gemm.epilogue == EPILOGUE_GLU) {
            hand_over<EPILOGUE_GLU>(job, epilogue, totals, 0);
        } else if (gemm.epilogue == EPILOGUE_ANY_GLU) {
            hand_over<EPILOGUE_ANY_GLU>(job, epilogue, totals, 0);
        } else if (gemm.out.type == TYPE_F32) {
            epilogue.store_as<EPILOGUE_BIAS, float>(gemm.out, totals, job.group.first,
                                                    job.group.first + job.group.count);
        } else {
            hand_over<EPILOGUE_BIAS>(job, epilogue, totals, 0);
            hand_over<EPILOGUE_BIAS>(job, epilogue, totals, 1);
        }
    }
};

template <typename T, typename L>
__global__ void __launch_bounds__(SPECIALISED_THREADS, 1)
    gemm_wgmma(const __grid_constant__ Plan plan, const __grid_constant__ Gemm gemm, SplitScratch scratch) {
    auto &shared = shared_as<Shared<L>>();
    if (threadIdx.x == 0) {
        init_barriers(shared.filled, 1);
        init_barriers(shared.emptied, plan.cluster * TILES);
        init_barriers(shared.handed, CONSUMERS);
        init_barriers(shared.written, WRITERS);
        publish_barriers();
    } else if (threadIdx.x == CONSUMERS) {
        prefetch_map(plan.maps.elements);
        prefetch_map(plan.in);
    }
    meet_cluster();
    /* Otherwise only the feeder waits for the previous kernel; the others come after its activations. */
    if (gemm.experts > 0)
        wait_for_previous();
    let_next_start();

    if (warp_index() < TILES) {
        take_registers();
        Consumer<T, L>(gemm, plan, shared).run(scratch);
    } else {
        give_up_registers();
        if (int writer = threadIdx.x - (SPECIALISED_THREADS - WRITERS); writer >= 0)
            write_results(gemm.out, shared, writer);
        else if (threadIdx.x == CONSUMERS)
            feed(gemm, plan, shared);
    }
    __syncwarp();
    if (plan.cluster == 2)
        meet_cluster(); /* the other block may still be arriving at this one's barriers */
}

/* ---- Planning */

/* Roughly, in cycles, as measured on an H200. */
int duration(const Gemm &gemm, const Plan &plan, int multiprocessors) {
    int chunks = blocks_for(blocks_for(gemm.in.columns, CHUNK_COLUMNS), plan.splits);
    int rows = gemm.weight.takes_fp8 ? plan.rows / 2 : plan.rows; /* in 16 bits, that cost as much */
    int bytes = elements_size(gemm.weight.type, 2 * TILES * BAND_ROWS * CHUNK_COLUMNS) + 2 * rows * ROW_BYTES;
    int chunk = max(max(7 * rows + 250, bytes / 55), 500);
    int merging = plan.splits > 1 ? 3000 + 8 * (plan.chains + plan.chains / plan.splits) * plan.rows
                  : plan.rows > MOST_WALKING_ROWS ? 4500 * (plan.chains - 1)
                                                  : 0;
    return blocks_for(plan.jobs, multiprocessors) * (chunks * chunk + 500 + merging) + 6 * plan.rows;
}

int count_whole_turns(const Gemm &gemm, const Plan &plan, int multiprocessors) {
    int passing = gemm.weight.takes_fp8 ? 8 : 4; /* chunks, that cost as much as passing sums on */
    int clusters = multiprocessors / plan.cluster, idle = -plan.jobs % clusters + clusters;
    bool gains = plan.jobs > clusters && idle < clusters &&
                 idle * blocks_for(gemm.in.columns, CHUNK_COLUMNS) > passing * clusters;
    return gains && plan.chains == 1 && gemm.experts == 0 && plan.rows >= 128 ? plan.jobs / clusters - 1
                                                                              : INT32_MAX;
}

Plan choose_plan(const Gemm &gemm, int multiprocessors) {
    Plan best = {}, plan = {};
    plan.chains = chain_count(gemm);
    plan.spans = blocks_for(tile_count(gemm), TILES);
    int shortest = INT32_MAX;
    for (plan.rows = LEAST_ROWS; plan.rows <= MOST_ROWS; plan.rows *= 2) {
        for (plan.splits = 1; plan.splits <= plan.chains; plan.splits++) {
            plan.groups = group_count(gemm, plan.rows);
            plan.jobs = plan.spans * plan.groups * plan.splits;
            size_t stored = plan.splits > 1 ? plan.spans * plan.groups * plan.chains : multiprocessors;
            bool fits = plan.chains % plan.splits == 0 &&
                        stored * plan.rows * 2 * TILES * BAND_ROWS * sizeof(float) <= SPLIT_SCRATCH_BYTES;
            if (!fits || (gemm.experts > 0 && plan.rows != gemm.routes.group_rows))
                continue;
            int cycles = duration(gemm, plan, multiprocessors);
            if (cycles < shortest) {
                shortest = cycles;
                best = plan;
            }
        }
    }
    best.cluster = best.splits == 1 && best.rows >= 128 ? 2 : 1;
    best.spans = blocks_for(best.spans, best.cluster);
    best.jobs = best.spans * best.groups * best.splits;
    best.fetched_rows = best.cluster == 2 ? best.rows : min(best.rows, gemm.in.rows);
    best.whole_turns = count_whole_turns(gemm, best, multiprocessors);
    return best;
}

/* Calls `body` with the kernel, the size of its shared memory, and the columns of a slot. */
template <typename T, DataType W, int ROWS = MOST_ROWS, typename Body>
cudaError_t with_kernel(int rows, bool is_fp8, Body body) {
    if constexpr (ROWS > LEAST_ROWS)
        if (rows < ROWS)
            return with_kernel<T, W, ROWS / 2>(rows, is_fp8, body);
    auto with_tiling = [&](auto tiling) {
        using L = decltype(tiling);
        return body(gemm_wgmma<T, L>, sizeof(Shared<L>), L::COLUMNS);
    };
    return is_fp8 ? with_tiling(Tiling<W, ROWS, W == TYPE_FP8>()) : with_tiling(Tiling<W, ROWS, false>());
}

} // namespace

cudaError_t prepare_gemm_wgmma(DataType type, DataType weight_type, Hardware) {
    return with_weights(type, weight_type, [](auto element, auto weights) {
        cudaError_t status = cudaSuccess;
        for (int rows = LEAST_ROWS; rows <= MOST_ROWS; rows *= 2)
            for (bool is_fp8 : {false, true})
                status = status
                             ?: with_kernel<decltype(element), decltype(weights)::value>(
                                    rows, is_fp8, [](auto kernel, size_t bytes, int) {
                                        return prepare_specialised(kernel, bytes);
                                    });
        return status;
    });
}

cudaError_t launch_gemm_wgmma(Launch launch, Gemm gemm) {
    const Hardware &hardware = launch.hardware;
    Plan plan = choose_plan(gemm, hardware.multiprocessors);
    int blocks = min(hardware.multiprocessors / plan.cluster, plan.jobs) * plan.cluster;
    bool is_fp8 = gemm.weight.takes_fp8;
    size_t row_bytes = is_fp8 ? fp8_pitch(gemm.in.columns) : elements_size(gemm.in.type, gemm.in.columns);
    auto start = [&](auto kernel, size_t bytes, int columns) {
        plan.boxes = WeightBoxes(gemm, TILES, columns);
        bool is_mapped = plan.boxes.map(hardware, &plan.maps, TILES) &&
                         map_tensor(hardware, &plan.in, is_fp8 ? gemm.fp8.elements : gemm.in.data,
                                    {{row_bytes, 1, ROW_BYTES},
                                     {(size_t)gemm.in.rows, row_bytes, plan.fetched_rows / plan.cluster}},
                                    true);
        Shape shape = {dim3(blocks), SPECIALISED_THREADS, bytes, plan.cluster};
        return is_mapped ? enqueue(launch, shape, kernel, plan, gemm, launch.scratch) : cudaErrorInvalidValue;
    };
    return with_weights(gemm.in.type, gemm.weight.type, [&](auto element, auto weights) {
        return with_kernel<decltype(element), decltype(weights)::value>(plan.rows, is_fp8, start);
    });
}
