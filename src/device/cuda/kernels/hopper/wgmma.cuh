/* Hopper's tensor cores: c[64][N] += a[64][16] * b[N][16]^T, by a team of four warps, in the background.
 *
 * Each warp holds 16 rows of a and of c, laid out as common.cuh shows; c has four floats for each 8 columns.
 * b stays in shared memory. No register of a product may be touched until await_products() has passed it. */
#pragma once

#include "async.cuh"

constexpr int TEAM_THREADS = 4 * WARP;

/* A team's threads each end up with COUNT registers. Those that are taken must have been given up. */
template <int COUNT> __device__ void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> __device__ void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

/* The reverse of load_matrices_transposed(). */
__device__ inline void store_matrices_transposed(void *row, uint4 m) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
        "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
        : "memory");
}

/* Where b is: in rows of 128 bytes that the copy engine has swizzled. It counts in 16 bytes. */
__device__ inline uint32_t describe_rows(const void *first) {
    return 1 << 16 | shared_address(first) % (1 << 18) / 16;
}

/* The other half of that description. */
constexpr uint64_t SWIZZLED_ROWS = 1ull << 62 | 8 * 128 / 16ull << 32;

/* Comes between writing registers and the products that read them. */
__device__ inline void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits for all groups but the latest PENDING. */
template <int PENDING> __device__ void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving a use of these across a wait. */
template <int COUNT> __device__ void pin(float (&sums)[COUNT]) {
#pragma unroll
    for (float &sum : sums)
        asm volatile("" : "+f"(sum)::"memory");
}

/* The instruction names every register of c. Then come a, b, and whether c is added to or replaced. */
#define TEN(n)                                                                                               \
    ", %" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9"
#define NAMES_10 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9"
#define NAMES_30 NAMES_10 TEN(1) TEN(2)
#define NAMES_60 NAMES_30 TEN(3) TEN(4) TEN(5)
#define NAMES_120 NAMES_60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
#define OPERANDS_32 "{" NAMES_10 ", %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20"
#define OPERANDS_64 "{" NAMES_30 ", %30, %31}, {%32, %33, %34, %35}, %36"
#define OPERANDS_128 "{" NAMES_60 ", %60, %61, %62, %63}, {%64, %65, %66, %67}, %68"
#define OPERANDS_256                                                                                         \
    "{" NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127}, {%128, %129, %130, %131}, %132"
#define ADDS_32 "%21"
#define ADDS_64 "%37"
#define ADDS_128 "%69"
#define ADDS_256 "%133"
#define SUMS_8(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 4), SUMS_8(i + 8), SUMS_8(i + 12)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 16)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 32)
#define SUMS_256(i) SUMS_128(i), SUMS_128(i + 64)

#define SET_ADDS(N) ".reg .pred adds; setp.ne.b32 adds, " ADDS_##N ", 0;"
#define OPCODE(N, TYPE) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE
#define WGMMA(N, TYPE)                                                                                       \
    asm volatile("{" SET_ADDS(N) OPCODE(N, TYPE) OPERANDS_##N ", adds, 1, 1, 0; }"                           \
                 : SUMS_##N(0)                                                                               \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(SWIZZLED_ROWS | b), "r"((int)adds))

#define DEFINE_PRODUCT(N)                                                                                    \
    template <typename T> __device__ void start_product(float(&c)[N / 2], uint4 a, uint32_t b, bool adds) {  \
        if constexpr (IS_HALF<T>)                                                                            \
            WGMMA(N, "f16");                                                                                 \
        else                                                                                                 \
            WGMMA(N, "bf16");                                                                                \
    }

DEFINE_PRODUCT(32)
DEFINE_PRODUCT(64)
DEFINE_PRODUCT(128)
DEFINE_PRODUCT(256)
