/* Kernels that treat each row by itself: gathering, selecting, reordering and RoPE. */
#include "pieces.cuh"

namespace {

constexpr int COPY_THREADS = 256;
constexpr int ROPE_WARPS = 8;

__device__ void copy_row(uint4 *out, const uint4 *rows, int row, int packs) {
    for (int i = threadIdx.x; i < packs; i += COPY_THREADS)
        out[(size_t)blockIdx.x * packs + i] = row >= 0 ? rows[(size_t)row * packs + i] : uint4{};
}

__global__ void gather(uint4 *out, const uint4 *table, int table_rows, int packs, int first_id,
                       const Step *step, const int32_t *last_tokens) {
    let_next_start();
    wait_for_previous();
    int row = -1;
    if ((int)blockIdx.x < step->token_count) {
        StepToken token = step->tokens[blockIdx.x];
        row = (token.id == NO_TOKEN ? last_tokens[token.slot] : token.id) - first_id;
    }
    copy_row(out, table, row < table_rows ? row : -1, packs);
}

__global__ void select_rows(uint4 *out, const uint4 *in, int packs, const Step *step) {
    let_next_start();
    wait_for_previous();
    copy_row(out, in, (int)blockIdx.x < step->sample_count ? step->samples[blockIdx.x].row : -1, packs);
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

/* One warp for each head of each row. A lane has at most TURNS of the pairs that turn together. */
template <typename T> __global__ void rope_store(T *qkv, Attention attention, const Step *step) {
    constexpr int TURNS = 2;
    let_next_start();
    int head = blockIdx.y * ROPE_WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int head_count = attention.heads + 2 * attention.kv_heads, half = attention.head_size / 2;
    bool is_query = head < attention.heads, is_value = head >= attention.heads + attention.kv_heads;
    bool has_work = (int)blockIdx.x < step->token_count && head < head_count;
    StepToken token = step->tokens[blockIdx.x];
    float2 turns[TURNS] = {{1, 0}, {1, 0}};
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++)
        if (int i = lane + turn * WARP; has_work && !is_value && i < half)
            turns[turn] = turn_of((float)token.position * attention.frequencies[i]);
    wait_for_previous();
    if (!has_work)
        return;

    T *source = qkv + ((size_t)blockIdx.x * head_count + head) * attention.head_size;
    float2 pairs[TURNS] = {};
    float squares = 0;
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
        if (int i = lane + turn * WARP; i < half)
            pairs[turn] = {float(source[i]), float(source[i + half])};
        squares += pairs[turn].x * pairs[turn].x + pairs[turn].y * pairs[turn].y;
    }
    float scale = rsqrtf(warp_sum(squares) / (float)attention.head_size + attention.epsilon);
    const float *weight = is_query ? attention.query_norm : attention.key_norm;

    T *target = head_target(attention, qkv, blockIdx.x, head, token.kv_index[0]);
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
        int i = lane + turn * WARP;
        if (i >= half)
            break;
        float2 pair = pairs[turn];
        if (attention.normalizes && !is_value)
            pair = {pair.x * scale * weight[i], pair.y * scale * weight[i + half]};
        pair = rotate(pair, turns[turn]);
        target[i] = T(pair.x);
        target[i + half] = T(pair.y);
    }
}

/* The same for any attention. A lane has every WARP-th element, and reads the one that it turns with too. */
template <typename T> __global__ void rope_store_any(T *qkv, Attention attention, const Step *step) {
    constexpr int OWN = MAX_HEAD_SIZE / WARP;
    let_next_start();
    int head = blockIdx.y * ROPE_WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int head_count = attention.heads + 2 * attention.kv_heads, half = attention.rotary / 2;
    bool is_query = head < attention.heads, is_value = head >= attention.heads + attention.kv_heads;
    bool normalizes = attention.normalizes && !is_value;
    const float *weight = is_query ? attention.query_norm : attention.key_norm;
    StepToken token = step->tokens[blockIdx.x];

    /* What an element and its partner are multiplied by, apart from the norm's scale. */
    float2 factors[OWN];
    int partners[OWN];
#pragma unroll
    for (int own = 0; own < OWN; own++) {
        int i = min(lane + own * WARP, attention.head_size - 1);
        float2 factor = {1, 0};
        partners[own] = i;
        if (!is_value && i < attention.rotary) {
            partners[own] = i < half ? i + half : i - half;
            factor = turn_of((float)token.position * attention.frequencies[min(i, partners[own])]);
            factor = {factor.x * attention.amplitude,
                      (i < half ? -factor.y : factor.y) * attention.amplitude};
        }
        factors[own] = normalizes ? float2{factor.x * weight[i], factor.y * weight[partners[own]]} : factor;
    }
    wait_for_previous();
    if ((int)blockIdx.x >= step->token_count || head >= head_count)
        return;

    int row_heads = head_count + (attention.gated ? attention.heads : 0);
    T *source = qkv + ((size_t)blockIdx.x * row_heads + head) * attention.head_size;
    float turned[OWN] = {}, squares = 0;
#pragma unroll
    for (int own = 0; own < OWN; own++) {
        if (int i = lane + own * WARP; i < attention.head_size) {
            float value = float(source[i]);
            squares += value * value;
            turned[own] = value * factors[own].x + float(source[partners[own]]) * factors[own].y;
        }
    }
    float scale = rsqrtf(warp_sum(squares) / (float)attention.head_size + attention.epsilon);
    __syncwarp(); /* a query is written where it was read */
    T *target = is_query ? source : head_target(attention, qkv, blockIdx.x, head, token.kv_index[0]);
#pragma unroll
    for (int own = 0; own < OWN; own++)
        if (int i = lane + own * WARP; i < attention.head_size)
            target[i] = T(normalizes ? turned[own] * scale : turned[own]);
}

} // namespace

cudaError_t launch_embed(Launch launch, Tensor out, Tensor table, int first_id, const int32_t *last_tokens) {
    return enqueue(launch, {dim3(out.rows), COPY_THREADS}, gather, (uint4 *)out.data,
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

cudaError_t launch_rope_store(Launch launch, Tensor qkv, Attention attention) {
    dim3 grid(qkv.rows, blocks_for(attention.heads + 2 * attention.kv_heads, ROPE_WARPS));
    return with_type(qkv.type, [&](auto element) {
        using T = decltype(element);
        return enqueue(launch, {grid, ROPE_WARPS * WARP},
                       rope_is_plain(&attention) ? rope_store<T> : rope_store_any<T>, (T *)qkv.data,
                       attention, launch.step);
    });
}
