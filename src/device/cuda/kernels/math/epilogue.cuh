/* How a GEMM ends. The bias and the GLU are applied to the f32 sums, and the result is rounded once. */
#pragma once

#include "activation.cuh"
#include "device/cuda/kernels/gemm/gemm.h"

/* In each half of the weights. The lower half may lack its last band. */
__host__ __device__ inline int tile_count(const Gemm &gemm) {
    return blocks_for(gemm.weight.rows, 2 * BAND_ROWS);
}

/* Unlike fminf(), the comparisons keep a NaN. */
__device__ inline float any_glu(const GluTerms &terms, float gate, float up) {
    gate = gate > terms.limit ? terms.limit : gate;
    up = fabsf(up) > terms.limit ? copysignf(terms.limit, up) : up;
    return gate * sigmoid(gate * fmaf(terms.cubic * gate, gate, terms.linear)) * (up + terms.shift);
}

/* The epilogue of a lane's two weight rows in a tile. They give two columns, or with the GLU only the upper.
 */
struct LaneEpilogue {
    int columns[2];
    float biases[2];
    const GluTerms &glu;

    __device__ LaneEpilogue(const Gemm &gemm, int expert, int tile) : glu(gemm.glu) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            columns[half] = (tile + half * tile_count(gemm)) * BAND_ROWS + threadIdx.x % WARP / 4;
            biases[half] =
                gemm.bias ? gemm.bias[expert * gemm.weight.rows + min(columns[half], gemm.weight.rows - 1)]
                          : 0;
        }
    }

    /* `sums` are mma.cuh's c: the upper weight row with two rows of activations, and then the lower. */
    template <Epilogue EPILOGUE> __device__ float result(const float (&sums)[4], int half, int row) const {
        if (EPILOGUE == EPILOGUE_ANY_GLU)
            return any_glu(glu, sums[row] + biases[0], sums[2 + row] + biases[1]);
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
        else if (gemm.epilogue == EPILOGUE_ANY_GLU)
            store_as<EPILOGUE_ANY_GLU, T>(gemm.out, sums, first_row, end_row);
        else if (gemm.out.type == TYPE_F32)
            store_as<EPILOGUE_BIAS, float>(gemm.out, sums, first_row, end_row);
        else
            store_as<EPILOGUE_BIAS, T>(gemm.out, sums, first_row, end_row);
    }

    template <Epilogue EPILOGUE, typename Out, int N>
    __device__ void store_as(const Tensor &out, const float (&sums)[N][4], int first_row, int end_row) const {
        first_row += threadIdx.x % 4 * 2;
#pragma unroll
        for (int half = 0; half < (EPILOGUE == EPILOGUE_BIAS ? 2 : 1); half++) {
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
