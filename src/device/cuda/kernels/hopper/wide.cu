/* Products of several rows with quantised weights, up to a whole prompt.
 *
 * A tile is 64 pairs of weight rows by ROWS rows of activations. One thread has the copy engine bring both
 * into a ring in shared memory, as they are stored. Two teams take half of the pairs each: they widen their
 * weights in registers while the tensor cores work on the ones before. Blocks stay, and take tiles in turn.
 *
 * Where tiles are many, two blocks form a cluster and each fetches half of the activations for both; that
 * saves power, which is the limit there. Where tiles are few, blocks split the columns. */
#include "wide_ending.cuh"

namespace {

/* ---- Feeding */

template <int BITS, int ROWS>
__device__ void feed(const Thin &thin, const Plan &plan, Shared<BITS, ROWS> &shared) {
    constexpr int STAGES = Shared<BITS, ROWS>::STAGES;
    auto fetch_weights = [&](const Share &share, int column, int slot) {
        Stage<BITS, ROWS> &stage = shared.stages[slot];
        shared.filled[slot].arrive_expecting(sizeof stage.weights + plan.fetched_rows * sizeof stage.in[0]);
        for (int half = 0; half < 2; half++)
            copy_box(stage.weights[half], plan.weights, column * BITS / 8, share.upper + half * plan.distance,
                     shared.filled[slot], usual_policy());
    };
    Share share = Share::first(thin, plan);
    int early = min((share.end - share.begin) / STAGE_COLUMNS, STAGES);
    for (int slot = 0; slot < early; slot++)
        fetch_weights(share, share.begin + slot * STAGE_COLUMNS, slot);
    wait_for_previous();

    for (Cursor at; share.index < plan.shares; share = share.next(thin, plan)) {
        for (int column = share.begin; column < share.end; column += STAGE_COLUMNS, at.advance(STAGES)) {
            shared.emptied[at.slot].await(at.phase - 1);
            if (early > 0)
                early--;
            else
                fetch_weights(share, column, at.slot);
            auto &in = shared.stages[at.slot].in;
            if (int row = blockIdx.x % 2 * ROWS / 2; plan.cluster == 2)
                copy_box_to_both(in[row], plan.in, 2 * column, share.first_row + row, shared.filled[at.slot]);
            else
                copy_box(in, plan.in, 2 * column, share.first_row, shared.filled[at.slot], usual_policy());
        }
    }
}

/* ---- Multiplying. A warp's instructions for a stage take almost as long as the products of 256 rows do, so
 * each one counts. */

/* A pair that has one element of `pair` in both places. */
template <typename T> __device__ uint32_t twice(uint32_t pair, int index) {
    TwoOf<T> both = reinterpret_cast<TwoOf<T> &>(pair);
    both = index ? TwoOf<T>(both.y, both.y) : TwoOf<T>(both.x, both.x);
    return reinterpret_cast<uint32_t &>(both);
}

/* The scales of a pair. Its four lanes hold those of a window of four groups, and have asked for the next. A
 * window is a whole number of turns. */
template <typename T, int BITS> struct Scales {
    Matrix<BITS> matrix;
    const float *rows[2];
    int window;
    uint32_t place, step;         /* the top two bits say which lane has the next piece's scales */
    uint32_t scales, zero_points; /* the upper row's and the lower row's */
    float2 next;

    __device__ void aim(const Share &share, int distance) {
        for (int half = 0; half < 2; half++)
            rows[half] =
                matrix.scales(min(share.upper + own_pair() + half * distance, matrix.tensor.rows - 1));
        step = matrix.reciprocal * (PIECE_COLUMNS / 4);
        place = share.begin / PIECE_COLUMNS * step;
        window = matrix.group_of(share.begin) / 4;
        next = {load(rows[0]), load(rows[1])};
    }

    /* Returns the column at which the new window ends. */
    __device__ int advance() {
        Widener<T, BITS> upper(next.x), lower(next.y);
        scales = pick_bytes(upper.scales, lower.scales, 0x5410);
        zero_points = pick_bytes(upper.zero_points, lower.zero_points, 0x5410);
        window++;
        next = {load(rows[0]), load(rows[1])};
        return window * 4 * matrix.tensor.group;
    }

    /* Those of the next piece. */
    __device__ void take(Widener<T, BITS> (&halves)[2]) {
        uint32_t lane = place >> 30, both = __shfl_sync(ALL_LANES, scales, lane, 4);
        halves[0].scales = twice<T>(both, 0);
        halves[1].scales = twice<T>(both, 1);
        both = BITS == 4 ? __shfl_sync(ALL_LANES, zero_points, lane, 4) : 0;
        halves[0].zero_points = twice<T>(both, 0);
        halves[1].zero_points = twice<T>(both, 1);
        place += step;
    }

  private:
    __device__ float load(const float *row) const {
        float scale;
        row += min(window * 4 + threadIdx.x % 4, matrix.group_of(matrix.tensor.columns - 1));
        asm volatile("ld.global.nc.L2::256B.f32 %0, [%1];" : "=f"(scale) : "l"(row));
        return scale;
    }
};

/* A lane's weights of one stage, for its four products. `first` is the address of the upper row's first
 * chunk; the copy engine has swizzled the chunks. */
template <typename T, int BITS>
__device__ void widen_stage(uint32_t (&weights)[16], uint32_t first, uint32_t selector,
                            const Widener<T, BITS> (&wideners)[2][2]) {
#pragma unroll
    for (int i = 0; i < 16; i++) {
        int pack = i / 2, half = i % 2;
        const Widener<T, BITS> &widener = wideners[pack / 4][half];
        uint4 chunk = static_cast<const uint4 *>(
            __cvta_shared_to_generic(first ^ pack * BITS / 16 * 16))[half * PAIRS * CHUNKS<BITS>];
        weights[i] = widener.scaled(widener.unscaled(pack_in<BITS>(chunk, pack % (16 / BITS)), selector));
    }
}

__device__ void release(Barrier &emptied, int cluster) {
    __syncwarp();
    if (int block = threadIdx.x % WARP; block < cluster)
        emptied.arrive_in(block);
}

/* Returns the slot of the last stage, whose products are still running. */
template <typename T, int BITS, int ROWS>
__device__ int multiply(float (&sums)[ROWS / 2], const Share &share, Scales<T, BITS> &scales, int cluster,
                        Shared<BITS, ROWS> &shared, Cursor &at) {
    uint32_t first_chunk = opaque(shared_address(
        &shared.stages[0].weights[0][own_pair()][own_pair() * CHUNKS<BITS> / 8 % CHUNKS<BITS>]));
    uint32_t selector = opaque(Widener<T, BITS>::selector(threadIdx.x % 4));
    uint32_t first_rows = describe_rows(shared.stages[0].in);
    int previous = -1;
#pragma unroll 1
    for (int column = share.begin; column < share.end;) {
#pragma unroll 1
        for (int end = min(scales.advance(), share.end); column < end; column += TURN_COLUMNS) {
#pragma unroll
            for (int stage = 0; stage < 2; stage++) {
                Widener<T, BITS> wideners[2][2]; /* for each piece and half */
                scales.take(wideners[0]);
                scales.take(wideners[1]);
                shared.filled[at.slot].await(at.phase);
                uint32_t weights[16], offset = at.slot * sizeof(Stage<BITS, ROWS>);
                widen_stage(weights, first_chunk + offset, selector, wideners);
                begin_products();
#pragma unroll
                for (int i = 0; i < 16; i += 4)
                    start_product<T>(sums, {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]},
                                     first_rows + offset / 16 + i / 2, stage + i > 0 || previous >= 0);
                commit_products();
                await_products<1>();
                if (stage > 0 || previous >= 0)
                    release(shared.emptied[previous], cluster);
                previous = at.slot;
                at.advance(shared.STAGES);
            }
        }
    }
    return previous;
}

/* After the last tile the multipliers are free, and help to write it. */
template <typename T, int BITS, int ROWS>
__device__ void multiply_shares(const Thin &thin, const Plan &plan, const Step *step,
                                Shared<BITS, ROWS> &shared, SplitScratch scratch) {
    Cursor at;
    Share share = Share::first(thin, plan);
    Scales<T, BITS> scales = {{thin.weight}};
    scales.aim(share, plan.distance);
    float sums[ROWS / 2] = {};
    for (int phase = 0;; phase++) {
        int last_slot = multiply<T>(sums, share, scales, plan.cluster, shared, at);
        Share next = share.next(thin, plan);
        scales.aim(next, plan.distance);
        shared.results.written.await(phase - 1);
        await_products<0>();
        pin(sums);
        release(shared.emptied[last_slot], plan.cluster);

        bool ends = plan.splits == 1 || merge_splits(sums, share, plan.splits, scratch);
        if (ends)
            hand_over<T>(thin, share, sums, shared.results);
        if (threadIdx.x == 0)
            shared.results.exist = ends;
        shared.results.handed.arrive();
        if (next.index >= plan.shares) {
            shared.results.handed.await(phase);
            return write_results<T>(thin, step, share, shared.results, WRITERS + threadIdx.x,
                                    WRITERS + MULTIPLIERS);
        }
        share = next;
    }
}

template <typename T, int ROWS>
__device__ void write_shares(const Thin &thin, const Plan &plan, const Step *step, Results<ROWS> &results,
                             int writer) {
    Share share = Share::first(thin, plan);
    for (int phase = 0; share.index < plan.shares; phase++) {
        Share next = share.next(thin, plan);
        results.handed.await(phase);
        write_results<T>(thin, step, share, results, writer,
                         next.index < plan.shares ? WRITERS : WRITERS + MULTIPLIERS);
        results.written.arrive();
        share = next;
    }
}

template <typename T, int BITS, int ROWS>
__global__ void __launch_bounds__(THREADS, blocks_each(ROWS))
    wide_product(const __grid_constant__ Plan plan, const __grid_constant__ Thin thin, const Step *step,
                 SplitScratch scratch) {
    auto &shared = shared_as<Shared<BITS, ROWS>>();
    static_assert(sizeof shared <= shared.ROOM);
    if (threadIdx.x < shared.STAGES) {
        shared.filled[threadIdx.x].init(1);
        shared.emptied[threadIdx.x].init(plan.cluster * MULTIPLIERS / WARP);
        if (threadIdx.x == 0) {
            shared.results.handed.init(MULTIPLIERS);
            shared.results.written.init(WRITERS);
        }
        publish_barriers();
    }
    meet_cluster();
    let_next_start();

    /* Only the feeder waits for the previous kernel; the others come after its activations. */
    if (warp_index() < MULTIPLIERS / WARP) {
        take_registers<Registers<ROWS>::TAKEN>();
        multiply_shares<T>(thin, plan, step, shared, scratch);
    } else {
        give_up_registers<Registers<ROWS>::KEPT>();
        if (int writer = threadIdx.x - (THREADS - WRITERS); writer >= 0)
            write_shares<T>(thin, plan, step, shared.results, writer);
        else if (threadIdx.x == MULTIPLIERS)
            feed(thin, plan, shared);
    }
    __syncwarp();
    if (plan.cluster == 2)
        meet_cluster(); /* the other block may still be arriving at this one's barriers */
}

/* ---- Planning */

/* Roughly, in cycles, as measured on an H200. A block that has its multiprocessor to itself is quicker. */
int duration(const Plan &plan, int turns, int multiprocessors) {
    int together = min(blocks_for(plan.shares, multiprocessors), blocks_each(plan.rows));
    int turn = plan.rows == 256 ? 2080 : plan.rows == 128 ? 1500 : 700 + 500 * together;
    int merging = plan.splits > 1 ? 3000 + 8 * (plan.splits + 1) * plan.rows : 0;
    return blocks_for(plan.shares, multiprocessors * together) *
               (blocks_for(turns, plan.splits) * turn + 500) +
           merging + 12 * plan.rows;
}

Plan choose_plan(const Thin &thin, int multiprocessors) {
    int weight_tiles = blocks_for(thin.weight.rows, 2 * PAIRS),
        turns = blocks_for(thin.in.columns, TURN_COLUMNS);
    Plan best = {}, plan = {};
    int shortest = INT32_MAX;
    for (plan.rows = LEAST_ROWS; plan.rows <= WIDE_TILE_ROWS; plan.rows *= 2) {
        plan.row_tiles = blocks_for(thin.out.rows, plan.rows);
        int tiles = weight_tiles * plan.row_tiles;
        int most_splits = max(min(multiprocessors * blocks_each(plan.rows) / tiles, turns), 1);
        for (plan.splits = 1; plan.splits <= most_splits; plan.splits++) {
            plan.shares = tiles * plan.splits;
            if (int cycles = duration(plan, turns, multiprocessors); cycles < shortest) {
                shortest = cycles;
                best = plan;
            }
        }
    }
    best.cluster = best.splits == 1 && best.rows >= 128 ? 2 : 1;
    best.shares = blocks_for(weight_tiles, best.cluster) * best.row_tiles * best.splits;
    best.fetched_rows = best.cluster == 2 ? best.rows : min(best.rows, thin.out.rows);
    best.distance = thin.ending == ENDING_WITH_GATE ? thin.out.columns : PAIRS;
    return best;
}

/* Calls `body` with the kernel, the size of its shared memory, and the registers that it must have. */
template <int ROWS = WIDE_TILE_ROWS, typename Body>
cudaError_t with_kernel(DataType type, DataType weights, int rows, Body body) {
    if constexpr (ROWS > LEAST_ROWS)
        if (rows < ROWS)
            return with_kernel<ROWS / 2>(type, weights, rows, body);
    return with_type(type, [&](auto element) {
        using T = decltype(element);
        return weights == TYPE_FP8
                   ? body(wide_product<T, 8, ROWS>, sizeof(Shared<8, ROWS>), Registers<ROWS>::AT_START)
                   : body(wide_product<T, 4, ROWS>, sizeof(Shared<4, ROWS>), Registers<ROWS>::AT_START);
    });
}

} // namespace

cudaError_t prepare_wide(DataType type) {
    auto prepare = [](auto kernel, size_t bytes, int registers) {
        cudaFuncAttributes attributes = {};
        cudaError_t status = allow_shared(kernel, bytes) ?: cudaFuncGetAttributes(&attributes, kernel);
        return status ?: attributes.numRegs < registers ? cudaErrorLaunchOutOfResources : cudaSuccess;
    };
    cudaError_t status = cudaSuccess;
    for (DataType weights : {TYPE_FP8, TYPE_INT4})
        for (int rows = LEAST_ROWS; rows <= WIDE_TILE_ROWS; rows *= 2)
            status = status ?: with_kernel(type, weights, rows, prepare);
    return status;
}

cudaError_t launch_wide(Launch launch, Thin thin, SplitScratch scratch) {
    const Hardware &hardware = launch.hardware;
    Plan plan = choose_plan(thin, hardware.multiprocessors);
    if (!map_swizzled(hardware, &plan.in, thin.in, plan.fetched_rows / plan.cluster, STAGE_COLUMNS) ||
        !map_swizzled(hardware, &plan.weights, thin.weight, PAIRS, STAGE_COLUMNS))
        return cudaErrorInvalidValue;
    int clusters = min(hardware.multiprocessors * blocks_each(plan.rows) / plan.cluster, plan.shares);
    return with_kernel(thin.in.type, thin.weight.type, plan.rows, [&](auto kernel, size_t bytes, int) {
        return enqueue(launch, {dim3(clusters * plan.cluster), THREADS, bytes, plan.cluster}, kernel, plan,
                       thin, launch.step, scratch);
    });
}
