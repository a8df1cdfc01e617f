/* The run marker: a small file in the state directory from which the next process learns how this one ended.
 * It also carries the counts that outlive a process. */
#pragma once

#include "tpd/base.h"

/* The values are stored: add to the end. */
typedef enum RunState {
    RUN_CLEAN,
    RUN_RUNNING, /* found by the next process, this means a kill */
    RUN_FAULT,   /* the detail is the FaultCause */
    RUN_CRASH,   /* the detail is the signal */
} RunState;

/* Endings that only the next process can record. The values are stored. */
typedef enum Death {
    DEATH_KILLED,
    DEATH_WATCHDOG_HANG,
    DEATH_CRASH,
    DEATH_COUNT,
} Death;

typedef struct RunOutcome {
    int32_t state;
    int32_t detail;
} RunOutcome;

/* The file's contents. */
typedef struct RunRecord {
    char magic[8];
    RunOutcome outcome;
    int32_t watchdog_is_silent;
    int32_t pid;
    char listen[120];
    uint64_t restarts;   /* starts that followed an ending other than a clean one */
    uint64_t faults[16]; /* by FaultCause */
    uint64_t deaths[8];  /* by Death */
} RunRecord;

/* All zeroes with `file` at -1 is a marker that keeps nothing. */
typedef struct Marker {
    int file;
    _Atomic uint64_t *_Atomic mirror; /* of the outcome, or NULL */
    RunRecord previous;               /* as it was found */
    RunRecord current;                /* as it was first written, with the previous ending counted */
} Marker;

/* Takes over a marker that no living process holds. */
bool marker_open(Marker *marker, const char *state_dir, const char *listen, Error *error);
/* Notes crashes from now until marker_close(), which a marker without a file needs too. */
void marker_catch_crashes(const Marker *marker, const Fault *fault);
/* Copies each outcome to `word`. One that is there already replaces the previous outcome. */
void marker_mirror(Marker *marker, _Atomic uint64_t *word);
void marker_close(Marker *marker);
/* These two are async-signal-safe, but may block on the disk. */
void marker_set_outcome(const Marker *marker, RunState state, int detail);
void marker_set_watchdog_silent(const Marker *marker, bool is_silent);

/* Whether the process of this record ended by a signal, and if so of which kind. */
bool marker_shows_death(const RunRecord *record, Death *death);
const char *marker_death_name(Death death);
