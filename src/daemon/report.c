/* The daemon's account of itself, for /health, /status and /metrics. */
#include <string.h>
#include <unistd.h>

#include "daemon/server.h"

static bool is_healthy(Server *server) {
    return server->state == SERVER_READY && supervisor_is_healthy(server->supervisor);
}

const char *report_state(void *context) {
    Server *server = context;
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

static json_t *describe_load(Server *server) {
    /* The context is known from the moment the engine is ready. */
    EngineLoad load = server->api.model.context > 0 ? engine_load(server->engine) : (EngineLoad){0};
    HttpLoad http = http_server_load(server->http);
    const struct {
        const char *key;
        uint64_t value;
    } counts[] = {
        {"context", load.context},
        {"running", load.running},
        {"waiting", load.waiting + calls_before_engine(server->api.calls)},
        {"pages_used", load.pages_used},
        {"page_count", load.page_count},
        {"preemptions", load.preemptions},
        {"prefix_queries", load.prefix_queries},
        {"prefix_hits", load.prefix_hits},
        {"drafted", load.drafted},
        {"accepted", load.accepted},
        {"steps", load.steps},
        {"connections", http.connections},
        {"request_memory_bytes", http.held_bytes},
        {"over_budget", http.refusals},
        {"unkept_requests", http.unkept},
        {"ever_unkept", http.ever_unkept},
        {"journal_bytes", server->connections.journal ? journal_used_bytes(server->connections.journal) : 0},
    };
    json_t *object = json_pack("{s:f}", "kv_cache_usage", (double)load.pages_used / MAX(load.page_count, 1));
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        json_object_set_new(object, counts[i].key, json_integer((json_int_t)counts[i].value));
    return object;
}

json_t *report_status(void *context) {
    Server *server = context;
    const char *model = server->api.model.name;
    json_t *status =
        json_pack("{s:i, s:s, s:b, s:o, s:I, s:b, s:o}", "pid", (int)getpid(), "state", report_state(server),
                  "healthy", is_healthy(server), "model", json_text(model, strlen(model)), "started",
                  (json_int_t)server->api.started, "keeps_requests", server->connections.is_keeping, "load",
                  describe_load(server));
    json_object_set_new(status, "takes_images", json_boolean(server->api.model.tower));
    if (server->cluster)
        json_object_set_new(status, "cluster", cluster_report(server->cluster));
    json_object_update_new(status, supervisor_report(server->supervisor));
    return status;
}
