/* The sampler's memory, and its exchanges where they fall to the communicator. */
#include "gpu.h"

void gpu_sampler_open(Gpu *gpu) {
    Device *device = &gpu->device;
    size_t samples = gpu->options.limits.samples, ranks = comm_rank_count(gpu->options.comm);
    Sampler *sampler = &gpu->sampler;
    sampler->scratch = gpu_allocate(device, samples * sizeof(SampleScratch));
    sampler->edited = gpu_allocate(device, samples * gpu->options.limits.vocabulary_rows * sizeof(float));
    sampler->summaries = gpu_allocate(device, ranks * samples * sizeof(ShardSummary));
    sampler->choices = gpu_allocate(device, ranks * samples * sizeof(ShardChoice));
    sampler->histograms =
        gpu_allocate(device, SAMPLE_HISTOGRAMS * samples * SAMPLING_DIGITS * sizeof(uint64_t));
}

/* In place: `messages` is [ranks][bytes]. */
static bool gather(Gpu *gpu, void *messages, size_t bytes, Error *error) {
    Comm *comm = gpu->options.comm;
    return comm_all_gather(comm, (char *)messages + comm_rank(comm) * bytes, messages, bytes / sizeof(float),
                           TYPE_F32, gpu_stream(gpu), error);
}

static bool exchange(Gpu *gpu, SampleRound round, size_t rows, Error *error) {
    const Sampler *sampler = &gpu->sampler;
    if (round == ROUND_SUMMARY)
        return gather(gpu, sampler->summaries, rows * sizeof(ShardSummary), error);
    if (round == ROUND_CHOICE)
        return gather(gpu, sampler->choices, rows * sizeof(ShardChoice), error);
    size_t digits = rows * SAMPLING_DIGITS;
    return comm_sum_counts(gpu->options.comm,
                           (uint64_t *)sampler->histograms + (round - ROUND_TOP_K) * digits, digits,
                           gpu_stream(gpu), error);
}

/* A graph cannot know which rounds its samples will need, so the communicator makes them all. Through peer
 * memory, the kernel makes only those that each row needs. */
void gpu_sample(Device *device, Tensor logits, int vocabulary) {
    Gpu *gpu = gpu_of(device);
    SampleWay way = {ALL_ROUNDS, gpu->link.peers, gpu->counters};
    Logits shard = {logits.data, logits.rows, logits.columns, vocabulary,
                    shard_ids(way.peers.rank, logits.columns, vocabulary)};
    if (way.peers.count > 1 && device->peer_rows == 0) {
        LAUNCH(gpu, mark, gpu->counters, MARK_ENTER);
        for (way.round = ROUND_SUMMARY; way.round < ROUND_ANSWER; way.round++) {
            Error error;
            LAUNCH(gpu, sample, shard, gpu->sampler, way);
            if (!device->failed && !exchange(gpu, way.round, logits.rows, &error))
                device_fail_in_comm(device, &error);
        }
        LAUNCH(gpu, mark, gpu->counters, MARK_LEAVE);
    }
    LAUNCH(gpu, sample, shard, gpu->sampler, way);
}
