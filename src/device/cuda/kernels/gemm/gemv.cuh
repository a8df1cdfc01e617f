/* What the two GEMV kernels share: their jobs, and their use of shared memory. */
#pragma once

#include "device/cuda/kernels/math/add_norm.cuh"
#include "operands.cuh"

constexpr int CONSUMER_WARPS = NORM_THREADS / WARP;
constexpr int LEAST_SLOTS = 3, MOST_SLOTS = 8;
/* In flight before the activations are made. A multiprocessor gets what it asks for in order, and activations
 * must not queue behind too much. */
constexpr int FIRST_SLOTS = 2;
constexpr int BOX_BYTES = 256 * CORE_BYTES; /* of a band, at most */

/* A block's usual part of shared memory leaves room for a block of attention. Two blocks of one kernel would
 * halve their speed on one multiprocessor, so a block takes at least HALF. */
constexpr int USUAL_PART = 142 << 10, HALF = 114 << 10;

struct GemvPlan {
    WeightMaps maps[2]; /* for jobs with all tiles, and with one fewer */
    WeightBoxes boxes;
    int rows;  /* of a group, at most */
    int tiles; /* of a job, at most */
    int chains;
    int group_jobs, jobs;
    int full_jobs;     /* of a group; the others have one tile fewer */
    int stage_columns; /* as many chunks for each chain */
    int slots, slot_bytes;
    int made_offset, sums_offset;

    bool map_weights(const Hardware &hardware) {
        return boxes.map(hardware, &maps[0], tiles) && boxes.map(hardware, &maps[1], max(tiles - 1, 1));
    }
};

/* Cuts a group's tiles into jobs of nearly one size, and so many that all blocks have as much to do. */
inline void plan_jobs(GemvPlan &plan, int tiles, int groups, int likely, int most, int multiprocessors) {
    int turns = blocks_for(likely * blocks_for(tiles, most), multiprocessors);
    plan.group_jobs = min(turns * multiprocessors / likely, tiles);
    plan.jobs = groups * plan.group_jobs;
    plan.tiles = blocks_for(tiles, plan.group_jobs);
    plan.full_jobs = tiles - plan.group_jobs * (plan.tiles - 1);
}

struct Job {
    RowGroup group;
    int first_tile, tiles;

    /* The group is empty beyond the last job. */
    __device__ Job(const Gemm &gemm, const GemvPlan &plan, int index) : group() {
        int number = gemm.experts > 0 ? index / plan.group_jobs : 0, own = index - number * plan.group_jobs;
        first_tile = own * plan.tiles - max(own - plan.full_jobs, 0);
        tiles = plan.tiles - (own >= plan.full_jobs);
        if (index < plan.jobs)
            group = row_group(gemm, number, GEMV_MAX_ROWS);
    }
};

template <int N> struct alignas(16) LaneSums { float of[N][4]; };

/* Where the thread leaves the sums of its chain. */
template <int N> __device__ LaneSums<N> *own_sums(const GemvPlan &plan, void *shared) {
    return reinterpret_cast<LaneSums<N> *>(static_cast<char *>(shared) + plan.sums_offset) + threadIdx.x;
}

/* Every block works the norm out for itself, which is quicker than waiting for a kernel that does it once.
 * They share what only one must do. */
__device__ inline bool writes_norm() {
    return threadIdx.x / WARP % gridDim.x == blockIdx.x;
}

__device__ inline void mark_norm(const Gemm &gemm) {
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x == NORM_THREADS - 1)
        mark_collective(gemm.counters, gemm.mark);
    __syncwarp();
}
