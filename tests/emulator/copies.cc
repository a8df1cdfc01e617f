/* mbarrier, cp.async and TMA. */
#include <vector>

#include "ptx.hh"

using namespace emulator;

namespace {

struct alignas(8) Barrier {
    uint32_t phase : 1, arrivals : 15, missing : 16;
    int32_t missing_bytes;
};

Barrier *barrier_at(uint32_t address) {
    return (Barrier *)shared_at(address, sizeof(Barrier));
}

void count(uint32_t address, int arrivals, int bytes) {
    Barrier *barrier = barrier_at(address), before = *barrier, after;
    do {
        after = before;
        if (after.missing < arrivals)
            crash("an arrival too many at a barrier");
        after.missing -= arrivals;
        after.missing_bytes += bytes;
        if (after.missing == 0 && after.missing_bytes == 0)
            after = {!after.phase, after.arrivals, after.arrivals, 0};
    } while (!__atomic_compare_exchange(barrier, &before, &after, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
}

struct Copy {
    char *target; /* NULL ends a group */
    const void *source;
    int real_bytes;
};

thread_local std::vector<std::vector<Copy>> copies(MOST_THREADS);

void finish_copies(size_t count) {
    std::vector<Copy> &own = copies[threadIdx.x];
    for (size_t i = 0; i < count; i++)
        if (own[i].target)
            memcpy(memset(own[i].target, 0, 16), own[i].source, own[i].real_bytes);
    own.erase(own.begin(), own.begin() + count);
}

void require_aligned(size_t number, size_t multiple) {
    if (number % multiple != 0)
        crash("a misaligned copy");
}

void copy_box(uint32_t shared, const ptx::TensorMap &map, const int *corner, uint32_t barrier) {
    uint32_t bytes = 1;
    for (uint32_t i = 0; i < map.rank; i++)
        bytes *= map.box[i];
    for (uint32_t done = 0; done < bytes; done += 16) {
        const char *source = map.data;
        uint32_t real = 16, at = shared + done;
        for (uint32_t i = 0, rest = done; i < map.rank; rest /= map.box[i++]) {
            uint32_t index = corner[i] + rest % map.box[i];
            source += index * map.strides[i];
            real = index >= map.sizes[i] ? 0 : i == 0 ? std::min(real, map.sizes[0] - index) : real;
        }
        memcpy(memset(shared_at(map.swizzles ? at ^ (at >> 3 & 0x70) : at, 16), 0, 16), source, real);
    }
    count(barrier, 0, -bytes);
}

} // namespace

void ptx::barrier_init(uint32_t barrier, int arrivals) {
    *barrier_at(barrier) = {0, (uint32_t)arrivals, (uint32_t)arrivals, 0};
}

void ptx::barrier_arrive(uint32_t barrier, int expected_bytes) {
    count(barrier, 1, expected_bytes);
}

void ptx::barrier_arrive_after_copies(uint32_t barrier) {
    finish_copies(copies[threadIdx.x].size());
    count(barrier, 1, 0);
}

void ptx::barrier_await(uint32_t barrier, int parity) {
    const volatile uint32_t *word = (uint32_t *)barrier_at(barrier);
    for (uint32_t seen; ((seen = *word) & 1) == (uint32_t)parity;)
        wait_while(word, seen);
}

void ptx::copy_async(uint32_t shared, const void *global, int real_bytes) {
    require_aligned(shared | (size_t)global, 16);
    copies[threadIdx.x].push_back({shared_at(shared, 16), global, real_bytes});
}

void ptx::commit_copies() {
    copies[threadIdx.x].push_back({});
}

void ptx::await_copies(int pending) {
    size_t count = copies[threadIdx.x].size();
    while (count > 0 && (copies[threadIdx.x][count - 1].target || pending-- > 0))
        count--;
    finish_copies(count);
}

void ptx::bulk_copy(uint32_t shared, const void *global, int bytes, uint32_t barrier) {
    require_aligned(shared | (size_t)global | bytes, 16);
    memcpy(shared_at(shared, bytes), global, bytes);
    count(barrier, 0, -bytes);
}

void ptx::tensor_copy(uint32_t shared, const CUtensorMap *map, std::initializer_list<int> corner,
                      uint32_t barrier, uint16_t blocks) {
    const TensorMap &own = *(const TensorMap *)map;
    require_aligned(shared, 128);
    require_aligned(*corner.begin(), 16);
    if (corner.size() != own.rank)
        crash("a tensor map of another rank");
    if (blocks == 0)
        copy_box(shared, own, corner.begin(), barrier);
    for (unsigned block = 0; blocks >> block; block++)
        if (blocks >> block & 1)
            copy_box(shared_address_in(shared, block), own, corner.begin(),
                     shared_address_in(barrier, block));
}
