/* The NCCL transport: nonblocking communicators from a library that is loaded by name.
 *
 * NCCL runs each call on a thread of its own and answers ncclInProgress. Nothing else may touch the
 * communicator or its stream until ncclCommGetAsyncError() says otherwise, during graph capture too; the lock
 * polls for that. That function also joins and frees the finished job without a lock, which is why even the
 * watchdog's poll needs the lock. */

/* Older headers offer ncclBfloat16 only when this is defined, which CUDA's headers do for C++ alone. */
#define __CUDA_BF16_TYPES_EXIST__ /* NOLINT: the name is CUDA's */

#include <dlfcn.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "comm/transport.h"

/* Nonblocking communicators came with 2.14, but the wrapper follows their behaviour from this version on. */
enum {
    OLDEST_VERSION = NCCL_VERSION(2, 18, 0)
};

#define NCCL_FUNCTIONS(X)                                                                                    \
    X(ncclGetVersion)                                                                                        \
    X(ncclGetUniqueId)                                                                                       \
    X(ncclGetErrorString)                                                                                    \
    X(ncclGetLastError)                                                                                      \
    X(ncclCommInitRankConfig)                                                                                \
    X(ncclCommGetAsyncError)                                                                                 \
    X(ncclAllReduce)                                                                                         \
    X(ncclAllGather)                                                                                         \
    X(ncclGroupStart)                                                                                        \
    X(ncclSend)                                                                                              \
    X(ncclRecv)                                                                                              \
    X(ncclGroupEnd)                                                                                          \
    X(ncclCommFinalize)                                                                                      \
    X(ncclCommDestroy)                                                                                       \
    X(ncclCommAbort)

typedef struct NcclGroup {
    CommGroup base;
    int version;
    ncclUniqueId id;
#define DECLARE(name) __typeof__(name) *(name);
    NCCL_FUNCTIONS(DECLARE)
#undef DECLARE
} NcclGroup;

struct Link {
    const NcclGroup *nccl;
    ncclComm_t handle;
    const char *call; /* the latest one, for messages */
};

/* One text for the whole process; NCCL ignores the argument. */
static const char *nccl_last_error(const CommGroup *group) {
    const char *text = ((const NcclGroup *)group)->ncclGetLastError(NULL);
    return text ? text : "";
}

static LinkStatus interpret(const NcclGroup *nccl, const char *call, ncclResult_t result, Error *error) {
    if (result == ncclSuccess)
        return LINK_DONE;
    if (result == ncclInProgress)
        return LINK_PENDING;
    const char *detail = nccl_last_error(&nccl->base);
    error_set(error, ERROR_FAULT, "%s: %s%s%s", call, nccl->ncclGetErrorString(result), *detail ? ": " : "",
              detail);
    return LINK_FAILED;
}

static LinkStatus called(Link *link, const char *call, ncclResult_t result, Error *error) {
    link->call = call;
    return interpret(link->nccl, call, result, error);
}

_Static_assert(sizeof(CommId) == sizeof(ncclUniqueId), "the id is NCCL's");

/* The id is a random number, and the address of a thread that this call starts to introduce the ranks. */
static bool nccl_found(CommGroup *group, CommId *id, Error *error) {
    NcclGroup *nccl = (NcclGroup *)group;
    if (interpret(nccl, "ncclGetUniqueId", nccl->ncclGetUniqueId(&nccl->id), error) != LINK_DONE) {
        error->kind = ERROR_UNAVAILABLE;
        return false;
    }
    if (id)
        memcpy(id, &nccl->id, sizeof *id);
    return true;
}

static bool nccl_join(CommGroup *group, const CommId *id, Error *error) {
    (void)error;
    memcpy(&((NcclGroup *)group)->id, id, sizeof *id);
    return true;
}

/* An older one would start, and fail on the card later. */
static bool nccl_supports(const CommGroup *group, int capability, Error *error) {
    static const struct { int capability, minor, patch; } needs[] = {{120, 26, 2}, {100, 25, 1}};
    for (size_t i = 0; i < COUNT_OF(needs); i++)
        if (capability >= needs[i].capability &&
            ((const NcclGroup *)group)->version < NCCL_VERSION(2, needs[i].minor, needs[i].patch))
            return fail(error, ERROR_UNAVAILABLE,
                        "compute capability %d.%d needs NCCL 2.%d.%d or later, not %s; install that, or set "
                        "nccl.library",
                        capability / 10, capability % 10, needs[i].minor, needs[i].patch, group->version);
    return true;
}

static LinkStatus nccl_connect(CommGroup *group, int rank, Link **link, Error *error) {
    const NcclGroup *nccl = (const NcclGroup *)group;
    /* An older library reads only as much of this as it knows. */
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t handle = NULL;
    ncclResult_t result = nccl->ncclCommInitRankConfig(&handle, group->rank_count, nccl->id, rank, &config);
    LinkStatus status = interpret(nccl, "ncclCommInitRankConfig", result, error);
    if (!handle) {
        if (status != LINK_FAILED)
            error_set(error, ERROR_FAULT, "ncclCommInitRankConfig gave no communicator");
        return LINK_FAILED;
    }
    *link = allocate(1, sizeof **link);
    **link = (Link){.nccl = nccl, .handle = handle, .call = "ncclCommInitRankConfig"};
    /* Whatever the call said, only a poll tells that the communicator is ready. */
    return status == LINK_FAILED ? LINK_FAILED : LINK_PENDING;
}

static ncclDataType_t nccl_type(DataType type) {
    switch (type) {
    case TYPE_F32:
        return ncclFloat32;
    case TYPE_F16:
        return ncclFloat16;
    case TYPE_BF16:
        return ncclBfloat16;
    case QUANTISED_TYPES:
        break;
    }
    wrong_type();
}

/* Inside a group, sends and receives are only noted. A failed one fails the group's end too. */
static ncclResult_t all_to_all(const Link *link, const Collective *collective) {
    const NcclGroup *nccl = link->nccl;
    ncclDataType_t type = nccl_type(collective->type);
    size_t bytes = collective->count * type_size(collective->type);
    ncclResult_t result = nccl->ncclGroupStart();
    if (result != ncclSuccess)
        return result;
    for (int peer = 0; peer < nccl->base.rank_count; peer++) {
        nccl->ncclSend((const char *)collective->input + peer * bytes, collective->count, type, peer,
                       link->handle, collective->stream);
        nccl->ncclRecv((char *)collective->output + peer * bytes, collective->count, type, peer, link->handle,
                       collective->stream);
    }
    return nccl->ncclGroupEnd();
}

static LinkStatus nccl_start(Link *link, const Collective *collective, Error *error) {
    ncclDataType_t type =
        collective->kind == COLLECTIVE_SUM_COUNTS ? ncclUint64 : nccl_type(collective->type);
    switch (collective->kind) {
    case COLLECTIVE_ALL_REDUCE:
    case COLLECTIVE_SUM_COUNTS:
        return called(link, "ncclAllReduce",
                      link->nccl->ncclAllReduce(collective->input, collective->output, collective->count,
                                                type, ncclSum, link->handle, collective->stream),
                      error);
    case COLLECTIVE_ALL_GATHER:
        return called(link, "ncclAllGather",
                      link->nccl->ncclAllGather(collective->input, collective->output, collective->count,
                                                type, link->handle, collective->stream),
                      error);
    case COLLECTIVE_ALL_TO_ALL:
        return called(link, "ncclGroupEnd", all_to_all(link, collective), error);
    }
    __builtin_trap();
}

static LinkStatus nccl_finalize(Link *link, Error *error) {
    return called(link, "ncclCommFinalize", link->nccl->ncclCommFinalize(link->handle), error);
}

static LinkStatus nccl_advance(Link *link, Error *error) {
    ncclResult_t state = ncclSuccess;
    ncclResult_t result = link->nccl->ncclCommGetAsyncError(link->handle, &state);
    if (result != ncclSuccess)
        return interpret(link->nccl, "ncclCommGetAsyncError", result, error);
    return interpret(link->nccl, link->call, state, error);
}

static bool nccl_check(Link *link, Error *error) {
    return nccl_advance(link, error) != LINK_FAILED;
}

/* These two block even on a nonblocking communicator, and free it whatever they answer. The last call in the
 * process cleans up for all ranks, and waits until every graph that captured a collective is destroyed. */
static void nccl_destroy(Link *link) {
    link->nccl->ncclCommDestroy(link->handle);
    free(link);
}

static void nccl_abort(Link *link) {
    link->nccl->ncclCommAbort(link->handle);
    free(link);
}

/* The library stays loaded: threads of its own may outlive the communicators. */
static void nccl_free_group(CommGroup *group) {
    free(group);
}

static const Transport nccl_transport = {
    .found = nccl_found,
    .join = nccl_join,
    .supports = nccl_supports,
    .connect = nccl_connect,
    .start = nccl_start,
    .finalize = nccl_finalize,
    .advance = nccl_advance,
    .check = nccl_check,
    .destroy = nccl_destroy,
    .abort = nccl_abort,
    .last_error = nccl_last_error,
    .free_group = nccl_free_group,
};

static bool load_functions(NcclGroup *nccl, const char *library, Error *error) {
    void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
    if (!handle)
        return fail(error, ERROR_UNAVAILABLE, "cannot load NCCL: %s; install it, or set nccl.library",
                    dlerror());
#define LOAD(name)                                                                                           \
    nccl->name = dlsym(handle, #name);                                                                       \
    if (!nccl->name)                                                                                         \
        return fail(error, ERROR_UNAVAILABLE, "%s has no %s; NCCL 2.18 or later is needed", library, #name);
    NCCL_FUNCTIONS(LOAD)
#undef LOAD
    return true;
}

static bool open_group(NcclGroup *nccl, const char *library, Error *error) {
    int version = 0;
    if (!load_functions(nccl, library, error) ||
        interpret(nccl, "ncclGetVersion", nccl->ncclGetVersion(&version), error) != LINK_DONE)
        return false;
    snprintf(nccl->base.version, sizeof nccl->base.version, "NCCL %d.%d.%d", version / 10000,
             version / 100 % 100, version % 100);
    nccl->version = version;
    if (version < OLDEST_VERSION)
        return fail(error, ERROR_UNAVAILABLE, "%s is %s; 2.18 or later is needed", library,
                    nccl->base.version);
    return true;
}

CommGroup *comm_group_nccl(int rank_count, const char *library, Error *error) {
    NcclGroup *nccl = allocate(1, sizeof *nccl);
    nccl->base.transport = &nccl_transport;
    nccl->base.rank_count = rank_count;
    if (open_group(nccl, library, error))
        return &nccl->base;
    error->kind = ERROR_UNAVAILABLE;
    free(nccl);
    return NULL;
}
