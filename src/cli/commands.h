/* The commands, one to a file. `argv[0]` is the command's name. main.c reports a failure and turns it into
 * the exit code. */
#pragma once

#include "tpd/base.h"

bool command_serve(int argc, char **argv, Error *error);
bool command_check(int argc, char **argv, Error *error);
bool command_reload(int argc, char **argv, Error *error);
bool command_pull(int argc, char **argv, Error *error);
bool command_status(int argc, char **argv, Error *error);
bool command_bench(int argc, char **argv, Error *error);
