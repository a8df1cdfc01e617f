/* The load that `tpd bench` puts on a server, and what it measures. */
#pragma once

#include "tpd/base.h"

typedef struct LoadPlan {
    const char *url;           /* without /v1 */
    const char *authorization; /* a header line, or "" */
    const json_t *fields;      /* what every request's body has besides its prompt and seed */
    int streams;
    int requests;
    int input_tokens;
    int vocabulary; /* prompts draw ids below this */
    int seed;
    int stall_seconds;
} LoadPlan;

typedef struct Samples {
    double *values;
    size_t count;
    size_t capacity;
} Samples;

/* Only requests that succeeded count in the samples and the tokens. Times are in seconds. */
typedef struct LoadResult {
    Samples first_token; /* one for each request */
    Samples token_gap;   /* one for each event after a request's first */
    Samples stream_rate; /* tokens/s after the first token, one for each request */
    int64_t input_tokens;
    int64_t output_tokens;
    int failed;
    Error first_failure;
    double seconds;
} LoadResult;

/* The first model that the server lists. The caller frees it. */
char *load_find_model(const LoadPlan *plan, Error *error);
/* Fails only if libcurl does; requests that fail are counted. */
bool load_run(const LoadPlan *plan, LoadResult *result, Error *error);
void load_result_free(LoadResult *result);
