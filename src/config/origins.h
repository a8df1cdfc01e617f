/* The origins of web pages, as `cors_origins` lists them. */
#pragma once

#include "tpd/base.h"

/* From a list, or a string with commas. Replaces `*joined` with them between commas, or NULL for none. */
bool origins_parse(const json_t *value, char **joined, Error *error);
