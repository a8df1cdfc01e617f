/* The tables of metrics. Those that start with vllm: have vLLM's names and labels, for the routers and
 * dashboards written for it. */
#include "api/metrics.h"

#include <string.h>

static const double latency_bounds[HISTOGRAM_BOUNDS] = {
    0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560};
static const double length_bounds[HISTOGRAM_BOUNDS] = {1,   2,   5,   10,  20,  50,  100, 200, 500, 1e3,
                                                       2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6, 2e6};

typedef struct Metric {
    const char *name;
    const char *help;
    const char *detail; /* each table says what this is */
} Metric;

/* The detail is a further label. Rows of one name are consecutive. */
static const Metric counters[COUNTER_COUNT] = {
    [COUNT_PROMPT_TOKENS] = {"vllm:prompt_tokens_total", "Prompt tokens processed.", ""},
    [COUNT_GENERATED_TOKENS] = {"vllm:generation_tokens_total", "Tokens generated.", ""},
    [COUNT_STOPPED] = {"vllm:request_success_total", "Requests that ended, by reason.",
                       ",finished_reason=\"stop\""},
    [COUNT_AT_LENGTH] = {"vllm:request_success_total", "", ",finished_reason=\"length\""},
    [COUNT_ABORTED] = {"vllm:request_success_total", "", ",finished_reason=\"abort\""},
    [COUNT_FAILED] = {"tpd_requests_failed_total", "Accepted requests that ended in a server error.", ""},
    [COUNT_QUEUE_FULL] = {"tpd_requests_rejected_total", "Requests turned away by a full queue.", ""},
    [COUNT_RESUMED] = {"tpd_requests_resumed_total", "Requests taken over from the last process.", ""},
    [COUNT_QUARANTINED] = {"tpd_requests_quarantined_total", "Requests refused for causing faults.", ""},
    [COUNT_UNLOGGED] = {"tpd_request_log_dropped_total", "Lines that the log had no room for.", ""},
};

/* The detail is the unit. */
static const Metric histograms[DISTRIBUTION_COUNT] = {
    [LATENCY_QUEUE] = {"vllm:request_queue_time_seconds", "From a request to its first step.", "s"},
    [LATENCY_PREFILL] = {"vllm:request_prefill_time_seconds", "From the first step to the first token.", "s"},
    [LATENCY_DECODE] = {"vllm:request_decode_time_seconds", "From the first token to the last.", "s"},
    [LATENCY_FIRST_TOKEN] = {"vllm:time_to_first_token_seconds", "From a request to its first token.", "s"},
    [LATENCY_BETWEEN_TOKENS] = {"vllm:inter_token_latency_seconds", "From one token to the next.", "s"},
    [LATENCY_REQUEST] = {"vllm:e2e_request_latency_seconds", "From a request to its last token.", "s"},
    [LENGTH_PROMPT] = {"vllm:request_prompt_tokens", "Lengths of prompts.", "tokens"},
    [LENGTH_GENERATED] = {"vllm:request_generation_tokens", "Lengths of answers.", "tokens"},
};

/* The detail is a key of the status's "load". */
static const Metric load_metrics[] = {
    {"vllm:num_requests_running", "Requests that are being run.", "running"},
    {"vllm:num_requests_waiting", "Requests that wait to be run.", "waiting"},
    {"vllm:kv_cache_usage_perc", "Share of the KV cache in use; 1 is all.", "kv_cache_usage"},
    {"vllm:gpu_cache_usage_perc", "The older name of vllm:kv_cache_usage_perc.", "kv_cache_usage"},
    {"vllm:num_preemptions_total", "Sequences that gave up their KV pages.", "preemptions"},
    {"vllm:prefix_cache_queries_total", "Tokens looked up in the prefix cache.", "prefix_queries"},
    {"vllm:prefix_cache_hits_total", "Tokens found in the prefix cache.", "prefix_hits"},
    {"vllm:spec_decode_num_draft_tokens_total", "Drafts that steps have tried.", "drafted"},
    {"vllm:spec_decode_num_accepted_tokens_total", "Drafts that equalled the model's draw.", "accepted"},
    {"tpd_steps_total", "Steps that the engine has run.", "steps"},
    {"tpd_connections", "Open client connections.", "connections"},
    {"tpd_journal_bytes", "Memory that the request journal has in use.", "journal_bytes"},
    {"tpd_request_memory_bytes", "Memory that requests hold, of request_memory_mib.", "request_memory_bytes"},
    {"tpd_requests_over_budget_total", "Requests refused or ended for want of that memory.", "over_budget"},
    {"tpd_requests_unkept", "Requests under way that would not survive a restart.", "unkept_requests"},
    {"tpd_requests_unkept_total", "Requests that could not be kept for a restart.", "ever_unkept"},
};

/* The detail is a key of the status. */
static const Metric status_metrics[] = {
    {"tpd_healthy", "1 while /health answers 200.", "healthy"},
    {"tpd_restarts_total", "Starts that followed a failure.", "restarts"},
    {"tpd_start_time_seconds", "When this process started, since the Unix epoch.", "started"},
};

/* The detail is a key of the status's "cluster", which a lone host lacks. */
static const Metric cluster_metrics[] = {
    {"tpd_cluster_host", "This host's index; 0 is the leader.", "host"},
    {"tpd_cluster_hosts", "Hosts that the group needs.", "hosts"},
    {"tpd_cluster_hosts_joined", "Hosts that have joined it, this one included.", "joined"},
};

/* The detail is a key of each of the status's "ranks". */
static const Metric rank_metrics[] = {
    {"tpd_rank_steps_begun_total", "Steps handed to the rank.", "steps_begun"},
    {"tpd_rank_steps_finished_total", "Steps that the rank has finished.", "steps_finished"},
    {"tpd_rank_collectives_entered_total", "Collectives that the rank has entered.", "collectives_entered"},
    {"tpd_rank_collectives_left_total", "Collectives that the rank has left.", "collectives_left"},
};

static const Metric faults_metric = {"tpd_faults_total", "Faults by cause, over restarts.", ""};

static const Metric errors_metric = {"tpd_request_errors_total", "Requests refused or failed, by code.", ""};

static const double *bounds_of(Distribution distribution) {
    return strcmp(histograms[distribution].detail, "tokens") == 0 ? length_bounds : latency_bounds;
}

void metrics_observe(Metrics *metrics, Distribution distribution, double value) {
    const double *bounds = bounds_of(distribution);
    size_t bucket = 0;
    while (bucket < HISTOGRAM_BOUNDS && value > bounds[bucket])
        bucket++;
    metrics->histograms[distribution].counts[bucket]++;
    metrics->histograms[distribution].sum += value;
}

void metrics_count_error(Metrics *metrics, const char *code) {
    for (int kind = 0; kind < PROBLEM_KIND_COUNT; kind++)
        metrics->errors[kind] += strcmp(code, problem_kind_code(kind)) == 0;
}

/* ---- Writing */

typedef struct Page {
    Buffer *text;
    const char *model_label; /* every sample has it */
} Page;

static void append_label(Buffer *labels, const char *name, const char *value) {
    buffer_printf(labels, "%s=\"", name);
    for (const char *at = value ? value : ""; *at; at++) {
        if (*at == '\\' || *at == '"' || *at == '\n')
            buffer_append_byte(labels, '\\');
        buffer_append(labels, *at == '\n' ? "n" : at, 1);
    }
    buffer_append_byte(labels, '"');
}

static void describe_as(Page page, const Metric *metric, const char *type) {
    buffer_printf(page.text, "# HELP %s %s\n# TYPE %s %s\n", metric->name, metric->help, metric->name, type);
}

static void describe(Page page, const Metric *metric) {
    describe_as(page, metric, strstr(metric->name, "_total") ? "counter" : "gauge");
}

static void write_sample(Page page, const Metric *metric, const char *suffix, const char *labels,
                         double value) {
    buffer_printf(page.text, "%s%s{%s%s} %.15g\n", metric->name, suffix, page.model_label, labels, value);
}

static void write_counters(Page page, const Metrics *metrics) {
    for (int i = 0; i < COUNTER_COUNT; i++) {
        if (*counters[i].help)
            describe(page, &counters[i]);
        write_sample(page, &counters[i], "", counters[i].detail, (double)metrics->counters[i]);
    }
}

static void write_errors(Page page, const Metrics *metrics) {
    describe(page, &errors_metric);
    for (int kind = 0; kind < PROBLEM_KIND_COUNT; kind++) {
        AUTO_BUFFER labels = {0};
        append_label(&labels, ",code", problem_kind_code(kind));
        write_sample(page, &errors_metric, "", labels.data, (double)metrics->errors[kind]);
    }
}

static void write_histogram(Page page, Distribution distribution, const Histogram *histogram) {
    const Metric *metric = &histograms[distribution];
    const double *bounds = bounds_of(distribution);
    describe_as(page, metric, "histogram");
    double count = 0;
    for (size_t i = 0; i <= HISTOGRAM_BOUNDS; i++) {
        AUTO_FREE char *label =
            i < HISTOGRAM_BOUNDS ? string_format(",le=\"%g\"", bounds[i]) : string_copy(",le=\"+Inf\"");
        count += (double)histogram->counts[i];
        write_sample(page, metric, "_bucket", label, count);
    }
    write_sample(page, metric, "_sum", "", histogram->sum);
    write_sample(page, metric, "_count", "", count);
}

static void write_members(Page page, const Metric *table, size_t count, const json_t *object) {
    for (const Metric *metric = table; metric < table + count; metric++) {
        const json_t *value = json_object_get(object, metric->detail);
        describe(page, metric);
        write_sample(page, metric, "", "", json_is_true(value) ? 1 : json_number_value(value));
    }
}

static void write_rank_metric(Page page, const Metric *metric, const json_t *ranks) {
    describe(page, metric);
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *rank = json_array_get(ranks, i);
        AUTO_BUFFER labels = {0};
        buffer_printf(&labels, ",rank=\"%zu\",", i);
        append_label(&labels, "device", json_member_string(rank, "device"));
        if (json_member(rank, "host"))
            buffer_printf(&labels, ",host=\"%lld\"", json_integer_value(json_member(rank, "host")));
        write_sample(page, metric, "", labels.data, json_number_value(json_object_get(rank, metric->detail)));
    }
}

static void write_faults(Page page, json_t *faults) {
    const char *cause;
    const json_t *count;
    describe(page, &faults_metric);
    json_object_foreach (faults, cause, count) {
        AUTO_BUFFER labels = {0};
        append_label(&labels, ",cause", cause);
        write_sample(page, &faults_metric, "", labels.data, json_number_value(count));
    }
}

void metrics_write(const Metrics *metrics, const json_t *status, Buffer *text) {
    AUTO_BUFFER model_label = {0};
    append_label(&model_label, "model_name", json_member_string(status, "model"));
    const Page page = {text, model_label.data};

    write_members(page, load_metrics, COUNT_OF(load_metrics), json_object_get(status, "load"));
    write_counters(page, metrics);
    write_errors(page, metrics);
    for (int i = 0; i < DISTRIBUTION_COUNT; i++)
        write_histogram(page, i, &metrics->histograms[i]);
    write_members(page, status_metrics, COUNT_OF(status_metrics), status);
    if (json_member(status, "cluster"))
        write_members(page, cluster_metrics, COUNT_OF(cluster_metrics), json_member(status, "cluster"));
    write_faults(page, json_object_get(status, "faults"));
    for (size_t i = 0; i < COUNT_OF(rank_metrics); i++)
        write_rank_metric(page, &rank_metrics[i], json_object_get(status, "ranks"));
}
