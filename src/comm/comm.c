/* A communicator's lock: who may be inside a transport, and how a rank waits outside it. */
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "comm/transport.h"

static const double finalize_timeout_s = 3;

typedef enum CommState {
    COMM_NEW,
    COMM_CONNECTING, /* errors are the rank's to report: they mean "unavailable", not a fault */
    COMM_OPEN,
    COMM_CLOSING,
    COMM_ENDED,
} CommState;

struct Comm {
    CommGroup *group;
    int rank;
    const Fault *fault;
    atomic_bool drill_async_error;
    atomic_bool drill_abort_hang;

    pthread_mutex_t lock;
    CommState state;
    Link *link;
    void (*select_device)(int index);
    int device;
};

void comm_prepare_environment(int hosts) {
    /* NCCL lets this variable overrule the communicator's configuration, and a blocking communicator cannot
     * be aborted safely. Setting it, rather than removing it, overrules nccl.conf too. */
    setenv("NCCL_COMM_BLOCKING", "0", true);
    /* Connections made on first use would allocate and wait in the middle of a step. */
    setenv("NCCL_RUNTIME_CONNECT", "0", false);
    /* Registering each graph's buffers lengthens every start, and chiefly helps sums that NCCL itself adds.
     * Mixing support stays on, since probes run between graphs and peer memory spares small ones its cost. */
    setenv("NCCL_GRAPH_REGISTER", "0", false);
    /* Left to itself, NCCL listens on an outside interface, without authentication. */
    if (hosts == 1 && !getenv("NCCL_SOCKET_IFNAME") && !getenv("NCCL_COMM_ID") && !getenv("NCCL_NET")) {
        setenv("NCCL_SOCKET_IFNAME", "lo", false);
        setenv("NCCL_IB_DISABLE", "1", false);
    }
}

bool comm_group_found(CommGroup *group, CommId *id, Error *error) {
    return group->transport->found(group, id, error);
}

bool comm_group_join(CommGroup *group, const CommId *id, Error *error) {
    return group->transport->join(group, id, error);
}

const char *comm_group_version(const CommGroup *group) {
    return group->version;
}

bool comm_group_supports(const CommGroup *group, int capability, Error *error) {
    return !group->transport->supports || group->transport->supports(group, capability, error);
}

void comm_group_free(CommGroup *group) {
    if (group)
        group->transport->free_group(group);
}

Comm *comm_new(CommGroup *group, int rank, const Fault *fault) {
    Comm *comm = allocate(1, sizeof *comm);
    comm->group = group;
    comm->rank = rank;
    comm->fault = fault;
    pthread_mutex_init(&comm->lock, NULL);
    return comm;
}

/* On a thread other than the rank's. */
static void abort_link(const Comm *comm, Link *link) {
    if (comm->select_device)
        comm->select_device(comm->device);
    comm->group->transport->abort(link);
}

void comm_free(Comm *comm) {
    if (!comm)
        return;
    if (comm->link)
        abort_link(comm, comm->link);
    pthread_mutex_destroy(&comm->lock);
    free(comm);
}

int comm_rank(const Comm *comm) {
    return comm->rank;
}

int comm_rank_count(const Comm *comm) {
    return comm->group->rank_count;
}

/* ---- The rank's side */

/* The watchdog holds the lock for a moment at a time, unless the transport hangs under it. So even this wait
 * watches the fault flag. */
static bool enter(Comm *comm, CommState expected, Error *error) {
    for (unsigned attempts = 0;; back_off(&attempts)) {
        if (fault_is_raised(comm->fault))
            return fail(error, ERROR_FAULT, "rank %d gave up waiting after a fault", comm->rank);
        if (pthread_mutex_trylock(&comm->lock) == 0)
            break;
    }
    if (comm->state == expected)
        return true;
    pthread_mutex_unlock(&comm->lock);
    return fail(error, ERROR_FAULT, "the communicator of rank %d is not open", comm->rank);
}

static void leave(Comm *comm) {
    pthread_mutex_unlock(&comm->lock);
}

/* Advances the operation that answered `status` to its end, leaving the lock between polls. */
static bool finish(Comm *comm, CommState state, LinkStatus status, double deadline, Error *error) {
    for (unsigned attempts = 0; status == LINK_PENDING;) {
        back_off(&attempts);
        if (fault_is_raised(&comm->group->refusal))
            return fail(error, ERROR_UNAVAILABLE, "another rank could not connect");
        if (isfinite(deadline) && clock_seconds() > deadline)
            return fail(error, ERROR_FAULT, "the communicator of rank %d did not answer in time", comm->rank);
        if (!enter(comm, state, error))
            return false;
        status = comm->group->transport->advance(comm->link, error);
        leave(comm);
    }
    return status == LINK_DONE;
}

/* An abort reads these only if it finds a link, which the lock hands over later. */
void comm_set_device(Comm *comm, void (*select)(int index), int index) {
    comm->select_device = select;
    comm->device = index;
}

bool comm_connect(Comm *comm, Error *error) {
    CommGroup *group = comm->group;
    if (!enter(comm, COMM_NEW, error))
        return false;
    comm->state = COMM_CONNECTING;
    LinkStatus status = group->transport->connect(group, comm->rank, &comm->link, error);
    leave(comm);

    if (!finish(comm, COMM_CONNECTING, status, INFINITY, error)) {
        if (fault_is_raised(comm->fault))
            return false;
        fault_raise(&group->refusal, FAULT_COMM_ERROR, comm->rank,
                    "rank %d cannot connect to the other ranks: %s", comm->rank, error->message);
        /* Every rank gives the first one's reason, which that one may still be writing. */
        for (unsigned attempts = 0; !fault_is_raised(&group->refusal);)
            back_off(&attempts);
        return fail(error, ERROR_UNAVAILABLE, "%s", group->refusal.message);
    }

    if (!enter(comm, COMM_CONNECTING, error))
        return false;
    comm->state = COMM_OPEN;
    leave(comm);
    return true;
}

static bool run(Comm *comm, const Collective *collective, Error *error) {
    if (!enter(comm, COMM_OPEN, error))
        return false;
    LinkStatus status = comm->group->transport->start(comm->link, collective, error);
    leave(comm);
    return finish(comm, COMM_OPEN, status, INFINITY, error);
}

bool comm_all_reduce(Comm *comm, void *values, size_t count, DataType type, void *stream, Error *error) {
    return run(comm, &(Collective){COLLECTIVE_ALL_REDUCE, values, values, count, type, stream}, error);
}

bool comm_sum_counts(Comm *comm, uint64_t *counts, size_t count, void *stream, Error *error) {
    return run(comm, &(Collective){COLLECTIVE_SUM_COUNTS, counts, counts, count, TYPE_F32, stream}, error);
}

bool comm_all_to_all(Comm *comm, const void *values, void *received, size_t count, DataType type,
                     void *stream, Error *error) {
    return run(comm, &(Collective){COLLECTIVE_ALL_TO_ALL, values, received, count, type, stream}, error);
}

bool comm_all_gather(Comm *comm, const void *values, void *gathered, size_t count, DataType type,
                     void *stream, Error *error) {
    return run(comm, &(Collective){COLLECTIVE_ALL_GATHER, values, gathered, count, type, stream}, error);
}

/* Leaves the lock for good. Whoever gets the link is the only one who can still reach it. */
static Link *leave_with_link(Comm *comm) {
    Link *link = comm->link;
    comm->link = NULL;
    comm->state = COMM_ENDED;
    leave(comm);
    return link;
}

static bool finalize(Comm *comm) {
    Error ignored;
    if (!enter(comm, COMM_OPEN, &ignored))
        return false;
    comm->state = COMM_CLOSING;
    LinkStatus status = comm->group->transport->finalize(comm->link, &ignored);
    leave(comm);
    return finish(comm, COMM_CLOSING, status, clock_seconds() + finalize_timeout_s, &ignored);
}

void comm_disconnect(Comm *comm) {
    bool is_finalized = finalize(comm);
    for (unsigned attempts = 0;; back_off(&attempts)) {
        if (fault_is_raised(comm->fault))
            return; /* the link is the watchdog's to abort */
        if (pthread_mutex_trylock(&comm->lock) == 0)
            break;
    }
    Link *link = leave_with_link(comm);
    if (link && is_finalized)
        comm->group->transport->destroy(link);
    else if (link)
        comm->group->transport->abort(link);
}

/* ---- The watchdog's side */

bool comm_poll(Comm *comm, Error *error) {
    if (atomic_load(&comm->drill_async_error))
        return fail(error, ERROR_FAULT, "%s reports an asynchronous error (a drill)", comm->group->version);
    if (pthread_mutex_trylock(&comm->lock) != 0)
        return true;
    bool is_sound = comm->state != COMM_OPEN || comm->group->transport->check(comm->link, error);
    leave(comm);
    return is_sound;
}

const char *comm_last_error(const Comm *comm) {
    return comm->group->transport->last_error(comm->group);
}

AbortOutcome comm_abort(Comm *comm, double patience_s) {
    double deadline = clock_seconds() + patience_s;
    while (pthread_mutex_trylock(&comm->lock) != 0) {
        if (clock_seconds() > deadline)
            return ABORT_GATE_BUSY;
        sleep_seconds(200e-6);
    }
    Link *link = leave_with_link(comm);
    while (atomic_load(&comm->drill_abort_hang))
        pause();
    if (!link)
        return ABORT_NOT_NEEDED;
    abort_link(comm, link);
    return ABORT_RETURNED;
}

void comm_drill_async_error(Comm *comm) {
    atomic_store(&comm->drill_async_error, true);
}

void comm_drill_abort_hang(Comm *comm) {
    atomic_store(&comm->drill_abort_hang, true);
}
