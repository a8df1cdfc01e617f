/* Runs a grid: multiprocessors as threads, and a block's threads as fibers. */
#undef _FORTIFY_SOURCE /* it forbids jumps between stacks */
#include "machine.hh"

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <chrono>
#include <condition_variable>
#include <thread>
#include <vector>

namespace emulator {

__thread uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr size_t STACK_BYTES = 128 << 10;
constexpr int CLUSTER_SHIFT = 24; /* above it, a shared address has one more than its block's place */
constexpr auto PATIENCE = std::chrono::seconds(120);

struct Fiber {
    jmp_buf resume;
    char *stack;
    bool is_live;
    const volatile uint32_t *word; /* it waits while this has `value` */
    uint32_t value;
};

struct Meeting {
    uint32_t round;
    int present, ayes, result;
};

struct Warp : Meeting {
    void *lanes[LANES];
    WarpWork *work;
    int live;
};

struct Multiprocessor {
    alignas(1024) char shared[MOST_SHARED_BYTES];
    const Grid *grid;
    const Call *call;
    Multiprocessor *cluster; /* its first */
    uint32_t cluster_arrivals, cluster_round, blocks_ready;
    Fiber fibers[MOST_THREADS];
    Warp warps[MOST_THREADS / LANES];
    Meeting barriers[16];
    int live;
    bool has_paused;
    jmp_buf scheduler;
};

__thread Multiprocessor *own;

void yield() {
    if (!_setjmp(own->fibers[threadIdx.x].resume))
        _longjmp(own->scheduler, 1);
}

void end_meeting(Meeting &meeting) {
    meeting = {meeting.round + 1, 0, 0, meeting.ayes};
}

void end_meeting(Warp &warp) {
    if (warp.work)
        warp.work(warp.lanes);
    end_meeting((Meeting &)warp);
}

/* A fiber serves the same thread of every block. */
void serve() {
    for (;; yield()) {
        own->call->run();
        Warp &warp = own->warps[threadIdx.x / LANES];
        own->fibers[threadIdx.x].is_live = false;
        warp.lanes[lane()] = nullptr;
        if (--warp.live == warp.present && warp.present > 0)
            end_meeting(warp);
        if (--own->live == own->barriers[0].present)
            end_meeting(own->barriers[0]);
    }
}

__attribute__((noinline)) void resume(Fiber &fiber) {
    if (_setjmp(own->scheduler))
        return;
    if (fiber.stack)
        _longjmp(fiber.resume, 1);
    fiber.stack = (char *)mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    ucontext_t context;
    getcontext(&context);
    /* Stacks that all began at one offset would fight over the same sets of the cache. */
    context.uc_stack = {fiber.stack, 0, STACK_BYTES - threadIdx.x % 61 * 192};
    makecontext(&context, serve, 0);
    setcontext(&context);
}

/* True if any of its lanes could go on. */
bool run_warp(unsigned first) {
    bool has_run = false;
    for (bool again = true; again && !own->has_paused; has_run |= again) {
        again = false;
        for (unsigned thread = first; thread < first + LANES; thread++) {
            Fiber &fiber = own->fibers[thread];
            if (!fiber.is_live || (fiber.word && *fiber.word == fiber.value))
                continue;
            fiber.word = nullptr;
            threadIdx = {thread, 0, 0};
            resume(fiber);
            again = true;
        }
    }
    return has_run;
}

/* Between its blocks, so that none of a cluster sees another's memory before or after its time. */
void meet_neighbours(uint32_t &meetings) {
    meetings += own->grid->cluster;
    __atomic_add_fetch(&own->cluster->blocks_ready, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(&own->cluster->blocks_ready, __ATOMIC_SEQ_CST) < meetings)
        std::this_thread::yield();
}

void run_block() {
    const unsigned threads = own->live = own->grid->threads.x;
    for (unsigned thread = 0; thread < threads; thread++) {
        own->fibers[thread].is_live = true;
        own->warps[thread / LANES].live++;
    }
    auto last_progress = std::chrono::steady_clock::now();
    while (own->live > 0) {
        bool has_run = false, has_paused = false;
        for (unsigned first = 0; first < threads; first += LANES) {
            own->has_paused = false;
            has_run |= run_warp(first);
            has_paused |= own->has_paused;
        }
        if (has_run)
            last_progress = std::chrono::steady_clock::now();
        else if (own->grid->cluster == 1 || std::chrono::steady_clock::now() > last_progress + PATIENCE)
            crash("a deadlock");
        if (!has_run || has_paused)
            std::this_thread::yield();
    }
}

/* A rank's thread has its own, so that two ranks can wait for one another's memory. */
class Gpu {
  public:
    Gpu() : all(multiprocessor_count()) {
        for (size_t i = 0; i < all.size(); i++)
            std::thread([this, i] { work(i); }).detach();
    }

    void run(const Grid &grid, const Call &call) {
        std::unique_lock lock(mutex);
        for (size_t i = 0; i < all.size(); i++) {
            all[i].grid = &grid;
            all[i].call = &call;
            all[i].cluster = &all[i / grid.cluster * grid.cluster];
            all[i].blocks_ready = 0;
        }
        busy = all.size();
        launches++;
        started.notify_all();
        ended.wait(lock, [&] { return busy == 0; });
    }

  private:
    std::vector<Multiprocessor> all;
    std::mutex mutex;
    std::condition_variable started, ended;
    size_t busy = 0, launches = 0;

    void run_blocks(unsigned first) {
        const uint3 blocks = gridDim = own->grid->blocks;
        blockDim = own->grid->threads;
        uint32_t meetings = 0;
        for (unsigned i = first; i < blocks.x * blocks.y * blocks.z; i += all.size()) {
            blockIdx = {i % blocks.x, i / blocks.x % blocks.y, i / blocks.x / blocks.y};
            memset(own->shared, 0xFF, own->grid->shared_bytes);
            meet_neighbours(meetings);
            run_block();
            meet_neighbours(meetings);
        }
    }

    void work(unsigned index) {
        own = &all[index];
        std::unique_lock lock(mutex);
        for (size_t done = 0;; done++) {
            started.wait(lock, [&] { return launches > done; });
            lock.unlock();
            run_blocks(index);
            lock.lock();
            if (--busy == 0)
                ended.notify_one();
        }
    }
};

} // namespace

int multiprocessor_count() {
    return atoi(getenv("TPD_EMULATED_MULTIPROCESSORS") ?: "4");
}

void run_grid(const Grid &grid, const Call &call) {
    static __thread Gpu *gpu;
    (gpu = gpu ?: new Gpu)->run(grid, call);
}

void crash(const char *why) {
    fprintf(stderr, "emulator: %s in block (%u, %u, %u), thread %u\n", why, blockIdx.x, blockIdx.y,
            blockIdx.z, threadIdx.x);
    abort();
}

char *shared_at(uint32_t address, size_t bytes) {
    uint32_t block = address >> CLUSTER_SHIFT, offset = address % (1 << CLUSTER_SHIFT);
    if (offset + bytes > own->grid->shared_bytes || block > own->grid->cluster)
        crash("an access outside shared memory");
    return (block ? own->cluster + block - 1 : own)->shared + offset;
}

uint32_t shared_address_of(const void *pointer) {
    size_t offset = (const char *)pointer - own->shared;
    if (offset > MOST_SHARED_BYTES)
        crash("the address of something outside dynamic shared memory");
    return offset;
}

uint32_t shared_address_in(uint32_t address, unsigned block_of_cluster) {
    return address | (block_of_cluster + 1) << CLUSTER_SHIFT;
}

void wait_while(const volatile uint32_t *word, uint32_t value) {
    own->fibers[threadIdx.x].word = word;
    own->fibers[threadIdx.x].value = value;
    yield();
}

void pause() {
    own->has_paused = true;
    yield();
}

int meet_block(int barrier, int threads, bool says) {
    Meeting &meeting = own->barriers[barrier];
    meeting.ayes += says;
    if (++meeting.present == (threads ?: own->live))
        end_meeting(meeting);
    else
        wait_while(&meeting.round, meeting.round);
    return meeting.result;
}

void meet_cluster() {
    Multiprocessor &first = *own->cluster;
    uint32_t round = __atomic_load_n(&first.cluster_round, __ATOMIC_SEQ_CST);
    if (__atomic_add_fetch(&first.cluster_arrivals, 1, __ATOMIC_SEQ_CST) < own->grid->cluster * blockDim.x)
        return wait_while(&first.cluster_round, round);
    first.cluster_arrivals = 0;
    __atomic_store_n(&first.cluster_round, round + 1, __ATOMIC_SEQ_CST);
}

void meet_warp(void *data, WarpWork *work) {
    Warp &warp = own->warps[threadIdx.x / LANES];
    if (warp.present > 0 && warp.work != work)
        crash("lanes of a warp at different instructions");
    warp.lanes[lane()] = data;
    warp.work = work;
    if (++warp.present == warp.live)
        end_meeting(warp);
    else
        wait_while(&warp.round, warp.round);
}

} // namespace emulator
