/* The status, type and code of each kind of failure. */
#include "api/problem.h"

#include <stdio.h>

#include "api/dialects/json_writer.h"

static const struct {
    int status;
    const char *code;
    const char *headers;
} kinds[] = {
    [PROBLEM_INVALID] = {400, "invalid_request", JSON_HEADERS},
    [PROBLEM_UNSUPPORTED] = {400, "unsupported_parameter", JSON_HEADERS},
    [PROBLEM_TOO_LONG] = {400, "context_length_exceeded", JSON_HEADERS},
    [PROBLEM_BAD_KEY] = {401, "invalid_api_key", JSON_HEADERS "WWW-Authenticate: Bearer\r\n"},
    [PROBLEM_NO_ROUTE] = {404, "unknown_url", JSON_HEADERS},
    [PROBLEM_NO_MODEL] = {404, "model_not_found", JSON_HEADERS},
    [PROBLEM_METHOD] = {405, "method_not_allowed", JSON_HEADERS},
    [PROBLEM_TOO_SLOW] = {408, "request_timeout", JSON_HEADERS},
    [PROBLEM_BODY_TOO_LARGE] = {413, "request_too_large", JSON_HEADERS},
    [PROBLEM_HEAD_TOO_LARGE] = {431, "headers_too_large", JSON_HEADERS},
    /* Not a 5xx, which clients would retry. */
    [PROBLEM_POISON] = {422, "request_causes_fault", JSON_HEADERS},
    [PROBLEM_QUEUE_FULL] = {429, "queue_full", JSON_HEADERS "Retry-After: 1\r\n"},
    [PROBLEM_NOT_FINITE] = {500, "logits_not_finite", JSON_HEADERS},
    [PROBLEM_UNAVAILABLE] = {503, "service_unavailable", JSON_HEADERS "Retry-After: 1\r\n"},
};

_Static_assert(COUNT_OF(kinds) == PROBLEM_KIND_COUNT, "the count follows the last kind");

void problem_set(Problem *problem, ProblemKind kind, const char *parameter, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    problem->kind = kind;
    snprintf(problem->parameter, sizeof problem->parameter, "%s", parameter);
    vsnprintf(problem->message, sizeof problem->message, format, arguments);
    va_end(arguments);
}

int problem_status(const Problem *problem) {
    return kinds[problem->kind].status;
}

const char *problem_kind_code(ProblemKind kind) {
    return kinds[kind].code;
}

const char *problem_code(const Problem *problem) {
    return problem_kind_code(problem->kind);
}

ProblemKind problem_kind_for_status(int status) {
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++)
        if (kinds[kind].status == status)
            return (ProblemKind)kind;
    return PROBLEM_INVALID;
}

const char *problem_headers(const Problem *problem) {
    return kinds[problem->kind].headers;
}

void problem_write(const Problem *problem, Buffer *json) {
    int status = problem_status(problem);
    const char *type = status >= 500   ? "server_error"
                       : status == 429 ? "rate_limit_error"
                                       : "invalid_request_error";
    buffer_append_string(json, "{\"error\":{\"message\":");
    json_write_string(json, problem->message);
    buffer_printf(json, ",\"type\":\"%s\",\"param\":", type);
    if (*problem->parameter)
        json_write_string(json, problem->parameter);
    else
        buffer_append_string(json, "null");
    buffer_printf(json, ",\"code\":\"%s\"}}", kinds[problem->kind].code);
}
