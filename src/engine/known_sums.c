/* Sums over the ranks whose results are known, taken by the operation that the model uses.
 *
 * The terms are whole numbers that any activation type holds. Their sums are not, so a path passes only if it
 * adds in f32 and rounds once. Every row is a window on one run of them, which keeps the host's part to
 * copying and comparing. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/rank_pool.h"

enum {
    TIMED_SUMS = 16, /* in a row */
    TIMED_ROUNDS = 4,
    DOWNLOAD_BYTES = 4 << 20,
};

bool known_sums_prepare(Rank *rank, Error *error) {
    Device *device = rank->device;
    const DeviceLimits *limits = &rank->pool->limits;
    int rows = rank_pool_group_size(rank->pool) > 1 ? limits->tokens : 1;
    Tensor *tensors[] = {&rank->known_sum.after, &rank->known_sum.partial, &rank->known_sum.normed};
    for (size_t i = 0; i < COUNT_OF(tensors); i++) {
        DataType type = i == 0 ? TYPE_F32 : device->activation_type;
        void *data = device->ops->allocate(device, elements_size(type, (size_t)rows * limits->hidden));
        *tensors[i] = tensor_of(data, type, rows, limits->hidden);
    }
    rank->known_sum.before = rank->known_sum.after; /* which is not read */
    rank->known_sum.mode = RESIDUAL_START;
    rank->known_sum.norm =
        (Norm){.weight = device->ops->allocate(device, limits->hidden * sizeof(float)), .epsilon = 1};
    return rank_device_ok(rank, error);
}

static void enqueue_sums(Rank *rank, KnownSum sum, int times) {
    Device *device = rank->device;
    AddNorm operands = rank->known_sum;
    operands.partial.rows = operands.before.rows = operands.after.rows = operands.normed.rows = sum.rows;
    int peer_rows = device->peer_rows;
    device->peer_rows = sum.path == PATH_PEERS ? sum.rows : 0;
    for (int i = 0; i < times; i++)
        device->ops->reduce_add_norm(device, &operands);
    device->peer_rows = peer_rows;
}

static bool arrives(Rank *rank, KnownSum sum) {
    return sum.path != PATH_PEERS || rank->device->ops->await_peers(rank->device, sum.patience_s);
}

/* From 1 to 255. The task counts, so that what an earlier sum left in a buffer does not pass. */
static float term(int rank, size_t index, uint64_t task) {
    uint64_t mixed = (index + (task << 20) + ((uint64_t)rank << 56)) * 0x9E3779B97F4A7C15u;
    return (float)((mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9u % 255 + 1);
}

static void upload_terms(Rank *rank, int rows, const char *run) {
    Device *device = rank->device;
    Tensor partial = rank->known_sum.partial;
    size_t element = type_size(partial.type), row_bytes = elements_size(partial.type, partial.columns);
    int at_once = (int)(UPLOAD_MAX_BYTES / row_bytes);
    for (int first = 0; first < rows && !device->failed; first += at_once) {
        int count = MIN(at_once, rows - first);
        char *staging =
            device->ops->upload_begin(device, (char *)partial.data + first * row_bytes, count * row_bytes);
        for (int row = 0; row < count; row++)
            memcpy(staging + row * row_bytes, run + (first + row) * element, row_bytes);
        device->ops->upload_end(device);
    }
}

static SumCheck compare_sums(Rank *rank, int rows, const float *run) {
    Tensor after = rank->known_sum.after;
    size_t row_bytes = after.columns * sizeof(float);
    int at_once = MIN((int)(DOWNLOAD_BYTES / row_bytes), rows);
    AUTO_FREE float *found = allocate(at_once, row_bytes);
    for (int row = 0; row < rows; row++) {
        if (row % at_once == 0 &&
            !rank->device->ops->download(rank->device, found, (char *)after.data + row * row_bytes,
                                         MIN(at_once, rows - row) * row_bytes))
            return (SumCheck){.outcome = SUM_INTERRUPTED};
        const float *sums = found + (size_t)(row % at_once) * after.columns;
        if (memcmp(sums, run + row, row_bytes) == 0) /* NOLINT: equal bits are what is asked */
            continue;
        for (int i = 0; i < after.columns; i++)
            if (sums[i] != run[row + i])
                return (SumCheck){SUM_WRONG, sums[i], run[row + i]};
    }
    return (SumCheck){.outcome = SUM_RIGHT};
}

SumCheck known_sum_check(Rank *rank, KnownSum sum) {
    DataType type = rank->device->activation_type;
    uint64_t task = atomic_load(&rank->progress->finished) * 1021 + sum.rows * 2 + sum.path;
    size_t length = (size_t)rank->known_sum.after.columns + sum.rows;
    AUTO_FREE float *run = allocate(length, sizeof(float));
    AUTO_FREE char *narrow = allocate(length, type_size(type));

    for (size_t i = 0; i < length; i++)
        run[i] = term(rank->number, i, task);
    convert_elements(narrow, type, run, TYPE_F32, length);
    upload_terms(rank, sum.rows, narrow);
    enqueue_sums(rank, sum, 1);

    memset(run, 0, length * sizeof(float));
    for (int peer = 0; peer < rank_pool_group_size(rank->pool); peer++)
        for (size_t i = 0; i < length; i++)
            run[i] += term(peer, i, task);
    convert_elements(narrow, type, run, TYPE_F32, length);
    convert_elements(run, TYPE_F32, narrow, type, length);
    progress_tick(rank->progress);
    return arrives(rank, sum) ? compare_sums(rank, sum.rows, run) : (SumCheck){.outcome = SUM_LOST};
}

int known_sum_capture(Rank *rank, KnownSum sum) {
    Device *device = rank->device;
    if (!device->has_graphs)
        return 0;
    device->ops->capture_begin(device);
    enqueue_sums(rank, sum, TIMED_SUMS);
    return device->ops->capture_end(device);
}

/* The fastest round counts. The others may have waited for a rank that was late, or for another process. */
double known_sum_time(Rank *rank, KnownSum sum, int graph) {
    Device *device = rank->device;
    double fastest = INFINITY;
    bool have_arrived = true;
    for (int round = 0; round < TIMED_ROUNDS; round++) {
        double start = clock_seconds();
        if (device->has_graphs)
            device->ops->replay(device, graph);
        else
            enqueue_sums(rank, sum, TIMED_SUMS);
        have_arrived &= arrives(rank, sum);
        if (have_arrived &&
            device->ops->download(device, &(float){0}, rank->known_sum.after.data, sizeof(float)))
            fastest = fmin(fastest, clock_seconds() - start);
    }
    return have_arrived ? fastest / TIMED_SUMS : INFINITY;
}
