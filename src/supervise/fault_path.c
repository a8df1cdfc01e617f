/* From the fault flag to _exit(70).
 *
 * The deadline is armed first, so nothing after it needs to return. Whatever could block (each abort, the
 * disk, the log, NVML) runs on a thread of its own that may be lost, and holds up nothing but itself. */
#include <string.h>
#include <sysexits.h>
#include <unistd.h>

#include "supervise/gpu_state.h"
#include "supervise/incident.h"
#include "supervise/supervisor.h"

/* The process is to be gone one second after the abort timeout. This much of that second is for recording how
 * the aborts went; the rest is for noticing the fault and for the kernel's teardown. */
static const double recording_s = 0.2;
/* NVML is waited for this long at most, and never beyond the abort timeout. */
static const double nvml_patience_s = 0.4;

typedef struct Abort {
    Comm *comm;
    double patience_s;
    const char *_Atomic outcome;
    atomic_bool is_over;
} Abort;

typedef struct FaultPath {
    Supervisor *supervisor;
    struct timespec time;
    Snapshot snapshot;
    char transport_error[1024];
    Abort aborts[MAX_RANKS];
    bool has_gpus;
    json_t *gpus;
    atomic_bool gpus_are_read;
    atomic_bool is_settled; /* nothing more will be learned */
    atomic_bool is_saved;
    atomic_bool is_logged;
} FaultPath;

static void await(const atomic_bool *flag, double deadline) {
    while (!atomic_load(flag) && clock_seconds() < deadline)
        sleep_seconds(0.001);
}

static bool start_expendable(const char *name, void *(*run)(void *), void *argument) {
    pthread_t thread;
    Error ignored;
    return thread_start(&thread, name, run, argument, &ignored) && pthread_detach(thread) == 0;
}

/* ---- Aborts */

static void *run_abort(void *argument) {
    static const char *const names[] = {
        [ABORT_RETURNED] = "returned",
        [ABORT_NOT_NEEDED] = "not_needed",
        [ABORT_GATE_BUSY] = "gate_busy",
    };
    Abort *task = argument;
    atomic_store(&task->outcome, names[comm_abort(task->comm, task->patience_s)]);
    atomic_store(&task->is_over, true);
    return NULL;
}

static void start_abort(Abort *task, Comm *comm, double timeout_s) {
    task->comm = comm;
    task->patience_s = timeout_s / 2;
    atomic_store(&task->outcome, "pending");
    if (comm && start_expendable("abort", run_abort, task))
        return;
    atomic_store(&task->outcome, comm ? "not_started" : "not_needed");
    atomic_store(&task->is_over, true);
}

/* ---- The record */

static const char *blame_of(const Fault *fault) {
    if (fault->cause == FAULT_LOOP_HANG)
        return "loop";
    if (fault->cause == FAULT_ENGINE_HANG)
        return "engine";
    if (fault->cause == FAULT_HOST_LOST)
        return "host";
    if (fault->rank == NO_RANK)
        return "unknown";
    return fault->cause == FAULT_DEVICE ? "device" : "rank";
}

static json_t *describe_ranks(const FaultPath *path) {
    json_t *ranks = supervisor_describe_ranks(path->supervisor, &path->snapshot);
    for (int rank = 0; rank < path->snapshot.rank_count; rank++) {
        const char *outcome = atomic_load(&path->aborts[rank].outcome);
        if (atomic_load(&path->is_settled) && strcmp(outcome, "pending") == 0)
            outcome = "hung";
        if (path->supervisor->ranks[rank].host != path->supervisor->config->cluster.host)
            outcome = "remote";
        json_object_set_new(json_array_get(ranks, rank), "abort", json_string(outcome));
    }
    return ranks;
}

static json_t *describe_gpus(const FaultPath *path) {
    if (!path->has_gpus)
        return json_null();
    if (!atomic_load(&path->gpus_are_read))
        return json_pack("{ss}", "unavailable", "NVML did not answer in time");
    return json_deep_copy(path->gpus);
}

static json_t *describe(const FaultPath *path) {
    static const char *const stages[] = {
        [STAGE_STARTING] = "starting",
        [STAGE_SERVING] = "serving",
        [STAGE_STOPPING] = "stopping",
    };
    Supervisor *supervisor = path->supervisor;
    const Fault *fault = &supervisor->fault;
    bool has_rank = fault->rank >= 0 && fault->rank < path->snapshot.rank_count;
    DeviceLabel device = device_label(has_rank ? supervisor->ranks[fault->rank].device : (DeviceName){0});
    json_t *incident = incident_new(&(IncidentHeading){
        .time = path->time,
        .pid = getpid(),
        .listen = supervisor->marker.current.listen,
        .cause = fault_cause_name(fault->cause),
        .blame = blame_of(fault),
        .rank = has_rank ? fault->rank : NO_RANK,
        .device = device.text,
        .message = fault->message,
    });
    if (has_rank)
        supervisor_describe_card(supervisor, fault->rank, incident);
    if (supervisor->config->cluster.hosts > 1)
        json_object_set_new(incident, "host",
                            has_rank ? json_integer(supervisor->ranks[fault->rank].host) : json_null());
    json_object_set_new(incident, "stage", json_string(stages[path->snapshot.stage]));
    json_object_set_new(incident, "ranks", describe_ranks(path));
    size_t length = strlen(path->transport_error);
    json_object_set_new(incident, "transport_error",
                        length ? json_text(path->transport_error, length) : json_null());
    json_object_set_new(incident, "versions", supervisor_versions(supervisor));
    json_object_set_new(incident, "gpus", describe_gpus(path));
    return incident;
}

static void await_settling(const FaultPath *path) {
    await(&path->is_settled, atomic_load(&path->supervisor->deadline.time));
}

/* The file is written twice, so that it exists even if the process is killed during the aborts. */
static void *run_saving(void *argument) {
    FaultPath *path = argument;
    Supervisor *supervisor = path->supervisor;
    marker_set_outcome(&supervisor->marker, RUN_FAULT, (int)supervisor->fault.cause);
    if (supervisor->state_dir) {
        Error error;
        json_auto_t *first = describe(path);
        incident_save(supervisor->state_dir, first, &error);
        await_settling(path);
        json_auto_t *last = describe(path);
        if (!incident_save(supervisor->state_dir, last, &error))
            log_warning("%s", error.message);
    }
    atomic_store(&path->is_saved, true);
    return NULL;
}

static void *run_logging(void *argument) {
    FaultPath *path = argument;
    await_settling(path);
    json_auto_t *incident = describe(path);
    incident_log(path->supervisor->state_dir, incident);
    supervisor_set_status(path->supervisor, "Fault: %s", path->supervisor->fault.message);
    atomic_store(&path->is_logged, true);
    return NULL;
}

static void *run_gpu_reading(void *argument) {
    FaultPath *path = argument;
    path->gpus = gpu_state_read();
    atomic_store(&path->gpus_are_read, true);
    return NULL;
}

/* ---- The path */

/* Before any abort, which moves the counters and adds complaints of its own. */
static void copy_evidence(FaultPath *path, Supervisor *supervisor) {
    path->supervisor = supervisor;
    clock_gettime(CLOCK_REALTIME, &path->time);
    path->snapshot = supervisor_snapshot(supervisor);
    if (path->snapshot.rank_count == 0)
        return;
    path->has_gpus = supervisor->ranks[0].device.kind == DEVICE_CUDA;
    const Comm *comm = NULL;
    for (int rank = 0; rank < path->snapshot.rank_count && !comm; rank++)
        comm = atomic_load(&supervisor->ranks[rank].comm);
    if (comm)
        strncpy(path->transport_error, comm_last_error(comm), sizeof path->transport_error - 1);
}

void fault_path_run(Supervisor *supervisor) {
    static atomic_bool is_taken;
    static FaultPath path;
    while (atomic_exchange(&is_taken, true))
        pause();

    double start = clock_seconds(), timeout_s = supervisor->config->watchdog.abort_timeout_s;
    deadline_arm(&supervisor->deadline, timeout_s + recording_s, EX_SOFTWARE);
    copy_evidence(&path, supervisor);

    size_t sleeper_count = atomic_load(&supervisor->sleeper_count);
    for (size_t i = 0; i < sleeper_count; i++)
        supervisor->sleepers[i].wake(supervisor->sleepers[i].context);
    for (int rank = 0; rank < path.snapshot.rank_count; rank++)
        start_abort(&path.aborts[rank], atomic_load(&supervisor->ranks[rank].comm), timeout_s);
    start_expendable("incident-file", run_saving, &path);
    start_expendable("incident-log", run_logging, &path);
    /* Last, because loading a library can hold up the start of other threads. */
    if (path.has_gpus && start_expendable("incident-nvml", run_gpu_reading, &path))
        await(&path.gpus_are_read, start + MIN(nvml_patience_s, timeout_s));

    for (int rank = 0; rank < path.snapshot.rank_count; rank++)
        await(&path.aborts[rank].is_over, start + timeout_s);
    atomic_store(&path.is_settled, true);

    double deadline = atomic_load(&supervisor->deadline.time);
    await(&path.is_saved, deadline);
    await(&path.is_logged, deadline);
    if (sleeper_count > 0 && supervisor->fault.cause != FAULT_LOOP_HANG)
        await(&supervisor->clients_are_told, deadline);
    deadline_exit(&supervisor->deadline);
}
