/* The table of routes, and who may use them. */
#include "api/routes.h"

#include <string.h>

#include "api/dialects/anthropic.h"
#include "api/dialects/json_writer.h"
#include "api/respond.h"

typedef enum Access {
    ACCESS_OPEN,
    ACCESS_API_KEY, /* if there are any */
    ACCESS_ADMIN_KEY,
} Access;

typedef struct Route {
    const char *method;
    const char *path; /* a longer one than "/" that ends in a slash matches everything under it */
    Access access;
    /* On the loop, whatever the daemon's state. Without it, the request becomes a call. */
    void (*answer)(Api *api, HttpConnection *connection);
    Handler call;
} Route;

static void route_drill(Api *api, HttpConnection *connection) {
    api->daemon.drill(api->daemon.context, connection);
}

static const Route routes[] = {
    {"POST", "/v1/chat/completions", ACCESS_API_KEY, .call.dialect = &openai_chat},
    {"POST", "/v1/completions", ACCESS_API_KEY, .call.dialect = &openai_completions},
    {"POST", "/v1/responses", ACCESS_API_KEY, .call.dialect = &openai_responses},
    {"POST", "/v1/messages", ACCESS_API_KEY, .call.dialect = &anthropic_messages},
    {"POST", "/v1/messages/count_tokens", ACCESS_API_KEY, .call.compute = anthropic_count_tokens},
    {"POST", "/tokenize", ACCESS_API_KEY, .call.compute = route_tokenize},
    {"POST", "/detokenize", ACCESS_API_KEY, .call.compute = route_detokenize},
    {"GET", "/v1/models", ACCESS_API_KEY, .answer = route_models},
    {"GET", "/v1/models/", ACCESS_API_KEY, .answer = route_model},
    {"GET", "/status", ACCESS_API_KEY, .answer = route_status},
    {"GET", "/", ACCESS_OPEN, .answer = route_page},
    {"GET", "/health", ACCESS_OPEN, .answer = route_health},
    {"GET", "/version", ACCESS_OPEN, .answer = route_version},
    {"GET", "/metrics", ACCESS_OPEN, .answer = route_metrics},
    {"POST", "/admin/drill", ACCESS_ADMIN_KEY, .answer = route_drill},
};

static const Route *find_route(const Api *api, const char *path) {
    for (const Route *route = routes; route < routes + COUNT_OF(routes); route++) {
        size_t length = strlen(route->path);
        bool is_folder = length > 1 && route->path[length - 1] == '/';
        bool matches = strncmp(path, route->path, length) == 0 && (!path[length] || is_folder);
        if (matches && (route->access != ACCESS_ADMIN_KEY || api->admin_keys.count > 0))
            return route;
    }
    return NULL;
}

/* These are polled, and are all that a follower answers. */
static bool is_monitoring(const Route *route) {
    return route->answer == route_health || route->answer == route_status || route->answer == route_metrics;
}

static bool allows_method(const Route *route, const char *method) {
    return strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, route->method) == 0;
}

/* The name of the key that lets the request in, "" if it needs none, or NULL. */
static const char *admit(const Api *api, const Route *route, const char *credential) {
    if (route->access == ACCESS_ADMIN_KEY)
        return keys_accept(&api->admin_keys, credential);
    if (route->access == ACCESS_OPEN || api->api_keys.count == 0)
        return "";
    return keys_accept(&api->api_keys, credential);
}

/* A browser asks before it sends a key, so this needs none. The wildcard does not cover Authorization. */
static void answer_preflight(HttpConnection *connection, const Route *route) {
    AUTO_FREE char *headers = string_format("Access-Control-Allow-Methods: %s\r\n"
                                            "Access-Control-Allow-Headers: *, Authorization\r\n"
                                            "Access-Control-Max-Age: 600\r\n",
                                            route->method);
    http_respond(connection, 200, headers, &(Buffer){0});
}

/* The request's route; or NULL, after answering a request that is not for one to handle. */
static const Route *require_route(const Api *api, HttpConnection *connection) {
    const HttpHead *head = http_head(connection);
    const Route *route = find_route(api, head->path);
    Problem problem;
    if (!route) {
        problem_set(&problem, PROBLEM_NO_ROUTE, "", "there is no route %s", head->path);
        respond_problem(connection, &problem);
    } else if (api->config->cluster.host > 0 && !is_monitoring(route)) {
        problem_set(
            &problem, PROBLEM_NO_ROUTE, "",
            "this is host %d of a group, which answers only /health, /status and /metrics; ask host 0",
            api->config->cluster.host);
        respond_problem(connection, &problem);
        route = NULL;
    } else if (strcmp(head->method, "OPTIONS") == 0 && http_allows_origin(connection)) {
        answer_preflight(connection, route);
        route = NULL;
    } else if (!allows_method(route, head->method)) {
        AUTO_FREE char *headers = string_format(JSON_HEADERS "Allow: %s\r\n", route->method);
        problem_set(&problem, PROBLEM_METHOD, "", "%s takes %s, not %s", head->path, route->method,
                    head->method);
        respond_problem_with(connection, &problem, headers);
        route = NULL;
    }
    return route;
}

/* ---- The HTTP server's handlers */

static void screen(void *context, HttpConnection *connection, const char *credential) {
    const Api *api = context;
    /* No later process may see an operator's command, let alone carry it out again. */
    if (strncmp(http_head(connection)->path, "/admin", strlen("/admin")) == 0)
        http_forget(connection);
    const Route *route = require_route(api, connection);
    if (!route)
        return;
    const HttpHead *head = http_head(connection);
    Problem problem;
    const char *key_name = admit(api, route, credential);
    http_set_key_name(connection, key_name ? key_name : "");
    if (!key_name) {
        problem_set(&problem, PROBLEM_BAD_KEY, "", "%s; send it as \"Authorization: Bearer KEY\"",
                    *credential ? "the key is not valid" : "this route needs a key");
        respond_problem(connection, &problem);
    } else if (strcmp(route->method, "GET") == 0 && (head->chunked || head->content_length > 0)) {
        /* Otherwise a client without a key could use up the room for bodies. */
        problem_set(&problem, PROBLEM_INVALID, "", "%s %s takes no body", head->method, head->path);
        respond_problem(connection, &problem);
    }
}

static void handle(void *context, HttpConnection *connection) {
    Api *api = context;
    const Route *route = require_route(api, connection);
    if (route && route->answer)
        route->answer(api, connection);
    else if (route)
        call_begin(api->calls, &route->call, connection);
}

static void resume(void *context, HttpConnection *connection, const Buffer *notes) {
    Api *api = context;
    const Route *route = find_route(api, http_head(connection)->path);
    if (route && !route->answer)
        call_resume(api->calls, &route->call, connection, notes);
    else
        handle(context, connection);
}

static void refuse(void *context, HttpConnection *connection, int status, const char *reason) {
    (void)context;
    Problem problem;
    problem_set(&problem, problem_kind_for_status(status), "", "%s", reason);
    respond_problem(connection, &problem);
}

static void account(void *context, HttpConnection *connection, const HttpEnding *ending) {
    Api *api = context;
    const HttpHead *head = http_head(connection);
    const Route *route = find_route(api, head->path);
    if (ending->error_code)
        metrics_count_error(&api->metrics, ending->error_code);
    if (!api->config->request_log || (route && is_monitoring(route) && !ending->error_code))
        return;
    const uint64_t *marks = http_marks(connection);
    bool was_kept_call = ending->notes && marks[MARK_ARRIVAL] != 0;
    const Usage usage = ending->observer ? call_usage(ending->observer)
                        : was_kept_call  ? call_usage_as_kept(marks, ending->notes)
                                         : (Usage){0};
    if (!request_log_write(head, ending, ending->observer || was_kept_call ? &usage : NULL))
        api->metrics.counters[COUNT_UNLOGGED]++;
}

HttpHandlers routes_handlers(Api *api) {
    return (HttpHandlers){screen, handle, resume, refuse, account, api};
}
