/* A CPU device's life: its memory, its steps, its collectives and its errors. */
#include <gnu/libc-version.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <xxhash.h>

#include "device/cpu/cpu.h"
#include "device/cpu/internal.h"
#include "device/cpu/tower.h"

/* The fastest first. */
static const Kernels *const kernel_sets[] = {
#if defined(__x86_64__)
    &kernels_avx2,
#endif
    &kernels_portable,
};

/* ---- Running and failing */

bool cpu_is_working(Cpu *cpu) {
    if (fault_is_raised(cpu->options.fault))
        device_fail(&cpu->device, ERROR_FAULT, "work was abandoned after a fault");
    return !cpu->device.failed;
}

void cpu_run(Cpu *cpu, ParallelBody *task, void *context, int count) {
    if (cpu_is_working(cpu))
        thread_pool_run(cpu->pool, task, context, count);
}

static void sabotage(Device *device) {
    device_fail(device, ERROR_FAULT, "a sticky error was injected by the device-fault drill");
}

/* ---- Collectives */

bool cpu_enter_collective(Cpu *cpu) {
    if (!cpu_is_working(cpu))
        return false;
    atomic_fetch_add(&cpu->options.progress->entered, 1);
    return true;
}

bool cpu_leave_collective(Cpu *cpu, bool succeeded, const Error *error) {
    if (succeeded)
        atomic_fetch_add(&cpu->options.progress->left, 1);
    else
        device_fail_in_comm(&cpu->device, error);
    return succeeded;
}

bool cpu_sum_over_ranks(Cpu *cpu, Tensor values) {
    if (!cpu_enter_collective(cpu))
        return false;
    Error error;
    size_t count = (size_t)values.rows * values.columns;
    bool summed = comm_all_reduce(cpu->options.comm, values.data, count, TYPE_F32, NULL, &error);
    return cpu_leave_collective(cpu, summed, &error);
}

static void hash_rows(Device *device, Tensor rows) {
    Cpu *cpu = cpu_of(device);
    size_t bytes = elements_size(rows.type, (size_t)cpu->step->token_count * rows.columns);
    cpu->rows_hash = XXH3_64bits_withSeed(rows.data, bytes, cpu->rows_hash);
}

/* ---- Memory */

static DeviceMemory report_memory(Device *device) {
    (void)device;
    return cpu_host_memory("");
}

/* Pages cost nothing until they are written, so a large KV cache is only as large as its use. */
static void *map_memory(Device *device, size_t bytes) {
    Cpu *cpu = cpu_of(device);
    bytes = MAX(bytes, 1);
    void *address =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (address == MAP_FAILED) {
        device_fail(device, ERROR_UNAVAILABLE, "cannot map %zu MiB of host memory: %m", bytes >> 20);
        return NULL;
    }
    cpu->mappings =
        array_reserve(cpu->mappings, &cpu->mapping_capacity, cpu->mapping_count + 1, sizeof(Mapping));
    cpu->mappings[cpu->mapping_count++] = (Mapping){address, bytes};
    return address;
}

/* What is uploaded is weights, which fill their mapping and are read by every step. Huge pages make that
 * faster, and unlike in the KV cache they waste nothing. */
static void *upload_begin(Device *device, void *destination, size_t bytes) {
    (void)bytes;
    const Cpu *cpu = cpu_of(device);
    for (size_t i = 0; i < cpu->mapping_count; i++) {
        Mapping mapping = cpu->mappings[i];
        if ((uintptr_t)destination - (uintptr_t)mapping.address < mapping.bytes)
            madvise(mapping.address, mapping.bytes, MADV_HUGEPAGE);
    }
    return destination;
}

static void do_nothing(Device *device) {
    (void)device;
}

static bool download(Device *device, void *host, const void *source, size_t bytes) {
    if (!cpu_is_working(cpu_of(device)))
        return false;
    memcpy(host, source, bytes);
    return true;
}

/* ---- Steps */

static void begin_step(Device *device, const Step *step) {
    Cpu *cpu = cpu_of(device);
    cpu_begin_pass(device, step);
    cpu->results[cpu->steps_ended % STEPS_IN_FLIGHT].count = 0;
}

static void edit_logits(Device *device, const LogitEdits *edits) {
    cpu_of(device)->edits = edits;
}

static void end_step(Device *device) {
    Cpu *cpu = cpu_of(device);
    cpu->results[cpu->steps_ended++ % STEPS_IN_FLIGHT].rows_hash = cpu->rows_hash;
}

static StepState poll_step(Device *device, Sampled *samples) {
    Cpu *cpu = cpu_of(device);
    if (!cpu_is_working(cpu))
        return STEP_FAILED;
    if (cpu->steps_polled == cpu->steps_ended)
        return STEP_RUNNING;
    const StepResults *results = &cpu->results[cpu->steps_polled++ % STEPS_IN_FLIGHT];
    for (int i = 0; i < results->count; i++)
        samples[i] = results->samples[i];
    device->rows_hash = results->rows_hash;
    return STEP_DONE;
}

/* ---- Opening and closing */

static void close_device(Device *device) {
    Cpu *cpu = cpu_of(device);
    thread_pool_free(cpu->pool);
    for (Kept which = 0; which < KEPT_COUNT; which++)
        cpu_keep_release(device, which);
    for (size_t i = 0; i < cpu->mapping_count; i++)
        munmap(cpu->mappings[i].address, cpu->mappings[i].bytes);
    free(cpu->mappings);
    free(cpu);
}

static const DeviceOps operations = {
    .memory = report_memory,
    .allocate = map_memory,
    .upload_begin = upload_begin,
    .upload_end = do_nothing,
    .download = download,
    .begin_step = begin_step,
    .edit_logits = edit_logits,
    .end_step = end_step,
    .poll_step = poll_step,
    .embed = cpu_embed,
    .reorder = cpu_reorder,
    .matmul = cpu_matmul,
    .matmul_glu = cpu_matmul_glu,
    .reduce_add_norm = cpu_reduce_add_norm,
    .norm_matmul = device_norm_matmul,
    .norm_glu = device_norm_glu,
    .normalize = cpu_normalize_rows,
    .attend = cpu_attend,
    .delta_net = cpu_delta_net,
    .moe = cpu_moe,
    .soft_cap = cpu_soft_cap,
    .hash_rows = hash_rows,
    .select = cpu_select,
    .sample = cpu_sample,
    .accept_drafts = cpu_accept_drafts,
    .delta_commit = cpu_delta_commit,
    .shift_tokens = cpu_shift_tokens,
    .begin_pass = cpu_begin_pass,
    .propose = cpu_propose,
    .join = cpu_join,
    .convolve_blocks = cpu_convolve_blocks,
    .tower = &cpu_tower_operations,
    .destroy_graphs = do_nothing,
    .keep_new = cpu_keep_new,
    .keep_adopt = cpu_keep_adopt,
    .keep_seal = cpu_keep_seal,
    .keep_release = cpu_keep_release,
    .stamp = cpu_stamp,
    .sabotage = sabotage,
    .close = close_device,
};

static const Kernels *choose_kernels(Error *error) {
    const char *wanted = getenv("TPD_CPU_KERNELS");
    for (size_t i = 0; i < COUNT_OF(kernel_sets); i++)
        if ((!wanted || !*wanted || strcmp(wanted, kernel_sets[i]->name) == 0) &&
            kernel_sets[i]->is_supported())
            return kernel_sets[i];
    error_set(error, ERROR_INVALID,
              "TPD_CPU_KERNELS=%s names no kernels that run here; unset it, or use portable", wanted);
    return NULL;
}

static MoeScratch map_moe_scratch(Device *device, const DeviceLimits *limits) {
    size_t places = (size_t)limits->tokens * limits->chosen_experts;
    return (MoeScratch){
        .choices = map_memory(device, places * sizeof(Choice)),
        .ends = map_memory(device, limits->experts * sizeof(int)),
        .products = map_memory(device, limits->experts * sizeof(Matmul)),
        .sorted = map_memory(device, places * limits->hidden * sizeof(float)),
        .gated = map_memory(device, places * limits->expert_width * sizeof(float)),
    };
}

static bool map_scratch(Cpu *cpu, Error *error) {
    Device *device = &cpu->device;
    const DeviceLimits *limits = &cpu->options.limits;
    /* A thread holds attention's scores, their totals and a widened page, or what a recurrent layer needs, or
     * one row or its logits. */
    size_t scores = (size_t)limits->heads * (limits->context + 1) + (size_t)PAGE_TOKENS * limits->head_size;
    size_t head = cpu_recurrence_scratch_floats(&limits->recurrence);
    cpu->scratch_floats = MAX(scores, head);
    cpu->scratch_floats = MAX(cpu->scratch_floats, (size_t)MAX(limits->vocabulary_rows, limits->hidden));
    cpu->scratch = map_memory(device, cpu->options.threads * cpu->scratch_floats * sizeof(float));
    cpu->sampler = cpu_sampler_new(cpu);
    if (device->has_fp8_activations)
        cpu->rounded = map_memory(device, (size_t)limits->tokens * widest_input(limits) * sizeof(float));
    if (limits->experts > 0)
        cpu->moe = map_moe_scratch(device, limits);
    cpu->last_tokens = map_memory(device, (limits->sequences + 1) * sizeof(int32_t));
    cpu->rounds = (RoundScratch){
        .step = map_memory(device, step_size(max_step_pages(limits))),
        .cursors = map_memory(device, limits->sequences * sizeof(DraftCursor)),
        .drawn = map_memory(device, limits->samples * sizeof(Sampled)),
    };
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        cpu->results[i].samples = map_memory(device, max_step_results(limits) * sizeof(Sampled));
    if (device->failed)
        *error = device->error;
    return !device->failed;
}

/* The C library computes exponentials and sines, and another version may round them differently. */
static uint64_t arithmetic_of(const Kernels *kernels) {
    AUTO_FREE char *text = string_format("%s, glibc %s", kernels->name, gnu_get_libc_version());
    return XXH3_64bits(text, strlen(text));
}

static Device *open_device(const DeviceOptions *options, Error *error) {
    const Kernels *kernels = choose_kernels(error);
    if (!kernels)
        return NULL;
    int threads = MAX(options->threads, 1);
    bool has_fp8_activations = options->limits.fp8_activations == SWITCH_ON; /* they gain no speed here */
    Cpu *cpu = allocate(1, sizeof *cpu);
    *cpu = (Cpu){
        .device = {.ops = &operations,
                   .weight_type = options->stored_type,
                   .activation_type = TYPE_F32,
                   .arithmetic = arithmetic_of(kernels) + has_fp8_activations,
                   .has_fp8_activations = has_fp8_activations,
                   .can_keep = true},
        .options = *options,
        .kernels = kernels,
        .pool = thread_pool_new(threads, options->progress, options->fault, error),
    };
    cpu->options.threads = threads;
    snprintf(cpu->device.description, sizeof cpu->device.description, "CPU, %d thread%s, %s kernels", threads,
             threads == 1 ? "" : "s", kernels->name);
    if (cpu->pool && map_scratch(cpu, error))
        return &cpu->device;
    close_device(&cpu->device);
    return NULL;
}

static int count_devices(Error *error) {
    (void)error;
    return MAX_RANKS;
}

static CommGroup *new_group(const Config *config, int rank_count, const DeviceLimits *limits, Error *error) {
    (void)config;
    size_t summed = (size_t)limits->tokens * limits->hidden * sizeof(float);
    return comm_group_shared_memory(rank_count, MAX(summed, cpu_sampler_message_bytes(limits)), error);
}

const Backend cpu_backend = {
    .default_step_tokens = 256,
    .row_cost = 0.15f,
    .idle_cache_bytes = 768 << 20,
    .count = count_devices,
    .new_group = new_group,
    .open = open_device,
};
