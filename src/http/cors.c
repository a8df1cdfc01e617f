/* Which web pages may read answers: the Origin of a request against the server's list. */
#include <string.h>
#include <strings.h>

#include "http/connection.h"

bool http_allows_origin(const HttpConnection *connection) {
    const char *origin = connection->head.origin, *entry = connection->server->options.cors_origins;
    while (*origin && entry && *entry) {
        size_t length = strcspn(entry, ",");
        if (*entry == '*' || (length == strlen(origin) && strncasecmp(entry, origin, length) == 0))
            return true;
        entry += length + (entry[length] == ',');
    }
    return false;
}

char *connection_cors_headers(const HttpConnection *connection) {
    if (!http_allows_origin(connection))
        return string_copy(connection->server->options.cors_origins ? "Vary: Origin\r\n" : "");
    return string_format("Vary: Origin\r\n"
                         "Access-Control-Allow-Origin: %s\r\n"
                         "Access-Control-Expose-Headers: Retry-After, X-Request-Id\r\n",
                         connection->head.origin);
}
