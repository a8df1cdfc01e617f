/* The write side: answers become wire bytes, which are committed before the socket gets them. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

#include "http/connection.h"
#include "http/socket.h"

enum {
    CONGESTED_BYTES = 64 << 10
};

void connection_flush_soon(HttpConnection *connection) {
    ev_feed_event(connection->server->options.loop, &connection->writer, EV_CUSTOM);
}

void connection_queue(HttpConnection *connection, const void *bytes, size_t length) {
    buffer_append(&connection->output, bytes, length);
    connection_keep(connection, TRACK_OUTPUT, bytes, length);
    connection_flush_soon(connection);
}

static void queue_string(HttpConnection *connection, const char *text) {
    connection_queue(connection, text, strlen(text));
}

/* ---- Answers */

static void queue_head(HttpConnection *connection, int status, const char *headers, const char *framing) {
    char date[32];
    struct tm now;
    gmtime_r(&(time_t){(time_t)ev_now(connection->server->options.loop)}, &now);
    strftime(date, sizeof date, "%a, %d %b %Y %H:%M:%S GMT", &now);
    AUTO_FREE char *cors = connection_cors_headers(connection);
    AUTO_FREE char *head =
        string_format("HTTP/1.1 %d %s\r\nDate: %s\r\nX-Request-Id: %s\r\n%s%s%s%s\r\n", status,
                      http_reason_phrase(status), date, connection->head.id, headers, cors, framing,
                      connection->state.closing ? "Connection: close\r\n" : "");
    queue_string(connection, head);
}

static void end_answer(HttpConnection *connection, int status) {
    connection_account(connection, status, false);
    connection->state.phase = STAGE_ANSWERED;
    connection_end_request(connection);
    connection_set_deadline(connection, connection->server->options.limits.write_timeout_s);
    connection_flush_soon(connection);
}

/* A body can have hundreds of megabytes, so it is not copied into the output. */
static void queue_body(HttpConnection *connection, Buffer *body) {
    if (body->length < CONGESTED_BYTES) {
        connection_queue(connection, body->data, body->length);
        return;
    }
    connection_keep(connection, TRACK_OUTPUT, body->data, body->length);
    connection->large_body = *body;
    *body = (Buffer){0};
}

void http_respond(HttpConnection *connection, int status, const char *headers, Buffer *body) {
    AUTO_FREE char *framing = string_format("Content-Length: %zu\r\n", body->length);
    queue_head(connection, status, headers, framing);
    if (strcmp(connection->head.method, "HEAD") != 0)
        queue_body(connection, body);
    buffer_free(body);
    end_answer(connection, status);
}

/* HTTP/1.0 has no chunks: its stream ends when the connection does. */
void http_stream_begin(HttpConnection *connection) {
    queue_head(connection, 200,
               "Content-Type: text/event-stream; charset=utf-8\r\n"
               "Cache-Control: no-cache\r\n"
               "X-Accel-Buffering: no\r\n",
               connection->head.is_http_1_0 ? "" : "Transfer-Encoding: chunked\r\n");
    connection->state.phase = STAGE_STREAMING;
}

void http_stream_write(HttpConnection *connection, const Buffer *events) {
    if (connection->head.is_http_1_0) {
        connection_queue(connection, events->data, events->length);
    } else if (events->length > 0) {
        char size[24];
        snprintf(size, sizeof size, "%zx\r\n", events->length);
        queue_string(connection, size);
        connection_queue(connection, events->data, events->length);
        queue_string(connection, "\r\n");
    }
}

void http_stream_end(HttpConnection *connection) {
    if (!connection->head.is_http_1_0)
        queue_string(connection, "0\r\n\r\n");
    end_answer(connection, 200);
}

bool http_is_streaming(const HttpConnection *connection) {
    return connection->state.phase == STAGE_STREAMING;
}

bool http_is_congested(const HttpConnection *connection) {
    return connection->output.length >= CONGESTED_BYTES;
}

/* ---- Writing */

static size_t output_length(const HttpConnection *connection) {
    return connection->output.length + connection->large_body.length;
}

/* Returns how many bytes the socket took, or -1 if the client is gone. */
static ssize_t write_output(HttpConnection *connection) {
    HttpState *state = &connection->state;
    if (state->output_sent == output_length(connection))
        return 0;
    const Buffer *output = &connection->output;
    bool is_in_body = state->output_sent >= output->length;
    const Buffer *part = is_in_body ? &connection->large_body : output;
    size_t start = state->output_sent - (is_in_body ? output->length : 0);
    state->writing = true;
    http_commit(connection);
    ssize_t taken =
        send(connection->socket, part->data + start, part->length - start, MSG_NOSIGNAL | MSG_DONTWAIT);
    state->writing = false;
    if (taken < 0)
        return errno == EAGAIN || errno == EINTR ? 0 : -1;
    state->output_sent += taken;
    return taken;
}

static void on_all_written(HttpConnection *connection) {
    HttpState *state = &connection->state;
    bool was_congested = http_is_congested(connection);
    ev_io_stop(connection->server->options.loop, &connection->writer);
    state->output_start += state->output_sent;
    state->output_sent = 0;
    buffer_truncate(&connection->output, 0);
    if (connection->output.capacity > 4 * CONGESTED_BYTES)
        buffer_free(&connection->output); /* the budget counts only what it has in it */
    buffer_free(&connection->large_body);
    connection_clear(connection, TRACK_OUTPUT);

    if (state->phase == STAGE_ANSWERED && state->closing)
        connection_linger(connection);
    else if (state->phase == STAGE_ANSWERED)
        connection_await_request(connection);
    else if (state->phase == STAGE_HANDLING || state->phase == STAGE_STREAMING)
        connection_set_deadline(connection, 0);
    http_commit(connection);
    if (was_congested && connection->observer.drained)
        connection->observer.drained(connection->observer.context);
}

void connection_flush(HttpConnection *connection) {
    const HttpOptions *options = &connection->server->options;
    if (connection->state.phase >= STAGE_LINGERING)
        return;
    progress_tick(options->progress);
    ssize_t taken = write_output(connection);
    if (taken < 0) {
        connection_close(connection);
    } else if (connection->state.output_sent == output_length(connection)) {
        on_all_written(connection);
    } else {
        http_commit(connection);
        if (taken > 0 || !ev_is_active(&connection->writer))
            connection_set_deadline(connection, options->limits.write_timeout_s);
        ev_io_start(options->loop, &connection->writer);
    }
}

bool connection_restore_output(HttpConnection *connection, const Buffer *track) {
    HttpState *state = &connection->state;
    uint64_t known = state->output_start + state->output_sent, written = known;
    if (state->writing && !http_socket_bytes_written(connection->socket, &written))
        return false;
    if (written < known || written > state->output_start + track->length)
        return false;
    state->writing = false;
    state->output_sent = written - state->output_start;
    buffer_append(&connection->output, track->data, track->length);
    connection_flush_soon(connection);
    return true;
}
