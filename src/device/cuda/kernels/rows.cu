/* Kernels that treat each row by itself: embedding, selecting, permuting and reordering. */
#include "common/common.cuh"
#include "kernels.h"

namespace {

constexpr int COPY_THREADS = 256;

/* The row's packs are `apart` packs from one to the next. Without one, the block writes zeroes. */
__device__ void copy_row(uint4 *out, const uint4 *row, int packs, int apart = 1) {
    for (int i = threadIdx.x; i < packs; i += COPY_THREADS)
        out[(size_t)blockIdx.x * packs + i] = row ? row[i * apart] : uint4{};
}

/* The table is packed, since it may be the head's weights too. */
__global__ void embed(uint4 *out, const uint4 *table, int table_rows, int packs, int first_id,
                      const Step *step, const int32_t *last_tokens) {
    let_next_start();
    wait_for_previous();
    int row = -1;
    if ((int)blockIdx.x < step->token_count) {
        StepToken token = step->tokens[blockIdx.x];
        row = (token.id == NO_TOKEN ? last_tokens[token.slot] : token.id) - first_id;
    }
    const uint4 *first = table + (ptrdiff_t)(row / BAND_ROWS) * BAND_ROWS * packs + row % BAND_ROWS;
    copy_row(out, row >= 0 && row < table_rows ? first : nullptr, packs, BAND_ROWS);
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

cudaError_t launch_embed(Launch launch, Tensor out, Tensor table, int first_id, const int32_t *last_tokens) {
    return enqueue(launch, {dim3(out.rows), COPY_THREADS}, embed, (uint4 *)out.data,
                   (const uint4 *)table.data, table.rows, out.columns / PACK, first_id, launch.step,
                   last_tokens);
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
