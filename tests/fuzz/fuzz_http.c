/* The server on one end of a socket pair. Input: the sizes of the first three writes, then the bytes. */
#include <sys/socket.h>

#include "fuzz.h"
#include "http/connection.h"

static const HttpLimits LIMITS = {.connections = 1,
                                  .head_bytes = 1024,
                                  .body_bytes = 512,
                                  .all_request_bytes = 1 << 24,
                                  .idle_timeout_s = 60,
                                  .request_timeout_s = 60,
                                  .body_bytes_per_s = 1,
                                  .write_timeout_s = 60};

static void refuse(void *context, HttpConnection *connection, int status, const char *reason) {
    REQUIRE(status >= 400 && strlen(reason) > 0);
    http_respond(connection, status, "", &(Buffer){0});
}

static void screen(void *context, HttpConnection *connection, const char *credential) {
    const HttpHead *head = http_head(connection);
    REQUIRE(memchr(head->method, '\0', sizeof head->method) && memchr(head->path, '\0', sizeof head->path));
    if (strcmp(credential, "wrong") == 0)
        refuse(context, connection, 401, "the key is wrong");
}

static void handle(void *context, HttpConnection *connection) {
    const HttpHead *head = http_head(connection);
    AUTO_BUFFER body = http_take_body(connection);
    REQUIRE(body.length <= LIMITS.body_bytes && (head->chunked || body.length == head->content_length));
    if (strcmp(head->path, "/stream") != 0) {
        http_respond(connection, 200, "", &body);
        return;
    }
    http_stream_begin(connection);
    http_stream_write(connection, &body);
    http_stream_end(connection);
}

static void forget(HttpRecord *record) {
}

static bool append(HttpRecord *record, HttpTrack track, const void *bytes, size_t length) {
    return true;
}

static void clear(HttpRecord *record, HttpTrack track) {
}

static void commit(HttpRecord *record, const HttpState *state) {
}

/* The server polls a socket that holds half a head by the clock; this makes it look at once instead. */
static void serve(struct ev_loop *loop, HttpServer *server, int client) {
    char answer[4096];
    HttpConnection *connection;
    LIST_FOREACH (connection, &server->connections, link)
        connection_receive(connection);
    do
        ev_run(loop, EVRUN_NOWAIT);
    while (recv(client, answer, sizeof answer, MSG_DONTWAIT) > 0);
}

int LLVMFuzzerTestOneInput(const char *data, size_t size) {
    Span input = {data, size};
    size_t sizes[] = {[3] = SIZE_MAX};
    for (size_t i = 0; sizes[i] != SIZE_MAX; i++)
        sizes[i] = take_byte(&input);
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    Progress progress = {0};
    struct ev_loop *loop = ev_loop_new(EVBACKEND_POLL);
    HttpServer *server = http_server_new(&(HttpOptions){
        .loop = loop,
        .progress = &progress,
        .limits = LIMITS,
        .handlers = {.screen = screen, .handle = handle, .refuse = refuse},
        .keeper = {.append = append, .clear = clear, .commit = commit, .forget = forget},
    });
    REQUIRE(http_server_adopt(server, ends[0], NULL, &(HttpState){0}, (Buffer[TRACK_COUNT]){0}));

    for (size_t i = 0; i < COUNT_OF(sizes) && input.length > 0; i++) {
        ssize_t sent = send(ends[1], input.data, MIN(sizes[i], input.length), MSG_NOSIGNAL);
        if (sent < 0)
            break;
        input = span_slice(input, sent, input.length);
        serve(loop, server, ends[1]);
    }
    close(ends[1]);
    ev_run(loop, EVRUN_NOWAIT);
    http_server_free(server);
    ev_loop_destroy(loop);
    return 0;
}
