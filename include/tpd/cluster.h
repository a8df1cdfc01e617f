/* The control channel between the hosts that serve one model. docs/growing.md describes what operators see.
 *
 * Host 0, the leader, has a TLS connection to each follower, keyed by the shared secret. A connection lasts
 * as long as its group, and a group as long as all its processes, so nothing here ever reconnects: when a
 * host is lost the fault flag is raised, and the next processes form the next group. No tensor passes here.
 *
 * Any thread may call these functions. Only cluster_form(), cluster_meet() and cluster_stop() wait. */
#pragma once

#include "tpd/comm.h"
#include "tpd/config.h"
#include "tpd/supervise.h"

typedef struct Cluster Cluster;

/* Checks the leader's address, and the secret if one is set. Touches no network. */
bool cluster_check(const Config *config, Error *error);
bool cluster_has_secret(const Config *config, Error *error);
/* Touches no network either. The first two outlive it. `wake` is called when the state changes, and must not
 * block. */
Cluster *cluster_new(const Config *config, Supervisor *supervisor, void (*wake)(void *context), void *context,
                     Error *error);
void cluster_stop(Cluster *cluster); /* before supervisor_stop() */
void cluster_free(Cluster *cluster); /* after it */

typedef enum ClusterState {
    CLUSTER_NEW,
    CLUSTER_WAITING, /* for other hosts */
    CLUSTER_FORMED,
    CLUSTER_DRAINING,  /* on the leader: a follower is stopping, and lets the running requests finish */
    CLUSTER_DISBANDED, /* a host has left on purpose, so no further step will finish */
} ClusterState;

/* For the last two states, `reason` says who and why, unless it is NULL. */
ClusterState cluster_state(Cluster *cluster, Error *reason);
/* For /status: {"host", "hosts", "joined", "group", "members": [{"host", "name", "first_rank"}]}. */
json_t *cluster_report(Cluster *cluster);

/* ---- Start-up. A wait here counts as the engine's progress. It fails once `*cancelled` is set. */

/* Waits, for as long as it takes, until every host has joined with equal `terms`: an object whose keys name
 * what must agree. Each host brings as many devices; `devices` goes in as this host's and comes out as all.
 */
bool cluster_form(Cluster *cluster, json_t *terms, DeviceList *devices, const atomic_bool *cancelled,
                  Error *error);
/* From now on the hosts watch each other. `ranks` has a record for every rank of the group; those of other
 * hosts are kept up to date, so each watchdog sees them all. `wake` is called for orders and confirmations.
 */
bool cluster_watch(Cluster *cluster, Progress *const *ranks, void (*wake)(void *context), void *context,
                   Error *error);

enum {
    MIXED_CAPABILITIES = -1
};

/* Each host brings its own, and all leave with the same. */
typedef struct Agreement {
    CommId id;      /* the leader's */
    uint64_t tasks; /* the most */
    int blocks;     /* of the cache; of these three, the fewest */
    int context;
    int64_t drafts;
    int32_t has_cache;  /* from its last process; only if all have */
    int32_t capability; /* that all the GPUs have, or MIXED_CAPABILITIES */
} Agreement;

/* A barrier for all hosts. */
bool cluster_meet(Cluster *cluster, Agreement *agreement, const atomic_bool *cancelled, Error *error);

/* ---- Serving. The leader gives orders, and each follower confirms every task in turn. */

enum {
    CLUSTER_MAX_UNCONFIRMED = 4
};

/* After the last meeting. All hosts have done so many tasks, and a silence is now timed as a stall is. */
void cluster_serve(Cluster *cluster, uint64_t tasks);
void cluster_order(Cluster *cluster, const Buffer *order);
/* Replaces the contents with the orders since the last call: whole ones, end to end. */
void cluster_take_orders(Cluster *cluster, Buffer *orders);
/* This host's ranks finished the task before any fault. `digest` is of the tokens that they drew. */
void cluster_confirm(Cluster *cluster, uint64_t task, uint64_t digest);
/* How many tasks every follower has confirmed. */
uint64_t cluster_confirmed(Cluster *cluster);
/* The first rank of a follower that confirmed this recent task with another digest, or NO_RANK. */
int cluster_dissenter(Cluster *cluster, uint64_t task, uint64_t digest);

/* ---- Ending on purpose. A fault reaches the other hosts by itself. */

/* On a follower: asks the leader to finish its requests and then to leave. */
void cluster_ask_to_drain(Cluster *cluster);
/* Tells the other hosts, and hears no more of them. `reason` continues "host 1 left: ". */
void cluster_leave(Cluster *cluster, const char *reason);
