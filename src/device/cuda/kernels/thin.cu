/* Products of a few rows with a weight matrix, where reading the weights is the whole cost.
 *
 * There is one block for each multiprocessor, and each takes an equal run of tiles. A tile is 8 pairs of
 * weight rows. The warps share out the columns, and each streams its weights through a ring of its own in
 * shared memory. The rings fill before the previous kernel has ended, which keeps memory busy in between.
 *
 * A lane gives the tensor cores 16 neighbouring bytes at a time. That is not the order of columns that the
 * instruction expects, which is harmless, since the activations are read in the same order. */
#include "product.cuh"

namespace {

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int STAGES = 5;                          /* of a ring, each one tile by WARP_COLUMNS */
constexpr int WARP_COLUMNS = 8 * PACK;             /* one line of the cache */
constexpr int STEP_COLUMNS = WARPS * WARP_COLUMNS; /* that the block covers at once */
constexpr int GROUP = 4;                           /* tiles that share each load of activations */
constexpr int NORM_PACKS = THIN_MAX_NORM_COLUMNS / PACK / THREADS;

struct Shared {
    uint4 rings[WARPS][STAGES][16][8];
    float4 partials[2][WARPS][WARP];
    Rotation rotations[THIN_MAX_FUSED_ROWS][64]; /* for each of a head's pairs */
    /* The activations follow, if they are staged. */
};

extern __shared__ uint4 shared_memory[];

struct Layout {
    int pair_distance; /* in weight rows */
    bool staged;
};

/* The order in which a block goes through its weights: group by group, then by columns, then tile by tile. */
struct Cursor {
    int group, end, column, tile;

    __device__ void advance(int depth) {
        if (++tile < min(group + GROUP, end))
            return;
        column += STEP_COLUMNS;
        if (column >= depth) {
            column = 0;
            group += GROUP;
        }
        tile = group;
    }
};

/* A warp's stream of weights. Odd rows lie half a line aside, so that reading them meets no bank conflict. */
template <typename T> struct Ring {
    const Tensor &weight;
    const Layout &layout;
    uint4 (&stages)[STAGES][16][8];
    Cursor next;
    int stage = 0;
    uint64_t policy = streaming_policy();

    __device__ void fetch() {
        int lane = threadIdx.x % WARP;
        int column = next.column + threadIdx.x / WARP * WARP_COLUMNS + lane % 8 * PACK;
        int upper = upper_row(next.tile * 8, layout.pair_distance);
        if (next.tile < next.end) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int at = 4 * i + lane / 8, row = upper + at % 8 + (i < 2 ? 0 : layout.pair_distance);
                bool real = row < weight.rows && column < weight.columns;
                const T *source = (const T *)weight.data + (real ? (size_t)row * weight.columns + column : 0);
                asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                                 shared_address(&stages[stage][at][lane % 8 ^ at % 2 * 4])),
                             "l"(source), "r"(real ? 16 : 0), "l"(policy)
                             : "memory");
            }
            next.advance(weight.columns);
        }
        commit_copies();
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }

    __device__ void fill() {
        for (int i = 0; i < STAGES; i++)
            fetch();
    }

    /* Waits for the oldest stage, takes it, and starts to refill it. */
    __device__ void take(uint4 (&upper)[2], uint4 (&lower)[2]) {
        int row = threadIdx.x % WARP / 4, pack = threadIdx.x % 4 ^ row % 2 * 4;
        await_copies<STAGES - 1>();
        __syncwarp();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            upper[half] = stages[stage][row][pack ^ half * 4];
            lower[half] = stages[stage][row + 8][pack ^ half * 4];
        }
        __syncwarp();
        fetch();
    }
};

/* A lane's activations for one step of columns. TILES is the rows over 8. */
template <typename T, int TILES> struct Activations {
    uint4 at[TILES][2] = {};

    __device__ Activations(const T *in, int rows, int depth, int step_column) {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            int row = i / 2 * 8 + threadIdx.x % WARP / 4;
            int column =
                step_column + threadIdx.x / WARP * WARP_COLUMNS + (i % 2 * 4 + threadIdx.x % 4) * PACK;
            if (row < rows && column < depth)
                at[i / 2][i % 2] = *reinterpret_cast<const uint4 *>(in + row * depth + column);
        }
    }
};

/* ---- Before the product. Each of these waits for the previous kernel once it has done what it can without.
 */

__device__ void stage_plainly(Tensor in, uint4 *staged, bool wanted) {
    wait_for_previous();
#pragma unroll 8
    for (int i = threadIdx.x; wanted && i < in.rows * in.columns / PACK; i += THREADS)
        staged[i] = static_cast<const uint4 *>(in.data)[i];
}

/* Every block works the norm out for itself, which is quicker than waiting for a kernel that does it once. */
template <typename T> __device__ void stage_normed(const AddNorm &add_norm, Pack<T> *staged) {
    int packs = add_norm.partial.columns / PACK;
    Pack<float> weights[NORM_PACKS], values[NORM_PACKS];
#pragma unroll
    for (int i = 0; i < NORM_PACKS; i++)
        if (int index = threadIdx.x + i * THREADS; index < packs)
            weights[i] = reinterpret_cast<const Pack<float> *>(add_norm.norm.weight)[index];
    wait_for_previous();

    for (int first = 0; first < add_norm.partial.rows * packs; first += packs) {
        Pack<T> added[NORM_PACKS];
#pragma unroll
        for (int i = 0; i < NORM_PACKS; i++) {
            int index = first + min((int)threadIdx.x + i * THREADS, packs - 1);
            if (i * THREADS < packs) {
                added[i] = static_cast<const Pack<T> *>(add_norm.partial.data)[index];
                values[i] = residual_before(add_norm, index);
            }
        }
        float squares = 0;
#pragma unroll
        for (int i = 0; i < NORM_PACKS; i++)
            if ((int)threadIdx.x + i * THREADS < packs)
                squares += square_sum(add(values[i], added[i]));
        float scale = rsqrtf(block_sum(squares) / (float)add_norm.partial.columns + add_norm.norm.epsilon);
#pragma unroll
        for (int i = 0; i < NORM_PACKS; i++) {
            if (int index = threadIdx.x + i * THREADS; index < packs) {
                staged[first + index] = normalize<T>(values[i], scale, weights[i]);
                if (blockIdx.x == 0)
                    static_cast<Pack<float> *>(add_norm.after.data)[first + index] = values[i];
            }
        }
    }
}

/* Adds up the warps' sums for 8 rows of one tile. The warps take turns at it, and so do the two buffers. */
template <typename T>
__device__ void reduce(const Thin &thin, const Layout &layout, Shared &shared, const float (&sums)[4],
                       int tile, int first_row, int turn) {
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    shared.partials[turn % 2][warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    if (warp != turn % WARPS)
        return;
    float4 total = {};
    for (const auto &partials : shared.partials[turn % 2])
        total = {total.x + partials[lane].x, total.y + partials[lane].y, total.z + partials[lane].z,
                 total.w + partials[lane].w};
    int distance = layout.pair_distance, upper = upper_row(tile * 8, distance) + lane / 4;
    auto end = [&](int row, float2 pair) {
        if (row < thin.out.rows)
            end_pair<T>(thin, row, upper, distance, pair,
                        shared.rotations[row % THIN_MAX_FUSED_ROWS][upper % distance % 64]);
    };
    end(first_row + lane % 4 * 2, {total.x, total.z});
    end(first_row + lane % 4 * 2 + 1, {total.y, total.w});
}

template <typename T, int TILES>
__device__ void multiply_group(Ring<T> &ring, const T *in, int rows, int tile_count,
                               float (&sums)[GROUP][TILES][4]) {
    int depth = ring.weight.columns;
    Activations<T, TILES> now(in, rows, depth, 0);
    for (int column = 0; column < depth; column += STEP_COLUMNS) {
        Activations<T, TILES> next(in, rows, depth, column + STEP_COLUMNS);
#pragma unroll
        for (int tile = 0; tile < GROUP; tile++) {
            if (tile >= tile_count)
                break;
            uint4 upper[2], lower[2];
            ring.take(upper, lower);
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++) {
                uint4 a = upper[i % 2], b = lower[i % 2], x = now.at[i / 2][i % 2];
                multiply_add<T>(sums[tile][i / 2], {a.x, b.x, a.y, b.y}, x.x, x.y);
                multiply_add<T>(sums[tile][i / 2], {a.z, b.z, a.w, b.w}, x.z, x.w);
            }
        }
        now = next;
    }
}

template <typename T, int TILES>
__global__ void __launch_bounds__(THREADS, 2)
    thin_product(const __grid_constant__ Thin thin, const __grid_constant__ Layout layout, const Step *step) {
    Shared &shared = reinterpret_cast<Shared &>(shared_memory);
    int tiles = pair_count(thin) / 8;
    int first = tiles * blockIdx.x / gridDim.x, end = tiles * (blockIdx.x + 1) / gridDim.x;
    Ring<T> ring = {thin.weight, layout, shared.rings[threadIdx.x / WARP], {first, end, 0, first}};
    ring.fill();
    let_next_start();

    if (int row = threadIdx.x / 64, index = threadIdx.x % 64;
        thin.ending == ENDING_WITH_ROPE && row < thin.out.rows && index < layout.pair_distance)
        shared.rotations[row][index] = rotation_of(thin.attention, step, row, index);
    if (TILES == 1 && thin.normalizes)
        stage_normed(thin.add_norm, (Pack<T> *)(&shared + 1));
    else
        stage_plainly(thin.in, (uint4 *)(&shared + 1), layout.staged);
    __syncthreads();
    if (thin.normalizes && is_first_thread())
        cross(thin.counters, thin.mark);

    const T *in = (const T *)(layout.staged ? (void *)(&shared + 1) : thin.in.data);
    for (int group = first, turn = 0; group < end; group += GROUP) {
        float sums[GROUP][TILES][4] = {};
        multiply_group(ring, in, thin.out.rows, end - group, sums);
#pragma unroll
        for (int i = 0; i < GROUP * TILES; i++)
            if (group + i / TILES < end)
                reduce<T>(thin, layout, shared, sums[i / TILES][i % TILES], group + i / TILES, i % TILES * 8,
                          turn++);
    }
}

/* A multiprocessor cannot read much faster than its even share, so one that gets two blocks holds everything
 * up, and overlapped launches put blocks wherever room first appears. Asking for over half of it rules that
 * out. */
size_t over_half(Hardware hardware) {
    return hardware.max_shared_bytes / 2 + 1024;
}

int shared_limit(Hardware hardware) {
    return min(hardware.max_shared_bytes, 124 << 10);
}

size_t staged_bytes(Tensor in) {
    return sizeof(Shared) + (size_t)in.rows * in.columns * type_size(in.type);
}

} // namespace

cudaError_t prepare_thin(DataType type, Hardware hardware) {
    return with_type(type, [&](auto element) {
        cudaError_t status = allow_shared(thin_product<decltype(element), 1>, shared_limit(hardware));
        return status ?: allow_shared(thin_product<decltype(element), 2>, shared_limit(hardware));
    });
}

bool thin_can_normalize(Hardware hardware, Tensor in) {
    if (in.rows == 1)
        return true;
    return in.rows <= THIN_MAX_FUSED_ROWS && in.columns <= THIN_MAX_NORM_COLUMNS &&
           staged_bytes(in) <= (size_t)shared_limit(hardware);
}

cudaError_t launch_thin(Launch launch, Thin thin) {
    if (thin.out.rows == 1)
        return launch_single(launch, thin);
    Layout layout = {pair_distance(thin), false};
    layout.staged =
        thin.in.rows <= THIN_MAX_FUSED_ROWS && staged_bytes(thin.in) <= (size_t)shared_limit(launch.hardware);
    Shape shape = {dim3(launch.hardware.multiprocessors), THREADS,
                   layout.staged ? staged_bytes(thin.in) : sizeof(Shared)};
    shape.shared_bytes = max(shape.shared_bytes, over_half(launch.hardware));
    return with_type(thin.in.type, [&](auto element) {
        using T = decltype(element);
        return enqueue(launch, shape, thin.out.rows <= 8 ? thin_product<T, 1> : thin_product<T, 2>, thin,
                       layout, launch.step);
    });
}
