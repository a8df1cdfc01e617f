/* Preloaded, this makes every pread() as slow as a disk in trouble. */
#include <sys/syscall.h>
#include <unistd.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
ssize_t pread(int file, void *bytes, size_t length, off_t offset) {
    usleep(50000);
    return syscall(SYS_pread64, file, bytes, length, offset);
}
