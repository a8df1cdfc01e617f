/* Incidents: the JSON record of one fault or death, its file, and its entry in the log. docs/faults.md gives
 * the format. Any of these may block on the disk or the log. */
#pragma once

#include <time.h>

#include "tpd/base.h"

typedef struct IncidentHeading {
    struct timespec time;
    int pid;
    const char *listen;
    const char *cause;
    const char *blame;  /* "rank", "device", "loop", "engine", "watchdog", "host" or "unknown" */
    int rank;           /* or NO_RANK */
    const char *device; /* that rank's */
    const char *message;
} IncidentHeading;

/* The members that every incident has. */
json_t *incident_new(const IncidentHeading *heading);
/* Writes its file whole or not at all, replacing an earlier one of the same incident, and drops the oldest.
 */
bool incident_save(const char *state_dir, const json_t *incident, Error *error);
/* One entry. `state_dir` may be NULL. */
void incident_log(const char *state_dir, const json_t *incident);
/* An array of the latest few, newest first. Files that cannot be read are left out. */
json_t *incident_load_latest(const char *state_dir);
