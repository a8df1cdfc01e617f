/* How wide.cu divides a product into tiles, and what a block keeps in shared memory. */
#pragma once

#include "wgmma.cuh"

constexpr int MULTIPLIERS = 2 * TEAM_THREADS;
constexpr int THREADS = MULTIPLIERS + TEAM_THREADS; /* the last team's first warp feeds the ring */
constexpr int WRITERS = TEAM_THREADS - WARP;        /* and its others write the results */
constexpr int PAIRS = TILE_WEIGHT_ROWS / 2;
constexpr int PIECE_COLUMNS = GROUP_MULTIPLE; /* which share a scale */
constexpr int STAGE_COLUMNS = 2 * PIECE_COLUMNS;
constexpr int TURN_COLUMNS = 2 * STAGE_COLUMNS; /* two sets of registers take turns */
constexpr int LEAST_ROWS = 32;

/* With few rows the warps mostly wait for their own instructions, so it pays to have more of them. */
__host__ __device__ constexpr int blocks_each(int rows) {
    return rows == LEAST_ROWS ? 2 : 1;
}

/* For each thread. The multipliers take those that the last team gives up, and would wait for ever if the
 * kernel had started with fewer than AT_START. */
template <int ROWS> struct Registers {
    static constexpr int AT_START = blocks_each(ROWS) == 1 ? 168 : 80;
    static constexpr int KEPT = blocks_each(ROWS) == 1 ? 56 : 48;
    static constexpr int TAKEN = AT_START + (AT_START - KEPT) / 2;
};

template <int BITS> constexpr int CHUNKS = STAGE_COLUMNS *BITS / 128; /* of 16 bytes, in a weight row */

template <int BITS, int ROWS> struct alignas(1024) Stage {
    uint16_t in[ROWS][STAGE_COLUMNS];
    uint4 weights[2][PAIRS][CHUNKS<BITS>]; /* upper and lower rows */
};

/* A tile's sums in 16 bits, on their way from the multipliers to the writers. */
template <int ROWS> struct Results {
    uint4 packs[ROWS][2][PAIRS / PACK];
    Barrier handed, written;
    bool exist; /* all but one of a tile's splits have none */

    /* Each row has its own order, against bank conflicts. */
    __device__ uint4 &at(int row, int half, int pack) {
        return packs[row][half][pack ^ row % 8];
    }
};

template <int BITS, int ROWS> struct Shared {
    static constexpr int ROOM = (228 / blocks_each(ROWS) - 1) << 10;
    static constexpr int STAGES = (ROOM - sizeof(Results<ROWS>)) / sizeof(Stage<BITS, ROWS>);
    Stage<BITS, ROWS> stages[STAGES];
    Results<ROWS> results;
    Barrier filled[STAGES], emptied[STAGES];
};

struct Plan {
    CUtensorMap in, weights;
    int rows;         /* of a tile */
    int fetched_rows; /* fewer, where that is all there are */
    int row_tiles;
    int cluster;  /* blocks, with neighbouring weights and the same rows */
    int splits;   /* of the columns; with several, each block has one share */
    int shares;   /* for all clusters */
    int distance; /* within a pair of weight rows */
};

/* What a block does at one time: a tile, or a split of one. Those that read the same weights run together. */
struct Share {
    int index, tile, split;
    int first_row;
    int upper;      /* the first weight row */
    int begin, end; /* columns */

    __device__ Share(const Thin &thin, const Plan &plan, int number)
        : index(number), tile(number / plan.splits), split(number % plan.splits) {
        int turns = blocks_for(thin.in.columns, TURN_COLUMNS);
        first_row = tile % plan.row_tiles * plan.rows;
        upper = (tile / plan.row_tiles * plan.cluster + blockIdx.x % plan.cluster) *
                (thin.ending == ENDING_WITH_GATE ? PAIRS : 2 * PAIRS);
        begin = turns * split / plan.splits * TURN_COLUMNS;
        end = turns * (split + 1) / plan.splits * TURN_COLUMNS;
    }

    __device__ static Share first(const Thin &thin, const Plan &plan) {
        return {thin, plan, (int)blockIdx.x / plan.cluster};
    }

    /* Of this block. It exists if its index is below `plan.shares`. */
    __device__ Share next(const Thin &thin, const Plan &plan) const {
        return {thin, plan, index + (int)gridDim.x / plan.cluster};
    }
};

/* Four multipliers have one pair of weight rows. */
__device__ inline int own_pair() {
    return threadIdx.x / 4;
}
