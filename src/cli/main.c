/* Picks the command, and turns its failure into one log entry and an exit code. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sysexits.h>

#include "cli/commands.h"

static const struct {
    const char *name;
    bool (*run)(int argc, char **argv, Error *error);
    const char *summary;
} commands[] = {
    {"serve", command_serve, "Run the daemon"},
    {"check", command_check, "Check the configuration, model, devices and memory plan"},
    {"reload", command_reload, "Have a running daemon apply new keys or a new configuration"},
    {"pull", command_pull, "Download a model into the Hugging Face cache"},
    {"status", command_status, "Show a running daemon's ranks, load and latest incidents"},
    {"bench", command_bench, "Measure the speed of an OpenAI-compatible server"},
};

static void print_help(FILE *stream) {
    fprintf(stream, "usage: tpd COMMAND [FLAG...]\n\n"
                    "Serves one language model, sharded over this host's GPUs, through the OpenAI API.\n\n");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(stream, "  %-8s %s\n", commands[i].name, commands[i].summary);
    fprintf(stream,
            "\n\"tpd COMMAND --help\" lists a command's flags; \"tpd --version\" gives the version.\n");
}

static bool run(int argc, char **argv, Error *error) {
    const char *name = argv[0];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_help(stdout);
        return true;
    }
    if (strcmp(name, "--version") == 0) {
        puts("tpd " TPD_VERSION);
        return true;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(name, commands[i].name) == 0)
            return commands[i].run(argc, argv, error);
    return fail(error, ERROR_USAGE, "unknown command \"%s\"; see \"tpd --help\"", name);
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_help(stderr);
        return EX_USAGE;
    }
    /* A peer that has left is an error of that one write. */
    signal(SIGPIPE, SIG_IGN);

    Error error = {0};
    if (run(argc - 1, argv + 1, &error))
        return EXIT_SUCCESS;
    log_error("%s", error.message);
    return error_exit_code(&error);
}
