/* The delta rule, one token at a time, with the state in registers. For a sequence with one row, reading and
 * writing the state is the whole cost.
 *
 * The elements of a value do not depend on one another. LANES lanes have two of them, as rows of the state,
 * and share out the key's elements. The grid is (value_size / BLOCK_VALUES, value heads, sequences). */
#include "delta_net.h"
#include "device/cuda/kernels/common/common.cuh"
#include "device/rounds.h"

namespace {

constexpr int THREADS = 4 * WARP;
constexpr int LANES = 8;
constexpr int BLOCK_VALUES = 2 * THREADS / LANES;
constexpr int SIZE = GPU_MAX_RECURRENT_SIZE;
constexpr int RUN = 16; /* tokens that pass through shared memory together */
constexpr int TOKEN_THREADS = THREADS / RUN;

/* A lane's share of a vector of the key's size: every LANES-th four. Those that do not exist are zeroes. */
struct Share {
    static constexpr int QUADS = SIZE / 4 / LANES;
    float4 quads[QUADS] = {};

    __device__ static int column_of(int quad) {
        return (quad * LANES + threadIdx.x % LANES) * 4;
    }

    __device__ void load(const float *vector, int size = SIZE) {
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            if (column_of(i) < size)
                quads[i] = *reinterpret_cast<const float4 *>(vector + column_of(i));
    }

    __device__ void store(float *vector, int size) const {
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            if (column_of(i) < size)
                *reinterpret_cast<float4 *>(vector + column_of(i)) = quads[i];
    }

    /* This lane's part. */
    __device__ float dot(const Share &other) const {
        float even = 0, odd = 0;
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            even = fmaf(quads[i].z, other.quads[i].z, fmaf(quads[i].x, other.quads[i].x, even));
            odd = fmaf(quads[i].w, other.quads[i].w, fmaf(quads[i].y, other.quads[i].y, odd));
        }
        return even + odd;
    }

    /* As a row of the state: takes one token in. */
    __device__ void update(const Share &key, float value, DeltaRates rates) {
        float recalled = dot(key);
        for (int distance = LANES / 2; distance > 0; distance /= 2)
            recalled += __shfl_xor_sync(ALL_LANES, recalled, distance);
        float change = fmaf(-rates.decay, recalled, value) * rates.strength;
        auto next = [&](float element, float of_key) { return fmaf(of_key, change, element * rates.decay); };
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            quads[i] = {next(quads[i].x, key.quads[i].x), next(quads[i].y, key.quads[i].y),
                        next(quads[i].z, key.quads[i].z), next(quads[i].w, key.quads[i].w)};
    }
};

struct alignas(16) Token {
    float query[SIZE], key[SIZE], values[BLOCK_VALUES];
    float2 results[THREADS]; /* each lane's part of its two */
    DeltaRates rates;
};

/* TOKEN_THREADS threads bring each token of a run in, by way of their registers, and take its results out. */
template <typename T> class Carrier {
  public:
    __device__ Carrier(const Delta &operands, const StepSequence &own) : delta(operands), sequence(own) {
    }

    __device__ void load(int first) {
        if (first + token() >= sequence.row_count)
            return;
        const T *query = row(first) + key_head * layer.key_size,
                *key = query + layer.key_heads * layer.key_size;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            if (column_of(i) < layer.key_size) {
                queries[i] = *reinterpret_cast<const uint2 *>(query + column_of(i));
                keys[i] = *reinterpret_cast<const uint2 *>(key + column_of(i));
            }
        }
        if (has_values())
            values = *own_values(first);
        rates = delta.token_rates[(sequence.first_row + first + token()) * layer.value_heads + blockIdx.y];
    }

    __device__ void put(Token &target) const {
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            widen(target.query + column_of(i), queries[i]);
            widen(target.key + column_of(i), keys[i]);
        }
        widen(target.values + column_of(0), values);
        if (threadIdx.x % TOKEN_THREADS == 0)
            target.rates = rates;
    }

    /* The token's results take the place of its values. */
    __device__ void store(int first, const Token &source) const {
        if (first + token() >= sequence.row_count || !has_values())
            return;
        float2 sums[2] = {};
#pragma unroll
        for (int i = 0; i < 2 * LANES; i++) {
            /* Each thread begins elsewhere, against bank conflicts. Its place alone decides where. */
            float2 part =
                source.results[column_of(0) / 2 * LANES + i / LANES * LANES + (i + threadIdx.x) % LANES];
            sums[i / LANES] = {sums[i / LANES].x + part.x, sums[i / LANES].y + part.y};
        }
        *own_values(first) = {make_pair<T>(sums[0].x, sums[0].y), make_pair<T>(sums[1].x, sums[1].y)};
    }

    __device__ static int token() {
        return threadIdx.x / TOKEN_THREADS;
    }

  private:
    static constexpr int OWN = SIZE / 4 / TOKEN_THREADS;
    static_assert(4 * TOKEN_THREADS == BLOCK_VALUES && TOKEN_THREADS == LANES);
    const Delta &delta;
    const StepSequence &sequence;
    const Recurrence &layer = delta.layer;
    const int key_head = blockIdx.y / (layer.value_heads / layer.key_heads);
    uint2 queries[OWN] = {}, keys[OWN] = {}, values = {};
    DeltaRates rates = {};

    __device__ static int column_of(int quad) {
        return (quad * TOKEN_THREADS + threadIdx.x % TOKEN_THREADS) * 4;
    }

    __device__ static void widen(float *target, uint2 bits) {
        float2 low = split_pair<T>(bits.x), high = split_pair<T>(bits.y);
        *reinterpret_cast<float4 *>(target) = {low.x, low.y, high.x, high.y};
    }

    __device__ T *row(int first) const {
        return static_cast<T *>(delta.mixed) +
               (size_t)(sequence.first_row + first + token()) * delta.channels;
    }

    __device__ bool has_values() const {
        return (int)blockIdx.x * BLOCK_VALUES + column_of(0) < layer.value_size;
    }

    __device__ uint2 *own_values(int first) const {
        return reinterpret_cast<uint2 *>(row(first) + 2 * layer.key_heads * layer.key_size +
                                         blockIdx.y * layer.value_size + blockIdx.x * BLOCK_VALUES +
                                         column_of(0));
    }
};

/* Takes the block's part of a state through the sequence's rows. before_rows() comes between loading the
 * state and reading those. */
template <typename T, typename BeforeRows>
__device__ __forceinline__ void advance(const Delta &delta, const StepSequence &sequence,
                                        BeforeRows before_rows) {
    extern __shared__ Token tokens[]; /* [RUN], or one for sequences of one row */
    const Recurrence &layer = delta.layer;
    int pair = threadIdx.x / LANES, own = blockIdx.x * BLOCK_VALUES + 2 * pair;
    auto state_row = [&](int state, int i) {
        return layer.states + state * (layer.state_stride / sizeof(float)) +
               (blockIdx.y * layer.value_size + own + i) * layer.key_size;
    };
    Share rows[2];
#pragma unroll
    for (int i = 0; i < 2; i++) /* no other kernel of the step writes this part of a state */
        if (sequence.state_before != NO_STATE && own < layer.value_size)
            rows[i].load(state_row(sequence.state_before, i), layer.key_size);
    Carrier<T> carrier(delta, sequence);
    before_rows();

    carrier.load(0);
    for (int first = 0; first < sequence.row_count; first += RUN) {
        int count = min(sequence.row_count - first, RUN);
        if (carrier.token() < count)
            carrier.put(tokens[carrier.token()]);
        carrier.load(first + RUN);
        __syncthreads();
#pragma unroll 2
        for (Token *token = tokens; token < tokens + count; token++) {
            Share key, query;
            key.load(token->key);
            query.load(token->query);
            float2 values = reinterpret_cast<const float2 *>(token->values)[pair];
            rows[0].update(key, values.x, token->rates);
            rows[1].update(key, values.y, token->rates);
            token->results[threadIdx.x] = {rows[0].dot(query), rows[1].dot(query)};
        }
        __syncthreads();
        carrier.store(first, tokens[carrier.token()]);
    }
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (sequence.state_after != NO_STATE && own < layer.value_size)
            rows[i].store(state_row(sequence.state_after, i), layer.key_size);
}

template <typename T>
__global__ void __launch_bounds__(THREADS, 4)
    delta_rule(const __grid_constant__ Delta delta, const Step *step, bool is_prefill) {
    let_next_start();
    int index = blockIdx.z + (is_prefill ? step->decode_count : 0);
    if (index >= (is_prefill ? step->sequence_count : step->decode_count)) {
        if (blockIdx.z == 0) /* or the next kernel could take this one's end for the previous one's */
            wait_for_previous();
        return;
    }
    const StepSequence sequence = step->sequences[index];
    advance<T>(delta, sequence, [] { wait_for_previous(); });
}

/* The round's blocks share out the channels. `delta.in` has the records' inputs. */
template <typename T> __device__ void commit_inputs(const Delta &delta, const StepSequence &sequence) {
    const T *inputs = static_cast<const T *>(delta.in.data) + sequence.first_row * delta.channels;
    int count = delta.layer.taps - 1, block = blockIdx.y * gridDim.x + blockIdx.x;
    for (int channel = block * THREADS + threadIdx.x; channel < delta.channels;
         channel += gridDim.x * gridDim.y * THREADS) {
        for (int place = 0; place < count; place++) { /* each takes from a later one */
            int from = place + sequence.row_count;
            kept_inputs(&delta, sequence.state_after, place)[channel] =
                from < count ? kept_inputs(&delta, sequence.state_before, from)[channel]
                             : float(inputs[(from - count) * delta.channels + channel]);
        }
    }
}

/* The layers' commits follow one another, and the first does not start early. None reads what another writes,
 * so they run side by side. One block waits, lest the next kernel take this one's end for the previous one's.
 */
template <typename T>
__global__ void __launch_bounds__(THREADS, 4)
    delta_commit(const __grid_constant__ Delta delta, const Step *step) {
    let_next_start();
#pragma unroll 1
    for (int round = 0; round < step->round_count; round++) {
        if (step->rounds[round].draft_count == 0)
            continue;
        const StepSequence sequence = round_to_commit(step, round);
        advance<T>(delta, sequence, [] { __syncthreads(); });
        commit_inputs<T>(delta, sequence);
    }
    if (blockIdx.x == 0 && blockIdx.y == 0)
        wait_for_previous();
}

/* A prompt's blocks are bound by arithmetic, and few. Asking for this much keeps them two to a
 * multiprocessor. */
constexpr int PREFILL_SHARED_BYTES = 80 << 10;
static_assert(RUN * sizeof(Token) <= PREFILL_SHARED_BYTES);

cudaError_t launch_delta_rule(Launch launch, const Delta &delta, int sequences, bool is_prefill) {
    dim3 grid(blocks_for(delta.layer.value_size, BLOCK_VALUES), delta.layer.value_heads,
              min(delta.out.rows, sequences));
    Shape shape = {grid, THREADS, is_prefill ? PREFILL_SHARED_BYTES : sizeof(Token)};
    return with_type(delta.in.type, [&](auto element) {
        return enqueue(launch, shape, delta_rule<decltype(element)>, delta, launch.step, is_prefill);
    });
}

} // namespace

cudaError_t prepare_delta_rule(DataType type) {
    return with_type(
        type, [](auto element) { return allow_shared(delta_rule<decltype(element)>, PREFILL_SHARED_BYTES); });
}

cudaError_t launch_delta_decode(Launch launch, Delta delta, int max_sequences) {
    return launch_delta_rule(launch, delta, max_sequences, false);
}

cudaError_t launch_delta_prefill(Launch launch, Delta delta) {
    return launch_delta_rule(launch, delta, STEP_MAX_PREFILLS, true);
}

cudaError_t launch_delta_commit(Launch launch, Recurrence layer, int channels, DataType type) {
    DeltaRecords records = delta_records(layer.records, channels);
    Delta delta = {};
    delta.layer = layer;
    delta.channels = channels;
    delta.in = tensor_of(records.inputs, type, STEP_MAX_ROUND_ROWS, channels);
    delta.mixed = records.mixed;
    delta.token_rates = records.token_rates;
    dim3 grid(blocks_for(layer.value_size, BLOCK_VALUES), layer.value_heads);
    return with_type(type, [&](auto element) {
        return enqueue(launch, {grid, THREADS, RUN * sizeof(Token)}, delta_commit<decltype(element)>, delta,
                       launch.step);
    });
}
