/* TMA, Hopper's tensor memory accelerator: it copies a box of a tensor into shared memory, given the tensor's
 * map. What lies beyond the tensor arrives as zeroes. Code for earlier GPUs has nothing here to run. */
#pragma once

#include <initializer_list>

#include "barrier.cuh"

/* The first one is in bytes, and its box at most 128 of them. */
struct Dimension {
    size_t size;
    size_t stride; /* in bytes */
    int box;
};

/* With the swizzle, against bank conflicts, the c-th 16 bytes of a box's n-th 128 arrive at c ^ n % 8. */
inline bool map_tensor(const Hardware &hardware, CUtensorMap *map, const void *data,
                       std::initializer_list<Dimension> dimensions, bool swizzles) {
    cuuint64_t sizes[5], strides[5];
    cuuint32_t box[5], steps[5] = {1, 1, 1, 1, 1}, rank = 0;
    for (Dimension dimension : dimensions) {
        sizes[rank] = dimension.size;
        strides[rank] = dimension.stride;
        box[rank++] = dimension.box;
    }
    return hardware.map_tensor(map, CU_TENSOR_MAP_DATA_TYPE_UINT8, rank, const_cast<void *>(data), sizes,
                               strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                               swizzles ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                               CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

#if __CUDA_ARCH__ >= 900
#define ON_SM90(...) asm volatile(__VA_ARGS__)
#else
#define ON_SM90(...) __trap()
#endif

/* Between Barrier::init() and the block's or the cluster's next meeting. */
__device__ inline void publish_barriers() {
    ON_SM90("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void meet_cluster() {
    ON_SM90("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* At that address in one block of the cluster. */
__device__ inline void store_in_block(uint32_t shared, int block, float value) {
    ON_SM90("{ .reg .b32 there;\n"
            "mapa.shared::cluster.u32 there, %0, %1;\n"
            "st.relaxed.cluster.shared::cluster.f32 [there], %2; }" ::"r"(shared),
            "r"(block), "f"(value)
            : "memory");
}

__device__ inline void arrive_expecting(Barrier &barrier, int bytes) {
    ON_SM90("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
            : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap &map) {
    ON_SM90("prefetch.tensormap [%0];" ::"l"(&map));
}

#define TMA_LOAD(RANK) "cp.async.bulk.tensor." #RANK "d.shared::cluster.global.mbarrier::complete_tx::bytes"

__device__ inline void tma_load(uint32_t shared, const CUtensorMap &map, int2 at, Barrier &landed) {
    ON_SM90(TMA_LOAD(2) " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared), "l"(&map), "r"(at.x), "r"(at.y),
            "r"(shared_address(&landed))
            : "memory");
}

/* A run of bytes needs no map. */
__device__ inline void tma_load(uint32_t shared, const void *global, int bytes, Barrier &landed) {
    ON_SM90("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                shared),
            "l"(global), "r"(bytes), "r"(shared_address(&landed))
            : "memory");
}

/* To the same address in both blocks of the cluster, and likewise for the barrier. */
__device__ inline void tma_load_for_both(uint32_t shared, const CUtensorMap &map, int2 at, Barrier &landed) {
    ON_SM90(TMA_LOAD(2) ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared), "l"(&map),
            "r"(at.x), "r"(at.y), "r"(shared_address(&landed)), "h"((uint16_t)3)
            : "memory");
}

/* Of three dimensions, the first of them whole. */
__device__ inline void tma_load(uint32_t shared, const CUtensorMap &map, int2 at, Barrier &landed,
                                uint64_t policy) {
    ON_SM90(TMA_LOAD(3) ".L2::cache_hint [%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(shared), "l"(&map),
            "r"(at.x), "r"(at.y), "r"(shared_address(&landed)), "l"(policy)
            : "memory");
}

/* Of five dimensions, the first three of them whole. */
__device__ inline void tma_load_5d(uint32_t shared, const CUtensorMap &map, int2 at, Barrier &landed) {
    ON_SM90(TMA_LOAD(5) " [%0], [%1, {0, 0, 0, %2, %3}], [%4];" ::"r"(shared), "l"(&map), "r"(at.x),
            "r"(at.y), "r"(shared_address(&landed))
            : "memory");
}
