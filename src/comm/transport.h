/* What a Comm needs of a transport. No operation waits for another rank: one that cannot finish yet says
 * LINK_PENDING, and advance() is then called until it says otherwise. Its lock lets one thread at a time into
 * a link. */
#pragma once

#include "tpd/comm.h"

/* One rank's end of a transport. Each transport defines it for itself. */
typedef struct Link Link;

typedef enum LinkStatus {
    LINK_DONE,
    LINK_PENDING,
    LINK_FAILED, /* sets the error */
} LinkStatus;

typedef enum CollectiveKind {
    COLLECTIVE_ALL_REDUCE,
    COLLECTIVE_SUM_COUNTS, /* of uint64_t, whatever `type` says */
    COLLECTIVE_ALL_GATHER,
    COLLECTIVE_ALL_TO_ALL,
} CollectiveKind;

typedef struct Collective {
    CollectiveKind kind;
    const void *input;
    void *output;
    size_t count; /* elements from each rank */
    DataType type;
    void *stream;
} Collective;

typedef struct Transport {
    bool (*found)(CommGroup *group, CommId *id, Error *error);
    bool (*join)(CommGroup *group, const CommId *id, Error *error);
    bool (*supports)(const CommGroup *group, int capability, Error *error); /* NULL where it uses no GPU */

    /* May leave a link even when it fails; that one can only be aborted. */
    LinkStatus (*connect)(CommGroup *group, int rank, Link **link, Error *error);
    LinkStatus (*start)(Link *link, const Collective *collective, Error *error);
    LinkStatus (*finalize)(Link *link, Error *error);
    LinkStatus (*advance)(Link *link, Error *error);
    /* For the watchdog: looks for an error, and leaves a pending operation to its rank. */
    bool (*check)(Link *link, Error *error);

    /* Either one frees the link. destroy() follows a finished finalize(). */
    void (*destroy)(Link *link);
    void (*abort)(Link *link);

    const char *(*last_error)(const CommGroup *group); /* "" when there was none */
    void (*free_group)(CommGroup *group);
} Transport;

/* The first member of each transport's own group. The transport fills in the first three. */
struct CommGroup {
    const Transport *transport;
    int rank_count;
    char version[32];
    Fault refusal; /* raised by the first rank that cannot connect, so that the others stop waiting for it */
};
