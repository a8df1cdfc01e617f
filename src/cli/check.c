/* `tpd check`: the steps of a start that can fail, short of loading weights and listening. It may run beside
 * a daemon with the same configuration, or as that daemon's ExecStartPre=. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/setup.h"
#include "tpd/answer.h"
#include "tpd/daemon.h"
#include "tpd/engine.h"
#include "tpd/supervise.h"

enum {
    LINKS_TIMEOUT_S = 30 /* for any one stage of --links */
};

/* The watchdog bounds the check as it bounds a start. The state directory and systemd's ear belong to the
 * daemon, so it gets neither. */
static bool check_devices(const Setup *setup, Buffer *plan, Error *error) {
    Config config = setup->config;
    config.state_dir = NULL;
    unsetenv("NOTIFY_SOCKET");
    if (setup->tests_links) {
        memset(&config.cluster, 0, sizeof config.cluster);
        config.cluster.hosts = 1;
        config.watchdog.start_timeout_s = MIN(config.watchdog.start_timeout_s, LINKS_TIMEOUT_S);
    }

    Supervisor *supervisor = supervisor_start(&config, error);
    return supervisor && engine_check(&config, setup->checkpoint, supervisor, plan,
                                      setup->tests_links ? stdout : NULL, error);
}

static bool describe_chat(const Setup *setup, Buffer *text, Error *error) {
    ChatTemplate *chat =
        chat_template_load_with(checkpoint_folder(setup->checkpoint), setup->config.chat_template, error);
    if (!chat)
        return false;
    AnswerStyle style = answer_style_of(chat);
    chat_template_free(chat);
    if (style.calls == CALLS_UNKNOWN)
        buffer_append_string(text, "tools: no\n");
    else
        buffer_printf(text, "tools: yes, in the %s format\n", answer_format_name(style.calls));
    buffer_printf(text, "reasoning: %s\n", style.reasons ? "yes" : "no");
    return true;
}

bool command_check(int argc, char **argv, Error *error) {
    const char *summary =
        "Checks the configuration, the model, the devices and the memory plan, without serving.";
    AUTO_SETUP setup = {.only_checks = true};
    if (!setup_open(&setup, argc, argv, summary, error))
        return false;
    comm_prepare_environment(setup.tests_links ? 1 : setup.config.cluster.hosts);
    if (setup.tests_links && setup.gpu_gibibytes > 0)
        return fail(error, ERROR_USAGE,
                    "--links tests the devices that are here, so it takes no --gpu-memory");
    if (setup.tests_links)
        return check_devices(&setup, NULL, error);

    const char *folder = checkpoint_folder(setup.checkpoint);
    AUTO_BUFFER chat = {0};
    AUTO_BUFFER plan = {0};
    bool fits = setup.gpu_gibibytes > 0
                    ? engine_estimate(&setup.config, setup.checkpoint, (size_t)setup.gpu_gibibytes << 30,
                                      &plan, error)
                    : daemon_check_keys(&setup.config, error) &&
                          daemon_check(&setup.config, setup.checkpoint, error) &&
                          describe_chat(&setup, &chat, error) && check_devices(&setup, &plan, error);
    if (!fits)
        return false;

    const Architecture *model = checkpoint_architecture(setup.checkpoint);
    printf("model: %s, with %d layers, in %s\n", model->family, own_layer_count(model), folder);
    printf("%slisten: %s\n%s", buffer_string(&chat), setup.config.listen, buffer_string(&plan));
    return true;
}
