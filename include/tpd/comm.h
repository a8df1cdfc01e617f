/* Collectives between ranks, behind a lock.
 *
 * A Comm belongs to one rank, which holds the lock for each call into the transport and never while it
 * waits. The watchdog only tries the lock. An abort takes the lock and takes the link out, so it happens
 * exactly once, with no thread inside the transport. Every wait here ends when the fault flag is raised. */
#pragma once

#include "tpd/base.h"
#include "tpd/step.h"

/* What the ranks of one group share: the transport and its means of meeting. */
typedef struct CommGroup CommGroup;
typedef struct Comm Comm;

/* Sets the variables that NCCL must see. Call before any thread starts: setenv() races with getenv(). */
void comm_prepare_environment(int hosts);

/* For CPU ranks, and for a lone rank of any kind. Sums are taken in rank order, and only of TYPE_F32. */
CommGroup *comm_group_shared_memory(int rank_count, size_t max_message_bytes, Error *error);
/* In libtpd-cuda.so. Loads NCCL by name. Touches no GPU. */
CommGroup *comm_group_nccl(int rank_count, const char *library, Error *error);

/* How the ranks of other processes find a group. */
typedef struct CommId {
    char bytes[128];
} CommId;

/* Before any rank connects, one process founds the group, and any others join it with that fresh id. `id` is
 * NULL where there are no others; shared memory needs no call then. */
bool comm_group_found(CommGroup *group, CommId *id, Error *error);
bool comm_group_join(CommGroup *group, const CommId *id, Error *error);
/* Such as "NCCL 2.30.7". */
const char *comm_group_version(const CommGroup *group);
/* Fails if the transport is too old for a card of this compute capability, such as 120. */
bool comm_group_supports(const CommGroup *group, int capability, Error *error);
void comm_group_free(CommGroup *group); /* after every Comm */

/* ---- The rank's side. `stream` is a cudaStream_t for NCCL; a collective is then enqueued, not finished. */

/* Not yet connected, so that the watchdog can be given it before any wait begins. */
Comm *comm_new(CommGroup *group, int rank, const Fault *fault);
/* Has whichever thread aborts the communicator call select(index) first. NCCL returns to its caller's GPU,
 * and would otherwise make a context on the first. */
void comm_set_device(Comm *comm, void (*select)(int index), int index);
/* Meets the other ranks. For NCCL, the rank's GPU is current on this thread. If one rank cannot connect, the
 * ranks that wait for it fail too, with the same ERROR_UNAVAILABLE. */
bool comm_connect(Comm *comm, Error *error);
int comm_rank(const Comm *comm);
int comm_rank_count(const Comm *comm);
bool comm_all_reduce(Comm *comm, void *values, size_t count, DataType type, void *stream, Error *error);
bool comm_sum_counts(Comm *comm, uint64_t *counts, size_t count, void *stream, Error *error);
/* `gathered` is [rank count][count]. `values` may be this rank's part of it. */
bool comm_all_gather(Comm *comm, const void *values, void *gathered, size_t count, DataType type,
                     void *stream, Error *error);
/* Both are [rank count][count]: each rank gets its own part of every rank's `values`. */
bool comm_all_to_all(Comm *comm, const void *values, void *received, size_t count, DataType type,
                     void *stream, Error *error);
/* The orderly end, on the rank's thread, after its graphs are destroyed. A communicator that cannot be
 * finalized is aborted. The watchdog may go on polling until comm_free(). */
void comm_disconnect(Comm *comm);
void comm_free(Comm *comm);

/* ---- The watchdog's side */

/* False when the transport reports an asynchronous error. Never waits: a busy lock counts as no news. */
bool comm_poll(Comm *comm, Error *error);
/* The transport's latest complaint in this process, or "". Needs no lock, and works after an abort. */
const char *comm_last_error(const Comm *comm);

typedef enum AbortOutcome {
    ABORT_RETURNED,
    ABORT_NOT_NEEDED, /* never connected, or already ended */
    ABORT_GATE_BUSY,  /* the rank was still inside the transport after `patience_s` */
} AbortOutcome;

/* May never return: call it on a thread that can be lost. */
AbortOutcome comm_abort(Comm *comm, double patience_s);

/* ---- Drills, from any thread */

void comm_drill_async_error(Comm *comm); /* the next poll reports an error */
void comm_drill_abort_hang(Comm *comm);  /* the abort will never return */
