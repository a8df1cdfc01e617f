/* SIGHUP and `tpd reload`. A worker reads and checks everything; only then does the loop change anything.
 * Keys apply at once. The rest of the configuration is fixed for a process, so a change to it is a hand-over.
 */
#include <stdlib.h>
#include <string.h>

#include "daemon/control.h"
#include "daemon/server.h"

/* One reload at a time. A second client waits in the listener, and a second signal in `is_due`. */
struct Reloader {
    Server *server;
    ev_io listener; /* its descriptor is -1 if there is none */
    ev_timer pause;
    bool is_busy;
    bool is_due;
    Credential in_force[CREDENTIAL_COUNT]; /* so that a later SIGHUP does not bring old keys back */
    Task task;

    /* A worker's while `is_busy`. */
    int client; /* or -1 */
    bool has_keys;
    EngineLoad load;
    Credential credentials[CREDENTIAL_COUNT];
    Keys api_keys, admin_keys;
    const char *change; /* what needs a new process, or NULL */
    bool has_failed;
    Error error;
};

/* ---- On a worker */

static bool check_keys(Reloader *reloader, const Config *config, Error *error) {
    if (!access_read(config, reloader->credentials, &reloader->api_keys, &reloader->admin_keys, error))
        return false;
    return reloader->api_keys.count > 0 || !reloader->has_keys ||
           fail(error, ERROR_INVALID,
                "there would be no API key left; to serve without keys, restart instead of reloading");
}

/* Once this process has handed over there is no way back, so this refuses whatever it can foresee. */
static bool could_start(const Reloader *reloader, const Config *config, const Checkpoint *checkpoint,
                        Error *error) {
    return daemon_check(config, checkpoint, error) &&
           listeners_check_change(reloader->server, config, error) &&
           (config->cluster.hosts == 1 ||
            (cluster_check(config, error) && cluster_has_secret(config, error))) &&
           engine_foresee(config, checkpoint, &reloader->load, error);
}

static bool check_model(Reloader *reloader, const Config *config, Error *error) {
    static const char *const applied_at_once[] = {"api_key_file", "admin_key_file", "require_api_key", NULL};
    const Server *server = reloader->server;
    AUTO_FREE char *folder = checkpoint_locate(config->model, error);
    Checkpoint *checkpoint = folder ? checkpoint_open(folder, error) : NULL;
    if (!checkpoint || !engine_add_drafter(config, checkpoint, error)) {
        checkpoint_close(checkpoint);
        return false;
    }
    reloader->change = config_difference(server->config, config, applied_at_once);
    if (!reloader->change && checkpoint_fingerprint(checkpoint) != checkpoint_fingerprint(server->checkpoint))
        reloader->change = "the model";
    if (!reloader->change && served_model_template_digest(config) != server->api.model.template_digest)
        reloader->change = "the chat template";
    bool is_sound = !reloader->change || could_start(reloader, config, checkpoint, error);
    checkpoint_close(checkpoint);
    return is_sound;
}

static void check(void *context) {
    Reloader *reloader = context;
    const ConfigSource *source = &reloader->server->source;
    Error *error = &reloader->error;
    CLEANUP(config_free) Config config = {0};
    reloader->has_failed =
        (reloader->client >= 0 && !control_receive(reloader->client, reloader->credentials, error)) ||
        !source->read(source->context, &config, error) || !check_keys(reloader, &config, error) ||
        !check_model(reloader, &config, error);
}

/* ---- On the loop */

static void copy_credentials(Credential *copies, const Credential *originals) {
    credentials_free(copies);
    for (int i = 0; i < CREDENTIAL_COUNT; i++) {
        copies[i].source = originals[i].source ? string_copy(originals[i].source) : NULL;
        buffer_append(&copies[i].text, originals[i].text.data, originals[i].text.length);
    }
}

static void replace_keys(Keys *keys, Keys *fresh) {
    keys_free(keys);
    *keys = *fresh;
    *fresh = (Keys){0};
}

static void report(Reloader *reloader, ReloadOutcome outcome, LogLevel level, const char *text) {
    log_write(level, "%s", text);
    if (reloader->client >= 0)
        control_answer(reloader->client, outcome, text);
}

static void apply(Reloader *reloader) {
    Server *server = reloader->server;
    replace_keys(&server->api.api_keys, &reloader->api_keys);
    replace_keys(&server->api.admin_keys, &reloader->admin_keys);
    copy_credentials(reloader->in_force, reloader->credentials);
    access_log(&server->api.api_keys);
    if (!reloader->change) {
        bool lacks_credentials = reloader->client < 0 && getenv("CREDENTIALS_DIRECTORY");
        report(reloader, RELOAD_APPLIED, LEVEL_INFO,
               lacks_credentials
                   ? "reloaded; but only \"systemctl reload\" reads the unit's credentials again"
                   : "reloaded");
    } else if (!supervisor_under_systemd()) {
        AUTO_FREE char *text =
            string_format("reloaded only the keys; %s has changed, which without systemd needs a restart",
                          reloader->change);
        report(reloader, RELOAD_APPLIED, LEVEL_WARNING, text);
    } else {
        AUTO_FREE char *text =
            string_format("reloaded; %s has changed, which needs a new process", reloader->change);
        report(reloader, RELOAD_HANDED_OVER, LEVEL_INFO, text);
        server_hand_over(server, EXIT_HANDED_OVER);
    }
}

static void start(Reloader *reloader, int client);

static void on_checked(void *context) {
    Reloader *reloader = context;
    Server *server = reloader->server;
    if (!reloader->has_failed && server->state > SERVER_READY)
        reloader->has_failed = !fail(&reloader->error, ERROR_UNAVAILABLE, "this process is ending");
    if (reloader->has_failed) {
        error_prefix(&reloader->error, "the reload failed and changed nothing");
        report(reloader, RELOAD_FAILED, LEVEL_ERROR, reloader->error.message);
    } else {
        apply(reloader);
    }
    keys_free(&reloader->api_keys);
    keys_free(&reloader->admin_keys);
    descriptor_close(&reloader->client);
    reloader->is_busy = false;
    if (server->state == SERVER_STOPPED)
        return;
    if (reloader->is_due)
        start(reloader, -1);
    else if (reloader->listener.fd >= 0)
        ev_io_start(server->loop, &reloader->listener);
}

static void start(Reloader *reloader, int client) {
    Server *server = reloader->server;
    ev_io_stop(server->loop, &reloader->listener);
    ev_timer_stop(server->loop, &reloader->pause);
    reloader->is_busy = true;
    reloader->is_due = false;
    reloader->client = client;
    reloader->has_keys = server->api.api_keys.count > 0;
    reloader->load = server->state == SERVER_READY ? engine_load(server->engine) : (EngineLoad){0};
    copy_credentials(reloader->credentials, reloader->in_force);
    reloader->task = (Task){.run = check, .finish = on_checked, .context = reloader};
    worker_pool_submit(server->workers, &reloader->task);
}

/* A stranger, or a lack of descriptors, must not keep the loop spinning. */
static void on_client(struct ev_loop *loop, ev_io *watcher, int events) {
    static const double pause_s = 0.01;
    (void)events;
    Reloader *reloader = watcher->data;
    int client = control_accept(watcher->fd);
    if (client >= 0) {
        start(reloader, client);
        return;
    }
    ev_io_stop(loop, watcher);
    ev_timer_set(&reloader->pause, pause_s, 0);
    ev_timer_start(loop, &reloader->pause);
}

static void on_pause_over(struct ev_loop *loop, ev_timer *timer, int events) {
    (void)events;
    Reloader *reloader = timer->data;
    ev_io_start(loop, &reloader->listener);
}

void reloader_reload(Reloader *reloader) {
    if (reloader->is_busy)
        reloader->is_due = true;
    else
        start(reloader, -1);
}

Reloader *reloader_new(Server *server) {
    Reloader *reloader = allocate(1, sizeof *reloader);
    reloader->server = server;
    reloader->client = -1;
    Error error;
    int listener = control_listen(&error);
    ev_io_init(&reloader->listener, on_client, listener, EV_READ);
    ev_init(&reloader->pause, on_pause_over);
    reloader->listener.data = reloader->pause.data = reloader;
    if (listener >= 0)
        ev_io_start(server->loop, &reloader->listener);
    else
        log_warning("%s", error.message);
    return reloader;
}

void reloader_free(Reloader *reloader) {
    if (!reloader)
        return;
    descriptor_close(&reloader->listener.fd);
    credentials_free(reloader->in_force);
    credentials_free(reloader->credentials);
    free(reloader);
}
