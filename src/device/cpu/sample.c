/* Draws and scores tokens by the rule in device/sampling.h. Every rank computes the same answers. */
#include <string.h>

#include "device/cpu/internal.h"
#include "device/sampling.h"

/* One row's logits, over the whole vocabulary. */
typedef struct Logits {
    const float *values;
    int count;
    float largest;
    float inverse_temperature;
} Logits;

static float distance_of(const Logits *logits, int id) {
    return sampling_distance(logits->values[id], logits->largest, logits->inverse_temperature);
}

/* ---- Truncation */

typedef enum Measure {
    MEASURE_TOKENS,
    MEASURE_MASS,
} Measure;

/* Measures the buckets from `first` to `last` in bins of 2^shift, and returns the total. */
static uint64_t fill_histogram(uint64_t *bins, const Logits *logits, Measure measure, uint32_t first,
                               uint32_t last, int shift) {
    memset(bins, 0, SAMPLING_DIGITS * sizeof *bins);
    uint64_t total = 0;
    for (int id = 0; id < logits->count; id++) {
        float distance = distance_of(logits, id);
        uint32_t bucket = sampling_bucket(distance);
        if (bucket < first || bucket > last)
            continue;
        uint64_t amount = measure == MEASURE_MASS ? sampling_mass(distance) : 1;
        bins[(bucket - first) >> shift] += amount;
        total += amount;
    }
    return total;
}

/* The bin at which the running sum reaches `*wanted`, from which the earlier bins are taken off. */
static uint32_t find_bin(const uint64_t *bins, uint64_t *wanted) {
    uint32_t bin = 0;
    for (; bin < SAMPLING_DIGITS - 1 && bins[bin] < *wanted; bin++)
        *wanted -= bins[bin];
    return bin;
}

/* The last bucket that top_k or top_p keeps of those up to `last`. */
static uint32_t truncate_buckets(const Logits *logits, const Sampling *sampling, Measure measure,
                                 uint32_t last) {
    uint64_t bins[SAMPLING_DIGITS];
    uint64_t total = fill_histogram(bins, logits, measure, 0, last, SAMPLING_DIGIT_BITS);
    uint64_t wanted =
        measure == MEASURE_MASS ? sampling_mass_wanted(total, sampling->top_p) : (uint64_t)sampling->top_k;
    uint32_t first = find_bin(bins, &wanted) << SAMPLING_DIGIT_BITS;
    fill_histogram(bins, logits, measure, first, MIN(last, first + SAMPLING_DIGITS - 1), 0);
    uint32_t bucket = first + find_bin(bins, &wanted);
    return MIN(bucket, last);
}

/* More than sampling_noise(), without its logarithms. The noise is at most -log(uniform), and the uniform
 * value is at least 2^-(leading zeroes + 1). Taking 0.7 for log(2) leaves room for rounding. */
static float noise_ceiling(uint64_t stream, int32_t id) {
    return 0.7f * (float)(__builtin_clzll(sampling_bits(stream, id) | 1) + 1);
}

static int32_t draw(Logits logits, const StepSample *request) {
    const Sampling *sampling = &request->sampling;
    logits.inverse_temperature = 1 / sampling->temperature;
    uint32_t last = SAMPLING_BUCKETS - 1;
    if (sampling->top_k > 0)
        last = truncate_buckets(&logits, sampling, MEASURE_TOKENS, last);
    if (sampling->top_p < 1)
        last = truncate_buckets(&logits, sampling, MEASURE_MASS, last);
    last = MIN(last, sampling_min_p_bucket(sampling->min_p));

    uint64_t stream = sampling_stream(sampling->seed, request->position);
    int32_t winner = 0;
    float best = -INFINITY;
    for (int id = 0; id < logits.count; id++) {
        float distance = distance_of(&logits, id);
        if (noise_ceiling(stream, id) - distance < best || sampling_bucket(distance) > last)
            continue;
        float score = sampling_noise(stream, id) - distance;
        if (score > best) {
            best = score;
            winner = id;
        }
    }
    return winner;
}

/* ---- Scores */

/* NO_TOKEN unless all are finite. */
static int32_t find_likeliest(const float *values, int count) {
    int32_t likeliest = 0;
    float largest = values[0];
    for (int id = 0; id < count; id++) {
        if (!isfinite(values[id]))
            return NO_TOKEN;
        if (values[id] > largest) {
            largest = values[id];
            likeliest = id;
        }
    }
    return likeliest;
}

/* An insertion sort of the `count` best ids, which few ids get into. */
static void find_top(const Logits *logits, ScoredToken *top, int count) {
    for (int id = 0; count > 0 && id < logits->count; id++) {
        int place = MIN(id, count);
        for (; place > 0 && logits->values[id] > logits->values[top[place - 1].id]; place--)
            if (place < count)
                top[place] = top[place - 1];
        if (place < count)
            top[place].id = id;
    }
}

/* Writes the edited logits to `edited`, and returns the likeliest id among them. */
static int32_t edit_logits(const Logits *logits, const LogitEdits *edits, LogitEditRow row, float *edited) {
    for (int id = 0; id < logits->count; id++) {
        bool allowed = row.mask == NO_MASK || edits->words[row.mask + id / 32] >> id % 32 & 1;
        edited[id] = allowed ? logits->values[id] : -INFINITY;
    }
    for (int i = 0; i < row.change_count; i++) {
        LogitChange change;
        memcpy(&change, &edits->words[row.changes + i * CHANGE_WORDS], sizeof change);
        edited[change.id] = sampling_change(edited[change.id], change);
    }
    int32_t likeliest = 0;
    for (int id = 1; id < logits->count; id++)
        if (edited[id] > edited[likeliest])
            likeliest = id;
    return likeliest;
}

static int32_t choose(const Cpu *cpu, int index, Logits logits, int32_t likeliest, float *spare) {
    const StepSample *request = &cpu->step->samples[index];
    if (request->given != NO_TOKEN)
        return request->given;
    if (request->edited) {
        likeliest = edit_logits(&logits, cpu->edits, cpu->edits->rows[index], spare);
        logits.values = spare;
        logits.largest = spare[likeliest];
    }
    return sampling_is_greedy(&request->sampling) ? likeliest : draw(logits, request);
}

/* `spare` has room for `count` floats. */
static Sampled answer(const Cpu *cpu, int index, const float *values, int count, float *spare) {
    const StepSample *request = &cpu->step->samples[index];
    Sampled result = {.token.id = find_likeliest(values, count)};
    if (result.token.id == NO_TOKEN)
        return result;
    Logits logits = {.values = values, .count = count, .largest = values[result.token.id]};
    result.token.id = choose(cpu, index, logits, result.token.id, spare);
    result.top_count = MIN(MIN(request->top_count, MAX_TOP_LOGPROBS), count);
    find_top(&logits, result.top, result.top_count);

    float log_sum = logf(cpu->kernels->exponentiate(spare, values, count, logits.largest, 1));
    result.token.logprob = values[result.token.id] - logits.largest - log_sum;
    for (int i = 0; i < result.top_count; i++)
        result.top[i].logprob = values[result.top[i].id] - logits.largest - log_sum;
    return result;
}

typedef struct SampleWork {
    const Cpu *cpu;
    Tensor shards; /* [ranks][samples][vocabulary_rows] */
    int vocabulary;
    Sampled *results;
} SampleWork;

static void sample_row(void *context, int index, int thread) {
    const SampleWork *work = context;
    const Step *step = work->cpu->step;
    float *values = cpu_scratch(work->cpu, thread); /* [2][vocabulary] */
    for (int rank = 0, id = 0; id < work->vocabulary; rank++, id += work->shards.columns)
        memcpy(values + id, row_of(work->shards, rank * step->sample_count + index),
               MIN(work->shards.columns, work->vocabulary - id) * sizeof(float));
    work->results[index] = answer(work->cpu, index, values, work->vocabulary, values + work->vocabulary);
}

void cpu_sample(Device *device, Tensor logits, int vocabulary) {
    Cpu *cpu = cpu_of(device);
    const Step *step = cpu->step;
    StepResults *results = &cpu->results[cpu->steps_ended % STEPS_IN_FLIGHT];
    SampleWork work = {.cpu = cpu, .shards = logits, .vocabulary = vocabulary, .results = results->samples};
    logits.rows = step->sample_count;
    if (comm_rank_count(cpu->options.comm) > 1 && cpu_gather_from_ranks(cpu, logits, cpu->gathered_logits))
        work.shards.data = cpu->gathered_logits;
    cpu_run(cpu, sample_row, &work, step->sample_count);
    if (!cpu_is_working(cpu))
        return;

    results->count = step->sample_count;
    for (int i = 0; i < step->sample_count; i++)
        if (step->samples[i].given == NO_TOKEN)
            cpu->last_tokens[step->samples[i].slot] = MAX(results->samples[i].token.id, 0);
}
