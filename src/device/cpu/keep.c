/* Host memory that outlives the process: a memfd, which lasts while a mapping or a descriptor refers to it.
 */
#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "device/cpu/internal.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1; glibc names it from 2.37 */
#endif

enum {
    HUGE_PAGE_BYTES = 2 << 20
};

/* Maps the block where a huge page can begin, inside a reservation whose ends are then given back. */
static void *map_kept(Mapping *kept, size_t bytes, int descriptor, int access) {
    size_t length = round_up(bytes, HUGE_PAGE_BYTES);
    char *room = mmap(NULL, length + HUGE_PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return NULL;
    size_t before = -(uintptr_t)room % HUGE_PAGE_BYTES;
    if (mmap(room + before, length, access, MAP_SHARED | MAP_FIXED, descriptor, 0) == MAP_FAILED) {
        munmap(room, length + HUGE_PAGE_BYTES);
        return NULL;
    }
    if (before > 0)
        munmap(room, before);
    munmap(room + before + length, HUGE_PAGE_BYTES - before);
    *kept = (Mapping){room + before, bytes};
    return kept->address;
}

/* Most hosts ignore MADV_HUGEPAGE for a memfd, but not MADV_COLLAPSE, which needs one small page to start
 * from. Doing it before the weights arrive saves copying them. Small pages work too, only more slowly. */
static void ask_for_huge_pages(Cpu *cpu, Mapping kept) {
    for (size_t at = 0; at + HUGE_PAGE_BYTES <= kept.bytes; at += HUGE_PAGE_BYTES) {
        char *page = (char *)kept.address + at;
        *page = 0;
        if (madvise(page, HUGE_PAGE_BYTES, MADV_COLLAPSE) < 0 && errno != EAGAIN)
            return;
        progress_tick(cpu->options.progress);
    }
}

void *cpu_keep_new(Device *device, Kept which, size_t bytes, int *descriptor) {
    Mapping *kept = &cpu_of(device)->kept[which];
    *descriptor = memfd_create(which == KEPT_WEIGHTS ? "tpd-weights" : "tpd-cache", MFD_CLOEXEC);
    bool sized = *descriptor >= 0 && ftruncate(*descriptor, (off_t)bytes) == 0;
    void *address = sized ? map_kept(kept, bytes, *descriptor, PROT_READ | PROT_WRITE) : NULL;
    if (!address)
        descriptor_close(descriptor);
    else if (which == KEPT_WEIGHTS) /* the cache is only as large as its use */
        ask_for_huge_pages(cpu_of(device), *kept);
    return address;
}

void *cpu_keep_adopt(Device *device, Kept which, size_t bytes, int descriptor) {
    struct stat status;
    if (fstat(descriptor, &status) < 0 || (size_t)status.st_size != bytes)
        return NULL;
    int access = which == KEPT_WEIGHTS ? PROT_READ : PROT_READ | PROT_WRITE;
    return map_kept(&cpu_of(device)->kept[which], bytes, descriptor, access);
}

bool cpu_keep_seal(Device *device, uint64_t *checksum) {
    enum {
        PIECE = 16 << 20
    };
    Cpu *cpu = cpu_of(device);
    Mapping weights = cpu->kept[KEPT_WEIGHTS];
    *checksum = 0;
    for (size_t at = 0; at < weights.bytes; at += PIECE) {
        size_t length = MIN(weights.bytes - at, (size_t)PIECE);
        *checksum = XXH3_64bits_withSeed((char *)weights.address + at, length, *checksum);
        progress_tick(cpu->options.progress);
    }
    return mprotect(weights.address, weights.bytes, PROT_READ) == 0;
}

void cpu_keep_release(Device *device, Kept which) {
    Mapping *kept = &cpu_of(device)->kept[which];
    if (kept->bytes > 0)
        munmap(kept->address, round_up(kept->bytes, HUGE_PAGE_BYTES));
    *kept = (Mapping){0};
}

typedef struct StampWork {
    Stamping how;
    const UnitExtent *extents;
} StampWork;

static void stamp_one(void *context, int index, int thread) {
    (void)thread;
    const StampWork *work = context;
    UnitExtent extent = work->extents[index];
    uint64_t stamp = extent.seed;
    for (int plane = 0; plane < work->how.planes; plane++)
        stamp = XXH3_64bits_withSeed(extent.data + plane * work->how.plane_bytes, extent.bytes, stamp);
    if (work->how.matches)
        work->how.matches[index] = *extent.stamp == stamp;
    else
        *extent.stamp = stamp;
}

void cpu_stamp(Device *device, Stamping how, const UnitExtent *extents, int count) {
    cpu_run(cpu_of(device), stamp_one, &(StampWork){how, extents}, count);
}
