/* Both ends of the control socket. The request is a record for each credential: its name, its source and its
 * text. The answer is one record: the outcome, and a sentence. */
#include "daemon/control.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "tpd/record.h"

enum {
    REQUEST_TIMEOUT_S = 5,
    ANSWER_TIMEOUT_S = 80, /* less than systemd allows a reload */
    MAX_MESSAGE_BYTES = (CREDENTIAL_COUNT + 1) * MAX_KEY_FILE_BYTES,
};

/* Containers may share a network, and so these names, while each has process ids of its own. */
static socklen_t name_socket(struct sockaddr_un *address, int pid) {
    struct stat namespace = {0};
    (void)stat("/proc/self/ns/pid", &namespace);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "tpd-%ju-%d",
                          (uintmax_t) namespace.st_ino, pid);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
}

static struct ucred peer_of(int socket) {
    struct ucred peer = {.uid = (uid_t)-1};
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer;
}

static void set_timeout(int socket, int seconds) {
    const struct timeval timeout = {.tv_sec = seconds};
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
}

/* Until the other side has shut its end. */
static bool receive_all(int socket, Buffer *message) {
    char block[4096];
    ssize_t length;
    while (message->length < MAX_MESSAGE_BYTES && (length = recv(socket, block, sizeof block, 0)) >= 0) {
        if (length == 0)
            return true;
        buffer_append(message, block, length);
    }
    return false;
}

/* ---- The daemon's end */

int control_listen(Error *error) {
    struct sockaddr_un address;
    socklen_t length = name_socket(&address, getpid());
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (listener < 0 || bind(listener, (struct sockaddr *)&address, length) < 0 || listen(listener, 8) < 0) {
        error_set(error, ERROR_UNAVAILABLE, "cannot listen for \"tpd reload\": %m");
        descriptor_close(&listener);
    }
    return listener;
}

int control_accept(int listener) {
    int client = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (client < 0)
        return -1;
    uid_t user = peer_of(client).uid;
    if (user != 0 && user != geteuid()) {
        control_answer(client, RELOAD_FAILED, "only root and the daemon's own user may reload it");
        descriptor_close(&client);
    }
    return client;
}

bool control_receive(int client, Credential credentials[CREDENTIAL_COUNT], Error *error) {
    AUTO_BUFFER request = {0};
    set_timeout(client, REQUEST_TIMEOUT_S);
    bool is_received = receive_all(client, &request);
    Record series = {request.data, request.length};
    for (Record record; is_received && record_next(&series, &record);) {
        char name[32], source[PATH_MAX];
        record_take_text(&record, name, sizeof name);
        record_take_text(&record, source, sizeof source);
        for (int i = 0; i < CREDENTIAL_COUNT; i++) {
            if (strcmp(name, credential_names[i]) != 0)
                continue;
            free(credentials[i].source);
            credentials[i].source = string_copy(source);
            buffer_truncate(&credentials[i].text, 0);
            buffer_append(&credentials[i].text, record.at, record.left);
        }
    }
    return (is_received && series.left == 0) ||
           fail(error, ERROR_UNAVAILABLE, "the request to reload did not arrive whole");
}

void control_answer(int client, ReloadOutcome outcome, const char *text) {
    AUTO_BUFFER answer = {0};
    size_t start = record_begin(&answer);
    record_put(&answer, outcome, 1);
    record_put_text(&answer, text);
    record_end(&answer, start);
    send(client, answer.data, answer.length, MSG_NOSIGNAL | MSG_DONTWAIT);
}

/* ---- The command's end */

/* A source that is missing gives a blank credential, as it does in the unit. */
static bool write_credential(Buffer *request, const char *name, const char *source, Error *error) {
    size_t start = record_begin(request);
    record_put_text(request, name);
    record_put_text(request, source);
    bool is_missing = access(source, F_OK) < 0 && errno == ENOENT;
    if (!is_missing && !file_read(source, MAX_KEY_FILE_BYTES, request, error))
        return false;
    record_end(request, start);
    return true;
}

bool daemon_ask_to_reload(int pid, char *const sources[CREDENTIAL_COUNT], ReloadOutcome *outcome,
                          Buffer *sentence, Error *error) {
    AUTO_BUFFER request = {0};
    for (int i = 0; i < CREDENTIAL_COUNT; i++)
        if (sources[i] && !write_credential(&request, credential_names[i], sources[i], error))
            return false;

    struct sockaddr_un address;
    socklen_t length = name_socket(&address, pid);
    AUTO_CLOSE int daemon = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    set_timeout(daemon, ANSWER_TIMEOUT_S);
    if (daemon < 0 || connect(daemon, (struct sockaddr *)&address, length) < 0 || peer_of(daemon).pid != pid)
        return fail(error, ERROR_UNAVAILABLE, "process %d is not a tpd that can reload; restart it instead",
                    pid);

    /* A daemon that refuses answers without reading, so only the answer tells how it went. */
    AUTO_BUFFER answer = {0};
    send(daemon, request.data, request.length, MSG_NOSIGNAL);
    shutdown(daemon, SHUT_WR);
    receive_all(daemon, &answer);
    Record record;
    if (!record_next(&(Record){answer.data, answer.length}, &record))
        return fail(error, ERROR_UNAVAILABLE, "process %d did not answer; see its log", pid);
    *outcome = (ReloadOutcome)record_take(&record, 1);
    char text[sizeof error->message];
    record_take_text(&record, text, sizeof text);
    buffer_append_string(sentence, text);
    return *outcome != RELOAD_FAILED || fail(error, ERROR_INVALID, "%s", text);
}
