/* tool_host_memory ROOT: prints the free and total bytes that the CPU backend finds under ROOT's proc and
 * sys. */
#include <stdio.h>

#include "device/cpu/internal.h"

int main(int argc, char **argv) {
    DeviceMemory memory = cpu_host_memory(argc == 2 ? argv[1] : "");
    printf("%zu %zu\n", memory.free, memory.total);
    return 0;
}
