/* Incident files and log entries. */
#include "supervise/incident.h"

#include <ctype.h>
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <systemd/sd-journal.h>
#include <unistd.h>

/* For `journalctl MESSAGE_ID=...`. */
#define INCIDENT_MESSAGE_ID "fe1e5b2ace08414ab125d5eadccaa1a1"

enum {
    FORMAT_VERSION = 1,
    FILES_KEPT = 50,
    FILES_SHOWN = 10,
};

static json_t *string_value(const char *text) {
    return json_text(text, strlen(text));
}

json_t *incident_new(const IncidentHeading *heading) {
    struct tm calendar;
    char seconds[32];
    strftime(seconds, sizeof seconds, "%FT%T", gmtime_r(&heading->time.tv_sec, &calendar));
    AUTO_FREE char *time = string_format("%s.%03ldZ", seconds, heading->time.tv_nsec / 1000000);

    bool has_rank = heading->rank != NO_RANK;
    json_t *incident =
        json_pack("{si ss si so ss ss}", "version", FORMAT_VERSION, "time", time, "pid", heading->pid,
                  "listen", string_value(heading->listen), "cause", heading->cause, "blame", heading->blame);
    json_object_set_new(incident, "rank", has_rank ? json_integer(heading->rank) : json_null());
    json_object_set_new(incident, "device", has_rank ? string_value(heading->device) : json_null());
    json_object_set_new(incident, "message", string_value(heading->message));
    return incident;
}

/* ---- Files. A name starts with the time, so names sort by age. */

static char *incident_path(const char *state_dir, const json_t *incident) {
    AUTO_BUFFER path = {0};
    buffer_printf(&path, "%s/incidents/", state_dir);
    for (const char *at = json_member_string(incident, "time"); *at; at++)
        if (*at != '-' && *at != ':')
            buffer_append_byte(&path, *at);
    return string_format("%s-%lld.json", path.data, json_integer_value(json_member(incident, "pid")));
}

/* A draft that a dying process left behind is listed too, so that it ages out. */
static int is_incident_name(const struct dirent *entry) {
    int length = 0;
    sscanf(entry->d_name, "%*8[0-9]T%*10[0-9.]Z-%*[0-9].json%n", &length);
    return length > 0 && (entry->d_name[length] == '\0' || strcmp(entry->d_name + length, ".new") == 0);
}

/* An array of paths, newest first. */
static json_t *list_files(const char *state_dir) {
    AUTO_FREE char *folder = string_format("%s/incidents", state_dir);
    struct dirent **entries = NULL;
    json_t *paths = json_array();
    for (int i = scandir(folder, &entries, is_incident_name, alphasort) - 1; i >= 0; i--) {
        AUTO_FREE char *path = string_format("%s/%s", folder, entries[i]->d_name);
        json_array_append_new(paths, json_string_nocheck(path));
        free(entries[i]);
    }
    free(entries);
    return paths;
}

/* `newest` is spared even if the clock has gone back. */
static void drop_oldest(const char *state_dir, const char *newest) {
    json_auto_t *paths = list_files(state_dir);
    size_t kept = 1;
    for (size_t i = 0; i < json_array_size(paths); i++) {
        const char *path = json_string_value(json_array_get(paths, i));
        if (strcmp(path, newest) != 0 && ++kept > FILES_KEPT)
            unlink(path);
    }
}

bool incident_save(const char *state_dir, const json_t *incident, Error *error) {
    AUTO_FREE char *folder = string_format("%s/incidents", state_dir);
    if (!directory_create(folder, error))
        return false;
    AUTO_FREE char *path = incident_path(state_dir, incident);
    AUTO_FREE char *draft = string_format("%s.new", path);
    /* No fsync: the process is what is dying, not the host, and the exit should not wait for a disk. */
    if (json_dump_file(incident, draft, JSON_INDENT(2) | JSON_REAL_PRECISION(6)) < 0 ||
        rename(draft, path) < 0) {
        error_set(error, ERROR_UNAVAILABLE, "cannot write %s: %m", path);
        unlink(draft);
        return false;
    }
    drop_oldest(state_dir, path);
    return true;
}

json_t *incident_load_latest(const char *state_dir) {
    json_auto_t *paths = list_files(state_dir);
    json_t *incidents = json_array();
    for (size_t i = 0; i < json_array_size(paths) && json_array_size(incidents) < FILES_SHOWN; i++) {
        const char *path = json_string_value(json_array_get(paths, i));
        Error ignored;
        json_auto_t *incident =
            strcmp(strrchr(path, '.'), ".json") == 0 ? json_parse_file(path, &ignored) : NULL;
        if (json_integer_value(json_member(incident, "version")) == FORMAT_VERSION)
            json_array_append(incidents, incident);
    }
    return incidents;
}

/* ---- The log */

/* Such as: stall (rank 1, cuda:1): no rank has advanced ...; aborts: returned, hung; see PATH */
static void summarize(Buffer *summary, const json_t *incident, const char *path) {
    buffer_append_string(summary, json_member_string(incident, "cause"));
    if (json_member(incident, "host"))
        buffer_printf(summary, " on host %lld", json_integer_value(json_member(incident, "host")));
    if (json_member(incident, "rank"))
        buffer_printf(summary, " (rank %lld, %s)", json_integer_value(json_member(incident, "rank")),
                      json_member_string(incident, "device"));
    if (json_member(incident, "uuid"))
        buffer_printf(summary, " on %s at %s", json_member_string(incident, "uuid"),
                      json_member_string(incident, "pci_address"));
    buffer_printf(summary, ": %s", json_member_string(incident, "message"));

    const json_t *ranks = json_member(incident, "ranks");
    for (size_t i = 0; i < json_array_size(ranks); i++)
        buffer_printf(summary, "%s%s", i == 0 ? "; aborts: " : ", ",
                      json_member_string(json_array_get(ranks, i), "abort"));
    if (path)
        buffer_printf(summary, "; see %s", path);
}

/* Each member of the incident becomes a field: "cause" is TPD_CAUSE. */
static char *journal_field(const char *key, const json_t *value) {
    Buffer field = {0};
    buffer_append_string(&field, "TPD_");
    for (const char *at = key; *at; at++)
        buffer_append_byte(&field, (char)toupper(*at));
    buffer_append_byte(&field, '=');
    if (json_is_string(value))
        buffer_append_string(&field, json_string_value(value));
    else
        buffer_append_json(&field, value);
    return field.data;
}

static bool send_to_journal(const json_t *incident, const char *summary) {
    /* libsystemd reports success when there is no such socket, as in a sandbox that hides it. */
    if (!log_goes_to_journal() || !file_exists("/run/systemd/journal/socket"))
        return false;

    AUTO_FREE struct iovec *fields = allocate(json_object_size(incident) + 4, sizeof *fields);
    int count = 0;
    fields[count++].iov_base = string_format("MESSAGE=%s", summary);
    fields[count++].iov_base = string_copy("MESSAGE_ID=" INCIDENT_MESSAGE_ID);
    fields[count++].iov_base = string_format("PRIORITY=%d", LEVEL_ERROR);
    fields[count++].iov_base = string_copy("SYSLOG_IDENTIFIER=tpd");
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)incident, key, value) {
        if (!json_is_null(value))
            fields[count++].iov_base = journal_field(key, value);
    }

    for (int i = 0; i < count; i++)
        fields[i].iov_len = strlen(fields[i].iov_base);
    bool is_sent = sd_journal_sendv(fields, count) >= 0;
    for (int i = 0; i < count; i++)
        free(fields[i].iov_base);
    return is_sent;
}

void incident_log(const char *state_dir, const json_t *incident) {
    AUTO_FREE char *path = state_dir ? incident_path(state_dir, incident) : NULL;
    AUTO_BUFFER summary = {0};
    summarize(&summary, incident, path);
    if (!send_to_journal(incident, summary.data))
        log_error("%s", summary.data);
}
