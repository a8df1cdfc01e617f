/* The watchdog thread, and its deputy.
 *
 * Each turn the watchdog polls the communicators, judges the counters and speaks to systemd. Two of those
 * call code that could hang, so the deputy watches the watchdog: it leaves word of a silence for the next
 * process, and runs the fault path when the watchdog cannot. */
#include <inttypes.h>
#include <math.h>
#include <systemd/sd-daemon.h>

#include "supervise/supervisor.h"

static double interval_of(const Supervisor *supervisor) {
    return verdict_interval(supervisor->config->watchdog.stall_timeout_s);
}

/* When a host dies, NCCL may notice before the control channel does, and cannot say which host it was. */
static void await_other_hosts(Supervisor *supervisor) {
    static const double patience_s =
        0.4; /* a process with a GPU takes about this long to close its sockets */
    atomic_store(&supervisor->watchdog.polled_rank, NO_RANK);
    double limit = clock_seconds() + patience_s;
    while (supervisor->config->cluster.hosts > 1 && !fault_is_raised(&supervisor->fault) &&
           clock_seconds() < limit)
        sleep_seconds(0.005);
}

static void poll_communicators(Supervisor *supervisor) {
    for (int rank = 0; rank < atomic_load(&supervisor->rank_count); rank++) {
        Comm *comm = atomic_load(&supervisor->ranks[rank].comm);
        Error error;
        atomic_store(&supervisor->watchdog.polled_rank, rank);
        if (!comm || comm_poll(comm, &error))
            continue;
        await_other_hosts(supervisor);
        fault_raise(&supervisor->fault, FAULT_COMM_ERROR, rank, "%s", error.message);
    }
    atomic_store(&supervisor->watchdog.polled_rank, NO_RANK);
}

/* What systemd has been told. */
typedef struct Assurance {
    double due;
    bool has_news; /* start-up has advanced since the last one */
} Assurance;

static void assure_systemd(const Supervisor *supervisor, Assurance *assurance, Stage stage,
                           const Verdict *verdict) {
    assurance->has_news |= verdict->has_advanced;
    double now = clock_seconds();
    if (now < assurance->due)
        return;

    const Config *config = supervisor->config;
    if (stage == STAGE_STARTING && assurance->has_news) {
        /* Long enough for our own verdict, which explains more than systemd's. No ping yet: it would start
         * systemd's watchdog, whose timeout is far shorter than start_timeout_s. */
        double seconds = config->watchdog.start_timeout_s + config->watchdog.abort_timeout_s + 5;
        sd_notifyf(0, "EXTEND_TIMEOUT_USEC=%" PRIu64, (uint64_t)(seconds * 1e6));
    } else if (stage == STAGE_SERVING && verdict->condition == CONDITION_SOUND) {
        sd_notify(0, "WATCHDOG=1");
    } else {
        return;
    }
    *assurance = (Assurance){.due = now + MIN(0.5, supervisor->watchdog.systemd_timeout_s / 8)};
}

/* Just before the deadline cuts a shutdown short, so that the cut is neither silent nor taken for a kill. */
static void end_overdue_stop(Supervisor *supervisor) {
    double left_s = atomic_load(&supervisor->deadline.time) - clock_seconds();
    if (left_s > 3 * interval_of(supervisor) || fault_is_raised(&supervisor->fault))
        return;
    marker_set_outcome(&supervisor->marker, RUN_CLEAN, 0);
    log_warning("the shutdown did not finish in time; exiting now");
    deadline_exit(&supervisor->deadline);
}

static void *run_watchdog(void *argument) {
    Supervisor *supervisor = argument;
    Watchdog *watchdog = &supervisor->watchdog;
    Watch watch = {
        .start_timeout_s = supervisor->config->watchdog.start_timeout_s,
        .stall_timeout_s = supervisor->config->watchdog.stall_timeout_s,
        .time = clock_seconds(),
    };
    Assurance assurance = {.has_news = true};

    for (; !atomic_load(&watchdog->should_end); sleep_seconds(interval_of(supervisor))) {
        if (atomic_load(&watchdog->drill_hang))
            continue;
        atomic_fetch_add(&watchdog->turns, 1);
        poll_communicators(supervisor);

        Snapshot snapshot = supervisor_snapshot(supervisor);
        Verdict verdict = verdict_next(&watch, &snapshot, clock_seconds());
        atomic_store(&watchdog->sees_progress, verdict.condition == CONDITION_SOUND);
        if (verdict.condition == CONDITION_FAULT)
            fault_raise(&supervisor->fault, verdict.cause, verdict.rank, "%s", verdict.message);
        if (fault_is_raised(&supervisor->fault))
            fault_path_run(supervisor);

        assure_systemd(supervisor, &assurance, snapshot.stage, &verdict);
        end_overdue_stop(supervisor);
    }
    return NULL;
}

static void *run_deputy(void *argument) {
    Supervisor *supervisor = argument;
    Watchdog *watchdog = &supervisor->watchdog;
    double timeout_s = supervisor->config->watchdog.stall_timeout_s;
    double time = clock_seconds(), silent_s = 0;
    uint64_t turns = 0;

    for (; !atomic_load(&watchdog->has_ended); sleep_seconds(interval_of(supervisor))) {
        double now = clock_seconds();
        uint64_t turns_now = atomic_load(&watchdog->turns);
        silent_s = turns_now == turns ? silent_s + verdict_counted_time(now - time, timeout_s) : 0;
        turns = turns_now;
        time = now;

        int rank = atomic_load(&watchdog->polled_rank);
        if (rank != NO_RANK && silent_s >= timeout_s)
            fault_raise(&supervisor->fault, FAULT_COMM_ERROR, rank,
                        "asking the communicator of rank %d for errors has not returned for %g s", rank,
                        timeout_s);
        if (fault_is_raised(&supervisor->fault))
            fault_path_run(supervisor);

        bool is_silent = silent_s >= MIN(1, watchdog->systemd_timeout_s / 2);
        if (atomic_exchange(&watchdog->is_silent, is_silent) != is_silent)
            marker_set_watchdog_silent(&supervisor->marker, is_silent);
    }
    return NULL;
}

static double systemd_timeout(const Config *config) {
    uint64_t microseconds = 0;
    if (sd_watchdog_enabled(0, &microseconds) <= 0)
        return INFINITY;
    double seconds = (double)microseconds * 1e-6;
    /* Pings end halfway to the stall timeout. */
    if (seconds < config->watchdog.stall_timeout_s / 2 + config->watchdog.abort_timeout_s + 1)
        log_warning(
            "WatchdogSec=%g may kill a stalled process before it has recorded why; raise it, or lower "
            "watchdog.stall_timeout_s",
            seconds);
    return seconds;
}

static void end_watchdog_thread(Watchdog *watchdog) {
    atomic_store(&watchdog->should_end, true);
    pthread_join(watchdog->thread, NULL);
    atomic_store(&watchdog->has_ended, true);
}

bool watchdog_start(Supervisor *supervisor, Error *error) {
    Watchdog *watchdog = &supervisor->watchdog;
    watchdog->systemd_timeout_s = systemd_timeout(supervisor->config);
    atomic_store(&watchdog->polled_rank, NO_RANK);
    atomic_store(&watchdog->sees_progress, true);
    if (!thread_start(&watchdog->thread, "watchdog", run_watchdog, supervisor, error))
        return false;
    if (thread_start(&watchdog->deputy, "deputy", run_deputy, supervisor, error))
        return true;
    end_watchdog_thread(watchdog);
    return false;
}

void watchdog_stop(Supervisor *supervisor) {
    end_watchdog_thread(&supervisor->watchdog);
    pthread_join(supervisor->watchdog.deputy, NULL);
}
