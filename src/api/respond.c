/* Values and problems as HTTP answers. */
#include "api/respond.h"

#include <string.h>

#include "api/dialects/anthropic.h"
#include "api/dialects/json_writer.h"

void respond_json(HttpConnection *connection, int status, const json_t *value) {
    AUTO_BUFFER body = {0};
    buffer_append_json(&body, value);
    http_respond(connection, status, JSON_HEADERS, &body);
}

void respond_problem_with(HttpConnection *connection, const Problem *problem, const char *headers) {
    AUTO_BUFFER body = {0};
    if (strncmp(http_head(connection)->path, "/v1/messages", strlen("/v1/messages")) == 0)
        anthropic_write_problem(problem, &body);
    else
        problem_write(problem, &body);
    http_set_error_code(connection, problem_code(problem));
    http_respond(connection, problem_status(problem), headers, &body);
}

void respond_problem(HttpConnection *connection, const Problem *problem) {
    respond_problem_with(connection, problem, problem_headers(problem));
}
