/* What the leader and the followers do alike while the group forms. */
#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>

#include "cluster/cluster.h"

/* Raise it with any change to what the messages or the engine's orders mean. */
enum {
    PROTOCOL = 1,
    LOG_EVERY_S = 2
};

void forming_show(Forming *forming, int joined, const char *status) {
    Cluster *cluster = forming->cluster;
    pthread_mutex_lock(&cluster->mutex);
    cluster->joined = joined;
    pthread_mutex_unlock(&cluster->mutex);

    if (strcmp(buffer_string(&forming->status), status) != 0) {
        supervisor_set_status(cluster->supervisor, "%s", status);
        buffer_truncate(&forming->status, 0);
        buffer_append_string(&forming->status, status);
        forming->is_logged = false;
    }
    /* Strangers can change the status, and must not be able to fill the log. */
    if (!forming->is_logged && clock_seconds() >= forming->log_due) {
        log_info("%s", status);
        forming->is_logged = true;
        forming->log_due = clock_seconds() + LOG_EVERY_S;
    }
}

bool forming_goes_on(const Forming *forming) {
    Supervisor *supervisor = forming->cluster->supervisor;
    progress_tick(supervisor_engine_progress(supervisor));
    return !atomic_load(forming->cancelled) && !fault_is_raised(supervisor_fault(supervisor));
}

static json_t *introduce(const Config *config, json_t *terms, const DeviceList *devices) {
    AUTO_FREE char *layout = string_format("%d, %s-endian, %zu/%zu/%zu", PROTOCOL,
                                           __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? "big" : "little",
                                           sizeof(Pulse), sizeof(Agreement), sizeof(Step));
    json_t *all = json_pack("{ss ss si ss si sf}", "the version of tpd", TPD_VERSION, "the protocol", layout,
                            "cluster.hosts", config->cluster.hosts, "the kind of device",
                            devices->names[0].kind == DEVICE_CUDA ? "cuda" : "cpu", "the number of devices",
                            devices->count, "watchdog.stall_timeout_s", config->watchdog.stall_timeout_s);
    json_object_update(all, terms);

    json_t *ordinals = json_array();
    for (int i = 0; i < devices->count; i++)
        json_array_append_new(ordinals, json_integer(devices->names[i].index));
    struct utsname host = {0};
    uname(&host);
    return json_pack("{si so so so}", "host", config->cluster.host, "name",
                     json_text(host.nodename, strlen(host.nodename)), "devices", ordinals, "terms", all);
}

static void settle(Forming *forming, DeviceList *devices) {
    Cluster *cluster = forming->cluster;
    Group *group = &cluster->group;
    group->host_ranks = devices->count;
    devices->count = 0;
    for (int host = 0; host < group->hosts; host++) {
        const json_t *member = json_array_get(json_member(forming->welcome, "members"), host);
        snprintf(group->members[host].name, sizeof group->members[host].name, "%s",
                 json_member_string(member, "name") ?: "?");
        for (int i = 0; i < group->host_ranks; i++) {
            int ordinal = (int)json_integer_value(json_array_get(json_member(member, "devices"), i));
            devices->names[devices->count++] = (DeviceName){devices->names[0].kind, ordinal};
        }
        cluster->channels[host] = forming->channels[host];
    }
    snprintf(cluster->label, sizeof cluster->label, "%s",
             json_member_string(forming->welcome, "group") ?: "?");
    cluster->joined = group->hosts;
    group->state = CLUSTER_FORMED;
}

bool cluster_form(Cluster *cluster, json_t *terms, DeviceList *devices, const atomic_bool *cancelled,
                  Error *error) {
    const Config *config = cluster->config;
    json_auto_t *hello = introduce(config, terms, devices);
    Forming forming = {.cluster = cluster, .hello = hello, .cancelled = cancelled};
    pthread_mutex_lock(&cluster->mutex);
    cluster->group.state = CLUSTER_WAITING;
    pthread_mutex_unlock(&cluster->mutex);

    bool has_formed = config->cluster.host == LEADER ? forming_lead(&forming) : forming_follow(&forming);
    buffer_free(&forming.status);
    if (!has_formed)
        return fail(error, ERROR_UNAVAILABLE, "asked to stop while waiting for the other hosts");

    pthread_mutex_lock(&cluster->mutex);
    settle(&forming, devices);
    pthread_mutex_unlock(&cluster->mutex);
    json_decref(forming.welcome);
    log_info("group %s has formed, of %d hosts and %d ranks; this is host %d", cluster->label,
             config->cluster.hosts, devices->count, config->cluster.host);
    return true;
}
