/* Talks to systemd about a unit. A host need not run a bus, so this uses the manager's own socket, as
 * systemctl does for root. */
#include <stdlib.h>
#include <string.h>
#include <systemd/sd-bus.h>

#include "tpd/supervise.h"

/* These return a negative errno. */
static int call_manager(sd_bus **bus) {
    const char *user_folder = getenv("MANAGERPID") ? getenv("XDG_RUNTIME_DIR") : NULL;
    AUTO_FREE char *address =
        string_format("unix:path=%s/systemd/private", user_folder ? user_folder : "/run");
    int status = sd_bus_new(bus);
    if (status >= 0)
        status = sd_bus_set_address(*bus, address);
    return status < 0 ? status : sd_bus_start(*bus);
}

static int find_source(const char *unit, const char *name, char **source, sd_bus_error *complaint) {
    CLEANUP(sd_bus_close_unrefp) sd_bus *bus = NULL;
    CLEANUP(sd_bus_message_unrefp) sd_bus_message *list = NULL;
    AUTO_FREE char *object = NULL;
    int status = call_manager(&bus);
    if (status >= 0)
        status = sd_bus_path_encode("/org/freedesktop/systemd1/unit", unit, &object);
    if (status >= 0)
        status =
            sd_bus_get_property(bus, "org.freedesktop.systemd1", object, "org.freedesktop.systemd1.Service",
                                "LoadCredential", complaint, &list, "a(ss)");
    if (status >= 0)
        status = sd_bus_message_enter_container(list, SD_BUS_TYPE_ARRAY, "(ss)");
    const char *found, *path;
    while (status > 0 && (status = sd_bus_message_read(list, "(ss)", &found, &path)) > 0) {
        if (strcmp(found, name) == 0 && path[0] == '/') {
            *source = string_copy(path);
            break;
        }
    }
    return status;
}

static const char *cause_of(int status, const sd_bus_error *complaint) {
    return complaint->message ? complaint->message : strerror(-status);
}

bool unit_credential_source(const char *unit, const char *name, char **source, Error *error) {
    CLEANUP(sd_bus_error_free) sd_bus_error complaint = SD_BUS_ERROR_NULL;
    *source = NULL;
    int status = find_source(unit, name, source, &complaint);
    return status >= 0 || fail(error, ERROR_UNAVAILABLE, "cannot ask systemd for the credentials of %s: %s",
                               unit, cause_of(status, &complaint));
}

bool unit_reset_start_limit(const char *unit, Error *error) {
    CLEANUP(sd_bus_error_free) sd_bus_error complaint = SD_BUS_ERROR_NULL;
    CLEANUP(sd_bus_close_unrefp) sd_bus *bus = NULL;
    int status = call_manager(&bus);
    if (status >= 0)
        status = sd_bus_call_method(bus, "org.freedesktop.systemd1", "/org/freedesktop/systemd1",
                                    "org.freedesktop.systemd1.Manager", "ResetFailedUnit", &complaint, NULL,
                                    "s", unit);
    return status >= 0 || fail(error, ERROR_UNAVAILABLE, "cannot reset the start limit of %s: %s", unit,
                               cause_of(status, &complaint));
}
