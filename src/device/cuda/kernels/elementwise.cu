/* What is left to do after a product by cuBLASLt. The grid is (rows, packs of a row / THREADS). */
#include "common.cuh"

namespace {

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
