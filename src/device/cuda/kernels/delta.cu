/* Gated DeltaNet: the convolution and the gated norm, which take all rows at once, and between them the delta
 * rule for single rows. delta_chunks.cu has the rule for prompts. */
#include "delta.cuh"

namespace {

/* ---- The kernels for rows. The grid is (rows, heads / ROW_WARPS), and a lane has every WARP-th element. */

constexpr int ROW_WARPS = 8;
constexpr int ROW_THREADS = ROW_WARPS * WARP;
constexpr int OWN = MAX_RECURRENT_SIZE / WARP;

/* A row and what came before it. Sequences lie in the order of their rows. */
template <typename T> struct History {
    const Delta &delta;
    const DeltaSizes &sizes;
    StepSequence sequence;

    __device__ History(const Delta &operands, const DeltaSizes &all, const Step *step)
        : delta(operands), sizes(all) {
        int index = min((int)blockIdx.x, step->decode_count);
        while (index + 1 < step->sequence_count && step->sequences[index + 1].first_row <= (int)blockIdx.x)
            index++;
        sequence = step->sequences[min(index, STEP_MAX_SEQUENCES - 1)];
    }

    __device__ float *kept(int state, int place) const {
        return delta.layer.states + state * sizes.state_floats + sizes.first_input + place * sizes.channels;
    }

    /* A channel's input, `age` tokens before this block's row; less than `taps`. */
    __device__ float input(int age, int channel) const {
        int row = blockIdx.x - age, missing = sequence.first_row - row;
        if (missing <= 0)
            return float(static_cast<const T *>(delta.in.data)[(size_t)row * delta.in.columns + channel]);
        return sequence.state_before == NO_STATE
                   ? 0
                   : kept(sequence.state_before, delta.layer.taps - 1 - missing)[channel];
    }
};

/* Nothing of the state is left by then, and sums of such logarithms stay precise. */
constexpr float LEAST_LOG_DECAY = -40;

__device__ DeltaRates rates_of(const Delta &delta, int head) {
    const Recurrence &layer = delta.layer;
    const float *rates =
        static_cast<const float *>(delta.rates.data) + (size_t)blockIdx.x * delta.rates.columns;
    float rate = rates[layer.value_heads + head] + layer.decay_biases[head];
    float softplus = rate > 20 ? rate : log1pf(expf(rate));
    return {fmaxf(-expf(layer.decay_logs[head]) * softplus, LEAST_LOG_DECAY), sigmoid(rates[head])};
}

/* A warp takes one query, key or value. Queries and keys leave it normalised. */
template <typename T>
__global__ void __launch_bounds__(ROW_THREADS)
    convolve(const __grid_constant__ Delta delta, const __grid_constant__ DeltaSizes sizes,
             const Step *step) {
    let_next_start();
    const Recurrence &layer = delta.layer;
    int head = blockIdx.y * ROW_WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int value_head = head - 2 * layer.key_heads, size = value_head < 0 ? layer.key_size : layer.value_size;
    int first = value_head < 0 ? head * size : sizes.first_value + value_head * size;
    if ((int)blockIdx.x >= step->token_count || value_head >= layer.value_heads)
        return wait_for_previous();
    History<T> history(delta, sizes, step);
    float weights[OWN][MAX_TAPS]; /* by age */
#pragma unroll
    for (int i = 0; i < OWN * MAX_TAPS; i++) {
        int index = i / MAX_TAPS * WARP + lane, tap = layer.taps - 1 - i % MAX_TAPS;
        weights[i / MAX_TAPS][i % MAX_TAPS] =
            index < size && tap >= 0 ? layer.convolution[(first + index) * layer.taps + tap] : 0;
    }
    wait_for_previous();

    float values[OWN] = {}, squares = 0;
#pragma unroll
    for (int age = MAX_TAPS - 1; age >= 0; age--)
#pragma unroll
        for (int own = 0; own < OWN; own++)
            values[own] += weights[own][age] *
                           history.input(min(age, layer.taps - 1), first + min(own * WARP + lane, size - 1));
    for (float &value : values) {
        value = silu(value);
        squares += value * value;
    }
    float scale = value_head < 0 ? rsqrtf(warp_sum(squares) + 1e-6f) : 1;
#pragma unroll
    for (int own = 0; own < OWN; own++)
        if (int index = own * WARP + lane; index < size)
            static_cast<T *>(delta.mixed)[(size_t)blockIdx.x * sizes.channels + first + index] =
                T(values[own] * scale);
    if (value_head >= 0 && lane == 0)
        delta.token_rates[blockIdx.x * layer.value_heads + value_head] = rates_of(delta, value_head);
}

/* The blocks of a sequence's last row keep its last inputs. While the convolution ran, other rows still
 * needed the old ones. */
template <typename T> __device__ void keep_inputs(const History<T> &history) {
    const StepSequence &sequence = history.sequence;
    if ((int)blockIdx.x != sequence.first_row + sequence.row_count - 1 || sequence.state_after == NO_STATE)
        return;
    int count = history.delta.layer.taps - 1;
    for (int channel = blockIdx.y * ROW_THREADS + threadIdx.x; channel < history.sizes.channels;
         channel += gridDim.y * ROW_THREADS) {
        float inputs[MAX_TAPS - 1];
#pragma unroll
        for (int age = 0; age < MAX_TAPS - 1; age++)
            inputs[age] = history.input(min(age, count), channel);
#pragma unroll
        for (int age = 0; age < MAX_TAPS - 1; age++)
            if (age < count)
                history.kept(sequence.state_after, count - 1 - age)[channel] = inputs[age];
    }
}

/* A warp takes one value head; there are more warps than that, for keep_inputs(). */
template <typename T>
__global__ void __launch_bounds__(ROW_THREADS)
    gate_norm(const __grid_constant__ Delta delta, const __grid_constant__ DeltaSizes sizes,
              const Step *step) {
    let_next_start();
    if ((int)blockIdx.x >= step->token_count)
        return wait_for_previous();
    History<T> history(delta, sizes, step);
    wait_for_previous();
    keep_inputs(history);
    const Recurrence &layer = delta.layer;
    int head = blockIdx.y * ROW_WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (head >= layer.value_heads)
        return;

    size_t row = blockIdx.x, first = head * layer.value_size;
    const T *results = static_cast<const T *>(delta.mixed) + row * sizes.channels + sizes.first_value + first;
    const T *gates = static_cast<const T *>(delta.in.data) + row * delta.in.columns + sizes.channels + first;
    float query_scale = rsqrtf((float)layer.key_size); /* so late, lest f16 results be too small */
    float gated[OWN], squares = 0;
#pragma unroll
    for (int own = 0; own < OWN; own++) {
        int index = min(own * WARP + lane, layer.value_size - 1);
        float value = own * WARP + lane < layer.value_size ? float(results[index]) * query_scale : 0;
        squares += value * value;
        gated[own] = value * layer.norm.weight[index] * silu(float(gates[index]));
    }
    float scale = rsqrtf(warp_sum(squares) / (float)layer.value_size + layer.norm.epsilon);
#pragma unroll
    for (int own = 0; own < OWN; own++)
        if (int index = own * WARP + lane; index < layer.value_size)
            static_cast<T *>(delta.out.data)[row * delta.out.columns + first + index] = T(gated[own] * scale);
}

/* ---- The delta rule for single rows, where reading and writing the state is the whole cost. The elements of
 * a value do not depend on one another. A team of lanes has two of them, and shares out the key's elements.
 */

constexpr int RULE_THREADS = 4 * WARP;
constexpr int TEAM = 8;
constexpr int BLOCK_VALUES = 2 * RULE_THREADS / TEAM;

/* A lane's share of a vector of the key's size: every TEAM-th four. Those that do not exist are zeroes. */
struct Share {
    static constexpr int QUADS = MAX_RECURRENT_SIZE / 4 / TEAM;
    float4 quads[QUADS] = {};

    __device__ static int column_of(int quad) {
        return (quad * TEAM + threadIdx.x % TEAM) * 4;
    }

    template <typename T> __device__ void load(const T *vector, int size) {
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            uint2 bits =
                column_of(i) < size ? *reinterpret_cast<const uint2 *>(vector + column_of(i)) : uint2{};
            float2 low = split_pair<T>(bits.x), high = split_pair<T>(bits.y);
            quads[i] = {low.x, low.y, high.x, high.y};
        }
    }

    __device__ float dot(const Share &other) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            sum += quads[i].x * other.quads[i].x + quads[i].y * other.quads[i].y +
                   quads[i].z * other.quads[i].z + quads[i].w * other.quads[i].w;
        for (int distance = TEAM / 2; distance > 0; distance /= 2)
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        return sum;
    }

    /* As a row of the state: takes one token in. */
    __device__ void update(const Share &key, float value, DeltaRates rates) {
        float decay = __expf(rates.log_decay), change = (value - decay * dot(key)) * rates.strength;
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            quads[i] = {
                quads[i].x * decay + key.quads[i].x * change, quads[i].y * decay + key.quads[i].y * change,
                quads[i].z * decay + key.quads[i].z * change, quads[i].w * decay + key.quads[i].w * change};
    }
};

/* The grid is (value_size / BLOCK_VALUES, value heads, single rows). */
template <typename T>
__global__ void __launch_bounds__(RULE_THREADS)
    delta_singles(const __grid_constant__ Delta delta, const __grid_constant__ DeltaSizes sizes,
                  const Step *step) {
    let_next_start();
    if ((int)blockIdx.z >= step->decode_count)
        return wait_for_previous();
    DeltaHead<T> head = {delta, sizes, step->sequences[blockIdx.z], (int)blockIdx.y};
    int own = blockIdx.x * BLOCK_VALUES + threadIdx.x / TEAM * 2;
    Share rows[2], query, key;
#pragma unroll
    for (int i = 0; i < 2 * Share::QUADS; i++) /* no other kernel of the step writes this part of a state */
        if (float *stored = head.element(head.sequence.state_before, own + i % 2, Share::column_of(i / 2)))
            rows[i % 2].quads[i / 2] = *reinterpret_cast<float4 *>(stored);
    wait_for_previous();

    query.load(head.query(0), delta.layer.key_size);
    key.load(head.key(0), delta.layer.key_size);
    bool exists = own < delta.layer.value_size;
    uint32_t *place = reinterpret_cast<uint32_t *>(head.value(0) + own);
    float2 values = split_pair<T>(exists ? *place : 0);
    rows[0].update(key, values.x, head.rates(0));
    rows[1].update(key, values.y, head.rates(0));
    uint32_t results = make_pair<T>(rows[0].dot(query), rows[1].dot(query));
    if (exists && threadIdx.x % TEAM == 0)
        *place = results;
#pragma unroll
    for (int i = 0; i < 2 * Share::QUADS; i++)
        if (float *stored = head.element(head.sequence.state_after, own + i % 2, Share::column_of(i / 2)))
            *reinterpret_cast<float4 *>(stored) = rows[i % 2].quads[i / 2];
}

Shape warp_for_each_head(const Delta &delta) {
    return {dim3(delta.out.rows, blocks_for(2 * delta.layer.key_heads + delta.layer.value_heads, ROW_WARPS)),
            ROW_THREADS};
}

} // namespace

cudaError_t launch_convolve(Launch launch, Delta delta) {
    return with_type(delta.in.type, [&](auto element) {
        return enqueue(launch, warp_for_each_head(delta), convolve<decltype(element)>, delta,
                       sizes_of(delta.layer), launch.step);
    });
}

cudaError_t launch_delta_singles(Launch launch, Delta delta, int max_sequences) {
    dim3 grid(blocks_for(delta.layer.value_size, BLOCK_VALUES), delta.layer.value_heads,
              min(delta.out.rows, max_sequences));
    return with_type(delta.in.type, [&](auto element) {
        return enqueue(launch, {grid, RULE_THREADS}, delta_singles<decltype(element)>, delta,
                       sizes_of(delta.layer), launch.step);
    });
}

cudaError_t launch_gate_norm(Launch launch, Delta delta) {
    return with_type(delta.in.type, [&](auto element) {
        return enqueue(launch, warp_for_each_head(delta), gate_norm<decltype(element)>, delta,
                       sizes_of(delta.layer), launch.step);
    });
}
