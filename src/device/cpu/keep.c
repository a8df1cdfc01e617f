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
static void *map_kept(Cpu *cpu, size_t bytes, int descriptor, int access) {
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
    cpu->kept = (Mapping){room + before, bytes};
    return cpu->kept.address;
}

/* Most hosts ignore MADV_HUGEPAGE for a memfd, but not MADV_COLLAPSE, which needs one small page to start
 * from. Doing it before the weights arrive saves copying them. Small pages work too, only more slowly. */
static void ask_for_huge_pages(Cpu *cpu) {
    for (size_t at = 0; at + HUGE_PAGE_BYTES <= cpu->kept.bytes; at += HUGE_PAGE_BYTES) {
        char *page = (char *)cpu->kept.address + at;
        *page = 0;
        if (madvise(page, HUGE_PAGE_BYTES, MADV_COLLAPSE) < 0 && errno != EAGAIN)
            return;
        progress_tick(cpu->options.progress);
    }
}

void *cpu_keep_new(Device *device, size_t bytes, int *descriptor) {
    *descriptor = memfd_create("tpd-weights", MFD_CLOEXEC);
    bool sized = *descriptor >= 0 && ftruncate(*descriptor, (off_t)bytes) == 0;
    void *address = sized ? map_kept(cpu_of(device), bytes, *descriptor, PROT_READ | PROT_WRITE) : NULL;
    if (address)
        ask_for_huge_pages(cpu_of(device));
    else
        descriptor_close(descriptor);
    return address;
}

void *cpu_keep_adopt(Device *device, size_t bytes, int descriptor) {
    struct stat status;
    if (fstat(descriptor, &status) < 0 || (size_t)status.st_size != bytes)
        return NULL;
    return map_kept(cpu_of(device), bytes, descriptor, PROT_READ);
}

bool cpu_keep_seal(Device *device, uint64_t *checksum) {
    enum {
        PIECE = 16 << 20
    };
    Cpu *cpu = cpu_of(device);
    *checksum = 0;
    for (size_t at = 0; at < cpu->kept.bytes; at += PIECE) {
        size_t length = MIN(cpu->kept.bytes - at, (size_t)PIECE);
        *checksum = XXH3_64bits_withSeed((char *)cpu->kept.address + at, length, *checksum);
        progress_tick(cpu->options.progress);
    }
    return mprotect(cpu->kept.address, cpu->kept.bytes, PROT_READ) == 0;
}

void cpu_keep_release(Device *device) {
    Mapping *kept = &cpu_of(device)->kept;
    if (kept->bytes > 0)
        munmap(kept->address, round_up(kept->bytes, HUGE_PAGE_BYTES));
    *kept = (Mapping){0};
}
