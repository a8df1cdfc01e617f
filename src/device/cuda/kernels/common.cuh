/* What all kernels share: the two 16-bit types, reductions, the tensor-core product, and launching. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels.h"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;
constexpr int PACK = 8; /* 16-bit elements in one 16-byte access */

template <typename T> struct alignas(16) Pack { T at[PACK]; };

__host__ __device__ constexpr int blocks_for(int items, int per_block) {
    return (items + per_block - 1) / per_block;
}

/* ---- Overlap. Every kernel calls both. Before wait_for_previous() it may read only what no kernel of this
 * step writes, or that the kernel before had waited for when it let this one start. It may write nothing that
 * another kernel uses. Where a launch does not overlap, neither call does anything. */

__device__ inline void let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

struct Shape {
    dim3 grid;
    int threads;
    size_t shared_bytes = 0;
    int cluster = 1; /* blocks */
};

template <typename... Parameters, typename... Arguments>
cudaError_t enqueue(Launch launch, Shape shape, void (*kernel)(Parameters...), Arguments... arguments) {
    cudaLaunchAttribute attributes[2] = {};
    cudaLaunchConfig_t config = {};
    if (launch.overlap) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (shape.cluster > 1) {
        attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {(unsigned)shape.cluster, 1, 1};
    }
    config.gridDim = shape.grid;
    config.blockDim = shape.threads;
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = launch.stream;
    config.attrs = attributes;
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <typename Kernel> cudaError_t allow_shared(Kernel kernel, size_t bytes) {
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)bytes);
}

/* The multiprocessor then keeps all that it can as shared memory, so a neighbour finds the rest of it. */
template <typename Kernel> cudaError_t allow_most_shared(Kernel kernel, Hardware hardware) {
    return allow_shared(kernel, hardware.max_shared_bytes)
               ?: cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                       cudaSharedmemCarveoutMaxShared);
}

template <typename Kernel> cudaError_t load_now(Kernel kernel) {
    cudaFuncAttributes ignored;
    return cudaFuncGetAttributes(&ignored, kernel);
}

/* Calls `body` with a value of the C++ type that `type` names. */
template <typename Body> cudaError_t with_type(DataType type, Body body) {
    return type == TYPE_F16 ? body(__half()) : body(__nv_bfloat16());
}

/* ---- Copies into shared memory that run in the background, in groups */

__device__ inline uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Starts a copy of 16 bytes, or of zeroes. */
__device__ inline void copy_async(void *shared, const void *global, bool real) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
                 "r"(real ? 16 : 0)
                 : "memory");
}

__device__ inline void copy_word(float *shared, const float *global) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
                 : "memory");
}

__device__ inline void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all of this thread's groups but the latest PENDING. */
template <int PENDING> __device__ void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* ---- Reductions. Every thread gets the result, and the order of additions is fixed. */

__device__ inline float warp_sum(float value) {
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

/* Over this lane and those before it. */
template <typename Number> __device__ Number warp_running_sum(Number value) {
    for (unsigned distance = 1; distance < WARP; distance *= 2)
        if (Number earlier = __shfl_up_sync(ALL_LANES, value, distance); threadIdx.x % WARP >= distance)
            value += earlier;
    return value;
}

__device__ inline float block_sum(float value) {
    __shared__ float sums[WARP];
    value = warp_sum(value);
    __syncthreads(); /* an earlier call may still be reading */
    if (threadIdx.x % WARP == 0)
        sums[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_sum(threadIdx.x % WARP < blockDim.x / WARP ? sums[threadIdx.x % WARP] : 0.0f);
}

/* For one thread, between two meetings of those that it speaks for. True for the last to arrive, whose
 * threads then see what the others wrote. It resets the counter. */
__device__ inline bool count_arrival(unsigned *arrivals, unsigned expected) {
    unsigned before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(arrivals), "r"(expected - 1)
                 : "memory");
    return before == expected - 1;
}

/* The same for a whole block. */
__device__ inline bool arrives_last(unsigned *arrivals, unsigned expected) {
    __syncthreads();
    return __syncthreads_or(threadIdx.x == 0 && count_arrival(arrivals, expected));
}

__device__ inline float sigmoid(float value) {
    float power, result; /* the usual functions spend more on subnormal numbers than on the rest */
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value * (float)-M_LOG2E));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
    return result;
}

__device__ inline float silu(float value) {
    return value * sigmoid(value);
}

/* ---- The tensor cores: c[16][8] += a[16][16] * b[8][16]^T, by one warp.
 *
 * With g = lane / 4 and t = lane % 4 * 2, a lane holds pairs of neighbouring columns:
 *     a: (g, t)  (g + 8, t)  (g, t + 8)  (g + 8, t + 8)      b: (g, t)  (g, t + 8)      c: (g, t)  (g + 8, t)
 */

#define MMA(TYPE)                                                                                            \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                                       \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                    \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                     \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

template <typename T> __device__ void multiply_add(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1);

template <> __device__ inline void multiply_add<__half>(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
    MMA("f16");
}

template <>
__device__ inline void multiply_add<__nv_bfloat16>(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
    MMA("bf16");
}

/* Adds the products of 32 columns. Each of four lanes gives 8 of them: of its two rows of a, and of its row
 * of b. That is not the order that the instruction expects, but it is the same on both sides. */
template <typename T> __device__ void multiply_packs(float (&sums)[4], uint4 upper, uint4 lower, uint4 b) {
    multiply_add<T>(sums, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
    multiply_add<T>(sums, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}

/* Four 8 by 8 matrices; lanes 8i to 8i + 7 give the rows of the i-th. */
__device__ inline uint4 load_matrices(const void *row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

__device__ inline uint4 load_matrices_transposed(const void *row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

template <typename T> __device__ uint32_t make_pair(float first, float second);

template <> __device__ inline uint32_t make_pair<__half>(float first, float second) {
    __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<uint32_t &>(pair);
}

template <> __device__ inline uint32_t make_pair<__nv_bfloat16>(float first, float second) {
    __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<uint32_t &>(pair);
}

template <typename T> __device__ float2 split_pair(uint32_t pair);

template <> __device__ inline float2 split_pair<__half>(uint32_t pair) {
    return __half22float2(reinterpret_cast<__half2 &>(pair));
}

template <> __device__ inline float2 split_pair<__nv_bfloat16>(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}
