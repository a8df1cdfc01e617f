/* Host memory that outlives the process: a memfd, which lasts while a mapping or a descriptor refers to it.
 */
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "device/cpu/internal.h"

static void *map_kept(Cpu *cpu, size_t bytes, int descriptor, int access) {
    void *address = mmap(NULL, bytes, access, MAP_SHARED, descriptor, 0);
    cpu->kept = address == MAP_FAILED ? (Mapping){0} : (Mapping){address, bytes};
    return cpu->kept.address;
}

void *cpu_keep_new(Device *device, size_t bytes, int *descriptor) {
    *descriptor = memfd_create("tpd-weights", MFD_CLOEXEC);
    bool sized = *descriptor >= 0 && ftruncate(*descriptor, (off_t)bytes) == 0;
    void *address = sized ? map_kept(cpu_of(device), bytes, *descriptor, PROT_READ | PROT_WRITE) : NULL;
    if (!address)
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
        munmap(kept->address, kept->bytes);
    *kept = (Mapping){0};
}
