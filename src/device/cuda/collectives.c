/* The collectives of a step, each between marks for the watchdog.
 *
 * NCCL would add 16-bit terms in an order of its own, and round at every hop. So it only moves them, and each
 * rank adds them as kernels/numerics.h says. Two ranks' terms have only one sum, and that NCCL may take. */
#include "gpu.h"

/* Below this, every rank gets all terms. From here on, each adds a share and passes the sums round. */
enum {
    TWO_SHOT_ELEMENTS = 1 << 17
};

static int rank_count(const Gpu *gpu) {
    return comm_rank_count(gpu->options.comm);
}

bool gpu_collectives_open(Gpu *gpu) {
    Device *device = &gpu->device;
    const DeviceLimits *limits = &gpu->options.limits;
    size_t ranks = rank_count(gpu),
           terms = MAX((size_t)limits->tokens * limits->hidden, ranks * TWO_SHOT_ELEMENTS);
    gpu->rows_hash = gpu_allocate(device, sizeof *gpu->rows_hash);
    if (ranks > 2)
        gpu->terms = gpu_allocate(device, elements_size(device->activation_type, terms));
    return gpu_check(gpu, cudaMallocHost((void **)&gpu->rows_hashes, STEPS_IN_FLIGHT * sizeof(uint64_t)),
                     "pinning host memory") &&
           gpu_check(gpu, prepare_add_norm(tensor_of(NULL, device->activation_type, 1, limits->hidden)),
                     "loading kernels");
}

typedef bool Move(Comm *comm, const void *from, void *to, size_t count, DataType type, void *stream,
                  Error *error);

static void move(Gpu *gpu, Move *how, const void *from, void *to, size_t count, DataType type) {
    Error error;
    if (!gpu->device.failed && !how(gpu->options.comm, from, to, count, type, gpu_stream(gpu), &error))
        device_fail_in_comm(&gpu->device, &error);
}

static void add_terms(Gpu *gpu, void *sum, int count, DataType type) {
    LAUNCH(gpu, sum_terms, tensor_of(sum, type, 1, count),
           tensor_of(gpu->terms, type, rank_count(gpu), count));
}

static void sum_in_rank_order(Gpu *gpu, char *values, int count, DataType type) {
    int share = count >= TWO_SHOT_ELEMENTS ? count / rank_count(gpu) / 8 * 8 : 0;
    if (share > 0) {
        char *own = values + elements_size(type, (size_t)comm_rank(gpu->options.comm) * share);
        move(gpu, comm_all_to_all, values, gpu->terms, share, type);
        add_terms(gpu, own, share, type);
        move(gpu, comm_all_gather, own, values, share, type);
    }
    int done = share * rank_count(gpu);
    if (done < count) {
        move(gpu, comm_all_gather, values + elements_size(type, done), gpu->terms, count - done, type);
        add_terms(gpu, values + elements_size(type, done), count - done, type);
    }
}

CollectiveMark gpu_sum_over_ranks(Gpu *gpu, Tensor values) {
    if (rank_count(gpu) == 1)
        return MARK_BOTH;
    Error error;
    int count = values.rows * values.columns;
    LAUNCH(gpu, mark, gpu->counters, MARK_ENTER);
    if (rank_count(gpu) > 2)
        sum_in_rank_order(gpu, values.data, count, values.type);
    else if (!gpu->device.failed &&
             !comm_all_reduce(gpu->options.comm, values.data, count, values.type, gpu_stream(gpu), &error))
        device_fail_in_comm(&gpu->device, &error);
    return MARK_LEAVE;
}

void gpu_hash_rows(Device *device, Tensor rows) {
    Gpu *gpu = gpu_of(device);
    LAUNCH(gpu, hash_rows, rows, gpu->rows_hash);
}

void gpu_fetch_rows_hash(Gpu *gpu, size_t turn) {
    gpu->rows_hashes[turn] = 0;
    if (rank_count(gpu) > 1)
        gpu_check(gpu,
                  cudaMemcpyAsync(&gpu->rows_hashes[turn], gpu->rows_hash, sizeof(uint64_t),
                                  cudaMemcpyDeviceToHost, gpu_stream(gpu)),
                  "running a step");
}
