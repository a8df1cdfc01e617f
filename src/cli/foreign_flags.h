/* The common flags of vLLM and llama.cpp, which people bring with them. */
#pragma once

#include "tpd/base.h"

/* Fails at the first of them among the arguments, and says what takes its place. */
bool foreign_flags_refuse(int argc, char **argv, Error *error);
