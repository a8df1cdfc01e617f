/* A kept connection is an entry of the request journal whose key is the socket's inode number, and that
 * socket in the store. The key comes from the socket itself, so no mistake in a name can give a client
 * another's text. Either half may be missing after a kill; the other is then dropped. */
#include "daemon/connection_store.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>

#define JOURNAL_NAME "journal"
#define CLIENT_PREFIX "client-"

_Static_assert((int)HTTP_STATE_BYTES <= (int)JOURNAL_STATE_BYTES && (int)TRACK_COUNT <= (int)JOURNAL_TRACKS,
               "a connection fits an entry");

static const double PATIENCE_S = 0.5, RETRY_S = 0.002, WARNING_GAP_S = 10;

struct HttpRecord {
    SLIST_ENTRY(HttpRecord) link;
    ConnectionStore *connections;
    JournalEntry *entry;
    char name[32];
};

static uint64_t socket_key(int socket) {
    struct stat status = {0};
    fstat(socket, &status);
    return status.st_ino;
}

static HttpRecord *record_new(ConnectionStore *connections, JournalEntry *entry, const char *name) {
    HttpRecord *record = allocate(1, sizeof *record);
    record->connections = connections;
    record->entry = entry;
    snprintf(record->name, sizeof record->name, "%s", name);
    return record;
}

/* ---- Talking to systemd only when it is listening */

static bool systemd_is_listening(ConnectionStore *connections) {
    if (!store_is_busy(connections->store))
        connections->busy_since = 0;
    else if (connections->busy_since == 0)
        connections->busy_since = clock_seconds();
    return connections->busy_since == 0;
}

/* A client waits for a systemd that is slow. If it is stuck, the client is served without being kept. */
static bool is_busy(void *context) {
    ConnectionStore *connections = context;
    return connections->is_keeping && !systemd_is_listening(connections) &&
           clock_seconds() < connections->busy_since + PATIENCE_S;
}

static void remove_sockets(struct ev_loop *loop, ev_timer *timer, int events) {
    (void)events;
    ConnectionStore *connections = timer->data;
    for (HttpRecord *record;
         (record = SLIST_FIRST(&connections->to_remove)) && systemd_is_listening(connections);) {
        SLIST_REMOVE_HEAD(&connections->to_remove, link);
        store_remove(connections->store, record->name);
        free(record);
    }
    if (SLIST_EMPTY(&connections->to_remove))
        ev_timer_stop(loop, timer);
}

/* If the process ends first, the next one finds a socket without an entry, and removes it. */
static void remove_socket_soon(HttpRecord *record) {
    ConnectionStore *connections = record->connections;
    SLIST_INSERT_HEAD(&connections->to_remove, record, link);
    ev_timer_start(connections->loop, &connections->removal);
}

/* ---- For the HTTP server */

static void commit_state(ConnectionStore *connections, JournalEntry *entry, const HttpState *state) {
    buffer_truncate(&connections->state, 0);
    http_state_write(state, &connections->state);
    journal_commit(entry, connections->state.data, connections->state.length);
}

static HttpRecord *keep(void *context, int socket, const HttpState *state, const char **obstacle) {
    ConnectionStore *connections = context;
    if (!connections->is_keeping)
        return NULL;
    if (connections->busy_since > 0) {
        *obstacle = "systemd is not reading its messages";
        return NULL;
    }
    uint64_t key = socket_key(socket);
    JournalEntry *entry = journal_add(connections->journal, key);
    if (!entry) {
        *obstacle = "the request journal is full";
        return NULL;
    }
    commit_state(connections, entry, state);
    AUTO_FREE char *name = string_format(CLIENT_PREFIX "%ju", (uintmax_t)key);
    if (!store_put(connections->store, name, socket)) {
        *obstacle = "systemd's descriptor store is full";
        journal_remove(entry);
        return NULL;
    }
    return record_new(connections, entry, name);
}

static bool append(HttpRecord *record, HttpTrack track, const void *bytes, size_t length) {
    return journal_append(record->entry, track, bytes, length);
}

static void clear(HttpRecord *record, HttpTrack track) {
    journal_clear(record->entry, track);
}

static void commit(HttpRecord *record, const HttpState *state) {
    commit_state(record->connections, record->entry, state);
}

static void forget(HttpRecord *record) {
    journal_remove(record->entry);
    remove_socket_soon(record);
}

static void leave(HttpRecord *record) {
    free(record);
}

static void report_unkept(void *context, const char *reason) {
    ConnectionStore *connections = context;
    double now = clock_seconds();
    if (now < connections->warning_due)
        return;
    connections->warning_due = now + WARNING_GAP_S;
    log_warning("a request will not survive a restart: %s; /status counts all such requests", reason);
}

HttpKeeper connection_store_for_http(ConnectionStore *connections) {
    return (HttpKeeper){is_busy, keep, append, clear, commit, forget, leave, report_unkept, connections};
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
        log_warning("%zu entries of the request journal are damaged; their requests cannot resume", damaged);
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

void connection_store_open(ConnectionStore *connections, Store *store, struct ev_loop *loop,
                           bool wants_journal, bool keeps_requests) {
    *connections = (ConnectionStore){.store = store, .loop = loop};
    ev_timer_init(&connections->removal, remove_sockets, 0, RETRY_S);
    connections->removal.data = connections;
    if (!wants_journal || !supervisor_under_systemd()) {
        store_drop_unclaimed(store, JOURNAL_NAME);
        return;
    }
    connections->journal = recover_journal(store);
    if (!connections->journal)
        connections->journal = start_journal(store);
    connections->is_keeping = connections->journal && keeps_requests;
}

void connection_store_close(ConnectionStore *connections) {
    for (HttpRecord *record; (record = SLIST_FIRST(&connections->to_remove)); free(record))
        SLIST_REMOVE_HEAD(&connections->to_remove, link);
    journal_close(connections->journal);
    buffer_free(&connections->state);
    *connections = (ConnectionStore){0};
}

static bool read_state(const JournalEntry *entry, HttpState *state) {
    char bytes[JOURNAL_STATE_BYTES];
    journal_read_state(entry, bytes, sizeof bytes);
    return http_state_read((Record){bytes, sizeof bytes}, state);
}

static bool restore(ConnectionStore *connections, HttpServer *http, int socket, const char *name) {
    JournalEntry *entry =
        connections->journal ? journal_claim(connections->journal, socket_key(socket)) : NULL;
    HttpState state;
    if (!entry || !read_state(entry, &state)) {
        if (entry)
            journal_remove(entry);
        shutdown(socket, SHUT_RDWR);
        descriptor_close(&socket);
        remove_socket_soon(record_new(connections, NULL, name));
        return false;
    }
    Buffer tracks[TRACK_COUNT] = {0};
    for (int i = 0; i < TRACK_COUNT; i++)
        journal_read_track(entry, i, &tracks[i]);
    bool adopted = http_server_adopt(http, socket, record_new(connections, entry, name), &state, tracks);
    for (int i = 0; i < TRACK_COUNT; i++)
        buffer_free(&tracks[i]);
    return adopted;
}

void connection_store_restore(ConnectionStore *connections, HttpServer *http) {
    AUTO_BUFFER name = {0};
    size_t found = 0, adopted = 0;
    for (int socket; (socket = store_claim(connections->store, CLIENT_PREFIX, &name)) >= 0; found++)
        adopted += restore(connections, http, socket, name.data);
    if (connections->journal)
        journal_drop_unclaimed(connections->journal);
    if (found > 0)
        log_info("took over %zu of the last process's %zu connections", adopted, found);
}
