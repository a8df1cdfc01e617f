/* What nvcc gives every kernel file, for the host's compiler. */
#pragma once

#include <type_traits>

#include "ptx.hh"

#define __CUDACC__
#define __CUDA_ARCH__ 900
#undef __shared__ /* translate.py sees to it */
#undef __grid_constant__
#define __grid_constant__
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __forceinline__
#define __forceinline__ inline

using emulator::blockDim, emulator::blockIdx, emulator::gridDim, emulator::threadIdx;

/* ---- Launching */

template <typename Body> struct CallOf : emulator::Call {
    Body body;

    CallOf(const void *function, Body bound) : body(bound) {
        kernel = function;
    }
    void run() const override {
        body();
    }
};

template <typename... Parameters, typename... Arguments>
cudaError_t launch_emulated(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                            Arguments... all) {
    return emulator::launch(*config, new CallOf((const void *)kernel, [=] { kernel(all...); }));
}
#define cudaLaunchKernelEx launch_emulated
#define cudaFuncSetAttribute(kernel, ...) cudaFuncSetAttribute((const void *)(kernel), __VA_ARGS__)
#define cudaFuncGetAttributes(attributes, kernel) cudaFuncGetAttributes(attributes, (const void *)(kernel))

/* ---- Arithmetic */

template <typename A, typename B> constexpr std::common_type_t<A, B> min(A a, B b) {
    return (std::common_type_t<A, B>)b < (std::common_type_t<A, B>)a ? b : a;
}

template <typename A, typename B> constexpr std::common_type_t<A, B> max(A a, B b) {
    return (std::common_type_t<A, B>)b > (std::common_type_t<A, B>)a ? b : a;
}

#define __cosf cosf
#define __sinf sinf
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __fdividef(a, b) ((float)(a) / (float)(b))
#define __frcp_rn(a) (1.f / (a))
#define rsqrtf(a) (1.f / sqrtf(a))
#define __float_as_int same_bits<int, float>
#define __float_as_uint same_bits<unsigned, float>
#define __int_as_float same_bits<float, int>
#define __uint_as_float same_bits<float, unsigned>
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __clz(a) ((a) ? __builtin_clz(a) : 32)
#define __umulhi(a, b) ((uint32_t)((uint64_t)(uint32_t)(a) * (uint32_t)(b) >> 32))

inline uint32_t __vmaxu2(uint32_t a, uint32_t b) {
    return max(a >> 16, b >> 16) << 16 | max(a & 0xFFFF, b & 0xFFFF);
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++)
        result |= (((uint64_t)high << 32 | low) >> (selectors >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
    return result;
}

/* ---- Memory */

#define __ldg(pointer) (*(pointer))
#define __ldca __ldg
#define __ldcg __ldg
#define __ldcv __ldg
#define __stcg(pointer, ...) (void)(*(pointer) = __VA_ARGS__)
#define __threadfence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define __threadfence_system __threadfence
#define __cvta_generic_to_shared emulator::shared_address_of
#define __cvta_shared_to_generic(address) (void *)emulator::shared_at(address, 0)
#define __trap() emulator::crash("a trap")
#define __nanosleep(time) emulator::pause()

template <typename Word, typename Change> Word change_atomically(Word *word, Change change) {
    Word before = *word, after;
    do
        after = change(before);
    while (!__atomic_compare_exchange(word, &before, &after, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
    return before;
}

#define DEFINE_ATOMIC(name, result)                                                                          \
    template <typename Word> Word name(Word *word, std::decay_t<Word> operand) {                             \
        return change_atomically(word, [=]([[maybe_unused]] Word old) { return result; });                   \
    }
DEFINE_ATOMIC(atomicAdd, old + operand)
DEFINE_ATOMIC(atomicOr, old | operand)
DEFINE_ATOMIC(atomicMin, min(old, operand))
DEFINE_ATOMIC(atomicMax, max(old, operand))
DEFINE_ATOMIC(atomicExch, operand)
DEFINE_ATOMIC(atomicInc, old >= operand ? 0 : old + 1)

/* ---- Threads together. All lanes that have not ended take part, whatever the mask. */

#define __syncthreads() (void)emulator::meet_block(0, 0, false)
#define __syncthreads_or(says) (emulator::meet_block(0, 0, says) > 0)
#define __syncthreads_count(says) emulator::meet_block(0, 0, says)
#define __syncwarp() emulator::meet_warp(nullptr, nullptr)

template <typename T> T __shfl_sync(unsigned, T value, int source) {
    struct Lane {
        T given, taken;
        int source;
    } own = {value, value, source};
    emulator::meet_warp(&own, [](void *const *lanes) {
        for (int i = 0; i < emulator::LANES; i++)
            if (Lane *lane = (Lane *)lanes[i]; lane && lanes[lane->source & 31])
                lane->taken = ((Lane *)lanes[lane->source & 31])->given;
    });
    return own.taken;
}

template <typename T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
    return __shfl_sync(mask, value, emulator::lane() ^ distance);
}

template <typename T> T __shfl_up_sync(unsigned mask, T value, int distance) {
    return __shfl_sync(mask, value, emulator::lane() - (emulator::lane() < distance ? 0 : distance));
}

template <typename T> T __shfl_down_sync(unsigned mask, T value, int distance) {
    return __shfl_sync(mask, value, emulator::lane() + (emulator::lane() + distance > 31 ? 0 : distance));
}

#define DEFINE_REDUCTION(name, result)                                                                       \
    template <typename T> T name(unsigned mask, T own) {                                                     \
        for (int distance = 16; distance > 0; distance /= 2) {                                               \
            T other = __shfl_xor_sync(mask, own, distance);                                                  \
            own = result;                                                                                    \
        }                                                                                                    \
        return own;                                                                                          \
    }
DEFINE_REDUCTION(__reduce_add_sync, own + other)
DEFINE_REDUCTION(__reduce_or_sync, own | other)
DEFINE_REDUCTION(__reduce_min_sync, min(own, other))
DEFINE_REDUCTION(__reduce_max_sync, max(own, other))
#define __ballot_sync(mask, says) __reduce_or_sync(mask, (says) ? 1u << emulator::lane() : 0u)
#define __any_sync(mask, says) (__ballot_sync(mask, says) != 0)
#define __all_sync(mask, says) (__ballot_sync(mask, !(says)) == 0)
