/* Paged attention. Both kernels read each KV page once for all the query heads that share it.
 *
 * A chunk of a prompt has many queries, so they are divided among blocks and every warp sees all keys. A
 * single row has few, so its keys are divided among blocks and warps instead, and the parts are merged. */
#include "attention.cuh"

namespace {

/* Without MAY_GATE, a kernel spends nothing on the gate. */
template <typename T, bool MAY_GATE> struct Operands {
    T *out;       /* [rows][heads][D] */
    const T *qkv; /* [rows][heads + 2 * kv_heads, then heads of gates if gated][D] */
    Attention attention;
    const Step *step;
    const AttentionWork *work; /* [gridDim.y] */

    __device__ int group() const {
        return attention.heads / attention.kv_heads;
    }

    __device__ bool gated() const {
        return MAY_GATE && attention.gated;
    }

    __device__ const T *query(int row, int head) const {
        int row_heads = attention.heads + 2 * attention.kv_heads + (gated() ? attention.heads : 0);
        return qkv + ((size_t)row * row_heads + head) * attention.head_size;
    }

    /* Gates two neighbouring elements of the result. `column` may reach into later heads. */
    __device__ void gate(int row, int head, int column, float &first, float &second) const {
        if (!gated())
            return;
        const T *gates = query(row, attention.heads + 2 * attention.kv_heads + head) + column;
        float2 pair = split_pair<T>(*reinterpret_cast<const uint32_t *>(gates));
        first *= sigmoid(pair.x);
        second *= sigmoid(pair.y);
    }

    __device__ T *output(int row, int head) const {
        return out + ((size_t)row * attention.heads + head) * attention.head_size;
    }
};

extern __shared__ uint4 shared_memory[];

/* With the largest heads a block holds half as many keys, since some GPUs give it only 99 KiB. */
template <int D> constexpr int HALVING = D > 128 ? 2 : 1;

/* ---- Chunks. The grid is (KV heads, work). Query q of a sequence is row q / group, head q % group. */

constexpr int CHUNK_THREADS = TILE_QUERIES / 16 * WARP;

template <int D> constexpr int KEYS_AT_ONCE = 64 / HALVING<D>;
template <typename T, int D> using ChunkShared = KeyRun<T, D, KEYS_AT_ONCE<D>>[2];

template <typename T, int D, bool MAY_GATE>
__global__ void __launch_bounds__(CHUNK_THREADS) attend_chunks(Operands<T, MAY_GATE> operands) {
    constexpr int CHUNK_KEYS = KEYS_AT_ONCE<D>, CHUNK_PAGES = CHUNK_KEYS / PAGE_TOKENS;
    let_next_start();
    const AttentionWork work = operands.work[blockIdx.y];
    wait_for_previous();
    const StepSequence sequence = work.sequence;
    if (sequence.row_count == 0)
        return;
    int kv_head = blockIdx.x, group = operands.group(), window = operands.attention.window;
    int query_count = sequence.row_count * group, first_position = sequence.length - sequence.row_count;
    int first_query = work.part * TILE_QUERIES, last_query = min(first_query + TILE_QUERIES, query_count) - 1;

    /* A lane beyond the last query repeats that one, and stores nothing. */
    Queries<T, D> queries;
    int own = first_query + threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4, rows[2], heads[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int query = min(own + 8 * i, last_query);
        rows[i] = sequence.first_row + query / group;
        heads[i] = kv_head * group + query % group;
        queries.spans[i] = visible_from(first_position + query / group, window);
    }
    queries.load(operands.query(rows[0], heads[0]), operands.query(rows[1], heads[1]));

    auto &runs = reinterpret_cast<ChunkShared<T, D> &>(shared_memory);
    int begin = visible_from(first_position + first_query / group, window).begin / CHUNK_KEYS * CHUNK_KEYS;
    int end = first_position + last_query / group + 1;
    auto fetch = [&](int start) {
        constexpr int WORKERS = CHUNK_THREADS / CHUNK_PAGES;
        int key = threadIdx.x / WORKERS * PAGE_TOKENS;
        if (start < end) {
            int page = operands.step->pages[sequence.first_page[0] + min(start + key, end - 1) / PAGE_TOKENS];
            fetch_page<WORKERS>(runs[start / CHUNK_KEYS % 2], key, operands.attention, page, kv_head,
                                end - start - key, threadIdx.x % WORKERS);
        }
        commit_copies();
    };
    fetch(begin);
    for (int start = begin; start < end; start += CHUNK_KEYS) {
        fetch(start + CHUNK_KEYS);
        await_copies<1>();
        __syncthreads();
        queries.attend(runs[start / CHUNK_KEYS % 2], start);
        __syncthreads();
    }

    queries.finish();
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if (own + 8 * i > last_query)
            break;
        auto out = reinterpret_cast<uint32_t *>(operands.output(rows[i], heads[i])) + threadIdx.x % 4;
        float scale = 1.0f / queries.totals[i];
#pragma unroll
        for (int tile = 0; tile < D / 8; tile++) {
            float *pair = &queries.outputs[tile][2 * i];
            operands.gate(rows[i], heads[i], tile * 8 + threadIdx.x % 4 * 2, pair[0], pair[1]);
            out[tile * 4] = make_pair<T>(pair[0] * scale, pair[1] * scale);
        }
    }
}

/* ---- Single rows. The grid is (KV heads * blocks for a group's queries, work). */

template <int D> constexpr int WARPS = SPLIT_WARPS / HALVING<D>;
template <int D> constexpr int SPLIT_THREADS = WARPS<D> *WARP;

/* Attention of SPLIT_QUERIES queries over part of the context, not yet divided by its total. */
template <int D> struct alignas(16) Partial {
    float outputs[SPLIT_QUERIES][D];
    float2 softmax[SPLIT_QUERIES]; /* the largest score, and the total of the weights */
};

/* A warp's own shared memory: two pages in turn, and then its result. */
template <typename T, int D> union WarpShared {
    KeyRun<T, D, PAGE_TOKENS> runs[2];
    Partial<D> partial;
};

template <typename T, int D> using SplitShared = WarpShared<T, D>[WARPS<D>];

/* Four columns of one query, merged over any number of parts. */
struct Merged {
    float4 sum = {};
    float largest = NO_SCORE;
    float total = 0;

    __device__ void add(float4 outputs, float2 softmax) {
        float top = fmaxf(largest, softmax.x), mine = exp2f(largest - top), theirs = exp2f(softmax.x - top);
        sum = {sum.x * mine + outputs.x * theirs, sum.y * mine + outputs.y * theirs,
               sum.z * mine + outputs.z * theirs, sum.w * mine + outputs.w * theirs};
        total = total * mine + softmax.y * theirs;
        largest = top;
    }

    template <typename T>
    __device__ void gate(const Operands<T, true> &operands, int row, int head, int column) {
        operands.gate(row, head, column, sum.x, sum.y);
        operands.gate(row, head, column + 2, sum.z, sum.w);
    }

    template <typename T> __device__ void store(T *out) const {
        *reinterpret_cast<uint2 *>(out) = {make_pair<T>(sum.x / total, sum.y / total),
                                           make_pair<T>(sum.z / total, sum.w / total)};
    }
};

constexpr int MERGED_AT_ONCE = 8;

/* All loads come first, since each takes longer than all the arithmetic. */
template <int D> __device__ void merge_some(Merged &merged, const Partial<D> *splits, int count, int at) {
    float4 outputs[MERGED_AT_ONCE];
    float2 softmaxes[MERGED_AT_ONCE];
#pragma unroll
    for (int i = 0; i < MERGED_AT_ONCE; i++) {
        const Partial<D> &split = splits[min(i, count - 1)];
        outputs[i] = __ldcg(reinterpret_cast<const float4 *>(&split.outputs[at / D][at % D]));
        softmaxes[i] = __ldcg(&split.softmax[at / D]);
    }
#pragma unroll
    for (int i = 0; i < MERGED_AT_ONCE; i++)
        merged.add(outputs[i], {i < count ? softmaxes[i].x : -INFINITY, softmaxes[i].y});
}

/* The warp takes every WARPS-th page of its block's split. */
template <typename T, int D, bool MAY_GATE>
__device__ void attend_split(const Operands<T, MAY_GATE> &operands, const AttentionWork &work, int kv_head,
                             int first_head, int head_count, WarpShared<T, D> &shared) {
    int lane = threadIdx.x % WARP, length = work.sequence.length;
    Span span = visible_from(length - 1, operands.attention.window);
    int first_page = span.begin / PAGE_TOKENS, page_count = blocks_for(length, PAGE_TOKENS) - first_page;
    int begin = first_page + page_count * work.part / work.part_count + threadIdx.x / WARP;
    int end = first_page + page_count * (work.part + 1) / work.part_count;
    const int32_t *pages = operands.step->pages + work.sequence.first_page[0];

    /* Each page's number is read a turn before its copy starts. */
    int next_page = begin < end ? pages[begin] : 0;
    auto fetch = [&](int index, int turn) {
        if (index < end)
            fetch_page<WARP>(shared.runs[turn % 2], 0, operands.attention, next_page, kv_head,
                             length - index * PAGE_TOKENS, lane);
        commit_copies();
        if (index + WARPS<D> < end)
            next_page = pages[index + WARPS<D>];
    };
    /* Only the sequence's last page is written in this step. */
    bool starts_early = begin + 1 < first_page + page_count;
    if (starts_early)
        fetch(begin, 0);
    else if (begin < end)
        prefetch_page<T, D>(operands.attention, next_page, kv_head);
    wait_for_previous();
    if (!starts_early)
        fetch(begin, 0);

    Queries<T, D> queries;
    queries.spans[0] = queries.spans[1] = span;
    queries.load(operands.query(work.sequence.first_row, first_head + min(lane / 4, head_count - 1)),
                 operands.query(work.sequence.first_row, first_head + min(lane / 4 + 8, head_count - 1)));
    for (int index = begin, turn = 0; index < end; index += WARPS<D>, turn++) {
        fetch(index + WARPS<D>, turn + 1);
        await_copies<1>();
        __syncwarp();
        queries.attend(shared.runs[turn % 2], index * PAGE_TOKENS);
        __syncwarp();
    }

    queries.finish();
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int query = lane / 4 + 8 * i;
        if (query >= head_count)
            break;
        if (lane % 4 == 0)
            shared.partial.softmax[query] = {queries.largest[i], queries.totals[i]};
#pragma unroll
        for (int tile = 0; tile < D / 8; tile++)
            reinterpret_cast<float2 &>(shared.partial.outputs[query][tile * 8 + lane % 4 * 2]) = {
                queries.outputs[tile][2 * i], queries.outputs[tile][2 * i + 1]};
    }
}

template <typename T, int D, bool MAY_GATE>
__global__ void __launch_bounds__(SPLIT_THREADS<D>)
    attend_singles(Operands<T, MAY_GATE> operands, SplitScratch scratch) {
    let_next_start();
    const AttentionWork work = operands.work[blockIdx.y];
    if (work.sequence.row_count == 0) {
        /* Someone must wait, or the next kernel could take this one's end for the previous one's. */
        if (blockIdx.y == 0)
            wait_for_previous();
        return;
    }
    int kv_head = blockIdx.x % operands.attention.kv_heads;
    int skipped = blockIdx.x / operands.attention.kv_heads * SPLIT_QUERIES;
    int first_head = kv_head * operands.group() + skipped;
    int head_count = min(operands.group() - skipped, SPLIT_QUERIES);
    auto &shared = reinterpret_cast<SplitShared<T, D> &>(shared_memory);
    attend_split(operands, work, kv_head, first_head, head_count, shared[threadIdx.x / WARP]);
    __syncthreads();

    /* A sequence's splits are neighbours in the work list, and so in the scratch. */
    int first_split = blockIdx.x * gridDim.y + blockIdx.y - work.part;
    Partial<D> *splits = reinterpret_cast<Partial<D> *>(scratch.partials) + first_split;
    T *out = operands.output(work.sequence.first_row, first_head);
    for (int at = threadIdx.x * 4; at < head_count * D; at += SPLIT_THREADS<D> * 4) {
        int query = at / D, column = at % D;
        Merged merged;
        for (const auto &warp : shared)
            merged.add(reinterpret_cast<const float4 &>(warp.partial.outputs[query][column]),
                       warp.partial.softmax[query]);
        if constexpr (MAY_GATE) /* a common factor, so each split can take it */
            merged.gate(operands, work.sequence.first_row, first_head, at);
        if (work.part_count == 1) {
            merged.store(out + at);
            continue;
        }
        reinterpret_cast<float4 &>(splits[work.part].outputs[query][column]) = merged.sum;
        if (column == 0)
            splits[work.part].softmax[query] = {merged.largest, merged.total};
    }
    if (work.part_count == 1 || !arrives_last(scratch.arrivals + first_split, work.part_count))
        return;

    for (int at = threadIdx.x * 4; at < head_count * D; at += SPLIT_THREADS<D> * 4) {
        Merged merged;
        for (int first = 0; first < work.part_count; first += MERGED_AT_ONCE)
            merge_some(merged, splits + first, work.part_count - first, at);
        merged.store(out + at);
    }
}

template <typename T, int D, bool MAY_GATE> struct Kernels {
    using Arguments = Operands<T, MAY_GATE>;

    static cudaError_t prepare() {
        cudaError_t status = allow_shared(attend_chunks<T, D, MAY_GATE>, sizeof(ChunkShared<T, D>));
        return status ?: allow_shared(attend_singles<T, D, MAY_GATE>, sizeof(SplitShared<T, D>));
    }

    static Arguments arguments(Launch launch, Tensor out, Tensor qkv, Attention attention,
                               const AttentionWork *work) {
        return {(T *)out.data, (const T *)qkv.data, attention, launch.step, work};
    }

    static cudaError_t singles(Launch launch, dim3 grid, Arguments operands, SplitScratch scratch) {
        return enqueue(launch, {grid, SPLIT_THREADS<D>, sizeof(SplitShared<T, D>)},
                       attend_singles<T, D, MAY_GATE>, operands, scratch);
    }

    static cudaError_t chunks(Launch launch, dim3 grid, Arguments operands) {
        return enqueue(launch, {grid, CHUNK_THREADS, sizeof(ChunkShared<T, D>)},
                       attend_chunks<T, D, MAY_GATE>, operands);
    }
};

/* Calls `body` with the Kernels for these heads. */
template <typename Body> cudaError_t with_heads(DataType type, int head_size, bool gated, Body body) {
    return with_type(type, [&](auto element) {
        using T = decltype(element);
        switch (head_size) {
        case 32:
            return gated ? body(Kernels<T, 32, true>()) : body(Kernels<T, 32, false>());
        case 64:
            return gated ? body(Kernels<T, 64, true>()) : body(Kernels<T, 64, false>());
        case 96:
            return gated ? body(Kernels<T, 96, true>()) : body(Kernels<T, 96, false>());
        case 128:
            return gated ? body(Kernels<T, 128, true>()) : body(Kernels<T, 128, false>());
        case 256:
            return body(Kernels<T, 256, true>());
        default:
            return cudaErrorNotSupported;
        }
    });
}

} // namespace

cudaError_t prepare_attention(DataType type, int head_size, bool gated) {
    return with_heads(type, head_size, gated, [](auto kernels) { return kernels.prepare(); });
}

cudaError_t launch_attend_singles(Launch launch, Tensor out, Tensor qkv, Attention attention,
                                  const AttentionWork *work, int work_count, SplitScratch scratch) {
    dim3 grid(attention.kv_heads * blocks_for(attention.heads / attention.kv_heads, SPLIT_QUERIES),
              work_count);
    return with_heads(out.type, attention.head_size, attention.gated, [&](auto kernels) {
        return kernels.singles(launch, grid, kernels.arguments(launch, out, qkv, attention, work), scratch);
    });
}

cudaError_t launch_attend_chunks(Launch launch, Tensor out, Tensor qkv, Attention attention,
                                 const AttentionWork *work, int work_count) {
    dim3 grid(attention.kv_heads, work_count);
    return with_heads(out.type, attention.head_size, attention.gated, [&](auto kernels) {
        return kernels.chunks(launch, grid, kernels.arguments(launch, out, qkv, attention, work));
    });
}
