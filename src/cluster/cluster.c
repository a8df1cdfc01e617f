/* A group that has formed: the thread that listens to the other hosts, and what this host says to them.
 *
 * Whoever has something to say writes it to the socket at once. The thread sends the pulses, reads, and
 * finishes any write that did not fit. group.c decides what it all means. */
#include "cluster/cluster.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "cluster/address.h"

/* How long the fault path may wait for the mutex. Without the farewell, the others find this host lost. */
static const long FAREWELL_PATIENCE_NS = 250000000;

/* ---- With the mutex held */

static void broadcast(Cluster *cluster, MessageKind kind, const void *bytes, size_t length) {
    for (int host = 0; host < cluster->group.hosts; host++) {
        Channel *channel = cluster->channels[host];
        if (!channel)
            continue;
        channel_send(channel, kind, bytes, length);
        if (kind != MESSAGE_PULSE && (channel_interest(channel).events & POLLOUT))
            eventfd_write(cluster->nudge, 1);
    }
}

static void bid_farewell(Cluster *cluster, MessageKind kind, int cause, int rank, const char *message) {
    Farewell farewell = {.cause = cause, .rank = rank};
    snprintf(farewell.message, sizeof farewell.message, "%s", message);
    broadcast(cluster, kind, &farewell, sizeof farewell);
}

/* Returns whether there was more than pulses. */
static bool listen_to(Cluster *cluster, int host, double elapsed_s) {
    Channel *channel = cluster->channels[host];
    uint64_t received = channel_received(channel);
    Error error;
    bool is_open = channel_advance(channel, &error), has_news = false;
    for (Message message; channel_next(channel, &message);) {
        group_receive(&cluster->group, host, &message);
        has_news |= message.kind != MESSAGE_PULSE;
    }
    group_pass_time(&cluster->group, host, elapsed_s, channel_received(channel) > received);
    if (!is_open) {
        group_lose(&cluster->group, host, error.message);
        channel_free(channel);
        cluster->channels[host] = NULL;
    }
    return has_news;
}

/* ---- The thread */

/* Listens to every host, and says what to wait for next. */
static void take_turn(Cluster *cluster, double elapsed_s, bool is_pulse_due, struct pollfd *interests) {
    Group *group = &cluster->group;
    pthread_mutex_lock(&cluster->mutex);
    ClusterState before = group->state;
    if (is_pulse_due) {
        Pulse pulse = group_pulse(group);
        broadcast(cluster, MESSAGE_PULSE, &pulse, sizeof pulse);
    }
    bool has_news = false;
    for (int host = 0; host < group->hosts; host++) {
        has_news |= cluster->channels[host] && listen_to(cluster, host, elapsed_s);
        const Channel *channel = cluster->channels[host];
        interests[host] = channel ? channel_interest(channel) : (struct pollfd){.fd = -1};
    }
    bool has_changed = group->state != before;
    pthread_mutex_unlock(&cluster->mutex);

    if (has_changed)
        cluster->owner.wake(cluster->owner.context);
    if (has_news) {
        pthread_cond_signal(&cluster->news);
        cluster->engine.wake(cluster->engine.context);
    }
}

static void *run_links(void *argument) {
    Cluster *cluster = argument;
    int hosts = cluster->group.hosts;
    double time = clock_seconds(), due = time;
    while (!atomic_load(&cluster->should_end)) {
        struct pollfd interests[MAX_HOSTS + 1];
        double now = clock_seconds();
        take_turn(cluster, now - time, now >= due, interests);
        if (now >= due)
            due = now + group_pulse_interval(&cluster->group);
        time = now;

        interests[hosts] = (struct pollfd){.fd = cluster->nudge, .events = POLLIN};
        poll(interests, hosts + 1, (int)((due - now) * 1000) + 1);
        if (interests[hosts].revents)
            eventfd_read(cluster->nudge, &(eventfd_t){0});
    }
    return NULL;
}

/* This comes before the aborts, so the others hear the cause before they feel its effects. */
static void report_fault(void *context) {
    Cluster *cluster = context;
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_nsec += FAREWELL_PATIENCE_NS;
    limit = (struct timespec){limit.tv_sec + limit.tv_nsec / 1000000000, limit.tv_nsec % 1000000000};
    if (pthread_mutex_timedlock(&cluster->mutex, &limit) != 0)
        return;
    const Fault *fault = cluster->group.fault;
    bid_farewell(cluster, MESSAGE_FAULT, (int)fault->cause, fault->rank, fault->message);
    pthread_mutex_unlock(&cluster->mutex);
}

/* ---- Start and end */

bool cluster_check(const Config *config, Error *error) {
    if (!address_check(config->cluster.leader, error))
        return false;
    if (!config->cluster.secret_file)
        return true; /* the unit passes it as a credential */
    Secret *secret = secret_read(config->cluster.secret_file, error);
    bool is_sound = secret != NULL;
    secret_free(secret);
    return is_sound;
}

bool cluster_has_secret(const Config *config, Error *error) {
    return config->cluster.secret_file ||
           fail(error, ERROR_INVALID,
                "several hosts need a shared secret; set \"cluster.secret_file\", or under systemd "
                "create /etc/tpd/cluster-secret");
}

static bool prepare(Cluster *cluster, Error *error) {
    const Config *config = cluster->config;
    if (cluster->nudge < 0)
        return fail(error, ERROR_UNAVAILABLE, "cannot make an eventfd: %m");
    if (!address_check(config->cluster.leader, error))
        return false;
    if (!cluster_has_secret(config, error))
        return false;
    cluster->secret = secret_read(config->cluster.secret_file, error);
    return cluster->secret != NULL;
}

Cluster *cluster_new(const Config *config, Supervisor *supervisor, void (*wake)(void *context), void *context,
                     Error *error) {
    Cluster *cluster = allocate(1, sizeof *cluster);
    *cluster = (Cluster){
        .config = config,
        .supervisor = supervisor,
        .owner = {wake, context},
        .nudge = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC),
        .group = {.host = config->cluster.host,
                  .hosts = config->cluster.hosts,
                  .start_timeout_s = config->watchdog.start_timeout_s,
                  .stall_timeout_s = config->watchdog.stall_timeout_s,
                  .fault = supervisor_fault(supervisor)},
        .joined = 1,
    };
    pthread_mutex_init(&cluster->mutex, NULL);
    condition_init(&cluster->news);
    if (!prepare(cluster, error)) {
        cluster_free(cluster);
        return NULL;
    }
    supervisor_on_fault(supervisor, report_fault, cluster);
    return cluster;
}

bool cluster_watch(Cluster *cluster, Progress *const *ranks, void (*wake)(void *context), void *context,
                   Error *error) {
    for (int rank = 0; rank < cluster->group.hosts * cluster->group.host_ranks; rank++)
        cluster->group.ranks[rank] = ranks[rank];
    cluster->engine = (Waker){wake, context};
    cluster->has_thread = thread_start(&cluster->thread, "cluster", run_links, cluster, error);
    return cluster->has_thread;
}

void cluster_stop(Cluster *cluster) {
    if (!cluster || !cluster->has_thread)
        return;
    atomic_store(&cluster->should_end, true);
    eventfd_write(cluster->nudge, 1);
    pthread_join(cluster->thread, NULL);
}

void cluster_free(Cluster *cluster) {
    if (!cluster)
        return;
    for (int host = 0; host < MAX_HOSTS; host++)
        channel_free(cluster->channels[host]);
    secret_free(cluster->secret);
    descriptor_close(&cluster->nudge);
    buffer_free(&cluster->group.orders);
    free(cluster);
}

/* ---- The other threads' calls. Each holds the mutex from start to end. */

static Cluster *lock(Cluster *cluster) {
    pthread_mutex_lock(&cluster->mutex);
    return cluster;
}

static void unlock(Cluster **cluster) {
    pthread_mutex_unlock(&(*cluster)->mutex);
}

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it is a declaration */
#define LOCKED(cluster) __attribute__((unused)) CLEANUP(unlock) Cluster *locked = lock(cluster)

ClusterState cluster_state(Cluster *cluster, Error *reason) {
    LOCKED(cluster);
    if (reason && cluster->group.state > CLUSTER_FORMED)
        *reason = cluster->group.reason;
    return cluster->group.state;
}

json_t *cluster_report(Cluster *cluster) {
    LOCKED(cluster);
    const Group *group = &cluster->group;
    json_t *members = json_array();
    for (int host = 0; *cluster->label && host < group->hosts; host++) {
        const char *name = group->members[host].name;
        json_array_append_new(members,
                              json_pack("{si so si}", "host", host, "name", json_text(name, strlen(name)),
                                        "first_rank", host * group->host_ranks));
    }
    return json_pack("{si si si ss? so}", "host", group->host, "hosts", group->hosts, "joined",
                     cluster->joined, "group", *cluster->label ? cluster->label : NULL, "members", members);
}

bool cluster_meet(Cluster *cluster, Agreement *agreement, const atomic_bool *cancelled, Error *error) {
    LOCKED(cluster);
    Group *group = &cluster->group;
    if (group->host != LEADER)
        broadcast(cluster, MESSAGE_MEET, agreement, sizeof *agreement);
    /* A host that is late has a watchdog of its own, and one that is gone falls silent. */
    while (!group_agree(group, agreement)) {
        if (fault_is_raised(group->fault))
            return fail(error, ERROR_FAULT, "%s", group->fault->message);
        if (atomic_load(cancelled))
            return fail(error, ERROR_UNAVAILABLE, "asked to stop while starting");
        progress_tick(supervisor_engine_progress(cluster->supervisor));
        condition_wait(&cluster->news, &cluster->mutex, group_pulse_interval(group));
    }
    if (group->host == LEADER)
        broadcast(cluster, MESSAGE_MEET, agreement, sizeof *agreement);
    return true;
}

void cluster_serve(Cluster *cluster, uint64_t tasks) {
    LOCKED(cluster);
    group_serve(&cluster->group, tasks);
}

void cluster_order(Cluster *cluster, const Buffer *order) {
    LOCKED(cluster);
    broadcast(cluster, MESSAGE_ORDER, order->data, order->length);
}

void cluster_take_orders(Cluster *cluster, Buffer *orders) {
    buffer_truncate(orders, 0);
    LOCKED(cluster);
    Buffer taken = cluster->group.orders;
    cluster->group.orders = *orders;
    *orders = taken;
}

void cluster_confirm(Cluster *cluster, uint64_t task, uint64_t digest) {
    LOCKED(cluster);
    broadcast(cluster, MESSAGE_CONFIRM, &(Confirmation){task, digest}, sizeof(Confirmation));
}

uint64_t cluster_confirmed(Cluster *cluster) {
    LOCKED(cluster);
    return group_confirmed(&cluster->group);
}

int cluster_dissenter(Cluster *cluster, uint64_t task, uint64_t digest) {
    LOCKED(cluster);
    return group_dissenter(&cluster->group, task, digest);
}

void cluster_ask_to_drain(Cluster *cluster) {
    LOCKED(cluster);
    broadcast(cluster, MESSAGE_DRAIN, "", 0);
}

void cluster_leave(Cluster *cluster, const char *reason) {
    LOCKED(cluster);
    /* After a fault the others must hear of that instead, and record it. */
    if (cluster->group.state < CLUSTER_FORMED || fault_is_raised(cluster->group.fault))
        return;
    bid_farewell(cluster, MESSAGE_LEAVE, 0, NO_RANK, reason);
    cluster->group.state = CLUSTER_DISBANDED;
}
