/* The account of each request that has ended: one line in the log, and never its text. For the loop. */
#pragma once

#include "tpd/http.h"

/* What a request took of the model, over all of its choices and all the processes that worked on it. */
typedef struct Usage {
    bool has_tokens; /* it was read, and found to be a job for the engine */
    size_t prompt, cached, output;
    size_t drafted, accepted;
    double queue_s, first_token_s; /* from its arrival; negative if it did not get that far */
    uint64_t restarts;
} Usage;

/* `usage` is NULL for a request that never became a call. False if the line was dropped, since the log's
 * reader is behind. */
bool request_log_write(const HttpHead *head, const HttpEnding *ending, const Usage *usage);
