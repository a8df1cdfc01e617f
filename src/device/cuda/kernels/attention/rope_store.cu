/* RoPE and the KV write by themselves, for steps with prompts. The grid is (rows, blocks that share a row's
 * runs of heads). */
#include "attention.h"
#include "device/cuda/kernels/math/rope.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int RUN = 4; /* heads of one kind, that a warp takes */

constexpr int MANY_ROWS =
    256; /* which fill the GPU by themselves, so that a warp's angles can serve several runs */

/* TMA brings whole pages, and a weight of 0 would not cancel a NaN that another sequence left there. */
template <typename T, int D> __device__ void clear_after(T *value, int kv_index) {
    int packs = (PAGE_TOKENS - 1 - kv_index % PAGE_TOKENS) * D / PACK;
    for (int pack = threadIdx.x % WARP; pack < packs; pack += WARP)
        reinterpret_cast<uint4 *>(value + D)[pack] = {};
}

__host__ __device__ int run_count(const Attention &attention) {
    return blocks_for(attention.heads, RUN) + 2 * blocks_for(attention.kv_heads, RUN);
}

template <typename T, int D>
__device__ void take_run(const Tensor &qkv, const Attention &attention, const Rope<T, D> &rope, int run,
                         int kv_index, bool is_last) {
    const int row = blockIdx.x, query_runs = blocks_for(attention.heads, RUN),
              kv_runs = blocks_for(attention.kv_heads, RUN);
    HeadKind kind = run < query_runs ? HEAD_QUERY : run < query_runs + kv_runs ? HEAD_KEY : HEAD_VALUE;
    int first = (kind == HEAD_QUERY ? run : run - query_runs - (kind - HEAD_KEY) * kv_runs) * RUN;
    int end = kind == HEAD_QUERY ? attention.heads : attention.kv_heads;
    const typename Rope<T, D>::Norm norm(attention, kind);
    typename Rope<T, D>::Head heads[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++)
        heads[i] = rope.load(attention, head_in<T>(qkv, attention, row, kind, min(first + i, end - 1)));
    __syncwarp(); /* a query is written where it was read */
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        if (first + i >= end)
            break;
        const auto turned = rope.turn(heads[i], kind, norm);
        if (kind == HEAD_QUERY) {
            turned.store(head_in<T>(qkv, attention, row, kind, first + i));
        } else if (attention.has_fp8_cache) { /* no element of it widens to a NaN */
            turned.store(cache_entry<Fp8>(attention, kv_index, kind, first + i));
        } else {
            T *target = cache_entry<T>(attention, kv_index, kind, first + i);
            turned.store(target);
            if (kind == HEAD_VALUE && is_last)
                clear_after<T, D>(target, kv_index);
        }
    }
}

template <typename T, int D>
__global__ void __launch_bounds__(WARPS *WARP)
    rope_store(const __grid_constant__ Tensor qkv, const __grid_constant__ Attention attention,
               const Step *step) {
    let_next_start();
    int row = blockIdx.x;
    if (row >= step->token_count)
        return wait_for_previous();
    const StepToken *token = &step->tokens[row];
    int kv_index = token->kv_index[attention.group];
    bool is_last = row + 1 == step->token_count || token[1].slot != token->slot;
    const Rope<T, D> rope(attention, token);
    wait_for_previous();
#pragma unroll 1
    for (int run = blockIdx.y * WARPS + warp_index(); run < run_count(attention); run += gridDim.y * WARPS)
        take_run(qkv, attention, rope, run, kv_index, is_last);
}

} // namespace

cudaError_t launch_rope_store(Launch launch, Tensor qkv, Attention attention) {
    int blocks = qkv.rows >= MANY_ROWS ? 1 : blocks_for(run_count(attention), WARPS);
    return with_heads(qkv.type, attention.head_size, [&](auto element, auto size) {
        return enqueue(launch, {dim3(qkv.rows, blocks), WARPS * WARP},
                       rope_store<decltype(element), decltype(size)::value>, qkv, attention, launch.step);
    });
}
