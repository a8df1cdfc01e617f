/* Where the daemon listens: on a socket unit's sockets, on the listener that the last process kept, or on a
 * new one. */
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/server.h"

#define LISTENER_NAME "listener"

enum {
    MAX_CONNECTIONS = 4096,
    OTHER_DESCRIPTORS = 512, /* weight files, devices, NCCL's sockets */
};

size_t listeners_connection_limit(void) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    getrlimit(RLIMIT_NOFILE, &limit);
    size_t connections = MIN(limit.rlim_cur - MIN(limit.rlim_cur / 2, OTHER_DESCRIPTORS), MAX_CONNECTIONS);
    if (connections < MAX_CONNECTIONS)
        log_warning("the limit of %ju open files allows only %zu connections", (uintmax_t)limit.rlim_cur,
                    connections);
    return connections;
}

static void add_listener(Server *server, int listener) {
    AUTO_FREE char *url = http_listener_url(listener);
    buffer_printf(&server->urls, "%s%s", server->urls.length > 0 ? " and " : "", url);
    if (server->api.api_keys.count == 0 && !http_listens_locally(listener))
        log_warning("%s is open to the network without a key; set api_key_file", url);
    http_server_listen(server->http, listener);
}

static void add_passed_listeners(Server *server) {
    bool from_socket_unit;
    for (int listener; (listener = store_claim_listener(server->store, &from_socket_unit)) >= 0;) {
        bool is_alone = server->urls.length == 0;
        if (from_socket_unit || (is_alone && http_listens_on(listener, server->config->listen))) {
            server->has_socket_unit |= from_socket_unit;
            add_listener(server, listener);
            continue;
        }
        /* The address has changed. systemd closes its duplicate only later; this frees the port now. */
        shutdown(listener, SHUT_RDWR);
        close(listener);
        store_remove(server->store, LISTENER_NAME);
    }
}

bool listeners_open(Server *server, Error *error) {
    add_passed_listeners(server);
    if (server->urls.length == 0) {
        int listener = http_listen(server->config->listen, error);
        if (listener < 0)
            return false;
        bool is_kept = store_put(server->store, LISTENER_NAME, listener);
        server->owns_socket_file = !is_kept && strncmp(server->config->listen, "unix:", 5) == 0;
        add_listener(server, listener);
    }
    return true;
}

static const char *port_of(const char *address) {
    return strrchr(address, ':'); /* or a Unix socket's path */
}

bool listeners_check_change(const Server *server, const Config *config, Error *error) {
    const char *old = server->config->listen;
    if (server->has_socket_unit || strcmp(old, config->listen) == 0)
        return true;
    /* This process may itself be in the way on its own port, so another host is tried on any port. */
    const char *port = port_of(config->listen);
    AUTO_FREE char *address = strcmp(port, port_of(old)) == 0
                                  ? string_format("%.*s:0", (int)(port - config->listen), config->listen)
                                  : string_copy(config->listen);
    AUTO_CLOSE int listener = http_listen(address, error);
    if (listener >= 0 && strncmp(address, "unix:", 5) == 0)
        unlink(address + strlen("unix:"));
    return listener >= 0;
}

void listeners_remove_file(const Server *server) {
    if (server->owns_socket_file)
        unlink(server->config->listen + strlen("unix:"));
}
