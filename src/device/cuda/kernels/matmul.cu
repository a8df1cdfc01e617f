/* Products of a few rows with a weight matrix, where reading the weights is the whole cost.
 *
 * A block takes 16 rows of the weights and its warps share out the columns. Weights go from global memory
 * straight into the tensor cores' registers, 16 bytes at a time. That puts the columns in another order than
 * the instruction expects, which is harmless, since the activations are loaded in the same order. */
#include "common.cuh"

namespace {

constexpr int WARPS = 8;
constexpr int LOADS = 4;               /* in flight for each of a lane's two weight rows */
constexpr int LOAD_COLUMNS = 4 * PACK; /* that a warp covers with one */
constexpr int WARP_COLUMNS = LOADS * LOAD_COLUMNS;

template <typename T> struct Product {
    void *out; /* [rows][outputs] */
    bool out_is_f32;
    const T *in;     /* [rows][depth] */
    const T *weight; /* [outputs][depth], twice over if gated */
    const float *bias;
    int rows;
    int outputs;
    int depth;
};

/* Each weight is used once, so it bypasses L1, which is left to the activations. */
__device__ inline uint4 stream_in(const void *address, bool wanted) {
    uint4 value = {};
    if (wanted)
        asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                     : "l"(address));
    return value;
}

struct Weights {
    uint4 upper[LOADS];
    uint4 lower[LOADS];
};

template <typename T> __device__ Weights load_weights(const T *upper, const T *lower, int column, int depth) {
    Weights weights;
#pragma unroll
    for (int i = 0; i < LOADS; i++, column += LOAD_COLUMNS) {
        weights.upper[i] = stream_in(upper + column, column < depth);
        weights.lower[i] = stream_in(lower + column, column < depth);
    }
    return weights;
}

template <typename T, int TILES>
__device__ void accumulate(float (&sums)[TILES][4], const Weights &weights, const Product<T> &product,
                           int column) {
#pragma unroll
    for (int i = 0; i < LOADS; i++, column += LOAD_COLUMNS) {
        uint4 upper = weights.upper[i], lower = weights.lower[i];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            int row = tile * 8 + threadIdx.x % WARP / 4;
            uint4 in = {};
            if (row < product.rows && column < product.depth)
                in = *reinterpret_cast<const uint4 *>(product.in + row * product.depth + column);
            multiply_add<T>(sums[tile], {upper.x, lower.x, upper.y, lower.y}, in.x, in.y);
            multiply_add<T>(sums[tile], {upper.z, lower.z, upper.w, lower.w}, in.z, in.w);
        }
    }
}

template <typename T> __device__ void store(const Product<T> &product, int row, int output, float value) {
    if (row >= product.rows || output >= product.outputs)
        return;
    if (product.bias)
        value += product.bias[output];
    size_t index = (size_t)row * product.outputs + output;
    if (product.out_is_f32)
        static_cast<float *>(product.out)[index] = value;
    else
        static_cast<T *>(product.out)[index] = T(value);
}

/* TILES is the rows over 8. A gated block takes 8 gate rows and the 8 matching up rows. */
template <typename T, int TILES, bool GATED>
__global__ void __launch_bounds__(WARPS *WARP, TILES == 1 ? 4 : 3) thin_matmul(Product<T> product) {
    let_next_start();
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int output = blockIdx.x * (GATED ? 8 : 16) + lane / 4;
    int upper_row = min(output, product.outputs - 1);
    int lower_row = GATED ? upper_row + product.outputs : min(output + 8, product.outputs - 1);
    const T *upper = product.weight + (size_t)upper_row * product.depth;
    const T *lower = product.weight + (size_t)lower_row * product.depth;

    float sums[TILES][4] = {};
    int lane_column = lane % 4 * PACK;
    int start = warp * WARP_COLUMNS;
    Weights weights = load_weights(upper, lower, start + lane_column, product.depth);
    wait_for_previous();
    for (;;) {
        accumulate(sums, weights, product, start + lane_column);
        start += WARPS * WARP_COLUMNS;
        if (start >= product.depth)
            break;
        weights = load_weights(upper, lower, start + lane_column, product.depth);
    }

    __shared__ float4 partials[TILES][WARPS][WARP];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
        partials[tile][warp][lane] = {sums[tile][0], sums[tile][1], sums[tile][2], sums[tile][3]};
    __syncthreads();
    if (warp >= TILES)
        return;
    float4 total = {};
    for (int other = 0; other < WARPS; other++) {
        float4 partial = partials[warp][other][lane];
        total = {total.x + partial.x, total.y + partial.y, total.z + partial.z, total.w + partial.w};
    }

    int row = warp * 8 + lane % 4 * 2;
    store(product, row, output, GATED ? silu(total.x) * total.z : total.x);
    store(product, row + 1, output, GATED ? silu(total.y) * total.w : total.y);
    if (!GATED) {
        store(product, row, output + 8, total.z);
        store(product, row + 1, output + 8, total.w);
    }
}

template <bool GATED>
cudaError_t launch_thin(Launch launch, Tensor out, Tensor in, Tensor weight, const float *bias) {
    return with_type(in.type, [&](auto element) {
        using T = decltype(element);
        Product<T> product = {
            out.data, out.type == TYPE_F32, (const T *)in.data, (const T *)weight.data, bias,
            out.rows, out.columns,          in.columns};
        Shape shape = {dim3(blocks_for(out.columns, GATED ? 8 : 16)), WARPS * WARP};
        return enqueue(launch, shape, out.rows <= 8 ? thin_matmul<T, 1, GATED> : thin_matmul<T, 2, GATED>,
                       product);
    });
}

/* ---- What is left to do after a product by cuBLASLt. The grid is (rows, packs of a row / THREADS). */

constexpr int THREADS = 256;

template <typename T> __global__ void add_bias(Pack<T> *values, const float *bias, int packs) {
    let_next_start();
    wait_for_previous();
    int index = blockIdx.y * THREADS + threadIdx.x;
    if (index >= packs)
        return;
    Pack<T> pack = values[(size_t)blockIdx.x * packs + index];
    for (int i = 0; i < PACK; i++)
        pack.at[i] = T(float(pack.at[i]) + bias[index * PACK + i]);
    values[(size_t)blockIdx.x * packs + index] = pack;
}

template <typename T> __global__ void gate(Pack<T> *out, const Pack<T> *both, int packs) {
    let_next_start();
    wait_for_previous();
    int index = blockIdx.y * THREADS + threadIdx.x;
    if (index >= packs)
        return;
    const Pack<T> *row = both + (size_t)blockIdx.x * 2 * packs;
    Pack<T> gates = row[index], ups = row[packs + index];
    for (int i = 0; i < PACK; i++)
        ups.at[i] = T(silu(float(gates.at[i])) * float(ups.at[i]));
    out[(size_t)blockIdx.x * packs + index] = ups;
}

Shape one_thread_a_pack(Tensor tensor) {
    return {dim3(tensor.rows, blocks_for(tensor.columns / PACK, THREADS)), THREADS};
}

} // namespace

cudaError_t launch_thin_matmul(Launch launch, Tensor out, Tensor in, Tensor weight, const float *bias) {
    return launch_thin<false>(launch, out, in, weight, bias);
}

cudaError_t launch_thin_gated_matmul(Launch launch, Tensor out, Tensor in, Tensor weight) {
    return launch_thin<true>(launch, out, in, weight, nullptr);
}

cudaError_t launch_add_bias(Launch launch, Tensor values, const float *bias) {
    return with_type(values.type, [&](auto element) {
        using T = decltype(element);
        return enqueue(launch, one_thread_a_pack(values), add_bias<T>, (Pack<T> *)values.data, bias,
                       values.columns / PACK);
    });
}

cudaError_t launch_gate(Launch launch, Tensor out, Tensor both) {
    return with_type(out.type, [&](auto element) {
        using T = decltype(element);
        return enqueue(launch, one_thread_a_pack(out), gate<T>, (Pack<T> *)out.data,
                       (const Pack<T> *)both.data, out.columns / PACK);
    });
}
