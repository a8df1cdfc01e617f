/* TCP sockets for the leader's address, which is HOST:PORT or [IPV6]:PORT. All are nonblocking, and -1 is a
 * failure. Looking up a name may block. */
#pragma once

#include <netinet/in.h>

#include "tpd/base.h"

bool address_check(const char *address, Error *error);
/* A name stands for all of this host's addresses, since a host often knows its own name as a loopback one. */
int address_listen(const char *address, Error *error);
/* Begins to connect. Successive attempts go through a name's addresses. */
int address_connect(const char *address, unsigned attempt, Error *error);

typedef struct Origin {
    char text[INET6_ADDRSTRLEN];
} Origin;

int address_accept(int listener, Origin *origin);
/* The connection ends when what it has sent goes unacknowledged for so long. 0 is the kernel's own limit. */
void address_set_patience(int connection, double seconds);
