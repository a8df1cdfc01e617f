/* A kept connection is an entry of the journal whose key is the socket's inode number, and that socket in the
 * store. The key comes from the socket itself, so no mistake in a name can give a client another's text.
 * Either half may be missing after a kill; the other is then dropped. */
#include "api/keeper.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>

#define JOURNAL_NAME "journal"
#define CLIENT_PREFIX "client-"

_Static_assert(sizeof(HttpState) <= JOURNAL_STATE_BYTES && (int)TRACK_COUNT <= (int)JOURNAL_TRACKS,
               "a connection fits an entry");

static const double PATIENCE_S = 0.5, RETRY_S = 0.002;

struct HttpRecord {
    SLIST_ENTRY(HttpRecord) link;
    Keeper *keeper;
    JournalEntry *entry;
    char name[32];
};

static uint64_t socket_key(int socket) {
    struct stat status = {0};
    fstat(socket, &status);
    return status.st_ino;
}

static HttpRecord *record_new(Keeper *keeper, JournalEntry *entry, const char *name) {
    HttpRecord *record = allocate(1, sizeof *record);
    record->keeper = keeper;
    record->entry = entry;
    snprintf(record->name, sizeof record->name, "%s", name);
    return record;
}

/* ---- Talking to systemd only when it is listening */

static bool systemd_is_listening(Keeper *keeper) {
    if (!store_is_busy(keeper->store))
        keeper->busy_since = 0;
    else if (keeper->busy_since == 0)
        keeper->busy_since = clock_seconds();
    return keeper->busy_since == 0;
}

/* A client waits for a systemd that is slow. If it is stuck, the client is served without being kept. */
static bool is_busy(void *context) {
    Keeper *keeper = context;
    return keeper->is_keeping && !systemd_is_listening(keeper) &&
           clock_seconds() < keeper->busy_since + PATIENCE_S;
}

static void remove_sockets(struct ev_loop *loop, ev_timer *timer, int events) {
    (void)events;
    Keeper *keeper = timer->data;
    for (HttpRecord *record; (record = SLIST_FIRST(&keeper->to_remove)) && systemd_is_listening(keeper);) {
        SLIST_REMOVE_HEAD(&keeper->to_remove, link);
        store_remove(keeper->store, record->name);
        free(record);
    }
    if (SLIST_EMPTY(&keeper->to_remove))
        ev_timer_stop(loop, timer);
}

/* If the process ends first, the next one finds a socket without an entry, and removes it. */
static void remove_socket_soon(HttpRecord *record) {
    Keeper *keeper = record->keeper;
    SLIST_INSERT_HEAD(&keeper->to_remove, record, link);
    ev_timer_start(keeper->loop, &keeper->removal);
}

/* ---- For the HTTP server */

static HttpRecord *keep(void *context, int socket, const HttpState *state) {
    Keeper *keeper = context;
    if (!keeper->is_keeping || keeper->busy_since > 0)
        return NULL;
    uint64_t key = socket_key(socket);
    JournalEntry *entry = journal_add(keeper->journal, key);
    if (!entry)
        return NULL;
    journal_commit(entry, state, sizeof *state);
    AUTO_FREE char *name = string_format(CLIENT_PREFIX "%ju", (uintmax_t)key);
    if (!store_put(keeper->store, name, socket)) {
        journal_remove(entry);
        return NULL;
    }
    return record_new(keeper, entry, name);
}

static bool append(HttpRecord *record, HttpTrack track, const void *bytes, size_t length) {
    return journal_append(record->entry, track, bytes, length);
}

static void clear(HttpRecord *record, HttpTrack track) {
    journal_clear(record->entry, track);
}

static void commit(HttpRecord *record, const HttpState *state) {
    journal_commit(record->entry, state, sizeof *state);
}

static void forget(HttpRecord *record) {
    journal_remove(record->entry);
    remove_socket_soon(record);
}

static void leave(HttpRecord *record) {
    free(record);
}

HttpKeeper keeper_for_http(Keeper *keeper) {
    return (HttpKeeper){is_busy, keep, append, clear, commit, forget, leave, keeper};
}

/* ---- At the start */

static Journal *recover_journal(Store *store) {
    int descriptor = store_claim(store, JOURNAL_NAME, NULL);
    if (descriptor < 0)
        return NULL;
    size_t damaged = 0;
    Error error;
    Journal *journal = journal_recover(descriptor, &damaged, &error);
    if (!journal) {
        log_warning("%s; its requests cannot resume", error.message);
        store_remove(store, JOURNAL_NAME);
    } else if (damaged > 0) {
        log_warning("%zu entries of the journal are damaged; their requests cannot resume", damaged);
    }
    return journal;
}

static Journal *start_journal(Store *store) {
    Error error = {.message = "systemd's descriptor store has no room"};
    Journal *journal = journal_create(&error);
    if (journal && store_put(store, JOURNAL_NAME, journal_descriptor(journal)))
        return journal;
    log_warning("requests will not survive a restart: %s", error.message);
    journal_close(journal);
    return NULL;
}

void keeper_open(Keeper *keeper, Store *store, struct ev_loop *loop, bool wanted) {
    *keeper = (Keeper){.store = store, .loop = loop};
    ev_timer_init(&keeper->removal, remove_sockets, 0, RETRY_S);
    keeper->removal.data = keeper;
    if (!wanted || !supervisor_under_systemd()) {
        store_drop_unclaimed(store, JOURNAL_NAME);
        return;
    }
    keeper->journal = recover_journal(store);
    if (!keeper->journal)
        keeper->journal = start_journal(store);
    keeper->is_keeping = keeper->journal != NULL;
}

void keeper_close(Keeper *keeper) {
    for (HttpRecord *record; (record = SLIST_FIRST(&keeper->to_remove)); free(record))
        SLIST_REMOVE_HEAD(&keeper->to_remove, link);
    journal_close(keeper->journal);
    *keeper = (Keeper){0};
}

static bool restore(Keeper *keeper, HttpServer *http, int socket, const char *name) {
    JournalEntry *entry = keeper->is_keeping ? journal_claim(keeper->journal, socket_key(socket)) : NULL;
    if (!entry) {
        shutdown(socket, SHUT_RDWR);
        descriptor_close(&socket);
        remove_socket_soon(record_new(keeper, NULL, name));
        return false;
    }
    HttpState state;
    Buffer tracks[TRACK_COUNT] = {0};
    journal_read_state(entry, &state, sizeof state);
    for (int i = 0; i < TRACK_COUNT; i++)
        journal_read_track(entry, i, &tracks[i]);
    bool adopted = http_server_adopt(http, socket, record_new(keeper, entry, name), &state, tracks);
    for (int i = 0; i < TRACK_COUNT; i++)
        buffer_free(&tracks[i]);
    return adopted;
}

void keeper_restore(Keeper *keeper, HttpServer *http) {
    AUTO_BUFFER name = {0};
    size_t found = 0, adopted = 0;
    for (int socket; (socket = store_claim(keeper->store, CLIENT_PREFIX, &name)) >= 0; found++)
        adopted += restore(keeper, http, socket, name.data);
    if (keeper->is_keeping)
        journal_drop_unclaimed(keeper->journal);
    if (found > 0)
        log_info("took over %zu of the last process's %zu connections", adopted, found);
}
