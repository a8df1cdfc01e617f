/* Divides a step's attention among blocks, and chooses its kernels. No result depends on either. */
#include "gpu.h"

enum {
    SHORT_QUERIES = 4 * DECODE_QUERIES,  /* a prompt's chunk with no more goes to the decode kernel */
    UNSPLIT_KEYS = 2 * SHORTEST_SEGMENT, /* one block takes these sooner than two could meet */
    LEAST_PREFILL_PART = 1024,           /* keys; its partials cost more than a decode block's */
    MEMORY_FOR_SCRATCH = 512,            /* the partials get at most one in so many bytes of a large GPU */
};

/* One list for one shape. */
typedef struct Division {
    const Gpu *gpu;
    AttentionShape shape;
    ListKind kind;
    int group_heads; /* that share a KV head */
    bool uses_wgmma;
    int block_queries; /* at most */
    int spare_parts;   /* how many entries fill the GPU; splitting contexts adds no more than these */
} Division;

static Division division_of(const Gpu *gpu, int index, ListKind kind) {
    AttentionShape shape = gpu->options.limits.attentions[index];
    /* So many on each multiprocessor keep the tensor cores busy, or memory. */
    int blocks_each = kind == LIST_PREFILL ? 1 : gpu->options.limits.has_fp8_cache ? 3 : 2;
    bool uses_wgmma = kind == LIST_PREFILL && attention_has_wgmma(gpu->hardware, shape.head_size);
    return (Division){
        .gpu = gpu,
        .shape = shape,
        .kind = kind,
        .group_heads = shape.heads / shape.kv_heads,
        .uses_wgmma = uses_wgmma,
        .block_queries = kind == LIST_PREFILL ? prefill_queries(shape.head_size, uses_wgmma) : DECODE_QUERIES,
        .spare_parts = MAX(blocks_each * gpu->hardware.multiprocessors / shape.kv_heads, 1),
    };
}

static bool has_prefill_kernel(const Division *division) {
    return attention_has_prefill(division->gpu->hardware, division->shape.head_size);
}

/* Whether so many rows of one prompt go to a prefill kernel. */
static bool suit_prefill(const Division *division, int rows) {
    return has_prefill_kernel(division) && rows * division->group_heads > SHORT_QUERIES;
}

/* How many entries a step of this many rows can fill. */
static int most_entries(const Division *division, int rows, StepKind kind) {
    int whole = rows * division->group_heads / division->block_queries + MIN(rows, STEP_MAX_PREFILLS);
    if (division->kind == LIST_PREFILL)
        return kind == STEP_MIXED && suit_prefill(division, rows) ? whole + division->spare_parts : 0;
    int singles = MIN(rows, division->gpu->options.limits.sequences) *
                  (int)divide_up(division->group_heads, DECODE_QUERIES);
    int chunks = has_prefill_kernel(division) ? STEP_MAX_PREFILLS * SHORT_QUERIES / DECODE_QUERIES : whole;
    int round_rows = STEP_MAX_ROUNDS * (MAX_DRAFTS + 1); /* in a drafter's blocks */
    int rounds = MIN(rows, round_rows) * division->group_heads / DECODE_QUERIES;
    return singles + (kind == STEP_MIXED ? chunks + rounds : 0) + division->spare_parts;
}

/* Only the decode kernel lets the device shorten a sequence. */
static bool is_round(const Step *step, int index) {
    for (int i = 0; i < step->round_count; i++)
        if (step->rounds[i].sequence == index)
            return true;
    return false;
}

/* 0 if the sequence belongs to the other list. */
static int query_count(const Division *division, const Step *step, int index) {
    int rows = step->sequences[index].row_count;
    bool decodes = index < step->decode_count || !suit_prefill(division, rows) || is_round(step, index);
    return decodes == (division->kind == LIST_DECODE) ? rows * division->group_heads : 0;
}

/* A block's queries see positions from `begin`, in a block of keys, to `end`. */
typedef struct Context {
    int begin, end;
} Context;

static Context context_of(const Division *division, const StepSequence *sequence, int first_query,
                          int end_query) {
    int before = sequence->length - sequence->row_count, keys = key_block(division->shape.head_size);
    int begin = first_seen(before + first_query / division->group_heads, division->shape.window);
    return (Context){begin / keys * keys, before + (end_query - 1) / division->group_heads + 1};
}

/* Lists a block's work for each of at most `parts` parts of about one size, and returns how many they are.
 * The first grows where the others' partials would not fit the scratch, of which `used` floats are taken. */
static int cut_context(const Division *division, Context context, int parts, AttentionWork whole,
                       int64_t *used, AttentionWork *work) {
    int head_size = division->shape.head_size, kv_heads = division->shape.kv_heads;
    int each = division->kind == LIST_PREFILL
                   ? prefill_partial_floats(prefill_columns(head_size, division->uses_wgmma))
                   : whole.query_count * partial_floats(head_size);
    int64_t room = ((int64_t)(division->gpu->scratch_bytes / sizeof(float)) - *used) / kv_heads / each;
    int units = (int)divide_up(context.end - context.begin, SHORTEST_SEGMENT),
        last = segment_at(whole.sequence.length - 1).index; /* some rows see later ones */
    int count = 1;
    work[0] = whole;
    for (int part = 1; part < parts; part++) {
        int even = context.begin + (int)((int64_t)units * part / parts) * SHORTEST_SEGMENT;
        Segment first = segment_at(even);
        if (even - first.begin > first.end - even && first.end < context.end)
            first = segment_at(first.end);
        if (first.begin <= MAX(work[count - 1].first_key, context.begin) || last - first.index + 2 > room)
            continue;
        work[count - 1].end_key = first.begin;
        work[count] = whole;
        work[count++].first_key = first.begin;
    }
    int second = count > 1 ? segment_at(work[1].first_key).index : last + 2;
    for (int part = 0; part < count; part++) {
        work[part].part = part;
        work[part].part_count = count;
        work[part].second_segment = second;
        work[part].first_float = (int)*used;
        work[part].head_floats = (last - second + 2) * each;
    }
    *used += (int64_t)kv_heads * work->head_floats;
    return count;
}

/* Its share of the GPU, so that a long context holds up no others. `all` is the keys of the whole list. */
static int parts_for(const Division *division, int keys, int64_t all) {
    if (division->kind == LIST_PREFILL) /* one wave of blocks */
        return (int)MIN((int64_t)keys * division->spare_parts / all, keys / LEAST_PREFILL_PART);
    /* A fifth more, lest contexts of nearly one length differ in their parts. */
    int64_t share = (5LL * keys * division->spare_parts + all) / (5 * all);
    return keys <= UNSPLIT_KEYS ? 1 : (int)MIN(share, divide_up(keys, SHORTEST_SEGMENT));
}

int gpu_divide_attention(const Gpu *gpu, const Step *step, int shape, ListKind kind, AttentionWork *work) {
    const Division division = division_of(gpu, shape, kind);
    int64_t all = 0, used = 0;
    for (int i = 0; i < step->sequence_count; i++) {
        for (int end = query_count(&division, step, i); end > 0; end -= division.block_queries) {
            Context context =
                context_of(&division, &step->sequences[i], MAX(end - division.block_queries, 0), end);
            all += context.end - context.begin;
        }
    }

    /* A chunk's later queries see more keys, so they go first and the others fill the gaps. */
    int count = 0;
    for (int i = 0; i < step->sequence_count; i++) {
        for (int end = query_count(&division, step, i); end > 0; end -= division.block_queries) {
            int first = MAX(end - division.block_queries, 0);
            AttentionWork whole = {step->sequences[i], i, first, end - first, .end_key = INT32_MAX};
            Context context = context_of(&division, &whole.sequence, first, end);
            bool has_counters = (count + 1) * division.shape.kv_heads <= SPLIT_COUNTERS;
            int parts = has_counters ? parts_for(&division, context.end - context.begin, MAX(all, 1)) : 1;
            count += cut_context(&division, context, parts, whole, &used, work + count);
        }
    }
    return count;
}

void gpu_attend(Device *device, Tensor out, Tensor qkv, const Attention *attention, StepKind kind) {
    Gpu *gpu = gpu_of(device);
    float widened = attention->has_fp8_cache ? widened_fp8_scale(out.type == TYPE_F16) : 1;
    Attend attend = {out,
                     qkv,
                     *attention,
                     .score_scale = (float)M_LOG2E * attention_score_scale(attention) * widened,
                     .value_scale = widened,
                     .stores = kind == STEP_DECODE && !attention->only_reads};
    if (!attend.stores)
        LAUNCH(gpu, rope_store, qkv, attention_to_store(attention));
    if (attention->only_stores)
        return;
    int shape =
        find_attention(&gpu->options.limits, (AttentionShape){attention->heads, attention->kv_heads,
                                                              attention->head_size, attention->window});
    if (shape == gpu->options.limits.attention_count) {
        device_fail(device, ERROR_INVALID, "the GPU kernels take at most %d shapes of attention in a model",
                    MAX_ATTENTION_SHAPES);
        return;
    }
    for (ListKind list = 0; list < LIST_KINDS; list++) {
        const Division division = division_of(gpu, shape, list);
        attend.work = gpu->attention_work + gpu->lists[shape][list].first;
        attend.work_count = most_entries(&division, out.rows, kind);
        if (list == LIST_DECODE)
            LAUNCH(gpu, attend_decode, attend);
        else if (attend.work_count > 0 && division.uses_wgmma)
            LAUNCH(gpu, attend_prefill_wgmma, attend);
        else if (attend.work_count > 0)
            LAUNCH(gpu, attend_prefill_mma, attend);
    }
}

static bool load_kernels(Gpu *gpu, int head_size) {
    Device *device = &gpu->device;
    bool has_fp8_cache = gpu->options.limits.has_fp8_cache;
    cudaError_t status = prepare_attend_decode(device->activation_type, has_fp8_cache, head_size);
    if (status == cudaErrorNotSupported)
        device_fail(
            device, ERROR_INVALID, "the model's head size is %d, and the GPU kernels take %s", head_size,
            has_fp8_cache ? "64, 128, 256 or 512 with kv_cache_type fp8" : "32, 64, 96, 128, 256 or 512");
    if (attention_has_wgmma(gpu->hardware, head_size))
        status = status ?: prepare_attend_prefill_wgmma(device->activation_type, has_fp8_cache, head_size);
    else if (attention_has_prefill(gpu->hardware, head_size))
        status = status ?: prepare_attend_prefill_mma(device->activation_type, has_fp8_cache, head_size);
    return gpu_check(gpu, status, "loading kernels");
}

bool gpu_attention_open(Gpu *gpu) {
    const DeviceLimits *limits = &gpu->options.limits;
    for (int shape = 0; shape < limits->attention_count; shape++) {
        if (!load_kernels(gpu, limits->attentions[shape].head_size))
            return false;
        for (ListKind kind = 0; kind < LIST_KINDS; kind++) {
            const Division division = division_of(gpu, shape, kind);
            gpu->lists[shape][kind].first = gpu->work_count;
            gpu->work_count += most_entries(&division, limits->tokens, STEP_MIXED);
        }
    }
    /* Prefill splits contexts where its blocks would fill half of the GPU at most. */
    int columns = prefill_columns(limits->head_size, attention_has_wgmma(gpu->hardware, limits->head_size));
    size_t wanted = (size_t)(segment_at(limits->context).index + 1) * gpu->hardware.multiprocessors / 2 *
                    prefill_partial_floats(columns) * sizeof(float);
    gpu->scratch_bytes =
        MAX(MIN(wanted, gpu_memory(&gpu->device).total / MEMORY_FOR_SCRATCH), (size_t)SPLIT_SCRATCH_BYTES);
    return !gpu->device.failed;
}
