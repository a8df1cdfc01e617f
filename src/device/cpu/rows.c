/* The operations that treat each row by itself: looking up, normalising and selecting. */
#include <math.h>
#include <string.h>

#include "device/cpu/internal.h"

void cpu_normalize(float *out, const float *in, int count, Norm norm) {
    double squares = 0;
    for (int i = 0; i < count; i++)
        squares += (double)in[i] * in[i];
    float scale = (float)(1 / sqrt(squares / count + norm.epsilon));
    for (int i = 0; i < count; i++)
        out[i] = in[i] * scale * norm.weight[i];
}

void cpu_gather(Device *device, Tensor out, Tensor table, int first_id) {
    Cpu *cpu = cpu_of(device);
    if (!cpu_is_working(cpu))
        return;
    size_t row_bytes = table.columns * type_size(table.type);
    for (int row = 0; row < cpu->step->token_count; row++) {
        const StepToken *token = &cpu->step->tokens[row];
        int index = (token->id == NO_TOKEN ? cpu->last_tokens[token->slot] : token->id) - first_id;
        if (index >= 0 && index < table.rows)
            convert_elements(row_of(out, row), TYPE_F32, (const char *)table.data + index * row_bytes,
                             table.type, table.columns);
        else
            memset(row_of(out, row), 0, out.columns * sizeof(float));
    }
}

typedef struct NormJob {
    Tensor out;
    Tensor residual;
    Tensor sum;
    Norm norm;
    ResidualMode mode;
} NormJob;

static void add_and_normalize(void *context, int row, int thread) {
    (void)thread;
    const NormJob *job = context;
    float *residual = row_of(job->residual, row);
    const float *sum = row_of(job->sum, row);
    for (int i = 0; i < job->out.columns; i++)
        residual[i] = job->mode == RESIDUAL_ADD ? residual[i] + sum[i] : sum[i];
    cpu_normalize(row_of(job->out, row), residual, job->out.columns, job->norm);
}

void cpu_reduce_norm(Device *device, Tensor out, Tensor residual, Tensor partial, Norm norm,
                     ResidualMode mode) {
    NormJob job = {.out = out, .residual = residual, .sum = partial, .norm = norm, .mode = mode};
    if (cpu_sum_over_ranks(cpu_of(device), partial))
        cpu_run(cpu_of(device), add_and_normalize, &job, out.rows);
}

void cpu_select(Device *device, Tensor out, Tensor in) {
    Cpu *cpu = cpu_of(device);
    if (!cpu_is_working(cpu))
        return;
    for (int i = 0; i < cpu->step->sample_count; i++)
        memcpy(row_of(out, i), row_of(in, cpu->step->samples[i].row), in.columns * sizeof(float));
}
