/* Supervision: the watchdog thread, the fault path that ends in _exit(70), incidents, and everything that
 * is said to systemd. Every function here may be called from any thread unless it says otherwise. */
#pragma once

#include "tpd/base.h"
#include "tpd/comm.h"
#include "tpd/config.h"

/* ---- The watchdog */

typedef struct Supervisor Supervisor;

/* Starts the watchdog, and records the death of the previous process. `config` outlives it; its state_dir may
 * be NULL. Until supervisor_ready(), the engine's or a rank's counters must move within each start_timeout_s.
 */
Supervisor *supervisor_start(const Config *config, Error *error);
/* After an orderly shutdown. Frees the Fault and every Progress. If a fault has been raised, this waits for
 * the exit instead. */
void supervisor_stop(Supervisor *supervisor);
/* Exits at once, leaving the store to the next process, which sees ENDING_CLEAN. A fault goes first. */
_Noreturn void supervisor_hand_over(Supervisor *supervisor, int exit_code);

Fault *supervisor_fault(Supervisor *supervisor);
Progress *supervisor_loop_progress(Supervisor *supervisor);
Progress *supervisor_engine_progress(Supervisor *supervisor);
/* Adds the next rank of the group, on whichever host. Its record is aligned to, and alone in,
 * PROGRESS_ALIGNMENT bytes. */
Progress *supervisor_add_rank(Supervisor *supervisor, int host, DeviceName device);
/* Which card a rank has, for incidents and /status. Both are copied. At most once for a rank. */
void supervisor_note_card(Supervisor *supervisor, int rank, const char *uuid, const char *pci_address);
/* From now on the watchdog polls `comm`, and aborts it on a fault. It must outlive supervisor_stop(). */
void supervisor_watch_comm(Supervisor *supervisor, int rank, Comm *comm);
/* A fact for incidents and /status, such as ("transport", "NCCL 2.30.7"). Both are copied. */
void supervisor_note_version(Supervisor *supervisor, const char *part, const char *version);

/* Adds a function for the watchdog to call once, after the fault flag is raised. It must not block, and its
 * context must outlive supervisor_stop(). There is room for four. */
void supervisor_on_fault(Supervisor *supervisor, void (*wake)(void *context), void *context);
/* The loop has told the clients that cannot resume; the exit need not wait for it any longer. */
void supervisor_clients_told(Supervisor *supervisor);

/* What the daemon is doing, for STATUS=. */
PRINTF(2) void supervisor_set_status(Supervisor *supervisor, const char *format, ...);
/* READY=1. From here a stall is measured against stall_timeout_s instead of start_timeout_s. */
void supervisor_ready(Supervisor *supervisor);
/* STOPPING=1. The process will be gone in `bound_s`, with `exit_code`, even if the shutdown hangs. */
void supervisor_stopping(Supervisor *supervisor, double bound_s, int exit_code);
/* Ready and not stopping, without a fault, and with no outstanding work that has stopped advancing. */
bool supervisor_is_healthy(Supervisor *supervisor);
bool supervisor_under_systemd(void);

/* For /status and /metrics; never blocks on a disk. An object with:
 *   "ranks": [{"rank", "device", "steps_begun", "steps_finished", "collectives_entered",
 *              "collectives_left", for this host's GPUs "uuid" and "pci_address", and among several
 *              hosts "host"}],
 *   "incidents": [the latest incident files, newest first], "faults": {cause: count, over restarts},
 *   "restarts": count, "versions": {part: version}, "status": text */
json_t *supervisor_report(Supervisor *supervisor);

/* How the process before this one ended, as far as the state directory or kept memory shows. */
typedef enum Ending {
    ENDING_CLEAN,        /* also when there was none, or it handed over */
    ENDING_KILLED,       /* from outside, or by systemd's watchdog */
    ENDING_CRASH,        /* SIGSEGV, SIGABRT and the like */
    ENDING_FAULT,        /* exit 70 */
    ENDING_DEVICE_FAULT, /* exit 70 after an error that casts doubt on the hardware */
} Ending;

static inline bool casts_doubt_on_devices(FaultCause cause) {
    return cause == FAULT_DEVICE || cause == FAULT_BAD_RESULT;
}

/* Notes the ending in a word that outlives the process too, and believes what the last one noted there. That
 * needs no disk. The word starts as 0, and must outlive supervisor_stop(). */
void supervisor_keep_ending(Supervisor *supervisor, _Atomic uint64_t *word);
Ending supervisor_previous_ending(const Supervisor *supervisor);

void supervisor_drill_watchdog_hang(Supervisor *supervisor);

/* The file that a unit's LoadCredential= names for this credential, or NULL if it names none by an absolute
 * path. The caller frees it. For a command that the unit runs with full privileges. */
bool unit_credential_source(const char *unit, const char *name, char **source, Error *error);
/* Likewise: what `systemctl reset-failed` does. */
bool unit_reset_start_limit(const char *unit, Error *error);

/* ---- Descriptors from and for systemd. Without systemd the store is empty and has no room. */

typedef struct Store Store;

/* Takes over what systemd passed. Call once, before any thread starts. */
Store *store_open(void);
void store_close(Store *store);
/* The next passed descriptor whose name starts with `prefix`, now the caller's to close, or -1. It stays in
 * systemd's store. `name`, unless NULL, receives the whole name. */
int store_claim(Store *store, const char *prefix, Buffer *name);
/* The next passed listening socket, from a socket unit or from the store, or -1. */
int store_claim_listener(Store *store, bool *from_socket_unit);
/* Gives systemd a duplicate under a name that is not in use: printable ASCII without a colon. False when
 * there is no room. */
bool store_put(Store *store, const char *name, int descriptor);
void store_remove(Store *store, const char *name);
/* Whether those two would wait, because systemd has not yet read what it was sent. */
bool store_is_busy(const Store *store);
/* Closes and removes whatever was passed under `prefix` and has not been claimed. Returns whether
 * there was any. */
bool store_drop_unclaimed(Store *store, const char *prefix);

/* ---- Which sequences the ranks were running, kept in memory that outlives the process. The engine writes
 * it; the next process blames the oldest unfinished step. */

typedef struct FlightRecord {
    _Atomic uint64_t begun; /* step n, counted from 0, is in steps[n % STEPS_IN_FLIGHT] */
    _Atomic uint64_t finished;
    struct {
        uint64_t count;
        uint64_t ids[STEP_MAX_SEQUENCES];
    } steps[STEPS_IN_FLIGHT];
} FlightRecord;
