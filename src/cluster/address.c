/* The sockets of the control channel. */
#include "cluster/address.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    SOCKET_TYPE = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC,
    DEFER_S = 5,
};

typedef struct Parts {
    char host[NI_MAXHOST];
    char port[6];
} Parts;

static bool split(const char *address, Parts *parts, Error *error) {
    int length = 0;
    sscanf(address, address[0] == '[' ? "[%255[^]]]:%5[0-9]%n" : "%255[^:/]:%5[0-9]%n", parts->host,
           parts->port, &length);
    long port = length > 0 && address[length] == '\0' ? strtol(parts->port, NULL, 10) : 0;
    return (port > 0 && port <= UINT16_MAX) ||
           fail(error, ERROR_INVALID, "\"cluster.leader\" must be HOST:PORT or [IPV6]:PORT, not \"%s\"",
                address);
}

bool address_check(const char *address, Error *error) {
    return split(address, &(Parts){0}, error);
}

static void free_found(struct addrinfo **found) {
    if (*found)
        freeaddrinfo(*found);
}

static struct addrinfo *look_up(const char *host, const char *port, int flags, Error *error) {
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = flags | AI_NUMERICSERV};
    struct addrinfo *found = NULL;
    int status = getaddrinfo(host, port, &hints, &found);
    if (status != 0)
        error_set(error, ERROR_UNAVAILABLE, "%s", gai_strerror(status));
    return status == 0 ? found : NULL;
}

static void set_option(int socket, int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
}

static int give_up(int socket, Error *error) {
    error_set(error, ERROR_UNAVAILABLE, "%m");
    descriptor_close(&socket);
    return -1;
}

static int listen_on(const struct addrinfo *place, Error *error) {
    int listener = socket(place->ai_family, SOCKET_TYPE, 0);
    if (listener < 0)
        return give_up(listener, error);
    set_option(listener, SOL_SOCKET, SO_REUSEADDR, true);
    set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, false);
    set_option(listener, IPPROTO_TCP, TCP_NODELAY, true); /* inherited */
    /* A follower speaks first, so its connection arrives together with its proof of the secret. */
    set_option(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, DEFER_S);
    if (bind(listener, place->ai_addr, place->ai_addrlen) < 0 || listen(listener, SOMAXCONN) < 0)
        return give_up(listener, error);
    return listener;
}

int address_listen(const char *address, Error *error) {
    Parts parts;
    if (!split(address, &parts, error))
        return -1;
    CLEANUP(free_found) struct addrinfo *literal = look_up(parts.host, parts.port, AI_NUMERICHOST, error);
    if (literal)
        return listen_on(literal, error);

    static const char *const wildcards[] = {"::", "0.0.0.0"}; /* the second for a kernel without IPv6 */
    int listener = -1;
    for (size_t i = 0; i < COUNT_OF(wildcards) && listener < 0; i++) {
        CLEANUP(free_found) struct addrinfo *any = look_up(wildcards[i], parts.port, AI_NUMERICHOST, error);
        listener = any ? listen_on(any, error) : -1;
    }
    return listener;
}

int address_connect(const char *address, unsigned attempt, Error *error) {
    Parts parts;
    CLEANUP(free_found)
    struct addrinfo *found = split(address, &parts, error) ? look_up(parts.host, parts.port, 0, error) : NULL;
    if (!found)
        return -1;
    unsigned count = 1;
    for (const struct addrinfo *other = found->ai_next; other; other = other->ai_next)
        count++;
    const struct addrinfo *place = found;
    for (unsigned i = 0; i < attempt % count && place->ai_next; i++)
        place = place->ai_next;

    int connection = socket(place->ai_family, SOCKET_TYPE, 0);
    if (connection < 0 ||
        (connect(connection, place->ai_addr, place->ai_addrlen) < 0 && errno != EINPROGRESS))
        return give_up(connection, error);
    set_option(connection, IPPROTO_TCP, TCP_NODELAY, true);
    return connection;
}

int address_accept(int listener, Origin *origin) {
    struct sockaddr_storage from;
    socklen_t length = sizeof from;
    int connection = accept4(listener, (struct sockaddr *)&from, &length, SOCK_NONBLOCK | SOCK_CLOEXEC);
    *origin = (Origin){"?"};
    if (connection >= 0)
        getnameinfo((struct sockaddr *)&from, length, origin->text, sizeof origin->text, NULL, 0,
                    NI_NUMERICHOST);
    return connection;
}

void address_set_patience(int connection, double seconds) {
    set_option(connection, IPPROTO_TCP, TCP_USER_TIMEOUT, (int)(seconds * 1000));
}
