/* ldmatrix, stmatrix, mma.sync and wgmma. */
#include <deque>
#include <vector>

#include "ptx.hh"

using namespace emulator;
using ptx::Element;

namespace {

struct Matrices {
    uint32_t row;
    uint16_t own[4][2];
};

template <bool STORES, bool TRANSPOSES> void move_matrices(void *const *all) {
    Matrices *const *lanes = (Matrices *const *)all;
    for (int i = 0; i < LANES; i++) {
        if (lanes[i]->row % 16 != 0)
            crash("a misaligned row of a matrix");
        uint16_t *row = (uint16_t *)shared_at(lanes[i]->row, 16);
        for (int column = 0; column < 8; column++) {
            int at = TRANSPOSES ? column * 8 + i % 8 : i % 8 * 8 + column;
            uint16_t &held = lanes[at / 2]->own[i / 8][at % 2];
            STORES ? row[column] = held : held = row[column];
        }
    }
}

/* A row of an operand is 32 bytes deep. */
struct Row {
    uint32_t words[8];
};

int depth_of(Element type) {
    return type == ptx::e4m3 ? 32 : 16;
}

void widen(Element type, const Row &row, float *numbers, int stride) {
    for (int k = 0; k < depth_of(type); k++)
        numbers[k * stride] = type == ptx::f16    ? (float)((const __half *)&row)[k]
                              : type == ptx::bf16 ? (float)((const __nv_bfloat16 *)&row)[k]
                                                  : e4m3_value(((const uint8_t *)&row)[k]);
}

/* A warp's 16 rows of a product. */
struct Product {
    Element type;
    float a[16][32];

    Product(Element element, const Row (&rows)[16]) : type(element) {
        for (int i = 0; i < 16; i++)
            widen(type, rows[i], a[i], 1);
    }

    /* Adds to the lanes' four floats from `first` on. */
    void add(const Row (&b)[8], float *const (&c)[LANES], int first, bool adds) const {
        typedef float Eight __attribute__((vector_size(32)));
        Eight columns[32], sums[16] = {};
        for (int n = 0; n < 8; n++)
            widen(type, b[n], (float *)columns + n, 8);
        for (int k = 0; k < depth_of(type); k++)
            for (int row = 0; row < 16; row++)
                sums[row] += a[row][k] * columns[k];
        for (int i = 0; i < 4 * LANES; i++) {
            float &sum = c[i / 4][first + i % 4];
            sum = (adds ? sum : 0) + sums[i / 16 + i % 4 / 2 * 8][i / 4 % 4 * 2 + i % 2];
        }
    }
};

/* A lane's registers of an operand with so many eights of rows. */
void deposit(Row *rows, int eights, int lane, const uint32_t *words) {
    for (int i = 0; i < 2 * eights; i++)
        rows[lane / 4 + i % eights * 8].words[i / eights * 4 + lane % 4] = words[i];
}

struct Mma {
    Element type;
    float *c;
    uint32_t a[4], b[2];
};

void run_mma(void *const *lanes) {
    Row a[16], b[8];
    float *c[LANES];
    for (int i = 0; i < LANES; i++) {
        const Mma &own = *(Mma *)lanes[i];
        deposit(a, 2, i, own.a);
        deposit(b, 1, i, own.b);
        c[i] = own.c;
    }
    Product(((Mma *)lanes[0])->type, a).add(b, c, 0, true);
}

/* With the swizzle of 128 bytes, or untransposed without any. */
Row described_row(uint64_t description, int row, bool is_transposed) {
    const bool swizzles = description >> 62 == 1;
    if (!swizzles && (description >> 62 != 0 || is_transposed))
        crash("an operand whose layout the emulator lacks");
    auto field = [&](int shift) { return (uint32_t)(description >> shift & 0x3FFF) * 16; };
    auto at = [&](uint32_t offset) {
        return shared_at((field(0) + offset) ^ ((field(0) + offset) >> 3 & 0x70), 2);
    };
    Row bytes;
    for (int half = 0; !swizzles && half < 2; half++)
        memcpy(bytes.words + 4 * half,
               shared_at(field(0) + row / 8 * field(32) + half * field(16) + row % 8 * 16, 16), 16);
    for (int half = 0; swizzles && !is_transposed && half < 2; half++)
        memcpy(bytes.words + 4 * half, at(row / 8 * field(32) + row % 8 * 128 + 16 * half), 16);
    for (int k = 0; is_transposed && k < 16; k++)
        memcpy((uint16_t *)&bytes + k,
               at(k / 8 * field(32) + k % 8 * 128 + row / 64 * field(16) + row % 64 * 2), 2);
    return bytes;
}

struct Wgmma {
    int n; /* 0 ends a group */
    Element type;
    bool adds, is_transposed;
    uint64_t b, described_a; /* 0 for registers */
    Row a[16];
    float *c[LANES];
};

/* A warp's, which its lanes fill in each at its own pace. */
struct Queue {
    std::deque<Wgmma> waiting;
    size_t issued[LANES];

    Wgmma &next() {
        if (issued[lane()] == waiting.size())
            waiting.emplace_back();
        return waiting[issued[lane()]++];
    }
};

Queue &own_queue() {
    static thread_local std::vector<Queue> queues(MOST_THREADS / LANES);
    return queues[threadIdx.x / LANES];
}

Wgmma &issue(Element type, int n, float *c, int adds, uint64_t b) {
    Wgmma &next = own_queue().next();
    next.n = n;
    next.type = type;
    next.adds = adds;
    next.b = b;
    next.c[lane()] = c;
    return next;
}

void run(Wgmma &wgmma) {
    for (int i = 0; wgmma.described_a && i < 16; i++)
        wgmma.a[i] = described_row(wgmma.described_a, threadIdx.x / LANES % 4 * 16 + i, false);
    const Product product(wgmma.type, wgmma.a);
    for (int first = 0; first < wgmma.n; first += 8) {
        Row b[8];
        for (int i = 0; i < 8; i++)
            b[i] = described_row(wgmma.b, first + i, wgmma.is_transposed);
        product.add(b, wgmma.c, first / 2, wgmma.adds);
    }
}

void finish_wgmmas(void *const *lanes) {
    Queue &queue = own_queue();
    size_t count = queue.waiting.size();
    for (int pending = *(int *)lanes[0]; count > 0 && (queue.waiting[count - 1].n > 0 || pending-- > 0);)
        count--;
    for (size_t &issued : queue.issued)
        issued -= count;
    for (; count > 0; count--, queue.waiting.pop_front())
        if (queue.waiting.front().n > 0)
            run(queue.waiting.front());
}

} // namespace

void ptx::load_matrices(bool transposes, uint32_t &x, uint32_t &y, uint32_t &z, uint32_t &w, uint32_t row) {
    uint32_t own[5] = {row};
    meet_warp(own, transposes ? move_matrices<false, true> : move_matrices<false, false>);
    x = own[1], y = own[2], z = own[3], w = own[4];
}

void ptx::store_matrices(bool transposes, uint32_t row, uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
    uint32_t own[5] = {row, x, y, z, w};
    meet_warp(own, transposes ? move_matrices<true, true> : move_matrices<true, false>);
}

void ptx::mma(Element type, float *c, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
              uint32_t b1) {
    Mma own = {type, c, {a0, a1, a2, a3}, {b0, b1}};
    meet_warp(&own, run_mma);
}

void ptx::wgmma(Element type, int n, float *c, int adds, uint64_t b, uint32_t a0, uint32_t a1, uint32_t a2,
                uint32_t a3, int is_transposed) {
    const uint32_t a[4] = {a0, a1, a2, a3};
    Wgmma &own = issue(type, n, c, adds, b);
    own.is_transposed = is_transposed;
    deposit(own.a, 2, lane(), a);
}

void ptx::wgmma(Element type, int n, float *c, int adds, uint64_t b, uint64_t a) {
    issue(type, n, c, adds, b).described_a = a;
}

void ptx::commit_wgmmas() {
    own_queue().next();
}

void ptx::await_wgmmas(int pending) {
    meet_warp(&pending, finish_wgmmas);
}
