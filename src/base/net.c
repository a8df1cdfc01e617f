/* HOST:PORT, and the sockets that listen there. */
#include "tpd/net.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool net_parse(const char *text, HostPort *address) {
    const char *colon = strrchr(text, ':');
    if (!colon || !colon[1] || colon[1 + strspn(colon + 1, "0123456789")])
        return false;
    unsigned long port = strtoul(colon + 1, NULL, 10);
    int bracket = text[0] == '[' && colon[-1] == ']';
    size_t length = (size_t)(colon - text) - 2 * bracket;
    if (port > UINT16_MAX || length >= sizeof address->host)
        return false;
    *address = (HostPort){.port = (uint16_t)port};
    memcpy(address->host, text + bracket, length);
    return !strpbrk(address->host, "/[]");
}

struct addrinfo *net_look_up(const HostPort *address, int flags, Error *error) {
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = flags | AI_NUMERICSERV};
    char port[sizeof "65535"];
    snprintf(port, sizeof port, "%u", address->port);
    struct addrinfo *found;
    int status = getaddrinfo(*address->host ? address->host : NULL, port, &hints, &found);
    if (status == 0)
        return found;
    error_set(error, ERROR_UNAVAILABLE, "%s", gai_strerror(status));
    return NULL;
}

void net_free_addresses(struct addrinfo **addresses) {
    if (*addresses)
        freeaddrinfo(*addresses);
}

void net_set_option(int socket, int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
}

int net_listen(const struct sockaddr *address, socklen_t length, int flags) {
    int listener = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);
    if (listener < 0)
        return -1;
    net_set_option(listener, SOL_SOCKET, SO_REUSEADDR, true);
    if (address->sa_family == AF_INET6)
        net_set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, false);
    if (bind(listener, address, length) < 0 || listen(listener, SOMAXCONN) < 0) {
        int cause = errno;
        descriptor_close(&listener);
        errno = cause;
    }
    return listener;
}
