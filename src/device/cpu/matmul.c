/* Matrix products, cut into blocks of the output. A block's weights are read from memory once, and then from
 * the cache for its other rows. */
#include "device/cpu/internal.h"

enum {
    BLOCK_ROWS = 48,
    BLOCK_OUTPUTS = 32,
};

typedef struct MatmulJob {
    const Kernels *kernels;
    Tensor out;
    Tensor in;
    Tensor weight;
    const float *bias;
} MatmulJob;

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

static void multiply(const MatmulJob *job, Block block, int weight_row, float *out, size_t out_stride) {
    size_t row_bytes = job->weight.columns * type_size(job->weight.type);
    job->kernels->multiply(&(Product){
        .out = out,
        .out_stride = out_stride,
        .in = row_of(job->in, block.first_row),
        .weight = (const char *)job->weight.data + weight_row * row_bytes,
        .weight_type = job->weight.type,
        .rows = block.rows,
        .outputs = block.outputs,
        .depth = job->in.columns,
    });
}

static void run_plain_block(void *context, int index, int thread) {
    (void)thread;
    const MatmulJob *job = context;
    Block block = block_at(job->out, index);
    multiply(job, block, block.first_output, row_of(job->out, block.first_row) + block.first_output,
             job->out.columns);
    for (int row = block.first_row; job->bias && row < block.first_row + block.rows; row++)
        for (int i = block.first_output; i < block.first_output + block.outputs; i++)
            row_of(job->out, row)[i] += job->bias[i];
}

static void run_gated_block(void *context, int index, int thread) {
    (void)thread;
    const MatmulJob *job = context;
    Block block = block_at(job->out, index);
    float gates[BLOCK_ROWS][BLOCK_OUTPUTS], ups[BLOCK_ROWS][BLOCK_OUTPUTS];
    multiply(job, block, block.first_output, (float *)gates, BLOCK_OUTPUTS);
    multiply(job, block, job->out.columns + block.first_output, (float *)ups, BLOCK_OUTPUTS);
    for (int row = 0; row < block.rows; row++)
        job->kernels->gate(row_of(job->out, block.first_row + row) + block.first_output, gates[row], ups[row],
                           block.outputs);
}

void cpu_matmul(Device *device, Tensor out, Tensor in, Tensor weight, const float *bias) {
    MatmulJob job = {
        .kernels = cpu_of(device)->kernels, .out = out, .in = in, .weight = weight, .bias = bias};
    cpu_run(cpu_of(device), run_plain_block, &job, count_blocks(out));
}

void cpu_gated_matmul(Device *device, Tensor out, Tensor in, Tensor weight) {
    MatmulJob job = {.kernels = cpu_of(device)->kernels, .out = out, .in = in, .weight = weight};
    cpu_run(cpu_of(device), run_gated_block, &job, count_blocks(out));
}
