/* The read side: peek, commit, and only then consume, so that every byte from the client is at all times in
 * the socket or with the keeper. A head stays in the socket until it is whole and screened; that is how it
 * survives the process without its credentials being kept. */
#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#include "http/connection.h"
#include "http/socket.h"

static const double FIRST_LOOK_S = 0.001, LAST_LOOK_S = 0.25;

/* Reads into the server's scratch. Returns 0 if there is nothing, having closed a connection that ended. */
static size_t read_socket(HttpConnection *connection, size_t most, int flags) {
    if (flags == MSG_PEEK && !connection->is_tcp)
        http_socket_set_countdown(connection->socket, 0);
    ssize_t length = recv(connection->socket, connection->server->scratch, most, flags | MSG_DONTWAIT);
    if (length == 0 || (length < 0 && errno != EAGAIN && errno != EINTR))
        connection_close(connection);
    return MAX(length, 0);
}

/* Takes out of the socket what is committed as `unconsumed`. */
static bool discard(HttpConnection *connection, size_t length) {
    if (length > 0 && read_socket(connection, length, 0) != length) {
        connection_close(connection);
        return false;
    }
    connection->state.unconsumed = 0;
    http_commit(connection);
    return true;
}

static bool consume(HttpConnection *connection, size_t length) {
    if (!connection->is_tcp)
        http_socket_set_countdown(connection->socket, (int)length);
    connection->state.received += length;
    connection->state.unconsumed = length;
    http_commit(connection);
    return discard(connection, length);
}

/* A socket with bytes left in it is always readable, so it is polled instead, ever less often. */
static void look_again_later(HttpConnection *connection, bool soon) {
    ev_timer *timer = &connection->second_look;
    if (http_socket_hung_up(connection->socket)) {
        connection_close(connection);
        return;
    }
    timer->repeat = soon || !ev_is_active(timer) ? FIRST_LOOK_S : MIN(timer->repeat * 2, LAST_LOOK_S);
    ev_io_stop(connection->server->options.loop, &connection->reader);
    ev_timer_again(connection->server->options.loop, timer);
}

static void hand_over(HttpConnection *connection) {
    const HttpHandlers *handlers = &connection->server->options.handlers;
    connection_set_deadline(connection, 0);
    handlers->handle(handlers->context, connection);
}

/* ---- Bodies */

static bool body_fits(HttpConnection *connection, uint64_t more) {
    const HttpLimits *limits = &connection->server->options.limits;
    if (more > limits->body_bytes - connection->body_bytes) {
        AUTO_FREE char *reason =
            string_format("the request's body is larger than the limit of %zu bytes", limits->body_bytes);
        connection_refuse(connection, 413, reason);
        return false;
    }
    if (more > 0 && !http_budget_admits(connection, more)) {
        connection_refuse(connection, 503, HTTP_OVER_BUDGET);
        return false;
    }
    return true;
}

/* A body may fall behind the slowest allowed rate by the timeout, and may pause for no longer than that. */
static void set_body_deadline(HttpConnection *connection) {
    const HttpOptions *options = &connection->server->options;
    double due = connection->body_started + (double)connection->body_bytes / options->limits.body_bytes_per_s;
    double behind = MAX(ev_now(options->loop) - due, 0);
    connection_set_deadline(connection, MAX(options->limits.request_timeout_s - behind, FIRST_LOOK_S));
}

static void begin_body(HttpConnection *connection) {
    connection->body_parser = http_body_parser_new(&connection->head);
    connection->body_started = ev_now(connection->server->options.loop);
    set_body_deadline(connection);
}

static void receive_body(HttpConnection *connection) {
    const char *bytes = connection->server->scratch;
    size_t length = read_socket(connection, READ_BYTES, MSG_PEEK), used;
    if (length == 0)
        return;
    Error error;
    Parsed parsed = http_parse_body(connection->body_parser, bytes, length, &connection->body, &used, &error);
    if (parsed == PARSED_BAD) {
        connection_refuse(connection, 400, error.message);
        return;
    }
    if (!body_fits(connection, used))
        return;

    connection->body_bytes += used;
    connection_keep(connection, TRACK_REQUEST, bytes, used);
    if (parsed == PARSED_WHOLE)
        connection->state.phase = STAGE_HANDLING;
    if (!consume(connection, used))
        return;
    if (parsed == PARSED_WHOLE)
        hand_over(connection);
    else
        set_body_deadline(connection);
}

/* ---- Heads */

static void begin_request(HttpConnection *connection, const char *credential, size_t head_length) {
    static const char go_on[] = "HTTP/1.1 100 Continue\r\n\r\n";
    const HttpOptions *options = &connection->server->options;
    const HttpHead *head = &connection->head;
    bool has_body = head_has_body(head);
    ev_timer_stop(options->loop, &connection->second_look);
    ev_io_start(options->loop, &connection->reader);

    connection_identify(connection);
    /* If the request is refused now, its unread body rules out another. */
    connection->state.closing = has_body || !head->keep_alive;
    options->handlers.screen(options->handlers.context, connection, credential);
    if (connection->state.phase == STAGE_HEAD && body_fits(connection, head->content_length)) {
        /* The client's next connection may well be kept. */
        connection->state.closing = !head->keep_alive || (has_body && connection->loss);
        connection_report_unkept(connection);
        connection->state.phase = has_body ? STAGE_BODY : STAGE_HANDLING;
        AUTO_BUFFER record = {0};
        http_head_write(head, &record);
        connection_keep(connection, TRACK_REQUEST, record.data, record.length);
        if (has_body && head->expects_continue)
            connection_queue(connection, go_on, sizeof go_on - 1);
    }
    if (!consume(connection, head_length))
        return;

    if (connection->state.phase == STAGE_HANDLING) {
        hand_over(connection);
    } else if (connection->state.phase == STAGE_BODY) {
        begin_body(connection);
        receive_body(connection);
    }
}

static void await_rest_of_head(HttpConnection *connection, size_t length) {
    const HttpLimits *limits = &connection->server->options.limits;
    if (length >= limits->head_bytes) {
        AUTO_FREE char *reason =
            string_format("the request's headers are larger than the limit of %zu bytes", limits->head_bytes);
        connection_refuse(connection, 431, reason);
        return;
    }
    if (connection->head_seen == 0)
        connection_set_deadline(connection, limits->request_timeout_s);
    bool has_grown = length > connection->head_seen;
    connection->head_seen = length;
    look_again_later(connection, has_grown);
}

static void receive_head(HttpConnection *connection) {
    const char *bytes = connection->server->scratch;
    size_t most = MIN(connection->server->options.limits.head_bytes, READ_BYTES);
    size_t length = read_socket(connection, most, MSG_PEEK), used = 0;
    if (length == 0)
        return;
    /* Some clients end a body with a line break that its length does not count. */
    while (used < length && (bytes[used] == '\r' || bytes[used] == '\n'))
        used++;
    if (used > 0) {
        consume(connection, used);
        return;
    }

    AUTO_BUFFER credential = {0};
    Error error;
    Parsed parsed = length == connection->head_seen
                        ? PARSED_PART
                        : http_parse_head(bytes, length, &connection->head, &credential, &used, &error);
    if (parsed == PARSED_WHOLE)
        begin_request(connection, buffer_string(&credential), used);
    else if (parsed == PARSED_PART)
        await_rest_of_head(connection, length);
    else
        connection_refuse(connection, 400, error.message);
}

void connection_receive(HttpConnection *connection) {
    progress_tick(connection->server->options.progress);
    switch ((Stage)connection->state.phase) {
    case STAGE_HEAD:
        receive_head(connection);
        break;
    case STAGE_BODY:
        receive_body(connection);
        break;
    case STAGE_HANDLING:
    case STAGE_STREAMING:
    case STAGE_ANSWERED:
        /* Either the client has left, or this is its next request, which waits its turn in the socket. */
        if (read_socket(connection, 1, MSG_PEEK) > 0)
            look_again_later(connection, false);
        break;
    case STAGE_LINGERING:
        read_socket(connection, READ_BYTES, 0);
        break;
    case STAGE_CLOSED:
        break;
    }
}

/* ---- After a restart */

static bool finish_consuming(HttpConnection *connection) {
    const HttpState *state = &connection->state;
    uint64_t left = 0, read = 0;
    if (state->unconsumed == 0)
        return true;
    if (connection->is_tcp ? !http_socket_bytes_read(connection->socket, &read)
                           : !http_socket_countdown(connection->socket, &left))
        return false;
    if (connection->is_tcp)
        left = state->received - read;
    return left <= MIN(state->unconsumed, READ_BYTES) && discard(connection, left);
}

static bool restore_request(HttpConnection *connection, const Buffer *track) {
    Record rest = {track->data, track->length};
    if (!http_head_read(&rest, &connection->head))
        return false;
    connection_identify(connection); /* version 0.1.0 did not */
    connection->body_bytes = rest.left;
    begin_body(connection);

    size_t used;
    Error ignored;
    Parsed parsed = http_parse_body(connection->body_parser, rest.at, connection->body_bytes,
                                    &connection->body, &used, &ignored);
    return parsed == (connection->state.phase == STAGE_BODY ? PARSED_PART : PARSED_WHOLE);
}

bool connection_restore_input(HttpConnection *connection, const Buffer *track) {
    Stage stage = connection->state.phase;
    bool has_request = stage != STAGE_HEAD && stage != STAGE_ANSWERED;
    return finish_consuming(connection) && (!has_request || restore_request(connection, track));
}
