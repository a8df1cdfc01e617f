/* What the routes see of the daemon, which owns it. For the loop; workers read `model` and nothing else. */
#pragma once

#include "api/call.h"
#include "api/keys.h"

/* The questions and orders that concern the daemon's own life. */
typedef struct DaemonHooks {
    const char *(*state)(void *context); /* as /health names it; only "ready" is healthy */
    json_t *(*report)(void *context);    /* the answer to /status */
    void (*drill)(void *context, HttpConnection *connection);
    void *context;
} DaemonHooks;

typedef struct Api {
    const Config *config;
    time_t started;
    ServedModel model;
    Keys api_keys;
    Keys admin_keys;
    Metrics metrics;
    Calls *calls;
    DaemonHooks daemon;
} Api;
