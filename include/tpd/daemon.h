/* The daemon's life, from listening to the last answer. For the main thread, unless a function says
 * otherwise.
 */
#pragma once

#include "tpd/checkpoint.h"
#include "tpd/config.h"
#include "tpd/supervise.h"

/* Comes first of all: keeps a reload or a hand-over waiting until the daemon can carry it out. */
void daemon_hold_signals(void);

/* Reads the configuration again as at the start, on a worker. It is freed after a failure too. */
typedef struct ConfigSource {
    bool (*read)(void *context, Config *config, Error *error);
    void *context;
} ConfigSource;

/* Listens, starts the workers and the engine, and runs the event loop until a signal asks it to stop.
 * Returns false if the daemon could not start. After a fault it never returns: the watchdog exits. */
bool daemon_serve(const Config *config, ConfigSource source, const Checkpoint *checkpoint, Store *store,
                  Error *error);

/* The parts of a start that need no device: the address, the tokenizer and the template. Any thread. */
bool daemon_check(const Config *config, const Checkpoint *checkpoint, Error *error);
bool daemon_check_keys(const Config *config, Error *error);

/* ---- For another process */

/* The unit's credentials that a reload renews. */
enum {
    CREDENTIAL_API_KEYS,
    CREDENTIAL_ADMIN_KEY,
    CREDENTIAL_COUNT,
};

extern const char *const credential_names[CREDENTIAL_COUNT];

/* The values cross the control socket. */
typedef enum ReloadOutcome {
    RELOAD_FAILED = 0,
    RELOAD_APPLIED = 1,
    RELOAD_HANDED_OVER = 2,
} ReloadOutcome;

/* Has the daemon reload, and waits for the outcome. `sources` has each credential's file, or NULL. */
bool daemon_ask_to_reload(int pid, char *const sources[CREDENTIAL_COUNT], ReloadOutcome *outcome,
                          Buffer *sentence, Error *error);
