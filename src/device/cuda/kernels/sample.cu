/* Sampling, as device/shards.h describes: a few passes over this rank's shard of each row.
 *
 * With few rows, several blocks share each row, and meet after every pass. A row's blocks are neighbours
 * in the grid and no more than the multiprocessors, so none waits for one that cannot start. */
#include "collective/channel.cuh"
#include "kernels.h"
#include "math/add_norm.cuh"

namespace {

constexpr int THREADS = 1024;
using Count = unsigned long long;

/* The blocks that share a row: the grid is (blocks, rows). */
struct RowBlocks {
    SampleScratch &scratch;
    int turn = 0;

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

/* This rank's shard of a row. */
struct Row {
    RowBlocks &blocks;
    const float *values;
    ShardIds ids;
    int index;
    int columns;

    __device__ bool has(int id) const {
        return id >= ids.first && id - ids.first < ids.count;
    }

    __device__ ShardChoice choice_of(Candidate best) const {
        return has(best.id) ? ShardChoice{best, values[best.id - ids.first]} : ShardChoice{no_candidate(), 0};
    }

    /* Calls visit(id, logit) for this thread's part, in rising order. */
    template <typename Visit> __device__ void for_each(Visit visit) const {
        constexpr int LOADS = 4; /* in flight */
        auto quads = reinterpret_cast<const float4 *>(values);
        for (int start = RowBlocks::thread(); start * 4 < ids.count; start += LOADS * RowBlocks::threads()) {
            float4 loaded[LOADS] = {};
#pragma unroll
            for (int i = 0; i < LOADS; i++)
                if (int quad = start + i * RowBlocks::threads(); quad * 4 < ids.count)
                    loaded[i] = __ldcg(&quads[quad]);
#pragma unroll
            for (int i = 0; i < LOADS; i++) {
                const float logits[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
                for (int j = 0; j < 4; j++)
                    if (int column = (start + i * RowBlocks::threads()) * 4 + j; column < ids.count)
                        visit(ids.first + column, logits[j]);
            }
        }
    }
};

__device__ Candidate warp_best(Candidate best) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        Candidate other = {__shfl_xor_sync(ALL_LANES, best.value, distance),
                           __shfl_xor_sync(ALL_LANES, best.id, distance)};
        if (candidate_beats(other, best))
            best = other;
    }
    return best;
}

/* The token with the largest value_of(id, logit), in every thread. */
template <typename Value> __device__ Candidate find_best(const Row &row, Value value_of) {
    __shared__ Candidate bests[THREADS / WARP];
    Candidate best = no_candidate();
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

    __device__ void add_to(Count *pooled) const {
        for (int digit = threadIdx.x; digit < SAMPLING_DIGITS; digit += THREADS)
            if (at(digit) > 0)
                atomicAdd(&pooled[digit], at(digit));
    }

    __device__ void load(const Count *pooled) {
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

/* The exchanges of device/shards.h for one row. Where the communicator makes them, each launch goes through
 * the rounds before its own, which by then only have to be read, writes its message, and stops. */
struct Rounds {
    RowBlocks &blocks;
    const Sampler &sampler;
    const Peers &peers;
    int ranks;
    SampleRound due;
    int row, rows;

    __device__ bool is_due(SampleRound round) const {
        return due == ALL_ROUNDS || due == round;
    }

    /* write() fills this rank's message, in every block. True once `messages` has those of all ranks. */
    template <typename Message, typename Write>
    __device__ bool gather(SampleRound round, Message *gathered, Message (&messages)[MAX_RANKS],
                           Write write) const {
        constexpr int PACKS = sizeof(Message) / sizeof(uint4);
        __syncthreads();
        if (is_due(round))
            write(messages[peers.rank]);
        __syncthreads();
        if (ranks == 1)
            return true;

        /* A thread for each pack of each rank's message. */
        int rank = threadIdx.x / PACKS, pack = threadIdx.x % PACKS;
        bool has_pack = rank < ranks;
        uint4 *there = reinterpret_cast<uint4 *>(gathered + (has_pack ? rank : 0) * rows + row) + pack;
        uint4 own = reinterpret_cast<const uint4 *>(&messages[peers.rank])[pack];
        if (due == round && blockIdx.x == 0 && rank == peers.rank)
            *there = own;
        if (due != ALL_ROUNDS && due <= round)
            return false;
        if (due == ALL_ROUNDS && blockIdx.x == 0) {
            Channel channel(peers, blockIdx.y);
            if (has_pack)
                channel.to<uint4>(rank)[pack] = own;
            channel.end_turn();
            if (has_pack)
                __stcg(there, __ldcg(channel.from<uint4>(rank) + pack));
        }
        if (due == ALL_ROUNDS)
            blocks.meet();
        else
            __syncthreads();
        if (has_pack)
            reinterpret_cast<uint4 *>(messages)[threadIdx.x] = __ldcg(there);
        __syncthreads();
        return true;
    }

    __device__ Count *pooled(int round) const {
        return sampler.histograms + ((size_t)(round - ROUND_TOP_K) * rows + row) * SAMPLING_DIGITS;
    }

    __device__ void clear_pools() const {
        for (int i = RowBlocks::thread(); i < SAMPLE_HISTOGRAMS * SAMPLING_DIGITS; i += RowBlocks::threads())
            pooled(ROUND_TOP_K + i / SAMPLING_DIGITS)[i % SAMPLING_DIGITS] = 0;
    }

    /* fill() adds this block's part. True once `histogram` is that of all blocks of all ranks. */
    template <typename Fill> __device__ bool sum(SampleRound round, Histogram &histogram, Fill fill) const {
        histogram.clear();
        if (is_due(round)) {
            fill();
            __syncthreads();
            if (gridDim.x == 1 && ranks == 1)
                return true;
            histogram.add_to(pooled(round));
        }
        if (due != ALL_ROUNDS && due <= round)
            return false;
        if (due == ALL_ROUNDS)
            blocks.meet();
        if (due == ALL_ROUNDS && ranks > 1) {
            if (blockIdx.x == 0)
                sum_over_peers(reinterpret_cast<ulonglong2 *>(pooled(round)) + threadIdx.x);
            blocks.meet();
        }
        histogram.load(pooled(round));
        return true;
    }

    __device__ void sum_over_peers(ulonglong2 *digits) const {
        Channel channel(peers, blockIdx.y);
        ulonglong2 own = __ldcg(digits), total = {0, 0};
        for (int peer = 0; peer < ranks; peer++)
            channel.to<ulonglong2>(peer)[threadIdx.x] = own;
        channel.end_turn();
        for (int peer = 0; peer < ranks; peer++) {
            ulonglong2 theirs = __ldcg(channel.from<ulonglong2>(peer) + threadIdx.x);
            total = {total.x + theirs.x, total.y + theirs.y};
        }
        __stcg(digits, total);
    }
};

struct Distribution {
    const Rounds &rounds;
    Row row;
    float largest;
    float inverse_temperature;
    uint32_t last = SAMPLING_BUCKETS - 1; /* the last bucket that is kept */

    __device__ float distance(float logit) const {
        return sampling_distance(logit, largest, inverse_temperature);
    }

    /* Lowers `last` to the nearest bucket by which the tokens add up to wanted_of(their whole amount). It
     * takes this round and the next. False if the launch ends there. */
    template <typename Amount, typename Wanted>
    __device__ bool cut(SampleRound round, Histogram &histogram, Amount amount_of, Wanted wanted_of) {
        uint32_t upper, lower;
        auto fill_upper = [&] {
            row.for_each([&](int, float logit) {
                if (uint32_t bucket = sampling_bucket(distance(logit)); bucket <= last)
                    histogram.add(bucket / SAMPLING_DIGITS, amount_of(distance(logit)));
            });
        };
        auto fill_lower = [&] {
            row.for_each([&](int, float logit) {
                if (uint32_t bucket = sampling_bucket(distance(logit));
                    bucket <= last && bucket / SAMPLING_DIGITS == upper)
                    histogram.add(bucket % SAMPLING_DIGITS, amount_of(distance(logit)));
            });
        };
        if (!rounds.sum(round, histogram, fill_upper))
            return false;
        Count remaining = histogram.search(wanted_of, &upper);
        if (!rounds.sum(SampleRound(round + 1), histogram, fill_lower))
            return false;
        histogram.search([&](Count) { return remaining; }, &lower);
        last = upper * SAMPLING_DIGITS + lower;
        return true;
    }
};

__device__ Row edited_row(const Row &row, const Sampler &sampler) {
    return {row.blocks, sampler.edited + (size_t)row.index * row.columns, row.ids, row.index, row.columns};
}

/* Replaces the choice of the largest logit by a draw. False if the launch ends before that. */
__device__ bool draw(const Rounds &rounds, const Row &row, const StepSample &sample, ShardChoice *choice) {
    __shared__ Histogram histogram;
    __shared__ ShardChoice choices[MAX_RANKS];
    const Sampling &sampling = sample.sampling;
    Distribution distribution = {rounds, sample.edited ? edited_row(row, rounds.sampler) : row,
                                 choice->best.value, 1.0f / sampling.temperature};
    if (sampling.top_k > 0 &&
        !distribution.cut(
            ROUND_TOP_K, histogram, [](float) { return 1; }, [&](Count) { return sampling.top_k; }))
        return false;
    if (sampling.top_p < 1 &&
        !distribution.cut(
            ROUND_TOP_P, histogram, [](float distance) { return sampling_mass(distance); },
            [&](Count total) { return sampling_mass_wanted(total, sampling.top_p); }))
        return false;

    auto offer = [&](ShardChoice &own) {
        uint32_t last = min(distribution.last, sampling_min_p_bucket(sampling.min_p));
        uint64_t stream = sampling_stream(sampling.seed, sample.position);
        Candidate best = find_best(distribution.row, [&](int id, float logit) {
            float distance = distribution.distance(logit);
            return sampling_bucket(distance) <= last ? sampling_noise(stream, id) - distance : -INFINITY;
        });
        if (threadIdx.x == 0)
            own = row.choice_of(best);
    };
    if (!rounds.gather(ROUND_CHOICE, rounds.sampler.choices, choices, offer))
        return false;
    *choice = choices[0];
    for (int rank = 1; rank < rounds.ranks; rank++)
        *choice = better_choice(*choice, choices[rank]);
    return true;
}

/* Makes an edited copy of the row; log-probabilities still come from the original. */
__device__ Row edit_logits(const Row &row, const Sampler &sampler) {
    const Row copy = edited_row(row, sampler);
    float *edited = const_cast<float *>(copy.values) - row.ids.first;
    const uint32_t *words = sampler.edits->words;
    const LogitEditRow plan = sampler.edits->rows[row.index];
    row.for_each([&](int id, float logit) {
        edited[id] =
            plan.mask == NO_MASK || __ldg(&words[plan.mask + id / 32]) >> id % 32 & 1 ? logit : -INFINITY;
    });
    row.blocks.meet();
    for (int i = RowBlocks::thread(); i < plan.change_count; i += RowBlocks::threads())
        if (LogitChange change = reinterpret_cast<const LogitChange *>(words + plan.changes)[i];
            row.has(change.id))
            edited[change.id] = sampling_change(__ldcg(&edited[change.id]), change);
    row.blocks.meet();
    return copy;
}

__device__ void summarize(const Row &row, const StepSample &sample, const Sampler &sampler, int top_count,
                          ShardSummary &summary) {
    /* A logit that is not finite counts as the largest, and infinite. */
    Candidate likeliest = find_best(row, [](int, float logit) { return isfinite(logit) ? logit : INFINITY; });
    Count mass = 0;
    if (isfinite(likeliest.value))
        row.for_each([&](int, float logit) { mass += sampling_mass(likeliest.value - logit); });
    mass = row.blocks.sum(mass);

    Candidate next = likeliest;
    for (int i = 0; i < top_count; i++) {
        if (i > 0)
            next = find_best(row, [=](int id, float logit) {
                return candidate_beats(next, {logit, id}) ? logit : -INFINITY;
            });
        if (threadIdx.x == 0)
            summary.top[i] = next;
    }

    Candidate best = likeliest;
    if (sample.given != NO_TOKEN)
        best = {0, sample.given};
    else if (sample.edited)
        best = find_best(edit_logits(row, sampler), [](int, float logit) { return logit; });
    if (threadIdx.x == 0) {
        summary.choice = row.choice_of(best);
        summary.likeliest = likeliest;
        summary.mass = (float)mass / (float)sampling_mass(0);
    }
}

__device__ void sample_row(const Rounds &rounds, const Logits &logits, const StepSample &sample) {
    __shared__ ShardSummary summaries[MAX_RANKS];
    const Sampler &sampler = rounds.sampler;
    const Row row = {rounds.blocks, logits.values + (size_t)rounds.row * logits.columns, logits.ids,
                     rounds.row, logits.columns};
    const int ranks = rounds.ranks, top_count = sample_top_count(&sample, logits.vocabulary);
    auto write_summary = [&](ShardSummary &own) {
        if (sample_is_drawn(&sample))
            rounds.clear_pools();
        summarize(row, sample, sampler, top_count, own);
    };
    if (!rounds.gather(ROUND_SUMMARY, sampler.summaries, summaries, write_summary))
        return;
    RowSummary whole = shards_merge(summaries, 1, ranks);
    if (sample_is_drawn(&sample) && isfinite(whole.largest) && !draw(rounds, row, sample, &whole.choice))
        return;
    if (RowBlocks::thread() == 0 && rounds.is_due(ROUND_ANSWER)) {
        Sampled &result = sampler.results[rounds.row];
        shards_answer(&whole, summaries, 1, ranks, top_count, &result);
        if (sample.given == NO_TOKEN)
            sampler.last_tokens[sample.slot] = max(result.token.id, 0);
    }
}

/* A lone rank has a kernel of its own, from which the compiler drops the exchanges. */
template <bool ALONE>
__global__ void __launch_bounds__(THREADS)
    sample_rows(const __grid_constant__ Logits logits, const Step *step,
                const __grid_constant__ Sampler sampler, const __grid_constant__ SampleWay way) {
    if (ALONE) /* else what follows may be a collective, or crowd out a rank that is awaited */
        let_next_start();
    wait_for_previous();
    const int ranks = ALONE ? 1 : way.peers.count;
    const SampleRound due = ALONE ? ALL_ROUNDS : way.round;
    bool marks = !ALONE && due == ALL_ROUNDS && RowBlocks::thread() == 0 && blockIdx.y == 0;
    if (marks)
        mark_collective(way.counters, MARK_ENTER);
    RowBlocks blocks = {sampler.scratch[blockIdx.y]};
    for (int row = blockIdx.y; row < step->sample_count; row += gridDim.y) {
        sample_row({blocks, sampler, way.peers, ranks, due, row, logits.rows}, logits, step->samples[row]);
        if (ALONE) /* whose grid has all the rows */
            break;
    }
    if (marks)
        mark_collective(way.counters, MARK_LEAVE);
}

} // namespace

cudaError_t launch_sample(Launch launch, Logits logits, Sampler sampler, SampleWay way) {
    bool uses_peers = way.round == ALL_ROUNDS && way.peers.count > 1;
    int room = uses_peers ? way.peers.channels : launch.hardware.multiprocessors;
    int rows = uses_peers ? min(logits.rows, room) : logits.rows;
    int blocks = max(min(room / rows, (int)SAMPLE_MAX_BLOCKS), 1);
    return enqueue(launch, {dim3(blocks, rows), THREADS},
                   way.peers.count == 1 ? sample_rows<true> : sample_rows<false>, logits, launch.step,
                   sampler, way);
}
