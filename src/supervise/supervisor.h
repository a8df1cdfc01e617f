/* The Supervisor itself, shared by its public functions, the watchdog and the fault path. The last two read
 * it without a lock, so that no other thread can hold them up. */
#pragma once

#include "supervise/deadline.h"
#include "supervise/marker.h"
#include "supervise/verdict.h"
#include "tpd/supervise.h"

typedef struct WatchedRank {
    int host;
    DeviceName device;
    char uuid[48], pci_address[24];
    atomic_bool has_card; /* set after those two */
    Progress *progress;
    Comm *_Atomic comm; /* NULL until it has one, and on another host */
} WatchedRank;

typedef struct Sleeper {
    void (*wake)(void *context);
    void *context;
} Sleeper;

typedef struct Watchdog {
    pthread_t thread;
    pthread_t deputy;
    double systemd_timeout_s; /* WatchdogSec=, or infinite */
    _Atomic uint64_t turns;
    atomic_int polled_rank; /* whose communicator the watchdog is inside, or NO_RANK */
    atomic_bool sees_progress;
    atomic_bool is_silent; /* the deputy's finding */
    atomic_bool drill_hang;
    atomic_bool should_end;
    atomic_bool has_ended;
} Watchdog;

struct Supervisor {
    const Config *config;
    const char *state_dir; /* NULL when there is none that works */
    Fault fault;
    atomic_bool was_ready;
    atomic_bool is_stopping;
    Progress loop;
    Progress engine;
    atomic_int rank_count; /* an entry is filled in before it is counted */
    WatchedRank ranks[MAX_RANKS];

    Watchdog watchdog;
    Deadline deadline;
    Marker marker;

    atomic_size_t sleeper_count; /* as with the ranks */
    Sleeper sleepers[4];
    atomic_bool clients_are_told;

    pthread_mutex_t mutex; /* for the rest, and for adding ranks and sleepers */
    json_t *incidents;
    json_t *versions;
    char status[256];
};

/* supervisor.c */
Snapshot supervisor_snapshot(const Supervisor *supervisor);
json_t *supervisor_describe_ranks(const Supervisor *supervisor, const Snapshot *snapshot);
/* Adds "uuid" and "pci_address" to the object, if the rank's card is known. */
void supervisor_describe_card(const Supervisor *supervisor, int rank, json_t *object);
json_t *supervisor_versions(Supervisor *supervisor); /* takes the mutex */

/* watchdog.c */
bool watchdog_start(Supervisor *supervisor, Error *error);
void watchdog_stop(Supervisor *supervisor);

/* fault_path.c. Once the flag is raised. The first caller runs the path; later ones wait for the exit. */
_Noreturn void fault_path_run(Supervisor *supervisor);
