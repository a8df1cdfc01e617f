/* A connection's life: its watchers, its deadlines, its record with the keeper, and its end. */
#include "http/connection.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>

#include "http/socket.h"

static const double LINGER_S = 5;

/* ---- The record */

bool http_is_kept(const HttpConnection *connection) {
    return connection->is_kept;
}

void http_forget(HttpConnection *connection) {
    if (connection->is_kept)
        connection->server->options.keeper.forget(connection->record);
    connection->is_kept = false;
}

void connection_report_unkept(HttpConnection *connection) {
    HttpServer *server = connection->server;
    const HttpKeeper *keeper = &server->options.keeper;
    if (!connection->loss || connection->is_reported || !head_has_body(&connection->head))
        return;
    connection->is_reported = true;
    server->ever_unkept++;
    keeper->report_unkept(keeper->context, connection->loss);
}

void connection_lose_record(HttpConnection *connection, const char *reason) {
    if (connection->is_kept)
        connection->loss = reason;
    http_forget(connection);
    connection_report_unkept(connection);
}

void connection_keep(HttpConnection *connection, HttpTrack track, const void *bytes, size_t length) {
    const HttpKeeper *keeper = &connection->server->options.keeper;
    if (connection->is_kept && !keeper->append(connection->record, track, bytes, length))
        connection_lose_record(connection, "the request journal is full");
    connection->track_bytes[track] += length;
    budget_count(connection);
}

void connection_clear(HttpConnection *connection, HttpTrack track) {
    if (connection->is_kept)
        connection->server->options.keeper.clear(connection->record, track);
    connection->track_bytes[track] = 0;
    budget_count(connection);
}

void http_commit(HttpConnection *connection) {
    if (connection->is_kept)
        connection->server->options.keeper.commit(connection->record, &connection->state);
}

void http_note(HttpConnection *connection, const void *bytes, size_t length) {
    connection_keep(connection, TRACK_NOTES, bytes, length);
    connection_flush_soon(connection);
}

uint64_t *http_marks(HttpConnection *connection) {
    return connection->state.marks;
}

/* ---- From one request to the next */

const HttpHead *http_head(const HttpConnection *connection) {
    return &connection->head;
}

void connection_identify(HttpConnection *connection) {
    HttpHead *head = &connection->head;
    if (head->arrived == 0)
        head->arrived = clock_seconds();
    if (*head->id)
        return;
    uint64_t bits;
    while (getrandom(&bits, sizeof bits, 0) < 0)
        continue;
    snprintf(head->id, sizeof head->id, "req_%016jx", (uintmax_t)bits);
}

void http_set_key_name(HttpConnection *connection, const char *name) {
    snprintf(connection->head.key_name, sizeof connection->head.key_name, "%s", name);
}

void http_set_error_code(HttpConnection *connection, const char *code) {
    connection->error_code = code;
}

void connection_account(HttpConnection *connection, int status, bool is_cut_off) {
    const HttpHandlers *handlers = &connection->server->options.handlers;
    const HttpEnding ending = {status, connection->error_code, is_cut_off, connection->observer.context,
                               connection->unresumed_notes};
    connection_identify(connection);
    if (handlers->account)
        handlers->account(handlers->context, connection, &ending);
}

Buffer http_take_body(HttpConnection *connection) {
    Buffer body = connection->body;
    connection->body = (Buffer){0};
    return body;
}

void http_observe(HttpConnection *connection, HttpObserver observer) {
    connection->observer = observer;
}

void connection_set_deadline(HttpConnection *connection, double seconds) {
    connection->deadline.repeat = seconds;
    ev_timer_again(connection->server->options.loop, &connection->deadline);
}

static void read_again(HttpConnection *connection, Stage stage, double timeout_s) {
    connection->state.phase = stage;
    budget_end_request(connection);
    connection_set_deadline(connection, timeout_s);
    ev_timer_stop(connection->server->options.loop, &connection->second_look);
    ev_io_start(connection->server->options.loop, &connection->reader);
}

void connection_await_request(HttpConnection *connection) {
    memset(&connection->head, 0, sizeof connection->head);
    connection->head_seen = 0;
    connection->is_reported = false;
    buffer_free(&connection->output);
    read_again(connection, STAGE_HEAD, connection->server->options.limits.idle_timeout_s);
}

void connection_end_request(HttpConnection *connection) {
    connection->body_bytes = connection->handler_bytes = 0;
    buffer_free(&connection->body);
    http_body_parser_free(connection->body_parser);
    connection->body_parser = NULL;
    connection->observer = (HttpObserver){0};
    connection->error_code = NULL;
    memset(connection->state.marks, 0, sizeof connection->state.marks);
    connection_clear(connection, TRACK_REQUEST);
    connection_clear(connection, TRACK_NOTES);
}

void connection_refuse(HttpConnection *connection, int status, const char *reason) {
    const HttpHandlers *handlers = &connection->server->options.handlers;
    connection->state.closing = true;
    connection_identify(connection);
    handlers->refuse(handlers->context, connection, status, reason);
}

/* ---- The end */

void connection_linger(HttpConnection *connection) {
    shutdown(connection->socket, SHUT_WR);
    http_forget(connection);
    buffer_free(&connection->output);
    read_again(connection, STAGE_LINGERING, LINGER_S);
}

static void stop_serving(HttpConnection *connection) {
    struct ev_loop *loop = connection->server->options.loop;
    connection->state.phase = STAGE_CLOSED;
    ev_io_stop(loop, &connection->reader);
    ev_io_stop(loop, &connection->writer);
    ev_timer_stop(loop, &connection->second_look);
    connection_set_deadline(connection, 1e-6);

    HttpObserver observer = connection->observer;
    connection_end_request(connection);
    budget_end_request(connection);
    if (observer.gone)
        observer.gone(observer.context);
}

/* The keeper's duplicate holds the socket open, so it takes a shutdown to end it. The descriptor is closed a
 * turn later: by then libev has seen the hang-up and taken it out of epoll, which it cannot do afterwards
 * without rebuilding the whole set. */
void connection_close(HttpConnection *connection) {
    Stage stage = connection->state.phase;
    if (stage == STAGE_CLOSED)
        return;
    if (stage > STAGE_HEAD && stage < STAGE_ANSWERED)
        connection_account(connection, stage == STAGE_STREAMING ? 200 : 0, true);
    shutdown(connection->socket, SHUT_RDWR);
    http_forget(connection);
    stop_serving(connection);
}

void connection_leave(HttpConnection *connection) {
    connection->server->options.keeper.leave(connection->record);
    connection->is_kept = false;
    stop_serving(connection);
    connection_free(connection);
}

void connection_free(HttpConnection *connection) {
    connection_close(connection);
    ev_timer_stop(connection->server->options.loop, &connection->deadline);
    descriptor_close(&connection->socket);
    buffer_free(&connection->output);
    buffer_free(&connection->large_body);
    LIST_REMOVE(connection, link);
    connection->server->connection_count--;
    free(connection);
}

/* ---- Watchers */

static void on_readable(struct ev_loop *loop, ev_io *watcher, int events) {
    (void)loop, (void)events;
    connection_receive(watcher->data);
}

static void on_second_look(struct ev_loop *loop, ev_timer *timer, int events) {
    (void)loop, (void)events;
    connection_receive(timer->data);
}

static void on_writable(struct ev_loop *loop, ev_io *watcher, int events) {
    (void)loop;
    HttpConnection *connection = watcher->data;
    bool still_full = ev_is_active(watcher) && !(events & EV_WRITE);
    if (still_full)
        http_commit(connection);
    else
        connection_flush(connection);
}

static void on_deadline(struct ev_loop *loop, ev_timer *timer, int events) {
    (void)loop, (void)events;
    HttpConnection *connection = timer->data;
    Stage stage = connection->state.phase;
    if (stage == STAGE_CLOSED)
        connection_free(connection);
    else if (stage == STAGE_BODY || (stage == STAGE_HEAD && connection->head_seen > 0))
        connection_refuse(connection, 408, "the request arrived too slowly");
    else
        connection_close(connection);
}

HttpConnection *connection_new(HttpServer *server, int socket) {
    HttpConnection *connection = allocate(1, sizeof *connection);
    connection->server = server;
    connection->socket = socket;
    connection->is_tcp = http_socket_is_tcp(socket);
    ev_io_init(&connection->reader, on_readable, socket, EV_READ);
    ev_io_init(&connection->writer, on_writable, socket, EV_WRITE);
    ev_init(&connection->second_look, on_second_look);
    ev_init(&connection->deadline, on_deadline);
    connection->reader.data = connection->writer.data = connection;
    connection->second_look.data = connection->deadline.data = connection;
    LIST_INSERT_HEAD(&server->connections, connection, link);
    server->connection_count++;
    connection_await_request(connection);
    return connection;
}
