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

/* For heads of one kind at one position, by a warp. A lane has every WARP-th of the D elements, and reads the
 * one that each turns with too. Values do not turn. Make it before the PDL wait. */
template <typename T, int D> class Rope {
  public:
    static constexpr int OWN = D / WARP;

    struct Head {
        T own[OWN], partners[OWN];

        template <typename C> __device__ void store(C *target) const {
#pragma unroll
            for (int i = 0; i < OWN; i++)
                target[place_in_cache<C>(element(i))] = C(own[i]);
        }
    };

    __device__ Rope(const Attention &attention, HeadKind kind, const StepToken *token)
        : half(kind == HEAD_VALUE ? 0 : attention.rotary / 2),
          normalizes(kind == HEAD_VALUE ? attention.normalizes_values : attention.normalizes),
          epsilon(attention.epsilon) {
        const float *weights = kind == HEAD_QUERY ? attention.query_norm : attention.key_norm;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            float2 factor = {1, 0};
            if (element(i) < 2 * half) {
                int pair = min(element(i), partner(i));
                factor = turn_of((float)rope_position(token, &attention, pair) * attention.frequencies[pair]);
                factor = {factor.x * attention.amplitude,
                          (element(i) < half ? -factor.y : factor.y) * attention.amplitude};
            }
            factors[i] = normalizes && kind != HEAD_VALUE
                             ? float2{factor.x * weights[element(i)], factor.y * weights[partner(i)]}
                             : factor;
        }
        if (kind == HEAD_QUERY && attention.query_growth > 0)
            growth += attention.query_growth * logf((float)(1 + token->position / attention.growth_period));
    }

    __device__ Head load(const T *source) const {
        Head head;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            head.own[i] = source[element(i)];
            head.partners[i] = source[partner(i)];
        }
        return head;
    }

    __device__ void turn(Head &head) const {
        float scale = growth;
        if (normalizes) {
            float squares = 0;
            for (T value : head.own)
                squares = fmaf(float(value), float(value), squares);
            scale *= inverse_rms(warp_sum(squares), D, epsilon);
        }
#pragma unroll
        for (int i = 0; i < OWN; i++)
            head.own[i] =
                T(fmaf(float(head.partners[i]), factors[i].y, float(head.own[i]) * factors[i].x) * scale);
    }

  private:
    const int half;
    const bool normalizes;
    const float epsilon;
    float growth = 1;
    float2 factors[OWN]; /* of an element and of its partner, apart from the norm's scale */

    __device__ static int element(int i) {
        return i * WARP + threadIdx.x % WARP;
    }

    __device__ int partner(int i) const {
        return element(i) + (element(i) < half ? half : element(i) < 2 * half ? -half : 0);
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
