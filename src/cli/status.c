/* `tpd status`: finds a running daemon, asks it for /status, and lays the answer out for a person. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/transfer.h"
#include "tpd/api.h"
#include "tpd/config.h"

#define SERVICE_FOLDER "/etc/tpd/"
#define SERVICE_CONFIG SERVICE_FOLDER "tpd.json"
#define SERVICE_KEYS SERVICE_FOLDER "api-keys"

enum {
    TIMEOUT_S = 10,
    MAX_ANSWER_BYTES = 16 << 20,
    INCIDENTS_SHOWN = 5,
};

/* ---- Asking */

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* `address` is a URL, or anything that `listen` may be. A daemon on every address is on the loopback one. */
static char *status_url(const char *address) {
    if (starts_with(address, "unix:"))
        return string_copy("http://localhost/status");
    if (starts_with(address, ":") || starts_with(address, "0.0.0.0:") || starts_with(address, "[::]:"))
        return string_format("http://127.0.0.1%s/status", strrchr(address, ':'));

    /* What people have at hand is the base URL that they gave to an OpenAI client. */
    int length = (int)strlen(address);
    while (length > 0 && address[length - 1] == '/')
        length--;
    if (length > 3 && starts_with(address + length - 3, "/v1"))
        length -= 3;
    return string_format("%s%.*s/status", strstr(address, "://") ? "" : "http://", length, address);
}

static size_t collect(char *bytes, size_t size, size_t count, void *context) {
    Buffer *answer = context;
    if (answer->length + size * count > MAX_ANSWER_BYTES)
        return 0;
    buffer_append(answer, bytes, size * count);
    return size * count;
}

/* `key` may be NULL. */
static bool ask(const char *address, const char *key, Buffer *answer, Error *error) {
    if (!transfer_start_library(error))
        return false;
    AUTO_FREE char *url = status_url(address);
    char problem[CURL_ERROR_SIZE];
    CURL *curl = transfer_new(url, TIMEOUT_S, problem);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, (long)TIMEOUT_S);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, collect);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, answer);
    curl_easy_setopt(curl, CURLOPT_PROXY, ""); /* $http_proxy is for downloads, and must not see the key */
    if (starts_with(address, "unix:"))
        curl_easy_setopt(curl, CURLOPT_UNIX_SOCKET_PATH, strchr(address, ':') + 1);
    if (key) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, key);
    }

    long status = 0;
    CURLcode result = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_cleanup(curl);

    if (result != CURLE_OK)
        return fail(error, ERROR_UNAVAILABLE,
                    "no daemon answers at %s (%s); see \"systemctl status tpd\", or pass --config or --url",
                    address, *problem ? problem : curl_easy_strerror(result));
    if (status == 401 && key)
        return fail(error, ERROR_INVALID,
                    "the daemon at %s refused the API key; pass another with --key-file", address);
    if (status == 401)
        return fail(error, ERROR_INVALID,
                    "the daemon at %s needs an API key; run this as root, or pass --key-file", address);
    return status == 200 || fail(error, ERROR_UNAVAILABLE, "%s answered with status %ld", url, status);
}

/* `key_file` may be NULL. */
static json_t *fetch_status(const char *address, const char *key_file, Error *error) {
    AUTO_FREE char *key = key_file ? api_first_key(key_file, error) : NULL;
    AUTO_BUFFER answer = {0};
    if ((key_file && !key) || !ask(address, key, &answer, error))
        return NULL;

    json_t *status = json_parse(buffer_string(&answer), answer.length, (JsonLimits){32, 1000000}, error);
    if (json_is_array(json_member(status, "ranks")))
        return status;
    json_decref(status);
    error_set(error, ERROR_UNAVAILABLE, "the server at %s is not tpd", address);
    return NULL;
}

/* ---- Showing */

static long long number_of(const json_t *object, const char *key) {
    return json_integer_value(json_member(object, key));
}

static const char *text_of(const json_t *object, const char *key) {
    const char *text = json_member_string(object, key);
    return text ? text : "-";
}

static void show_load(const json_t *load) {
    printf("Load:     %lld running, %lld waiting, %lld connections; KV cache %.0f%% of %lld tokens\n",
           number_of(load, "running"), number_of(load, "waiting"), number_of(load, "connections"),
           100 * json_number_value(json_member(load, "kv_cache_usage")),
           number_of(load, "page_count") * PAGE_TOKENS);
    long long drafted = number_of(load, "drafted"), accepted = number_of(load, "accepted");
    if (drafted > 0)
        printf("Drafts:   %lld of %lld accepted (%.0f%%)\n", accepted, drafted,
               100.0 * (double)accepted / (double)drafted);
}

static void show_versions(json_t *versions) {
    const char *title = "Versions:", *part;
    json_t *version;
    json_object_foreach (versions, part, version) {
        printf("%-10s%s: %s\n", title, part, text_of(versions, part));
        title = "";
    }
}

static void show_group(const json_t *cluster) {
    printf("Group:    host %lld; %lld of %lld hosts have joined\n", number_of(cluster, "host"),
           number_of(cluster, "joined"), number_of(cluster, "hosts"));
    const json_t *members = json_member(cluster, "members");
    for (size_t i = 0; i < json_array_size(members); i++)
        printf("          host %zu: %s, from rank %lld\n", i, text_of(json_array_get(members, i), "name"),
               number_of(json_array_get(members, i), "first_rank"));
}

static void show_ranks(const json_t *ranks) {
    printf("\n%-6s%-10s%14s%16s%21s%18s\n", "Rank", "Device", "Steps begun", "Steps finished",
           "Collectives entered", "Collectives left");
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *rank = json_array_get(ranks, i);
        printf("%-6lld%-10s%14lld%16lld%21lld%18lld\n", number_of(rank, "rank"), text_of(rank, "device"),
               number_of(rank, "steps_begun"), number_of(rank, "steps_finished"),
               number_of(rank, "collectives_entered"), number_of(rank, "collectives_left"));
    }
    const char *title = "\nRank  PCI address   UUID\n";
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *rank = json_array_get(ranks, i);
        if (!json_member(rank, "uuid"))
            continue;
        printf("%s%-6lld%-14s%s\n", title, number_of(rank, "rank"), text_of(rank, "pci_address"),
               text_of(rank, "uuid"));
        title = "";
    }
}

static void show_incidents(const json_t *incidents) {
    printf(json_array_size(incidents) ? "\nLatest incidents\n" : "\nNo incidents\n");
    for (size_t i = 0; i < MIN(json_array_size(incidents), (size_t)INCIDENTS_SHOWN); i++) {
        const json_t *incident = json_array_get(incidents, i);
        printf("%s  %s", text_of(incident, "time"), text_of(incident, "cause"));
        if (json_member(incident, "host"))
            printf(" on host %lld", number_of(incident, "host"));
        if (json_member(incident, "rank"))
            printf(" (rank %lld, %s)", number_of(incident, "rank"), text_of(incident, "device"));
        if (json_member(incident, "uuid"))
            printf(" on %s at %s", text_of(incident, "uuid"), text_of(incident, "pci_address"));
        printf("\n    %s\n", text_of(incident, "message"));
    }
}

static void show(const json_t *status) {
    printf("Model:    %s\n", text_of(status, "model"));
    printf("State:    %s (%s)\n", text_of(status, "state"), text_of(status, "status"));
    printf("Process:  pid %lld, restarts %lld\n", number_of(status, "pid"), number_of(status, "restarts"));
    if (json_member(status, "cluster"))
        show_group(json_member(status, "cluster"));
    show_load(json_member(status, "load"));
    show_versions(json_member(status, "versions"));
    show_ranks(json_member(status, "ranks"));
    show_incidents(json_member(status, "incidents"));
}

/* ---- The command */

/* The key file of the daemon that `config_file` describes, if this user may read it. The units pass theirs as
 * a credential, so it is not in their configuration. */
static const char *own_key_file(const Config *config, const char *config_file) {
    const char *file = config->api_key_file;
    if (!file && config_file && starts_with(config_file, SERVICE_FOLDER))
        file = SERVICE_KEYS;
    return file && access(file, R_OK) == 0 ? file : NULL;
}

bool command_status(int argc, char **argv, Error *error) {
    const char *config_file = NULL, *url = NULL, *key_file = NULL;
    bool as_json = false;
    const Flag flags[] = {
        {FLAG_TEXT, "--config", "FILE",
         "The daemon's configuration (default: " SERVICE_CONFIG ", if it exists)", .text = &config_file},
        {FLAG_TEXT, "--url", "URL", "Or its address: http://HOST:PORT or unix:PATH", .text = &url},
        {FLAG_TEXT, "--key-file", "FILE", "Send the first API key in this file", .text = &key_file},
        {FLAG_SWITCH, "--json", "", "Print the daemon's whole answer", .on = &as_json},
    };
    const char *summary = "Shows the ranks, the load and the latest incidents of a running daemon.";
    if (!flags_parse(argc, argv, summary, flags, COUNT_OF(flags), error))
        return false;
    if (url && config_file)
        return fail(error, ERROR_USAGE, "pass --url or --config, not both");
    if (!url && !config_file && file_exists(SERVICE_CONFIG))
        config_file = SERVICE_CONFIG;

    CLEANUP(config_free) Config config;
    config_init(&config);
    if (config_file && !config_read_file(&config, config_file, error))
        return false;
    json_auto_t *status = fetch_status(url ? url : config.listen,
                                       key_file ? key_file : own_key_file(&config, config_file), error);
    if (!status)
        return false;

    if (as_json) {
        json_dumpf(status, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
        putchar('\n');
    } else {
        show(status);
    }
    return true;
}
