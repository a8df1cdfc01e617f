/* `tpd bench`: turns flags into a plan for load.c, and its samples into a report. */
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/load.h"
#include "cli/transfer.h"

/* ---- The report. It is built as JSON, and the text is printed from that. */

static int compare_values(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Interpolates between neighbours. Null when there are no samples. */
static json_t *quantile(Samples *samples, double share) {
    if (samples->count == 0)
        return json_null();
    qsort(samples->values, samples->count, sizeof *samples->values, compare_values);
    double place = share * (double)(samples->count - 1);
    double below = samples->values[(size_t)floor(place)], above = samples->values[(size_t)ceil(place)];
    return json_real(below + (above - below) * (place - floor(place)));
}

static json_t *spread(Samples *samples) {
    return json_pack("{sososo}", "median", quantile(samples, 0.5), "p99", quantile(samples, 0.99), "max",
                     quantile(samples, 1));
}

static json_t *make_report(const LoadPlan *plan, LoadResult *result) {
    json_t *report = json_object();
    json_object_set(report, "model", json_member(plan->fields, "model"));
    json_object_set_new(report, "streams", json_integer(plan->streams));
    json_object_set_new(report, "requests", json_integer(plan->requests));
    json_object_set_new(report, "failed", json_integer(result->failed));
    json_object_set_new(report, "seconds", json_real(result->seconds));
    json_object_set_new(report, "input_tokens", json_integer(result->input_tokens));
    json_object_set_new(report, "output_tokens", json_integer(result->output_tokens));
    json_object_set_new(report, "first_token_s", spread(&result->first_token));
    json_object_set_new(report, "token_gap_s", spread(&result->token_gap));
    json_object_set_new(report, "stream_tokens_per_s", quantile(&result->stream_rate, 0.5));
    json_object_set_new(report, "output_tokens_per_s",
                        json_real((double)result->output_tokens / result->seconds));
    return report;
}

static double number(const json_t *object, const char *key) {
    return json_number_value(json_member(object, key));
}

static void print_times(const char *label, const json_t *times) {
    if (json_member(times, "median"))
        printf("%-16s median %.2f ms, p99 %.2f ms, max %.2f ms\n", label, 1e3 * number(times, "median"),
               1e3 * number(times, "p99"), 1e3 * number(times, "max"));
}

static void print_text(const json_t *report) {
    printf("%-16s %s\n", "Model", json_member_string(report, "model"));
    printf("%-16s %.0f, %.0f at a time, in %.2f s; %.0f failed\n", "Requests", number(report, "requests"),
           number(report, "streams"), number(report, "seconds"), number(report, "failed"));
    printf("%-16s %.0f in, %.0f out\n", "Tokens", number(report, "input_tokens"),
           number(report, "output_tokens"));
    print_times("First token", json_member(report, "first_token_s"));
    print_times("Between tokens", json_member(report, "token_gap_s"));
    if (json_member(report, "stream_tokens_per_s"))
        printf("%-16s %.1f tokens/s (median)\n", "Each stream", number(report, "stream_tokens_per_s"));
    printf("%-16s %.1f output tokens/s\n", "Throughput", number(report, "output_tokens_per_s"));
}

static void print_json(const json_t *report) {
    AUTO_BUFFER text = {0};
    buffer_append_json(&text, report);
    puts(text.data);
}

/* ---- The plan */

typedef struct Options {
    const char *url;
    const char *model;
    const char *temperature;
    const char *top_p;
    const char *key_file;
    int output_tokens;
    bool as_json;
} Options;

static bool parse_flags(int argc, char **argv, Options *options, LoadPlan *plan, Error *error) {
    enum {
        MOST = 10000000
    };
    *options = (Options){.url = "http://127.0.0.1:8000", .output_tokens = 128};
    *plan = (LoadPlan){.streams = 1, .input_tokens = 128, .vocabulary = 256, .stall_seconds = 600};
    const Flag flags[] = {
        {FLAG_TEXT, "--url", "URL", "The server (http://127.0.0.1:8000)", .text = &options->url},
        {FLAG_TEXT, "--model", "NAME", "The model to ask for (the first that the server lists)",
         .text = &options->model},
        {FLAG_INTEGER, "--streams", "N", "Requests in flight at once (1)", .integer = &plan->streams, 1,
         65536},
        {FLAG_INTEGER, "--requests", "N", "Requests in all (4 for each stream)", .integer = &plan->requests,
         1, MOST},
        {FLAG_INTEGER, "--input-tokens", "N", "Random token ids in each prompt (128)",
         .integer = &plan->input_tokens, 1, MOST},
        {FLAG_INTEGER, "--output-tokens", "N", "Tokens in each reply (128)",
         .integer = &options->output_tokens, 1, MOST},
        {FLAG_INTEGER, "--vocabulary", "N", "Prompts use ids below this (256)", .integer = &plan->vocabulary,
         1, MOST},
        {FLAG_TEXT, "--temperature", "T", "For sampling (the server's default)",
         .text = &options->temperature},
        {FLAG_TEXT, "--top-p", "P", "For sampling (the server's default)", .text = &options->top_p},
        {FLAG_INTEGER, "--seed", "N", "For prompts and sampling; change it to miss a prefix cache (0)",
         .integer = &plan->seed, 0, INT_MAX},
        {FLAG_INTEGER, "--timeout", "SECONDS", "A request fails after this long without data (600)",
         .integer = &plan->stall_seconds, 1, MOST},
        {FLAG_TEXT, "--api-key-file", "FILE", "Holds the key (else $OPENAI_API_KEY)",
         .text = &options->key_file},
        {FLAG_SWITCH, "--json", "", "Print the report as JSON", .on = &options->as_json},
    };
    if (!flags_parse(
            argc, argv,
            "Loads an OpenAI-compatible server with streamed completions, and reports how fast they came.",
            flags, COUNT_OF(flags), error))
        return false;
    if (plan->requests == 0)
        plan->requests = 4 * plan->streams;
    plan->streams = MIN(plan->streams, plan->requests);
    return true;
}

/* People write the address with and without /v1. */
static char *base_url(const char *url, Error *error) {
    if (strncmp(url, "http://", 7) != 0 && strncmp(url, "https://", 8) != 0) {
        error_set(error, ERROR_USAGE, "--url must start with http:// or https://, unlike \"%s\"", url);
        return NULL;
    }
    int length = (int)strlen(url);
    while (url[length - 1] == '/')
        length--;
    if (strncmp(url + length - 3, "/v1", 3) == 0 && url[length - 4] != '/')
        length -= 3;
    return string_format("%.*s", length, url);
}

static bool read_key(const char *path, Buffer *authorization, Error *error) {
    if (!path) {
        const char *key = transfer_setting("OPENAI_API_KEY");
        transfer_authorization(authorization, key ? key : "");
        return true;
    }
    AUTO_BUFFER keys = {0};
    if (!file_read(path, 1 << 20, &keys, error))
        return false;
    /* The daemon's own file of keys will do, comments and all. */
    char *rest = keys.data;
    for (const char *line; authorization->length == 0 && (line = strsep(&rest, "\n"));)
        if (line[strspn(line, " \t")] != '#')
            transfer_authorization(authorization, line);
    return authorization->length > 0 || fail(error, ERROR_INVALID, "%s holds no key", path);
}

static bool set_real(json_t *fields, const char *key, const char *flag, const char *text, double most,
                     Error *error) {
    if (!text)
        return true;
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= 0 && value <= most))
        return fail(error, ERROR_USAGE, "%s takes a number from 0 to %g, not \"%s\"", flag, most, text);
    json_object_set_new(fields, key, json_real(value));
    return true;
}

/* Each stream is a socket, and the usual soft limit is 1024. */
static void allow_many_sockets(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static bool measure(const LoadPlan *plan, bool as_json, Error *error) {
    CLEANUP(load_result_free) LoadResult result = {0};
    allow_many_sockets();
    if (!load_run(plan, &result, error))
        return false;
    json_auto_t *report = make_report(plan, &result);
    (as_json ? print_json : print_text)(report);
    fflush(stdout);
    return result.failed == 0 || fail(error, ERROR_UNAVAILABLE, "%d of %d requests failed; the first: %s",
                                      result.failed, plan->requests, result.first_failure.message);
}

bool command_bench(int argc, char **argv, Error *error) {
    Options options;
    LoadPlan plan;
    if (!parse_flags(argc, argv, &options, &plan, error))
        return false;
    AUTO_FREE char *url = base_url(options.url, error);
    AUTO_BUFFER authorization = {0};
    json_auto_t *fields = json_pack("{sisbsbs{sb}}", "max_tokens", options.output_tokens, "ignore_eos", true,
                                    "stream", true, "stream_options", "include_usage", true);
    if (!url || !set_real(fields, "temperature", "--temperature", options.temperature, 100, error) ||
        !set_real(fields, "top_p", "--top-p", options.top_p, 1, error) ||
        !read_key(options.key_file, &authorization, error) || !transfer_start_library(error))
        return false;
    plan.url = url;
    plan.authorization = buffer_string(&authorization);
    plan.fields = fields;

    AUTO_FREE char *model = options.model ? string_copy(options.model) : load_find_model(&plan, error);
    if (!model)
        return false;
    json_object_set_new(fields, "model", json_text(model, strlen(model)));
    return measure(&plan, options.as_json, error);
}
