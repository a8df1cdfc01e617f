/* Questions for the kernel about a client's socket. */
#include "http/socket.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

enum {
    MAX_SAMPLES = 1000
};

bool http_socket_is_tcp(int socket) {
    int domain = AF_UNIX;
    getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
    return domain != AF_UNIX;
}

bool http_socket_hung_up(int socket) {
    struct pollfd question = {.fd = socket, .events = POLLRDHUP};
    return poll(&question, 1, 0) > 0;
}

static bool read_info(int socket, struct tcp_info *info) {
    socklen_t length = sizeof *info;
    return getsockopt(socket, IPPROTO_TCP, TCP_INFO, info, &length) == 0 &&
           length >= offsetof(struct tcp_info, tcpi_bytes_received) + sizeof info->tcpi_bytes_received;
}

/* The counters and a queue's length take separate calls, and a packet may arrive between them. They belong
 * together only if the counters are the same before and after. */
static bool sample(int socket, unsigned long queue, struct tcp_info *info, int *queued) {
    for (int i = 0; i < MAX_SAMPLES; i++) {
        struct tcp_info after;
        if (!read_info(socket, info) || ioctl(socket, queue, queued) < 0 || !read_info(socket, &after))
            return false;
        if (info->tcpi_bytes_acked == after.tcpi_bytes_acked &&
            info->tcpi_bytes_received == after.tcpi_bytes_received)
            return true;
    }
    return false;
}

bool http_socket_bytes_written(int socket, uint64_t *written) {
    struct tcp_info info;
    int unacknowledged;
    if (!sample(socket, SIOCOUTQ, &info, &unacknowledged))
        return false;
    *written = info.tcpi_bytes_acked + unacknowledged;
    return true;
}

bool http_socket_bytes_read(int socket, uint64_t *read) {
    struct tcp_info info;
    int unread;
    /* A FIN would count as a byte. */
    if (!sample(socket, SIOCINQ, &info, &unread) || http_socket_hung_up(socket))
        return false;
    *read = info.tcpi_bytes_received - unread;
    return true;
}

void http_socket_set_countdown(int socket, int bytes) {
    setsockopt(socket, SOL_SOCKET, SO_PEEK_OFF, &bytes, sizeof bytes);
}

bool http_socket_countdown(int socket, uint64_t *bytes) {
    int offset = -1;
    getsockopt(socket, SOL_SOCKET, SO_PEEK_OFF, &offset, &(socklen_t){sizeof offset});
    *bytes = offset;
    return offset >= 0;
}
