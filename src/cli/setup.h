/* What `serve` and `check` both start from: the configuration that their flags describe, and its model. */
#pragma once

#include "tpd/checkpoint.h"
#include "tpd/config.h"

typedef struct Setup {
    Config config;
    Checkpoint *checkpoint;
    bool only_checks;  /* set by the caller; allows the flags below */
    int gpu_gibibytes; /* --gpu-memory, or 0 */
    bool tests_links;
} Setup;

/* `setup` is to be freed after a failure too. `summary` is for --help. */
bool setup_open(Setup *setup, int argc, char **argv, const char *summary, Error *error);
/* The same, without the model. */
bool setup_configure(Setup *setup, int argc, char **argv, const char *summary, Error *error);
void setup_free(Setup *setup);
#define AUTO_SETUP CLEANUP(setup_free) Setup
