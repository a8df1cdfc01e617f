/* The operations that treat each row by itself: looking up, normalising, reordering and selecting. */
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

void cpu_embed(Device *device, Tensor out, Tensor table, int first_id) {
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

static void add_and_normalize(void *context, int row, int thread) {
    (void)thread;
    const AddNorm *add_norm = context;
    const float *before = row_of(add_norm->before, row), *sum = row_of(add_norm->partial, row);
    float *after = row_of(add_norm->after, row);
    for (int i = 0; i < add_norm->after.columns; i++)
        after[i] = add_norm->mode == RESIDUAL_ADD ? before[i] + sum[i] : sum[i];
    cpu_normalize(row_of(add_norm->normed, row), after, add_norm->after.columns, add_norm->norm);
}

void cpu_reduce_add_norm(Device *device, const AddNorm *add_norm) {
    if (cpu_sum_over_ranks(cpu_of(device), add_norm->partial))
        cpu_run(cpu_of(device), add_and_normalize, (void *)add_norm, add_norm->after.rows);
}

void cpu_reorder(Device *device, Tensor out, Tensor in, const int32_t *order) {
    if (!cpu_is_working(cpu_of(device)))
        return;
    for (int row = 0; row < out.rows; row++)
        for (int i = 0; i < out.columns; i++)
            row_of(out, row)[i] = order[i] < 0 ? 0 : row_of(in, row)[order[i]];
}

void cpu_select(Device *device, Tensor out, Tensor in) {
    Cpu *cpu = cpu_of(device);
    if (!cpu_is_working(cpu))
        return;
    for (int i = 0; i < cpu->step->sample_count; i++)
        memcpy(row_of(out, i), row_of(in, cpu->step->samples[i].row), in.columns * sizeof(float));
}
