/* Sampling, by the rule in device/sampling.h: one block for each row, in a few passes over its logits. */
#include "common.cuh"
#include "device/sampling.h"

namespace {

constexpr int THREADS = 1024;
using Count = unsigned long long;

struct Row {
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
            for (int start = threadIdx.x; start * 4 < count; start += LOADS * THREADS) {
                float4 loaded[LOADS];
#pragma unroll
                for (int i = 0; i < LOADS; i++)
                    loaded[i] = quads[min(start + i * THREADS, (count - 1) / 4)];
#pragma unroll
                for (int i = 0; i < LOADS; i++) {
                    const float values[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
                    for (int j = 0; j < 4; j++)
                        if (int column = (start + i * THREADS) * 4 + j; column < count)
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
    return warp_best(bests[threadIdx.x % WARP]);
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

    /* Finds the first digit by which the running sum reaches wanted_of(the whole sum), or all of it if that
     * is less. Returns how much of what was wanted lies within that digit. */
    template <typename Wanted> __device__ Count search(Wanted wanted_of, uint32_t *digit) {
        static_assert(SAMPLING_DIGITS == 2 * THREADS, "each thread takes two digits");
        __syncthreads();
        Count first = at(2 * threadIdx.x), own = first + at(2 * threadIdx.x + 1), through = own, total = 0;
        for (int distance = 1; distance < WARP; distance *= 2)
            if (Count earlier = __shfl_up_sync(ALL_LANES, through, distance);
                (int)threadIdx.x % WARP >= distance)
                through += earlier;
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
        Count remaining = histogram.search(wanted_of, &upper);
        histogram.clear();
        row.for_each([&](int, float logit) {
            if (uint32_t bucket = sampling_bucket(distance(logit));
                bucket <= last && bucket / SAMPLING_DIGITS == upper)
                histogram.add(bucket % SAMPLING_DIGITS, amount_of(distance(logit)));
        });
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

/* Makes a steered copy of the row; log-probabilities still come from the original. */
__device__ Row steer(const Row &row, const Sampler &sampler) {
    int vocabulary = row.logits.vocabulary, columns = blocks_for(vocabulary, 4) * 4;
    float *steered = sampler.steered + (size_t)row.index * columns;
    const uint32_t *words = sampler.steering->words;
    const SteeringRow plan = sampler.steering->rows[row.index];
    row.for_each([&](int id, float logit) {
        steered[id] =
            plan.mask == NO_MASK || __ldg(&words[plan.mask + id / 32]) >> id % 32 & 1 ? logit : -INFINITY;
    });
    __syncthreads();
    for (int i = threadIdx.x; i < plan.change_count; i += THREADS) {
        LogitChange change = reinterpret_cast<const LogitChange *>(words + plan.changes)[i];
        steered[change.id] = sampling_change(steered[change.id], change);
    }
    __syncthreads();
    return {{sampler.steered, row.logits.rows, columns, vocabulary}, row.index};
}

__device__ int choose(Row row, Candidate best, const StepSample &sample, const Sampler &sampler) {
    if (sample.given != NO_TOKEN)
        return sample.given;
    if (sample.steered) {
        row = steer(row, sampler);
        best = find_best(row, [](int, float logit) { return logit; });
    }
    return sampling_is_greedy(&sample.sampling) ? best.id : draw(row, sample, best.value);
}

__global__ void __launch_bounds__(THREADS) sample_rows(Logits logits, const Step *step, Sampler sampler) {
    let_next_start();
    wait_for_previous();
    if ((int)blockIdx.x >= step->sample_count)
        return;
    const StepSample sample = step->samples[blockIdx.x];
    const Row row = {logits, (int)blockIdx.x};
    Sampled &result = sampler.results[blockIdx.x];

    bool finite = true;
    Candidate best = find_best(row, [&](int, float logit) {
        finite &= isfinite(logit);
        return logit;
    });
    finite = __syncthreads_and(finite);
    ScoredToken token = {NO_TOKEN, 0};
    int top_count = finite ? min(sample.top_count, logits.vocabulary) : 0;

    if (finite) {
        float sum = 0;
        row.for_each([&](int, float logit) { sum += __expf(logit - best.value); });
        float log_sum = logf(block_sum(sum));
        token.id = choose(row, best, sample, sampler);
        token.logprob = row.at(token.id) - best.value - log_sum;

        Candidate next = best;
        for (int i = 0; i < top_count; i++) {
            if (i > 0)
                next = find_best(row, [=](int id, float logit) {
                    return next.beats({logit, id}) ? logit : -INFINITY;
                });
            if (threadIdx.x == 0)
                result.top[i] = {next.id, next.value - best.value - log_sum};
        }
    }

    if (threadIdx.x == 0) {
        result.token = token;
        result.top_count = top_count;
        if (sample.given == NO_TOKEN)
            sampler.last_tokens[sample.slot] = max(token.id, 0);
    }
}

} // namespace

cudaError_t launch_sample(Launch launch, Logits logits, Sampler sampler) {
    return enqueue(launch, {dim3(logits.rows), THREADS}, sample_rows, logits, launch.step, sampler);
}
