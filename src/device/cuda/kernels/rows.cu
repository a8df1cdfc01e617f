/* Kernels that treat each row by itself: embedding, normalising, capping, selecting, permuting and
 * reordering. */
#include "device/soft_cap.h"
#include "kernels.h"
#include "math/add_norm.cuh"

namespace {

constexpr int COPY_THREADS = 256;

/* Without a row, the block writes zeroes. */
__device__ void copy_row(uint4 *out, const uint4 *row, int packs) {
    for (int i = threadIdx.x; i < packs; i += COPY_THREADS)
        out[(size_t)blockIdx.x * packs + i] = row ? row[i] : uint4{};
}

/* The table is packed, since it may be the head's weights too. */
template <typename T>
__global__ void embed(Pack<T> *out, const Pack<T> *table, int table_rows, int packs, int first_id,
                      float scale, const Step *step, const int32_t *last_tokens) {
    let_next_start();
    wait_for_previous();
    int row = -1;
    if ((int)blockIdx.x < step->token_count) {
        StepToken token = step->tokens[blockIdx.x];
        row = (token.id == NO_TOKEN ? last_tokens[token.slot] : token.id) - first_id;
    }
    const Pack<T> *first = table + (ptrdiff_t)(row / BAND_ROWS) * BAND_ROWS * packs + row % BAND_ROWS;
    for (int i = threadIdx.x; i < packs; i += COPY_THREADS) {
        Pack<T> values = {};
        if (row >= 0 && row < table_rows)
            values = first[i * BAND_ROWS];
        for (T &value : values.at)
            value = T(float(value) * scale);
        out[(size_t)blockIdx.x * packs + i] = values;
    }
}

template <typename T>
__global__ void __launch_bounds__(NORM_THREADS)
    normalize(Pack<T> *out, const Pack<float> *in, int packs, Norm norm, float scale) {
    __shared__ WarpSquares squares;
    let_next_start();
    const Pack<float> *weights = reinterpret_cast<const Pack<float> *>(norm.weight);
    const Pack<float> first_weights = weights[min((int)threadIdx.x, packs - 1)];
    in += (size_t)blockIdx.x * packs;
    wait_for_previous();
    float total = 0;
    for (int i = threadIdx.x; i < packs; i += NORM_THREADS)
        add_squares(total, Pack<float>(in[i]));
    scale *= row_scale(total, squares, packs * PACK, norm.epsilon);
    for (int i = threadIdx.x; i < packs; i += NORM_THREADS) {
        Pack<float> values = in[i], own = first_weights;
        if (i >= NORM_THREADS)
            own = weights[i];
        for (int j = 0; j < PACK; j++)
            values.at[j] *= scale * own.at[j];
        out[(size_t)blockIdx.x * packs + i] = rounded<T>(values);
    }
}

/* The grid is (rows, packs of a row / COPY_THREADS). */
__global__ void soft_cap(Pack<float> *logits, int packs, float cap) {
    let_next_start();
    wait_for_previous();
    int index = blockIdx.y * COPY_THREADS + threadIdx.x;
    if (index >= packs)
        return;
    Pack<float> values = logits[(size_t)blockIdx.x * packs + index];
    for (float &value : values.at)
        value = soft_capped(value, cap);
    logits[(size_t)blockIdx.x * packs + index] = values;
}

__global__ void select_rows(uint4 *out, const uint4 *in, int packs, const Step *step) {
    let_next_start();
    wait_for_previous();
    bool exists = (int)blockIdx.x < step->sample_count;
    copy_row(out, exists ? in + (size_t)step->samples[blockIdx.x].row * packs : nullptr, packs);
}

__global__ void permute(uint4 *out, const uint4 *in, int packs, Routes routes, const Step *step) {
    let_next_start();
    wait_for_previous();
    if ((int)blockIdx.x < step->token_count * routes.chosen)
        copy_row(out, in + (size_t)routes.sources[blockIdx.x] * packs, packs);
}

/* The grid is (rows, pairs of columns / COPY_THREADS). Elements are only moved, so their type does not
 * matter. */
__global__ void reorder(uint32_t *out, int pairs, const uint16_t *in, int in_columns, const int2 *order) {
    let_next_start();
    int pair = blockIdx.y * COPY_THREADS + threadIdx.x;
    int2 sources = order[min(pair, pairs - 1)];
    wait_for_previous();
    auto element = [&](int column) -> uint32_t {
        return column >= 0 ? in[(size_t)blockIdx.x * in_columns + column] : 0;
    };
    if (pair < pairs)
        out[(size_t)blockIdx.x * pairs + pair] = element(sources.x) | element(sources.y) << 16;
}

} // namespace

cudaError_t launch_embed(Launch launch, Tensor out, Tensor table, int first_id, float scale,
                         const int32_t *last_tokens) {
    return with_type(out.type, [&](auto element) {
        using T = decltype(element);
        return enqueue(launch, {dim3(out.rows), COPY_THREADS}, embed<T>, (Pack<T> *)out.data,
                       (const Pack<T> *)table.data, table.rows, out.columns / PACK, first_id, scale,
                       launch.step, last_tokens);
    });
}

cudaError_t launch_normalize(Launch launch, Tensor out, Tensor in, Norm norm, float scale) {
    return with_type(out.type, [&](auto element) {
        using T = decltype(element);
        return enqueue(launch, {dim3(out.rows), NORM_THREADS}, normalize<T>, (Pack<T> *)out.data,
                       (const Pack<float> *)in.data, out.columns / PACK, norm, scale);
    });
}

cudaError_t launch_soft_cap(Launch launch, Tensor logits, float cap) {
    int packs = logits.columns / PACK;
    return enqueue(launch, {dim3(logits.rows, blocks_for(packs, COPY_THREADS)), COPY_THREADS}, soft_cap,
                   (Pack<float> *)logits.data, packs, cap);
}

cudaError_t launch_select(Launch launch, Tensor out, Tensor in) {
    return enqueue(launch, {dim3(out.rows), COPY_THREADS}, select_rows, (uint4 *)out.data,
                   (const uint4 *)in.data, out.columns / PACK, launch.step);
}

cudaError_t launch_reorder(Launch launch, Tensor out, Tensor in, const int32_t *order) {
    int pairs = out.columns / 2;
    return enqueue(launch, {dim3(out.rows, blocks_for(pairs, COPY_THREADS)), COPY_THREADS}, reorder,
                   (uint32_t *)out.data, pairs, (const uint16_t *)in.data, in.columns, (const int2 *)order);
}

cudaError_t launch_permute(Launch launch, Tensor out, Tensor in, Routes routes) {
    return enqueue(launch, {dim3(out.rows), COPY_THREADS}, permute, (uint4 *)out.data, (const uint4 *)in.data,
                   out.columns / PACK, routes, launch.step);
}
