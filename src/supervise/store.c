/* The descriptors that systemd passes in and keeps. systemd acknowledges nothing and drops what does not fit
 * with only a line in its log, so the names in its store are mirrored and counted here. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <systemd/sd-daemon.h>

#include "tpd/supervise.h"

/* Before every name as systemd knows it. What comes without this comes from a socket unit. */
#define KEPT_PREFIX "kept."

enum {
    MAX_NAME_LENGTH = 200
};

typedef struct Passed {
    int descriptor; /* -1 once it is claimed */
    bool is_kept;   /* from the store, rather than from a socket unit */
    char *name;
} Passed;

struct Store {
    pthread_mutex_t mutex; /* held while systemd is told, so that it hears things in the mirror's order */
    Passed *passed;
    size_t passed_count;
    char **names; /* what systemd holds, in no order */
    size_t name_count;
    size_t names_allocated;
    size_t capacity;
    int probe; /* connected to systemd, only to ask whether its queue is full; or -1 */
};

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* systemd tells the capacity only from version 254 on; for older ones the unit repeats it. */
static size_t read_capacity(void) {
    const char *text = getenv("FDSTORE");
    if (!text)
        text = getenv("TPD_FDSTORE");
    if (!text || !supervisor_under_systemd())
        return 0;
    char *end;
    long capacity = strtol(text, &end, 10);
    return *end == '\0' && capacity > 0 ? (size_t)capacity : 0;
}

static int open_probe(void) {
    const char *path = getenv("NOTIFY_SOCKET");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = path ? strlen(path) : 0;
    if (length == 0 || length >= sizeof address.sun_path)
        return -1;
    memcpy(address.sun_path, path, length);
    if (path[0] == '@')
        address.sun_path[0] = '\0';
    int probe = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (probe >= 0 &&
        connect(probe, (struct sockaddr *)&address, offsetof(struct sockaddr_un, sun_path) + length) < 0)
        descriptor_close(&probe);
    return probe;
}

static void add_name(Store *store, const char *name) {
    store->names =
        array_reserve(store->names, &store->names_allocated, store->name_count + 1, sizeof *store->names);
    store->names[store->name_count++] = string_copy(name);
}

/* The name's index, or `name_count`. */
static size_t find_name(const Store *store, const char *name) {
    size_t index = 0;
    while (index < store->name_count && strcmp(store->names[index], name) != 0)
        index++;
    return index;
}

Store *store_open(void) {
    Store *store = allocate(1, sizeof *store);
    pthread_mutex_init(&store->mutex, NULL);
    store->capacity = read_capacity();
    store->probe = open_probe();

    char **names = NULL;
    int count = sd_listen_fds_with_names(true, &names);
    store->passed_count = MAX(count, 0);
    store->passed = allocate(store->passed_count, sizeof *store->passed);
    for (int i = 0; i < count; i++) {
        bool is_kept = starts_with(names[i], KEPT_PREFIX);
        const char *name = names[i] + (is_kept ? strlen(KEPT_PREFIX) : 0);
        store->passed[i] = (Passed){SD_LISTEN_FDS_START + i, is_kept, string_copy(name)};
        if (is_kept)
            add_name(store, name);
        free(names[i]);
    }
    free(names);
    return store;
}

void store_close(Store *store) {
    if (!store)
        return;
    for (size_t i = 0; i < store->passed_count; i++) {
        descriptor_close(&store->passed[i].descriptor);
        free(store->passed[i].name);
    }
    for (size_t i = 0; i < store->name_count; i++)
        free(store->names[i]);
    descriptor_close(&store->probe);
    free(store->passed);
    free(store->names);
    pthread_mutex_destroy(&store->mutex);
    free(store);
}

/* ---- What was passed */

static bool is_unclaimed(const Passed *passed, const char *prefix) {
    return passed->descriptor >= 0 && passed->is_kept && starts_with(passed->name, prefix);
}

static int take(Passed *passed) {
    int descriptor = passed->descriptor;
    passed->descriptor = -1;
    return descriptor;
}

int store_claim(Store *store, const char *prefix, Buffer *name) {
    int descriptor = -1;
    pthread_mutex_lock(&store->mutex);
    for (size_t i = 0; i < store->passed_count && descriptor < 0; i++) {
        Passed *passed = &store->passed[i];
        if (!is_unclaimed(passed, prefix))
            continue;
        descriptor = take(passed);
        if (name) {
            buffer_truncate(name, 0);
            buffer_append_string(name, passed->name);
        }
    }
    pthread_mutex_unlock(&store->mutex);
    return descriptor;
}

/* systemd passes a socket unit's descriptors before the stored ones. */
int store_claim_listener(Store *store, bool *from_socket_unit) {
    int descriptor = -1;
    pthread_mutex_lock(&store->mutex);
    for (size_t i = 0; i < store->passed_count && descriptor < 0; i++) {
        Passed *passed = &store->passed[i];
        if (passed->descriptor < 0 || sd_is_socket(passed->descriptor, AF_UNSPEC, SOCK_STREAM, true) <= 0)
            continue;
        descriptor = take(passed);
        *from_socket_unit = !passed->is_kept;
    }
    pthread_mutex_unlock(&store->mutex);
    return descriptor;
}

/* ---- What systemd keeps */

/* systemd files a descriptor with a bad name under "stored", where it could not be found again. */
static bool is_valid_name(const char *name) {
    for (const char *at = name; *at; at++)
        if (*at < ' ' || *at > '~' || *at == ':')
            return false;
    return strlen(name) <= MAX_NAME_LENGTH;
}

bool store_is_busy(const Store *store) {
    return store->probe >= 0 && poll(&(struct pollfd){.fd = store->probe, .events = POLLOUT}, 1, 0) == 0;
}

bool store_put(Store *store, const char *name, int descriptor) {
    pthread_mutex_lock(&store->mutex);
    bool is_stored = store->name_count < store->capacity && is_valid_name(name) &&
                     find_name(store, name) == store->name_count;
    if (is_stored) {
        /* Without FDPOLL=0 systemd drops a descriptor that reports a hang-up or an error, behind our count.
         */
        AUTO_FREE char *message = string_format("FDSTORE=1\nFDPOLL=0\nFDNAME=" KEPT_PREFIX "%s", name);
        is_stored = sd_pid_notify_with_fds(0, false, message, &descriptor, 1) > 0;
    }
    if (is_stored)
        add_name(store, name);
    pthread_mutex_unlock(&store->mutex);
    return is_stored;
}

/* If systemd cannot be told, the name stays counted: it still takes room there. */
static void remove_name(Store *store, const char *name) {
    size_t index = find_name(store, name);
    if (index == store->name_count ||
        sd_notifyf(false, "FDSTOREREMOVE=1\nFDNAME=" KEPT_PREFIX "%s", name) < 0)
        return;
    free(store->names[index]);
    store->names[index] = store->names[--store->name_count];
}

void store_remove(Store *store, const char *name) {
    pthread_mutex_lock(&store->mutex);
    remove_name(store, name);
    pthread_mutex_unlock(&store->mutex);
}

bool store_drop_unclaimed(Store *store, const char *prefix) {
    bool dropped = false;
    pthread_mutex_lock(&store->mutex);
    for (size_t i = 0; i < store->passed_count; i++) {
        Passed *passed = &store->passed[i];
        if (!is_unclaimed(passed, prefix))
            continue;
        descriptor_close(&passed->descriptor);
        remove_name(store, passed->name);
        dropped = true;
    }
    pthread_mutex_unlock(&store->mutex);
    return dropped;
}
