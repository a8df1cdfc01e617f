/* Requests to the hub, with retries. Redirects are followed here rather than by libcurl, so that one rule
 * decides who sees the token: the endpoint's own scheme, host and port, and nobody else. */
#include "cli/hub.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/meter.h"
#include "cli/transfer.h"

enum {
    MAX_REDIRECTS = 10,
    MAX_ANSWER_BYTES = 32 << 20,
    MAX_PAUSE_SECONDS = 600, /* the hub counts requests in windows of five minutes */
    MAX_PLAIN_GIGABYTES = 50,
};

static void read_token(Hub *hub) {
    static const struct {
        const char *variable;
        const char *suffix;
    } files[] = {
        {"HF_TOKEN_PATH", ""},
        {"HF_HOME", "/token"},
        {"XDG_CACHE_HOME", "/huggingface/token"},
        {"HOME", "/.cache/huggingface/token"},
    };
    const char *token = transfer_setting("HF_TOKEN");
    if (token || (token = transfer_setting("HUGGING_FACE_HUB_TOKEN"))) {
        transfer_authorization(&hub->authorization, token);
        return;
    }
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        const char *start = transfer_setting(files[i].variable);
        if (!start)
            continue;
        AUTO_FREE char *path = string_format("%s%s", start, files[i].suffix);
        AUTO_BUFFER contents = {0};
        Error error;
        if (file_read(path, 4096, &contents, &error))
            transfer_authorization(&hub->authorization, contents.data);
        else if (file_exists(path))
            log_warning("going on without a token: %s", error.message);
        return;
    }
}

static bool starts_with(const char *text, const char *start) {
    return strncasecmp(text, start, strlen(start)) == 0;
}

bool hub_open(Hub *hub, const char *model, Error *error) {
    const char *endpoint = transfer_setting("HF_ENDPOINT"),
               *timeout = transfer_setting("HF_HUB_DOWNLOAD_TIMEOUT");
    long seconds = timeout ? strtol(timeout, NULL, 10) : 30;
    *hub = (Hub){
        .model = model,
        .endpoint = string_copy(endpoint ? endpoint : "https://huggingface.co"),
        .stall_seconds = (int)MAX(1, MIN(seconds, 86400)),
        .attempts = 5,
    };
    if (!starts_with(hub->endpoint, "https://") && !starts_with(hub->endpoint, "http://"))
        return fail(error, ERROR_INVALID, "HF_ENDPOINT must start with https:// or http://");
    for (size_t length = strlen(hub->endpoint); hub->endpoint[length - 1] == '/';)
        hub->endpoint[--length] = '\0';
    read_token(hub);
    return transfer_start_library(error);
}

void hub_close(Hub *hub) {
    free(hub->endpoint);
    buffer_free(&hub->authorization);
}

bool hub_is_hash(const char *text, size_t digits) {
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

/* ---- One request */

typedef enum Goal {
    GOAL_HEADERS,
    GOAL_BODY, /* into `body` */
    GOAL_FILE, /* into `descriptor`, from `offset` on */
} Goal;

typedef struct Request {
    const Hub *hub;
    const char *url;
    Goal goal;
    const HubFile *file;
    int descriptor;
    int64_t offset; /* the bytes that the descriptor holds */
    Meter meter;

    /* Of the latest response: */
    CURL *curl;
    long status;
    json_t *headers; /* by name in lower case */
    Buffer body;
    bool body_started;
    int write_errno; /* why the body was not stored, or 0 */
    bool may_retry;
} Request;

static void request_free(Request *request) {
    json_decref(request->headers);
    buffer_free(&request->body);
}

#define AUTO_REQUEST CLEANUP(request_free) Request

static const char *header(const Request *request, const char *name) {
    const char *value = json_member_string(request->headers, name);
    return value ? value : "";
}

static size_t on_header(char *bytes, size_t size, size_t length, void *argument) {
    Request *request = argument;
    AUTO_FREE char *line = string_format("%.*s", (int)length, bytes);
    char *value = strchr(line, ':');
    if (value) {
        *value++ = '\0';
        value += strspn(value, " \t");
        for (char *at = line; *at; at++)
            *at = (char)tolower((unsigned char)*at);
        json_object_set_new(request->headers, line, json_text(value, strcspn(value, "\r\n")));
    }
    return size * length;
}

/* On failure, errno says why. */
static bool store(Request *request, const char *bytes, size_t length) {
    /* A server may ignore the range, and send everything. */
    if (!request->body_started && request->status == 200) {
        if (ftruncate(request->descriptor, 0) < 0)
            return false;
        request->offset = 0;
    }
    request->body_started = true;
    if (request->file->size != UNKNOWN_SIZE && request->offset + (int64_t)length > request->file->size) {
        errno = EMSGSIZE;
        return false;
    }
    for (size_t done = 0; done < length;) {
        ssize_t written = write(request->descriptor, bytes + done, length - done);
        if (written < 0)
            return false;
        done += written;
        request->offset += written;
    }
    meter_show(&request->meter, request->offset);
    return true;
}

static size_t on_body(char *bytes, size_t size, size_t length, void *argument) {
    Request *request = argument;
    curl_easy_getinfo(request->curl, CURLINFO_RESPONSE_CODE, &request->status);
    if (request->goal == GOAL_FILE && request->status / 100 == 2)
        request->write_errno = store(request, bytes, length) ? 0 : errno;
    else if (request->body.length + length > MAX_ANSWER_BYTES)
        request->write_errno = EMSGSIZE;
    else
        buffer_append(&request->body, bytes, length);
    return request->write_errno ? 0 : size * length;
}

/* Compares the text up to the path. Another spelling of the same origin only goes without the token. */
static bool is_same_origin(const char *url, const char *endpoint) {
    size_t scheme = strcspn(endpoint, "/") + 2;
    size_t length = scheme + strcspn(endpoint + scheme, "/");
    return strncasecmp(url, endpoint, length) == 0 && url[length] == '/';
}

static bool explain_transport(Request *request, CURLcode code, const char *url, const char *problem,
                              Error *error) {
    if (request->write_errno == EMSGSIZE)
        return fail(error, ERROR_UNAVAILABLE, "the hub sent more bytes than expected");
    if (request->write_errno)
        return fail(error, ERROR_UNAVAILABLE, "cannot write to the cache: %s",
                    strerror(request->write_errno));
    bool untrusted = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
    request->may_retry = !untrusted && code != CURLE_URL_MALFORMAT;
    /* Only the host is named: the rest of a redirect's address may be a credential. */
    const char *host = url + strcspn(url, "/") + 2;
    return fail(error, ERROR_UNAVAILABLE, "no answer from %.*s: %s%s", (int)strcspn(host, "/?"), host,
                *problem ? problem : curl_easy_strerror(code),
                untrusted ? "; SSL_CERT_FILE names the authorities to trust" : "");
}

/* One exchange with one server. `redirect` gets the next address, if there is one. */
static bool exchange(Request *request, const char *url, Buffer *redirect, Error *error) {
    const Hub *hub = request->hub;
    json_decref(request->headers);
    request->headers = json_object();
    buffer_truncate(&request->body, 0);
    request->body_started = false;

    char problem[CURL_ERROR_SIZE] = "";
    CURL *curl = request->curl = transfer_new(url, hub->stall_seconds, problem);
    bool sends_token = hub->authorization.length > 0 && is_same_origin(url, hub->endpoint);
    struct curl_slist *lines = sends_token ? curl_slist_append(NULL, hub->authorization.data) : NULL;
    AUTO_FREE char *range = request->offset > 0 ? string_format("%" PRId64 "-", request->offset) : NULL;
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, lines);
    curl_easy_setopt(curl, CURLOPT_RANGE, range);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)(request->goal == GOAL_HEADERS));
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, request);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, request);

    CURLcode code = curl_easy_perform(curl);
    char *location = NULL;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &request->status);
    curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &location);
    buffer_append_string(redirect, location ? location : "");
    curl_easy_cleanup(curl);
    curl_slist_free_all(lines);
    return code == CURLE_OK || explain_transport(request, code, url, problem, error);
}

static bool explain_status(Request *request, Error *error) {
    const Hub *hub = request->hub;
    const char *code = header(request, "x-error-code");
    const char *remedy = hub->authorization.length > 0 ? "check that your token may read it"
                                                       : "set HF_TOKEN to a token that may read it";
    if (strcmp(code, "GatedRepo") == 0)
        return fail(error, ERROR_INVALID, "the model is gated; accept its terms at %s/%s, and %s",
                    hub->endpoint, hub->model, remedy);
    if (strcmp(code, "RevisionNotFound") == 0)
        return fail(error, ERROR_INVALID, "the model has no such revision");

    long status = request->status;
    AUTO_BUFFER answer = {0};
    buffer_printf(&answer, "HTTP %ld", status);
    transfer_append_reason(&answer, buffer_string(&request->body), request->body.length);
    /* The hub does not tell a private model from one that does not exist. */
    if (status == 401 || status == 403 || status == 404)
        return fail(error, ERROR_INVALID, "not found at %s, or private (%s); check the name, or %s",
                    hub->endpoint, answer.data, remedy);
    request->may_retry = status == 408 || status == 429 || status >= 500;
    return fail(error, request->may_retry ? ERROR_UNAVAILABLE : ERROR_INVALID, "the hub answered %s",
                answer.data);
}

static bool follow_redirects(Request *request, Error *error) {
    AUTO_FREE char *url = string_copy(request->url);
    request->may_retry = false;
    for (int hops = 0; hops <= MAX_REDIRECTS; hops++) {
        AUTO_BUFFER next = {0};
        if (!exchange(request, url, &next, error))
            return false;
        if (next.length == 0)
            return request->status / 100 == 2 || explain_status(request, error);
        /* The hub describes a large file as it redirects; the storage behind it does not know the hash. */
        if (request->goal == GOAL_HEADERS && *header(request, "x-linked-size"))
            return true;
        if (!starts_with(next.data, "https://") &&
            !(starts_with(next.data, "http://") && starts_with(url, "http://")))
            return fail(error, ERROR_INVALID, "the hub redirects to an address that is not HTTPS");
        free(url);
        url = string_copy(next.data);
    }
    return fail(error, ERROR_INVALID, "the hub redirects more than %d times", MAX_REDIRECTS);
}

static bool attempt(Request *request, Error *error) {
    if (request->goal != GOAL_FILE)
        return follow_redirects(request, error);
    if (request->offset < request->file->size || request->file->size == UNKNOWN_SIZE) {
        if (!follow_redirects(request, error))
            return false;
    }
    request->may_retry = true;
    return request->offset >= request->file->size ||
           fail(error, ERROR_UNAVAILABLE, "the hub sent only part of the file");
}

/* The seconds until a quota is renewed, by a header such as `"api";r=0;t=55`, if that quota is used up. */
static double seconds_to_renewal(const char *limits) {
    double longest = 0;
    for (const char *item = limits; *item; item += strspn(item, ",")) {
        double remaining = -1, seconds = 0;
        for (; *item && *item != ','; item += strcspn(item, ";,")) {
            item += strspn(item, "; ");
            if (starts_with(item, "r="))
                remaining = strtod(item + 2, NULL);
            else if (starts_with(item, "t="))
                seconds = strtod(item + 2, NULL);
        }
        longest = remaining == 0 && seconds > longest ? seconds : longest;
    }
    return longest;
}

static double seconds_asked(const Request *request) {
    double after = strtod(header(request, "retry-after"), NULL);
    double renewal = request->status == 429 ? seconds_to_renewal(header(request, "ratelimit")) : 0;
    return after > renewal ? after : renewal;
}

static bool perform(Request *request, Error *error) {
    int64_t furthest = request->offset;
    for (int failures = 1; !attempt(request, error); failures++) {
        if (request->offset > furthest) {
            furthest = request->offset;
            failures = 1;
        }
        if (!request->may_retry || failures >= request->hub->attempts)
            return false;
        double asked = seconds_asked(request), doubling = 0.125 * (1 << failures);
        double pause = asked > doubling ? MIN(asked, MAX_PAUSE_SECONDS) : doubling;
        meter_break_line(&request->meter);
        log_warning("%s; trying again in %g s", error->message, pause);
        sleep_seconds(pause);
    }
    return true;
}

/* ---- The three kinds of request */

json_t *hub_describe_revision(const Hub *hub, const char *revision, Error *error) {
    char *escaped = curl_easy_escape(NULL, revision, 0);
    AUTO_FREE char *url = string_format("%s/api/models/%s/revision/%s", hub->endpoint, hub->model, escaped);
    curl_free(escaped);
    AUTO_REQUEST request = {.hub = hub, .url = url, .goal = GOAL_BODY};
    if (!perform(&request, error))
        return NULL;

    json_auto_t *answer =
        json_parse(buffer_string(&request.body), request.body.length, (JsonLimits){128, 2000000}, error);
    const char *commit = json_member_string(answer, "sha");
    if (commit && hub_is_hash(commit, SHA1_DIGITS) && json_is_array(json_member(answer, "siblings")))
        return json_incref(answer);
    error_set(error, ERROR_UNAVAILABLE, "the answer from %s does not describe a model", hub->endpoint);
    return NULL;
}

static char *file_url(const Hub *hub, const HubFile *file) {
    return string_format("%s/%s/resolve/%s/%s", hub->endpoint, hub->model, file->commit, file->name);
}

bool hub_describe_file(const Hub *hub, HubFile *file, Error *error) {
    AUTO_FREE char *url = file_url(hub, file);
    AUTO_REQUEST request = {.hub = hub, .url = url, .goal = GOAL_HEADERS};
    if (!perform(&request, error))
        return false;

    const char *size =
        header(&request, *header(&request, "x-linked-size") ? "x-linked-size" : "content-length");
    file->size = isdigit((unsigned char)*size) ? strtoll(size, NULL, 10) : UNKNOWN_SIZE;

    const char *tag = header(&request, *header(&request, "x-linked-etag") ? "x-linked-etag" : "etag");
    tag += strspn(tag, "W/\""); /* it is written "hash" or W/"hash" */
    AUTO_FREE char *hash = string_format("%.*s", (int)strcspn(tag, "\""), tag);
    if (!hub_is_hash(hash, SHA1_DIGITS) && !hub_is_hash(hash, SHA256_DIGITS))
        return fail(error, ERROR_INVALID, "the hub gives no checksum for it");
    memcpy(file->hash, hash, strlen(hash) + 1);
    return true;
}

bool hub_download(const Hub *hub, const HubFile *file, int descriptor, Error *error) {
    AUTO_FREE char *url = file_url(hub, file);
    AUTO_REQUEST request = {
        .hub = hub, .url = url, .goal = GOAL_FILE, .file = file, .descriptor = descriptor};
    request.offset = lseek(descriptor, 0, SEEK_END);
    request.meter = meter_start(file->name, request.offset, file->size);
    bool succeeded = perform(&request, error);
    meter_finish(&request.meter, request.offset);
    /* It is tried first, since a mirror may have no such limit. */
    if (!succeeded && error->kind == ERROR_INVALID && (double)file->size > MAX_PLAIN_GIGABYTES * 1e9)
        return fail(error, ERROR_INVALID,
                    "it has %.1f GB, and the hub serves no file over %d GB by plain HTTP (it answered %ld); "
                    "\"hf download %s\" uses its Xet protocol, and fills the same cache",
                    (double)file->size / 1e9, MAX_PLAIN_GIGABYTES, request.status, hub->model);
    return succeeded;
}
