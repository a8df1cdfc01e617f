/* The daemon's life: starting, the event loop, and its three endings: a stop, a hand-over and a fault. */
#include "daemon/server.h"

#include <stdlib.h>
#include <sysexits.h>

#include "api/routes.h"
#include "daemon/access.h"
#include "daemon/journal_v1.h"

/* How long the threads get to end, once no request is left. */
static const double TEARDOWN_S = 4;
static const double DRAIN_CHECK_S = 0.01;
/* A follower waits this much longer than a drain, since it is the leader that ends one. */
static const double FOLLOWER_GRACE_S = 1;

static const HttpLimits http_limits = {
    .head_bytes = 32 << 10,
    .body_bytes = 32 << 20,
    .idle_timeout_s = 120,
    .request_timeout_s = 30,
    .body_bytes_per_s = 4096,
    .write_timeout_s = 300,
};

/* ---- Endings */

static void stop(Server *server) {
    server->state = SERVER_STOPPED;
    ev_break(server->loop, EVBREAK_ALL);
}

static void fail_to_start(Server *server, const Error *error) {
    server->has_failed = true;
    server->error = *error;
    supervisor_stopping(server->supervisor, TEARDOWN_S, error_exit_code(error));
    stop(server);
}

static void deliver_events(Server *server) {
    engine_take_events(server->engine, &server->events);
    for (size_t i = 0; i < server->events.count; i++) {
        progress_tick(supervisor_loop_progress(server->supervisor));
        calls_deliver(server->api.calls, &server->events.events[i]);
    }
}

/* Sends an error to the clients that no later process will answer. */
static void tell_clients(Server *server, bool kept_too, const char *reason) {
    calls_fail(server->api.calls, kept_too, reason);
    http_server_refuse_partial(server->http, kept_too, reason);
    http_server_flush(server->http);
}

static void on_fault(struct ev_loop *loop, ev_async *watcher, int events) {
    (void)loop, (void)events;
    Server *server = watcher->data;
    if (server->state == SERVER_STOPPED)
        return;
    /* A unit that is being stopped is not restarted. */
    server->state = SERVER_FAULTED;
    calls_close(server->api.calls);
    ev_timer_stop(server->loop, &server->drain);
    if (server->connections.is_keeping)
        http_server_stop_accepting(server->http);
    deliver_events(server);
    tell_clients(server, server->is_stopping,
                 "the server has had a fault and is exiting; send the request again");
    supervisor_clients_told(server->supervisor);
}

/* No step can finish without every host. So a host whose group ends on purpose exits at once, as in a
 * hand-over: for good if it is being stopped, and otherwise so that systemd starts it for the next group. */
static void leave_group(Server *server) {
    Error why = {ERROR_UNAVAILABLE, "this host is stopping"};
    cluster_state(server->cluster, &why);
    log_info("the group has ended: %s", why.message);
    cluster_leave(server->cluster, why.message);
    deliver_events(server);
    tell_clients(server, server->is_stopping, "a host of the group has left; send the request again");
    listeners_remove_file(server);
    supervisor_hand_over(server->supervisor, server->is_stopping ? EXIT_SUCCESS : EX_UNAVAILABLE);
}

void server_hand_over(Server *server, int exit_code) {
    if (server->state >= SERVER_FAULTED)
        return;
    /* One that is being stopped asks for no successor. */
    if (server->is_stopping)
        exit_code = EXIT_SUCCESS;
    log_info("handing over to the next process");
    if (server->cluster)
        cluster_leave(server->cluster, "it is restarting");
    deliver_events(server);
    tell_clients(server, false, "the server is restarting; send the request again");
    supervisor_hand_over(server->supervisor, exit_code);
}

static void end_drain(Server *server) {
    if (server->is_stopping && !server_follows(server))
        stop(server);
    else
        leave_group(server);
}

static void on_drain_check(struct ev_loop *loop, ev_timer *timer, int events) {
    (void)loop, (void)events;
    Server *server = timer->data;
    if (!server_follows(server) && !http_server_is_busy(server->http))
        server->drain_ends = 0;
    if (clock_seconds() >= server->drain_ends)
        end_drain(server);
}

static void begin_drain(Server *server, double timeout_s) {
    supervisor_set_status(server->supervisor, "draining");
    server->state = SERVER_DRAINING;
    calls_drain(server->api.calls);
    server->drain_ends = clock_seconds() + timeout_s;
    ev_timer_start(server->loop, &server->drain);
}

/* A second signal does not wait for the drain; nor is there anything to drain while loading. */
void server_stop(Server *server) {
    if (server->state >= SERVER_FAULTED)
        return;
    bool is_second = server->is_stopping;
    server->is_stopping = true;
    double timeout_s = server->config->drain_timeout_s;
    if (server->state == SERVER_LOADING) {
        supervisor_stopping(server->supervisor, TEARDOWN_S, EXIT_SUCCESS);
        stop(server);
    } else if (is_second) {
        supervisor_stopping(server->supervisor, TEARDOWN_S, EXIT_SUCCESS);
        end_drain(server);
    } else if (server_follows(server)) {
        log_info("stopping; the leader's requests have up to %g s to finish", timeout_s);
        supervisor_stopping(server->supervisor, timeout_s + TEARDOWN_S, EXIT_SUCCESS);
        cluster_ask_to_drain(server->cluster);
        begin_drain(server, timeout_s + FOLLOWER_GRACE_S);
    } else {
        log_info("stopping; %zu requests have up to %g s to finish", calls_count(server->api.calls),
                 timeout_s);
        supervisor_stopping(server->supervisor, timeout_s + TEARDOWN_S, EXIT_SUCCESS);
        begin_drain(server, timeout_s);
    }
}

static void check_group(Server *server) {
    if (!server->cluster || server->state >= SERVER_FAULTED)
        return;
    Error why;
    ClusterState state = cluster_state(server->cluster, &why);
    if (state == CLUSTER_DISBANDED || (state == CLUSTER_DRAINING && server->state == SERVER_LOADING)) {
        leave_group(server);
    } else if (state == CLUSTER_DRAINING && server->state == SERVER_READY) {
        double timeout_s = server->config->drain_timeout_s;
        log_info("%s; %zu requests have up to %g s to finish", why.message, calls_count(server->api.calls),
                 timeout_s);
        begin_drain(server, timeout_s);
    }
}

/* ---- Becoming ready */

static void become_ready(Server *server) {
    ServedModel *model = &server->api.model;
    EngineLoad load = engine_load(server->engine);
    model->context = load.context;
    if (!server_follows(server)) {
        served_model_complete(model, checkpoint_generation_defaults(server->checkpoint), load.context);
        served_model_use_tower(model, load.tower, load.why_no_tower);
    }

    Drill poison;
    if (quarantine_kept_drill(server->quarantine, &poison)) {
        poison.rank %= load.rank_count;
        engine_drill(server->engine, &poison);
    }

    server->state = SERVER_READY;
    calls_open(server->api.calls);
    AUTO_FREE char *status =
        server_follows(server)
            ? string_format("following the leader at %s with %s", server->config->cluster.leader, model->name)
            : string_format("serving %s on %s", model->name, server->urls.data);
    supervisor_set_status(server->supervisor, "%s", status);
    supervisor_ready(server->supervisor);
    log_info("%s", status);
}

static void check_start(Server *server) {
    if (server->state != SERVER_LOADING)
        return;
    Error error;
    EngineState state = engine_state(server->engine, &error);
    if (state == ENGINE_FAILED)
        fail_to_start(server, &error);
    else if (state == ENGINE_READY && server->loaders_left == 0)
        become_ready(server);
}

static void on_engine_news(struct ev_loop *loop, ev_async *watcher, int events) {
    (void)loop, (void)events;
    check_start(watcher->data);
    deliver_events(watcher->data);
    check_group(watcher->data);
}

static void load_tokenizer(void *context) {
    Loader *loader = context;
    Server *server = loader->server;
    server->api.model.tokenizer = tokenizer_load(checkpoint_folder(server->checkpoint), &loader->error);
    loader->has_failed = !server->api.model.tokenizer;
}

static void load_template(void *context) {
    Loader *loader = context;
    Server *server = loader->server;
    loader->has_failed =
        !served_model_load_template(&server->api.model, checkpoint_folder(server->checkpoint),
                                    server->config->chat_template, &loader->error);
}

static void on_loaded(void *context) {
    Loader *loader = context;
    Server *server = loader->server;
    server->loaders_left--;
    if (loader->has_failed && server->state == SERVER_LOADING)
        fail_to_start(server, &loader->error);
    check_start(server);
}

static void start_loader(Server *server, void (*load)(void *context)) {
    Loader *loader = &server->loaders[server->loaders_left++];
    loader->server = server;
    loader->task = (Task){.run = load, .finish = on_loaded, .context = loader};
    worker_pool_submit(server->workers, &loader->task);
}

/* ---- The loop */

static void wake_for_engine(void *context) {
    Server *server = context;
    ev_async_send(server->loop, &server->engine_news);
}

static void wake_for_fault(void *context) {
    Server *server = context;
    ev_async_send(server->loop, &server->fault_news);
}

static void before_sleep(struct ev_loop *loop) {
    Progress *progress = ev_userdata(loop);
    progress->finished++;
}

static void after_sleep(struct ev_loop *loop) {
    Progress *progress = ev_userdata(loop);
    progress->begun++;
}

static void start_watchers(Server *server) {
    signals_start(server);
    ev_async_init(&server->engine_news, on_engine_news);
    ev_async_init(&server->fault_news, on_fault);
    ev_timer_init(&server->drain, on_drain_check, 0, DRAIN_CHECK_S);
    server->engine_news.data = server->fault_news.data = server->drain.data = server;
    ev_async_start(server->loop, &server->engine_news);
    ev_async_start(server->loop, &server->fault_news);
}

static void run_loop(Server *server) {
    ev_set_userdata(server->loop, supervisor_loop_progress(server->supervisor));
    ev_set_loop_release_cb(server->loop, before_sleep, after_sleep);
    after_sleep(server->loop);
    ev_run(server->loop, 0);
    before_sleep(server->loop);
}

/* ---- Setting up and taking down */

static bool start_http(Server *server, Error *error) {
    HttpOptions options = {.loop = server->loop,
                           .progress = supervisor_loop_progress(server->supervisor),
                           .limits = http_limits,
                           .cors_origins = server->config->cors_origins,
                           .handlers = routes_handlers(&server->api),
                           .keeper = connection_store_for_http(&server->connections)};
    options.limits.all_request_bytes = (size_t)server->config->request_memory_mib << 20;
    options.limits.connections = listeners_connection_limit();
    server->http = http_server_new(&options);
    return listeners_open(server, error);
}

static bool start_cluster(Server *server, Error *error) {
    if (server->config->cluster.hosts == 1)
        return true;
    server->cluster = cluster_new(server->config, server->supervisor, wake_for_engine, server, error);
    return server->cluster != NULL;
}

static bool start_engine(Server *server, Error *error) {
    const EngineOptions options = {
        .config = server->config,
        .checkpoint = server->checkpoint,
        .supervisor = server->supervisor,
        .store = server->store,
        .flight = server->connections.journal ? journal_flight(server->connections.journal) : NULL,
        .decoding = quarantine_decoding_slot(server->quarantine),
        .cluster = server->cluster,
        .wake = wake_for_engine,
        .wake_context = server,
    };
    server->engine = engine_start(&options, error);
    return server->engine != NULL;
}

/* A follower has no requests. A leader that keeps none still needs the request journal, for blame. */
static void open_journal(Server *server) {
    connection_store_open(&server->connections, server->store, server->loop, !server_follows(server),
                          server->config->restart.keep_requests);
    Journal *journal = server->connections.journal;
    if (journal) {
        journal_set_progress(journal, supervisor_loop_progress(server->supervisor));
        journal_v1_migrate(journal, server->checkpoint);
        supervisor_keep_ending(server->supervisor, &journal_evidence(journal)->ending);
    }
    server->quarantine = quarantine_open(journal, supervisor_previous_ending(server->supervisor));
}

static void start_calls(Server *server) {
    server->api.calls = calls_new(&(CallsOptions){
        .config = server->config,
        .model = &server->api.model,
        .metrics = &server->api.metrics,
        .loop = server->loop,
        .progress = supervisor_loop_progress(server->supervisor),
        .workers = server->workers,
        .engine = server->engine,
        .quarantine = server->quarantine,
        .reach_phase = drill_reach_phase,
        .context = server,
    });
}

static bool start(Server *server, Error *error) {
    const Config *config = server->config;
    if (!access_read(config, (Credential[CREDENTIAL_COUNT]){0}, &server->api.api_keys,
                     &server->api.admin_keys, error))
        return false;
    access_log(&server->api.api_keys);
    server->loop = ev_loop_new(EVFLAG_AUTO | EVFLAG_NOENV);
    if (!server->loop)
        return fail(error, ERROR_UNAVAILABLE, "cannot create the event loop: %m");
    start_watchers(server);
    server->supervisor = supervisor_start(config, error);
    if (!server->supervisor || !start_cluster(server, error) || !start_http(server, error))
        return false;
    supervisor_on_fault(server->supervisor, wake_for_fault, server);

    open_journal(server);
    server->workers = worker_pool_start(server->loop, supervisor_loop_progress(server->supervisor), error);
    if (!server->workers || !start_engine(server, error))
        return false;
    start_calls(server);
    server->reloader = reloader_new(server);
    if (!server_follows(server)) {
        start_loader(server, load_tokenizer);
        start_loader(server, load_template);
    }
    ev_now_update(server->loop);
    connection_store_restore(&server->connections, server->http);
    return true;
}

/* Accepts a server that only partly started. */
static void server_free(Server *server) {
    server->state = SERVER_STOPPED;
    if (server->api.calls)
        calls_close(server->api.calls);
    http_server_free(server->http);
    listeners_remove_file(server);
    if (server->engine)
        engine_stop(server->engine);
    worker_pool_stop(server->workers);
    cluster_stop(server->cluster);
    supervisor_stop(server->supervisor);
    cluster_free(server->cluster);
    if (server->engine)
        engine_free(server->engine);
    if (server->loop) {
        signals_stop(server);
        ev_loop_destroy(server->loop);
    }

    reloader_free(server->reloader);
    calls_free(server->api.calls);
    quarantine_close(server->quarantine);
    connection_store_close(&server->connections);
    served_model_free(&server->api.model);
    keys_free(&server->api.api_keys);
    keys_free(&server->api.admin_keys);
    buffer_free(&server->urls);
    free(server->events.events);
    free(server);
}

bool daemon_serve(const Config *config, ConfigSource source, const Checkpoint *checkpoint, Store *store,
                  Error *error) {
    Server *server = allocate(1, sizeof *server);
    server->config = config;
    server->source = source;
    server->checkpoint = checkpoint;
    server->store = store;
    server->api.config = config;
    server->api.daemon = (DaemonHooks){report_state, report_status, drill_order, server};
    server->api.started = time(NULL);
    served_model_init(&server->api.model, config, checkpoint);

    bool served = start(server, error);
    if (served) {
        run_loop(server);
        calls_close(server->api.calls);
        served = !server->has_failed;
        *error = server->error;
        /* The unit is started again after any exit but those for bad usage or a bad configuration. */
        bool is_last = served || error->kind == ERROR_USAGE || error->kind == ERROR_INVALID;
        tell_clients(server, is_last, served ? "the server is shutting down" : "the server could not start");
        if (!is_last)
            http_server_leave_kept(server->http);
        supervisor_clients_told(server->supervisor);
    }
    server_free(server);
    return served;
}
