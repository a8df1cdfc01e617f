/* What the command line needs of the routes. */
#pragma once

#include "tpd/base.h"

/* Reads a key file as the daemon does, and returns its first key. The caller frees it. */
char *api_first_key(const char *path, Error *error);
