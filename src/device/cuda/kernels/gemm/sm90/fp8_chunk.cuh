/* FP8 activations times FP8 weights. The tensor cores sum only a chunk of columns, from zero, since they keep
 * few bits of a long FP8 sum. The weights' scale multiplies that as it joins its chain, and the row's scale
 * the total. */
#pragma once

#include "device/cuda/kernels/common/sm90/wgmma.cuh"
#include "device/cuda/kernels/gemm/operands.cuh"

/* What a lane has of one chunk of a tile. Such weights are packed as they were loaded, apart from their
 * bands. */
template <typename T> class Fp8Chunk {
  public:
    /* The arguments are TileReader's. */
    __device__ void load(const TileReader<T, TYPE_FP8> &reader, uint32_t offset, int first, int column) {
        reader.load_elements(slabs[0], offset, column);
        reader.load_elements(slabs[1], offset, column + SLAB_COLUMNS);
        reader.load_scales(scales, offset, first, column);
    }

    /* `rows` describes the chunk's first 32 columns, and the next are `apart` bytes on. */
    template <int N>
    __device__ __forceinline__ void multiply(float (&products)[N][4], uint64_t rows, int apart) {
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            pin(slabs[step / 2].words[step % 2]);
        pin(products);
        begin_wgmmas();
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            wgmma_fp8(products, slabs[step / 2].words[step % 2], moved(rows, step * apart), step > 0);
        commit_wgmmas();
        await_wgmmas<0>();
        pin(products);
    }

    template <int N>
    __device__ __forceinline__ void add(float (*sums)[4], const float (&products)[N][4]) const {
#pragma unroll
        for (int i = 0; i < 4 * N; i++)
            sums[i / 4][i % 4] =
                fmaf(products[i / 4][i % 4], __uint_as_float(scales[i % 4 / 2]), sums[i / 4][i % 4]);
    }

  private:
    static constexpr int STEPS = CHUNK_COLUMNS / 32;
    Slab<T, TYPE_FP8> slabs[2];
    uint32_t scales[2];
};

/* `scales` are those of the warp's rows, of which there are `count`. */
template <int N> __device__ void scale_rows(float (&totals)[N][4], const float *scales, int count) {
#pragma unroll
    for (int i = 0; i < 2 * N; i++) {
        float scale = scales[min(i / 2 * 8 + (int)threadIdx.x % 4 * 2 + i % 2, count - 1)];
        totals[i / 2][i % 2] *= scale;
        totals[i / 2][2 + i % 2] *= scale;
    }
}
