/* Keeps connections for the next process: each socket in systemd's store, and the rest in the request
 * journal. These functions are for the loop. */
#pragma once

#include <sys/queue.h>

#include "tpd/http.h"
#include "tpd/journal.h"

typedef struct ConnectionStore {
    Store *store;
    Journal *journal; /* NULL without systemd */
    bool is_keeping;  /* new connections */
    Buffer state;     /* scratch */

    /* The loop never waits for systemd, which may be slow or stuck. */
    struct ev_loop *loop;
    double busy_since;                  /* 0 while systemd keeps up */
    SLIST_HEAD(, HttpRecord) to_remove; /* from the store */
    ev_timer removal;

    double warning_due; /* clients must not be able to fill the log */
} ConnectionStore;

/* Recovers the earlier process's request journal, or starts one. Cannot fail: without one, nothing is kept.
 * The connections that are in it go on, whether or not new ones are kept. */
void connection_store_open(ConnectionStore *connections, Store *store, struct ev_loop *loop,
                           bool wants_journal, bool keeps_requests);
void connection_store_close(ConnectionStore *connections); /* after the loop is destroyed */
HttpKeeper connection_store_for_http(ConnectionStore *connections);
/* Hands the earlier process's connections to the server, and ends those that cannot go on. Drops every entry
 * of the request journal that is still unclaimed. */
void connection_store_restore(ConnectionStore *connections, HttpServer *http);
