/* Chooses the kernels for a product, by its rows and the type of its weights. */
#include "gpu.h"

static void open_experts(Gpu *gpu) {
    Device *device = &gpu->device;
    const DeviceLimits *limits = &gpu->options.limits;
    ProductScratch *scratch = &gpu->products;
    size_t choices = (size_t)limits->tokens * limits->chosen_experts,
           element = type_size(device->activation_type);
    scratch->routes = (Routes){
        .choices = gpu_allocate(device, choices * sizeof(Choice)),
        .counts = gpu_allocate(device, limits->experts * sizeof(int32_t)),
        .lists = gpu_allocate(device, (size_t)limits->experts * limits->tokens * sizeof(int32_t)),
        .list_capacity = limits->tokens,
    };
    scratch->expert_gated = gpu_allocate(device, choices * limits->expert_width * element);
    scratch->expert_results = gpu_allocate(device, choices * limits->hidden * element);
}

static void open_quantised(Gpu *gpu) {
    Device *device = &gpu->device;
    const DeviceLimits *limits = &gpu->options.limits;
    size_t multiprocessors = gpu->hardware.multiprocessors;
    size_t rows = gpu->hardware.is_hopper ? WIDE_TILE_ROWS : TILED_BLOCKS_EACH * TILE_ROWS;
    gpu->products.splits = (SplitScratch){
        .partials = gpu_allocate(device, multiprocessors * rows * TILE_WEIGHT_ROWS * sizeof(float)),
        .arrivals = gpu_allocate(device, multiprocessors * TILED_BLOCKS_EACH * sizeof(unsigned)),
    };
    if (gpu->hardware.is_hopper)
        gpu_check(gpu, prepare_wide(device->activation_type), "loading kernels");
    else if (MAX(limits->tokens, limits->samples) > TILED_MAX_ROWS)
        gpu->products.expanded =
            gpu_allocate(device, limits->quantised_matrix * type_size(device->activation_type));
}

bool gpu_products_open(Gpu *gpu) {
    Device *device = &gpu->device;
    const DeviceLimits *limits = &gpu->options.limits;
    if (limits->feed_forward > 0)
        gpu->products.gate_and_up = gpu_allocate(device, (size_t)limits->tokens * 2 * limits->feed_forward *
                                                             type_size(device->activation_type));
    if (limits->experts > 0)
        open_experts(gpu);
    if (limits->quantised_matrix > 0)
        open_quantised(gpu);
    if (limits->experts > 0 || limits->quantised_matrix > 0)
        gpu_check(gpu, prepare_tiled(device->activation_type), "loading kernels");
    return !device->failed;
}

bool gpu_uses_ring(const Gpu *gpu, Tensor in) {
    return gpu->hardware.is_hopper && in.rows == 1 && ring_takes(in);
}

/* For a few rows of 4-bit weights, the narrow kernel was measured to be quicker. Results in f32 are left to
 * it and to the tiled one, at any number of rows, so Hopper never expands a matrix. */
bool gpu_uses_wide(const Gpu *gpu, Tensor out, Tensor weight) {
    return gpu->hardware.is_hopper && type_is_quantised(weight.type) && out.type != TYPE_F32 &&
           out.rows > (weight.type == TYPE_INT4 ? NARROW_MAX_ROWS : 1);
}

void gpu_multiply_thin(Gpu *gpu, Thin thin) {
    if (gpu_uses_ring(gpu, thin.in))
        LAUNCH(gpu, ring, thin, (Grouping){0});
    else if (gpu_uses_wide(gpu, thin.out, thin.weight))
        LAUNCH(gpu, wide, thin, gpu->products.splits);
    else if (!type_is_quantised(thin.weight.type))
        LAUNCH(gpu, thin, thin);
    else if (thin.out.rows <= NARROW_MAX_ROWS)
        LAUNCH(gpu, narrow, thin, (Grouping){0});
    else
        LAUNCH(gpu, tiled, thin, (Grouping){0}, gpu->products.splits);
}

static bool is_ours(const Gpu *gpu, Tensor out, Tensor weight) {
    if (type_is_quantised(weight.type))
        return gpu->hardware.is_hopper || out.rows <= TILED_MAX_ROWS;
    return out.rows <= THIN_MAX_ROWS;
}

static void multiply_by_blas(Gpu *gpu, Tensor out, Tensor in, Tensor weight) {
    if (type_is_quantised(weight.type)) {
        Tensor expanded = tensor_of(gpu->products.expanded, in.type, weight.rows, weight.columns);
        LAUNCH(gpu, expand, expanded, weight);
        weight = expanded;
    }
    blas_matmul(gpu, out, in, weight);
}

void gpu_matmul(Device *device, Tensor out, Tensor in, Tensor weight, const float *bias) {
    Gpu *gpu = gpu_of(device);
    if (is_ours(gpu, out, weight)) {
        gpu_multiply_thin(gpu, (Thin){.out = out, .in = in, .weight = weight, .bias = bias});
        return;
    }
    multiply_by_blas(gpu, out, in, weight);
    if (bias)
        LAUNCH(gpu, add_bias, out, bias);
}

void gpu_matmul_glu(Device *device, Tensor out, Tensor in, Tensor weight) {
    Gpu *gpu = gpu_of(device);
    if (is_ours(gpu, out, weight)) {
        gpu_multiply_thin(gpu, (Thin){.out = out, .in = in, .weight = weight, .ending = ENDING_WITH_GATE});
        return;
    }
    Tensor both = tensor_of(gpu->products.gate_and_up, out.type, out.rows, 2 * out.columns);
    multiply_by_blas(gpu, both, in, weight);
    LAUNCH(gpu, gate, out, both);
}

/* A few rows seldom choose the same expert, so little is lost when each reads its own. */
static void multiply_by_experts(Gpu *gpu, Thin thin, const Experts *experts) {
    Grouping grouping = {experts->count, experts->chosen, thin.out.rows / thin.in.rows, gpu->products.routes};
    thin.weight.rows /= experts->count;
    if (gpu->hardware.is_hopper && thin.out.rows == experts->chosen && ring_takes(thin.in))
        LAUNCH(gpu, ring, thin, grouping);
    else if (thin.out.rows <= NARROW_MAX_ROWS * experts->chosen)
        LAUNCH(gpu, narrow, thin, grouping);
    else
        LAUNCH(gpu, tiled, thin, grouping, (SplitScratch){0});
}

void gpu_moe(Device *device, Tensor out, Tensor in, Tensor scores, const Experts *experts) {
    Gpu *gpu = gpu_of(device);
    const ProductScratch *scratch = &gpu->products;
    int choices = out.rows * experts->chosen;
    Tensor gated = tensor_of(scratch->expert_gated, out.type, choices, experts->down.columns);
    Tensor results = tensor_of(scratch->expert_results, out.type, choices, out.columns);
    LAUNCH(gpu, route, scores, *experts, scratch->routes);
    multiply_by_experts(
        gpu, (Thin){.out = gated, .in = in, .weight = experts->gate_up, .ending = ENDING_WITH_GATE}, experts);
    multiply_by_experts(gpu, (Thin){.out = results, .in = gated, .weight = experts->down}, experts);
    LAUNCH(gpu, combine, out, results, scores, *experts, scratch->routes);
}
