/* What Hopper's kernels share: warps with different jobs, the copy engine, and the barriers between them. */
#pragma once

#include "device/cuda/kernels/weights.cuh"

/* ---- Values that pass through a shuffle. The compiler then knows that a warp agrees on one, or at least
 * cannot work it out again in every loop. */

__device__ inline int warp_index() {
    return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
}

__device__ inline uint32_t opaque(uint32_t value) {
    return __shfl_xor_sync(ALL_LANES, value, 0);
}

/* The block's dynamic shared memory. */
template <typename Layout> __device__ Layout &shared_as() {
    extern __shared__ __align__(1024) uint4 memory[];
    return *static_cast<Layout *>(
        __cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(memory), 0)));
}

/* ---- Meeting */

/* Like __syncthreads(), among so many of the block's first threads. */
__device__ inline void meet(int threads) {
    asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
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

__device__ inline void meet_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* A phase ends once all arrivals have come, and all bytes that they announced. Then the next one begins. */
struct alignas(8) Barrier {
    uint64_t state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                     : "memory");
    }

    __device__ void arrive(int times = 1) {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(times)
                     : "memory");
    }

    __device__ void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(bytes)
                     : "memory");
    }

    /* Arrives at this barrier's twin in a block of the cluster. */
    __device__ void arrive_in(int block) {
        asm volatile("{ .reg .b32 twin;\n"
                     "mapa.shared::cluster.u32 twin, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)),
                     "r"(block)
                     : "memory");
    }

    /* A warp's lanes wait together. Phases count from 0, and only the last one and the current one can be
     * told apart. Phase -1 is over. */
    __device__ void await(int phase) {
        asm volatile("{ .reg .pred over;\n"
                     "again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1;\n"
                     "@!over bra.uni again; }" ::"r"(shared_address(this)),
                     "r"(phase & 1)
                     : "memory");
    }
};

/* Between init() and the block's or the cluster's next meeting, for the copy engine's sake. */
__device__ inline void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/* A place in a ring whose slots each have their barriers. */
struct Cursor {
    int slot = 0, phase = 0;

    __device__ void advance(int slots) {
        if (++slot == slots) {
            slot = 0;
            phase ^= 1;
        }
    }
};

/* ---- Boxes: rectangles of a matrix, found by its map. What lies beyond the matrix arrives as zeroes. */

inline bool map_matrix(const Hardware &hardware, CUtensorMap *map, Tensor matrix, unsigned box_rows,
                       unsigned box_bytes, unsigned unit, CUtensorMapSwizzle swizzle) {
    const cuuint64_t row_bytes = elements_size(matrix.type, matrix.columns);
    const cuuint64_t sizes[] = {row_bytes / unit, (cuuint64_t)matrix.rows};
    const cuuint32_t box[] = {box_bytes / unit, box_rows}, steps[] = {1, 1};
    return hardware.map_tensor(
               map, unit == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT64, 2,
               matrix.data, sizes, &row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

/* For boxes with rows of up to 2,048 bytes. Places in a row count in 8 bytes. */
inline bool map_plainly(const Hardware &hardware, CUtensorMap *map, Tensor matrix, int box_rows,
                        int box_bytes) {
    return map_matrix(hardware, map, matrix, box_rows, box_bytes, 8, CU_TENSOR_MAP_SWIZZLE_NONE);
}

/* For boxes with rows of 32, 64 or 128 bytes. Places in a row count in bytes. Against bank conflicts, chunk c
 * of 16 bytes in the box's n-th 128 bytes arrives at c ^ n, modulo the chunks of a row. */
inline bool map_swizzled(const Hardware &hardware, CUtensorMap *map, Tensor matrix, int box_rows,
                         int box_columns) {
    unsigned bytes = elements_size(matrix.type, box_columns);
    return map_matrix(hardware, map, matrix, box_rows, bytes, 1,
                      bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                      : bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                    : CU_TENSOR_MAP_SWIZZLE_32B);
}

__device__ inline void prefetch_map(const CUtensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ inline uint64_t usual_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

__device__ inline void copy_box(void *shared, const CUtensorMap &map, int place, int row, Barrier &landed,
                                uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
                 "l"(&map), "r"(place), "r"(row), "r"(shared_address(&landed)), "l"(policy)
                 : "memory");
}

/* To the same address in both blocks of the cluster, and likewise for the barrier. */
__device__ inline void copy_box_to_both(void *shared, const CUtensorMap &map, int place, int row,
                                        Barrier &landed) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
                 "l"(&map), "r"(place), "r"(row), "r"(shared_address(&landed)), "h"((uint16_t)3)
                 : "memory");
}
