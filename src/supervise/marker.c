/* Run markers, and the signal handlers that note a crash in them.
 *
 * A process holds a lock on its marker for as long as it lives. Daemons that share a state directory
 * therefore get one each, and none reads the marker of a living process as a death. */
#include "supervise/marker.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

static const char marker_magic[8] = "tpdrun1";

enum {
    MAX_MARKERS = 64
};

_Static_assert(FAULT_CAUSE_COUNT <= COUNT_OF((RunRecord){0}.faults), "each cause needs a count");
_Static_assert(DEATH_COUNT <= COUNT_OF((RunRecord){0}.deaths), "each kind of death needs a count");

static void write_field(const Marker *marker, const void *bytes, size_t length, size_t offset) {
    if (marker->file < 0)
        return;
    ssize_t written = pwrite(marker->file, bytes, length, (off_t)offset);
    (void)written; /* the next process then sees a kill, which is the safe guess */
}

/* In a mirror the state is counted from 1, above the detail. */
void marker_set_outcome(const Marker *marker, RunState state, int detail) {
    _Atomic uint64_t *mirror = atomic_load(&marker->mirror);
    if (mirror)
        atomic_store(mirror, (uint64_t)(state + 1) << 32 | (uint32_t)detail);
    write_field(marker, &(RunOutcome){state, detail}, sizeof(RunOutcome), offsetof(RunRecord, outcome));
}

static bool is_valid(RunOutcome outcome) {
    return (uint32_t)outcome.state <= RUN_CRASH &&
           (outcome.state != RUN_FAULT || (uint32_t)outcome.detail < FAULT_CAUSE_COUNT);
}

void marker_mirror(Marker *marker, _Atomic uint64_t *word) {
    uint64_t found = atomic_load(word);
    RunOutcome outcome = {(int32_t)((found >> 32) - 1), (int32_t)found};
    if (is_valid(outcome))
        marker->previous.outcome = outcome;
    atomic_store(&marker->mirror, word);
    marker_set_outcome(marker, RUN_RUNNING, 0);
}

void marker_set_watchdog_silent(const Marker *marker, bool is_silent) {
    write_field(marker, &(int32_t){is_silent}, sizeof(int32_t), offsetof(RunRecord, watchdog_is_silent));
}

/* ---- Crashes */

static const int crash_signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGSYS};

/* A handler has no argument of its own. */
static struct {
    const Marker *marker;
    const Fault *fault;
    struct sigaction replaced[COUNT_OF(crash_signals)];
} crashes;

static void restore_handlers(void) {
    for (size_t i = 0; i < COUNT_OF(crash_signals); i++)
        sigaction(crash_signals[i], &crashes.replaced[i], NULL);
}

static void note_crash(int signal, siginfo_t *details, void *context) {
    (void)context;
    /* The fault came first, and its path can spare any thread: an abort that crashes is one that hangs. */
    while (fault_is_raised(crashes.fault))
        pause();

    marker_set_outcome(crashes.marker, RUN_CRASH, signal);
    restore_handlers();
    /* A faulting instruction repeats by itself, and shows its own address to a debugger or a sanitizer. */
    if (details->si_code <= 0 || details->si_code == SI_KERNEL || signal == SIGSYS)
        raise(signal);
}

void marker_catch_crashes(const Marker *marker, const Fault *fault) {
    /* So that the handler runs after a stack overflow too. thread_start() gives the other threads theirs. */
    static char handler_stack[1 << 16];
    stack_t current;
    if (sigaltstack(NULL, &current) == 0 && (current.ss_flags & SS_DISABLE))
        sigaltstack(&(stack_t){.ss_sp = handler_stack, .ss_size = sizeof handler_stack}, NULL);

    crashes.marker = marker;
    crashes.fault = fault;
    struct sigaction action = {.sa_sigaction = note_crash, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    for (size_t i = 0; i < COUNT_OF(crash_signals); i++)
        sigaction(crash_signals[i], &action, &crashes.replaced[i]);
}

/* ---- Taking over */

bool marker_shows_death(const RunRecord *record, Death *death) {
    RunOutcome outcome = record->outcome;
    if (outcome.state != RUN_RUNNING && outcome.state != RUN_CRASH)
        return false;
    /* SIGABRT is what systemd's watchdog sends where a unit does not choose. */
    if (record->watchdog_is_silent && (outcome.state == RUN_RUNNING || outcome.detail == SIGABRT))
        *death = DEATH_WATCHDOG_HANG;
    else
        *death = outcome.state == RUN_CRASH ? DEATH_CRASH : DEATH_KILLED;
    return true;
}

const char *marker_death_name(Death death) {
    static const char *const names[DEATH_COUNT] = {
        [DEATH_KILLED] = "killed",
        [DEATH_WATCHDOG_HANG] = "watchdog_hang",
        [DEATH_CRASH] = "crash",
    };
    return names[death];
}

/* A file that is new, damaged or of another version reads as a clean ending with no counts. */
static RunRecord read_record(int file) {
    RunRecord record;
    if (pread(file, &record, sizeof record, 0) != sizeof record ||
        memcmp(record.magic, marker_magic, sizeof marker_magic) != 0)
        return (RunRecord){0};
    if (!is_valid(record.outcome))
        return (RunRecord){0};
    record.listen[sizeof record.listen - 1] = '\0';
    return record;
}

typedef enum Search {
    SEARCH_OWN, /* one that was left by a daemon on the same address */
    SEARCH_ANY, /* the first free one, or a new one */
} Search;

/* Returns the marker's file, locked, or -1. */
static int lock_marker(const char *state_dir, const char *listen, Search search) {
    for (int number = 0; number < MAX_MARKERS; number++) {
        AUTO_FREE char *path = string_format("%s/run-%d", state_dir, number);
        int file = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW | (search == SEARCH_ANY ? O_CREAT : 0), 0644);
        if (file < 0)
            return -1;
        RunRecord record = read_record(file);
        bool is_wanted =
            search == SEARCH_ANY || strncmp(record.listen, listen, sizeof record.listen - 1) == 0;
        if (is_wanted && flock(file, LOCK_EX | LOCK_NB) == 0)
            return file;
        close(file);
    }
    return -1;
}

static RunRecord successor(const RunRecord *previous, const char *listen) {
    RunRecord record = *previous;
    Death death;
    if (marker_shows_death(previous, &death))
        record.deaths[death]++;
    if (previous->outcome.state == RUN_FAULT)
        record.faults[previous->outcome.detail]++;
    record.restarts += previous->outcome.state != RUN_CLEAN;

    memcpy(record.magic, marker_magic, sizeof marker_magic);
    record.outcome = (RunOutcome){.state = RUN_RUNNING};
    record.watchdog_is_silent = false;
    record.pid = getpid();
    snprintf(record.listen, sizeof record.listen, "%s", listen);
    return record;
}

bool marker_open(Marker *marker, const char *state_dir, const char *listen, Error *error) {
    if (!directory_create(state_dir, error))
        return false;
    marker->file = lock_marker(state_dir, listen, SEARCH_OWN);
    if (marker->file < 0)
        marker->file = lock_marker(state_dir, listen, SEARCH_ANY);
    if (marker->file < 0)
        return fail(error, ERROR_UNAVAILABLE, "cannot keep a run marker in %s: %m", state_dir);

    marker->previous = read_record(marker->file);
    marker->current = successor(&marker->previous, listen);
    if (pwrite(marker->file, &marker->current, sizeof marker->current, 0) != sizeof marker->current) {
        error_set(error, ERROR_UNAVAILABLE, "cannot write the run marker in %s: %m", state_dir);
        descriptor_close(&marker->file);
        return false;
    }
    return true;
}

void marker_close(Marker *marker) {
    if (crashes.marker != marker)
        return;
    marker_set_outcome(marker, RUN_CLEAN, 0);
    restore_handlers();
    crashes.marker = NULL;
    descriptor_close(&marker->file);
}
