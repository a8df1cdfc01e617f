/* A GPU's memory, and copies to and from it. Copies go through pinned memory, since any other kind makes the
 * calling thread wait inside CUDA, where it cannot watch the fault flag. */
#include <string.h>

#include "gpu.h"

bool gpu_staging_new(Gpu *gpu, Staging *staging, size_t bytes) {
    return gpu_check(gpu, cudaMallocHost(&staging->memory, bytes), "pinning host memory") &&
           gpu_check(gpu, cudaEventCreateWithFlags(&staging->done, cudaEventDisableTiming),
                     "creating an event");
}

void gpu_staging_free(Staging *staging) {
    if (staging->done)
        cudaEventDestroy(staging->done);
    cudaFreeHost(staging->memory);
}

static bool await(Gpu *gpu, cudaEvent_t event) {
    cudaError_t status;
    unsigned attempts = 0;
    while ((status = cudaEventQuery(event)) == cudaErrorNotReady && !fault_is_raised(gpu->options.fault))
        back_off(&attempts);
    if (fault_is_raised(gpu->options.fault))
        device_fail(&gpu->device, ERROR_FAULT, "a fault interrupted the wait for the GPU");
    return gpu_check(gpu, status, "running");
}

bool gpu_finish(Gpu *gpu) {
    cudaEvent_t event = gpu->transfers[0].done;
    return gpu_check(gpu, cudaEventRecord(event, gpu_stream(gpu)), "running") && await(gpu, event);
}

DeviceMemory gpu_memory(Device *device) {
    DeviceMemory memory = {0};
    gpu_check(gpu_of(device), cudaMemGetInfo(&memory.free, &memory.total), "measuring memory");
    return memory;
}

void *gpu_allocate(Device *device, size_t bytes) {
    Gpu *gpu = gpu_of(device);
    void *memory = NULL;
    if (device->failed || !gpu_check(gpu, cudaMalloc(&memory, bytes), "allocating memory"))
        return NULL;
    gpu->allocations =
        array_reserve(gpu->allocations, &gpu->allocation_capacity, gpu->allocation_count + 1, sizeof memory);
    gpu->allocations[gpu->allocation_count++] = memory;
    return gpu_check(gpu, cudaMemsetAsync(memory, 0, bytes, gpu_stream(gpu)), "clearing memory") ? memory
                                                                                                 : NULL;
}

static Staging *current_transfer(Gpu *gpu) {
    return &gpu->transfers[gpu->transfer_count % COUNT_OF(gpu->transfers)];
}

void *gpu_upload_begin(Device *device, void *destination, size_t bytes) {
    Gpu *gpu = gpu_of(device);
    gpu->upload_destination = destination;
    gpu->upload_bytes = bytes;
    await(gpu, current_transfer(gpu)->done);
    return current_transfer(gpu)->memory;
}

void gpu_upload_end(Device *device) {
    Gpu *gpu = gpu_of(device);
    Staging *staging = current_transfer(gpu);
    if (device->failed)
        return;
    gpu->transfer_count++;
    cudaError_t status = cudaMemcpyAsync(gpu->upload_destination, staging->memory, gpu->upload_bytes,
                                         cudaMemcpyHostToDevice, gpu_stream(gpu));
    gpu_check(gpu, status ?: cudaEventRecord(staging->done, gpu->stream), "uploading");
}

bool gpu_download(Device *device, void *host, const void *source, size_t bytes) {
    Gpu *gpu = gpu_of(device);
    void *staging = gpu->transfers[0].memory;
    for (size_t done = 0; done < bytes && !device->failed; done += UPLOAD_MAX_BYTES) {
        size_t piece = MIN(bytes - done, (size_t)UPLOAD_MAX_BYTES);
        cudaError_t status = cudaMemcpyAsync(staging, (const char *)source + done, piece,
                                             cudaMemcpyDeviceToHost, gpu_stream(gpu));
        if (gpu_check(gpu, status, "downloading") && gpu_finish(gpu))
            memcpy((char *)host + done, staging, piece);
    }
    return !device->failed;
}
