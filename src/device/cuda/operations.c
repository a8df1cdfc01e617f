/* The backend interface's operations, each as the kernels and collectives that it enqueues. */
#include "gpu.h"

static void embed(Device *device, Tensor out, Tensor table, int first_id, float scale) {
    Gpu *gpu = gpu_of(device);
    LAUNCH(gpu, embed, out, table, first_id, scale, gpu->sampler.last_tokens);
}

static void reorder(Device *device, Tensor out, Tensor in, const int32_t *order) {
    Gpu *gpu = gpu_of(device);
    LAUNCH(gpu, reorder, out, in, order);
}

/* Returns `fp8` if that got the result too, and else nothing. */
static Fp8Rows sum_and_normalize(Gpu *gpu, const AddNorm *add_norm, Fp8Rows fp8) {
    if (add_norm->partial.rows <= gpu->device.peer_rows) {
        LAUNCH(gpu, peer_sum, *add_norm, gpu->counters, gpu->link.peers);
        return (Fp8Rows){0};
    }
    CollectiveMark mark = gpu_sum_over_ranks(gpu, add_norm->partial);
    LAUNCH(gpu, add_norm, *add_norm, fp8, gpu->counters, mark);
    return fp8;
}

static void reduce_add_norm(Device *device, const AddNorm *add_norm) {
    sum_and_normalize(gpu_of(device), add_norm, (Fp8Rows){0});
}

/* The GEMM has the norm inside where it can, unless the sum over peer memory does. */
static void norm_gemm(Gpu *gpu, const AddNorm *add_norm, Gemm gemm) {
    gemm.in = add_norm->normed;
    gemm.normalizes =
        gpu_gemm_can_normalize(gemm.in) && !has_post_steps(add_norm) && gemm.in.rows > gpu->device.peer_rows;
    gemm.add_norm = *add_norm;
    gemm.counters = gpu->counters;
    if (gemm.normalizes)
        gemm.mark = gpu_sum_over_ranks(gpu, add_norm->partial);
    else
        gemm.fp8 = sum_and_normalize(gpu, add_norm, gpu_gemm_reads_fp8(gemm) ? gpu->fp8_rows : (Fp8Rows){0});
    /* A write to the host delays the kernel's end. A lone rank has none to be compared with, and the step's
     * last norm shows its progress soon enough. */
    if (gemm.mark == MARK_BOTH)
        gemm.mark |= MARK_SILENT;
    gpu_gemm(gpu, gemm);
}

static void norm_matmul(Device *device, Tensor out, const AddNorm *add_norm, Tensor weight,
                        const float *bias) {
    norm_gemm(gpu_of(device), add_norm, (Gemm){.out = out, .weight = weight, .bias = bias});
}

static void norm_glu(Device *device, Tensor out, const AddNorm *add_norm, Tensor weight, Glu glu) {
    norm_gemm(gpu_of(device), add_norm, gemm_with_glu((Gemm){.out = out, .weight = weight}, glu));
}

static void normalize(Device *device, Tensor out, Tensor in, Norm norm, float scale) {
    Gpu *gpu = gpu_of(device);
    LAUNCH(gpu, normalize, out, in, norm, scale);
}

static void soft_cap(Device *device, Tensor logits, float cap) {
    Gpu *gpu = gpu_of(device);
    LAUNCH(gpu, soft_cap, logits, cap);
}

static void delta_net(Device *device, Tensor out, Tensor in, Tensor rates, const Recurrence *layer,
                      StepKind kind) {
    Gpu *gpu = gpu_of(device);
    Delta delta = {*layer, recurrence_channels(layer), out, in, rates, gpu->delta_mixed, gpu->delta_rates};
    LAUNCH(gpu, convolve, delta);
    LAUNCH(gpu, delta_decode, delta, gpu->options.limits.sequences);
    if (kind == STEP_MIXED)
        LAUNCH(gpu, delta_prefill, delta);
    LAUNCH(gpu, gate_norm, delta);
}

static void select_rows(Device *device, Tensor out, Tensor in) {
    Gpu *gpu = gpu_of(device);
    LAUNCH(gpu, select, out, in);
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
    .pack = gpu_pack,
    .embed = embed,
    .reorder = reorder,
    .matmul = gpu_matmul,
    .matmul_glu = gpu_matmul_glu,
    .reduce_add_norm = reduce_add_norm,
    .norm_matmul = norm_matmul,
    .norm_glu = norm_glu,
    .normalize = normalize,
    .attend = gpu_attend,
    .delta_net = delta_net,
    .moe = gpu_moe,
    .soft_cap = soft_cap,
    .hash_rows = gpu_hash_rows,
    .select = select_rows,
    .sample = gpu_sample,
    .accept_drafts = gpu_accept_drafts,
    .delta_commit = gpu_delta_commit,
    .shift_tokens = gpu_shift_tokens,
    .begin_pass = gpu_begin_pass,
    .propose = gpu_propose,
    .join = gpu_join,
    .convolve_blocks = gpu_convolve_blocks,
    .tower = &gpu_tower_operations,
    .capture_begin = gpu_capture_begin,
    .capture_end = gpu_capture_end,
    .replay = gpu_replay,
    .destroy_graphs = gpu_destroy_graphs,
    .keep_new = gpu_keep_new,
    .keep_adopt = gpu_keep_adopt,
    .keep_seal = gpu_keep_seal,
    .keep_release = gpu_keep_release,
    .stamp = gpu_stamp,
    .link_peers = gpu_link_peers,
    .await_peers = gpu_await_peers,
    .sabotage = sabotage,
    .close = gpu_close,
};
