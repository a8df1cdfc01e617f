/* The operations that treat each row by itself: looking up, normalising, capping, reordering and selecting.
 */
#include <math.h>
#include <string.h>

#include "device/cpu/internal.h"
#include "device/soft_cap.h"

void cpu_normalize(float *out, const float *in, int count, Norm norm) {
    double squares = 0;
    for (int i = 0; i < count; i++)
        squares += (double)in[i] * in[i];
    float scale = (float)(1 / sqrt(squares / count + norm.epsilon));
    for (int i = 0; i < count; i++)
        out[i] = in[i] * scale * (norm.weight ? norm.weight[i] : 1);
}

static void scale_row(float *row, int count, float scale) {
    for (int i = 0; i < count; i++)
        row[i] *= scale;
}

void cpu_embed(Device *device, Tensor out, Tensor table, int first_id, float scale) {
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
        scale_row(row_of(out, row), out.columns, scale);
    }
}

static void add_and_normalize(void *context, int row, int thread) {
    (void)thread;
    const AddNorm *add_norm = context;
    float *sum = row_of(add_norm->partial, row), *after = row_of(add_norm->after, row);
    int width = add_norm->after.columns;
    if (add_norm->branch_norm.weight) {
        cpu_normalize(sum, sum, width, add_norm->branch_norm);
        for (int i = 0; i < width; i++)
            sum[i] += row_of(add_norm->beside, row)[i];
    }
    if (add_norm->post_norm.weight)
        cpu_normalize(sum, sum, width, add_norm->post_norm);
    for (int i = 0; i < width; i++)
        after[i] = add_norm->mode == RESIDUAL_ADD ? row_of(add_norm->before, row)[i] + sum[i] : sum[i];
    if (add_norm->scale)
        scale_row(after, width, *add_norm->scale);
    cpu_normalize(row_of(add_norm->normed, row), after, width, add_norm->norm);
}

void cpu_reduce_add_norm(Device *device, const AddNorm *add_norm) {
    if (cpu_sum_over_ranks(cpu_of(device), add_norm->partial))
        cpu_run(cpu_of(device), add_and_normalize, (void *)add_norm, add_norm->after.rows);
}

void cpu_normalize_rows(Device *device, Tensor out, Tensor in, Norm norm, float scale) {
    if (!cpu_is_working(cpu_of(device)))
        return;
    for (int row = 0; row < out.rows; row++) {
        cpu_normalize(row_of(out, row), row_of(in, row), out.columns, norm);
        scale_row(row_of(out, row), out.columns, scale);
    }
}

typedef struct CapWork {
    Tensor logits;
    float cap;
} CapWork;

static void cap_row(void *context, int row, int thread) {
    (void)thread;
    const CapWork *work = context;
    float *logits = row_of(work->logits, row);
    for (int i = 0; i < work->logits.columns; i++)
        logits[i] = soft_capped(logits[i], work->cap);
}

void cpu_soft_cap(Device *device, Tensor logits, float cap) {
    cpu_run(cpu_of(device), cap_row, &(CapWork){logits, cap}, logits.rows);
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
