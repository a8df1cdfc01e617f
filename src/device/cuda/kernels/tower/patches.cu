/* The tower's kernels that treat each patch or token by itself. Unless one says otherwise, a block has a row.
 */
#include "device/cuda/kernels/math/add_norm.cuh"
#include "tower.h"

namespace {

constexpr int THREADS = 256;

__device__ void begin() {
    wait_for_previous();
    let_next_start();
}

template <typename T>
__global__ void cut_patches(T *out, int columns, const uint8_t *pixels, PatchGrid grid,
                            const __grid_constant__ PatchFormat format) {
    begin();
    PatchPlace place = patch_place(grid, blockIdx.x);
    for (int i = threadIdx.x; i < columns; i += THREADS)
        out[(size_t)blockIdx.x * columns + i] =
            T(i < patch_elements(&format) ? patch_element(pixels, grid, &format, place, i) : 0.0f);
}

__global__ void add_positions(float *residual, int hidden, PositionTable table, PatchGrid grid) {
    begin();
    PositionTaps taps = position_taps(table, grid, patch_place(grid, blockIdx.x));
    residual += (size_t)blockIdx.x * hidden;
    for (int i = threadIdx.x; i < hidden; i += THREADS) {
        float sum = residual[i];
#pragma unroll
        for (int tap = 0; tap < 4; tap++)
            sum += taps.weights[tap] * table.rows[(size_t)taps.rows[tap] * hidden + i];
        residual[i] = sum;
    }
}

/* One row's norm, by one warp. A lane reads the same packs in every pass, so they stay in its cache. */
struct RowNormaliser {
    TowerNorm norm;
    float mean = 0, scale;

    template <typename Element>
    __device__ RowNormaliser(TowerNorm given, const Pack<Element> *row, int packs) : norm(given) {
        float squares = 0;
        for (int i = threadIdx.x % WARP; norm.kind == NORM_LAYER && i < packs; i += WARP)
            for (Element value : Pack<Element>(row[i]).at)
                mean += float(value);
        mean = warp_sum(mean) / (float)(packs * PACK);
        for (int i = threadIdx.x % WARP; i < packs; i += WARP)
            for (Element value : Pack<Element>(row[i]).at)
                squares += (float(value) - mean) * (float(value) - mean);
        scale = inverse_rms(warp_sum(squares), packs * PACK, norm.epsilon);
    }

    template <typename Element> __device__ Pack<float> operator()(Pack<Element> in, int pack) const {
        Pack<float> out, weights;
        if (norm.weight)
            weights = reinterpret_cast<const Pack<float> *>(norm.weight)[pack];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            out.at[i] = (float(in.at[i]) - mean) * scale * (norm.weight ? weights.at[i] : 1);
        if (norm.bias)
            add(out, reinterpret_cast<const Pack<float> *>(norm.bias)[pack]);
        return out;
    }
};

/* A warp has a row. */
template <typename T> __global__ void __launch_bounds__(THREADS) add_norm(TowerAddNorm work) {
    begin();
    int packs = work.residual.columns / PACK, lane = threadIdx.x % WARP;
    size_t row = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    if (row >= (size_t)work.residual.rows)
        return;
    Pack<float> *residual = static_cast<Pack<float> *>(work.residual.data) + row * packs;
    auto add_to_residual = [&](int pack, auto added) {
        Pack<float> sum = residual[pack];
        add(sum, added);
        residual[pack] = sum;
    };

    if (work.addend.data) {
        const Pack<T> *addend = static_cast<const Pack<T> *>(work.addend.data) + row * packs;
        if (work.addend_norm.weight) {
            RowNormaliser normalise(work.addend_norm, addend, packs);
            for (int i = lane; i < packs; i += WARP)
                add_to_residual(i, normalise(addend[i], i));
        } else {
            for (int i = lane; i < packs; i += WARP)
                add_to_residual(i, addend[i]);
        }
    }
    if (work.normed.data) {
        RowNormaliser normalise(work.norm, residual, packs);
        for (int i = lane; i < packs; i += WARP)
            static_cast<Pack<T> *>(work.normed.data)[row * packs + i] = rounded<T>(normalise(residual[i], i));
    }
}

/* A thread has a pack. */
template <typename T> __global__ void gelu(Pack<T> *values, size_t packs, GeluKind kind) {
    begin();
    size_t index = (size_t)blockIdx.x * THREADS + threadIdx.x;
    if (index >= packs)
        return;
    Pack<T> own = values[index];
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        float x = float(own.at[i]);
        own.at[i] = T(x * (kind == GELU_EXACT ? erfcf(-x * (float)M_SQRT1_2) / 2
                                              : sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))));
    }
    values[index] = own;
}

__global__ void pool(float *out, const float *residual, int hidden, int patches, Pooling pooling) {
    begin();
    for (int i = threadIdx.x; i < hidden; i += THREADS)
        out[(size_t)blockIdx.x * hidden + i] =
            pooled_element(residual + (size_t)blockIdx.x * patches * hidden, hidden, patches, pooling, i);
}

__global__ void place_features(uint4 *out, const uint4 *features, int packs, const Step *step) {
    begin();
    int feature = (int)blockIdx.x < step->token_count ? step->tokens[blockIdx.x].image.feature : 0;
    for (int i = threadIdx.x; feature > 0 && i < packs; i += THREADS)
        out[(size_t)blockIdx.x * packs + i] =
            features ? features[(size_t)(feature - 1) * packs + i] : uint4{};
}

} // namespace

cudaError_t prepare_tower_patches(DataType type) {
    return with_type(type, [&](auto element) {
        using T = decltype(element);
        return load_now(cut_patches<T>) ?: load_now(add_positions) ?: load_now(add_norm<T>) ?: load_now(gelu<T>) ?: load_now(pool);
    });
}

cudaError_t launch_cut_patches(Launch launch, Tensor out, const uint8_t *pixels, PatchGrid grid,
                               PatchFormat format) {
    return with_type(out.type, [&](auto element) {
        using T = decltype(element);
        return enqueue(launch, {dim3(out.rows), THREADS}, cut_patches<T>, (T *)out.data, out.columns, pixels,
                       grid, format);
    });
}

cudaError_t launch_add_positions(Launch launch, Tensor residual, PositionTable table, PatchGrid grid) {
    return enqueue(launch, {dim3(residual.rows), THREADS}, add_positions, (float *)residual.data,
                   residual.columns, table, grid);
}

cudaError_t launch_tower_add_norm(Launch launch, TowerAddNorm work, DataType type) {
    return with_type(type, [&](auto element) {
        return enqueue(launch, {dim3(blocks_for(work.residual.rows, THREADS / WARP)), THREADS},
                       add_norm<decltype(element)>, work);
    });
}

cudaError_t launch_gelu(Launch launch, Tensor values, GeluKind kind) {
    size_t packs = (size_t)values.rows * values.columns / PACK;
    return with_type(values.type, [&](auto element) {
        using T = decltype(element);
        return enqueue(launch, {dim3((packs + THREADS - 1) / THREADS), THREADS}, gelu<T>,
                       (Pack<T> *)values.data, packs, kind);
    });
}

cudaError_t launch_pool(Launch launch, Tensor out, Tensor residual, Pooling pooling) {
    return enqueue(launch, {dim3(out.rows), THREADS}, pool, (float *)out.data, (const float *)residual.data,
                   out.columns, residual.rows / out.rows, pooling);
}

cudaError_t launch_place_features(Launch launch, Tensor out, const void *features) {
    return enqueue(launch, {dim3(out.rows), THREADS}, place_features, (uint4 *)out.data,
                   (const uint4 *)features, out.columns / PACK, launch.step);
}
