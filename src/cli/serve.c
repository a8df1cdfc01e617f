/* `tpd serve`: the daemon. */
#include "cli/commands.h"
#include "cli/setup.h"
#include "tpd/daemon.h"
#include "tpd/supervise.h"

typedef struct CommandLine {
    int argc;
    char **argv;
} CommandLine;

static bool read_again(void *context, Config *config, Error *error) {
    const CommandLine *line = context;
    Setup setup = {0};
    bool is_read = setup_configure(&setup, line->argc, line->argv, "", error);
    *config = setup.config;
    return is_read;
}

bool command_serve(int argc, char **argv, Error *error) {
    daemon_hold_signals();
    AUTO_SETUP setup = {0};
    if (!setup_open(&setup, argc, argv, "Serves a model until SIGTERM.", error))
        return false;
    comm_prepare_environment(setup.config.cluster.hosts);

    Store *store = store_open();
    const ConfigSource source = {read_again, &(CommandLine){argc, argv}};
    bool served = daemon_serve(&setup.config, source, setup.checkpoint, store, error);
    store_close(store);
    return served;
}
