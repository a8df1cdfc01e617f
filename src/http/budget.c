/* One budget for the memory of all requests: bodies, unread answers, what their handlers hold, and the copies
 * with the keeper.
 *
 * A request gets more only while that leaves twice its own size free. So large ones are refused first, and
 * those that fill the budget leave room for smaller ones. One very large request at a time may live outside
 * the budget instead. It is not kept, so it cannot fill the keeper either. */
#include "http/connection.h"

enum {
    HEADROOM = 2,
    /* Fractions of the budget. */
    VERY_LARGE = 8,      /* a request beyond this may live outside it */
    ASSURED_GROWTH = 32, /* an accepted request may always grow to this */
};

static size_t holding(const HttpConnection *connection) {
    size_t bytes = connection->body_bytes + connection->handler_bytes + connection->output.length +
                   connection->large_body.length;
    for (int track = 0; connection->is_kept && track < TRACK_COUNT; track++)
        bytes += connection->track_bytes[track];
    return bytes;
}

void budget_count(HttpConnection *connection) {
    HttpServer *server = connection->server;
    server->held_bytes -= connection->counted_bytes;
    bool counts = server->outsider != connection && connection->state.phase != STAGE_CLOSED;
    connection->counted_bytes = counts ? holding(connection) : 0;
    server->held_bytes += connection->counted_bytes;
}

void budget_end_request(HttpConnection *connection) {
    if (connection->server->outsider == connection)
        connection->server->outsider = NULL;
    budget_count(connection);
}

/* Whether the connection may hold so much in all. */
static bool allows(HttpConnection *connection, size_t own) {
    HttpServer *server = connection->server;
    size_t budget = server->options.limits.all_request_bytes;
    size_t others = server->held_bytes - connection->counted_bytes;
    if (server->outsider == connection || others + own + HEADROOM * own <= budget)
        return true;
    if (server->outsider || own <= budget / VERY_LARGE) {
        server->refusals++;
        return false;
    }
    server->outsider = connection;
    connection_lose_record(connection, "it is too large for request_memory_mib");
    budget_count(connection);
    return true;
}

static size_t with_copy(const HttpConnection *connection, size_t bytes) {
    return connection->is_kept ? 2 * bytes : bytes;
}

bool http_budget_admits(HttpConnection *connection, size_t more) {
    return allows(connection, holding(connection) + with_copy(connection, more));
}

bool http_budget_admits_answer(HttpConnection *connection, size_t length) {
    size_t own = with_copy(connection, length);
    return own <= holding(connection) || allows(connection, own);
}

void http_budget_hold(HttpConnection *connection, size_t bytes) {
    connection->handler_bytes = bytes;
    budget_count(connection);
}

bool http_budget_lets_grow(HttpConnection *connection) {
    HttpServer *server = connection->server;
    size_t budget = server->options.limits.all_request_bytes, own = holding(connection);
    if (server->outsider == connection && own > budget) {
        server->refusals++;
        return false;
    }
    return own <= budget / ASSURED_GROWTH || allows(connection, own);
}
