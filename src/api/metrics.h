/* What the loop counts for /metrics. */
#pragma once

#include "tpd/base.h"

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
    COUNTER_COUNT,
} Counter;

typedef enum Latency {
    LATENCY_FIRST_TOKEN,
    LATENCY_BETWEEN_TOKENS,
    LATENCY_REQUEST,
    LATENCY_COUNT,
} Latency;

enum {
    LATENCY_BOUNDS = 20
};

typedef struct Histogram {
    uint64_t counts[LATENCY_BOUNDS + 1]; /* not cumulative; the last is beyond every bound */
    double sum;
} Histogram;

typedef struct Metrics {
    uint64_t counters[COUNTER_COUNT];
    Histogram latencies[LATENCY_COUNT];
} Metrics;

void metrics_observe(Metrics *metrics, Latency latency, double seconds);
/* In Prometheus's text format. `status` is the answer to /status. */
void metrics_write(const Metrics *metrics, const json_t *status, Buffer *text);
