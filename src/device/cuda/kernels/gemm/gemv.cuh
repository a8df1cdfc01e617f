/* What the two GEMV kernels share: their jobs, their pipeline, and their use of shared memory. */
#pragma once

#include "device/cuda/kernels/math/add_norm.cuh"
#include "operands.cuh"

constexpr int CONSUMER_WARPS = NORM_WARPS;
constexpr int LEAST_SLOTS = 3, MOST_SLOTS = 8;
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
    int stage_columns; /* whole chunks */
    int slots, slot_bytes;
    int pace; /* stages in flight while the pipeline first fills */
    int made_offset, sums_offset;

    bool map_weights(const Hardware &hardware) {
        return boxes.map(hardware, &maps[0], tiles) && boxes.map(hardware, &maps[1], max(tiles - 1, 1));
    }

    template <int BITS> __device__ void prefetch_maps() const {
        for (const WeightMaps &pair : maps) {
            prefetch_map(pair.elements);
            if (BITS < 16)
                prefetch_map(pair.scales);
        }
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

    /* The first of its upper half, or of its lower one. */
    __device__ int band(const Gemm &gemm, int half) const {
        return band_of(gemm, group.expert, first_tile, half);
    }
};

/* A block's jobs. An expert's is looked up one job ahead, since that load queues behind the weights. */
class Jobs {
  public:
    __device__ Jobs(const Gemm &operands, const GemvPlan &laid_out)
        : gemm(operands), plan(laid_out), ahead(gemm, plan, index) {
    }

    __device__ bool remain() const {
        return ahead.group.count > 0;
    }

    __device__ Job take() {
        Job job = ahead;
        ahead = Job(gemm, plan, index += gridDim.x);
        return job;
    }

  private:
    const Gemm &gemm;
    const GemvPlan &plan;
    int index = blockIdx.x;
    Job ahead;
};

/* Weights and activations have feeders and barriers of their own, since only the activations must wait for
 * the previous kernel. */
struct Pipeline {
    Barrier has_weights[MOST_SLOTS], has_rows[MOST_SLOTS], emptied[MOST_SLOTS];

    /* By the block, which has three warps at least. */
    __device__ void init(int feeder_arrivals, int consumer_warps, bool uses_tma) {
        if (threadIdx.x == 0) {
            init_barriers(has_weights, feeder_arrivals);
        } else if (threadIdx.x == WARP) {
            init_barriers(has_rows, feeder_arrivals);
        } else if (threadIdx.x == 2 * WARP) {
            init_barriers(emptied, consumer_warps * WARP);
        }
        if (uses_tma)
            publish_barriers();
    }

    /* Calls fetch(job, column, slot) for each stage. A multiprocessor gets what it asks for in order, so
     * while the pipeline first fills, few stages are in flight: the kernels before this one still need
     * theirs. */
    template <typename Fetch>
    __device__ void feed_weights(const Gemm &gemm, const GemvPlan &plan, Fetch fetch) {
        Cursor at;
        int stage = 0;
        for (Jobs jobs(gemm, plan); jobs.remain();) {
            const Job job = jobs.take();
#pragma unroll 1
            for (int column = 0; column < gemm.in.columns;
                 column += plan.stage_columns, stage++, at.advance(plan.slots)) {
                if (stage >= plan.slots)
                    emptied[at.slot].await(at.phase - 1);
                else if (stage >= plan.pace)
                    has_weights[stage - plan.pace].await(0);
                fetch(job, column, at.slot);
            }
        }
    }

    /* By one thread. `first` is where the first slot has its weights. */
    template <int BITS>
    __device__ void feed_weights_by_tma(const Gemm &gemm, const GemvPlan &plan, uint32_t first) {
        feed_weights(gemm, plan, [&](const Job &job, int column, int slot) {
            arrive_expecting(has_weights[slot], plan.boxes.bytes(job.tiles));
            plan.boxes.tma<BITS>(plan.maps[plan.tiles - job.tiles], first + slot * plan.slot_bytes,
                                 job.band(gemm, 0), job.band(gemm, 1), column, has_weights[slot],
                                 cache_policy(true));
        });
    }

    /* Calls fetch(job, column, slot, source), where lane i's source is that of the group's i-th row. */
    template <typename Fetch> __device__ void feed_rows(const Gemm &gemm, const GemvPlan &plan, Fetch fetch) {
        auto source_for = [&](const RowGroup &group) {
            return group.count > 0
                       ? source_row(gemm, group.first + min((int)threadIdx.x % WARP, group.count - 1))
                       : 0;
        };
        Jobs jobs(gemm, plan);
        Job job = jobs.take();
        int source = source_for(job.group);
        wait_for_previous();
        for (Cursor at; job.group.count > 0;) {
            const Job next = jobs.take();
            const int next_source = source_for(next.group);
#pragma unroll 1
            for (int column = 0; column < gemm.in.columns;
                 column += plan.stage_columns, at.advance(plan.slots)) {
                emptied[at.slot].await(at.phase - 1);
                fetch(job, column, at.slot, source);
            }
            job = next;
            source = next_source;
        }
    }

    /* By every consumer thread. One lane could stand for its warp, but compute-sanitizer's racecheck would
     * then report the others' reads. Nobody waits for a block's last slots, and there the arrivals would
     * delay the epilogue. */
    __device__ void release(Cursor at, bool is_refilled) {
        if (is_refilled)
            emptied[at.slot].arrive();
    }

    __device__ void await(Cursor at, bool needs_rows) {
        has_weights[at.slot].await(at.phase);
        if (needs_rows)
            has_rows[at.slot].await(at.phase);
    }
};

/* Once the stage is planned. Behind a small kernel, whose every load would wait, just enough to keep memory
 * busy. */
inline int pace_for(const GemvPlan &plan, const Gemm &gemm, bool makes_rows) {
    constexpr int LEAST_IN_FLIGHT = 20 << 10;
    return makes_rows || gemm.follows_gemm || gemm.experts > 0
               ? 2
               : blocks_for(LEAST_IN_FLIGHT, plan.boxes.size());
}

/* What a consumer needs of the plan in every stage. Few warps are there to hide a load from constant memory.
 */
struct Strides {
    const int columns, stage, chain, slots, slot_bytes;

    __device__ Strides(const Gemm &gemm, const GemvPlan &plan)
        : columns(held(gemm.in.columns)), stage(held(plan.stage_columns)),
          chain(held(plan.chains * CHUNK_COLUMNS)), slots(held(plan.slots)),
          slot_bytes(held(plan.slot_bytes)) {
    }

    /* The slots of a job's stages that begin before this column are filled again. */
    __device__ int refilled_end(bool is_last_job) const {
        return is_last_job ? columns - slots * stage : columns;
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
