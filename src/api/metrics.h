/* What the loop counts for /metrics. */
#pragma once

#include "api/problem.h"

typedef enum Counter {
    COUNT_PROMPT_TOKENS,
    COUNT_GENERATED_TOKENS,
    COUNT_STOPPED,
    COUNT_AT_LENGTH,
    COUNT_ABORTED,
    COUNT_FAILED,
    COUNT_QUEUE_FULL,
    COUNT_RESUMED,
    COUNT_QUARANTINED,
    COUNT_UNLOGGED,
    COUNTER_COUNT,
} Counter;

typedef enum Distribution {
    LATENCY_QUEUE,
    LATENCY_PREFILL,
    LATENCY_DECODE,
    LATENCY_FIRST_TOKEN,
    LATENCY_BETWEEN_TOKENS,
    LATENCY_REQUEST,
    LENGTH_PROMPT,
    LENGTH_GENERATED,
    DISTRIBUTION_COUNT,
} Distribution;

enum {
    HISTOGRAM_BOUNDS = 20
};

typedef struct Histogram {
    uint64_t counts[HISTOGRAM_BOUNDS + 1]; /* not cumulative; the last is beyond every bound */
    double sum;
} Histogram;

typedef struct Metrics {
    uint64_t counters[COUNTER_COUNT];
    uint64_t errors[PROBLEM_KIND_COUNT];
    Histogram histograms[DISTRIBUTION_COUNT];
} Metrics;

void metrics_observe(Metrics *metrics, Distribution distribution, double value);
void metrics_count_error(Metrics *metrics, const char *code);
/* In Prometheus's text format. `status` is the answer to /status. */
void metrics_write(const Metrics *metrics, const json_t *status, Buffer *text);
