/* The routes that describe the daemon: /health, /status, /metrics and /v1/models. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "api/dialects/openai.h"
#include "daemon/server.h"

static bool is_healthy(Server *server) {
    return server->state == SERVER_READY && supervisor_is_healthy(server->supervisor);
}

static const char *state_name(Server *server) {
    static const char *const names[] = {[SERVER_LOADING] = "loading",
                                        [SERVER_READY] = "ready",
                                        [SERVER_DRAINING] = "draining",
                                        [SERVER_FAULTED] = "faulted",
                                        [SERVER_STOPPED] = "stopped"};
    if (server->state == SERVER_LOADING && server->cluster &&
        cluster_state(server->cluster, NULL) == CLUSTER_WAITING)
        return "waiting";
    return server->state == SERVER_READY && !is_healthy(server) ? "stalled" : names[server->state];
}

static json_t *model_name(const Server *server) {
    return json_text(server->model.name, strlen(server->model.name));
}

void route_health(Server *server, HttpConnection *connection) {
    json_auto_t *health = json_pack("{s:s}", "state", state_name(server));
    route_respond_json(connection, is_healthy(server) ? 200 : 503, health);
}

static json_t *describe_load(Server *server) {
    /* The context is known from the moment the engine is ready. */
    EngineLoad load = server->model.context > 0 ? engine_load(server->engine) : (EngineLoad){0};
    const struct {
        const char *key;
        uint64_t value;
    } counts[] = {
        {"context", load.context},
        {"running", load.running},
        {"waiting", load.waiting + calls_before_engine(&server->calls)},
        {"pages_used", load.pages_used},
        {"page_count", load.page_count},
        {"preemptions", load.preemptions},
        {"prefix_queries", load.prefix_queries},
        {"prefix_hits", load.prefix_hits},
        {"steps", load.steps},
        {"connections", http_server_connections(server->http)},
        {"journal_bytes",
         server->connections.is_keeping ? journal_used_bytes(server->connections.journal) : 0},
    };
    json_t *object = json_pack("{s:f}", "kv_cache_usage", (double)load.pages_used / MAX(load.page_count, 1));
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        json_object_set_new(object, counts[i].key, json_integer((json_int_t)counts[i].value));
    return object;
}

static json_t *describe_daemon(Server *server) {
    json_t *status = json_pack("{s:i, s:s, s:b, s:o, s:I, s:b, s:o}", "pid", (int)getpid(), "state",
                               state_name(server), "healthy", is_healthy(server), "model", model_name(server),
                               "started", (json_int_t)server->started, "keeps_requests",
                               server->connections.is_keeping, "load", describe_load(server));
    if (server->cluster)
        json_object_set_new(status, "cluster", cluster_report(server->cluster));
    json_object_update_new(status, supervisor_report(server->supervisor));
    return status;
}

void route_status(Server *server, HttpConnection *connection) {
    json_auto_t *status = describe_daemon(server);
    route_respond_json(connection, 200, status);
}

void route_metrics(Server *server, HttpConnection *connection) {
    json_auto_t *status = describe_daemon(server);
    AUTO_BUFFER text = {0};
    metrics_write(&server->metrics, status, &text);
    http_respond(connection, 200, "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n", &text);
}

/* ---- Models */

static json_t *describe_model(const Server *server) {
    int context = server->model.context;
    return json_pack("{s:o, s:s, s:I, s:s, s:o*}", "id", model_name(server), "object", "model", "created",
                     (json_int_t)server->started, "owned_by", "tpd", "max_model_len",
                     context > 0 ? json_integer(context) : NULL);
}

void route_models(Server *server, HttpConnection *connection) {
    json_auto_t *list = json_pack("{s:s, s:[o]}", "object", "list", "data", describe_model(server));
    route_respond_json(connection, 200, list);
}

static void append_unescaped(Buffer *text, const char *escaped) {
    for (const char *at = escaped; *at; at++) {
        if (at[0] == '%' && isxdigit((unsigned char)at[1]) && isxdigit((unsigned char)at[2])) {
            buffer_append_byte(text, (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16));
            at += 2;
        } else {
            buffer_append_byte(text, *at);
        }
    }
}

void route_model(Server *server, HttpConnection *connection) {
    AUTO_BUFFER name = {0};
    append_unescaped(&name, http_head(connection)->path + strlen("/v1/models/"));
    json_auto_t *asked = json_pack("{s:o}", "model", json_text(name.data, name.length));
    json_auto_t *model = describe_model(server);
    Problem problem;
    if (openai_check_model(asked, &server->model, &problem))
        route_respond_json(connection, 200, model);
    else
        route_respond_problem(connection, &problem);
}
