/* The backend interface's operations, each as the kernels and collectives that it enqueues. */
#include "gpu.h"

static bool has_peers(const Gpu *gpu) {
    return comm_rank_count(gpu->options.comm) > 1;
}

static size_t element_count(Tensor tensor) {
    return (size_t)tensor.rows * tensor.columns;
}

static void gather(Device *device, Tensor out, Tensor table, int first_id) {
    Gpu *gpu = gpu_of(device);
    LAUNCH(gpu, gather, out, table, first_id, gpu->sampler.last_tokens);
}

static void reorder(Device *device, Tensor out, Tensor in, const int32_t *order) {
    Gpu *gpu = gpu_of(device);
    LAUNCH(gpu, reorder, out, in, order);
}

/* Sums over the ranks. Returns what the next kernel must report to complete the count of this collective. */
static CollectiveMark sum_over_ranks(Gpu *gpu, Tensor values) {
    if (!has_peers(gpu))
        return MARK_BOTH;
    Error error;
    LAUNCH(gpu, cross, gpu->counters, MARK_ENTER);
    if (!gpu->device.failed && !comm_all_reduce(gpu->options.comm, values.data, element_count(values),
                                                values.type, gpu_stream(gpu), &error))
        device_fail_in_comm(&gpu->device, &error);
    return MARK_LEAVE;
}

static void all_reduce(Device *device, Tensor values) {
    Gpu *gpu = gpu_of(device);
    CollectiveMark mark = sum_over_ranks(gpu, values);
    LAUNCH(gpu, cross, gpu->counters, mark);
}

static void reduce_add_norm(Device *device, const AddNorm *add_norm) {
    Gpu *gpu = gpu_of(device);
    if (device->uses_peers && add_norm->partial.rows <= PEER_MAX_ROWS) {
        LAUNCH(gpu, peer_norm, *add_norm, gpu->counters, gpu->link.peers);
        return;
    }
    CollectiveMark mark = sum_over_ranks(gpu, add_norm->partial);
    LAUNCH(gpu, norm, *add_norm, gpu->counters, mark);
}

static void rope_store(Device *device, Tensor qkv, const Attention *attention) {
    Gpu *gpu = gpu_of(device);
    LAUNCH(gpu, rope_store, qkv, *attention);
}

static bool can_normalize(const Gpu *gpu, const AddNorm *add_norm, Tensor weight) {
    if (gpu_uses_ring(gpu, add_norm->normed))
        return add_norm->normed.columns <= THIN_MAX_NORM_COLUMNS;
    return type_is_quantised(weight.type) ? narrow_can_normalize(add_norm->normed)
                                          : thin_can_normalize(gpu->hardware, add_norm->normed);
}

/* A thin product that begins at a add_norm. It has the norm inside, unless the sum over peer memory does. */
static void join_and_multiply(Gpu *gpu, const AddNorm *add_norm, Thin thin) {
    thin.in = add_norm->normed;
    thin.normalizes = !gpu->device.uses_peers;
    thin.add_norm = *add_norm;
    thin.counters = gpu->counters;
    if (thin.normalizes)
        thin.mark = sum_over_ranks(gpu, add_norm->partial);
    else
        reduce_add_norm(&gpu->device, add_norm);
    gpu_multiply_thin(gpu, thin);
}

/* Only the ring writes `normed` too. */
static void norm_matmul(Device *device, Tensor out, const AddNorm *add_norm, Tensor weight) {
    Gpu *gpu = gpu_of(device);
    if (gpu_uses_ring(gpu, add_norm->normed) && can_normalize(gpu, add_norm, weight))
        join_and_multiply(gpu, add_norm, (Thin){.out = out, .weight = weight});
    else
        device_norm_matmul(device, out, add_norm, weight);
}

static void norm_qkv(Device *device, Tensor qkv, const AddNorm *add_norm, Tensor weight, const float *bias,
                     const Attention *attention) {
    Gpu *gpu = gpu_of(device);
    Thin thin = {.out = qkv, .in = add_norm->normed, .weight = weight, .bias = bias, .attention = *attention};
    if (can_normalize(gpu, add_norm, weight)) {
        /* A norm of the heads needs a whole head, and a block of the product has only part of one. */
        thin.ending = rope_is_plain(attention) && !attention->normalizes ? ENDING_WITH_ROPE : ENDING_PLAINLY;
        join_and_multiply(gpu, add_norm, thin);
        if (thin.ending == ENDING_PLAINLY)
            rope_store(device, qkv, attention);
    } else if (gpu_uses_wide(gpu, qkv, weight) && rope_is_plain(attention) &&
               attention->head_size == TILE_WEIGHT_ROWS) {
        thin.ending = ENDING_WITH_ROPE;
        reduce_add_norm(device, add_norm);
        gpu_multiply_thin(gpu, thin);
    } else {
        device_norm_qkv(device, qkv, add_norm, weight, bias, attention);
    }
}

static void norm_glu(Device *device, Tensor gated, const AddNorm *add_norm, Tensor weight) {
    Gpu *gpu = gpu_of(device);
    if (can_normalize(gpu, add_norm, weight))
        join_and_multiply(gpu, add_norm, (Thin){.out = gated, .weight = weight, .ending = ENDING_WITH_GATE});
    else
        device_norm_glu(device, gated, add_norm, weight);
}

static void attend(Device *device, Tensor out, Tensor qkv, const Attention *attention, StepKind kind) {
    Gpu *gpu = gpu_of(device);
    /* The limits do not tell of the gate, so its kernels are loaded when the first graph is captured. */
    if (attention->gated && !gpu->has_gated_attention)
        gpu->has_gated_attention =
            gpu_check(gpu, prepare_attention(out.type, attention->head_size, true), "loading kernels");
    LAUNCH(gpu, attend_singles, out, qkv, *attention, gpu->splits, gpu_split_count(gpu, out.rows),
           gpu->split_scratch);
    if (kind == STEP_MIXED)
        LAUNCH(gpu, attend_chunks, out, qkv, *attention, gpu->tiles, gpu_tile_count(gpu, out.rows));
    /* Attention takes most of L1 as shared memory, and a multiprocessor gives it back only when it is idle.
     * The portable products of a lone row need it for their loads in flight, so they must not overlap. */
    if (out.rows == 1 && !gpu_uses_ring(gpu, out))
        gpu->follows_kernel = false;
}

static void recur(Device *device, Tensor out, Tensor in, Tensor rates, const Recurrence *recurrence,
                  StepKind kind) {
    Gpu *gpu = gpu_of(device);
    Delta delta = {*recurrence, out, in, rates, gpu->delta_mixed, gpu->delta_rates, gpu->delta_runs};
    LAUNCH(gpu, convolve, delta);
    LAUNCH(gpu, delta_singles, delta, gpu->options.limits.sequences);
    if (kind == STEP_MIXED) {
        LAUNCH(gpu, solve_runs, delta);
        LAUNCH(gpu, delta_chunks, delta);
    }
    LAUNCH(gpu, gate_norm, delta);
}

static void select_rows(Device *device, Tensor out, Tensor in) {
    Gpu *gpu = gpu_of(device);
    LAUNCH(gpu, select, out, in);
}

static void sample(Device *device, Tensor logits, int vocabulary) {
    Gpu *gpu = gpu_of(device);
    Logits all = {
        .values = logits.data, .rows = logits.rows, .columns = logits.columns, .vocabulary = vocabulary};
    if (has_peers(gpu)) {
        Error error;
        all.values = gpu->all_logits;
        LAUNCH(gpu, cross, gpu->counters, MARK_ENTER);
        if (!device->failed && !comm_all_gather(gpu->options.comm, logits.data, gpu->all_logits,
                                                element_count(logits), TYPE_F32, gpu_stream(gpu), &error))
            device_fail_in_comm(device, &error);
        LAUNCH(gpu, cross, gpu->counters, MARK_LEAVE);
    }
    LAUNCH(gpu, sample, all, gpu->sampler);
}

static void sabotage(Device *device) {
    Gpu *gpu = gpu_of(device);
    gpu_check(gpu, launch_illegal_write(gpu_launch(gpu)), "launching the drill");
}

const DeviceOps gpu_operations = {
    .memory = gpu_memory,
    .allocate = gpu_allocate,
    .upload_begin = gpu_upload_begin,
    .upload_end = gpu_upload_end,
    .download = gpu_download,
    .begin_step = gpu_begin_step,
    .edit_logits = gpu_edit_logits,
    .end_step = gpu_end_step,
    .poll_step = gpu_poll_step,
    .embed = gather,
    .reorder = reorder,
    .matmul = gpu_matmul,
    .matmul_glu = gpu_matmul_glu,
    .all_reduce = all_reduce,
    .reduce_add_norm = reduce_add_norm,
    .rope_store = rope_store,
    .norm_matmul = norm_matmul,
    .norm_qkv = norm_qkv,
    .norm_glu = norm_glu,
    .attend = attend,
    .delta_net = recur,
    .moe = gpu_moe,
    .select = select_rows,
    .sample = sample,
    .capture_begin = gpu_capture_begin,
    .capture_end = gpu_capture_end,
    .replay = gpu_replay,
    .destroy_graphs = gpu_destroy_graphs,
    .keep_new = gpu_keep_new,
    .keep_adopt = gpu_keep_adopt,
    .keep_seal = gpu_keep_seal,
    .keep_release = gpu_keep_release,
    .link_peers = gpu_link_peers,
    .try_peers = gpu_try_peers,
    .sabotage = sabotage,
    .close = gpu_close,
};
