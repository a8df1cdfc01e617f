/* Divides a step's attention among blocks, and chooses its kernels. No result depends on either. */
#include <string.h>

#include "gpu.h"

enum {
    SHORT_QUERIES = 4 * DECODE_QUERIES,  /* a prompt's chunk with no more goes to the decode kernel */
    UNSPLIT_KEYS = 2 * SHORTEST_SEGMENT, /* one block takes these sooner than two could meet */
    DECODE_BLOCKS_EACH = 2,              /* for each multiprocessor, which keeps memory busy */
};

static int query_group(const Gpu *gpu) {
    return gpu->options.limits.heads / gpu->options.limits.kv_heads;
}

/* A step has at most so many more entries for the decode kernel than if no context were split. */
static int spare_parts(const Gpu *gpu) {
    return MAX(DECODE_BLOCKS_EACH * gpu->hardware.multiprocessors / gpu->options.limits.kv_heads, 1);
}

/* How many entries of each list a step of this many rows can fill. */
static int decode_count(const Gpu *gpu, int rows, StepKind kind) {
    int each = (int)divide_up(query_group(gpu), DECODE_QUERIES);
    int chunks = kind == STEP_MIXED ? STEP_MAX_PREFILLS * SHORT_QUERIES / DECODE_QUERIES : 0;
    return MIN(rows, gpu->options.limits.sequences) * each + chunks + spare_parts(gpu);
}

static int prefill_count(const Gpu *gpu, int rows) {
    return rows * query_group(gpu) / prefill_queries(gpu->options.limits.head_size) +
           MIN(rows, STEP_MAX_PREFILLS);
}

/* The decode kernel's list is followed by the prefill kernel's. */
static int first_prefill(const Gpu *gpu) {
    return decode_count(gpu, gpu->options.limits.tokens, STEP_MIXED);
}

size_t gpu_attention_work_bytes(const Gpu *gpu) {
    return (first_prefill(gpu) + prefill_count(gpu, gpu->options.limits.tokens)) * sizeof(AttentionWork);
}

static int query_count(const Gpu *gpu, const Step *step, int sequence) {
    return step->sequences[sequence].row_count * query_group(gpu);
}

static bool is_short(const Gpu *gpu, const Step *step, int sequence) {
    return sequence < step->decode_count || query_count(gpu, step, sequence) <= SHORT_QUERIES;
}

/* Cuts contexts into parts of about one size, so that a long one holds up no others, while the scratch lasts.
 */
static void divide_decode(const Gpu *gpu, const Step *step, AttentionWork *work) {
    const DeviceLimits *limits = &gpu->options.limits;
    int room =
        SPLIT_SCRATCH_BYTES / (int)sizeof(float) / partial_floats(limits->head_size) / limits->kv_heads;
    int count = 0, partials = 0;
    int64_t all = 0;
    for (int i = 0; i < step->sequence_count; i++)
        if (is_short(gpu, step, i))
            all += divide_up(query_count(gpu, step, i), DECODE_QUERIES) * step->sequences[i].length;

    for (int i = 0; i < step->sequence_count; i++) {
        int length = step->sequences[i].length, segments = segment_at(length - 1).index + 1;
        for (int first = 0; is_short(gpu, step, i) && first < query_count(gpu, step, i);
             first += DECODE_QUERIES) {
            int queries = MIN(query_count(gpu, step, i) - first, DECODE_QUERIES);
            /* A fifth more, lest contexts of nearly one length differ in their parts. */
            int64_t share = (5LL * length * spare_parts(gpu) + all) / MAX(5 * all, 1);
            int parts = (int)MIN(share, divide_up(length, SHORTEST_SEGMENT));
            if (parts < 2 || length <= UNSPLIT_KEYS || partials + segments * queries > room ||
                (count + 1) * limits->kv_heads > SPLIT_COUNTERS)
                parts = 1;
            for (int part = 0; part < parts; part++)
                work[count++] = (AttentionWork){step->sequences[i], first, queries, part, parts, partials};
            partials += parts > 1 ? segments * queries : 0;
        }
    }
}

/* A chunk's later queries see more keys, so they go first and the others fill the gaps. */
static void divide_prefill(const Gpu *gpu, const Step *step, AttentionWork *work) {
    int each = prefill_queries(gpu->options.limits.head_size);
    for (int i = 0; i < step->sequence_count; i++)
        for (int end = query_count(gpu, step, i); !is_short(gpu, step, i) && end > 0; end -= each)
            *work++ =
                (AttentionWork){step->sequences[i], MAX(end - each, 0), MIN(end, each), .part_count = 1};
}

void gpu_divide_attention(const Gpu *gpu, const Step *step, AttentionWork *work) {
    memset(work, 0, gpu_attention_work_bytes(gpu));
    divide_decode(gpu, step, work);
    divide_prefill(gpu, step, work + first_prefill(gpu));
}

void gpu_attend(Device *device, Tensor out, Tensor qkv, const Attention *attention, StepKind kind) {
    Gpu *gpu = gpu_of(device);
    gpu_refuse(gpu, attention->sinks, "attention sinks");
    gpu_refuse(gpu, attention->score_scale > 0, "Gemma's attention");
    gpu_refuse(gpu, attention->query_growth > 0, "queries that grow with their position");
    Attend attend = {
        out, qkv, *attention, gpu->attention_work, decode_count(gpu, out.rows, kind), kind == STEP_DECODE};
    gpu->has_gap = false;
    if (!attend.stores)
        LAUNCH(gpu, rope_store, qkv, *attention);
    LAUNCH(gpu, attend_decode, attend);
    if (kind == STEP_DECODE)
        return;
    attend.work += first_prefill(gpu);
    attend.work_count = prefill_count(gpu, out.rows);
    if (attention_has_wgmma(gpu->hardware, attention->head_size))
        LAUNCH(gpu, attend_prefill_wgmma, attend);
    else
        LAUNCH(gpu, attend_prefill_mma, attend);
}

bool gpu_attention_open(Gpu *gpu) {
    Device *device = &gpu->device;
    int head_size = gpu->options.limits.head_size;
    cudaError_t status = prepare_attention_mma(device->activation_type, head_size);
    if (status == cudaErrorNotSupported)
        device_fail(device, ERROR_INVALID,
                    "the model's head size is %d, and the GPU kernels take 32, 64, 96, 128 or 256",
                    head_size);
    if (attention_has_wgmma(gpu->hardware, head_size))
        status = status ?: prepare_attention_wgmma(device->activation_type, head_size);
    return gpu_check(gpu, status, "loading kernels");
}
