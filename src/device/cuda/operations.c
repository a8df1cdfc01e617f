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
static Crossing sum_over_ranks(Gpu *gpu, Tensor values) {
    if (!has_peers(gpu))
        return CROSSING_BOTH;
    Error error;
    LAUNCH(gpu, cross, gpu->counters, CROSSING_ENTER);
    if (!gpu->device.failed && !comm_all_reduce(gpu->options.comm, values.data, element_count(values),
                                                values.type, gpu_stream(gpu), &error))
        device_fail_in_comm(&gpu->device, &error);
    return CROSSING_LEAVE;
}

static void all_reduce(Device *device, Tensor values) {
    Gpu *gpu = gpu_of(device);
    Crossing crossing = sum_over_ranks(gpu, values);
    LAUNCH(gpu, cross, gpu->counters, crossing);
}

static void reduce_norm(Device *device, const Junction *junction) {
    Gpu *gpu = gpu_of(device);
    if (device->uses_peers && junction->partial.rows <= PEER_MAX_ROWS) {
        LAUNCH(gpu, peer_norm, *junction, gpu->counters, gpu->link.peers);
        return;
    }
    Crossing crossing = sum_over_ranks(gpu, junction->partial);
    LAUNCH(gpu, norm, *junction, gpu->counters, crossing);
}

static void rope_store(Device *device, Tensor qkv, const Attention *attention) {
    Gpu *gpu = gpu_of(device);
    LAUNCH(gpu, rope_store, qkv, *attention);
}

static bool can_normalize(const Gpu *gpu, const Junction *junction, Tensor weight) {
    if (gpu_uses_ring(gpu, junction->normed))
        return junction->normed.columns <= THIN_MAX_NORM_COLUMNS;
    return type_is_quantised(weight.type) ? narrow_can_normalize(junction->normed)
                                          : thin_can_normalize(gpu->hardware, junction->normed);
}

/* A thin product that begins at a junction. It has the norm inside, unless the sum over peer memory does. */
static void join_and_multiply(Gpu *gpu, const Junction *junction, Thin thin) {
    thin.in = junction->normed;
    thin.normalizes = !gpu->device.uses_peers;
    thin.junction = *junction;
    thin.counters = gpu->counters;
    if (thin.normalizes)
        thin.crossing = sum_over_ranks(gpu, junction->partial);
    else
        reduce_norm(&gpu->device, junction);
    gpu_multiply_thin(gpu, thin);
}

/* Only the ring writes `normed` too. */
static void enter_matmul(Device *device, Tensor out, const Junction *junction, Tensor weight) {
    Gpu *gpu = gpu_of(device);
    if (gpu_uses_ring(gpu, junction->normed) && can_normalize(gpu, junction, weight))
        join_and_multiply(gpu, junction, (Thin){.out = out, .weight = weight});
    else
        device_enter_matmul(device, out, junction, weight);
}

static void enter_attention(Device *device, Tensor qkv, const Junction *junction, Tensor weight,
                            const float *bias, const Attention *attention) {
    Gpu *gpu = gpu_of(device);
    Thin thin = {.out = qkv, .in = junction->normed, .weight = weight, .bias = bias, .attention = *attention};
    if (can_normalize(gpu, junction, weight)) {
        /* A norm of the heads needs a whole head, and a block of the product has only part of one. */
        thin.ending = rope_is_plain(attention) && !attention->normalizes ? ENDING_WITH_ROPE : ENDING_PLAINLY;
        join_and_multiply(gpu, junction, thin);
        if (thin.ending == ENDING_PLAINLY)
            rope_store(device, qkv, attention);
    } else if (gpu_uses_wide(gpu, qkv, weight) && rope_is_plain(attention) &&
               attention->head_size == TILE_WEIGHT_ROWS) {
        thin.ending = ENDING_WITH_ROPE;
        reduce_norm(device, junction);
        gpu_multiply_thin(gpu, thin);
    } else {
        device_enter_attention(device, qkv, junction, weight, bias, attention);
    }
}

static void enter_feed_forward(Device *device, Tensor gated, const Junction *junction, Tensor weight) {
    Gpu *gpu = gpu_of(device);
    if (can_normalize(gpu, junction, weight))
        join_and_multiply(gpu, junction, (Thin){.out = gated, .weight = weight, .ending = ENDING_WITH_GATE});
    else
        device_enter_feed_forward(device, gated, junction, weight);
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
        LAUNCH(gpu, cross, gpu->counters, CROSSING_ENTER);
        if (!device->failed && !comm_all_gather(gpu->options.comm, logits.data, gpu->all_logits,
                                                element_count(logits), TYPE_F32, gpu_stream(gpu), &error))
            device_fail_in_comm(device, &error);
        LAUNCH(gpu, cross, gpu->counters, CROSSING_LEAVE);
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
    .steer = gpu_steer,
    .end_step = gpu_end_step,
    .poll_step = gpu_poll_step,
    .gather = gather,
    .reorder = reorder,
    .matmul = gpu_matmul,
    .gated_matmul = gpu_gated_matmul,
    .all_reduce = all_reduce,
    .reduce_norm = reduce_norm,
    .rope_store = rope_store,
    .enter_matmul = enter_matmul,
    .enter_attention = enter_attention,
    .enter_feed_forward = enter_feed_forward,
    .attend = attend,
    .recur = recur,
    .mix_experts = gpu_mix_experts,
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
