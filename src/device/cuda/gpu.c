/* Opens and closes a GPU on its rank's thread, and keeps its first error. */
#include "gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool gpu_check(Gpu *gpu, cudaError_t status, const char *doing) {
    if (status != cudaSuccess) {
        bool shortage = status == cudaErrorMemoryAllocation || status == cudaErrorDevicesUnavailable;
        device_fail(&gpu->device, shortage ? ERROR_UNAVAILABLE : ERROR_FAULT, "CUDA failed while %s: %s (%s)",
                    doing, cudaGetErrorString(status), cudaGetErrorName(status));
    }
    return !gpu->device.failed;
}

Launch gpu_launch(Gpu *gpu) {
    Launch launch = {.hardware = gpu->hardware,
                     .stream = gpu->stream,
                     .step = gpu->step,
                     .scratch = gpu->scratch,
                     .pdl = gpu->has_pdl && gpu->follows_kernel};
    gpu->follows_kernel = true;
    gpu->has_gap = gpu->follows_gemm = false;
    return launch;
}

cudaStream_t gpu_stream(Gpu *gpu) {
    gpu->follows_kernel = gpu->follows_gemm = gpu->has_gap = false;
    return gpu->stream;
}

bool gpu_describe(int ordinal, Card *card, Error *error) {
    struct cudaDeviceProp properties;
    cudaError_t status = cudaGetDeviceProperties(&properties, ordinal);
    if (status != cudaSuccess)
        return fail(error, ERROR_UNAVAILABLE, "CUDA cannot describe GPU %d: %s", ordinal,
                    cudaGetErrorString(status));
    *card = (Card){.capability = properties.major * 10 + properties.minor,
                   .bytes = properties.totalGlobalMem,
                   .is_unified = properties.integrated};
    snprintf(card->name, sizeof card->name, "%.79s", properties.name);
    snprintf(card->pci_address, sizeof card->pci_address, "%04x:%02x:%02x.0",
             (unsigned)properties.pciDomainID, (uint8_t)properties.pciBusID, (uint8_t)properties.pciDeviceID);
    char *end = stpcpy(card->uuid, "GPU");
    for (int i = 0; i < 16; i++)
        end += snprintf(end, 4, "%s%02x", i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "",
                        (uint8_t)properties.uuid.bytes[i]);
    return properties.major >= 8 ||
           fail(error, ERROR_INVALID, "GPU %d has compute capability %d.x, and tpd needs 8.0 or later",
                ordinal, properties.major);
}

static void make_current(int ordinal) {
    (void)cudaSetDevice(ordinal);
}

/* TPD_GPU_KERNELS=portable leaves any GPU no more than the least one has: an RTX card's shared memory. */
static bool choose_kernels(Gpu *gpu, const struct cudaDeviceProp *properties) {
    enum {
        LEAST_SHARED_BYTES = 99 << 10,
        STATIC_SHARED_BYTES = 256
    };
    const char *wanted = getenv("TPD_GPU_KERNELS");
    bool is_portable = wanted && *wanted;
    if (is_portable && strcmp(wanted, "portable") != 0)
        device_fail(&gpu->device, ERROR_INVALID,
                    "TPD_GPU_KERNELS=%s names no kernels; unset it, or use portable", wanted);
    is_portable |= gpu->options.has_unlike_peers;
    cudaError_t status = prepare_upkeep();
    if (status == cudaErrorNoKernelImageForDevice)
        device_fail(&gpu->device, ERROR_INVALID,
                    "this build has no kernels for %s; build it with other CUDA_ARCHS",
                    gpu->device.description);
    gpu->has_pdl = !is_portable && kernels_have_sm90();
    gpu->hardware = (Hardware){
        .multiprocessors = properties->multiProcessorCount,
        .max_shared_bytes = (is_portable ? LEAST_SHARED_BYTES : (int)properties->sharedMemPerBlockOptin) -
                            STATIC_SHARED_BYTES,
        .is_hopper = gpu->has_pdl && properties->major == 9,
        .map_tensor = cuda_driver.map_tensor,
    };
    /* The driver's version counts too, since it compiles the kernels for a GPU that the build does not know.
     */
    int driver = 0;
    cudaDriverGetVersion(&driver);
    const int facts[] = {CUDART_VERSION, driver, properties->major, properties->minor, is_portable};
    for (size_t i = 0; i < COUNT_OF(facts); i++)
        gpu->device.arithmetic = sampling_mix(gpu->device.arithmetic + facts[i]);
    return gpu_check(gpu, status, "loading kernels");
}

static bool select_gpu(Gpu *gpu) {
    struct cudaDeviceProp properties;
    int ordinal = gpu->options.name.index;
    if (!gpu_check(gpu, cudaGetDeviceProperties(&properties, ordinal), "asking about the GPU"))
        return false;
    snprintf(gpu->device.description, sizeof gpu->device.description, "%.80s", properties.name);
    memcpy(&gpu->device.identity, &properties.uuid, sizeof gpu->device.identity);
    comm_set_device(gpu->options.comm, make_current, ordinal);
    return gpu_check(gpu, cudaSetDevice(ordinal), "creating the context") &&
           gpu_check(gpu, cudaStreamCreateWithFlags(&gpu->stream, cudaStreamNonBlocking),
                     "creating a stream") &&
           choose_kernels(gpu, &properties);
}

static bool check_shapes(Device *device, const DeviceLimits *limits) {
    const Recurrence *layer = &limits->recurrence;
    const struct {
        const char *name;
        int size, multiple, most;
    } shapes[] = {
        {"hidden size", limits->hidden, 8, GPU_MAX_HIDDEN},
        {"number of experts", limits->experts, 1, GPU_MAX_EXPERTS},
        {"number of experts for each token", limits->chosen_experts, 1, GPU_MAX_CHOSEN_EXPERTS},
        {"width of an expert on one rank", limits->expert_width, 8, GEMM_MAX_COLUMNS},
        {"key size in recurrent layers", layer->key_size, 8, GPU_MAX_RECURRENT_SIZE},
        {"value size in recurrent layers", layer->value_size, 8, GPU_MAX_RECURRENT_SIZE},
        {"convolution width in recurrent layers", layer->taps, 1, GPU_MAX_TAPS},
        {"quantised feed-forward width on one rank", limits->quantised_types ? limits->feed_forward : 0, 1,
         GEMM_MAX_COLUMNS},
        {"reordered width on one rank", limits->reordered, GROUP_MULTIPLE, GEMM_MAX_COLUMNS},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        bool too_large = shapes[i].size > shapes[i].most;
        if (too_large || shapes[i].size % shapes[i].multiple != 0)
            device_fail(device, ERROR_INVALID, "the model's %s is %d, and the GPU kernels take %s %d",
                        shapes[i].name, shapes[i].size, too_large ? "at most" : "multiples of",
                        too_large ? shapes[i].most : shapes[i].multiple);
    }
    return !device->failed;
}

/* Kernels write the rank's counters straight into the record that the watchdog reads. */
static bool map_progress(Gpu *gpu) {
    char *mapped = NULL;
    void *progress = gpu->options.progress;
    if (!gpu_check(gpu, cudaHostRegister(progress, PROGRESS_ALIGNMENT, cudaHostRegisterMapped),
                   "pinning counters") ||
        !gpu_check(gpu, cudaHostGetDevicePointer((void **)&mapped, progress, 0), "mapping counters"))
        return false;
    gpu->counters = (CollectiveCounters){
        .count = gpu_allocate(&gpu->device, sizeof *gpu->counters.count),
        .entered = (unsigned long long *)(mapped + offsetof(Progress, entered)),
        .left = (unsigned long long *)(mapped + offsetof(Progress, left)),
    };
    return !gpu->device.failed;
}

static bool allocate_scratch(Gpu *gpu) {
    Device *device = &gpu->device;
    const DeviceLimits *limits = &gpu->options.limits;
    gpu->scratch = (SplitScratch){gpu_allocate(device, gpu->scratch_bytes),
                                  gpu_allocate(device, SPLIT_COUNTERS * sizeof(unsigned))};
    gpu->checksum = gpu_allocate(device, sizeof *gpu->checksum);
    if (limits->recurrence.value_heads > 0) {
        size_t rows = limits->tokens, heads = limits->recurrence.value_heads;
        gpu->delta_mixed = gpu_allocate(device, rows * recurrence_channels(&limits->recurrence) *
                                                    type_size(device->activation_type));
        gpu->delta_rates = gpu_allocate(device, rows * heads * sizeof(DeltaRates));
        gpu_check(gpu, prepare_delta_rule(device->activation_type), "loading kernels");
    }
    return !device->failed;
}

Device *gpu_open(const DeviceOptions *options, Error *error) {
    Gpu *gpu = allocate(1, sizeof *gpu);
    DataType type = gpu_type_for(options->stored_type);
    gpu->options = *options;
    gpu->device = (Device){
        .ops = &gpu_operations,
        .weight_type = type,
        .activation_type = type,
        .packing = PACKING_VERSION,
        .has_graphs = true,
        .can_keep = true,
    };
    if (check_shapes(&gpu->device, &options->limits) && select_gpu(gpu) && gpu_attention_open(gpu) &&
        gpu_staging_new(gpu, &gpu->transfers[0], UPLOAD_MAX_BYTES) &&
        gpu_staging_new(gpu, &gpu->transfers[1], UPLOAD_MAX_BYTES) && map_progress(gpu) &&
        allocate_scratch(gpu) && gpu_gemm_open(gpu) && gpu_steps_open(gpu) && gpu_peers_open(gpu) &&
        gpu_collectives_open(gpu))
        return &gpu->device;

    *error = gpu->device.error;
    if (error->kind == ERROR_FAULT)
        error->kind = ERROR_UNAVAILABLE; /* nothing has run yet */
    error_prefix(error, "%s", device_label(options->name).text);
    gpu_close(&gpu->device);
    return NULL;
}

void gpu_close(Device *device) {
    Gpu *gpu = gpu_of(device);
    if (gpu->stream) {
        gpu_destroy_graphs(device);
        for (Kept which = 0; which < KEPT_COUNT; which++)
            gpu_keep_release(device, which);
        for (size_t i = 0; i < gpu->allocation_count; i++)
            cudaFree(gpu->allocations[i]);
        for (size_t i = 0; i < COUNT_OF(gpu->transfers); i++)
            gpu_staging_free(&gpu->transfers[i]);
        for (size_t i = 0; i < COUNT_OF(gpu->steps); i++) {
            gpu_staging_free(&gpu->steps[i]);
            cudaFreeHost(gpu->edits[i]);
            cudaFreeHost(gpu->passes[i]);
        }
        gpu_peers_close(gpu);
        cudaFreeHost(gpu->rows_hashes);
        if (gpu->counters.entered)
            cudaHostUnregister(gpu->options.progress);
        cudaStreamDestroy(gpu->stream);
    }
    free(gpu->allocations);
    free(gpu->sent);
    free(gpu->graphs);
    free(gpu);
}
