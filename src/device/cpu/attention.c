/* RoPE, and attention over the paged KV cache. Each row is computed by itself from the cache, in order of
 * position, so a prompt's row and a generated one take the same path. */
#include <math.h>
#include <string.h>

#include "device/cpu/internal.h"

typedef enum CacheHalf {
    CACHE_KEYS,
    CACHE_VALUES,
} CacheHalf;

typedef struct AttentionWork {
    const Cpu *cpu;
    const Attention *attention;
    Tensor qkv;
    Tensor out;
    int heads_in_task; /* they share a KV head */
} AttentionWork;

static DataType cache_type(const Attention *attention) {
    return attention->has_fp8_cache ? TYPE_FP8 : TYPE_F32;
}

/* [head_size], followed by the page's later positions. */
static void *cache_entry(const Attention *attention, int page, int kv_head, CacheHalf half, int offset) {
    size_t entry = ((size_t)kv_head * 2 + half) * PAGE_TOKENS + offset;
    return (char *)attention->cache + page * attention->page_stride +
           elements_size(cache_type(attention), entry * attention->head_size);
}

static void store_entry(const Attention *attention, int kv_index, int kv_head, CacheHalf half,
                        const float *entry) {
    convert_elements(cache_entry(attention, kv_index / PAGE_TOKENS, kv_head, half, kv_index % PAGE_TOKENS),
                     cache_type(attention), entry, TYPE_F32, attention->head_size);
}

static void rotate_and_store(void *context, int row, int thread) {
    const AttentionWork *work = context;
    const Attention *attention = work->attention;
    const StepToken *token = &work->cpu->step->tokens[row];
    size_t size = attention->head_size, half = attention->rotary / 2;
    int turned_heads = attention->heads + attention->kv_heads;
    float *qkv = row_of(work->qkv, row);
    int kv_index = token->kv_index[attention->group];

    const float *values = qkv + (attention->values_are_keys ? attention->heads : turned_heads) * size;
    for (int head = 0; head < attention->kv_heads; head++) {
        float *value = memcpy(cpu_scratch(work->cpu, thread), values + head * size, size * sizeof(float));
        if (attention->normalizes_values)
            cpu_normalize(value, value, attention->head_size, (Norm){.epsilon = attention->epsilon});
        store_entry(attention, kv_index, head, CACHE_VALUES, value);
    }

    for (int head = 0; attention->normalizes && head < turned_heads; head++) {
        const float *weight = head < attention->heads ? attention->query_norm : attention->key_norm;
        cpu_normalize(qkv + head * size, qkv + head * size, attention->head_size,
                      (Norm){weight, attention->epsilon});
    }
    for (size_t i = 0; i < half; i++) {
        float angle = (float)rope_position(token, attention, (int)i) * attention->frequencies[i];
        float cosine = cosf(angle) * attention->amplitude, sine = sinf(angle) * attention->amplitude;
        for (float *pair = qkv + i; pair < qkv + turned_heads * size; pair += size) {
            float x = pair[0], y = pair[half];
            pair[0] = x * cosine - y * sine;
            pair[half] = y * cosine + x * sine;
        }
    }
    if (attention->query_growth > 0) {
        int periods = token->position / attention->growth_period;
        float growth = 1 + attention->query_growth * logf((float)(1 + periods));
        for (size_t i = 0; i < attention->heads * size; i++)
            qkv[i] *= growth;
    }
    for (int head = 0; head < attention->kv_heads; head++)
        store_entry(attention, kv_index, head, CACHE_KEYS, qkv + (attention->heads + head) * size);
}

static void rope_store(Device *device, Tensor qkv, const Attention *attention) {
    Cpu *cpu = cpu_of(device);
    const Attention given = attention_to_store(attention);
    AttentionWork work = {.cpu = cpu, .attention = &given, .qkv = qkv};
    cpu_run(cpu, rotate_and_store, &work, cpu->step->token_count);
}

/* The positions that one row sees through one KV head. */
typedef struct View {
    const Attention *attention;
    const int32_t *pages; /* from the one that holds position 0 */
    int kv_head;
    int first;
    int count;
    const Kernels *kernels;
    float *widened; /* [PAGE_TOKENS][head_size], for a cache of FP8 */
} View;

static View view_of(const Step *step, const Attention *attention, int row, int head) {
    const StepSequence *sequence = step->sequences;
    while (row < sequence->first_row || row >= sequence->first_row + sequence->row_count)
        sequence++;
    int end = sequence->length - sequence->row_count + (row - sequence->first_row) + 1;
    int count = attention->window > 0 ? MIN(end, attention->window) : end;
    int ahead = attention->window > 0 ? step->tokens[row].image.ahead : 0;
    return (View){
        .attention = attention,
        .pages = step->pages + sequence->first_page[attention->group],
        .kv_head = head / (attention->heads / attention->kv_heads),
        .first = end - count,
        .count = count + (attention->sees_block ? sequence->length - end : ahead),
    };
}

/* The view's entries from number `at` to the end of that page: [*count][head_size]. */
static const float *view_run(const View *view, CacheHalf half, int at, int *count) {
    int position = view->first + at, offset = position % PAGE_TOKENS;
    *count = MIN(PAGE_TOKENS - offset, view->count - at);
    const Attention *attention = view->attention;
    int page = view->pages[position / PAGE_TOKENS], size = attention->head_size;
    if (!attention->has_fp8_cache)
        return cache_entry(attention, page, view->kv_head, half, offset);
    const GroupScale one = {.word = 0x3F800000};
    view->kernels->expand(view->widened, cache_entry(attention, page, view->kv_head, half, 0), TYPE_FP8, one,
                          PAGE_TOKENS * size);
    return view->widened + (size_t)offset * size;
}

static void apply_gates(const AttentionWork *work, int row, int first_head) {
    const Attention *attention = work->attention;
    size_t size = attention->head_size;
    const float *gates = row_of(work->qkv, row) + (attention->heads + 2 * attention->kv_heads) * size;
    for (size_t i = first_head * size; i < (first_head + work->heads_in_task) * size; i++)
        row_of(work->out, row)[i] *= sigmoid(gates[i]);
}

/* Consecutive tasks are consecutive rows of the same heads, and so read the same keys. */
static void attend_heads(void *context, int index, int thread) {
    const AttentionWork *work = context;
    const Kernels *kernels = work->cpu->kernels;
    const Step *step = work->cpu->step;
    int heads = work->heads_in_task, size = work->attention->head_size;
    int row = index % step->token_count, first_head = index / step->token_count * heads;
    View view = view_of(step, work->attention, row, first_head);
    size_t stride = view.count;
    float *scores = cpu_scratch(work->cpu, thread);                  /* [heads][view.count] */
    float *totals = scores + heads * stride;                         /* [heads] */
    float *out = row_of(work->out, row) + (size_t)first_head * size; /* [heads][size] */
    view.kernels = kernels;
    view.widened = totals + heads;

    Product product = {
        .out_stride = stride,
        .in = row_of(work->qkv, row) + (size_t)first_head * size,
        .in_stride = size,
        .weight_type = TYPE_F32,
        .rows = heads,
        .depth = size,
    };
    for (int at = 0; at < view.count; at += product.outputs) {
        product.out = scores + at;
        product.weight = view_run(&view, CACHE_KEYS, at, &product.outputs);
        kernels->multiply(&product);
    }
    /* The softmax's division waits for the result, which is shorter than the scores. */
    float scale = attention_score_scale(work->attention);
    for (int head = 0; head < heads; head++) {
        float *own = scores + head * stride, largest = kernels->find_largest(own, view.count);
        totals[head] = kernels->exponentiate(own, own, view.count, largest, scale);
        if (work->attention->sinks)
            totals[head] += expf(work->attention->sinks[first_head + head] - largest * scale);
    }

    memset(out, 0, sizeof(float) * heads * size);
    for (int at = 0, count; at < view.count; at += count) {
        const float *values = view_run(&view, CACHE_VALUES, at, &count);
        for (int head = 0; head < heads; head++)
            kernels->accumulate(out + (size_t)head * size, scores + head * stride + at, values, count, size);
    }
    for (int head = 0; head < heads; head++)
        for (int i = 0; i < size; i++)
            out[head * size + i] /= totals[head];
    if (work->attention->gated)
        apply_gates(work, row, first_head);
}

void cpu_attend(Device *device, Tensor out, Tensor qkv, const Attention *attention, StepKind kind) {
    (void)kind;
    rope_store(device, qkv, attention);
    if (attention->only_stores)
        return;
    Cpu *cpu = cpu_of(device);
    int rows = cpu->step->token_count;
    /* Heads that share keys go together, unless that leaves threads without work. */
    bool grouped = rows * attention->kv_heads >= cpu->options.threads;
    AttentionWork work = {
        .cpu = cpu,
        .attention = attention,
        .qkv = qkv,
        .out = out,
        .heads_in_task = grouped ? attention->heads / attention->kv_heads : 1,
    };
    cpu_run(cpu, attend_heads, &work, rows * (attention->heads / work.heads_in_task));
}
