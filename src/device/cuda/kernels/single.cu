/* The product of one row with a weight matrix: the step of a lone stream.
 *
 * Tensor cores have nothing to add here, and small blocks leave less idle time around each kernel than the
 * long runs of thin.cu do. A block takes a few whole weight rows, and each thread asks for all of its weights
 * before it does anything else. The norm's scale is a common factor, so it is applied to the sums. */
#include "product.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int LOADS = 8; /* in flight for each thread */

template <typename T> __device__ float add_products(float sum, uint4 weights, const Pack<float> &in) {
    const uint32_t pairs[] = {weights.x, weights.y, weights.z, weights.w};
#pragma unroll
    for (int i = 0; i < PACK / 2; i++) {
        float2 pair = split_pair<T>(pairs[i]);
        sum = sum + pair.x * in.at[2 * i] + pair.y * in.at[2 * i + 1];
    }
    return sum;
}

/* One pack of the row. With a norm, it is not scaled yet, and its squares are added to `*squares`. */
template <typename T, bool NORMALIZES>
__device__ Pack<float> activations(const Thin &thin, int index, float *squares) {
    Pack<float> values = {};
    if (!NORMALIZES)
        return add(values, static_cast<const Pack<T> *>(thin.in.data)[index]);
    const AddNorm &add_norm = thin.add_norm;
    Pack<float> weights = reinterpret_cast<const Pack<float> *>(add_norm.norm.weight)[index];
    Pack<T> partial = static_cast<const Pack<T> *>(add_norm.partial.data)[index];
    values = residual_before(add_norm, index);
    *squares += square_sum(add(values, partial));
    if (blockIdx.x == 0)
        static_cast<Pack<float> *>(add_norm.after.data)[index] = values;
    return normalize<float>(values, 1, weights);
}

/* The block takes PAIRS pairs of weight rows. */
template <typename T, int PAIRS, bool NORMALIZES>
__global__ void __launch_bounds__(THREADS, NORMALIZES ? 3 : 4)
    single_product(const __grid_constant__ Thin thin, int distance, const Step *step) {
    constexpr int ROWS = 2 * PAIRS, PACKS = LOADS / ROWS;
    int packs = thin.weight.columns / PACK, upper = upper_row(blockIdx.x * PAIRS, distance);
    uint4 weights[PACKS][ROWS];
    auto load = [&, policy = streaming_policy()](int first) {
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            int row = upper + i % ROWS / 2 + i % 2 * distance,
                index = first + i / ROWS * THREADS + threadIdx.x;
            weights[i / ROWS][i % ROWS] =
                stream_in((const uint4 *)thin.weight.data + (size_t)row * packs + index,
                          row < thin.weight.rows && index < packs, policy);
        }
    };
    load(0);
    let_next_start();
    __shared__ Rotation rotations[PAIRS];
    if (thin.ending == ENDING_WITH_ROPE && threadIdx.x < PAIRS)
        rotations[threadIdx.x] = rotation_of(thin.attention, step, 0, upper % distance + threadIdx.x);
    wait_for_previous();
    if (NORMALIZES && is_first_thread())
        cross(thin.counters, thin.mark);

    float sums[ROWS + 1] = {}; /* the last is of the squares */
#pragma unroll 1
    for (int first = 0;;) {
#pragma unroll
        for (int pack = 0; pack < PACKS; pack++) {
            int index = first + pack * THREADS + threadIdx.x;
            Pack<float> in =
                index < packs ? activations<T, NORMALIZES>(thin, index, &sums[ROWS]) : Pack<float>{};
#pragma unroll
            for (int row = 0; row < ROWS; row++)
                sums[row] = add_products<T>(sums[row], weights[pack][row], in);
        }
        if ((first += PACKS * THREADS) >= packs)
            break;
        load(first);
    }

    __shared__ float partials[THREADS / WARP][ROWS + 1];
#pragma unroll
    for (int i = 0; i < ROWS + NORMALIZES; i++)
        if (float sum = warp_sum(sums[i]); threadIdx.x % WARP == 0)
            partials[threadIdx.x / WARP][i] = sum;
    __syncthreads();
    if (threadIdx.x >= PAIRS)
        return;
    float3 total = {};
    for (const auto &partial : partials)
        total = {total.x + partial[2 * threadIdx.x], total.y + partial[2 * threadIdx.x + 1],
                 NORMALIZES ? total.z + partial[ROWS] : 0};
    float scale = NORMALIZES ? rsqrtf(total.z / (float)thin.weight.columns + thin.add_norm.norm.epsilon) : 1;
    end_pair<T>(thin, 0, upper + threadIdx.x, distance, {total.x * scale, total.y * scale},
                rotations[threadIdx.x]);
}

template <typename T, int PAIRS> cudaError_t launch_with(Launch launch, const Thin &thin) {
    return enqueue(launch, {dim3(pair_count(thin) / PAIRS), THREADS},
                   thin.normalizes ? single_product<T, PAIRS, true> : single_product<T, PAIRS, false>, thin,
                   pair_distance(thin), launch.step);
}

} // namespace

cudaError_t launch_single(Launch launch, const Thin &thin) {
    /* As many rows as one round of loads covers. */
    int pairs = LOADS * THREADS * PACK / thin.weight.columns / 2;
    return with_type(thin.in.type, [&](auto element) {
        using T = decltype(element);
        return pairs >= 4   ? launch_with<T, 4>(launch, thin)
               : pairs >= 2 ? launch_with<T, 2>(launch, thin)
                            : launch_with<T, 1>(launch, thin);
    });
}
