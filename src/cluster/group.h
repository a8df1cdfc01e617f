/* What one host knows of its group, and what each message and each silence mean for it. No clock, no thread,
 * no I/O. */
#pragma once

#include "cluster/channel.h"
#include "tpd/cluster.h"

enum {
    LEADER = 0,
    MAX_HOSTS = MAX_RANKS,
};

/* These cross the network as they are in memory; hosts that would lay them out differently cannot join. */

/* A copy of the ranks' Progress, and a sign of life. */
typedef struct Pulse {
    struct {
        uint64_t begun, finished, ticks, entered, left;
    } ranks[MAX_RANKS];
} Pulse;

typedef struct Confirmation {
    uint64_t task;
    uint64_t digest;
} Confirmation;

typedef struct Farewell {
    int32_t cause; /* with the rank, only of a fault */
    int32_t rank;
    char message[768];
} Farewell;

typedef struct Member {
    char name[80]; /* its host name */
    double silent_s;
    bool is_at_meeting;
    Agreement brought;
    uint64_t confirmed;
    uint64_t digests[CLUSTER_MAX_UNCONFIRMED];
} Member;

typedef struct Group {
    int host; /* this one */
    int hosts;
    int host_ranks; /* on each */
    double start_timeout_s;
    double stall_timeout_s;
    Fault *fault;
    Progress *ranks[MAX_RANKS];

    ClusterState state;
    Error reason; /* for that state */
    bool is_serving;
    Member members[MAX_HOSTS];
    Buffer orders;
} Group;

/* Whether this host has a channel to that one. */
static inline bool group_is_linked(const Group *group, int host) {
    return host != group->host && (host == LEADER || group->host == LEADER);
}

/* How often to send a pulse. */
double group_pulse_interval(const Group *group);
Pulse group_pulse(const Group *group);

void group_receive(Group *group, int host, const Message *message);
void group_lose(Group *group, int host, const char *reason);
/* Accounts for the time since the last look at a host, and whether anything came from it meanwhile. */
void group_pass_time(Group *group, int host, double elapsed_s, bool was_heard);

/* Once every linked host is at the meeting: ends it, and merges what they brought into `agreement`. */
bool group_agree(Group *group, Agreement *agreement);
void group_serve(Group *group, uint64_t tasks);
uint64_t group_confirmed(const Group *group);
int group_dissenter(const Group *group, uint64_t task, uint64_t digest);
