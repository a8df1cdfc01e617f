/* The Cluster itself, shared by the two sides of forming and by what follows. */
#pragma once

#include "cluster/group.h"

typedef struct Waker {
    void (*wake)(void *context);
    void *context;
} Waker;

struct Cluster {
    const Config *config;
    Supervisor *supervisor;
    Secret *secret;
    Waker owner;  /* for changes of state */
    Waker engine; /* for orders and confirmations */

    pthread_t thread;
    bool has_thread;
    atomic_bool should_end;
    int nudge; /* an eventfd that ends the thread's wait */

    pthread_mutex_t mutex; /* for the rest; nobody waits while holding it */
    pthread_cond_t news;   /* for a meeting */
    Group group;
    Channel *channels[MAX_HOSTS]; /* by host; set once the group has formed, and NULL when one has ended */
    int joined;                   /* hosts, this one included */
    char label[17];               /* of the group, for people */
};

/* ---- Forming, on the start-up thread */

/* How often a waiting leader tells those who have come, and how long a caller may take to answer. */
#define FORMING_TICK_S 0.1
#define FORMING_PATIENCE_S 3.0

typedef struct Forming {
    Cluster *cluster;
    json_t *hello; /* this host's; see compatibility.h */
    const atomic_bool *cancelled;
    Buffer status; /* as it was last shown */
    bool is_logged;
    double log_due;

    /* The outcome. */
    Channel *channels[MAX_HOSTS];
    json_t *welcome; /* {"group": label, "members": [{"name", "devices"} for each host]} */
} Forming;

/* Shows systemd, /status and the log what this host is waiting for. */
void forming_show(Forming *forming, int joined, const char *status);
/* Counts as progress. False once the wait is to end. */
bool forming_goes_on(const Forming *forming);

/* Each returns false only when forming_goes_on() has. */
bool forming_lead(Forming *forming);   /* on the leader */
bool forming_follow(Forming *forming); /* on a follower */
