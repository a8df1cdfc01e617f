/* Speculation's operations, each as the kernels that it enqueues. */
#include "gpu.h"

bool gpu_rounds_open(Gpu *gpu) {
    const DeviceLimits *limits = &gpu->options.limits;
    gpu->rounds = (Rounds){
        .step = gpu->step,
        .work = gpu->attention_work,
        .work_count = gpu->work_count,
        .page_groups = MAX(limits->page_groups, 1),
        .cursors = gpu_allocate(&gpu->device, limits->sequences * sizeof(DraftCursor)),
        .last_tokens = gpu->sampler.last_tokens,
        .results = gpu->sampler.results,
        .drawn = gpu_allocate(&gpu->device, limits->samples * sizeof(Sampled)),
    };
    return gpu_check(gpu, prepare_rounds(), "loading kernels");
}

/* The last kernel changed the step, so the next may not start early. */
static void end_overlap(Gpu *gpu) {
    gpu->follows_kernel = false;
}

void gpu_accept_drafts(Device *device) {
    Gpu *gpu = gpu_of(device);
    LAUNCH(gpu, accept, gpu->rounds);
    end_overlap(gpu);
}

void gpu_shift_tokens(Device *device) {
    Gpu *gpu = gpu_of(device);
    LAUNCH(gpu, shift_tokens, gpu->rounds);
    end_overlap(gpu);
}

void gpu_propose(Device *device, Tensor logits, int vocabulary, const Selector *selector) {
    Gpu *gpu = gpu_of(device);
    gpu->sampler.results = gpu->rounds.drawn;
    gpu_sample(device, logits, vocabulary);
    gpu->sampler.results = gpu->rounds.results;
    LAUNCH(gpu, propose, gpu->rounds, *selector);
    end_overlap(gpu);
}

void gpu_delta_commit(Device *device, const Recurrence *layer) {
    Gpu *gpu = gpu_of(device);
    LAUNCH(gpu, delta_commit, *layer, recurrence_channels(layer), device->activation_type);
}

void gpu_join(Device *device, Tensor out, Tensor in, int first_column, Norm norm) {
    Gpu *gpu = gpu_of(device);
    if (first_column < out.columns && first_column + in.columns > 0)
        LAUNCH(gpu, join, out, in, first_column, norm);
}

void gpu_convolve_blocks(Device *device, Tensor values, const BlockConvolution *convolution) {
    Gpu *gpu = gpu_of(device);
    LAUNCH(gpu, convolve_blocks, values, *convolution);
}
