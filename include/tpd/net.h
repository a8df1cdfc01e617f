/* Addresses and listening sockets, for the HTTP server and the cluster. Part of `base`. Any thread. */
#pragma once

#include <netdb.h>

#include "tpd/base.h"

typedef struct HostPort {
    char host[256]; /* without brackets; may be empty */
    uint16_t port;
} HostPort;

/* Reads "HOST:PORT" or "[IPV6]:PORT". The port is what follows the last colon. */
bool net_parse(const char *text, HostPort *address);

/* The addresses of a host, or NULL. `flags` are getaddrinfo()'s. Looking up a name may block. */
struct addrinfo *net_look_up(const HostPort *address, int flags, Error *error);
void net_free_addresses(struct addrinfo **addresses);
#define AUTO_ADDRESSES CLEANUP(net_free_addresses) struct addrinfo

/* A listening stream socket, or -1 with errno set. One for IPv6 takes IPv4 too. `flags` are socket()'s. */
int net_listen(const struct sockaddr *address, socklen_t length, int flags);
/* For options whose absence does no harm. */
void net_set_option(int socket, int level, int name, int value);
