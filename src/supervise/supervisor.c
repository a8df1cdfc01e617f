/* The Supervisor's public face: its start and end, what the daemon tells it, and what it reports. */
#include "supervise/supervisor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <systemd/sd-daemon.h>

#include "supervise/incident.h"

/* ---- What the previous process left */

static void explain_death(Buffer *message, const RunRecord *record, Death death) {
    buffer_printf(message, "process %d ", record->pid);
    if (death == DEATH_WATCHDOG_HANG)
        buffer_append_string(message, "was killed after its watchdog thread had stopped");
    else if (death == DEATH_CRASH)
        buffer_printf(message, "crashed with signal %d (%s)", record->outcome.detail,
                      strsignal(record->outcome.detail));
    else
        buffer_append_string(message,
                             "ended without a word: by SIGKILL, the out-of-memory killer or a power loss");
}

static void record_death(const char *state_dir, const RunRecord *record, Death death) {
    AUTO_BUFFER message = {0};
    explain_death(&message, record, death);
    IncidentHeading heading = {
        .pid = record->pid,
        .listen = record->listen,
        .cause = marker_death_name(death),
        .blame = death == DEATH_WATCHDOG_HANG ? "watchdog" : "unknown",
        .rank = NO_RANK,
        .message = message.data,
    };
    clock_gettime(CLOCK_REALTIME, &heading.time);
    json_auto_t *incident = incident_new(&heading);
    incident_log(state_dir, incident);
    Error error;
    if (!incident_save(state_dir, incident, &error))
        log_warning("%s", error.message);
}

/* A daemon that cannot keep records still serves. */
static void open_state(Supervisor *supervisor) {
    const Config *config = supervisor->config;
    const char *listen = config->listen ? config->listen : "";
    Marker *marker = &supervisor->marker;
    marker->file = -1;
    snprintf(marker->current.listen, sizeof marker->current.listen, "%s", listen);

    Error error;
    if (config->state_dir && marker_open(marker, config->state_dir, listen, &error))
        supervisor->state_dir = config->state_dir;
    else if (config->state_dir)
        log_warning("%s; incidents will be only in the log", error.message);
    marker_catch_crashes(marker, &supervisor->fault);

    Death death;
    if (supervisor->state_dir && marker_shows_death(&marker->previous, &death))
        record_death(supervisor->state_dir, &marker->previous, death);
    supervisor->incidents =
        supervisor->state_dir ? incident_load_latest(supervisor->state_dir) : json_array();
}

void supervisor_keep_ending(Supervisor *supervisor, _Atomic uint64_t *word) {
    marker_mirror(&supervisor->marker, word);
}

Ending supervisor_previous_ending(const Supervisor *supervisor) {
    const RunRecord *previous = &supervisor->marker.previous;
    Death death;
    if (marker_shows_death(previous, &death))
        return death == DEATH_CRASH ? ENDING_CRASH : ENDING_KILLED;
    if (previous->outcome.state != RUN_FAULT)
        return ENDING_CLEAN;
    return casts_doubt_on_devices(previous->outcome.detail) ? ENDING_DEVICE_FAULT : ENDING_FAULT;
}

/* ---- Start and end */

static void supervisor_free(Supervisor *supervisor) {
    marker_close(&supervisor->marker);
    for (int rank = 0; rank < supervisor->rank_count; rank++)
        free(supervisor->ranks[rank].progress);
    json_decref(supervisor->incidents);
    json_decref(supervisor->versions);
    pthread_mutex_destroy(&supervisor->mutex);
    free(supervisor);
}

Supervisor *supervisor_start(const Config *config, Error *error) {
    Supervisor *supervisor = allocate(1, sizeof *supervisor);
    supervisor->config = config;
    pthread_mutex_init(&supervisor->mutex, NULL);
    struct utsname host = {0};
    uname(&host);
    supervisor->versions = json_pack("{ss ss}", "tpd", TPD_VERSION, "kernel", host.release);
    open_state(supervisor);

    if (deadline_start(&supervisor->deadline, error)) {
        if (watchdog_start(supervisor, error))
            return supervisor;
        deadline_cancel(&supervisor->deadline);
    }
    supervisor_free(supervisor);
    return NULL;
}

void supervisor_stop(Supervisor *supervisor) {
    if (!supervisor)
        return;
    watchdog_stop(supervisor);
    if (fault_is_raised(&supervisor->fault))
        fault_path_run(supervisor);
    marker_close(&supervisor->marker); /* while the deadline still bounds the disk */
    deadline_cancel(&supervisor->deadline);
    supervisor_free(supervisor);
}

void supervisor_hand_over(Supervisor *supervisor, int exit_code) {
    if (fault_is_raised(&supervisor->fault))
        fault_path_run(supervisor);
    deadline_arm(&supervisor->deadline, 0.5, exit_code);
    marker_set_outcome(&supervisor->marker, RUN_CLEAN, 0);
    deadline_exit(&supervisor->deadline);
}

/* ---- What is watched */

Fault *supervisor_fault(Supervisor *supervisor) {
    return &supervisor->fault;
}

Progress *supervisor_loop_progress(Supervisor *supervisor) {
    return &supervisor->loop;
}

Progress *supervisor_engine_progress(Supervisor *supervisor) {
    return &supervisor->engine;
}

Progress *supervisor_add_rank(Supervisor *supervisor, int host, DeviceName device) {
    Progress *progress = aligned_alloc(PROGRESS_ALIGNMENT, PROGRESS_ALIGNMENT);
    pthread_mutex_lock(&supervisor->mutex);
    int rank = atomic_load(&supervisor->rank_count);
    if (!progress || rank == MAX_RANKS)
        abort();
    memset(progress, 0, PROGRESS_ALIGNMENT);
    supervisor->ranks[rank].host = host;
    supervisor->ranks[rank].device = device;
    supervisor->ranks[rank].progress = progress;
    atomic_store(&supervisor->rank_count, rank + 1);
    pthread_mutex_unlock(&supervisor->mutex);
    return progress;
}

void supervisor_note_card(Supervisor *supervisor, int rank, const char *uuid, const char *pci_address) {
    WatchedRank *watched = &supervisor->ranks[rank];
    snprintf(watched->uuid, sizeof watched->uuid, "%s", uuid);
    snprintf(watched->pci_address, sizeof watched->pci_address, "%s", pci_address);
    atomic_store(&watched->has_card, true);
}

void supervisor_watch_comm(Supervisor *supervisor, int rank, Comm *comm) {
    atomic_store(&supervisor->ranks[rank].comm, comm);
}

/* Each end is read before its beginning, so that a copy never shows more ended than begun. */
static Counters copy_counters(const Progress *progress) {
    Counters counters;
    counters.finished = atomic_load(&progress->finished);
    counters.begun = atomic_load(&progress->begun);
    counters.left = atomic_load(&progress->left);
    counters.entered = atomic_load(&progress->entered);
    counters.ticks = atomic_load(&progress->ticks);
    return counters;
}

Snapshot supervisor_snapshot(const Supervisor *supervisor) {
    bool was_ready = atomic_load(&supervisor->was_ready);
    Stage running_stage = was_ready ? STAGE_SERVING : STAGE_STARTING;
    Snapshot snapshot = {
        .stage = atomic_load(&supervisor->is_stopping) ? STAGE_STOPPING : running_stage,
        .was_ready = was_ready,
        .loop = copy_counters(&supervisor->loop),
        .engine = copy_counters(&supervisor->engine),
        .rank_count = atomic_load(&supervisor->rank_count),
    };
    for (int rank = 0; rank < snapshot.rank_count; rank++)
        snapshot.ranks[rank] = copy_counters(supervisor->ranks[rank].progress);
    return snapshot;
}

void supervisor_on_fault(Supervisor *supervisor, void (*wake)(void *context), void *context) {
    pthread_mutex_lock(&supervisor->mutex);
    size_t count = atomic_load(&supervisor->sleeper_count);
    if (count == COUNT_OF(supervisor->sleepers))
        abort();
    supervisor->sleepers[count] = (Sleeper){wake, context};
    atomic_store(&supervisor->sleeper_count, count + 1);
    pthread_mutex_unlock(&supervisor->mutex);
}

void supervisor_clients_told(Supervisor *supervisor) {
    atomic_store(&supervisor->clients_are_told, true);
}

void supervisor_drill_watchdog_hang(Supervisor *supervisor) {
    atomic_store(&supervisor->watchdog.drill_hang, true);
}

/* ---- What systemd is told */

bool supervisor_under_systemd(void) {
    return getenv("NOTIFY_SOCKET") != NULL;
}

void supervisor_set_status(Supervisor *supervisor, const char *format, ...) {
    char status[sizeof supervisor->status];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(status, sizeof status, format, arguments);
    va_end(arguments);
    status[strcspn(status, "\n")] = '\0'; /* a second line would be a second command */

    pthread_mutex_lock(&supervisor->mutex);
    memcpy(supervisor->status, status, sizeof status);
    pthread_mutex_unlock(&supervisor->mutex);
    sd_notifyf(0, "STATUS=%s", status);
}

void supervisor_ready(Supervisor *supervisor) {
    if (atomic_load(&supervisor->is_stopping))
        return;
    sd_notify(0, "READY=1"); /* before the first ping */
    atomic_store(&supervisor->was_ready, true);
}

void supervisor_stopping(Supervisor *supervisor, double bound_s, int exit_code) {
    deadline_arm(&supervisor->deadline, bound_s, exit_code);
    atomic_store(&supervisor->is_stopping, true);
    sd_notify(0, "STOPPING=1");
}

/* ---- Reports */

bool supervisor_is_healthy(Supervisor *supervisor) {
    return atomic_load(&supervisor->was_ready) && !atomic_load(&supervisor->is_stopping) &&
           !fault_is_raised(&supervisor->fault) && atomic_load(&supervisor->watchdog.sees_progress) &&
           !atomic_load(&supervisor->watchdog.is_silent);
}

void supervisor_note_version(Supervisor *supervisor, const char *part, const char *version) {
    pthread_mutex_lock(&supervisor->mutex);
    json_object_set_new(supervisor->versions, part, json_text(version, strlen(version)));
    pthread_mutex_unlock(&supervisor->mutex);
}

json_t *supervisor_versions(Supervisor *supervisor) {
    pthread_mutex_lock(&supervisor->mutex);
    json_t *versions = json_deep_copy(supervisor->versions);
    pthread_mutex_unlock(&supervisor->mutex);
    return versions;
}

void supervisor_describe_card(const Supervisor *supervisor, int rank, json_t *object) {
    const WatchedRank *watched = &supervisor->ranks[rank];
    if (!atomic_load(&watched->has_card))
        return;
    json_object_set_new(object, "uuid", json_string(watched->uuid));
    json_object_set_new(object, "pci_address", json_string(watched->pci_address));
}

json_t *supervisor_describe_ranks(const Supervisor *supervisor, const Snapshot *snapshot) {
    json_t *ranks = json_array();
    for (int rank = 0; rank < snapshot->rank_count; rank++) {
        const Counters *counters = &snapshot->ranks[rank];
        DeviceLabel device = device_label(supervisor->ranks[rank].device);
        json_t *entry = json_pack("{si ss}", "rank", rank, "device", device.text);
        supervisor_describe_card(supervisor, rank, entry);
        if (supervisor->config->cluster.hosts > 1)
            json_object_set_new(entry, "host", json_integer(supervisor->ranks[rank].host));
        json_object_set_new(entry, "steps_begun", json_integer((json_int_t)counters->begun));
        json_object_set_new(entry, "steps_finished", json_integer((json_int_t)counters->finished));
        json_object_set_new(entry, "collectives_entered", json_integer((json_int_t)counters->entered));
        json_object_set_new(entry, "collectives_left", json_integer((json_int_t)counters->left));
        json_array_append_new(ranks, entry);
    }
    return ranks;
}

/* Every cause is listed, so that a monitor sees its first occurrence as a rise from zero. */
static json_t *describe_faults(const RunRecord *record) {
    json_t *faults = json_object();
    for (FaultCause cause = 0; cause < FAULT_CAUSE_COUNT; cause++)
        json_object_set_new(faults, fault_cause_name(cause), json_integer((json_int_t)record->faults[cause]));
    for (Death death = 0; death < DEATH_COUNT; death++)
        json_object_set_new(faults, marker_death_name(death),
                            json_integer((json_int_t)record->deaths[death]));
    return faults;
}

json_t *supervisor_report(Supervisor *supervisor) {
    Snapshot snapshot = supervisor_snapshot(supervisor);
    const RunRecord *record = &supervisor->marker.current;
    json_t *report = json_object();
    json_object_set_new(report, "ranks", supervisor_describe_ranks(supervisor, &snapshot));
    json_object_set_new(report, "faults", describe_faults(record));
    json_object_set_new(report, "restarts", json_integer((json_int_t)record->restarts));
    json_object_set_new(report, "versions", supervisor_versions(supervisor));

    pthread_mutex_lock(&supervisor->mutex);
    json_object_set_new(report, "incidents", json_deep_copy(supervisor->incidents));
    json_object_set_new(report, "status", json_text(supervisor->status, strlen(supervisor->status)));
    pthread_mutex_unlock(&supervisor->mutex);
    return report;
}
