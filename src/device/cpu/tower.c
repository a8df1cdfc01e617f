/* A vision tower's operations. */
#include "device/cpu/tower.h"

#include <stdlib.h>
#include <string.h>

#include "device/cpu/internal.h"

enum {
    QUERIES_IN_TASK = 24
};

static const char *refuse(Device *device, int hidden, int head_size) {
    (void)device, (void)hidden, (void)head_size;
    return NULL;
}

/* ---- Patches */

typedef struct PatchWork {
    Tensor out;
    PatchGrid grid;
    const uint8_t *pixels;
    const PatchFormat *format;
    PositionTable table;
} PatchWork;

static void cut_patch(void *context, int row, int thread) {
    (void)thread;
    const PatchWork *work = context;
    PatchPlace place = patch_place(work->grid, row);
    for (int i = 0; i < work->out.columns; i++)
        row_of(work->out, row)[i] = i < patch_elements(work->format)
                                        ? patch_element(work->pixels, work->grid, work->format, place, i)
                                        : 0;
}

static void cut_patches(Device *device, Tensor out, const uint8_t *pixels, PatchGrid grid,
                        const PatchFormat *format) {
    PatchWork work = {.out = out, .grid = grid, .pixels = pixels, .format = format};
    cpu_run(cpu_of(device), cut_patch, &work, out.rows);
}

static void add_position(void *context, int row, int thread) {
    (void)thread;
    const PatchWork *work = context;
    size_t hidden = work->out.columns;
    PositionTaps taps = position_taps(work->table, work->grid, patch_place(work->grid, row));
    for (size_t tap = 0; tap < COUNT_OF(taps.rows); tap++)
        for (size_t i = 0; i < hidden; i++)
            row_of(work->out, row)[i] += taps.weights[tap] * work->table.rows[taps.rows[tap] * hidden + i];
}

static void add_positions(Device *device, Tensor residual, PositionTable table, PatchGrid grid) {
    cpu_run(cpu_of(device), add_position, &(PatchWork){.out = residual, .grid = grid, .table = table},
            residual.rows);
}

/* ---- Rows */

static void normalize(float *out, const float *in, int count, TowerNorm norm) {
    double sum = 0, squares = 0;
    for (int i = 0; norm.kind == NORM_LAYER && i < count; i++)
        sum += in[i];
    float mean = (float)(sum / count);
    for (int i = 0; i < count; i++)
        squares += (double)(in[i] - mean) * (in[i] - mean);
    float scale = (float)(1 / sqrt(squares / count + norm.epsilon));
    for (int i = 0; i < count; i++)
        out[i] = (in[i] - mean) * scale * (norm.weight ? norm.weight[i] : 1) + (norm.bias ? norm.bias[i] : 0);
}

static void add_norm_row(void *context, int row, int thread) {
    (void)thread;
    const TowerAddNorm *work = context;
    int hidden = work->residual.columns;
    float *residual = row_of(work->residual, row);
    if (work->addend.data) {
        float *addend = row_of(work->addend, row);
        if (work->addend_norm.weight)
            normalize(addend, addend, hidden, work->addend_norm);
        for (int i = 0; i < hidden; i++)
            residual[i] += addend[i];
    }
    if (work->normed.data)
        normalize(row_of(work->normed, row), residual, hidden, work->norm);
}

static void add_norm(Device *device, const TowerAddNorm *work) {
    cpu_run(cpu_of(device), add_norm_row, (void *)work, work->residual.rows);
}

typedef struct GeluWork {
    Tensor values;
    GeluKind kind;
} GeluWork;

static void gelu_row(void *context, int row, int thread) {
    (void)thread;
    const GeluWork *work = context;
    for (float *at = row_of(work->values, row); at < row_of(work->values, row + 1); at++) {
        float x = *at;
        *at = x * (work->kind == GELU_EXACT ? erfcf(-x * (float)M_SQRT1_2) / 2
                                            : sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)));
    }
}

static void gelu(Device *device, Tensor values, GeluKind kind) {
    cpu_run(cpu_of(device), gelu_row, &(GeluWork){values, kind}, values.rows);
}

static void pool(Device *device, Tensor out, Tensor residual, Pooling pooling) {
    int count = residual.rows / out.rows;
    for (int token = 0; token < out.rows && cpu_is_working(cpu_of(device)); token++)
        for (int i = 0; i < out.columns; i++)
            row_of(out, token)[i] =
                pooled_element(row_of(residual, token * count), out.columns, count, pooling, i);
}

static void place_features(Device *device, Tensor out, const void *features) {
    Cpu *cpu = cpu_of(device);
    size_t bytes = out.columns * sizeof(float);
    for (int row = 0; row < cpu->step->token_count && cpu_is_working(cpu); row++) {
        int feature = cpu->step->tokens[row].image.feature;
        if (feature > 0 && features)
            memcpy(row_of(out, row), (const char *)features + (feature - 1) * bytes, bytes);
        else if (feature > 0)
            memset(row_of(out, row), 0, bytes);
    }
}

/* ---- Attention, a head at a time. Its keys and values are gathered, so that both products are matmuls. */

typedef struct HeadWork {
    const Kernels *kernels;
    const TowerAttention *attention;
    Tensor qkv;
    Tensor out;
    size_t head;
    float *keys;   /* [patches][head_size] */
    float *values; /* [head_size][patches] */
    float *scores; /* [threads][QUERIES_IN_TASK][patches] */
} HeadWork;

static void prepare_patch(void *context, int row, int thread) {
    (void)thread;
    const HeadWork *work = context;
    const TowerAttention *attention = work->attention;
    int size = attention->head_size;
    float *qkv = row_of(work->qkv, row);
    const float *weights[] = {attention->query_norm, attention->key_norm, NULL};
    for (size_t head = 0; attention->query_norm && head < COUNT_OF(weights) * attention->heads; head++)
        normalize(qkv + head * size, qkv + head * size, size,
                  (TowerNorm){NORM_RMS, attention->epsilon, weights[head / attention->heads], NULL});

    for (int i = 0; attention->rope != TOWER_ROPE_NONE && i < size / 2; i++) {
        TowerPair pair = tower_pair(attention, patch_place(attention->grid, row), i);
        float cosine = cosf(pair.angle), sine = sinf(pair.angle);
        for (float *head = qkv; head < qkv + (size_t)2 * attention->heads * size; head += size) {
            float x = head[pair.first], y = head[pair.second];
            head[pair.first] = x * cosine - y * sine;
            head[pair.second] = y * cosine + x * sine;
        }
    }
}

static void gather_head(const HeadWork *work) {
    size_t size = work->attention->head_size, patches = work->qkv.rows;
    for (size_t row = 0; row < patches; row++) {
        const float *key = row_of(work->qkv, (int)row) + work->out.columns + work->head * size;
        memcpy(work->keys + row * size, key, size * sizeof *key);
        for (size_t i = 0; i < size; i++)
            work->values[i * patches + row] = key[work->out.columns + i];
    }
}

static void attend_queries(void *context, int index, int thread) {
    const HeadWork *work = context;
    int size = work->attention->head_size, patches = work->qkv.rows, first = index * QUERIES_IN_TASK;
    int count = MIN(QUERIES_IN_TASK, patches - first);
    float *scores = work->scores + (size_t)thread * QUERIES_IN_TASK * patches, totals[QUERIES_IN_TASK];
    float *out = row_of(work->out, first) + work->head * size;

    work->kernels->multiply(&(Product){.out = scores,
                                       .out_stride = patches,
                                       .in = row_of(work->qkv, first) + work->head * size,
                                       .in_stride = work->qkv.columns,
                                       .weight = work->keys,
                                       .weight_type = TYPE_F32,
                                       .rows = count,
                                       .outputs = patches,
                                       .depth = size});
    for (int row = 0; row < count; row++) {
        float *own = scores + (size_t)row * patches, largest = work->kernels->find_largest(own, patches);
        totals[row] = work->kernels->exponentiate(own, own, patches, largest, work->attention->score_scale);
    }
    work->kernels->multiply(&(Product){.out = out,
                                       .out_stride = work->out.columns,
                                       .in = scores,
                                       .in_stride = patches,
                                       .weight = work->values,
                                       .weight_type = TYPE_F32,
                                       .rows = count,
                                       .outputs = size,
                                       .depth = patches});
    for (int row = 0; row < count; row++, out += work->out.columns)
        for (int i = 0; i < size; i++)
            out[i] /= totals[row];
}

static void attend(Device *device, Tensor out, Tensor qkv, const TowerAttention *attention) {
    Cpu *cpu = cpu_of(device);
    size_t head = (size_t)qkv.rows * attention->head_size;
    size_t scores = (size_t)cpu->options.threads * QUERIES_IN_TASK * qkv.rows;
    AUTO_FREE float *scratch = reallocate(NULL, 2 * head + scores, sizeof(float));
    HeadWork work = {cpu->kernels, attention, qkv, out, 0, scratch, scratch + head, scratch + 2 * head};
    cpu_run(cpu, prepare_patch, &work, qkv.rows);
    for (; work.head < (size_t)attention->heads && cpu_is_working(cpu); work.head++) {
        gather_head(&work);
        cpu_run(cpu, attend_queries, &work, (int)divide_up(qkv.rows, QUERIES_IN_TASK));
    }
}

const TowerOps cpu_tower_operations = {
    .refuse = refuse,
    .cut_patches = cut_patches,
    .add_positions = add_positions,
    .add_norm = add_norm,
    .attend = attend,
    .gelu = gelu,
    .pool = pool,
    .place_features = place_features,
};
