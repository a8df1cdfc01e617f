/* The listeners, and the set of connections: those accepted here and those adopted from an earlier process.
 */
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "http/connection.h"
#include "http/socket.h"

enum {
    ACCEPTS_PER_TURN = 64,
    MAX_REFUSALS = 32, /* connections beyond the limit, which are only told so */
};

static const double SHORTAGE_PAUSE_S = 0.05, KEEPER_PAUSE_S = 0.001;

static void set_accepting(HttpServer *server, bool accepting) {
    Listener *listener;
    LIST_FOREACH (listener, &server->listeners, link) {
        if (accepting)
            ev_io_start(server->options.loop, &listener->watcher);
        else
            ev_io_stop(server->options.loop, &listener->watcher);
    }
}

/* While a client is left waiting, its listener stays readable and the loop would spin. */
static void pause_accepting(HttpServer *server, double seconds) {
    set_accepting(server, false);
    ev_timer_set(&server->accept_pause, seconds, 0);
    ev_timer_start(server->options.loop, &server->accept_pause);
}

static void on_pause_over(struct ev_loop *loop, ev_timer *timer, int events) {
    (void)loop, (void)events;
    set_accepting(timer->data, true);
}

static void welcome(HttpServer *server, int socket) {
    const HttpKeeper *keeper = &server->options.keeper;
    HttpConnection *connection = connection_new(server, socket);
    if (server->connection_count > server->options.limits.connections) {
        AUTO_FREE char *reason = string_format("the server has reached its limit of %zu connections",
                                               server->options.limits.connections);
        connection_refuse(connection, 503, reason);
        return;
    }
    connection->record = keeper->keep(keeper->context, socket, &connection->state, &connection->loss);
    connection->is_kept = connection->record != NULL;
}

static void on_client(struct ev_loop *loop, ev_io *watcher, int events) {
    (void)loop, (void)events;
    HttpServer *server = watcher->data;
    const HttpKeeper *keeper = &server->options.keeper;
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        progress_tick(server->options.progress);
        if (server->connection_count >= server->options.limits.connections + MAX_REFUSALS) {
            pause_accepting(server, SHORTAGE_PAUSE_S);
            return;
        }
        if (keeper->is_busy(keeper->context)) {
            pause_accepting(server, KEEPER_PAUSE_S);
            return;
        }
        int socket = accept4(watcher->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (socket < 0) {
            if (errno != EAGAIN && errno != ECONNABORTED)
                pause_accepting(server, SHORTAGE_PAUSE_S);
            return;
        }
        welcome(server, socket);
    }
}

void http_server_listen(HttpServer *server, int socket) {
    const int on = 1;
    fcntl(socket, F_SETFL, fcntl(socket, F_GETFL) | O_NONBLOCK);
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on); /* accepted sockets inherit it */
    Listener *listener = allocate(1, sizeof *listener);
    ev_io_init(&listener->watcher, on_client, socket, EV_READ);
    listener->watcher.data = server;
    LIST_INSERT_HEAD(&server->listeners, listener, link);
    ev_io_start(server->options.loop, &listener->watcher);
}

void http_server_stop_accepting(HttpServer *server) {
    ev_timer_stop(server->options.loop, &server->accept_pause);
    set_accepting(server, false);
}

bool http_server_adopt(HttpServer *server, int socket, HttpRecord *record, const HttpState *state,
                       const Buffer tracks[TRACK_COUNT]) {
    const HttpHandlers *handlers = &server->options.handlers;
    progress_tick(server->options.progress);
    HttpConnection *connection = connection_new(server, socket);
    connection->record = record;
    connection->is_kept = true;
    if (state->phase > STAGE_ANSWERED) {
        connection_close(connection);
        return false;
    }
    connection->state = *state;
    /* The input comes first, so that a request whose client has left is accounted for by its id. */
    if (!connection_restore_input(connection, &tracks[TRACK_REQUEST]) || http_socket_hung_up(socket) ||
        !connection_restore_output(connection, &tracks[TRACK_OUTPUT])) {
        connection->unresumed_notes = &tracks[TRACK_NOTES];
        connection_close(connection);
        return false;
    }
    for (int track = 0; track < TRACK_COUNT; track++)
        connection->track_bytes[track] = tracks[track].length;
    budget_count(connection);
    if (state->phase == STAGE_HANDLING || state->phase == STAGE_STREAMING) {
        connection_set_deadline(connection, 0);
        handlers->resume(handlers->context, connection, &tracks[TRACK_NOTES]);
    }
    return true;
}

void http_server_flush(HttpServer *server) {
    HttpConnection *connection;
    LIST_FOREACH (connection, &server->connections, link)
        connection_flush(connection);
}

static bool is_half_received(const HttpConnection *connection) {
    Stage stage = connection->state.phase;
    return stage == STAGE_BODY || (stage == STAGE_HEAD && connection->head_seen > 0);
}

void http_server_refuse_partial(HttpServer *server, bool kept_too, const char *reason) {
    HttpConnection *connection;
    LIST_FOREACH (connection, &server->connections, link)
        if (is_half_received(connection) && (kept_too || !connection->is_kept))
            connection_refuse(connection, 503, reason);
}

HttpLoad http_server_load(const HttpServer *server) {
    HttpLoad load = {.connections = server->connection_count,
                     .held_bytes = server->held_bytes,
                     .refusals = server->refusals,
                     .ever_unkept = server->ever_unkept};
    const HttpConnection *connection;
    LIST_FOREACH (connection, &server->connections, link)
        load.unkept += connection->is_reported && connection->state.phase < STAGE_LINGERING;
    return load;
}

bool http_server_is_busy(const HttpServer *server) {
    const HttpConnection *connection;
    LIST_FOREACH (connection, &server->connections, link)
        if (connection->state.phase > STAGE_HEAD && connection->state.phase < STAGE_LINGERING)
            return true;
    return false;
}

HttpServer *http_server_new(const HttpOptions *options) {
    HttpServer *server = allocate(1, sizeof *server);
    server->options = *options;
    ev_init(&server->accept_pause, on_pause_over);
    server->accept_pause.data = server;
    return server;
}

void http_server_leave_kept(HttpServer *server) {
    for (HttpConnection *each = LIST_FIRST(&server->connections), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        if (each->is_kept)
            connection_leave(each);
    }
}

void http_server_free(HttpServer *server) {
    if (!server)
        return;
    http_server_stop_accepting(server);
    for (Listener *listener = LIST_FIRST(&server->listeners), *next; listener; listener = next) {
        next = LIST_NEXT(listener, link);
        descriptor_close(&listener->watcher.fd);
        free(listener);
    }
    for (HttpConnection *each = LIST_FIRST(&server->connections), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        connection_free(each);
    }
    free(server);
}
