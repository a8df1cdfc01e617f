/* What happens to a head between its GEMM and attention: RMSNorm, RoPE, and the way into the KV cache. */
#pragma once

#include "activation.cuh"
#include "fp8.cuh"

/* In the order of a row of qkv. */
enum HeadKind {
    HEAD_QUERY,
    HEAD_KEY,
    HEAD_VALUE,
    HEAD_GATE
};

template <typename T>
__device__ T *head_in(const Tensor &qkv, const Attention &attention, int row, HeadKind kind, int head) {
    if (kind == HEAD_VALUE && attention.values_are_keys)
        kind = HEAD_KEY;
    int before = kind == HEAD_QUERY ? 0 : attention.heads + (kind - HEAD_KEY) * attention.kv_heads;
    return static_cast<T *>(qkv.data) + (size_t)row * qkv.columns + (before + head) * attention.head_size;
}

/* A key or a value. Those of the page's later positions follow it. */
template <typename C>
__device__ C *cache_entry(const Attention &attention, int kv_index, HeadKind kind, int kv_head) {
    char *page =
        static_cast<char *>(attention.cache) + (unsigned)kv_index / PAGE_TOKENS * attention.page_stride;
    int plane = 2 * kv_head + (kind - HEAD_KEY);
    return reinterpret_cast<C *>(page) +
           (plane * PAGE_TOKENS + (unsigned)kv_index % PAGE_TOKENS) * attention.head_size;
}

/* The cosine and the sine. Whole turns are taken off with twice f32's precision, since angles grow with the
 * context and the fast functions are precise only near 0. */
__device__ inline float2 turn_of(float angle) {
    constexpr float HIGH = (float)(2 * M_PI), LOW = (float)(2 * M_PI - HIGH);
    float turns = rintf(angle * (1 / HIGH));
    angle = fmaf(turns, -LOW, fmaf(turns, -HIGH, angle));
    return {__cosf(angle), __sinf(angle)};
}

/* For one load of so many bytes, or as few as can be. */
constexpr size_t alignment_for(size_t bytes) {
    return bytes % 16 == 0 ? 16 : bytes & -bytes;
}

/* A warp takes a head, and a lane has these neighbouring elements of it. */
template <typename Number, int D> struct alignas(alignment_for(D / WARP * sizeof(Number))) LanePart {
    static constexpr int OWN = D / WARP;
    Number at[OWN];

    __device__ static int element(int i) {
        return threadIdx.x % WARP * OWN + i;
    }

    __device__ static LanePart of(const Number *head) {
        return *reinterpret_cast<const LanePart *>(head + element(0));
    }

    template <typename C> __device__ void store(C *head) const {
        if constexpr (std::is_same_v<C, Number>) {
            *reinterpret_cast<LanePart *>(head + element(0)) = *this;
        } else {
#pragma unroll
            for (int i = 0; i < OWN; i++)
                head[place_in_cache<C>(element(i))] = C(at[i]);
        }
    }
};

/* Those elements, and the ones that they turn with. */
template <typename Number, int D> struct WithPartners { LanePart<Number, D> own, partners; };

/* For the heads at one position. Make it before the PDL wait, but after any Norm: it waits for its loads, and
 * a Norm does not. */
template <typename T, int D> class Rope {
  public:
    using Head = WithPartners<T, D>;
    static constexpr int OWN = D / WARP;

    /* Of one kind of head. */
    struct Norm {
        const bool applies;
        WithPartners<float, D> weights;

        __device__ Norm(const Attention &attention, HeadKind kind)
            : applies(kind == HEAD_VALUE ? attention.normalizes_values : attention.normalizes) {
#pragma unroll
            for (int i = 0; i < OWN; i++)
                weights.own.at[i] = weights.partners.at[i] = 1;
            if (applies && kind != HEAD_VALUE)
                weights = load(attention, kind == HEAD_QUERY ? attention.query_norm : attention.key_norm);
        }
    };

    __device__ Rope(const Attention &attention, const StepToken *token) : epsilon(attention.epsilon) {
        const int half = attention.rotary / 2;
        const StepToken row = *token;
        auto pair = [&](int i) { return element(i) < 2 * half ? min(element(i), partner(i, half)) : 0; };
        const auto frequencies = half > 0 ? gather(attention.frequencies, half, pair) : LanePart<float, D>();
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            float2 turn = turn_of((float)rope_position(&row, &attention, pair(i)) * frequencies.at[i]);
            turns[i] = {turn.x * attention.amplitude,
                        (element(i) < half ? -turn.y : turn.y) * attention.amplitude};
            turns[i] = element(i) < 2 * half ? turns[i] : float2{1, 0};
        }
        if (attention.query_growth > 0)
            growth += attention.query_growth * logf((float)(1 + row.position / attention.growth_period));
    }

    template <typename Number>
    __device__ static WithPartners<Number, D> load(const Attention &attention, const Number *head) {
        const int half = attention.rotary / 2;
        return {LanePart<Number, D>::of(head), gather(head, half, [&](int i) { return partner(i, half); })};
    }

    /* Values do not turn. */
    __device__ LanePart<T, D> turn(const Head &head, HeadKind kind, const Norm &norm) const {
        float scale = kind == HEAD_QUERY ? growth : 1;
        if (norm.applies) {
            float squares = 0;
            for (T value : head.own.at)
                squares = fmaf(float(value), float(value), squares);
            scale *= inverse_rms(warp_sum(squares), D, epsilon);
        }
        LanePart<T, D> result;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            float turned = fmaf(float(head.partners.at[i]), turns[i].y * norm.weights.partners.at[i],
                                float(head.own.at[i]) * (turns[i].x * norm.weights.own.at[i]));
            result.at[i] = T((kind == HEAD_VALUE ? float(head.own.at[i]) : turned) * scale);
        }
        return result;
    }

  private:
    const float epsilon;
    float growth = 1;  /* of queries */
    float2 turns[OWN]; /* the factors of an element and of its partner */

    __device__ static int element(int i) {
        return LanePart<T, D>::element(i);
    }

    __device__ static int partner(int i, int half) {
        return element(i) + (element(i) < half ? half : element(i) < 2 * half ? -half : 0);
    }

    /* In one load, where no lane has elements of both halves. */
    template <typename Number, typename IndexOf>
    __device__ static LanePart<Number, D> gather(const Number *all, int half, IndexOf index_of) {
        if (half % OWN == 0)
            return *reinterpret_cast<const LanePart<Number, D> *>(all + index_of(0));
        LanePart<Number, D> part;
#pragma unroll
        for (int i = 0; i < OWN; i++)
            part.at[i] = all[index_of(i)];
        return part;
    }
};

/* Calls `body` with a value of T and a constant for D. */
template <typename Body> cudaError_t with_heads(DataType type, int head_size, Body body) {
    return with_type(type, [&](auto element) {
        switch (head_size) {
        case 32:
            return body(element, Constant<32>());
        case 64:
            return body(element, Constant<64>());
        case 96:
            return body(element, Constant<96>());
        case 128:
            return body(element, Constant<128>());
        case 256:
            return body(element, Constant<256>());
        case 512:
            return body(element, Constant<512>());
        default:
            return cudaErrorNotSupported;
        }
    });
}
