/* RoPE and the KV write by themselves, for steps with prompts. The grid is (rows, runs of heads / WARPS). */
#include "attention.h"
#include "device/cuda/kernels/math/rope.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int RUN = 4; /* heads of one kind, that a warp takes */

/* TMA brings whole pages, and a weight of 0 would not cancel a NaN that another sequence left there. */
template <typename T, int D> __device__ void clear_after(T *value, int kv_index) {
    int packs = (PAGE_TOKENS - 1 - kv_index % PAGE_TOKENS) * D / PACK;
    for (int pack = threadIdx.x % WARP; pack < packs; pack += WARP)
        reinterpret_cast<uint4 *>(value + D)[pack] = {};
}

template <typename T, int D>
__global__ void __launch_bounds__(WARPS *WARP)
    rope_store(const __grid_constant__ Tensor qkv, const __grid_constant__ Attention attention,
               const Step *step) {
    let_next_start();
    int row = blockIdx.x, run = blockIdx.y * WARPS + warp_index();
    int query_runs = blocks_for(attention.heads, RUN), kv_runs = blocks_for(attention.kv_heads, RUN);
    if (row >= step->token_count || run >= query_runs + 2 * kv_runs)
        return wait_for_previous();
    HeadKind kind = run < query_runs ? HEAD_QUERY : run < query_runs + kv_runs ? HEAD_KEY : HEAD_VALUE;
    int first = (kind == HEAD_QUERY ? run : (run - query_runs) % kv_runs) * RUN;
    int end = kind == HEAD_QUERY ? attention.heads : attention.kv_heads;
    const StepToken *token = &step->tokens[row];
    int kv_index = token->kv_index[attention.group];
    bool is_last = row + 1 == step->token_count || token[1].slot != token->slot;
    const Rope<T, D> rope(attention, kind, token);
    wait_for_previous();

    typename Rope<T, D>::Head heads[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++)
        heads[i] = rope.load(head_in<T>(qkv, attention, row, kind, min(first + i, end - 1)));
    __syncwarp(); /* a query is written where it was read */
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        if (first + i >= end)
            break;
        rope.turn(heads[i]);
        if (kind == HEAD_QUERY) {
            heads[i].store(head_in<T>(qkv, attention, row, kind, first + i));
        } else if (attention.has_fp8_cache) { /* no element of it widens to a NaN */
            heads[i].store(cache_entry<Fp8>(attention, kv_index, kind, first + i));
        } else {
            T *target = cache_entry<T>(attention, kv_index, kind, first + i);
            heads[i].store(target);
            if (kind == HEAD_VALUE && is_last)
                clear_after<T, D>(target, kv_index);
        }
    }
}

} // namespace

cudaError_t launch_rope_store(Launch launch, Tensor qkv, Attention attention) {
    int runs = blocks_for(attention.heads, RUN) + 2 * blocks_for(attention.kv_heads, RUN);
    return with_heads(qkv.type, attention.head_size, [&](auto element, auto size) {
        return enqueue(launch, {dim3(qkv.rows, blocks_for(runs, WARPS)), WARPS * WARP},
                       rope_store<decltype(element), decltype(size)::value>, qkv, attention, launch.step);
    });
}
