/* The request log's line, in logfmt. */
#include "api/request_log.h"

#include <ctype.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "api/dialects/json_writer.h"

enum {
    STATUS_CLIENT_LEFT = 499, /* nginx's */
    PIPE_RESERVE_BYTES = 16 << 10,
};

/* Clients decide how many of these lines there are, so the loop must not wait for a reader that has stopped.
 * Nor may they fill a pipe, which would hold up the entries that cannot be dropped. */
static bool log_has_room(void) {
    int capacity = fcntl(STDERR_FILENO, F_GETPIPE_SZ), unread = 0;
    if (capacity > 0 && ioctl(STDERR_FILENO, FIONREAD, &unread) == 0)
        return unread <= MAX(capacity - PIPE_RESERVE_BYTES, 0);
    return poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, 0) == 1;
}

/* Whatever could pass for another field is quoted, as in JSON. An empty value has no field. */
static void add_text(Buffer *line, const char *name, const char *value) {
    if (!value || !*value)
        return;
    bool is_plain = true;
    for (const char *at = value; *at; at++)
        is_plain &= isalnum((unsigned char)*at) || strchr("-_./:@+", *at);
    buffer_printf(line, " %s=", name);
    if (is_plain)
        buffer_append_string(line, value);
    else
        json_write_string(line, value);
}

static void add_seconds(Buffer *line, const char *name, double seconds) {
    if (seconds >= 0)
        buffer_printf(line, " %s=%.3f", name, seconds);
}

bool request_log_write(const HttpHead *head, const HttpEnding *ending, const Usage *usage) {
    if (!log_has_room())
        return false;
    AUTO_BUFFER line = {0};
    add_text(&line, "id", head->id);
    add_text(&line, "key", head->key_name);
    add_text(&line, "method", head->method);
    add_text(&line, "route", head->path);
    buffer_printf(&line, " status=%d", ending->status ? ending->status : STATUS_CLIENT_LEFT);
    add_text(&line, "error", ending->is_cut_off ? "disconnected" : ending->error_code);
    if (usage && usage->has_tokens) {
        buffer_printf(&line, " prompt_tokens=%zu cached_tokens=%zu output_tokens=%zu", usage->prompt,
                      usage->cached, usage->output);
        buffer_printf(&line, " drafted_tokens=%zu accepted_tokens=%zu", usage->drafted, usage->accepted);
        add_seconds(&line, "queue_s", usage->queue_s);
        add_seconds(&line, "first_token_s", usage->first_token_s);
    }
    add_seconds(&line, "total_s", clock_seconds() - head->arrived);
    if (usage)
        buffer_printf(&line, " restarts=%ju", (uintmax_t)usage->restarts);
    log_info("request%s", line.data);
    return true;
}
