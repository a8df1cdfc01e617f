/* libcurl as the client commands use it. */
#include "cli/transfer.h"

#include <stdlib.h>
#include <string.h>

bool transfer_start_library(Error *error) {
    CURLcode code = curl_global_init(CURL_GLOBAL_DEFAULT);
    if (code != CURLE_OK)
        return fail(error, ERROR_UNAVAILABLE, "cannot start libcurl: %s", curl_easy_strerror(code));
    atexit(curl_global_cleanup);
    return true;
}

const char *transfer_setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

CURL *transfer_new(const char *url, int stall_seconds, char problem[CURL_ERROR_SIZE]) {
    CURL *curl = curl_easy_init();
    if (!curl)
        abort(); /* no memory, as in allocate() */
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "tpd/" TPD_VERSION);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, problem);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)MIN(stall_seconds, 30));
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)stall_seconds);

    /* The curl program reads these variables, but the library does not. */
    const char *bundle = transfer_setting("CURL_CA_BUNDLE");
    if (bundle || (bundle = transfer_setting("SSL_CERT_FILE")))
        curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
    const char *folder = transfer_setting("SSL_CERT_DIR");
    if (folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, folder);
    return curl;
}

void transfer_authorization(Buffer *header, const char *text) {
    static const char space[] = " \t\r\n";
    text += strspn(text, space);
    if (*text)
        buffer_printf(header, "Authorization: Bearer %.*s", (int)strcspn(text, space), text);
}

void transfer_append_reason(Buffer *message, const char *body, size_t length) {
    Error ignored;
    json_auto_t *answer = json_parse(body, length, (JsonLimits){32, 10000}, &ignored);
    const json_t *problem = json_member(answer, "error");
    const char *reason =
        json_is_string(problem) ? json_string_value(problem) : json_member_string(problem, "message");
    if (reason)
        buffer_printf(message, ": %.300s", reason);
}
