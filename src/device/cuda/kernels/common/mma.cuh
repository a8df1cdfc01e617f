/* The tensor cores by mma.sync: c[16][8] += a[16][16] * b[8][16]^T, by one warp.
 *
 * With g = lane / 4 and t = lane % 4 * 2, a lane holds pairs of neighbouring columns:
 *     a: (g, t)  (g + 8, t)  (g, t + 8)  (g + 8, t + 8)      b: (g, t)  (g, t + 8)      c: (g, t)  (g + 8, t)
 */
#pragma once

#include "common.cuh"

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

/* A lane's part of c, as one load or store takes it. */
__device__ inline float4 as_four(const float (&tile)[4]) {
    return {tile[0], tile[1], tile[2], tile[3]};
}

__device__ inline void set_four(float (&tile)[4], float4 four) {
    tile[0] = four.x, tile[1] = four.y, tile[2] = four.z, tile[3] = four.w;
}

/* ldmatrix: four 8 by 8 matrices. Lanes 8i to 8i + 7 give the shared addresses of the i-th one's rows. */
__device__ inline uint4 load_matrices(uint32_t row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(row)
                 : "memory");
    return m;
}

__device__ inline uint4 load_matrices_transposed(uint32_t row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(row)
                 : "memory");
    return m;
}
