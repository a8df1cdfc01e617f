/* What all kernels share: the two 16-bit types, PDL, launching, copies and reductions. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "device/cuda/kernels/launch.h"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;
constexpr int PACK = 8; /* 16-bit elements in one 16-byte access */

template <typename T> struct alignas(16) Pack { T at[PACK]; };

__host__ __device__ constexpr int blocks_for(int items, int per_block) {
    return (items + per_block - 1) / per_block;
}

/* ---- PDL. Every kernel calls both, in one block at least. Before wait_for_previous() it may read only what
 * no kernel of this step writes, or that the kernel before had waited for when it let this one start. It may
 * write nothing that a kernel which is still running uses. Without PDL, neither call does anything. */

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
    if (launch.pdl) {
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
    /* A multiprocessor can change the split between L1 and shared memory only while it is empty. So even a
     * small kernel asks for the most, or it could hold up the large one that starts beside it. */
    return cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                cudaSharedmemCarveoutMaxShared)
               ?: cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <typename Kernel> cudaError_t allow_shared(Kernel kernel, size_t bytes) {
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)bytes);
}

template <typename Kernel> cudaError_t load_now(Kernel kernel) {
    cudaFuncAttributes ignored;
    return cudaFuncGetAttributes(&ignored, kernel);
}

/* Calls `body` with a value of the C++ type that `type` names. */
template <typename Body> cudaError_t with_type(DataType type, Body body) {
    switch (type) {
    case TYPE_F16:
        return body(__half());
    case TYPE_BF16:
        return body(__nv_bfloat16());
    case TYPE_F32:
    case QUANTISED_TYPES:
        break;
    }
    return cudaErrorInvalidValue;
}

template <int VALUE> using Constant = std::integral_constant<int, VALUE>;
template <typename T> constexpr bool IS_HALF = std::is_same_v<T, __half>;

/* Dividing by way of this is exact while number * divisor is below 2^32, the divisor being 2 or more. */
struct Divisor {
    uint32_t reciprocal;

    __host__ __device__ static Divisor of(int divisor) {
        return {UINT32_MAX / divisor + 1};
    }

    __device__ int divide(int number) const {
        return __umulhi(number, reciprocal);
    }
};

/* ---- Shared memory, and cp.async: copies into it that run in the background, in groups */

__device__ inline uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* The block's dynamic shared memory. The shuffle keeps the compiler from working the address out in every
 * loop.
 */
template <typename Layout> __device__ Layout &shared_as() {
    extern __shared__ __align__(1024) uint4 memory[];
    return *static_cast<Layout *>(
        __cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(memory), 0)));
}

/* Starts a copy of 16 bytes, or of zeroes. */
__device__ inline void copy_async(uint32_t shared, const void *global, bool real) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
                 "r"(real ? 16 : 0)
                 : "memory");
}

/* What is used once must not push anything else out of L2. */
__device__ inline uint64_t cache_policy(bool is_used_once) {
    uint64_t policy;
    if (is_used_once)
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

__device__ inline void copy_async(uint32_t shared, const void *global, bool real, uint64_t policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared),
                 "l"(global), "r"(real ? 16 : 0), "l"(policy)
                 : "memory");
}

__device__ inline void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all of this thread's groups but the latest PENDING. */
template <int PENDING> __device__ void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* ---- Warps with different jobs */

/* After a shuffle the compiler knows that the warp agrees on a value, and keeps it instead of loading it
 * again. */
__device__ inline int held(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

__device__ inline int warp_index() {
    return held(threadIdx.x / WARP);
}

/* Like __syncthreads(), among so many threads. Barrier 0 is __syncthreads()'s own. */
__device__ inline void meet(int threads, int barrier = 1) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/* Likewise, and tells all whether any of them says so. */
__device__ inline bool meet_any(int threads, bool says) {
    int any;
    asm volatile("{ .reg .pred p;\n"
                 "setp.ne.b32 p, %2, 0;\n"
                 "bar.red.or.pred p, 1, %1, p;\n"
                 "selp.b32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"(threads), "r"((int)says)
                 : "memory");
    return any;
}

/* ---- Reductions. Every thread gets the result, and the order of additions is fixed. */

template <typename Number> __device__ Number warp_sum(Number value) {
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

/* The block's first `threads` have written `own` parts of something that several blocks share. True in the
 * block that completes `all` of them, which then sees what the others wrote. It resets the counter. */
__device__ inline bool arrives_last(int threads, unsigned *arrivals, unsigned own, unsigned all) {
    meet(threads);
    bool is_last = false;
    if (threadIdx.x == 0) {
        unsigned before;
        asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(arrivals), "r"(own)
                     : "memory");
        is_last = before + own == all;
        if (is_last)
            *arrivals = 0;
    }
    return meet_any(threads, is_last);
}

/* ---- Two neighbouring elements in a register */

template <typename T> using TwoOf = std::conditional_t<IS_HALF<T>, __half2, __nv_bfloat162>;

template <typename T> __device__ TwoOf<T> two_of(uint32_t bits) {
    return reinterpret_cast<TwoOf<T> &>(bits);
}

template <typename Two> __device__ uint32_t bits_of(Two pair) {
    return reinterpret_cast<uint32_t &>(pair);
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
