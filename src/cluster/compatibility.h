/* Whether a host may join, as a function of what it and the leader say of themselves. */
#pragma once

#include "tpd/base.h"

/* Each is a MESSAGE_HELLO: {"host": index, "name": text, "devices": [ordinal], "terms": {...}}. The error
 * names the first few terms that differ, with both values. */
bool compatibility_check(json_t *leader, json_t *follower, int hosts, Error *error);
