/* The routes, and what answers each. For the loop, unless a function says otherwise. */
#pragma once

#include "api/dialects/dialect.h"
#include "tpd/http.h"

typedef struct Server Server;

typedef enum Access {
    ACCESS_OPEN,
    ACCESS_API_KEY, /* if there are any */
    ACCESS_ADMIN_KEY,
} Access;

typedef enum RouteKind {
    ROUTE_IMMEDIATE, /* answered on the loop, whatever the daemon's state */
    ROUTE_COMPUTED,  /* on a worker, once the model is loaded */
    ROUTE_GENERATED, /* by the engine */
} RouteKind;

typedef struct Route {
    const char *method;
    const char *path; /* one that ends in a slash matches everything under it */
    Access access;
    RouteKind kind;
    union {
        void (*answer)(Server *server, HttpConnection *connection);
        bool (*compute)(const ServedModel *model, const json_t *document, Buffer *json, Problem *problem);
        const Dialect *dialect;
    };
} Route;

HttpHandlers routes_handlers(Server *server);
void route_respond_json(HttpConnection *connection, int status, const json_t *value);
void route_respond_problem(HttpConnection *connection, const Problem *problem);

/* status.c */
void route_health(Server *server, HttpConnection *connection);
void route_status(Server *server, HttpConnection *connection);
void route_metrics(Server *server, HttpConnection *connection);
void route_models(Server *server, HttpConnection *connection);
void route_model(Server *server, HttpConnection *connection);

/* anthropic_read.c, on a worker */
bool route_count_tokens(const ServedModel *model, const json_t *document, Buffer *json, Problem *problem);

/* drill.c */
void route_drill(Server *server, HttpConnection *connection);

/* tokenize.c, on a worker */
bool route_tokenize(const ServedModel *model, const json_t *document, Buffer *json, Problem *problem);
bool route_detokenize(const ServedModel *model, const json_t *document, Buffer *json, Problem *problem);
