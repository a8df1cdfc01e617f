/* Chooses the kernel for a GEMM, packs weights for those kernels, and runs a layer's experts on them. */
#include <limits.h>
#include <math.h>

#include "gpu.h"

/* The first that fits is taken. All give the same bits, so the choice is only one of speed. */
static const struct GemmKernel {
    const char *doing;
    bool needs_hopper;
    bool takes_fp8, takes_others; /* as activations */
    int max_rows;                 /* of a dense GEMM, or of a group of an expert's rows */
    bool reads_sources;           /* it can find an expert's rows wherever they lie */
    cudaError_t (*prepare)(DataType type, DataType weight_type, Hardware hardware);
    cudaError_t (*launch)(Launch launch, Gemm gemm);
} kernels[] = {
    {"launching gemv", false, false, true, GEMV_MAX_ROWS, true, prepare_gemv, launch_gemv},
    {"launching gemv_fp8", true, true, false, GEMV_MAX_ROWS, false, prepare_gemv_fp8, launch_gemv_fp8},
    {"launching gemm_wgmma", true, true, true, INT_MAX, false, prepare_gemm_wgmma, launch_gemm_wgmma},
    {"launching gemm_mma", false, false, true, INT_MAX, true, prepare_gemm_mma, launch_gemm_mma},
};

static const struct GemmKernel *kernel_for(const Gpu *gpu, int rows, bool is_fp8) {
    const struct GemmKernel *kernel = kernels;
    while (rows > kernel->max_rows || (kernel->needs_hopper && !gpu->hardware.is_hopper) ||
           !(is_fp8 ? kernel->takes_fp8 : kernel->takes_others))
        kernel++;
    return kernel;
}

bool gpu_gemm_reads_fp8(Gemm gemm) {
    return gemm.weight.takes_fp8 && !gemv_fp8_makes_rows(gemm.in);
}

void gpu_gemm(Gpu *gpu, Gemm gemm) {
    const struct GemmKernel *kernel =
        kernel_for(gpu, gemm.experts > 0 ? gemm.routes.group_rows : gemm.out.rows, gemm.weight.takes_fp8);
    if (gpu_gemm_reads_fp8(gemm) && !gemm.fp8.elements)
        LAUNCH(gpu, quantise, gemm.in, gpu->fp8_rows);
    gemm.fp8 = gpu->fp8_rows;
    /* A lone row of 4-bit weights is bound by arithmetic, so an early start gains more than a deep pipeline.
     */
    bool takes_turns =
        gpu->has_pdl && gemm.experts == 0 && gemm.out.rows == 1 && gemm.weight.type == TYPE_INT4;
    gemm.fills_gap = takes_turns && gpu->has_gap;
    gemm.follows_gemm = gpu->follows_gemm;
    if (!gpu->device.failed)
        gpu_check(gpu, kernel->launch(gpu_launch(gpu), gemm), kernel->doing);
    gpu->has_gap = takes_turns && !gemm.fills_gap;
    gpu->follows_gemm = true;
}

bool gpu_gemm_can_normalize(Tensor in) {
    return in.rows <= GEMV_NORM_MAX_ROWS && in.columns <= GEMV_NORM_MAX_COLUMNS;
}

void gpu_matmul(Device *device, Tensor out, Tensor in, Tensor weight, const float *bias) {
    gpu_gemm(gpu_of(device), (Gemm){.out = out, .in = in, .weight = weight, .bias = bias});
}

Gemm gemm_with_glu(Gemm gemm, Glu glu) {
    gemm.epilogue = glu.kind == GLU_SILU && !gemm.bias ? EPILOGUE_GLU : EPILOGUE_ANY_GLU;
    switch (glu.kind) {
    case GLU_SILU:
        gemm.glu = (GluTerms){.linear = 1, .limit = INFINITY};
        break;
    case GLU_GELU:
        gemm.glu = (GluTerms){.linear = GELU_LINEAR, .cubic = GELU_CUBIC, .limit = INFINITY};
        break;
    case GLU_CLAMPED:
        gemm.glu = (GluTerms){.linear = glu.slope, .limit = glu.limit, .shift = 1};
        break;
    }
    return gemm;
}

void gpu_matmul_glu(Device *device, Tensor out, Tensor in, Tensor weight, Glu glu) {
    gpu_gemm(gpu_of(device), gemm_with_glu((Gemm){.out = out, .in = in, .weight = weight}, glu));
}

/* ---- Packing */

static const void *copy_to_scratch(Gpu *gpu, const void *loaded, size_t bytes) {
    if (!gpu->device.failed)
        gpu_check(
            gpu,
            cudaMemcpyAsync(gpu->scratch.partials, loaded, bytes, cudaMemcpyDeviceToDevice, gpu_stream(gpu)),
            "packing weights");
    return gpu->scratch.partials;
}

void gpu_pack(Device *device, Tensor weight) {
    Gpu *gpu = gpu_of(device);
    size_t row_bytes = elements_size(weight.type, weight.columns);
    size_t groups = type_is_quantised(weight.type) ? tensor_groups(weight) : 0;
    int most_rows = (int)(SPLIT_SCRATCH_BYTES / row_bytes / BAND_ROWS * BAND_ROWS);
    for (int first = 0; first < weight.rows; first += most_rows) {
        Tensor part = rows_of(weight, first, MIN(weight.rows - first, most_rows));
        const void *loaded = copy_to_scratch(gpu, part.data, part.rows * row_bytes);
        LAUNCH(gpu, pack_elements, part, loaded, device->activation_type);
        if (groups == 0)
            continue;
        loaded = copy_to_scratch(gpu, part.scales, part.rows * groups * sizeof(float));
        LAUNCH(gpu, pack_scales, part, loaded, device->activation_type);
    }
}

/* ---- Experts */

/* So that most experts' rows make one group. */
static int group_rows_for(int rows, const Experts *experts) {
    int usual = rows * experts->chosen / experts->count;
    return rows <= GEMV_MAX_ROWS ? rows : usual <= GEMV_MAX_ROWS / 2 ? GEMV_MAX_ROWS : usual <= 48 ? 64 : 128;
}

void gpu_moe(Device *device, Tensor out, Tensor in, Tensor scores, const Experts *experts) {
    Gpu *gpu = gpu_of(device);
    int places = out.rows * experts->chosen, held = experts->count - experts->elsewhere;
    Tensor gated = tensor_of(gpu->moe.gated, out.type, places, experts->down.columns);
    Tensor results = tensor_of(gpu->moe.results, out.type, places, out.columns);
    Routes routes = gpu->moe.routes;
    routes.chosen = experts->chosen;
    routes.group_rows = group_rows_for(out.rows, experts);
    routes.group_count = route_group_count(places, held, routes.group_rows);
    routes.likely_groups =
        route_group_count((int)divide_up((int64_t)places * held, experts->count), held, routes.group_rows);
    Gemm gate_up = {gated,           in, experts->gate_up, .bias = experts->gate_up_bias, .experts = held,
                    .routes = routes};
    Gemm down = {results,         gated,           experts->down, .bias = experts->down_bias,
                 .experts = held, .routes = routes};
    gate_up = gemm_with_glu(gate_up, experts->glu);
    gate_up.weight.rows /= held;
    down.weight.rows /= held;

    LAUNCH(gpu, route, scores, *experts, routes);
    gate_up.reads_sources = kernel_for(gpu, routes.group_rows, false)->reads_sources;
    if (!gate_up.reads_sources) {
        gate_up.in = results; /* which is free until the second GEMM */
        LAUNCH(gpu, permute, gate_up.in, in, routes);
    }
    gpu_gemm(gpu, gate_up);
    gpu_gemm(gpu, down);
    LAUNCH(gpu, combine, out, results, scores, *experts, routes);
}

static void open_moe(Gpu *gpu) {
    Device *device = &gpu->device;
    const DeviceLimits *limits = &gpu->options.limits;
    size_t places = (size_t)limits->tokens * limits->chosen_experts;
    gpu->moe = (MoeScratch){
        .routes = {.choices = gpu_allocate(device, places * sizeof(Choice)),
                   .counts = gpu_allocate(device, limits->experts * sizeof(int32_t)),
                   .sources = gpu_allocate(device, places * sizeof(int32_t)),
                   .groups = gpu_allocate(device, places * sizeof(RowGroup))},
        .gated = gpu_allocate(device, elements_size(device->activation_type, places * limits->expert_width)),
        .results = gpu_allocate(device, elements_size(device->activation_type, places * limits->hidden)),
    };
}

static bool load_kernels(Gpu *gpu, DataType weight_type, bool is_fp8) {
    DataType type = gpu->device.activation_type;
    return gpu_check(gpu,
                     kernel_for(gpu, 1, is_fp8)->prepare(type, weight_type, gpu->hardware)
                         ?: kernel_for(gpu, INT_MAX, is_fp8)->prepare(type, weight_type, gpu->hardware),
                     "loading kernels");
}

static void open_fp8(Gpu *gpu) {
    Device *device = &gpu->device;
    const DeviceLimits *limits = &gpu->options.limits;
    if (!gpu->hardware.is_hopper) {
        if (limits->fp8_activations == SWITCH_ON)
            device_fail(device, ERROR_INVALID,
                        "quantised_activations is true, but FP8 activations need the kernels of an H100 or "
                        "H200; set it to \"auto\"");
        return;
    }
    device->has_fp8_activations = true;
    device->packing = ~device->packing;
    device->arithmetic = ~device->arithmetic;
    gpu->fp8_rows = (Fp8Rows){gpu_allocate(device, (size_t)limits->tokens * fp8_pitch(widest_input(limits))),
                              gpu_allocate(device, limits->tokens * sizeof(float))};
    load_kernels(gpu, TYPE_FP8, true);
}

bool gpu_gemm_open(Gpu *gpu) {
    static const DataType quantised[] = {TYPE_FP8, TYPE_INT4, TYPE_INT8, TYPE_NVFP4, TYPE_MXFP4};
    const DeviceLimits *limits = &gpu->options.limits;
    if (limits->experts > 0)
        open_moe(gpu);
    if (limits->fp8_activations != SWITCH_OFF)
        open_fp8(gpu);
    for (size_t i = 0; i < COUNT_OF(quantised); i++)
        if (limits->quantised_types || (quantised[i] == TYPE_INT8 && limits->has_drafter))
            load_kernels(gpu, quantised[i], false);
    return load_kernels(gpu, gpu->device.activation_type, false);
}
