/* A stand-in for NCCL that works on host memory and ends the process with status 99 when it is misused.
 *
 * FAKE_NCCL="CALL RANK ACTION" spoils a call of one rank, or of "all". If FAKE_NCCL_TRIGGER names a file, it
 * waits for that to exist. The actions:
 *   hang        never returns
 *   fail        returns an error
 *   fail-later  answers ncclInProgress, and a later poll reports an error
 *   pend        stays ncclInProgress for ever
 *   crash       dies of SIGSEGV
 * CALL "watchdog-poll" is ncclCommGetAsyncError from any thread but the owner's.
 * FAKE_NCCL_VERSION is the version code to claim. Each abort and destroy is logged.
 * With FAKE_NCCL_FOLDER, an id names a new file there, through which the ranks of several processes meet. */
#include <fcntl.h>
#include <nccl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    MAX_RANKS = 16,
    MAX_COUNT = 1 << 16,
    POLLS_BEFORE_DONE = 2,
    MISUSE_STATUS = 99,
};

typedef enum Operation {
    OPERATION_NONE,
    OPERATION_INIT,
    OPERATION_SUM,
    OPERATION_SUM_COUNTS,
    OPERATION_GATHER,
    OPERATION_FINALIZE,
} Operation;

typedef enum Action {
    ACTION_NONE,
    ACTION_HANG,
    ACTION_FAIL,
    ACTION_FAIL_LATER,
    ACTION_PEND,
    ACTION_CRASH,
    ACTION_COUNT,
} Action;

typedef struct Post {
    _Atomic long posted;
    float parts[2][MAX_COUNT];
} Post;

/* Never freed, so that a use after the end can be told. */
struct ncclComm {
    int rank;
    int rank_count;
    pthread_t owner;
    atomic_bool is_occupied;
    atomic_bool has_ended;
    bool is_finalized;
    ncclResult_t error;

    Operation pending;
    Action spoilt_by;
    int polls;
    float *output;
    size_t count;
    Post *posts; /* of all ranks */
};

static struct ncclComm comms[MAX_RANKS];
static Post own_posts[MAX_RANKS];
static const char *_Atomic last_error = "";

static void require(bool condition, const char *misuse) {
    if (condition)
        return;
    dprintf(STDERR_FILENO, "fake NCCL: MISUSE: %s\n", misuse);
    _exit(MISUSE_STATUS);
}

static Action scripted_action(const char *call, int rank) {
    static const char *const names[ACTION_COUNT] = {"", "hang", "fail", "fail-later", "pend", "crash"};
    char scripted_call[32], scripted_rank[8], name[16];
    const char *script = getenv("FAKE_NCCL"), *trigger = getenv("FAKE_NCCL_TRIGGER");
    if (!script || sscanf(script, "%31s %7s %15s", scripted_call, scripted_rank, name) < 3 ||
        strcmp(scripted_call, call) != 0 ||
        (strcmp(scripted_rank, "all") != 0 && strtol(scripted_rank, NULL, 10) != rank) ||
        (trigger && access(trigger, F_OK) != 0))
        return ACTION_NONE;
    Action action = ACTION_NONE;
    while (action < ACTION_COUNT && strcmp(names[action], name) != 0)
        action++;
    require(action < ACTION_COUNT, "FAKE_NCCL names no action");
    return action;
}

/* Does what is done at once, and returns the action for the caller to do the rest. */
static Action perform(const char *call, int rank) {
    Action action = scripted_action(call, rank);
    if (action != ACTION_NONE)
        dprintf(STDERR_FILENO, "fake NCCL: spoiling %s\n", call);
    if (action == ACTION_FAIL || action == ACTION_FAIL_LATER)
        last_error = "the fake link is down";
    if (action == ACTION_CRASH)
        raise(SIGSEGV);
    if (action == ACTION_HANG)
        for (;;)
            pause();
    return action;
}

static void enter(ncclComm_t comm) {
    require(!atomic_exchange(&comm->is_occupied, true), "two threads are inside one communicator");
    require(!comm->has_ended, "a communicator was used, or ended again, after its abort or destruction");
    usleep(1); /* gives a second thread its chance */
}

static ncclResult_t leave(ncclComm_t comm, ncclResult_t result) {
    comm->is_occupied = false;
    return result;
}

/* Inside the communicator; leaves it. */
static ncclResult_t begin(ncclComm_t comm, const char *call, Operation operation) {
    require(comm->pending == OPERATION_NONE, "a call came before the previous one was polled to its end");
    require(!comm->is_finalized, "a call came after ncclCommFinalize");
    require(pthread_equal(comm->owner, pthread_self()), "a call came from another thread than the rank's");
    comm->spoilt_by = perform(call, comm->rank);
    if (comm->spoilt_by == ACTION_FAIL)
        return leave(comm, comm->error = ncclSystemError);
    comm->pending = operation;
    comm->polls = 0;
    comm->posts[comm->rank].posted += comm->spoilt_by == ACTION_NONE && operation != OPERATION_FINALIZE;
    return leave(comm, ncclInProgress);
}

static ncclResult_t advance(ncclComm_t comm) {
    if (comm->error != ncclSuccess || comm->pending == OPERATION_NONE)
        return comm->error;
    if (++comm->polls < POLLS_BEFORE_DONE || comm->spoilt_by == ACTION_PEND)
        return ncclInProgress;
    if (comm->spoilt_by == ACTION_FAIL_LATER)
        return comm->error = ncclRemoteError;
    long posted = comm->posts[comm->rank].posted;
    for (int rank = 0; rank < comm->rank_count; rank++)
        if (comm->posts[rank].posted < posted)
            return ncclInProgress;

    uint64_t *counts = (void *)comm->output;
    for (int rank = 0; rank < comm->rank_count; rank++) {
        const float *part = comm->posts[rank].parts[posted % 2];
        for (size_t i = 0; i < comm->count; i++) {
            if (comm->pending == OPERATION_SUM)
                comm->output[i] = rank == 0 ? part[i] : comm->output[i] + part[i];
            else if (comm->pending == OPERATION_SUM_COUNTS)
                counts[i] = (rank == 0 ? 0 : counts[i]) + ((const uint64_t *)part)[i];
            else if (comm->pending == OPERATION_GATHER)
                comm->output[rank * comm->count + i] = part[i];
        }
    }
    comm->is_finalized = comm->pending == OPERATION_FINALIZE;
    comm->pending = OPERATION_NONE;
    return ncclSuccess;
}

static void post(ncclComm_t comm, const void *input, void *output, size_t count, ncclDataType_t type) {
    size_t bytes = count * (type == ncclUint64 ? sizeof(uint64_t) : sizeof(float));
    require((type == ncclFloat32 || type == ncclUint64) && bytes <= MAX_COUNT * sizeof(float),
            "the fake carries only a few f32 values or counts");
    Post *own = &comm->posts[comm->rank];
    memcpy(own->parts[(own->posted + 1) % 2], input, bytes);
    comm->output = output;
    comm->count = count;
}

static ncclResult_t end(ncclComm_t comm, const char *call) {
    comm->has_ended = true;
    dprintf(STDERR_FILENO, "fake NCCL: %s of rank %d\n", call, comm->rank);
    return leave(comm, perform(call, comm->rank) == ACTION_FAIL ? ncclSystemError : ncclSuccess);
}

static void open_meeting(const char *folder, ncclUniqueId *id) {
    char path[4096];
    snprintf(path, sizeof path, "%s/id-XXXXXX", folder);
    int file = mkstemp(path);
    require(file >= 0 && ftruncate(file, sizeof own_posts) == 0, "FAKE_NCCL_FOLDER cannot be written");
    close(file);
    snprintf(id->internal, sizeof id->internal, "%s", strrchr(path, '/') + 1);
    dprintf(STDERR_FILENO, "fake NCCL: gave out %s\n", id->internal);
}

static Post *find_posts(const ncclUniqueId *id, int rank, int rank_count) {
    const char *folder = getenv("FAKE_NCCL_FOLDER");
    if (!folder) {
        require(strcmp(id->internal, "fake") == 0, "the id is not the one that was given out");
        return own_posts;
    }
    char path[4096];
    snprintf(path, sizeof path, "%s/%.127s", folder, id->internal);
    int file = open(path, O_RDWR);
    Post *posts = mmap(NULL, sizeof own_posts, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(file >= 0 && posts != MAP_FAILED, "the id is not one that was given out");
    close(file);
    require(posts[rank].posted == 0, "a rank used an id for the second time");
    dprintf(STDERR_FILENO, "fake NCCL: rank %d of %d came to %s\n", rank, rank_count, id->internal);
    return posts;
}

/* ---- NCCL's functions */

ncclResult_t ncclGetVersion(int *version) {
    const char *claimed = getenv("FAKE_NCCL_VERSION");
    *version = claimed ? (int)strtol(claimed, NULL, 10) : NCCL_VERSION_CODE;
    return perform("ncclGetVersion", 0) == ACTION_FAIL ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    *uniqueId = (ncclUniqueId){"fake"};
    const char *folder = getenv("FAKE_NCCL_FOLDER");
    if (folder)
        open_meeting(folder, uniqueId);
    return perform("ncclGetUniqueId", 0) == ACTION_FAIL ? ncclSystemError : ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclRemoteError ? "remote error" : "system error";
}

const char *ncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return last_error;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    require(config->blocking == 0 && blocking && strcmp(blocking, "0") == 0, "the communicator could block");
    require(getenv("NCCL_RUNTIME_CONNECT"), "connections would be made lazily");
    if (rank == 0)
        dprintf(STDERR_FILENO, "fake NCCL: interface %s, InfiniBand off %s, graph registration %s\n",
                getenv("NCCL_SOCKET_IFNAME") ?: "any", getenv("NCCL_IB_DISABLE") ?: "0",
                getenv("NCCL_GRAPH_REGISTER") ?: "1");
    *comm = &comms[rank];
    enter(*comm);
    comms[rank].posts = find_posts(&commId, rank, nranks);
    comms[rank].rank = rank;
    comms[rank].rank_count = nranks;
    comms[rank].owner = pthread_self();
    return begin(*comm, __func__, OPERATION_INIT);
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    (void)stream;
    require(op == ncclSum, "the fake only sums");
    enter(comm);
    post(comm, sendbuff, recvbuff, count, datatype);
    return begin(comm, __func__, datatype == ncclUint64 ? OPERATION_SUM_COUNTS : OPERATION_SUM);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
    (void)stream;
    enter(comm);
    post(comm, sendbuff, recvbuff, sendcount, datatype);
    return begin(comm, __func__, OPERATION_GATHER);
}

/* Only more than two GPU ranks send to one another; tests/gpu has those. */
static ncclResult_t point_to_point(void) {
    require(false, "CPU ranks have no use for sends and receives");
    return ncclInvalidUsage;
}

/* nccl.h declares these two without a parameter list. */
ncclResult_t ncclGroupStart(void); /* NOLINT(readability-redundant-declaration) */
ncclResult_t ncclGroupEnd(void);   /* NOLINT(readability-redundant-declaration) */

ncclResult_t ncclGroupStart(void) {
    return point_to_point();
}

ncclResult_t ncclGroupEnd(void) {
    return point_to_point();
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    (void)sendbuff, (void)count, (void)datatype, (void)peer, (void)comm, (void)stream;
    return point_to_point();
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    (void)recvbuff, (void)count, (void)datatype, (void)peer, (void)comm, (void)stream;
    return point_to_point();
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    enter(comm);
    Action action =
        perform(pthread_equal(comm->owner, pthread_self()) ? __func__ : "watchdog-poll", comm->rank);
    *asyncError = action == ACTION_FAIL_LATER ? ncclRemoteError : advance(comm);
    return leave(comm, action == ACTION_FAIL ? ncclSystemError : ncclSuccess);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    enter(comm);
    comm->count = 0;
    return begin(comm, __func__, OPERATION_FINALIZE);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    enter(comm);
    require(comm->is_finalized, "a communicator was destroyed before it was finalized");
    return end(comm, __func__);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    enter(comm);
    return end(comm, __func__);
}
