/* The daemon's life, as its own files share it. It belongs to the loop. The routes see only `api`. */
#pragma once

#include "api/api.h"
#include "daemon/connection_store.h"
#include "tpd/daemon.h"

typedef struct Server Server;
typedef struct Reloader Reloader;

enum {
    HANDLED_SIGNALS = 4,
    EXIT_HANDED_OVER = 75, /* EX_TEMPFAIL: the unit takes it as a success, and starts the next process */
};

typedef enum ServerState {
    SERVER_LOADING,
    SERVER_READY,
    SERVER_DRAINING,
    SERVER_FAULTED, /* the watchdog is about to exit */
    SERVER_STOPPED,
} ServerState;

/* A part of the model that a worker loads while the engine starts. */
typedef struct Loader {
    Server *server;
    Task task;
    bool has_failed;
    Error error;
} Loader;

struct Server {
    const Config *config;
    ConfigSource source;
    const Checkpoint *checkpoint;
    Store *store;
    Supervisor *supervisor;
    Cluster *cluster; /* NULL for a lone host */
    Engine *engine;
    WorkerPool *workers;
    HttpServer *http;
    ConnectionStore connections;
    Quarantine *quarantine;
    Api api;
    Reloader *reloader;

    ServerState state;
    Buffer urls;
    bool has_socket_unit;
    bool owns_socket_file;
    Loader loaders[2];
    int loaders_left;
    bool has_failed; /* to start */
    Error error;
    bool is_stopping; /* a drain may also be for another host's sake */
    double drain_ends;
    EventList events;

    struct ev_loop *loop;
    ev_async engine_news;
    ev_async fault_news;
    ev_signal signals[HANDLED_SIGNALS];
    ev_timer drain;
    ev_timer hang; /* the loop-hang drill */
    struct {
        bool is_waiting;
        int fault;
        DrillPhase phase;
    } own_drill; /* one that is not the engine's */
};

/* A follower runs ranks for the leader, and takes no requests. */
static inline bool server_follows(const Server *server) {
    return server->config->cluster.host > 0;
}

/* server.c */
void server_stop(Server *server);                     /* drains first, unless it is the second time */
void server_hand_over(Server *server, int exit_code); /* returns only if the process is ending anyway */

/* signals.c */
void signals_start(Server *server);
void signals_stop(Server *server);

/* reload.c */
Reloader *reloader_new(Server *server);
void reloader_reload(Reloader *reloader);
void reloader_free(Reloader *reloader); /* after the loop is destroyed; accepts NULL */

/* drill.c, report.c: for DaemonHooks and CallsOptions, whose context is the server. */
void drill_order(void *context, HttpConnection *connection);
void drill_reach_phase(void *context, DrillPhase phase);
const char *report_state(void *context);
json_t *report_status(void *context);

/* listeners.c: adopts systemd's listeners, or binds the configured address. */
bool listeners_open(Server *server, Error *error);
/* Whether a process with that configuration could listen, once this one has gone. Any thread. */
bool listeners_check_change(const Server *server, const Config *config, Error *error);
void listeners_remove_file(const Server *server);
/* How many clients the limit on descriptors allows, after raising it. */
size_t listeners_connection_limit(void);
