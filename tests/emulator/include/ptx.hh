/* The instructions that kernels write as inline PTX. translate.py calls these instead, with the same
 * operands.
 *
 * cp.async and wgmma do their work when they are waited for, and TMA at once. So a missing wait, or a slot
 * that is refilled too soon, gives a wrong result. The tensor cores' rounding is not a GPU's, but it is one
 * rule for mma.sync and wgmma. */
#pragma once

#include <cuda.h>
#include <string.h>

#include <initializer_list>

#include "machine.hh"
#include "numbers.hh"

namespace ptx {

enum Element {
    f16,
    bf16,
    e4m3
};

/* What cuTensorMapEncodeTiled() leaves in a CUtensorMap. Elements are bytes. */
struct TensorMap {
    const char *data;
    uint64_t strides[5];
    uint32_t sizes[5], box[5], rank;
    bool swizzles;
};

template <typename... Operands> void nothing(const Operands &...) {
}

void barrier_init(uint32_t barrier, int arrivals);
void barrier_arrive(uint32_t barrier, int expected_bytes = 0);
void barrier_arrive_after_copies(uint32_t barrier);
void barrier_await(uint32_t barrier, int parity);

void copy_async(uint32_t shared, const void *global, int real_bytes);
void commit_copies();
void await_copies(int pending);

void bulk_copy(uint32_t shared, const void *global, int bytes, uint32_t barrier);
void tensor_copy(uint32_t shared, const CUtensorMap *map, std::initializer_list<int> corner, uint32_t barrier,
                 uint16_t blocks = 0);

void load_matrices(bool transposes, uint32_t &x, uint32_t &y, uint32_t &z, uint32_t &w, uint32_t row);
void store_matrices(bool transposes, uint32_t row, uint32_t x, uint32_t y, uint32_t z, uint32_t w);
void mma(Element type, float *c, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
         uint32_t b1);
void wgmma(Element type, int n, float *c, int adds, uint64_t b, uint32_t a0, uint32_t a1, uint32_t a2,
           uint32_t a3, int is_transposed = 0);
void wgmma(Element type, int n, float *c, int adds, uint64_t b, uint64_t a);
void commit_wgmmas();
void await_wgmmas(int pending);

inline float flushed(float number) {
    return fabsf(number) < 0x1p-126f ? 0 : number;
}

inline uint32_t logic(uint32_t a, uint32_t b, uint32_t c, unsigned table) {
    uint32_t result = 0;
    for (int i = 0; i < 8; i++)
        result |= table >> i & 1 ? (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) : 0;
    return result;
}

/* Of one word. Each digit of `choices` names a byte, or with 8 added that byte's sign. */
inline uint32_t permute_bytes(uint32_t word, uint32_t choices) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++, choices >>= 4) {
        int8_t byte = word >> 8 * (choices & 3);
        result |= (uint32_t)(uint8_t)(choices & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}

template <typename Word> void load_shared(Word &word, uint32_t address) {
    memcpy(&word, emulator::shared_at(address, sizeof word), sizeof word);
}

inline void store_shared(uint32_t address, float value) {
    *(volatile float *)emulator::shared_at(address, sizeof value) = value;
}

/* One word at a time, as a bus may carry them. */
inline void store_words(const void *global, uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
    volatile uint32_t *words = (uint32_t *)global;
    words[0] = x, words[1] = y, words[2] = z, words[3] = w;
}

inline void load_words(uint32_t &x, uint32_t &y, uint32_t &z, uint32_t &w, const void *global) {
    const volatile uint32_t *words = (const uint32_t *)global;
    emulator::pause();
    x = words[0], y = words[1], z = words[2], w = words[3];
}

} // namespace ptx
