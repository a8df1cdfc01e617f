/* Sampling, by the rule in device/sampling.h: a few passes over each row's logits.
 *
 * With few rows, several blocks share each row, and meet after every pass. A row's blocks are neighbours
 * in the grid and no more than the multiprocessors, so none waits for one that cannot start. */
#include "common/common.cuh"
#include "kernels.h"

namespace {

constexpr int THREADS = 1024;
using Count = unsigned long long;

/* The blocks that share a row: the grid is (blocks, rows). */
struct RowBlocks {
    SampleScratch &scratch;
    int turn = 0;
    int histograms_used = 0;

    __device__ static int thread() {
        return blockIdx.x * THREADS + threadIdx.x;
    }

    __device__ static int threads() {
        return gridDim.x * THREADS;
    }

    /* Afterwards, what any block wrote before can be read from L2. */
    __device__ void meet() {
        __syncthreads();
        if (threadIdx.x == 0 && gridDim.x > 1) {
            volatile unsigned &meetings = scratch.meetings;
            unsigned before = meetings;
            __threadfence();
            if (atomicInc(&scratch.arrivals, gridDim.x - 1) == gridDim.x - 1)
                atomicAdd(&scratch.meetings, 1);
            while (meetings == before)
                continue;
            __threadfence();
        }
        __syncthreads();
    }

    /* Lane i of every warp gets block i's value, or `otherwise` where there is no such block. */
    __device__ int2 exchange(int2 value, int2 otherwise) {
        int2 *values = scratch.exchanged[turn++ % 2];
        if (threadIdx.x == 0)
            __stcg(&values[blockIdx.x], value);
        meet();
        return threadIdx.x % WARP < gridDim.x ? __ldcg(&values[threadIdx.x % WARP]) : otherwise;
    }

    __device__ Count sum(Count value) {
        __shared__ Count sums[THREADS / WARP];
        if (value = warp_sum(value); threadIdx.x % WARP == 0)
            sums[threadIdx.x / WARP] = value;
        __syncthreads();
        value = warp_sum(sums[threadIdx.x % WARP]);
        int2 theirs = exchange({(int)value, (int)(value >> 32)}, {0, 0});
        return warp_sum((Count)(unsigned)theirs.y << 32 | (unsigned)theirs.x);
    }
};

struct Row {
    RowBlocks &blocks;
    Logits logits;
    int index;

    __device__ const float *share(int rank) const {
        return logits.values + ((size_t)rank * logits.rows + index) * logits.columns;
    }

    __device__ float at(int id) const {
        return share(id / logits.columns)[id % logits.columns];
    }

    /* Calls visit(id, logit) for this thread's part of the vocabulary, in rising order. */
    template <typename Visit> __device__ void for_each(Visit visit) const {
        constexpr int LOADS = 4; /* in flight */
        for (int first = 0; first < logits.vocabulary; first += logits.columns) {
            auto quads = reinterpret_cast<const float4 *>(share(first / logits.columns));
            int count = min(logits.vocabulary - first, logits.columns);
            for (int start = RowBlocks::thread(); start * 4 < count; start += LOADS * RowBlocks::threads()) {
                float4 loaded[LOADS] = {};
#pragma unroll
                for (int i = 0; i < LOADS; i++)
                    if (int quad = start + i * RowBlocks::threads(); quad * 4 < count)
                        loaded[i] = __ldcg(&quads[quad]);
#pragma unroll
                for (int i = 0; i < LOADS; i++) {
                    const float values[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
                    for (int j = 0; j < 4; j++)
                        if (int column = (start + i * RowBlocks::threads()) * 4 + j; column < count)
                            visit(first + column, values[j]);
                }
            }
        }
    }
};

struct Candidate {
    float value;
    int id;

    __device__ bool beats(Candidate other) const {
        return value > other.value || (value == other.value && id < other.id);
    }
};

__device__ Candidate warp_best(Candidate best) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        Candidate other = {__shfl_xor_sync(ALL_LANES, best.value, distance),
                           __shfl_xor_sync(ALL_LANES, best.id, distance)};
        if (other.beats(best))
            best = other;
    }
    return best;
}

/* The token with the largest value_of(id, logit), in every thread. */
template <typename Value> __device__ Candidate find_best(const Row &row, Value value_of) {
    __shared__ Candidate bests[THREADS / WARP];
    Candidate best = {-INFINITY, INT_MAX};
    row.for_each([&](int id, float logit) {
        if (float value = value_of(id, logit); value > best.value)
            best = {value, id};
    });
    best = warp_best(best);
    __syncthreads(); /* an earlier call may still be reading */
    if (threadIdx.x % WARP == 0)
        bests[threadIdx.x / WARP] = best;
    __syncthreads();
    best = warp_best(bests[threadIdx.x % WARP]);
    int2 theirs =
        row.blocks.exchange({__float_as_int(best.value), best.id}, {__float_as_int(-INFINITY), INT_MAX});
    return warp_best({__int_as_float(theirs.x), theirs.y});
}

/* Counts in two halves, since only 32-bit additions to shared memory are native. */
struct Histogram {
    unsigned low[SAMPLING_DIGITS];
    unsigned high[SAMPLING_DIGITS];
    Count warp_totals[THREADS / WARP];
    uint32_t found;
    Count before_found;

    __device__ void clear() {
        __syncthreads();
        for (int digit = threadIdx.x; digit < SAMPLING_DIGITS; digit += THREADS)
            low[digit] = high[digit] = 0;
        __syncthreads();
    }

    __device__ void add(uint32_t digit, Count amount) {
        unsigned lower = (unsigned)amount, before = atomicAdd(&low[digit], lower);
        if (unsigned upper = (unsigned)(amount >> 32) + (before + lower < before); upper > 0)
            atomicAdd(&high[digit], upper);
    }

    __device__ Count at(int digit) const {
        return (Count)high[digit] << 32 | low[digit];
    }

    /* Makes every block's histogram the row's. */
    __device__ void pool(RowBlocks &blocks) {
        __syncthreads();
        if (gridDim.x == 1)
            return;
        Count *pooled = blocks.scratch.histograms[blocks.histograms_used++];
        for (int digit = threadIdx.x; digit < SAMPLING_DIGITS; digit += THREADS)
            if (at(digit) > 0)
                atomicAdd(&pooled[digit], at(digit));
        blocks.meet();
        for (int digit = threadIdx.x; digit < SAMPLING_DIGITS; digit += THREADS) {
            Count sum = __ldcg(&pooled[digit]);
            low[digit] = (unsigned)sum;
            high[digit] = (unsigned)(sum >> 32);
        }
        __syncthreads();
    }

    /* Finds the first digit by which the running sum reaches wanted_of(the whole sum), or all of it if that
     * is less. Returns how much of what was wanted lies within that digit. */
    template <typename Wanted> __device__ Count search(Wanted wanted_of, uint32_t *digit) {
        static_assert(SAMPLING_DIGITS == 2 * THREADS, "each thread takes two digits");
        Count first = at(2 * threadIdx.x), own = first + at(2 * threadIdx.x + 1),
              through = warp_running_sum(own), total = 0;
        if (threadIdx.x % WARP == WARP - 1)
            warp_totals[threadIdx.x / WARP] = through;
        __syncthreads();
        for (int warp = 0; warp < THREADS / WARP; warp++) {
            through += warp < (int)threadIdx.x / WARP ? warp_totals[warp] : 0;
            total += warp_totals[warp];
        }

        Count wanted = min((Count)wanted_of(total), total), before = through - own;
        if (before < wanted && wanted <= through) {
            bool is_second = before + first < wanted;
            found = 2 * threadIdx.x + is_second;
            before_found = before + (is_second ? first : 0);
        }
        __syncthreads();
        *digit = found;
        return wanted - before_found;
    }
};

struct Distribution {
    Row row;
    float largest;
    float inverse_temperature;

    __device__ float distance(float logit) const {
        return sampling_distance(logit, largest, inverse_temperature);
    }

    /* The nearest bucket by which the tokens up to `last` add up to wanted_of(their whole amount). */
    template <typename Amount, typename Wanted>
    __device__ uint32_t cut(Histogram &histogram, uint32_t last, Amount amount_of, Wanted wanted_of) const {
        uint32_t upper, lower;
        histogram.clear();
        row.for_each([&](int, float logit) {
            if (uint32_t bucket = sampling_bucket(distance(logit)); bucket <= last)
                histogram.add(bucket / SAMPLING_DIGITS, amount_of(distance(logit)));
        });
        histogram.pool(row.blocks);
        Count remaining = histogram.search(wanted_of, &upper);
        histogram.clear();
        row.for_each([&](int, float logit) {
            if (uint32_t bucket = sampling_bucket(distance(logit));
                bucket <= last && bucket / SAMPLING_DIGITS == upper)
                histogram.add(bucket % SAMPLING_DIGITS, amount_of(distance(logit)));
        });
        histogram.pool(row.blocks);
        histogram.search([&](Count) { return remaining; }, &lower);
        return upper * SAMPLING_DIGITS + lower;
    }
};

__device__ int draw(const Row &row, const StepSample &sample, float largest) {
    __shared__ Histogram histogram;
    const Sampling &sampling = sample.sampling;
    Distribution distribution = {row, largest, 1.0f / sampling.temperature};
    uint32_t last = SAMPLING_BUCKETS - 1;
    if (sampling.top_k > 0)
        last = distribution.cut(
            histogram, last, [](float) { return 1; }, [&](Count) { return sampling.top_k; });
    if (sampling.top_p < 1)
        last = distribution.cut(
            histogram, last, [](float distance) { return sampling_mass(distance); },
            [&](Count total) { return sampling_mass_wanted(total, sampling.top_p); });
    last = min(last, sampling_min_p_bucket(sampling.min_p));

    uint64_t stream = sampling_stream(sampling.seed, sample.position);
    auto noisy = [&](int id, float logit) {
        float distance = distribution.distance(logit);
        return sampling_bucket(distance) <= last ? sampling_noise(stream, id) - distance : -INFINITY;
    };
    return find_best(row, noisy).id;
}

/* Makes an edited copy of the row; log-probabilities still come from the original. */
__device__ Row edit_logits(const Row &row, const Sampler &sampler) {
    int vocabulary = row.logits.vocabulary, columns = blocks_for(vocabulary, 4) * 4;
    float *edited = sampler.edited + (size_t)row.index * columns;
    const uint32_t *words = sampler.edits->words;
    const LogitEditRow plan = sampler.edits->rows[row.index];
    row.for_each([&](int id, float logit) {
        edited[id] =
            plan.mask == NO_MASK || __ldg(&words[plan.mask + id / 32]) >> id % 32 & 1 ? logit : -INFINITY;
    });
    row.blocks.meet();
    for (int i = RowBlocks::thread(); i < plan.change_count; i += RowBlocks::threads()) {
        LogitChange change = reinterpret_cast<const LogitChange *>(words + plan.changes)[i];
        edited[change.id] = sampling_change(__ldcg(&edited[change.id]), change);
    }
    row.blocks.meet();
    return {row.blocks, {sampler.edited, row.logits.rows, columns, vocabulary}, row.index};
}

__device__ int choose(const Row &original, Candidate best, const StepSample &sample, const Sampler &sampler) {
    if (sample.given != NO_TOKEN)
        return sample.given;
    const Row row = sample.edited ? edit_logits(original, sampler) : original;
    if (sample.edited)
        best = find_best(row, [](int, float logit) { return logit; });
    return sampling_is_greedy(&sample.sampling) ? best.id : draw(row, sample, best.value);
}

__global__ void __launch_bounds__(THREADS) sample_rows(Logits logits, const Step *step, Sampler sampler) {
    let_next_start();
    wait_for_previous();
    if ((int)blockIdx.y >= step->sample_count)
        return;
    const StepSample sample = step->samples[blockIdx.y];
    RowBlocks blocks = {sampler.scratch[blockIdx.y]};
    const Row row = {blocks, logits, (int)blockIdx.y};
    Sampled &result = sampler.results[blockIdx.y];
    for (int i = RowBlocks::thread(); gridDim.x > 1 && i < SAMPLE_HISTOGRAMS * SAMPLING_DIGITS;
         i += RowBlocks::threads())
        blocks.scratch.histograms[i / SAMPLING_DIGITS][i % SAMPLING_DIGITS] = 0;

    /* A logit that is not finite counts as the largest, and infinite. */
    Candidate best = find_best(row, [](int, float logit) { return isfinite(logit) ? logit : INFINITY; });
    float log_sum = 0;
    ScoredToken token = {NO_TOKEN, 0};
    int top_count = 0;
    if (isfinite(best.value)) {
        Count mass = 0;
        row.for_each([&](int, float logit) { mass += sampling_mass(best.value - logit); });
        log_sum = logf((float)blocks.sum(mass) / (float)sampling_mass(0));
        token.id = choose(row, best, sample, sampler);
        token.logprob = row.at(token.id) - best.value - log_sum;
        top_count = min(sample.top_count, logits.vocabulary);
    }
    Candidate next = best;
    for (int i = 0; i < top_count; i++) {
        if (i > 0)
            next = find_best(row, [=](int id, float logit) {
                return next.beats({logit, id}) ? logit : -INFINITY;
            });
        if (RowBlocks::thread() == 0)
            result.top[i] = {next.id, next.value - best.value - log_sum};
    }

    if (RowBlocks::thread() == 0) {
        result.token = token;
        result.top_count = top_count;
        if (sample.given == NO_TOKEN)
            sampler.last_tokens[sample.slot] = max(token.id, 0);
    }
}

} // namespace

cudaError_t launch_sample(Launch launch, Logits logits, Sampler sampler) {
    int blocks = max(min(launch.hardware.multiprocessors / logits.rows, (int)SAMPLE_MAX_BLOCKS), 1);
    return enqueue(launch, {dim3(blocks, logits.rows), THREADS}, sample_rows, logits, launch.step, sampler);
}
