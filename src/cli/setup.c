/* Builds the configuration from the defaults, then the file, then the flags, and opens its model. */
#include <stdlib.h>
#include <string.h>

#include "cli/flags.h"
#include "cli/foreign_flags.h"
#include "cli/setup.h"
#include "tpd/engine.h"

typedef struct Arguments {
    const char *file;
    const char *model;
    const char *model_operand;
    const char *listen;
    const char *devices;
    bool require_gpu;
    FlagList assignments;
} Arguments;

/* `text` is NULL for a flag that was not given. */
static bool override(Config *config, const char *key, const char *text, Error *error) {
    return !text || config_set(config, key, text, error);
}

static bool assign(Config *config, const char *assignment, Error *error) {
    const char *equals = strchr(assignment, '=');
    if (!equals)
        return fail(error, ERROR_USAGE, "--set takes KEY=VALUE, not \"%s\"", assignment);
    AUTO_FREE char *key = string_format("%.*s", (int)(equals - assignment), assignment);
    return config_set(config, key, equals + 1, error);
}

static bool configure(Config *config, const Arguments *arguments, Error *error) {
    config_init(config);
    if (arguments->model && arguments->model_operand)
        return fail(error, ERROR_USAGE, "unexpected argument \"%s\": --model names the model already",
                    arguments->model_operand);
    if (arguments->file && !config_read_file(config, arguments->file, error))
        return false;
    for (size_t i = 0; i < arguments->assignments.count; i++)
        if (!assign(config, arguments->assignments.items[i], error))
            return false;
    config->require_gpu |= arguments->require_gpu;
    return override(config, "model", arguments->model ? arguments->model : arguments->model_operand, error) &&
           override(config, "listen", arguments->listen, error) &&
           override(config, "devices", arguments->devices, error) && config_finish(config, error);
}

bool setup_configure(Setup *setup, int argc, char **argv, const char *summary, Error *error) {
    Arguments given = {0};
    const Flag flags[] = {
        {FLAG_OPTIONAL_OPERAND, "MODEL", "", "The same as --model", .text = &given.model_operand},
        {FLAG_TEXT, "--config", "FILE", "Read this JSON file; flags override it", .text = &given.file},
        {FLAG_TEXT, "--model", "MODEL", "A folder, or ORG/NAME in the Hugging Face cache",
         .text = &given.model},
        {FLAG_TEXT, "--listen", "ADDRESS", "HOST:PORT, [IPV6]:PORT or unix:PATH", .text = &given.listen},
        {FLAG_TEXT, "--devices", "LIST", "One for each rank, as in cuda:0,cuda:1 or cpu,cpu; or auto",
         .text = &given.devices},
        {FLAG_SWITCH, "--require-gpu", "", "Make auto fail instead of taking the CPU",
         .on = &given.require_gpu},
        {FLAG_LIST, "--set", "KEY=VALUE", "Set any key, as in watchdog.stall_timeout_s=5; may be repeated",
         .list = &given.assignments},
        {FLAG_INTEGER, "--gpu-memory", "GIB", "Plan for GPUs of this size, which need not be here",
         .integer = &setup->gpu_gibibytes, .minimum = 2, .maximum = 1 << 16},
        {FLAG_SWITCH, "--links", "", "Test and time what joins the devices instead",
         .on = &setup->tests_links},
    };
    size_t flag_count = COUNT_OF(flags) - (setup->only_checks ? 0 : 2);
    bool configured = foreign_flags_refuse(argc, argv, error) &&
                      flags_parse(argc, argv, summary, flags, flag_count, error) &&
                      configure(&setup->config, &given, error);
    free(given.assignments.items);
    return configured;
}

bool setup_open(Setup *setup, int argc, char **argv, const char *summary, Error *error) {
    if (!setup_configure(setup, argc, argv, summary, error))
        return false;

    AUTO_FREE char *folder = checkpoint_locate(setup->config.model, error);
    if (!folder)
        return false;
    setup->checkpoint = setup->gpu_gibibytes > 0 || setup->tests_links
                            ? checkpoint_open_for_planning(folder, error)
                            : checkpoint_open(folder, error);
    return setup->checkpoint && engine_add_drafter(&setup->config, setup->checkpoint, error);
}

void setup_free(Setup *setup) {
    if (setup->checkpoint)
        checkpoint_close(setup->checkpoint);
    config_free(&setup->config);
}
