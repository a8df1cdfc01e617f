/* Packs weights, once they are loaded, into the layout that gemm.h describes. */
#include "device/cuda/kernels/math/dequantise.cuh"

namespace {

constexpr int THREADS = 256;

/* For the index of a thing in a packed matrix, its index in a row-major one with `width` of them in a row. */
__device__ int loaded_index(int index, int width) {
    int band = index / (BAND_ROWS * width), along = index / BAND_ROWS % width;
    return (band * BAND_ROWS + index % BAND_ROWS) * width + along;
}

/* A thread takes 16 bytes. */
template <typename T, DataType W>
__global__ void pack_elements(uint4 *packed, const uint4 *loaded, int width, int count) {
    int index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= count)
        return;
    constexpr int BITS = BITS_IN<W>;
    uint4 bytes = loaded[loaded_index(index, width)];
    if constexpr (BITS < 16) {
        const uint32_t before[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
        auto element = [&](int i) { return before[i * BITS / 32] >> i * BITS % 32 & ((1u << BITS) - 1); };
        auto word_for = [&](int lane) {
            uint32_t word = 0;
#pragma unroll
            for (int pair = 0; pair < 16 / BITS; pair++)
                word = Dequantiser<T, W>::pack(word, pair, element(8 * pair + 2 * lane),
                                               element(8 * pair + 2 * lane + 1));
            return word;
        };
        bytes = {word_for(0), word_for(1), word_for(2), word_for(3)};
    }
    packed[index] = bytes;
}

template <typename T, DataType W>
__global__ void pack_scales(uint32_t *packed, const float *loaded, int width, int count) {
    int index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= count)
        return;
    if constexpr (float scale = loaded[loaded_index(index, width)]; BITS_IN<W> < 16)
        packed[index] = Dequantiser<T, W>::pack_scale(scale);
    else
        packed[index] = __float_as_uint(scale);
}

/* What takes FP8 keeps its bits, as 16-bit weights do. */
DataType packed_as(Tensor weight, DataType activations) {
    return weight.takes_fp8 ? activations : weight.type;
}

} // namespace

cudaError_t launch_pack_elements(Launch launch, Tensor weight, const void *loaded, DataType activations) {
    int width = elements_size(weight.type, weight.columns) / sizeof(uint4), count = weight.rows * width;
    launch.pdl = false;
    return with_weights(activations, packed_as(weight, activations), [&](auto element, auto weights) {
        return enqueue(launch, {dim3(blocks_for(count, THREADS)), THREADS},
                       pack_elements<decltype(element), decltype(weights)::value>, (uint4 *)weight.data,
                       (const uint4 *)loaded, width, count);
    });
}

cudaError_t launch_pack_scales(Launch launch, Tensor weight, const float *loaded, DataType activations) {
    int width = tensor_groups(weight), count = weight.rows * width;
    launch.pdl = false;
    return with_weights(activations, packed_as(weight, activations), [&](auto element, auto weights) {
        return enqueue(launch, {dim3(blocks_for(count, THREADS)), THREADS},
                       pack_scales<decltype(element), decltype(weights)::value>, (uint32_t *)weight.scales,
                       loaded, width, count);
    });
}
