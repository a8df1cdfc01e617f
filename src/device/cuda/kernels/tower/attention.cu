/* Attention among all the patches of a tile, by mma.sync: one running softmax over the keys in their order. A
 * head is padded with zeroes to D elements on its way into registers and shared memory. */
#include "device/cuda/kernels/common/mma.cuh"
#include "device/cuda/kernels/math/activation.cuh"
#include "tower.h"

namespace {

constexpr int THREADS = 256;
constexpr int WARP_QUERIES = 16, BLOCK_QUERIES = THREADS / WARP * WARP_QUERIES;
constexpr int KEYS = 64; /* at a time */
constexpr int LANE_PAIRS = blocks_for(TOWER_MAX_HEAD_SIZE / 2, WARP);

/* A block has a patch, and a warp one head after another. */
template <typename T>
__global__ void __launch_bounds__(THREADS) rope(T *qkv, const __grid_constant__ TowerAttention attention) {
    wait_for_previous();
    let_next_start();
    int size = attention.head_size, lane = threadIdx.x % WARP;
    TowerPair pairs[LANE_PAIRS];
    float sines[LANE_PAIRS], cosines[LANE_PAIRS];
#pragma unroll
    for (int i = 0; i < LANE_PAIRS; i++) {
        pairs[i] = tower_pair(&attention, patch_place(attention.grid, blockIdx.x),
                              min(lane + i * WARP, size / 2 - 1));
        sincosf(pairs[i].angle, &sines[i], &cosines[i]);
    }

    int heads = (attention.query_norm ? 3 : 2) * attention.heads;
    for (int head = threadIdx.x / WARP; head < heads; head += THREADS / WARP) {
        T *own = qkv + ((size_t)blockIdx.x * 3 * attention.heads + head) * size;
        int kind = head / attention.heads; /* query, key or value */
        const float *weights = kind == 0 ? attention.query_norm : kind == 1 ? attention.key_norm : nullptr;
        float2 values[LANE_PAIRS] = {};
        float squares = 0;
#pragma unroll
        for (int i = 0; i < LANE_PAIRS; i++) {
            if (lane + i * WARP < size / 2)
                values[i] = {float(own[pairs[i].first]), float(own[pairs[i].second])};
            squares += values[i].x * values[i].x + values[i].y * values[i].y;
        }
        float scale = attention.query_norm ? inverse_rms(warp_sum(squares), size, attention.epsilon) : 1;
#pragma unroll
        for (int i = 0; i < LANE_PAIRS; i++) {
            if (lane + i * WARP >= size / 2)
                continue;
            float x = values[i].x * scale * (weights ? weights[pairs[i].first] : 1);
            float y = values[i].y * scale * (weights ? weights[pairs[i].second] : 1);
            own[pairs[i].first] = T(kind < 2 ? x * cosines[i] - y * sines[i] : x);
            own[pairs[i].second] = T(kind < 2 ? y * cosines[i] + x * sines[i] : y);
        }
    }
}

/* One head of a tile. */
template <typename T> struct Head {
    const T *queries; /* a patch's key lies `width` after its query, and its value as far again */
    int width;
    int size;
    int patches;

    __device__ const T *of(int patch, int kind) const {
        return queries + ((size_t)patch * 3 + kind) * width;
    }
};

/* Rows are an odd number of packs apart, so that the eight of an ldmatrix lie in different banks. */
template <int D> struct KeyBlock {
    static constexpr int PACKS = D / PACK;
    uint4 rows[2][KEYS][PACKS + 1]; /* keys, then values */

    template <typename T> __device__ void fetch(const Head<T> &head, int first) {
        for (int i = threadIdx.x; i < 2 * KEYS * PACKS; i += THREADS) {
            int kind = i / (KEYS * PACKS), key = i / PACKS % KEYS, pack = i % PACKS;
            bool is_real = first + key < head.patches && pack * PACK < head.size;
            copy_async(shared_address(&rows[kind][key][pack]),
                       is_real ? head.of(first + key, 1 + kind) + pack * PACK : head.queries, is_real);
        }
        commit_copies();
    }
};

/* A warp's queries, as rows of mma.cuh's c: a lane's query 0 is lane / 4, and its query 1 is 8 later. */
template <typename T, int D> struct Queries {
    uint4 operands[D / 16];
    float scores[KEYS / 8][4];
    float outputs[D / 8][4] = {};
    float largest[2] = {-INFINITY, -INFINITY}; /* scaled, in units of log 2 */
    float totals[2] = {};                      /* each lane has its own */
    int lane = threadIdx.x % WARP;
    int first;

    __device__ Queries(const Head<T> &head, int first_of_warp) : first(first_of_warp + lane / 4) {
        auto pair = [&](int patch, int column) {
            column += lane % 4 * 2;
            bool is_real = patch < head.patches && column < head.size;
            return is_real ? *reinterpret_cast<const uint32_t *>(head.of(patch, 0) + column) : 0u;
        };
#pragma unroll
        for (int step = 0; step < D / 16; step++)
            operands[step] = {pair(first, 16 * step), pair(first + 8, 16 * step), pair(first, 16 * step + 8),
                              pair(first + 8, 16 * step + 8)};
    }

    /* Of the block's first `count` keys; the others get minus infinity. */
    __device__ __forceinline__ void score(const KeyBlock<D> &block, int count) {
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++)
            scores[i / 4][i % 4] = i / 4 * 8 + lane % 4 * 2 + i % 2 < count ? 0 : -INFINITY;
#pragma unroll
        for (int step = 0; step < D / 16; step++) {
#pragma unroll
            for (int tile = 0; tile < KEYS / 8; tile += 2) {
                uint4 keys = load_matrices(shared_address(
                    &block.rows[0][(tile + lane / 16) * 8 + lane % 8][2 * step + lane / 8 % 2]));
                multiply_add<T>(scores[tile], operands[step], keys.x, keys.y);
                multiply_add<T>(scores[tile + 1], operands[step], keys.z, keys.w);
            }
        }
    }

    __device__ __forceinline__ void weigh(int query, float scale) {
        float top = -INFINITY, sum = 0;
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++)
            top = fmaxf(top, scores[i / 2][2 * query + i % 2]);
        top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
        top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
        top = fmaxf(top * scale, largest[query]);
        float shrink = power_of_two(largest[query] - top);
        largest[query] = top;
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
            float &score = scores[i / 2][2 * query + i % 2];
            score = power_of_two(fmaf(score, scale, -top));
            sum += score;
        }
        totals[query] = fmaf(totals[query], shrink, sum);
#pragma unroll
        for (int i = 0; i < D / 4; i++)
            outputs[i / 2][2 * query + i % 2] *= shrink;
    }

    __device__ __forceinline__ void add_values(const KeyBlock<D> &block) {
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++) {
            const float *near = scores[2 * step], *far = scores[2 * step + 1];
            uint4 weights = {make_pair<T>(near[0], near[1]), make_pair<T>(near[2], near[3]),
                             make_pair<T>(far[0], far[1]), make_pair<T>(far[2], far[3])};
#pragma unroll
            for (int tile = 0; tile < D / 8; tile += 2) {
                uint4 values = load_matrices_transposed(
                    shared_address(&block.rows[1][16 * step + lane % 16][tile + lane / 16]));
                multiply_add<T>(outputs[tile], weights, values.x, values.y);
                multiply_add<T>(outputs[tile + 1], weights, values.z, values.w);
            }
        }
    }

    __device__ __forceinline__ void store(int query, T *out, const Head<T> &head) {
        float total = totals[query] + __shfl_xor_sync(ALL_LANES, totals[query], 1);
        total += __shfl_xor_sync(ALL_LANES, total, 2);
        int patch = first + 8 * query;
#pragma unroll
        for (int tile = 0; tile < D / 8; tile++)
            if (patch < head.patches && tile * 8 < head.size)
                *reinterpret_cast<uint32_t *>(out + (size_t)patch * head.width + tile * 8 + lane % 4 * 2) =
                    make_pair<T>(outputs[tile][2 * query] / total, outputs[tile][2 * query + 1] / total);
    }
};

/* The grid is (patches / BLOCK_QUERIES, heads). `head` is the first. */
template <typename T, int D>
__global__ void __launch_bounds__(THREADS, 2) attend(T *out, Head<T> head, float scale) {
    KeyBlock<D>(&blocks)[2] = shared_as<KeyBlock<D>[2]>();
    wait_for_previous();
    let_next_start();
    head.queries += blockIdx.y * head.size;
    blocks[0].fetch(head, 0);
    Queries<T, D> queries(head, blockIdx.x * BLOCK_QUERIES + threadIdx.x / WARP * WARP_QUERIES);

    for (int first = 0, turn = 0; first < head.patches; first += KEYS, turn ^= 1) {
        /* After this, all have also finished with the other block. */
        await_copies<0>();
        __syncthreads();
        if (first + KEYS < head.patches)
            blocks[turn ^ 1].fetch(head, first + KEYS);
        queries.score(blocks[turn], head.patches - first);
        queries.weigh(0, scale);
        queries.weigh(1, scale);
        queries.add_values(blocks[turn]);
    }
    queries.store(0, out + blockIdx.y * head.size, head);
    queries.store(1, out + blockIdx.y * head.size, head);
}

template <typename T, int D>
cudaError_t launch_with(Launch launch, Tensor out, Tensor qkv, TowerAttention attention) {
    static_assert(2 * sizeof(KeyBlock<D>) <= 48 << 10, "more would have to be asked for");
    Head<T> head = {(const T *)qkv.data, out.columns, attention.head_size, out.rows};
    Shape shape = {dim3(blocks_for(out.rows, BLOCK_QUERIES), attention.heads), THREADS,
                   2 * sizeof(KeyBlock<D>)};
    return enqueue(launch, shape, attend<T, D>, (T *)out.data, head, attention.score_scale * (float)M_LOG2E);
}

} // namespace

cudaError_t prepare_tower_attention(DataType type) {
    return with_type(type, [&](auto element) {
        using T = decltype(element);
        return load_now(rope<T>) ?: load_now(attend<T, 64>) ?: load_now(attend<T, TOWER_MAX_HEAD_SIZE>);
    });
}

cudaError_t launch_tower_rope(Launch launch, Tensor qkv, TowerAttention attention) {
    return with_type(qkv.type, [&](auto element) {
        using T = decltype(element);
        return enqueue(launch, {dim3(qkv.rows), THREADS}, rope<T>, (T *)qkv.data, attention);
    });
}

cudaError_t launch_tower_attention(Launch launch, Tensor out, Tensor qkv, TowerAttention attention) {
    return with_type(out.type, [&](auto element) {
        using T = decltype(element);
        return attention.head_size <= 64 ? launch_with<T, 64>(launch, out, qkv, attention)
                                         : launch_with<T, TOWER_MAX_HEAD_SIZE>(launch, out, qkv, attention);
    });
}
