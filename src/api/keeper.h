/* Keeps connections for the next process: each socket in systemd's store, and the rest in the journal. These
 * functions are for the loop. */
#pragma once

#include "tpd/http.h"
#include "tpd/journal.h"

typedef struct Keeper {
    Store *store;
    bool is_keeping; /* false without systemd, or when it is turned off; there is then no journal */
    Journal *journal;
} Keeper;

/* Recovers the earlier process's journal, or starts one. Cannot fail: without one, nothing is kept. */
void keeper_open(Keeper *keeper, Store *store, bool wanted);
void keeper_close(Keeper *keeper);
HttpKeeper keeper_for_http(Keeper *keeper);
/* Hands the earlier process's connections to the server, and ends those that cannot go on. Drops every entry
 * of the journal that is still unclaimed. */
void keeper_restore(Keeper *keeper, HttpServer *http);
