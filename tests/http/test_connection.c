/* What the daemon's own tests cannot aim at or wait for: a kill on either side of every commit, and timeouts.
 * The handler here streams a request's body back, one event for each byte. */
#include "unit.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tpd/http.h"
#include "tpd/journal.h"

enum {
    EVENT_BYTES = 40000, /* two make a stream congested */
    KILLED = 42,
};

static const HttpLimits patient = {.connections = 8,
                                   .head_bytes = 1024,
                                   .body_bytes = 1024,
                                   .all_request_bytes = 1 << 24,
                                   .idle_timeout_s = 600,
                                   .request_timeout_s = 600,
                                   .body_bytes_per_s = 1,
                                   .write_timeout_s = 600};

/* ---- The handler */

static struct {
    HttpConnection *connection;
    Buffer body;
    bool client_left;
} echo;

static void write_events(void *context) {
    uint64_t *written = http_marks(echo.connection);
    while (*written < echo.body.length && !http_is_congested(echo.connection)) {
        char bytes[EVENT_BYTES];
        memset(bytes, echo.body.data[(*written)++], sizeof bytes);
        http_stream_write(echo.connection, &(Buffer){.data = bytes, .length = sizeof bytes});
    }
    if (*written == echo.body.length) {
        http_stream_end(echo.connection);
        buffer_free(&echo.body);
    }
}

static void on_gone(void *context) {
    buffer_free(&echo.body);
    echo.client_left = true;
}

static void handle(void *context, HttpConnection *connection) {
    echo.connection = connection;
    echo.body = http_take_body(connection);
    http_observe(connection, (HttpObserver){.drained = write_events, .gone = on_gone});
    if (!http_is_streaming(connection))
        http_stream_begin(connection);
    write_events(NULL);
}

static void resume(void *context, HttpConnection *connection, const Buffer *notes) {
    handle(context, connection);
}

static void screen(void *context, HttpConnection *connection, const char *credential) {
}

static void refuse(void *context, HttpConnection *connection, int status, const char *reason) {
    http_respond(connection, status, "", &(Buffer){0});
}

/* ---- A keeper that ends the process at a chosen moment. A commit has two: before it and after it. */

static int moments_left;

static void pass_moment(void) {
    if (moments_left-- == 0)
        _exit(KILLED);
}

static bool append(HttpRecord *record, HttpTrack track, const void *bytes, size_t length) {
    return journal_append((JournalEntry *)record, track, bytes, length);
}

static void clear(HttpRecord *record, HttpTrack track) {
    journal_clear((JournalEntry *)record, track);
}

static void commit(HttpRecord *record, const HttpState *state) {
    pass_moment();
    journal_commit((JournalEntry *)record, state, sizeof *state);
    pass_moment();
}

static void forget(HttpRecord *record) {
    _exit(EXIT_SUCCESS);
}

static bool is_busy(void *context) {
    return false;
}

static HttpRecord *keep_nothing(void *context, int socket, const HttpState *state, const char **obstacle) {
    return NULL;
}

static HttpServer *server_new(struct ev_loop *loop, HttpLimits limits) {
    static Progress progress;
    return http_server_new(
        &(HttpOptions){.loop = loop,
                       .progress = &progress,
                       .limits = limits,
                       .handlers = {.screen = screen, .handle = handle, .resume = resume, .refuse = refuse},
                       .keeper = {is_busy, keep_nothing, append, clear, commit, forget}});
}

static int connect_to(int listener) {
    struct sockaddr_storage address = {0};
    socklen_t length = sizeof address;
    getsockname(listener, (struct sockaddr *)&address, &length);
    int client = socket(address.ss_family, SOCK_STREAM, 0);
    assert_int_equal(connect(client, (struct sockaddr *)&address, length), 0);
    return client;
}

static int listen_locally(void) {
    Error error;
    int listener = http_listen("127.0.0.1:0", &error);
    assert_succeeds(listener >= 0, error);
    return listener;
}

static void send_text(int client, const char *text) {
    assert_int_equal(send(client, text, strlen(text), MSG_NOSIGNAL), strlen(text));
}

/* Returns false at the end of the stream. */
static bool receive(int client, Buffer *heard) {
    char bytes[65536];
    ssize_t length = recv(client, bytes, sizeof bytes, MSG_DONTWAIT);
    buffer_append(heard, bytes, MAX(length, 0));
    return length != 0;
}

/* ---- Kills */

static _Noreturn void serve(int socket, const Journal *origin) {
    Error error;
    Journal *journal = journal_recover(dup(journal_descriptor(origin)), &(size_t){0}, &error);
    JournalEntry *entry = journal_claim(journal, 1);
    HttpState state;
    Buffer tracks[TRACK_COUNT] = {0};
    journal_read_state(entry, &state, sizeof state);
    for (int i = 0; i < TRACK_COUNT; i++)
        journal_read_track(entry, i, &tracks[i]);
    struct ev_loop *loop = ev_loop_new(0);
    http_server_adopt(server_new(loop, patient), socket, (HttpRecord *)entry, &state, tracks);
    ev_run(loop, 0);
    abort();
}

/* Serves until the connection ends or the moment comes; a negative one never does. */
static bool is_killed_serving(const int sockets[2], const Journal *journal, int moment, Buffer *heard) {
    moments_left = moment;
    pid_t server = fork();
    if (server == 0)
        serve(sockets[1], journal);
    int status;
    while (waitpid(server, &status, WNOHANG) == 0) {
        poll(&(struct pollfd){.fd = sockets[0], .events = POLLIN}, 1, 1);
        receive(sockets[0], heard);
    }
    assert_true(WIFEXITED(status));
    return WEXITSTATUS(status) == KILLED;
}

static void blank_header(Buffer *heard, const char *name) {
    for (char *at = heard->data; (at = strstr(at, name)); at++)
        memset(at, '-', strcspn(at, "\r"));
}

static bool converse(int family, int moment, Buffer *heard) {
    int sockets[2];
    if (family == AF_UNIX) {
        socketpair(AF_UNIX, SOCK_STREAM, 0, sockets);
    } else {
        AUTO_CLOSE int listener = listen_locally();
        sockets[0] = connect_to(listener);
        sockets[1] = accept(listener, NULL, NULL);
    }
    setsockopt(sockets[1], SOL_SOCKET, SO_SNDBUF, &(int){EVENT_BYTES / 2}, sizeof(int));
    send_text(sockets[0], "POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 3\r\n\r\nabc\r\n"
                          "POST / HTTP/1.1\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
                          "1\r\nd\r\n0\r\n\r\n");
    Error error;
    Journal *journal = journal_create(&error);
    journal_commit(journal_add(journal, 1), &(HttpState){0}, sizeof(HttpState));

    bool was_killed = is_killed_serving(sockets, journal, moment, heard);
    if (was_killed)
        assert_false(is_killed_serving(sockets, journal, -1, heard));
    close(sockets[1]);
    while (receive(sockets[0], heard))
        continue;
    blank_header(heard, "Date: ");
    blank_header(heard, "X-Request-Id: ");
    close(sockets[0]);
    journal_close(journal);
    return was_killed;
}

/* Returns how many of the conversations were cut short. None may differ in any other way. */
static int kill_at_every_moment(int family) {
    AUTO_BUFFER expected = {0};
    converse(family, -1, &expected);
    assert_in_range(expected.length, 4 * EVENT_BYTES, 4 * EVENT_BYTES + 1000);
    int cut = 0, moment = 0;
    for (bool was_killed = true; was_killed; moment++) {
        AUTO_BUFFER heard = {0};
        was_killed = converse(family, moment, &heard);
        assert_true(heard.length <= expected.length);
        assert_true(memcmp(heard.data, expected.data, heard.length) == 0);
        cut += heard.length < expected.length;
    }
    assert_in_range(moment, 30, 1000);
    assert_true(cut < moment / 2);
    return cut;
}

static void tcp_loses_nothing_wherever_the_kill_lands(void **state) {
    assert_int_equal(kill_at_every_moment(AF_INET), 0);
}

static void a_unix_socket_is_closed_rather_than_guessed_at(void **state) {
    assert_true(kill_at_every_moment(AF_UNIX) > 0);
}

/* ---- Timeouts and limits */

typedef enum Manner {
    MANNER_WAIT,
    MANNER_DRIP, /* another byte on every turn of the loop */
    MANNER_DEAF,
} Manner;

static void assert_ends_with(HttpLimits limits, const char *request, Manner manner, const char *answer) {
    struct ev_loop *loop = ev_loop_new(0);
    HttpServer *server = server_new(loop, limits);
    int listener = listen_locally();
    http_server_listen(server, listener);
    AUTO_CLOSE int client = connect_to(listener);
    send_text(client, request);

    AUTO_BUFFER heard = {0};
    echo.client_left = false;
    double deadline = clock_seconds() + 60;
    while (manner == MANNER_DEAF ? !echo.client_left : receive(client, &heard)) {
        assert_true(clock_seconds() < deadline);
        if (manner == MANNER_DRIP)
            send_text(client, "x");
        sleep_seconds(0.002);
        ev_run(loop, EVRUN_NOWAIT);
    }
    buffer_truncate(&heard, strlen("HTTP/1.1 200"));
    assert_string_equal(buffer_string(&heard), answer);
    http_server_free(server);
    ev_loop_destroy(loop);
}

static void slow_senders_get_408(void **state) {
    HttpLimits limits = patient;
    limits.request_timeout_s = 0.05;
    assert_ends_with(limits, "GET / HTTP/1.1\r\nA: ", MANNER_DRIP, "HTTP/1.1 408");
    assert_ends_with(limits, "POST / HTTP/1.1\r\nContent-Length: 999\r\n\r\n12345", MANNER_WAIT,
                     "HTTP/1.1 408");
    limits.body_bytes_per_s = 1e6;
    assert_ends_with(limits, "POST / HTTP/1.1\r\nContent-Length: 999\r\n\r\n", MANNER_DRIP, "HTTP/1.1 408");
}

static void idle_connections_and_deaf_clients_are_closed(void **state) {
    HttpLimits limits = patient;
    limits.idle_timeout_s = 0.05;
    assert_ends_with(limits, "", MANNER_WAIT, "");

    limits = patient;
    limits.write_timeout_s = 0.05;
    AUTO_FREE char *request = string_format("POST / HTTP/1.1\r\nContent-Length: 999\r\n\r\n%0999d", 0);
    assert_ends_with(limits, request, MANNER_DEAF, "");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tcp_loses_nothing_wherever_the_kill_lands),
        cmocka_unit_test(a_unix_socket_is_closed_rather_than_guessed_at),
        cmocka_unit_test(slow_senders_get_408),
        cmocka_unit_test(idle_connections_and_deaf_clients_are_closed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
