/* The routes that describe the daemon: /health, /version, /status, /metrics and /v1/models. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "api/dialects/openai.h"
#include "api/respond.h"
#include "api/routes.h"

static json_t *model_name(const Api *api) {
    return json_text(api->model.name, strlen(api->model.name));
}

void route_health(Api *api, HttpConnection *connection) {
    const char *state = api->daemon.state(api->daemon.context);
    json_auto_t *health = json_pack("{s:s}", "state", state);
    respond_json(connection, strcmp(state, "ready") == 0 ? 200 : 503, health);
}

void route_version(Api *api, HttpConnection *connection) {
    (void)api;
    json_auto_t *version = json_pack("{s:s}", "version", TPD_VERSION);
    respond_json(connection, 200, version);
}

void route_status(Api *api, HttpConnection *connection) {
    json_auto_t *status = api->daemon.report(api->daemon.context);
    const uint64_t *counters = api->metrics.counters;
    json_object_set_new(status, "tokens",
                        json_pack("{s:I, s:I}", "prompt", (json_int_t)counters[COUNT_PROMPT_TOKENS],
                                  "generated", (json_int_t)counters[COUNT_GENERATED_TOKENS]));
    json_object_set_new(status, "takes_drills", json_boolean(api->admin_keys.count > 0));
    respond_json(connection, 200, status);
}

void route_metrics(Api *api, HttpConnection *connection) {
    json_auto_t *status = api->daemon.report(api->daemon.context);
    AUTO_BUFFER text = {0};
    metrics_write(&api->metrics, status, &text);
    http_respond(connection, 200, "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n", &text);
}

/* ---- Models */

static json_t *describe_model(const Api *api) {
    int context = api->model.context;
    return json_pack("{s:o, s:s, s:I, s:s, s:o*}", "id", model_name(api), "object", "model", "created",
                     (json_int_t)api->started, "owned_by", "tpd", "max_model_len",
                     context > 0 ? json_integer(context) : NULL);
}

void route_models(Api *api, HttpConnection *connection) {
    json_auto_t *list = json_pack("{s:s, s:[o]}", "object", "list", "data", describe_model(api));
    respond_json(connection, 200, list);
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

void route_model(Api *api, HttpConnection *connection) {
    AUTO_BUFFER name = {0};
    append_unescaped(&name, http_head(connection)->path + strlen("/v1/models/"));
    json_auto_t *asked = json_pack("{s:o}", "model", json_text(name.data, name.length));
    json_auto_t *model = describe_model(api);
    Problem problem;
    if (openai_check_model(asked, &api->model, &problem))
        respond_json(connection, 200, model);
    else
        respond_problem(connection, &problem);
}
