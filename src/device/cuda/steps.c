/* A step's way onto the GPU and back, and the graphs that run in between. */
#include <string.h>

#include "gpu.h"

static size_t result_bytes(const Gpu *gpu) {
    return round_up((int64_t)(max_step_results(&gpu->options.limits) * sizeof(Sampled)), 256);
}

bool gpu_steps_open(Gpu *gpu) {
    Device *device = &gpu->device;
    const DeviceLimits *limits = &gpu->options.limits;
    int vocabulary = limits->vocabulary_rows * comm_rank_count(gpu->options.comm);
    size_t edit_bytes = logit_edits_size(logit_edits_capacity(limits->samples, vocabulary));
    gpu->sampler = (Sampler){
        .edits = gpu_allocate(device, edit_bytes),
        .results = gpu_allocate(device, result_bytes(gpu)),
        .last_tokens = gpu_allocate(device, (limits->sequences + 1) * sizeof(int32_t)),
    };
    gpu_delivery_open(gpu);
    gpu_sampler_open(gpu);
    for (size_t i = 0; i < COUNT_OF(gpu->steps); i++)
        if (!gpu_staging_new(gpu, &gpu->steps[i], result_bytes(gpu) + gpu_patch_bytes(gpu, true)) ||
            !gpu_check(gpu, cudaMallocHost(&gpu->edits[i], edit_bytes), "pinning host memory") ||
            (limits->drafts > 0 &&
             !gpu_check(gpu, cudaMallocHost(&gpu->passes[i], gpu_patch_bytes(gpu, false)),
                        "pinning host memory")))
            return false;
    return gpu_check(gpu, prepare_patch(), "loading kernels") && gpu_rounds_open(gpu);
}

static void send_step(Gpu *gpu, const Step *step, Patch *patches) {
    LAUNCH(gpu, patch, gpu->attention_work, patches, gpu_write_patches(gpu, step, patches));
    if (step->round_count > 0)
        LAUNCH(gpu, resolve, gpu->rounds);
    gpu_stream(gpu); /* kernels read the step before their PDL wait */
}

void gpu_begin_step(Device *device, const Step *step) {
    Gpu *gpu = gpu_of(device);
    size_t turn = gpu->steps_begun % STEPS_IN_FLIGHT;
    gpu->result_counts[turn] = step_result_count(step);
    send_step(gpu, step, (Patch *)((char *)gpu->steps[turn].memory + result_bytes(gpu)));
}

void gpu_begin_pass(Device *device, const Step *pass) {
    Gpu *gpu = gpu_of(device);
    send_step(gpu, pass, gpu->passes[gpu->steps_begun % STEPS_IN_FLIGHT]);
}

void gpu_edit_logits(Device *device, const LogitEdits *edits) {
    Gpu *gpu = gpu_of(device);
    size_t bytes = logit_edits_size(edits->word_count);
    void *staging = memcpy(gpu->edits[gpu->steps_begun % STEPS_IN_FLIGHT], edits, bytes);
    if (!device->failed)
        gpu_check(gpu,
                  cudaMemcpyAsync((void *)gpu->sampler.edits, staging, bytes, cudaMemcpyHostToDevice,
                                  gpu_stream(gpu)),
                  "sending logit edits");
}

void gpu_end_step(Device *device) {
    Gpu *gpu = gpu_of(device);
    size_t turn = gpu->steps_begun++ % STEPS_IN_FLIGHT;
    if (device->failed)
        return;
    gpu_fetch_rows_hash(gpu, turn);
    cudaError_t status =
        cudaMemcpyAsync(gpu->steps[turn].memory, gpu->sampler.results,
                        gpu->result_counts[turn] * sizeof(Sampled), cudaMemcpyDeviceToHost, gpu_stream(gpu));
    gpu_check(gpu, status ?: cudaEventRecord(gpu->steps[turn].done, gpu->stream), "running a step");
}

StepState gpu_poll_step(Device *device, Sampled *results) {
    Gpu *gpu = gpu_of(device);
    size_t turn = gpu->steps_done % STEPS_IN_FLIGHT;
    cudaError_t status = device->failed ? cudaSuccess : cudaEventQuery(gpu->steps[turn].done);
    if (status == cudaErrorNotReady)
        return STEP_RUNNING;
    if (!gpu_check(gpu, status, "running a step"))
        return STEP_FAILED;
    memcpy(results, gpu->steps[turn].memory, gpu->result_counts[turn] * sizeof *results);
    device->rows_hash = gpu->rows_hashes[turn];
    gpu->steps_done++;
    return STEP_DONE;
}

void gpu_capture_begin(Device *device) {
    Gpu *gpu = gpu_of(device);
    /* Thread-local, so that what the other ranks and NCCL's threads do meanwhile cannot spoil it. */
    gpu_check(gpu, cudaStreamBeginCapture(gpu_stream(gpu), cudaStreamCaptureModeThreadLocal),
              "capturing a graph");
}

int gpu_capture_end(Device *device) {
    Gpu *gpu = gpu_of(device);
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    if (gpu_check(gpu, cudaStreamEndCapture(gpu_stream(gpu), &graph), "capturing a graph") &&
        gpu_check(gpu, cudaGraphInstantiateWithFlags(&executable, graph, 0), "instantiating a graph")) {
        gpu->graphs =
            array_reserve(gpu->graphs, &gpu->graph_capacity, gpu->graph_count + 1, sizeof(cudaGraphExec_t));
        gpu->graphs[gpu->graph_count++] = executable;
        /* Otherwise the first replay would allocate. */
        gpu_check(gpu, cudaGraphUpload(executable, gpu->stream), "uploading a graph");
    }
    if (graph)
        cudaGraphDestroy(graph);
    return (int)gpu->graph_count - 1;
}

void gpu_replay(Device *device, int graph) {
    Gpu *gpu = gpu_of(device);
    if (!device->failed)
        gpu_check(gpu, cudaGraphLaunch(gpu->graphs[graph], gpu_stream(gpu)), "running a step");
}

void gpu_destroy_graphs(Device *device) {
    Gpu *gpu = gpu_of(device);
    if (gpu->link.give_up)
        *gpu->link.give_up = 1;
    while (gpu->graph_count > 0)
        cudaGraphExecDestroy(gpu->graphs[--gpu->graph_count]);
}
