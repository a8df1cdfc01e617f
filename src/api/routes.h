/* The routes, and what answers each. For the loop, unless a function says otherwise. */
#pragma once

#include "api/api.h"

HttpHandlers routes_handlers(Api *api);

/* status.c */
void route_health(Api *api, HttpConnection *connection);
void route_version(Api *api, HttpConnection *connection);
void route_status(Api *api, HttpConnection *connection);
void route_metrics(Api *api, HttpConnection *connection);
void route_models(Api *api, HttpConnection *connection);
void route_model(Api *api, HttpConnection *connection);

/* page/page.c */
void route_page(Api *api, HttpConnection *connection);

/* tokenize.c, on a worker */
bool route_tokenize(const ServedModel *model, const json_t *document, Buffer *json, Problem *problem);
bool route_detokenize(const ServedModel *model, const json_t *document, Buffer *json, Problem *problem);
