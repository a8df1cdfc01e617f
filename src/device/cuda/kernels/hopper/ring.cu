/* The product of one row with weights of any type, or with its chosen experts: the step of a lone stream.
 *
 * There is one block for each multiprocessor, and the blocks take tiles of 8 pairs of weight rows in turn.
 * The copy engine brings them, a stage at a time, into a ring of slots in shared memory. Each slot has a
 * feeder: a warp that refills it, and ends the tiles that finish there. The other warps multiply, each one
 * line of every stage. A block starts as soon as the previous kernel has left room, and fills its ring while
 * it waits for the row. That keeps memory busy in between.
 */
#include "lone_row.cuh"

namespace {

constexpr int WARPS = 16; /* that multiply */
constexpr int THREADS = WARPS * WARP;
constexpr int MOST_SLOTS = 4;
constexpr int TILE = 16;                    /* weight rows: 8 upper ones, then their lower ones */
constexpr int MOST_STAGED_BYTES = 80 << 10; /* which leaves room for three slots */

/* A multiprocessor gets what it asks for in order, so the row would wait behind a whole ring of weights. Only
 * so many slots are asked for at first, and each that lands lets another go, by ending an extra phase of its
 * `emptied`. */
constexpr int FIRST_SLOTS = 2;

struct alignas(128) Shared {
    Barrier filled[MOST_SLOTS], emptied[MOST_SLOTS];
    float squares[WARPS];
    float2 sums[MOST_SLOTS][WARPS][8];
    /* The slots follow, each of them weights and then scales; then the activations. */
};

struct Layout {
    CUtensorMap weights;
    int distance;    /* within a pair of weight rows */
    int tiles;       /* of a matrix */
    int all_tiles;   /* of all choices */
    int stages;      /* of a tile */
    int stage_bytes; /* of each row: whole lines */
    int scale_shift; /* a slot has a scale for each 2^scale_shift segments */
    int scale_pitch; /* floats for each row of a slot */
    int slots, slot_bytes;
};

__device__ char *slot_at(Shared &shared, const Layout &layout, int slot) {
    return reinterpret_cast<char *>(&shared + 1) + slot * layout.slot_bytes;
}

__device__ float *scales_in(char *slot, const Layout &layout) {
    return reinterpret_cast<float *>(slot + TILE * layout.stage_bytes);
}

/* It has the fewest tiles, so it does what only one block must. */
__device__ bool is_last_block() {
    return blockIdx.x == gridDim.x - 1;
}

/* ---- The feeders */

/* One stage of one of the block's tiles. */
struct Place {
    int tile, stage;
    int choice = 0, first = 0; /* with experts: which, and its first weight row */
    int upper = 0;

    /* Carries `stage` over into `tile` and works out the rest. False beyond the last tile. */
    __device__ bool settle(const Thin &thin, const Grouping &grouping, const Layout &layout) {
        for (; stage >= layout.stages; stage -= layout.stages)
            tile += gridDim.x;
        if (tile >= layout.all_tiles)
            return false;
        if (grouping.experts > 0) {
            choice = (unsigned)tile / layout.tiles;
            first = __ldcg(&grouping.routes.choices[choice].expert) * thin.weight.rows;
        }
        upper = upper_row((tile - choice * layout.tiles) * 8, layout.distance);
        return true;
    }
};

/* Beyond the end of a row or of the matrix, the last scale repeats. */
template <int BITS>
__device__ void fetch_scales(const Matrix<BITS> &matrix, const Layout &layout, const Place &place,
                             float *target) {
    int lane = threadIdx.x % WARP;
    const float *rows[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        rows[i] =
            matrix.scales(place.first + min(place.upper + i % 2 * 4 + lane / 8 + i / 2 * layout.distance,
                                            matrix.tensor.rows - 1));
    target += lane / 8 * layout.scale_pitch;
#pragma unroll 1
    for (int at = lane % 8; at << layout.scale_shift < layout.stage_bytes / SEGMENT_BYTES; at += 8) {
        unsigned offset = place.stage * layout.stage_bytes + (at << layout.scale_shift) * SEGMENT_BYTES;
        unsigned group = matrix.group_of(min(offset * 8 / BITS, matrix.tensor.columns - 1));
#pragma unroll
        for (int i = 0; i < 4; i++)
            copy_word(target + 4 * i * layout.scale_pitch + at, rows[i] + group);
    }
}

/* The scales' copies are left for the caller to await. */
template <int BITS>
__device__ void fetch(const Matrix<BITS> &matrix, const Layout &layout, const Place &place, char *slot,
                      Barrier &filled) {
    if (threadIdx.x % WARP == 0) {
        filled.arrive_expecting(TILE * layout.stage_bytes);
        for (int half = 0; half < 2; half++)
            copy_box(slot + half * 8 * layout.stage_bytes, layout.weights,
                     place.stage * layout.stage_bytes / 8, place.first + place.upper + half * layout.distance,
                     filled, streaming_policy());
    }
    __syncwarp();
    if constexpr (BITS < 16) {
        fetch_scales(matrix, layout, place, scales_in(slot, layout));
        commit_copies();
    }
}

/* Lane p gets the total of pair p. */
__device__ float2 add_up(const float2 (&sums)[WARPS][8]) {
    int lane = threadIdx.x % WARP;
    float2 total = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; warp += 4)
        total = {total.x + sums[warp + lane / 8][lane % 8].x, total.y + sums[warp + lane / 8][lane % 8].y};
    return sum_between<8, WARP>(total);
}

/* An empty slot is memory at rest, so all that can be is worked out before the wait, or after the fetch. */
template <typename T, int BITS>
__device__ void feed(const Thin &thin, const Grouping &grouping, const Layout &layout, const Step *step,
                     Shared &shared, int slot) {
    int lane = threadIdx.x % WARP;
    Matrix<BITS> matrix = {thin.weight};
    Place next = {(int)blockIdx.x, slot}, done = next;
    Rotation rotation = {};
    bool exists = true;
#pragma unroll 1
    for (int phase = 0; exists; phase++, done = next, next.stage += layout.slots) {
        exists = next.settle(thin, grouping, layout);
        bool ends = phase > 0 && done.stage == layout.stages - 1;
        if (ends && thin.ending == ENDING_WITH_ROPE)
            rotation = rotation_of(thin.attention, step, 0, (done.upper + lane) % layout.distance);

        shared.emptied[slot].await(slot < FIRST_SLOTS ? phase - 1 : phase);
        float2 total = ends ? add_up(shared.sums[slot]) : float2{};
        if (exists)
            fetch(matrix, layout, next, slot_at(shared, layout, slot), shared.filled[slot]);
        if (ends && lane < 8)
            end_pair<T>(thin, done.choice, done.upper + lane, layout.distance, total, rotation);
        if (BITS < 16 && exists) {
            await_copies<0>();
            shared.filled[slot].arrive();
        }
        if (phase == 0 && slot + FIRST_SLOTS < layout.slots) {
            if (exists)
                shared.filled[slot].await(0);
            if (lane == 0)
                shared.emptied[slot + FIRST_SLOTS].arrive(THREADS);
        }
    }
}

/* ---- Before the product. Each of these waits for the previous kernel once it has done what it can without.
 */

__device__ float sum_over_warps(float value, Shared &shared) {
    if (value = warp_sum(value); threadIdx.x % WARP == 0)
        shared.squares[threadIdx.x / WARP] = value;
    meet(THREADS);
    float sum = 0;
    for (float part : shared.squares)
        sum += part;
    return sum;
}

/* Every block works the norm out for itself, which is quicker than waiting for a kernel that does it once. */
template <typename T, int BITS>
__device__ void stage_normed(const AddNorm &add_norm, Shared &shared, LoneRow<T, BITS> row) {
    constexpr int OWN = THIN_MAX_NORM_COLUMNS / PACK / THREADS;
    int packs = add_norm.partial.columns / PACK;
    Pack<float> weights[OWN], values[OWN] = {};
    Pack<T> added[OWN] = {};
#pragma unroll
    for (int i = 0; i < OWN; i++)
        weights[i] = reinterpret_cast<const Pack<float> *>(
            add_norm.norm.weight)[min((int)threadIdx.x + i * THREADS, packs - 1)];
    wait_for_previous();
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        if (int index = threadIdx.x + i * THREADS; index < packs) {
            added[i] = static_cast<const Pack<T> *>(add_norm.partial.data)[index];
            values[i] = residual_before(add_norm, index);
        }
    }
    float squares = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++)
        squares += square_sum(add(values[i], added[i]));
    float scale =
        rsqrtf(sum_over_warps(squares, shared) / (float)add_norm.partial.columns + add_norm.norm.epsilon);
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        int index = threadIdx.x + i * THREADS;
        if (index >= padded_packs(add_norm.partial.columns))
            break;
        Pack<T> normed = normalize<T>(values[i], scale, weights[i]);
        row.put(index, reinterpret_cast<uint4 &>(normed));
        if (index < packs && is_last_block()) {
            static_cast<Pack<float> *>(add_norm.after.data)[index] = values[i];
            static_cast<Pack<T> *>(add_norm.normed.data)[index] = normed;
        }
    }
}

/* The second product of experts has a row for each choice. */
template <typename T, int BITS> __device__ void stage_plainly(Tensor in, LoneRow<T, BITS> rows) {
    constexpr int LOADS = 4;
    unsigned packs = in.columns / PACK, padded = padded_packs(in.columns), count = in.rows * padded;
    wait_for_previous();
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < count; first += LOADS * THREADS) {
        uint4 loaded[LOADS] = {};
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            unsigned index = first + i * THREADS, row = in.rows > 1 ? index / padded : 0,
                     pack = index - row * padded;
            if (index < count && pack < packs)
                loaded[i] = static_cast<const uint4 *>(in.data)[row * packs + pack];
        }
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (first + i * THREADS < count)
                rows.put(first + i * THREADS, loaded[i]);
    }
}

/* ---- The product */

template <typename T, int BITS>
__device__ void multiply(const Thin &thin, const Layout &layout, Shared &shared, int warp) {
    constexpr int LINE_PACKS = LINE_BYTES / BITS;
    int padded = padded_packs(thin.in.columns), pair = threadIdx.x % WARP / 4;
    LoneRow<T, BITS> rows(slot_at(shared, layout, layout.slots), thin.in.rows * padded);
    if (thin.normalizes)
        stage_normed(thin.add_norm, shared, rows);
    else
        stage_plainly(thin.in, rows);
    meet(THREADS);
    if (thin.normalizes && is_last_block() && threadIdx.x == THREADS - 1)
        cross(thin.counters, thin.mark);
    __syncwarp();

    Cursor at;
    int stage_lines = layout.stage_bytes / LINE_BYTES;
    int lines = warp < stage_lines ? blocks_for(thin.in.columns, LINE_PACKS * PACK) : 0;
    for (int tile = blockIdx.x; tile < layout.all_tiles; tile += gridDim.x) {
        unsigned row = thin.in.rows > 1 ? (unsigned)tile / layout.tiles : 0;
        float2 total = {};
#pragma unroll 1
        for (int stage = 0, line = warp; stage < layout.stages;
             stage++, line += stage_lines, at.advance(layout.slots)) {
            char *slot = slot_at(shared, layout, at.slot);
            const char *weights = slot + pair * layout.stage_bytes + warp * LINE_BYTES;
            const float *scales = scales_in(slot, layout) + pair * layout.scale_pitch;
            shared.filled[at.slot].await(at.phase);
            if (line < lines)
                rows.add_line(total, row * padded + line * LINE_PACKS,
                              {{weights, weights + 8 * layout.stage_bytes},
                               {scales, scales + 8 * layout.scale_pitch},
                               8 * warp,
                               layout.scale_shift});
            if (stage == layout.stages - 1)
                if (total = sum_between<1, 4>(total); threadIdx.x % 4 == 0)
                    shared.sums[at.slot][warp][pair] = total;
            shared.emptied[at.slot].arrive();
        }
    }
}

/* The bound is for more threads than it has, which leaves registers for a small kernel beside it. */
template <typename T, int BITS>
__global__ void __launch_bounds__(768, 1)
    ring_product(const __grid_constant__ Layout layout, const __grid_constant__ Thin thin,
                 const __grid_constant__ Grouping grouping, const Step *step) {
    Shared &shared = shared_as<Shared>();
    if (threadIdx.x < MOST_SLOTS) {
        shared.filled[threadIdx.x].init(BITS < 16 ? WARP + 1 : 1);
        shared.emptied[threadIdx.x].init(THREADS);
        publish_barriers();
    } else if (threadIdx.x == WARP) {
        prefetch_map(layout.weights);
    }
    __syncthreads();
    /* The experts' first product lets the second start only after this, so both find the choices made. */
    if (grouping.experts > 0 && thin.ending == ENDING_WITH_GATE)
        wait_for_previous();
    let_next_start();
    if (int warp = warp_index(); warp < WARPS)
        multiply<T, BITS>(thin, layout, shared, warp);
    else
        feed<T, BITS>(thin, grouping, layout, step, shared, warp - WARPS);
}

/* All but the map and the number of slots. A row is cut into stages of one size, so little is fetched in
 * vain. */
Layout lay_out(const Thin &thin) {
    Tensor weight = thin.weight;
    int lines = blocks_for(elements_size(weight.type, weight.columns), LINE_BYTES);
    Layout layout = {};
    layout.distance = pair_distance(thin);
    layout.tiles = pair_count(thin) / 8;
    layout.all_tiles = layout.tiles * thin.out.rows;
    layout.stages = blocks_for(lines, WARPS);
    layout.stage_bytes = blocks_for(lines, layout.stages) * LINE_BYTES;
    if (type_is_quantised(weight.type)) {
        int segments = layout.stage_bytes / SEGMENT_BYTES;
        layout.scale_shift =
            __builtin_ctz(segments | elements_size(weight.type, weight.group) / SEGMENT_BYTES);
        layout.scale_pitch = segments >> layout.scale_shift | 1; /* odd, against bank conflicts */
    }
    layout.slot_bytes =
        blocks_for(TILE * (layout.stage_bytes + layout.scale_pitch * sizeof(float)), 128) * 128;
    return layout;
}

} // namespace

cudaError_t prepare_ring(DataType type, Hardware hardware) {
    cudaError_t status = cudaSuccess;
    for (DataType weights : {type, TYPE_FP8, TYPE_INT4})
        status = status ?: with_weights(type, weights, [&](auto element, auto bits) {
            return allow_most_shared(ring_product<decltype(element), decltype(bits)::value>, hardware);
        });
    return status;
}

bool ring_takes(Tensor in) {
    return in.rows * lone_row_bytes(in.columns) <= MOST_STAGED_BYTES;
}

cudaError_t launch_ring(Launch launch, Thin thin, Grouping grouping) {
    Layout layout = lay_out(thin);
    Tensor all = thin.weight;
    all.rows *= max(grouping.experts, 1);
    if (!map_plainly(launch.hardware, &layout.weights, all, 8, layout.stage_bytes))
        return cudaErrorInvalidValue;
    int blocks = min(launch.hardware.multiprocessors, layout.all_tiles);
    int fixed_bytes = sizeof(Shared) + thin.in.rows * lone_row_bytes(thin.in.columns);
    int room = (launch.hardware.max_shared_bytes - fixed_bytes) / layout.slot_bytes;
    layout.slots = min(min(room, MOST_SLOTS), blocks_for(layout.all_tiles, blocks) * layout.stages);
    Shape shape = {dim3(blocks), (WARPS + layout.slots) * WARP,
                   (size_t)fixed_bytes + layout.slots * layout.slot_bytes};
    return with_weights(thin.in.type, all.type, [&](auto element, auto bits) {
        return enqueue(launch, shape, ring_product<decltype(element), decltype(bits)::value>, layout, thin,
                       grouping, launch.step);
    });
}
