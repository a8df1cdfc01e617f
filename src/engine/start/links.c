/* `tpd check --links`: what joins the chosen devices, whether it sums rightly and how fast, and what that
 * means for one stream. Each line is printed as it becomes known, since the next test may end in the
 * watchdog's exit. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/start/stages.h"

enum {
    /* Far more than a GPU's cache holds. */
    MOST_READ_BYTES = 512 << 20,
    READ_ROW_MULTIPLE = 128,
    READS = 8,
};

void links_show_cards(const Startup *startup, FILE *out) {
    const RankPool *pool = startup->pool;
    for (int i = 0; startup->backend->reaches && i < pool->devices.count; i++) {
        const Card *card = &pool->cards[i];
        fprintf(out, "rank %d on %s: %s, %s, %s; peer access to", rank_pool_rank_number(pool, i),
                device_label(pool->devices.names[i]).text, card->name, card->pci_address, card->uuid);
        int reached = 0;
        for (int j = 0; j < pool->devices.count; j++)
            if (j != i &&
                startup->backend->reaches(pool->devices.names[i].index, pool->devices.names[j].index))
                fprintf(out, "%s %d", reached++ ? "," : " ranks", rank_pool_rank_number(pool, j));
        fputs(reached ? "\n" : " none\n", out);
    }
    fflush(out);
}

/* ---- Sums */

typedef struct Findings {
    double small_sum_s; /* of one row, by the faster path */
    bool has_failure;
} Findings;

static const char *outcome_name(SumOutcome outcome) {
    switch (outcome) {
    case SUM_RIGHT:
        return "right";
    case SUM_WRONG:
        return "WRONG";
    case SUM_LOST:
        return "NEVER ARRIVED";
    case SUM_INTERRUPTED:
        return "interrupted";
    }
    abort();
}

static bool show_path(Startup *startup, SumPath path, int largest, Findings *findings, FILE *out,
                      Error *error) {
    const RankPool *pool = startup->pool;
    size_t row_bytes = elements_size(pool->ranks[0].device->activation_type, pool->limits.hidden);
    fprintf(out, "\nSums through %s\n%8s%12s%12s%10s\n",
            path == PATH_PEERS ? "peer memory" : comm_group_version(pool->group), "Rows", "Bytes", "us",
            "GB/s");
    double small_sum_s = INFINITY;
    bool is_right = true;
    for (int rows = 1; rows > 0; rows = next_sum_size(rows, TRIAL_SIZE_FACTOR, largest)) {
        SumTrial trial;
        fflush(out);
        if (!peers_try_sum(startup, rows, path, &trial, error))
            return false;
        fprintf(out, "%8d%12zu%12.1f%10.2f  %s\n", rows, rows * row_bytes, trial.seconds * 1e6,
                (double)(rows * row_bytes) / trial.seconds / 1e9, outcome_name(trial.outcome));
        small_sum_s = rows == 1 ? trial.seconds : small_sum_s;
        is_right &= trial.outcome == SUM_RIGHT;
        if (trial.outcome > SUM_WRONG)
            break;
    }
    findings->has_failure |= !is_right;
    if (is_right)
        findings->small_sum_s = fmin(findings->small_sum_s, small_sum_s);
    return true;
}

static bool show_sums(Startup *startup, Findings *findings, FILE *out, Error *error) {
    int capacity = 0;
    const char *obstacle = NULL;
    if (!peers_link(startup, &capacity, &obstacle, error))
        return false;
    if (obstacle)
        fprintf(out, "\nNo sums through peer memory: %s\n", obstacle);
    return (obstacle || show_path(startup, PATH_PEERS, capacity, findings, out, error)) &&
           show_path(startup, PATH_COMM, startup->pool->limits.tokens, findings, out, error);
}

/* ---- The rate to expect */

static Tensor filled(Device *device, DataType type, int rows, int columns) {
    size_t bytes = elements_size(type, (size_t)rows * columns);
    char *data = device->ops->allocate(device, bytes);
    for (size_t done = 0; done < bytes && !device->failed; done += UPLOAD_MAX_BYTES) {
        size_t piece = MIN(bytes - done, (size_t)UPLOAD_MAX_BYTES);
        memset(device->ops->upload_begin(device, data + done, piece), 0x30, piece);
        device->ops->upload_end(device);
    }
    return tensor_of(data, type, rows, columns);
}

/* How fast the product of one row reads a large matrix. */
static bool time_reading(Rank *rank, void *context, Error *error) {
    Startup *startup = context;
    Device *device = rank->device;
    int columns = rank->pool->limits.hidden;
    size_t row_bytes = elements_size(device->weight_type, columns);
    size_t wanted = MIN(model_memory(rank->model).weights, (size_t)MOST_READ_BYTES);
    int rows = (int)round_up((int64_t)(wanted / row_bytes), READ_ROW_MULTIPLE);
    Tensor weight = filled(device, device->weight_type, rows, columns);
    Tensor in = filled(device, device->activation_type, 1, columns), out = filled(device, TYPE_F32, 1, rows);

    double seconds = INFINITY;
    for (int round = 0; round < 3; round++) { /* the first waits for the uploads too */
        double start = clock_seconds();
        for (int i = 0; i < READS; i++)
            device->ops->matmul(device, out, in, weight, NULL);
        device->ops->download(device, &(float){0}, out.data, sizeof(float));
        seconds = fmin(seconds, (clock_seconds() - start) / READS);
    }
    startup->ranks[rank->index].read_rate = (double)(rows * row_bytes) / seconds;
    return rank_device_ok(rank, error);
}

static bool show_rates(Startup *startup, double sum_s, FILE *out, Error *error) {
    RankPool *pool = startup->pool;
    if (!rank_pool_call(pool, time_reading, startup, NULL, error))
        return false;
    double read_rate = INFINITY;
    for (int i = 0; i < pool->rank_count; i++)
        read_rate = fmin(read_rate, startup->ranks[i].read_rate);

    const Architecture *architecture = checkpoint_architecture(pool->options.checkpoint);
    int sums = 2 * architecture->layer_count + 2; /* the sampler's exchange costs as much */
    fprintf(out, "\nOne stream with a short context, at best: weights read at %.1f GB/s", read_rate / 1e9);
    if (pool->rank_count > 1)
        fprintf(out, ", and %d sums of %.1f us", sums, sum_s * 1e6);
    fprintf(out, "\n%8s%20s%12s\n", "Ranks", "GB read by each", "Tokens/s");
    for (int count = 1; count <= pool->rank_count; count++) {
        DeviceLimits limits = pool->limits;
        ModelMemory needs;
        if (!model_can_split(architecture, count, &(Error){0}))
            continue;
        model_limits(architecture, count, &limits);
        if (!model_estimate(pool->options.checkpoint, pool->ranks[0].device->weight_type, 0, count, &limits,
                            &needs, error))
            return false;
        double seconds = (double)needs.read_for_token / read_rate + (count > 1 ? sums * sum_s : 0);
        bool fits = !startup->backend->describe || needs.weights + needs.activations < pool->cards[0].bytes;
        fprintf(out, "%8d%20.3f%12.1f%s\n", count, (double)needs.read_for_token / 1e9, 1 / seconds,
                fits ? "" : "  does not fit");
    }
    return true;
}

bool links_test(Startup *startup, FILE *out, Error *error) {
    const RankPool *pool = startup->pool;
    Findings findings = {.small_sum_s = INFINITY};
    if (pool->rank_count > 1 && !show_sums(startup, &findings, out, error))
        return false;
    if ((pool->rank_count == 1 || isfinite(findings.small_sum_s)) &&
        !show_rates(startup, findings.small_sum_s, out, error))
        return false;
    fflush(out);
    return !findings.has_failure || fail(error, ERROR_UNAVAILABLE, "not every sum was right; %s",
                                         cards_advise_on_peers(pool->cards, pool->rank_count, ""));
}
