/* Matrix products, cut into blocks of the output. A block's weights are read from memory once, and then from
 * the cache for its other rows. */
#include "device/cpu/internal.h"

enum {
    BLOCK_ROWS = 48,
    BLOCK_OUTPUTS = 32,
    PATCH_OUTPUTS = 8,
    PATCH_DEPTH = 16 * GROUP_MULTIPLE,
    CACHE_LINE_BYTES = 64,
};

typedef struct MatmulWork {
    const Kernels *kernels;
    MatmulKind kind;
    const Matmul *products;
    int count;
} MatmulWork;

typedef struct Block {
    int first_row;
    int rows;
    int first_output;
    int outputs;
} Block;

static int count_blocks(Tensor out) {
    return (int)(divide_up(out.rows, BLOCK_ROWS) * divide_up(out.columns, BLOCK_OUTPUTS));
}

/* Consecutive blocks share their weights. */
static Block block_at(Tensor out, int index) {
    int row_blocks = (int)divide_up(out.rows, BLOCK_ROWS);
    Block block = {.first_row = index % row_blocks * BLOCK_ROWS,
                   .first_output = index / row_blocks * BLOCK_OUTPUTS};
    block.rows = MIN(BLOCK_ROWS, out.rows - block.first_row);
    block.outputs = MIN(BLOCK_OUTPUTS, out.columns - block.first_output);
    return block;
}

/* `count` weights of one row of a quantised matrix, from column `first`. */
static void expand(const Kernels *kernels, float *out, Tensor row, int first, int count) {
    /* The processor's own prefetcher loses track of a patch's short runs. */
    const char *below =
        (const char *)row.data + elements_size(row.type, (size_t)PATCH_OUTPUTS * row.columns + first);
    for (size_t at = 0; at < elements_size(row.type, count); at += CACHE_LINE_BYTES)
        __builtin_prefetch(below + at);

    GroupScale scale = {.row = row.type == TYPE_NVFP4 ? row.row_scales[0] : 1};
    int group = first / row.group;
    for (int at = first, end; at < first + count; at = end, group++) {
        end = MIN((group + 1) * row.group, first + count);
        const uint8_t *elements = (const uint8_t *)row.data + elements_size(row.type, at);
        memcpy(&scale.word, &row.scales[group], sizeof scale.word);
        kernels->expand(out + (at - first), elements, row.type, scale, end - at);
    }
}

/* The weights become f32 a patch at a time, which stays in the nearest cache for all the block's rows. */
static void multiply_quantised(const Kernels *kernels, const Product *whole, Tensor weight) {
    float weights[PATCH_OUTPUTS * PATCH_DEPTH], sums[BLOCK_ROWS][PATCH_OUTPUTS];
    Product patch = {
        .out = (float *)sums,
        .out_stride = PATCH_OUTPUTS,
        .in_stride = whole->in_stride,
        .weight = weights,
        .weight_type = TYPE_F32,
        .rows = whole->rows,
    };
    for (int output = 0; output < whole->outputs; output += PATCH_OUTPUTS) {
        float totals[BLOCK_ROWS][PATCH_OUTPUTS] = {0};
        patch.outputs = MIN(PATCH_OUTPUTS, whole->outputs - output);
        for (int at = 0; at < whole->depth; at += PATCH_DEPTH) {
            patch.in = whole->in + at;
            patch.depth = MIN(PATCH_DEPTH, whole->depth - at);
            for (int i = 0; i < patch.outputs; i++)
                expand(kernels, weights + (size_t)i * patch.depth, rows_of(weight, output + i, 1), at,
                       patch.depth);
            kernels->multiply(&patch);
            for (int row = 0; row < whole->rows; row++)
                for (int i = 0; i < patch.outputs; i++)
                    totals[row][i] += sums[row][i];
        }
        for (int row = 0; row < whole->rows; row++)
            memcpy(whole->out + row * whole->out_stride + output, totals[row], patch.outputs * sizeof(float));
    }
}

static void multiply(const Kernels *kernels, const Matmul *matmul, Block block, int weight_row, float *out,
                     size_t out_stride) {
    Tensor weight = rows_of(matmul->weight, weight_row, block.outputs);
    Product product = {
        .out = out,
        .out_stride = out_stride,
        .in = row_of(matmul->in, block.first_row),
        .in_stride = matmul->in.columns,
        .weight = weight.data,
        .weight_type = weight.type,
        .rows = block.rows,
        .outputs = block.outputs,
        .depth = matmul->in.columns,
    };
    if (type_is_quantised(weight.type))
        multiply_quantised(kernels, &product, weight);
    else
        kernels->multiply(&product);
    for (int row = 0; matmul->bias && row < block.rows; row++)
        for (int i = 0; i < block.outputs; i++)
            out[row * out_stride + i] += matmul->bias[weight_row + i];
}

static void run_plain_block(const Kernels *kernels, const Matmul *matmul, Block block) {
    multiply(kernels, matmul, block, block.first_output,
             row_of(matmul->out, block.first_row) + block.first_output, matmul->out.columns);
}

static void apply_glu(const Kernels *kernels, Glu glu, float *out, const float *gates, const float *ups,
                      int count) {
    switch (glu.kind) {
    case GLU_SILU:
        kernels->gate(out, gates, ups, count);
        break;
    case GLU_GELU:
        for (int i = 0; i < count; i++)
            out[i] = gates[i] * sigmoid(gates[i] * (GELU_LINEAR + GELU_CUBIC * gates[i] * gates[i])) * ups[i];
        break;
    case GLU_CLAMPED:
        for (int i = 0; i < count; i++) { /* unlike fminf(), these keep a NaN */
            float gate = gates[i] > glu.limit ? glu.limit : gates[i];
            float up = fabsf(ups[i]) > glu.limit ? copysignf(glu.limit, ups[i]) : ups[i];
            out[i] = gate * sigmoid(glu.slope * gate) * (up + 1);
        }
        break;
    }
}

static void run_gated_block(const Kernels *kernels, const Matmul *matmul, Block block) {
    float gates[BLOCK_ROWS][BLOCK_OUTPUTS], ups[BLOCK_ROWS][BLOCK_OUTPUTS];
    multiply(kernels, matmul, block, block.first_output, (float *)gates, BLOCK_OUTPUTS);
    multiply(kernels, matmul, block, matmul->out.columns + block.first_output, (float *)ups, BLOCK_OUTPUTS);
    for (int row = 0; row < block.rows; row++)
        apply_glu(kernels, matmul->glu, row_of(matmul->out, block.first_row + row) + block.first_output,
                  gates[row], ups[row], block.outputs);
}

static const Matmul *owner_of_block(const MatmulWork *work, int index) {
    int low = 0, high = work->count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (work->products[middle].first_block <= index)
            low = middle;
        else
            high = middle;
    }
    return &work->products[low];
}

static void run_block(void *context, int index, int thread) {
    (void)thread;
    const MatmulWork *work = context;
    const Matmul *matmul = owner_of_block(work, index);
    Block block = block_at(matmul->out, index - matmul->first_block);
    if (work->kind == MATMUL_GATED)
        run_gated_block(work->kernels, matmul, block);
    else
        run_plain_block(work->kernels, matmul, block);
}

void cpu_multiply_all(Cpu *cpu, MatmulKind kind, Matmul *products, int count) {
    int blocks = 0;
    for (int i = 0; i < count; i++) {
        products[i].first_block = blocks;
        blocks += count_blocks(products[i].out);
    }
    cpu_run(cpu, run_block, &(MatmulWork){cpu->kernels, kind, products, count}, blocks);
}

typedef struct Rounding {
    Tensor out, in;
} Rounding;

static void round_row(void *context, int row, int thread) {
    (void)thread;
    const Rounding *rounding = context;
    const float *in = row_of(rounding->in, row);
    float *out = row_of(rounding->out, row);
    uint32_t largest = 0, bits;
    for (int i = 0; i < rounding->in.columns; i++) {
        memcpy(&bits, &in[i], sizeof bits);
        largest = MAX(largest, bits & INT32_MAX);
    }
    float scale = fp8_row_scale(largest);
    for (int first = 0; first < rounding->in.columns; first += GROUP_MULTIPLE) {
        float values[GROUP_MULTIPLE];
        uint8_t bytes[GROUP_MULTIPLE];
        for (int i = 0; i < GROUP_MULTIPLE; i++)
            values[i] = in[first + i] / scale;
        convert_elements(bytes, TYPE_FP8, values, TYPE_F32, GROUP_MULTIPLE);
        convert_elements(values, TYPE_F32, bytes, TYPE_FP8, GROUP_MULTIPLE);
        for (int i = 0; i < GROUP_MULTIPLE; i++)
            out[first + i] = values[i] * scale;
    }
}

/* For weights that take FP8, it is what FP8 would hold, still in f32. */
static Tensor input_for(Cpu *cpu, Tensor in, Tensor weight) {
    if (!weight.takes_fp8)
        return in;
    Rounding rounding = {tensor_of(cpu->rounded, TYPE_F32, in.rows, in.columns), in};
    cpu_run(cpu, round_row, &rounding, in.rows);
    return rounding.out;
}

void cpu_matmul(Device *device, Tensor out, Tensor in, Tensor weight, const float *bias) {
    Matmul product = {
        .out = out, .in = input_for(cpu_of(device), in, weight), .weight = weight, .bias = bias};
    cpu_multiply_all(cpu_of(device), MATMUL_PLAIN, &product, 1);
}

void cpu_matmul_glu(Device *device, Tensor out, Tensor in, Tensor weight, Glu glu) {
    Matmul product = {.out = out, .in = input_for(cpu_of(device), in, weight), .weight = weight, .glu = glu};
    cpu_multiply_all(cpu_of(device), MATMUL_GATED, &product, 1);
}
