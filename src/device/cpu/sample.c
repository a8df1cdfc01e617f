/* Draws and scores tokens on this rank's shard of the vocabulary, as device/shards.h describes. */
#include <string.h>

#include "device/cpu/internal.h"
#include "device/shards.h"

enum {
    CUTS_AT_ONCE = 16 /* whose histograms go in one message */
};

/* One row's logits. values[i] is that of id `ids.first + i`. */
typedef struct Shard {
    const float *values;
    ShardIds ids;
} Shard;

/* A sample that is drawn at random, on its way through the exchanges. */
typedef struct Draw {
    int sample;
    Shard shard;   /* after the edits */
    float largest; /* of all shards */
    float inverse_temperature;
    uint32_t first, last; /* the buckets in which the cut is still sought */
    uint64_t wanted;      /* of those */
} Draw;

typedef enum Measure {
    MEASURE_TOKENS,
    MEASURE_MASS,
} Measure;

struct Sampler {
    float *edited;           /* [samples][vocabulary_rows] */
    ShardSummary *summaries; /* [ranks][the step's samples] */
    RowSummary *rows;        /* [samples] */
    Draw *draws;             /* [samples] */
    ShardChoice *choices;    /* [ranks][the step's draws] */
    uint64_t histograms[CUTS_AT_ONCE][SAMPLING_DIGITS];
};

Sampler *cpu_sampler_new(Cpu *cpu) {
    Device *device = &cpu->device;
    size_t samples = cpu->options.limits.samples, ranks = comm_rank_count(cpu->options.comm);
    Sampler *sampler = device->ops->allocate(device, sizeof *sampler);
    if (!sampler)
        return NULL;
    sampler->edited =
        device->ops->allocate(device, samples * cpu->options.limits.vocabulary_rows * sizeof(float));
    sampler->summaries = device->ops->allocate(device, ranks * samples * sizeof(ShardSummary));
    sampler->rows = device->ops->allocate(device, samples * sizeof(RowSummary));
    sampler->draws = device->ops->allocate(device, samples * sizeof(Draw));
    sampler->choices = device->ops->allocate(device, ranks * samples * sizeof(ShardChoice));
    return sampler;
}

size_t cpu_sampler_message_bytes(const DeviceLimits *limits) {
    return MAX(limits->samples * sizeof(ShardSummary), sizeof((Sampler *)NULL)->histograms);
}

typedef struct SampleWork {
    Cpu *cpu;
    Tensor logits;
    int vocabulary;
    int rank, rank_count;
    int draw_count;
    /* The cuts that are being sought. */
    Measure measure;
    int shift; /* a bin has 2^shift buckets */
    Draw *cuts[CUTS_AT_ONCE];
    Error error; /* the communicator's */
} SampleWork;

static Shard shard_of(const SampleWork *work, int sample) {
    return (Shard){row_of(work->logits, sample),
                   shard_ids(work->rank, work->logits.columns, work->vocabulary)};
}

static Shard edited_shard_of(const SampleWork *work, int sample) {
    Shard shard = shard_of(work, sample);
    if (work->cpu->step->samples[sample].edited)
        shard.values = work->cpu->sampler->edited + (size_t)sample * work->logits.columns;
    return shard;
}

static bool has_id(Shard shard, int32_t id) {
    return id >= shard.ids.first && id - shard.ids.first < shard.ids.count;
}

static ShardChoice choice_of(Shard unedited, Candidate best) {
    if (!has_id(unedited, best.id))
        return (ShardChoice){.best = no_candidate()};
    return (ShardChoice){best, unedited.values[best.id - unedited.ids.first]};
}

/* In place: `messages` is [ranks][count], and this rank has written its own. */
static bool gather(SampleWork *work, void *messages, int count, size_t size) {
    size_t bytes = count * size;
    return cpu_is_working(work->cpu) &&
           comm_all_gather(work->cpu->options.comm, (char *)messages + work->rank * bytes, messages,
                           bytes / sizeof(float), TYPE_F32, NULL, &work->error);
}

/* ---- The summary */

static Candidate find_likeliest(Shard shard, bool must_be_finite) {
    Candidate best = no_candidate();
    for (int i = 0; i < shard.ids.count; i++) {
        if (must_be_finite && !isfinite(shard.values[i]))
            return (Candidate){INFINITY, shard.ids.first + i};
        if (i == 0 || shard.values[i] > best.value)
            best = (Candidate){shard.values[i], shard.ids.first + i};
    }
    return best;
}

/* An insertion sort of the `count` best, which few ids get into. */
static void find_top(Shard shard, Candidate *top, int count) {
    for (int place = 0; place < count; place++)
        top[place] = no_candidate();
    for (int i = 0; count > 0 && i < shard.ids.count; i++) {
        int place = count;
        for (; place > 0 && shard.values[i] > top[place - 1].value; place--)
            if (place < count)
                top[place] = top[place - 1];
        if (place < count)
            top[place] = (Candidate){shard.values[i], shard.ids.first + i};
    }
}

static void edit_logits(Shard shard, const LogitEdits *edits, LogitEditRow row, float *edited) {
    for (int i = 0, id = shard.ids.first; i < shard.ids.count; i++, id++) {
        bool allowed = row.mask == NO_MASK || edits->words[row.mask + id / 32] >> id % 32 & 1;
        edited[i] = allowed ? shard.values[i] : -INFINITY;
    }
    for (int i = 0; i < row.change_count; i++) {
        LogitChange change;
        memcpy(&change, &edits->words[row.changes + i * CHANGE_WORDS], sizeof change);
        if (has_id(shard, change.id))
            edited[change.id - shard.ids.first] =
                sampling_change(edited[change.id - shard.ids.first], change);
    }
}

static void summarize(void *context, int sample, int thread) {
    const SampleWork *work = context;
    const Cpu *cpu = work->cpu;
    const StepSample *request = &cpu->step->samples[sample];
    Shard shard = shard_of(work, sample);
    ShardSummary *summary = &cpu->sampler->summaries[work->rank * cpu->step->sample_count + sample];
    *summary = (ShardSummary){.likeliest = find_likeliest(shard, true)};
    find_top(shard, summary->top, sample_top_count(request, work->vocabulary));
    if (isfinite(summary->likeliest.value))
        summary->mass = cpu->kernels->exponentiate(cpu_scratch(cpu, thread), shard.values, shard.ids.count,
                                                   summary->likeliest.value, 1);

    Candidate best = summary->likeliest;
    if (request->given != NO_TOKEN) {
        best = (Candidate){0, request->given};
    } else if (request->edited) {
        Shard edited = edited_shard_of(work, sample);
        edit_logits(shard, cpu->edits, cpu->edits->rows[sample], (float *)edited.values);
        best = find_likeliest(edited, false);
    }
    summary->choice = choice_of(shard, best);
}

static bool merge_summaries(SampleWork *work) {
    const Step *step = work->cpu->step;
    Sampler *sampler = work->cpu->sampler;
    cpu_run(work->cpu, summarize, work, step->sample_count);
    if (!gather(work, sampler->summaries, step->sample_count, sizeof(ShardSummary)))
        return false;
    for (int i = 0; i < step->sample_count; i++) {
        sampler->rows[i] = shards_merge(sampler->summaries + i, step->sample_count, work->rank_count);
        if (sample_is_drawn(&step->samples[i]) && isfinite(sampler->rows[i].largest))
            sampler->draws[work->draw_count++] = (Draw){
                .sample = i,
                .shard = edited_shard_of(work, i),
                .largest = sampler->rows[i].choice.best.value,
                .inverse_temperature = 1 / step->samples[i].sampling.temperature,
                .last = SAMPLING_BUCKETS - 1,
            };
    }
    return true;
}

/* ---- Truncation */

static const Sampling *sampling_of(const SampleWork *work, const Draw *draw) {
    return &work->cpu->step->samples[draw->sample].sampling;
}

static float distance_of(const Draw *draw, int i) {
    return sampling_distance(draw->shard.values[i], draw->largest, draw->inverse_temperature);
}

static void fill_histogram(void *context, int index, int thread) {
    (void)thread;
    const SampleWork *work = context;
    const Draw draw = *work->cuts[index];
    uint64_t *bins = memset(work->cpu->sampler->histograms[index], 0, SAMPLING_DIGITS * sizeof *bins);
    for (int i = 0; i < draw.shard.ids.count; i++) {
        float distance = distance_of(&draw, i);
        uint32_t bucket = sampling_bucket(distance);
        if (bucket >= draw.first && bucket <= draw.last)
            bins[(bucket - draw.first) >> work->shift] +=
                work->measure == MEASURE_MASS ? sampling_mass(distance) : 1;
    }
}

static uint64_t amount_wanted(const Sampling *sampling, Measure measure, const uint64_t *bins) {
    uint64_t total = 0;
    for (int bin = 0; bin < SAMPLING_DIGITS; bin++)
        total += bins[bin];
    return measure == MEASURE_MASS ? sampling_mass_wanted(total, sampling->top_p) : (uint64_t)sampling->top_k;
}

/* To the bin at which the running sum reaches what is wanted. */
static void narrow(Draw *draw, const uint64_t *bins, int shift) {
    uint32_t bin = 0;
    for (; bin < SAMPLING_DIGITS - 1 && bins[bin] < draw->wanted; bin++)
        draw->wanted -= bins[bin];
    draw->first += bin << shift;
    draw->last = MIN(draw->last, draw->first + (1u << shift) - 1);
}

/* Finds the last bucket that each of `count` cuts keeps, a digit at a time. */
static bool find_cuts(SampleWork *work, int count) {
    Cpu *cpu = work->cpu;
    for (work->shift = SAMPLING_DIGIT_BITS; work->shift >= 0; work->shift -= SAMPLING_DIGIT_BITS) {
        cpu_run(cpu, fill_histogram, work, count);
        if (!cpu_is_working(cpu) || !comm_sum_counts(cpu->options.comm, cpu->sampler->histograms[0],
                                                     (size_t)count * SAMPLING_DIGITS, NULL, &work->error))
            return false;
        for (int i = 0; i < count; i++) {
            const uint64_t *bins = cpu->sampler->histograms[i];
            if (work->shift > 0)
                work->cuts[i]->wanted = amount_wanted(sampling_of(work, work->cuts[i]), work->measure, bins);
            narrow(work->cuts[i], bins, work->shift);
        }
    }
    return true;
}

static bool truncate_draws(SampleWork *work, Measure measure) {
    work->measure = measure;
    int count = 0;
    for (int i = 0; i < work->draw_count; i++) {
        Draw *draw = &work->cpu->sampler->draws[i];
        const Sampling *sampling = sampling_of(work, draw);
        draw->first = 0;
        if (measure == MEASURE_MASS ? sampling->top_p < 1 : sampling->top_k > 0)
            work->cuts[count++] = draw;
        if (count < CUTS_AT_ONCE)
            continue;
        if (!find_cuts(work, count))
            return false;
        count = 0;
    }
    return count == 0 || find_cuts(work, count);
}

/* ---- The draw */

/* More than sampling_noise(), without its logarithms. The noise is at most -log(uniform), and the uniform
 * value is at least 2^-(leading zeroes + 1). Taking 0.7 for log(2) leaves room for rounding. */
static float noise_ceiling(uint64_t stream, int32_t id) {
    return 0.7f * (float)(__builtin_clzll(sampling_bits(stream, id) | 1) + 1);
}

static void offer_token(void *context, int index, int thread) {
    (void)thread;
    const SampleWork *work = context;
    Sampler *sampler = work->cpu->sampler;
    const Draw draw = sampler->draws[index];
    const StepSample *request = &work->cpu->step->samples[draw.sample];
    uint32_t last = MIN(draw.last, sampling_min_p_bucket(request->sampling.min_p));
    uint64_t stream = sampling_stream(request->sampling.seed, request->position);
    Candidate best = no_candidate();
    for (int i = 0, id = draw.shard.ids.first; i < draw.shard.ids.count; i++, id++) {
        float distance = distance_of(&draw, i);
        if (noise_ceiling(stream, id) - distance < best.value || sampling_bucket(distance) > last)
            continue;
        float score = sampling_noise(stream, id) - distance;
        if (score > best.value)
            best = (Candidate){score, id};
    }
    sampler->choices[work->rank * work->draw_count + index] = choice_of(shard_of(work, draw.sample), best);
}

static bool draw_tokens(SampleWork *work) {
    Sampler *sampler = work->cpu->sampler;
    if (!truncate_draws(work, MEASURE_TOKENS) || !truncate_draws(work, MEASURE_MASS))
        return false;
    cpu_run(work->cpu, offer_token, work, work->draw_count);
    if (!gather(work, sampler->choices, work->draw_count, sizeof(ShardChoice)))
        return false;
    for (int i = 0; i < work->draw_count; i++) {
        ShardChoice choice = sampler->choices[i];
        for (int rank = 1; rank < work->rank_count; rank++)
            choice = better_choice(choice, sampler->choices[rank * work->draw_count + i]);
        if (choice.best.id < work->vocabulary) /* else a mask has left nothing */
            sampler->rows[sampler->draws[i].sample].choice = choice;
    }
    return true;
}

void cpu_sample_into(Cpu *cpu, Tensor logits, int vocabulary, Sampled *results) {
    const Step *step = cpu->step;
    SampleWork work = {.cpu = cpu,
                       .logits = logits,
                       .vocabulary = vocabulary,
                       .rank = comm_rank(cpu->options.comm),
                       .rank_count = comm_rank_count(cpu->options.comm)};
    if (work.rank_count > 1 && !cpu_enter_collective(cpu))
        return;
    bool is_done = merge_summaries(&work) && (work.draw_count == 0 || draw_tokens(&work));
    if (work.rank_count > 1 || !is_done)
        cpu_leave_collective(cpu, is_done, &work.error);
    if (!cpu_is_working(cpu))
        return;

    for (int i = 0; i < step->sample_count; i++) {
        shards_answer(&cpu->sampler->rows[i], cpu->sampler->summaries + i, step->sample_count,
                      work.rank_count, sample_top_count(&step->samples[i], vocabulary), &results[i]);
        if (step->samples[i].given == NO_TOKEN)
            cpu->last_tokens[step->samples[i].slot] = MAX(results[i].token.id, 0);
    }
}

void cpu_sample(Device *device, Tensor logits, int vocabulary) {
    Cpu *cpu = cpu_of(device);
    StepResults *results = &cpu->results[cpu->steps_ended % STEPS_IN_FLIGHT];
    cpu_sample_into(cpu, logits, vocabulary, results->samples);
    results->count = step_result_count(cpu->step);
}
