/* `tpd serve` on CPU ranks that sum through the real NCCL wrapper, from the library that $NCCL_TRANSPORT
 * names, over the NCCL that $NCCL_LIBRARY names. The linker sends the CPU backend's request for a group here.
 */
#include <dlfcn.h>
#include <stdlib.h>

#include "tpd/comm.h"

/* NOLINTBEGIN: the linker chooses the name */
__typeof__(comm_group_shared_memory) __wrap_comm_group_shared_memory;
CommGroup *__wrap_comm_group_shared_memory(int rank_count, size_t max_message_bytes, Error *error) {
    void *library = dlopen(getenv("NCCL_TRANSPORT"), RTLD_NOW);
    if (!library) {
        error_set(error, ERROR_USAGE, "%s", dlerror());
        return NULL;
    }
    __typeof__(comm_group_nccl) *group_nccl = dlsym(library, "comm_group_nccl");
    return group_nccl(rank_count, getenv("NCCL_LIBRARY"), error);
}
/* NOLINTEND */
