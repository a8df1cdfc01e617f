/* How a GEMM ends. The bias or the GLU is applied to the f32 sums, and the result is rounded once. */
#pragma once

#include "activation.cuh"
#include "device/cuda/kernels/gemm/gemm.h"

/* In each half of the weights. The lower half may lack its last band. */
__host__ __device__ inline int tile_count(const Gemm &gemm) {
    return blocks_for(gemm.weight.rows, 2 * BAND_ROWS);
}

/* The epilogue of a lane's two weight rows in a tile. They give two columns, or with the GLU only the upper.
 */
struct LaneEpilogue {
    int columns[2];
    float biases[2];

    __device__ LaneEpilogue(const Gemm &gemm, int tile) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            columns[half] = (tile + half * tile_count(gemm)) * BAND_ROWS + threadIdx.x % WARP / 4;
            biases[half] = gemm.bias ? gemm.bias[min(columns[half], gemm.out.columns - 1)] : 0;
        }
    }

    /* `sums` are mma.cuh's c: the upper weight row with two rows of activations, and then the lower. */
    template <Epilogue EPILOGUE> __device__ float result(const float (&sums)[4], int half, int row) const {
        return EPILOGUE == EPILOGUE_GLU ? silu(sums[row]) * sums[2 + row]
                                        : sums[2 * half + row] + biases[half];
    }

    /* Stores the sums of a warp's 8 * N rows from `first_row` on, as far as they come before `end_row`. */
    template <typename T, int N>
    __device__ void store(const Gemm &gemm, const float (&sums)[N][4], int first_row, int end_row) const {
        if (columns[0] >= tile_count(gemm) * BAND_ROWS)
            return;
        if (gemm.epilogue == EPILOGUE_GLU)
            store_as<EPILOGUE_GLU, T>(gemm.out, sums, first_row, end_row);
        else if (gemm.out.type == TYPE_F32)
            store_as<EPILOGUE_BIAS, float>(gemm.out, sums, first_row, end_row);
        else
            store_as<EPILOGUE_BIAS, T>(gemm.out, sums, first_row, end_row);
    }

    template <Epilogue EPILOGUE, typename Out, int N>
    __device__ void store_as(const Tensor &out, const float (&sums)[N][4], int first_row, int end_row) const {
        first_row += threadIdx.x % 4 * 2;
#pragma unroll
        for (int half = 0; half < (EPILOGUE == EPILOGUE_GLU ? 1 : 2); half++) {
            Out *first = static_cast<Out *>(out.data) + (size_t)first_row * out.columns + columns[half];
            int rows = columns[half] < out.columns ? end_row - first_row : 0;
#pragma unroll
            for (int i = 0; i < 2 * N; i++)
                if (int row = i / 2 * 8 + i % 2; row < rows)
                    first[row * out.columns] = Out(result<EPILOGUE>(sums[i / 2], half, i % 2));
        }
    }
};

/* Adds the next chain to those before it. */
template <int N> __device__ void add_chain(float (&totals)[N][4], const float (&chain)[N][4]) {
#pragma unroll
    for (int i = 0; i < 4 * N; i++)
        totals[i / 4][i % 4] += chain[i / 4][i % 4];
}

template <int N> __device__ void clear(float (&sums)[N][4]) {
#pragma unroll
    for (int i = 0; i < 4 * N; i++)
        sums[i / 4][i % 4] = 0;
}
