/* What the stages of start-up share. A RankCall here takes the Startup as its context. */
#pragma once

#include "engine/start/memory_plan.h"
#include "engine/start/startup.h"

/* In systemd's store. */
#define WEIGHTS_PREFIX "weights-"

typedef struct SumTrial {
    SumOutcome outcome;
    double seconds;
} SumTrial;

/* A rank writes its own, and the start-up thread reads it between calls. */
typedef struct RankStartup {
    DeviceMemory memory;
    void *weights;
    int weights_descriptor; /* of a new buffer that will be kept, until it is stored; else -1 */
    size_t tower_bytes;     /* at the end of `weights` */
    Buffer weights_name;    /* in the store, of those that were adopted */
    bool weights_adopted;
    bool weights_refused;
    char *cache;          /* that was taken over */
    int cache_descriptor; /* as it was passed, until it is mapped; else -1 */
    Buffer cache_name;
    int peer_capacity;
    int sum_graph;
    SumTrial sum_trial;
    double read_rate; /* bytes a second */
} RankStartup;

struct Startup {
    RankPool *pool;
    const Backend *backend;
    RankStartup ranks[MAX_RANKS];
    MemoryPlan plan;
    int kept_blocks;    /* of the cache that this host has taken over, or 0 */
    bool has_cache;     /* every host has taken one over; final once they have met */
    bool has_dropped;   /* memory that systemd is still to free */
    int log_descriptor; /* the last process's page log, or -1 */
    size_t log_bytes;
    int yields;     /* calls of speculation_yield() that a shortage has forced */
    int capability; /* as in an Agreement */
    KnownSum tried;
    TowerSpec tower_spec; /* without blocks if there is to be none */
    Tower *tower;         /* on rank 0's host */
    Error no_tower;       /* why; no message for a model that has none */
    double probe_seconds;
    bool has_waited;  /* for a GPU */
    double forming_s; /* spent waiting for other hosts to join */
    double formed_at;
};

/* Calls every rank, and tells systemd what for. */
bool startup_stage(Startup *startup, const char *status, RankCall *call, Error *error);
/* Pauses, and says whether to try again what failed with `error`. */
bool startup_wait_for_gpu(Startup *startup, double deadline, const Error *error);
/* With the memory that was last measured. */
HostSizes startup_sizes(const Startup *startup);
RankCall startup_lay_out_model;

/* Chooses what "auto" drafts with, before the model is laid out. */
bool memory_fit_drafter(Startup *startup, Error *error);
/* Takes over what was kept, and sets the plan. It may lay the model out again. */
bool memory_divide(Startup *startup, double deadline, Error *error);

/* Sets the backend, and the pool's devices and cards. */
bool devices_choose(Startup *startup, Error *error);
/* What "auto" takes of `found` GPUs: the like cards with the most memory in all, as many as the model splits
 * over. False if none can be used. */
bool devices_pick(const Backend *backend, int found, const Architecture *architecture, int hosts,
                  DeviceList *picked, Error *error);
bool devices_suit_group(const RankPool *pool, Error *error);
bool devices_are_present(const DeviceList *asked, int count, Error *error);

/* These do nothing on a lone host, but for founding the group. */
bool hosts_form(Startup *startup, DeviceList *all, Error *error);
/* A barrier. Afterwards the hosts have done as many tasks, and plan for the same cache. */
bool hosts_meet(Startup *startup, Error *error);
/* The same, before any device is open, so that hosts with unlike GPUs all take the same kernels. */
bool hosts_compare_cards(Startup *startup, Error *error);
/* The same, and every host then knows how to reach the others' ranks. */
bool hosts_introduce(Startup *startup, Error *error);

enum {
    TRIAL_SIZE_FACTOR = 4
};

/* Why no sum can go through peer memory, as far as is known before the devices are open; or NULL. */
const char *peers_obstacle(const Startup *startup);
/* Gives the most rows that can, or else the obstacle. */
bool peers_link(Startup *startup, int *capacity, const char **obstacle, Error *error);
/* Checks and times a sum, and gives the worst that any rank found. */
bool peers_try_sum(Startup *startup, int rows, SumPath path, SumTrial *worst, Error *error);
/* Has the ranks use peer memory up to the size at which it is right and wins. */
bool peers_choose(Startup *startup, Error *error);

void links_show_cards(const Startup *startup, FILE *out);
bool links_test(Startup *startup, FILE *out, Error *error); /* once the ranks are connected */

/* The vision tower's stages, in their order. The first may raise the default size of a step. */
bool tower_describe(Startup *startup, int *step_tokens, Error *error);
RankCall tower_lay_out;
size_t tower_to_allocate(const Startup *startup, bool has_weights);
bool tower_fit(Startup *startup, Error *error);                  /* once memory is planned without it */
bool tower_allocate(Rank *rank, Startup *startup, Error *error); /* after the weights */
void tower_offer(Startup *startup, Capacity *capacity);

RankCall weights_adopt;
RankCall weights_give_up; /* those that were adopted, if any */
RankCall weights_allocate;
RankCall weights_load;

/* First of all, so that no later failure can leave a doubtful cache to the next process. */
void cache_drop_if_doubtful(Startup *startup);
bool cache_adopt(Startup *startup, Error *error);
bool cache_give_up(Startup *startup, const char *reason, Error *error);
/* On a rank's thread: fills in the cache's part of `buffers`. A failure is the device's. */
void cache_allocate(Rank *rank, Startup *startup, ModelBuffers *buffers);
/* Once the hosts have agreed on the plan. Sets the pool's page log. */
void cache_open_log(Startup *startup);
void cache_close_log(Startup *startup);
