/* What the kernel knows about a client's socket: above all, how far a process got that was killed inside a
 * read or a write. */
#pragma once

#include "tpd/base.h"

bool http_socket_is_tcp(int socket);
/* The client has closed its end, whether or not there are bytes left to read. */
bool http_socket_hung_up(int socket);

/* All the bytes ever written to a TCP socket. A Unix socket keeps no such count. */
bool http_socket_bytes_written(int socket, uint64_t *written);
/* All the bytes ever read from a TCP socket whose client is still there. */
bool http_socket_bytes_read(int socket, uint64_t *read);

/* A Unix socket does have a number that each read counts down: its peek offset. Peek only at zero. */
void http_socket_set_countdown(int socket, int bytes);
bool http_socket_countdown(int socket, uint64_t *bytes);
