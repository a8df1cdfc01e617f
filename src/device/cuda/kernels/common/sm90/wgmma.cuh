/* Hopper's tensor cores by wgmma: c[64][N] += a[64][16] * b[N][16]^T, by a warpgroup, in the background.
 *
 * Each warp holds 16 rows of a and of c, laid out as mma.cuh shows; c has four floats for each 8 columns.
 * b stays in shared memory. No register of a wgmma may be touched until await_wgmmas() has passed it. */
#pragma once

#include "device/cuda/kernels/common/mma.cuh"
#include "device/cuda/kernels/common/tma.cuh"

constexpr int WARPGROUP = 4 * WARP;

/* ---- A block has two warpgroups that multiply, and a third that feeds them and gives them its registers. */

constexpr int CONSUMERS = 2 * WARPGROUP;
constexpr int SPECIALISED_THREADS = CONSUMERS + WARPGROUP;
constexpr int REGISTERS_AT_START = 168;

__device__ inline void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
}

__device__ inline void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
}

/* The consumers would wait for their registers for ever if the kernel had started with fewer. */
template <typename Kernel> cudaError_t prepare_specialised(Kernel kernel, size_t shared_bytes) {
    cudaFuncAttributes attributes = {};
    cudaError_t status = allow_shared(kernel, shared_bytes) ?: cudaFuncGetAttributes(&attributes, kernel);
    return status ?: attributes.numRegs < REGISTERS_AT_START ? cudaErrorLaunchOutOfResources : cudaSuccess;
}

/* ---- Operands in shared memory. They lie in atoms: 8 rows of 128 bytes, swizzled as by TMA. */

constexpr int ATOM_BYTES = 1024;

/* The byte of a row's `pack`-th 16 bytes in its atom. */
__device__ inline int swizzled(int row, int pack) {
    return row % 8 * 128 + (pack ^ row % 8) * 16;
}

/* The next 8 rows are `rows_apart` bytes on. A transposed operand's next 64 columns are in the next atom. */
__device__ inline uint64_t describe(uint32_t address, int rows_apart) {
    uint32_t low = address % (1 << 18) / 16 | ATOM_BYTES / 16 << 16, high = rows_apart / 16 | 1 << 30;
    return (uint64_t)high << 32 | low;
}

/* Eight rows without the swizzle: 16 bytes of each lie together, and the next 16 come `apart` bytes on. */
__device__ inline uint64_t describe_cores(uint32_t address, int apart) {
    return address % (1 << 18) / 16 | apart / 16 << 16;
}

/* The same operand, so many bytes on. Nothing carries into the high word. */
__device__ inline uint64_t moved(uint64_t described, uint32_t bytes) {
    return described >> 32 << 32 | ((uint32_t)described + bytes / 16);
}

/* Comes between a thread's own writes to shared memory and the wgmmas that read them. */
__device__ inline void publish_to_wgmma() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* stmatrix: the reverse of load_matrices_transposed(). */
__device__ inline void store_matrices_transposed(uint32_t row, uint4 m) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
                 : "memory");
}

/* ---- The instruction */

/* Comes between writing registers and the wgmmas that read them. */
__device__ inline void begin_wgmmas() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void commit_wgmmas() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits for all groups but the latest PENDING. */
template <int PENDING> __device__ void await_wgmmas() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving work on these across a wait or a fence. */
template <int TILES> __device__ void pin(float (&sums)[TILES][4]) {
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++)
        asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

__device__ inline void pin(uint4 &operand) {
    asm volatile("" : "+r"(operand.x), "+r"(operand.y), "+r"(operand.z), "+r"(operand.w)::"memory");
}

/* The instruction names every register of c. The other operands follow: whether c is added to, b, and a. */
#define TEN(n)                                                                                               \
    ", %" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9"
#define NAMES_10 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9"
#define NAMES_30 NAMES_10 TEN(1) TEN(2)
#define NAMES_60 NAMES_30 TEN(3) TEN(4) TEN(5)
#define NAMES_120 NAMES_60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
#define C_8 "{%0, %1, %2, %3}"
#define C_16 "{%0, %1, %2, %3, %4, %5, %6, %7}"
#define C_32 "{" NAMES_10 ", %10, %11, %12, %13, %14, %15}"
#define C_64 "{" NAMES_30 ", %30, %31}"
#define C_128 "{" NAMES_60 ", %60, %61, %62, %63}"
#define C_256 "{" NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127}"
#define SUMS_8(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 1)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 2)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 4)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 8)
#define SUMS_256(i) SUMS_128(i), SUMS_128(i + 16)

#define WGMMA_OF(TYPE, K, N, ADDS, REST, ...)                                                                \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " ADDS ", 0;"                                         \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k" #K ".f32." TYPE "." TYPE C_##N ", " REST "; }"   \
                 : SUMS_##N(0)                                                                               \
                 : "r"((int)adds), "l"(b), __VA_ARGS__)
#define WGMMA(...)                                                                                           \
    if constexpr (IS_HALF<T>)                                                                                \
        WGMMA_OF("f16", 16, __VA_ARGS__);                                                                    \
    else                                                                                                     \
        WGMMA_OF("bf16", 16, __VA_ARGS__)

/* `a` is in registers, or described as `b` is. A transposed `b` is [16][N]. */
#define DEFINE_WGMMA(N, ADDS, B, A, A1, A2, A3, TRANSPOSED)                                                  \
    template <typename T, bool IS_TRANSPOSED = false>                                                        \
    __device__ void wgmma(float(&c)[N / 8][4], uint4 a, uint64_t b, bool adds) {                             \
        WGMMA(N, "%" #ADDS, "{%" #A ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", adds, 1, 1, %" #TRANSPOSED,   \
              "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "n"((int)IS_TRANSPOSED));                              \
    }                                                                                                        \
    template <typename T> __device__ void wgmma(float(&c)[N / 8][4], uint64_t a, uint64_t b, bool adds) {    \
        WGMMA(N, "%" #ADDS, "%" #A ", %" #B ", adds, 1, 1, 0, 0", "l"(a));                                   \
    }

DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

/* In FP8 the operands have 32 columns, and each register four where it had a pair. */
#define DEFINE_WGMMA_FP8(N, ADDS, B, A, A1, A2, A3)                                                          \
    __device__ inline void wgmma_fp8(float(&c)[N / 8][4], uint4 a, uint64_t b, bool adds) {                  \
        WGMMA_OF("e4m3", 32, N, "%" #ADDS, "{%" #A ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", adds, 1, 1",   \
                 "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));                                                    \
    }

DEFINE_WGMMA_FP8(8, 4, 5, 6, 7, 8, 9)
DEFINE_WGMMA_FP8(16, 8, 9, 10, 11, 12, 13)
DEFINE_WGMMA_FP8(32, 16, 17, 18, 19, 20, 21)
DEFINE_WGMMA_FP8(64, 32, 33, 34, 35, 36, 37)
DEFINE_WGMMA_FP8(128, 64, 65, 66, 67, 68, 69)
