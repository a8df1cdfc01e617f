/* Misuses the fake NCCL in the way that its argument names, to show that the fake would notice. */
#include <nccl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static void *poll_for_ever(void *comm) {
    for (ncclResult_t state;;)
        ncclCommGetAsyncError(comm, &state);
    return NULL;
}

int main(int argc, char **argv) {
    setenv("NCCL_COMM_BLOCKING", "0", 1);
    setenv("NCCL_RUNTIME_CONNECT", "0", 1);
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm;
    ncclCommInitRankConfig(&comm, 1, id, 0, &config);

    const char *misuse = argv[argc - 1];
    if (strcmp(misuse, "two-threads") == 0) {
        pthread_t thread;
        pthread_create(&thread, NULL, poll_for_ever, comm);
        poll_for_ever(comm);
    }
    ncclCommAbort(comm);
    if (strcmp(misuse, "abort-twice") == 0)
        ncclCommAbort(comm);
    if (strcmp(misuse, "use-after-abort") == 0)
        ncclCommFinalize(comm);
    return EXIT_SUCCESS;
}
