/* The routes, and the loop that serves them. Everything here belongs to the main thread. */
#pragma once

#include "tpd/checkpoint.h"
#include "tpd/config.h"
#include "tpd/supervise.h"

/* Listens, starts the helpers and the engine, and runs the event loop until a signal asks it to stop.
 * Returns false if the daemon could not start. After a fault it never returns: the watchdog exits. */
bool api_serve(const Config *config, const Checkpoint *checkpoint, Store *store, Error *error);

/* Reads a key file as the daemon does, and returns its first key. The caller frees it. */
char *api_first_key(const char *path, Error *error);
