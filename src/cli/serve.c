/* `tpd serve`: the daemon. */
#include "cli/commands.h"
#include "cli/setup.h"
#include "tpd/daemon.h"
#include "tpd/supervise.h"

bool command_serve(int argc, char **argv, Error *error) {
    comm_prepare_environment();
    AUTO_SETUP setup = {0};
    if (!setup_open(&setup, argc, argv, "Serves a model until SIGTERM.", error))
        return false;

    Store *store = store_open();
    bool served = daemon_serve(&setup.config, setup.checkpoint, store, error);
    store_close(store);
    return served;
}
