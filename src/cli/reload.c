/* `tpd reload`: what `systemctl reload` runs. Unlike a signal, it waits for the outcome, and it can bring the
 * keys that only root may read. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "tpd/daemon.h"

bool command_reload(int argc, char **argv, Error *error) {
    int pid = 0;
    const char *unit = NULL;
    const Flag flags[] = {
        {FLAG_INTEGER, "--pid", "PID", "The daemon's process", .integer = &pid, .minimum = 1,
         .maximum = INT_MAX},
        {FLAG_TEXT, "--unit", "UNIT", "Bring the keys from this unit's LoadCredential= files", .text = &unit},
    };
    if (!flags_parse(argc, argv, "Has a running daemon check its configuration and keys, and apply them.",
                     flags, COUNT_OF(flags), error))
        return false;
    if (pid == 0)
        return fail(error, ERROR_USAGE, "--pid is required; for the service, run \"systemctl reload tpd\"");

    char *sources[CREDENTIAL_COUNT] = {0};
    bool is_done = true;
    for (int i = 0; unit && is_done && i < CREDENTIAL_COUNT; i++)
        is_done = unit_credential_source(unit, credential_names[i], &sources[i], error);
    ReloadOutcome outcome = RELOAD_FAILED;
    AUTO_BUFFER sentence = {0};
    is_done = is_done && daemon_ask_to_reload(pid, sources, &outcome, &sentence, error);
    if (is_done)
        puts(buffer_string(&sentence));
    /* The start limit is for a daemon that keeps failing, not for one whose operator keeps changing it. */
    if (unit && outcome == RELOAD_HANDED_OVER && !unit_reset_start_limit(unit, error))
        log_warning("%s", error->message);
    for (int i = 0; i < CREDENTIAL_COUNT; i++)
        free(sources[i]);
    return is_done;
}
