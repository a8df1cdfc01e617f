/* The ranks, as the thread that directs them sees them.
 *
 * That thread (start-up, then the engine) posts tasks, and every rank does every task, in order. A rank's
 * Progress counts them: `begun` hands one over and `finished` hands it back, which also orders the memory
 * that goes with it. Waiting for a task is therefore a barrier, and the watchdog sees exactly what is owed.
 *
 * A Team is one host's ranks. With several hosts, each starts its own, meeting the others before every
 * collective (hosts.c); then the leader's engine directs them all (relay.c).
 */
#pragma once

#include "tpd/engine.h"
#include "tpd/model.h"

/* Wakes one thread. A ring is remembered until that thread next waits. */
typedef struct Doorbell {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
    bool rung;
} Doorbell;

void doorbell_init(Doorbell *doorbell);
void doorbell_ring(Doorbell *doorbell);
void doorbell_wait(Doorbell *doorbell, double seconds);

typedef struct Rank Rank;
typedef struct Team Team;

/* Work that a rank does with no step in flight. */
typedef bool Chore(Rank *rank, Error *error);

typedef enum TaskKind {
    TASK_STEP,
    TASK_CHORE,
    TASK_EXIT,
} TaskKind;

typedef struct Task {
    TaskKind kind;
    Chore *chore;
    Step *step;
    LogitEdits *edits;
    atomic_bool edits_pending;   /* the step has edited samples, and the engine is still to write how */
    Sampled *results[MAX_RANKS]; /* each [limits.samples] */
    bool has_drill;
    Drill drill;
} Task;

/* Each step in flight may need a probe behind it before its results are published. */
enum {
    TASK_RING = 2 * STEPS_IN_FLIGHT
};

/* Captured graphs of one part of the forward pass, by increasing size. */
typedef struct GraphSet {
    int count;
    int sizes[32];
    int graphs[32];
} GraphSet;

/* The director reads a rank's fields only while it has no task. */
struct Rank {
    Team *team;
    int index;  /* on this host */
    int number; /* in the group */
    pthread_t thread;
    Doorbell doorbell;
    Progress *progress;
    Comm *comm;
    Device *device;
    Model *model;
    DeviceMemory memory;
    void *weights;
    int weights_descriptor; /* of a new block that will be kept, until it is stored; else -1 */
    bool weights_adopted;
    bool weights_refused;
    Tensor probe;
    bool reaches_peers;
    PeerTrial peer_trial;
    GraphSet singles, mixed, heads;
    int loaded_percent;
    atomic_bool failed; /* the last chore did, with `error` */
    Error error;
};

struct Team {
    EngineOptions options;
    Fault *fault;
    atomic_bool stopping;
    Doorbell doorbell; /* the director's */

    /* Settled during start-up, each before the first task that needs it. */
    const Backend *backend;
    DeviceList devices; /* this host's */
    DeviceLimits limits;
    CommGroup *group;
    int page_count;  /* for sequences; one more page follows, for the known-good step */
    int state_count; /* likewise, where the model has recurrent layers */
    int context;
    double probe_seconds;
    bool has_waited;  /* for a GPU */
    double forming_s; /* spent waiting for other hosts to join */
    double formed_at;

    int rank_count; /* threads started */
    Rank ranks[MAX_RANKS];
    Task tasks[TASK_RING];
    uint64_t posted;
    bool is_relaying; /* other hosts do every task too */
};

void team_init(Team *team, const EngineOptions *options);
/* `all` has the devices of every host. */
bool team_start_ranks(Team *team, const DeviceList *all, Error *error);
void team_stop_ranks(Team *team);
void team_destroy(Team *team); /* after supervisor_stop() */

static inline Task *team_task(Team *team, uint64_t number) {
    return &team->tasks[number % TASK_RING];
}

/* The model is split over the ranks of all hosts, numbered host by host. */
static inline int team_group_size(const Team *team) {
    return team->devices.count * team->options.config->cluster.hosts;
}

static inline int team_rank_number(const Team *team, int index) {
    return team->devices.count * team->options.config->cluster.host + index;
}

/* Hands team_task(team, team->posted) to every rank. `drill` may be NULL. */
void team_post(Team *team, TaskKind kind, const Drill *drill);
void team_wake_ranks(Team *team);
/* How many tasks every rank has finished. */
uint64_t team_finished(const Team *team);
/* Has every rank do a chore, and waits for them all, for the first failure, or for a fault. */
bool team_do(Team *team, Chore *chore, const Drill *drill, Error *error);
/* Of a finished step. Raises a fault if this host's ranks drew different tokens. */
bool team_agrees(Team *team, const Task *task);

/* ---- With several hosts, once they serve */

void relay_task(Team *team, const Task *task);
void relay_edits(Team *team, uint64_t number);
/* Of a finished step. Raises a fault if another host drew other tokens. */
bool relay_agrees(Team *team, uint64_t number);
/* A follower's director: does as the leader says until it is stopped, or a fault. */
void relay_follow(Team *team);

/* ---- On a rank's thread */

void *rank_run(void *argument); /* a Rank */
/* False, with the error, once the device has failed. */
bool rank_device_ok(const Rank *rank, Error *error);

void graphs_capture(Rank *rank);
/* These two enqueue the forward pass for a step. Only the second needs its edits. */
void graphs_begin_step(Rank *rank, const Step *step);
void graphs_end_step(Rank *rank, const Step *step, const LogitEdits *edits);

bool probe_prepare(Rank *rank, Error *error);
Chore probe_collective; /* an all-reduce whose sums are known */
Chore probe_forward;    /* a step whose logits must be finite */

Chore weights_adopt;
bool weights_allocate(Rank *rank, Error *error);
Chore weights_load;

/* ---- On the start-up thread */

/* Chooses devices, opens and connects the ranks and plans their memory. */
bool startup_prepare(Team *team, Error *error);
/* The same, and then loads the weights, captures the graphs and tries them. */
bool startup_run(Team *team, Error *error);

/* These do nothing on a lone host, but for founding the group. */
bool hosts_form(Team *team, DeviceList *all, Error *error);
/* A barrier. Afterwards the hosts have done as many tasks, and plan for the same cache. */
bool hosts_meet(Team *team, Error *error);
/* The same, and every host then knows how to reach the others' ranks. */
bool hosts_introduce(Team *team, Error *error);
/* After a start that failed, and before the exit. */
void hosts_linger(Team *team, const Error *error);

/* Tries summing through peer memory, if that was asked for, and has the ranks use it if it wins. */
bool peers_choose(Team *team, Error *error);

bool plan_devices(Team *team, Error *error);
bool plan_limits(Team *team, Error *error);

/* `*occupied` says of a failure that the memory exists but something else holds it. */
bool plan_memory(Team *team, bool *occupied, Error *error);
SchedulerLimits plan_scheduler(const Team *team);
void plan_describe(const Team *team, Buffer *report);
