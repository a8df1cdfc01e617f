/* The sockets of the control channel. */
#include "cluster/address.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>

#include "tpd/net.h"

enum {
    DEFER_S = 5
};

/* Followers must be able to call it, so neither part may be left open. A bare IPv6 address has no port. */
static bool parse_leader(const char *text, HostPort *leader, Error *error) {
    return (net_parse(text, leader) && *leader->host && leader->port > 0 &&
            (text[0] == '[' || !strchr(leader->host, ':'))) ||
           fail(error, ERROR_INVALID, "\"cluster.leader\" must be HOST:PORT or [IPV6]:PORT, not \"%s\"",
                text);
}

bool address_check(const char *address, Error *error) {
    return parse_leader(address, &(HostPort){0}, error);
}

static int give_up(int socket, Error *error) {
    error_set(error, ERROR_UNAVAILABLE, "%m");
    descriptor_close(&socket);
    return -1;
}

static int listen_on(const struct addrinfo *place, Error *error) {
    int listener = net_listen(place->ai_addr, place->ai_addrlen, SOCK_NONBLOCK);
    if (listener < 0)
        return give_up(listener, error);
    /* A follower speaks first, so its connection arrives together with its proof of the secret. */
    net_set_option(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, DEFER_S);
    return listener;
}

int address_listen(const char *address, Error *error) {
    HostPort leader;
    if (!parse_leader(address, &leader, error))
        return -1;
    AUTO_ADDRESSES *literal = net_look_up(&leader, AI_NUMERICHOST, error);
    if (literal)
        return listen_on(literal, error);

    /* The second is for a kernel without IPv6. */
    const HostPort wildcards[] = {{"::", leader.port}, {"0.0.0.0", leader.port}};
    int listener = -1;
    for (size_t i = 0; i < COUNT_OF(wildcards) && listener < 0; i++) {
        AUTO_ADDRESSES *any = net_look_up(&wildcards[i], AI_NUMERICHOST, error);
        listener = any ? listen_on(any, error) : -1;
    }
    return listener;
}

int address_connect(const char *address, unsigned attempt, Error *error) {
    HostPort leader;
    AUTO_ADDRESSES *found = parse_leader(address, &leader, error) ? net_look_up(&leader, 0, error) : NULL;
    if (!found)
        return -1;
    unsigned count = 1;
    for (const struct addrinfo *other = found->ai_next; other; other = other->ai_next)
        count++;
    const struct addrinfo *place = found;
    for (unsigned i = 0; i < attempt % count && place->ai_next; i++)
        place = place->ai_next;

    int connection = socket(place->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (connection < 0 ||
        (connect(connection, place->ai_addr, place->ai_addrlen) < 0 && errno != EINPROGRESS))
        return give_up(connection, error);
    net_set_option(connection, IPPROTO_TCP, TCP_NODELAY, true);
    return connection;
}

int address_accept(int listener, Origin *origin) {
    struct sockaddr_storage from;
    socklen_t length = sizeof from;
    int connection = accept4(listener, (struct sockaddr *)&from, &length, SOCK_NONBLOCK | SOCK_CLOEXEC);
    *origin = (Origin){"?"};
    if (connection < 0)
        return -1;
    net_set_option(connection, IPPROTO_TCP, TCP_NODELAY, true);
    getnameinfo((struct sockaddr *)&from, length, origin->text, sizeof origin->text, NULL, 0, NI_NUMERICHOST);
    return connection;
}

void address_set_patience(int connection, double seconds) {
    net_set_option(connection, IPPROTO_TCP, TCP_USER_TIMEOUT, (int)(seconds * 1000));
}
