/* The daemon's life, from listening to the last answer. Everything here belongs to the main thread. */
#pragma once

#include "tpd/checkpoint.h"
#include "tpd/config.h"
#include "tpd/supervise.h"

/* Listens, starts the workers and the engine, and runs the event loop until a signal asks it to stop.
 * Returns false if the daemon could not start. After a fault it never returns: the watchdog exits. */
bool daemon_serve(const Config *config, const Checkpoint *checkpoint, Store *store, Error *error);
