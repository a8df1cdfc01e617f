/* Listening sockets, and the addresses that name them. */
#include <errno.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "tpd/http.h"
#include "tpd/net.h"

typedef struct Address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
        struct sockaddr_un local;
        struct sockaddr_storage room;
    };
    socklen_t length;
} Address;

static bool resolve_path(const char *path, Address *address, Error *error) {
    size_t length = strlen(path);
    if (length == 0 || length >= sizeof address->local.sun_path)
        return fail(error, ERROR_INVALID, "a socket's path must have 1 to %zu bytes",
                    sizeof address->local.sun_path - 1);
    address->local.sun_family = AF_UNIX;
    memcpy(address->local.sun_path, path, length);
    address->length = sizeof address->local;
    return true;
}

static bool resolve_host(const HostPort *host, Address *address, Error *error) {
    AUTO_ADDRESSES *found = net_look_up(host, AI_PASSIVE, error);
    if (!found)
        return false;
    /* Of a name's addresses, IPv4 is the one that every client tries. */
    const struct addrinfo *chosen = found;
    while (chosen->ai_family != AF_INET && chosen->ai_next)
        chosen = chosen->ai_next;
    memcpy(&address->room, chosen->ai_addr, chosen->ai_addrlen);
    address->length = chosen->ai_addrlen;
    return true;
}

static bool resolve(const char *text, Address *address, Error *error) {
    memset(address, 0, sizeof *address);
    if (strncmp(text, "unix:", 5) == 0)
        return resolve_path(text + 5, address, error);

    HostPort host;
    if (!net_parse(text, &host))
        return fail(error, ERROR_INVALID, "expected HOST:PORT, [IPV6]:PORT or unix:PATH");
    return resolve_host(&host, address, error);
}

/* A socket's file outlives its server. Only one that nobody listens on may be replaced. */
static void remove_stale_socket(const Address *address) {
    struct stat status;
    if (lstat(address->local.sun_path, &status) < 0 || !S_ISSOCK(status.st_mode))
        return;
    AUTO_CLOSE int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (probe >= 0 && connect(probe, &address->any, address->length) < 0 && errno == ECONNREFUSED)
        unlink(address->local.sun_path);
}

static int open_listener(const Address *address, Error *error) {
    if (address->any.sa_family == AF_UNIX)
        remove_stale_socket(address);
    int listener = net_listen(&address->any, address->length, 0);
    if (listener < 0)
        error_set(error, ERROR_UNAVAILABLE, "%m%s",
                  errno == EADDRINUSE ? "; stop the other server, or change \"listen\"" : "");
    return listener;
}

int http_listen(const char *text, Error *error) {
    Address address;
    int listener = resolve(text, &address, error) ? open_listener(&address, error) : -1;
    if (listener < 0)
        error_prefix(error, "cannot listen on %s", text);
    return listener;
}

bool http_check_address(const char *text, Error *error) {
    Address address;
    return resolve(text, &address, error) || fail_in(error, "cannot listen on %s", text);
}

static Address bound_address(int listener) {
    Address address;
    memset(&address, 0, sizeof address);
    address.length = sizeof address.room;
    getsockname(listener, &address.any, &address.length);
    return address;
}

bool http_listens_on(int listener, const char *text) {
    Address wanted, bound = bound_address(listener);
    Error ignored;
    if (!resolve(text, &wanted, &ignored))
        return false;
    /* Nobody can reach a socket whose file is gone, as when a runtime directory is cleared. */
    if (wanted.any.sa_family == AF_UNIX && !file_exists(wanted.local.sun_path))
        return false;
    /* Port 0 asks for any port. Both families keep it in the same place. */
    if (wanted.any.sa_family != AF_UNIX && wanted.v4.sin_port == 0)
        bound.v4.sin_port = 0;
    return memcmp(&wanted.room, &bound.room, wanted.length) == 0;
}

bool http_listens_locally(int listener) {
    Address address = bound_address(listener);
    if (address.any.sa_family == AF_INET)
        return ntohl(address.v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return address.any.sa_family == AF_UNIX || IN6_IS_ADDR_LOOPBACK(&address.v6.sin6_addr);
}

char *http_listener_url(int listener) {
    Address address = bound_address(listener);
    if (address.any.sa_family == AF_UNIX)
        return string_format("unix:%s", address.local.sun_path);
    char host[NI_MAXHOST] = "?", port[NI_MAXSERV] = "?";
    getnameinfo(&address.any, address.length, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    return string_format(address.any.sa_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s", host, port);
}
