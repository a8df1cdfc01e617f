/* The memory that a request takes, as the budget counts it. Close estimates, in bytes. Any thread. */
#pragma once

#include "api/reply.h"

/* With the engine's copies for each choice. It walks the request's trees, so it is too slow for the loop. */
size_t footprint_of_request(const Request *request);
size_t footprint_of_reply(const Reply *reply);
